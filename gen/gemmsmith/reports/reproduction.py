"""What `reproduce` does for every kind of folder: it checks the sources and the device, and gives a verdict."""

import abc
import contextlib
import enum
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Generic, TypeVar

from rich.console import Console

from gemmsmith.artifact.kinds import Record
from gemmsmith.artifact.manifest import Environment
from gemmsmith.artifact.sources import native_build
from gemmsmith.errors import GemmsmithError, InputError
from gemmsmith.reports import figures
from gemmsmith.reports.console import plain_console, say
from gemmsmith.runtime.cache import find_library
from gemmsmith.runtime.cache_location import writable_cache
from gemmsmith.targets.device import Device
from gemmsmith.tuning import tasks
from gemmsmith.tuning.worker import Worker

TOLERANCE = 0.10
TIMINGS = 3  # at most: a kernel is slower only if every one of them says so

Kind = TypeVar("Kind", bound=Record)
Timing = TypeVar("Timing")


class ExitStatus(enum.IntEnum):
    """Where several apply, the first in this order stands."""

    EDITED = 3
    CANNOT_RUN = 6
    WRONG = 4
    SLOWER = 5
    REPRODUCED = 0


HEADINGS = {
    ExitStatus.EDITED: "Sources edited",
    ExitStatus.CANNOT_RUN: "Cannot run on this machine",
    ExitStatus.WRONG: "Wrong results",
    ExitStatus.SLOWER: "Slower",
}


@dataclass(frozen=True)
class Finding:
    status: ExitStatus
    text: str


@dataclass(frozen=True)
class Difference:
    name: str
    recorded: str
    here: str


class CannotRun(GemmsmithError):
    """This machine cannot run the folder."""


def check_tolerance(tolerance: float) -> None:
    if not 0 <= tolerance < 1:
        raise InputError(f"--tolerance must be a fraction from 0 to below 1, such as 0.1, not {tolerance:g}")


class Reproduction(abc.ABC, Generic[Kind]):
    """A folder's record beside what was measured again. Each kind of folder has a subclass."""

    def __init__(self, folder: Path, record: Kind, tolerance: float, watch: Callable[[str], None]) -> None:
        self.folder, self.record, self.tolerance, self.watch = folder, record, tolerance, watch
        self.device: Device | None = None  # until it has been looked at
        self.differences: list[Difference] = []
        self.findings: list[Finding] = []
        self.warnings: list[str] = []
        self.was_timed = False

    @abc.abstractmethod
    def rerun(self, worker: Worker, scratch: Path) -> None:
        """Builds, checks and times the kernels."""

    @abc.abstractmethod
    def show_figures(self, console: Console) -> None: ...

    @abc.abstractmethod
    def figures_json(self) -> dict[str, object]: ...

    @abc.abstractmethod
    def claims(self) -> Iterator[str]:
        """What a status of 0 vouches for beside the accuracy contract, and no more."""

    @property
    def title(self) -> str:
        return self.record.title

    def run(self, device: str | None) -> None:
        """Writes nothing in the folder. None of it is built or imported unless all hashes match."""
        for name in self.record.edited_sources(self.folder):
            problem = "does not match its hash" if (self.folder / name).exists() else "is missing"
            self.findings.append(Finding(ExitStatus.EDITED, f"{name} {problem}"))
        if not self.findings:
            with scratch_cache() as scratch, Worker(device or self.record.device.kind) as worker:
                try:
                    self.inspect(worker)
                    self.rerun(worker, scratch)
                except CannotRun as error:
                    self.findings.append(Finding(ExitStatus.CANNOT_RUN, str(error)))

    def inspect(self, worker: Worker) -> None:
        self.watch("looking at the device")
        arch = self.record.device.arch
        try:
            device, environment = worker.require(tasks.describe)
        except GemmsmithError as error:
            raise CannotRun(f"the kernels are for {arch}, and {error}") from None
        self.device, self.differences = device, differences(self.record, device, environment)
        if device.arch != arch:
            raise CannotRun(f"the kernels are for {arch}, and {device.name} is {device.arch}")
        if load_percent := worker.require(tasks.foreign_load_percent):
            self.warnings.append(f"other work keeps the GPU {load_percent}% busy, so the timings are in doubt")

    def best_timing(
        self, what: str, recorded: float | None, measure: Callable[[], Timing], ratio_of: Callable[[Timing], float]
    ) -> tuple[Timing, int]:
        """Measures again while the ratio to torch falls short of the recorded one. Also returns how often."""
        least = recorded * (1 - self.tolerance) if recorded and self.judges_speed else 0.0
        timings = [measure()]
        while ratio_of(timings[-1]) < least and len(timings) < TIMINGS:
            timings.append(measure())
        best, self.was_timed = max(timings, key=ratio_of), True
        if recorded and (ratio := ratio_of(best)) < least:
            fall = f"from {figures.ratio(recorded)} to {figures.ratio(ratio)}, by {1 - ratio / recorded:.1%}"
            self.find(
                ExitStatus.SLOWER, what, f"the ratio to torch fell {fall} where {self.tolerance:.1%} is tolerated"
            )
        return best, len(timings)

    def find(self, status: ExitStatus, what: str, problem: object) -> None:
        self.findings.append(Finding(status, f"{what}: {problem}"))

    def find_failure(self, what: str, cause: str, problem: object) -> None:
        """`cause` is a Rejection's. Short memory and a refused launch say nothing about the results."""
        self.find(ExitStatus.CANNOT_RUN if cause in ("memory", "launch") else ExitStatus.WRONG, what, problem)

    @property
    def status(self) -> ExitStatus:
        return min((one.status for one in self.findings), key=list(ExitStatus).index, default=ExitStatus.REPRODUCED)

    def differs(self, *names: str) -> bool:
        return any(difference.name in names for difference in self.differences)

    @property
    def judges_speed(self) -> bool:
        """Only on the recorded model, with as many threads or multiprocessors."""
        same = not self.differs("device", "architecture", "threads", "multiprocessors")
        return self.record.measured and self.device is not None and same

    @property
    def compares_bits(self) -> bool:
        return self.judges_speed and not self.differs("compiler", "flags")

    def as_json(self) -> dict[str, object]:
        return {
            "name": self.record.name,
            "status": int(self.status),
            "outcome": self.status.name.lower(),
            "findings": [{"status": int(finding.status), "text": finding.text} for finding in self.findings],
            "tolerance": self.tolerance,
            "speed_judged": self.judges_speed and self.was_timed,
            "differences": [asdict(difference) for difference in self.differences],
            "warnings": self.warnings,
            **self.figures_json(),
        }

    def remarks(self) -> Iterator[str]:
        if self.status != ExitStatus.EDITED:
            yield "Sources: all match their hashes."
        if self.device and self.record.measured and not self.differences:
            yield "Environment: as recorded."
        for one in self.differences:
            yield f"Environment: {one.name} was {one.recorded or 'unknown'}, and is {one.here or 'unknown'} here."
        if not self.was_timed:
            return
        if not self.record.measured:
            yield "This folder is unmeasured: it records no speed and no bits to compare with."
        elif not self.judges_speed:
            yield "This is not the recorded device: speed is shown but not judged, and bits are not compared."
        elif self.differs("compiler", "flags"):
            yield "This is not the recorded compiler, or not its flags: bits are not compared."

    def show(self) -> None:
        console, record = plain_console(), self.record
        origin = f"recorded on {record.device.name}" if record.measured else f"emitted for {record.device.arch}"
        say(console, f"{record.name}: {self.title}, {origin}", "bold")
        self.show_figures(console)
        for remark in self.remarks():
            say(console, remark)
        for warning in self.warnings:
            say(console, f"warning: {warning}", "yellow")
        for finding in sorted(self.findings, key=lambda finding: list(ExitStatus).index(finding.status)):
            say(console, f"{HEADINGS[finding.status]}: {finding.text}", "bold red")
        if not self.findings:
            claims = ", ".join(["the accuracy contract holds", *self.claims()])
            say(console, f"{'Reproduced' if record.measured else 'Checked'}: {claims}.", "bold green")


def differences(record: Record, device: Device, environment: Environment) -> list[Difference]:
    def facts(device: Device, environment: Environment) -> dict[str, str]:
        return {
            "device": device.name,
            "architecture": device.arch,
            "threads" if record.device.kind == "cpu" else "multiprocessors": str(device.units),
            "shared memory": figures.size(device.smem_bytes),
            "memory": figures.size(device.memory_bytes),
            **asdict(environment),
        }

    recorded, here = facts(record.device, record.environment), facts(device, environment)
    known = recorded if record.measured else ("architecture", "gemmsmith", "python")
    return [Difference(name, recorded[name], here[name]) for name in known if recorded[name] != here[name]]


@contextlib.contextmanager
def scratch_cache() -> Iterator[Path]:
    """An empty kernel cache for this process and its workers, so that no earlier build stands in for the sources."""
    before, native = os.environ.get("GEMMSMITH_CACHE"), None
    with contextlib.suppress(OSError):
        native = find_library(*native_build())  # it is no kernel, and slow to build
    with tempfile.TemporaryDirectory(prefix="gemmsmith-") as scratch:
        os.environ["GEMMSMITH_CACHE"] = str(Path(scratch, "cache"))
        try:
            if native:
                shutil.copytree(native.parents[1], writable_cache() / native.parents[1].name)
            yield Path(scratch)
        finally:
            if before is None:
                del os.environ["GEMMSMITH_CACHE"]
            else:
                os.environ["GEMMSMITH_CACHE"] = before
