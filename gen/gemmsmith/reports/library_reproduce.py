"""Checks a library against its record: its sources, their results, and their speed on a sample of shapes."""

import random
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from gemmsmith.artifact import library as record
from gemmsmith.artifact.library import Library, read_library, shape_of
from gemmsmith.codegen.build import build_all, require_compiler
from gemmsmith.errors import GemmsmithError, InputError
from gemmsmith.library.log import Fault
from gemmsmith.library.session import Builds, Session
from gemmsmith.library.shapes import LAYOUTS, MEMORY_SHARE, is_cheap, loops_us
from gemmsmith.library.tasks import TORCH, Probe, Track
from gemmsmith.reports.comparison import HEADINGS, printable
from gemmsmith.reports.console import plain_console
from gemmsmith.reports.library import Point, bands_of, bands_table, points_of
from gemmsmith.reports.reproduce import MACHINES_FAULT, TIMINGS, Unfit, differences, edits, scratch_cache
from gemmsmith.reports.reproduction import Difference, Finding, Outcome, check_tolerance, outcome_of
from gemmsmith.runtime.compiling import usable_cores
from gemmsmith.targets.device import Device
from gemmsmith.tuning import tasks
from gemmsmith.tuning.worker import Worker

SAMPLE = 200  # of the held-out shapes


@dataclass
class LibraryReproduction:
    library: Library
    tolerance: float
    differences: list[Difference] = field(default_factory=list)
    judges_speed: bool = False
    compares_bits: bool = False
    recorded: list[Point] = field(default_factory=list)
    measured: list[Point] = field(default_factory=list)  # the best of up to TIMINGS
    findings: list[Finding] = field(default_factory=list)

    @property
    def outcome(self) -> Outcome:
        return outcome_of(self.findings)

    def as_json(self) -> dict[str, object]:
        sides = {"recorded": self.recorded, "measured": self.measured}
        return {
            "name": self.library.name,
            "status": int(self.outcome),
            "outcome": self.outcome.name.lower(),
            "findings": [{"status": int(finding.outcome), "text": finding.text} for finding in self.findings],
            "tolerance": self.tolerance,
            "speed_judged": self.judges_speed and bool(self.measured),
            "differences": [asdict(difference) for difference in self.differences],
        } | {side: {name: band._asdict() for name, band in bands_of(sides[side]).items()} for side in sides}


def reproduce_library(
    folder: Path, tolerance: float, device: str | None, watch: Callable[[str], None]
) -> LibraryReproduction:
    """Reads `folder` and writes nothing there. None of it is built unless all hashes match."""
    check_tolerance(tolerance)
    result = LibraryReproduction(read_library(folder), tolerance)
    result.findings += edits(result.library, folder)
    if not result.findings:
        with scratch_cache() as scratch, Worker(device or result.library.device.kind) as worker:
            try:
                rerun(folder, result, worker, scratch, watch)
            except Unfit as error:
                result.findings.append(Finding(Outcome.CANNOT_RUN, str(error)))
    return result


def rerun(
    folder: Path, result: LibraryReproduction, worker: Worker, scratch: Path, watch: Callable[[str], None]
) -> None:
    library = result.library
    watch("looking at the device")
    try:
        device, environment = worker.require(tasks.describe)
    except GemmsmithError as error:
        raise Unfit(f"the kernels are for {library.device.arch}, and {error}") from None
    if device.arch != library.device.arch:
        raise Unfit(f"the kernels are for {library.device.arch}, and {device.name} is {device.arch}")
    result.differences = differences(library, device, environment)
    result.judges_speed = (device.name, device.units) == (library.device.name, library.device.units)
    changed = {difference.name for difference in result.differences}
    result.compares_bits = result.judges_speed and not library.upgraded and not changed & {"compiler", "flags", "torch"}

    room = device.memory_bytes * MEMORY_SHARE[device.kind] / library.spec.element_bytes
    held_out = [outcome for outcome in library.held_out if shape_of(outcome.shape).elements <= room]
    sample = random.Random(library.seed).sample(held_out, min(SAMPLE, len(held_out)))
    result.recorded = points_of(library, sample)
    elements = max([4096, *(point.shape.elements for point in result.recorded)])
    watch("compiling")
    track = Track(library.spec, elements, library.seed, scratch / "running")
    session = Session(worker, track, build(folder, library, device, scratch / "build"))
    watch("checking accuracy")
    check(result, session)
    watch(f"timing {len(sample)} shapes")
    if result.recorded and not result.findings:
        judge_speed(result, session)


def build(folder: Path, library: Library, device: Device, scratch: Path) -> dict[int, Builds]:
    try:
        compiler = require_compiler(device.arch)
    except InputError as error:
        raise Unfit(str(error)) from None
    kernels = [entry.kernel for entry in library.selector_entries(folder)]
    sources = {(at, layout): one.laid_out(*layout).source for at, one in enumerate(kernels) for layout in LAYOUTS}
    builds: dict[int, dict[tuple[bool, bool], Path]] = {}
    built = build_all(list(sources.values()), device.arch, scratch, usable_cores())
    for (number, layout), one in zip(sources, built, strict=True):
        if one.library is None:
            raise Unfit(f"{compiler.version} cannot build {library.entries[number].source}: {one.error}")
        builds.setdefault(number, {})[layout] = one.library
    return dict(builds)


def find(result: LibraryReproduction, fault: Fault) -> None:
    outcome = Outcome.CANNOT_RUN if fault.cause in MACHINES_FAULT else Outcome.WRONG
    name = result.library.entries[fault.candidate].name
    result.findings.append(Finding(outcome, f"{name}: {fault.cause}: {fault.detail}"))


def check(result: LibraryReproduction, session: Session) -> None:
    """The whole contract where it was judged before, and each build on a shape of the sample."""
    for number, member in enumerate(result.library.entries):
        judged_at = shape_of(member.judged_at)
        own = [point.shape for point in result.recorded if point.kernel == member.name]
        cheap = [shape for shape in own if is_cheap(shape, result.library.device.kind)] or [judged_at]
        shapes = (cheap[at % len(cheap)]._replace(transpose_a=a, transpose_b=b) for at, (a, b) in enumerate(LAYOUTS))
        for probe in [Probe(number, judged_at, whole=True), *(Probe(number, shape) for shape in shapes)]:
            answer = session.check(probe)
            if isinstance(answer, Fault):
                find(result, answer)
                break
            if probe.whole and result.compares_bits and answer.checksum != member.checksum:
                find(result, Fault(number, "wrong", f"seed {result.library.seed} gave other bits than the record's"))


def judge_speed(result: LibraryReproduction, session: Session) -> None:
    def mean(points: list[Point]) -> float:
        return statistics.geometric_mean(point.module for point in points) if points else 0.0

    least = mean(result.recorded) * (1 - result.tolerance) * result.judges_speed
    for _ in range(TIMINGS):
        result.measured = max(result.measured, time_again(result, session), key=mean)
        if result.findings or mean(result.measured) >= least:
            return
    fall = f"from {mean(result.recorded):.2f}x to {mean(result.measured):.2f}x"
    tolerated = f"where {result.tolerance:.1%} is tolerated"
    result.findings.append(Finding(Outcome.SLOWER, f"the mean ratio to torch fell {fall}, {tolerated}"))


def time_again(result: LibraryReproduction, session: Session) -> list[Point]:
    names, outcomes = [member.name for member in result.library.entries], []
    for point in result.recorded:
        number = names.index(point.kernel)
        times, faults = session.race(point.shape, [number])
        if faults:
            find(result, faults[0])
            break
        if number in times:
            loop_us, torch_us = map(float, loops_us(*np.array([*times[number], *times[TORCH]])))
            times_us = (times[number][0], loop_us, times[TORCH][0], torch_us)
            outcomes.append(record.HeldOutShape(record.stored(point.shape), times_us))
    return points_of(result.library, outcomes)


def print_library_reproduction(result: LibraryReproduction) -> None:
    console, library = plain_console(), result.library

    def say(text: str, style: str | None = None) -> None:
        console.print(printable(text), style=style, soft_wrap=True)

    say(f"{library.name}: any shape, {library.spec.dtype}, recorded on {library.device.name}", "bold")
    for title, points in (("Recorded", result.recorded), ("Measured", result.measured)) if result.measured else ():
        say(f"{title}, on a sample of the held-out shapes:")
        console.print(bands_table(points))
    if result.outcome != Outcome.EDITED:
        say(f"Sources: all {len(library.sources)} match their hashes.")
    for one in result.differences:
        say(f"Environment: {one.name} was {one.recorded or 'unknown'}, and is {one.here or 'unknown'} here.")
    if result.measured and not result.judges_speed:
        say("This is not the recorded device: speed is shown but not judged, and bits are not compared.")
    for finding in result.findings:
        say(f"{HEADINGS[finding.outcome]}: {finding.text}", "bold red")
    if not result.findings:
        claims = ["the accuracy contract holds", *["the bits are the same"] * result.compares_bits]
        if result.judges_speed and result.measured:
            claims.append(f"the mean ratio to torch did not fall by more than {100 * result.tolerance:g}%")
        say(f"Reproduced: {', '.join(claims)}.", "bold green")
