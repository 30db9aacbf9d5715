"""`reproduce` for a library: its kernels' accuracy and bits, and their speed on a sample of shapes."""

import contextlib
import random
import statistics
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

import numpy as np
from rich.console import Console

from gemmsmith.artifact.library import HeldOutShape, Library, shape_of, stored
from gemmsmith.codegen.build import build_all, require_compiler
from gemmsmith.errors import InputError
from gemmsmith.library.log import Fault
from gemmsmith.library.session import Builds, Session
from gemmsmith.library.shapes import MEMORY_SHARE, is_cheap, loops_us
from gemmsmith.library.space import space_of
from gemmsmith.library.tasks import TORCH, Probe, Track
from gemmsmith.reports.console import say
from gemmsmith.reports.library import ShapePoint, bands_of, bands_table, points_of
from gemmsmith.reports.reproduction import CannotRun, Reproduction
from gemmsmith.runtime.code import read_code
from gemmsmith.runtime.compiling import usable_cores
from gemmsmith.tuning.worker import Worker

SAMPLE = 200  # of the held-out shapes


class KernelFailed(Exception):
    """It ends the timing. The finding has been made."""


class LibraryReproduction(Reproduction[Library]):
    recorded: Sequence[ShapePoint] = ()
    measured: Sequence[ShapePoint] = ()

    @property
    def compares_bits(self) -> bool:
        return super().compares_bits and not self.differs("torch")

    def rerun(self, worker: Worker, scratch: Path) -> None:
        assert self.device
        library = self.record
        room = self.device.memory_bytes * MEMORY_SHARE[self.device.kind] / library.spec.element_bytes
        held_out = [one for one in library.held_out if shape_of(one.shape, library.spec).elements <= room]
        sample = random.Random(library.seed).sample(held_out, min(SAMPLE, len(held_out)))
        self.recorded = points_of(library, sample)
        elements = max([4096, *(point.shape.elements for point in self.recorded)])
        self.watch("compiling")
        track = Track(library.spec.dtype, library.spec.precision, elements, library.seed, scratch / "running")
        session = Session(worker, track, self.build(scratch / "build"))
        self.watch("checking accuracy")
        self.check(session)
        self.watch(f"timing {len(sample)} shapes")
        if self.recorded and not self.findings:
            with contextlib.suppress(KernelFailed):
                recorded = mean_ratio(self.recorded)
                self.measured, _ = self.best_timing("on average", recorded, lambda: self.time(session), mean_ratio)

    def build(self, scratch: Path) -> dict[int, Builds]:
        arch = self.record.device.arch
        try:
            compiler = require_compiler(arch)
        except InputError as error:
            raise CannotRun(str(error)) from None
        codes = [(member.spec, read_code(self.folder / member.source)) for member in self.record.entries]
        sources = {(at, one): spec.build(code, one) for at, (spec, code) in enumerate(codes) for one in spec.variants}
        builds: dict[int, dict[Hashable, Path]] = {}
        built = build_all(list(sources.values()), arch, scratch, usable_cores())
        for (number, variant), one in zip(sources, built, strict=True):
            if one.library is None:
                raise CannotRun(f"{compiler.version} cannot build {self.record.entries[number].source}: {one.error}")
            builds.setdefault(number, {})[variant] = one.library
        return dict(builds)

    def find_fault(self, fault: Fault) -> None:
        self.find_failure(self.record.entries[fault.candidate].name, fault.cause, f"{fault.cause}: {fault.detail}")

    def check(self, session: Session) -> None:
        """The whole contract at the shape where it was judged before, and each build on a shape of the sample."""
        library = self.record
        for number, member in enumerate(library.entries):
            judged_at = shape_of(member.judged_at, member.spec) if member.judged_at else member.spec.shape
            own = [point.shape for point in self.recorded if point.kernel == member.name]
            cheap = [shape for shape in own if is_cheap(shape, library.device.kind)] or [judged_at]
            needed, _ = space_of(member.spec).probes(number, cheap, [], library.device.kind)
            for probe in [Probe(number, judged_at, whole=True), *(probe for probe in needed if not probe.whole)]:
                if isinstance(answer := session.check(member.spec, probe), Fault):
                    self.find_fault(answer)
                    break
                if probe.whole and self.compares_bits and answer.checksum != member.checksum:
                    self.find_fault(Fault(number, "wrong", f"seed {library.seed} gave other bits than the record's"))

    def time(self, session: Session) -> Sequence[ShapePoint]:
        names, timed = [member.name for member in self.record.entries], []
        for point in self.recorded:
            number = names.index(point.kernel)
            spec = self.record.entries[number].spec
            times, faults = session.race(spec, point.shape, [number])
            if faults:
                self.find_fault(faults[0])
                raise KernelFailed
            if number in times:
                loop_us, torch_us = map(float, loops_us(*np.array([*times[number], *times[TORCH]])))
                times_us = (times[number][0], loop_us, times[TORCH][0], torch_us)
                timed.append(HeldOutShape(stored(point.shape), times_us, spec=self.record.specs.index(spec)))
        return points_of(self.record, timed)

    def show_figures(self, console: Console) -> None:
        for title, points in (("Recorded", self.recorded), ("Measured", self.measured)) if self.measured else ():
            say(console, f"{title}, on a sample of the held-out shapes:")
            console.print(bands_table(points))

    def figures_json(self) -> dict[str, object]:
        sides = {"recorded": self.recorded, "measured": self.measured}
        return {side: {name: band._asdict() for name, band in bands_of(sides[side]).items()} for side in sides}

    def claims(self) -> Iterator[str]:
        if self.compares_bits:
            yield "the bits are the same"
        if self.judges_speed and self.measured:
            yield f"the mean ratio to torch did not fall by more than {100 * self.tolerance:g}%"


def mean_ratio(points: Sequence[ShapePoint]) -> float:
    return statistics.geometric_mean(point.module for point in points) if points else 0.0
