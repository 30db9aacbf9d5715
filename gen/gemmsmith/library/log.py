"""A library's trials.jsonl: all that was measured, a line at a time, so that a search resumes and can be refitted."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from gemmsmith.artifact.records import append_to_log, read_log
from gemmsmith.tuning.neighbours import SavedConfig

FORMAT = 2


@dataclass(frozen=True)
class Start:
    """The lines after it name a candidate by its place in this list."""

    context: str  # stands for the dtype, device, compiler, templates and seed
    candidates: list[SavedConfig]


@dataclass(frozen=True)
class Sample:
    """One shape's timings: for a call, the device's microseconds and the host's."""

    place: int  # in the seed's spread
    shape: tuple[int, ...]
    spent_s: float
    torch_us: tuple[float, ...]
    times_us: list[tuple[float, ...]]  # by candidate. A single number is a guess, for one that was not timed
    earlier: int | None = None  # the candidate that the library before chose here
    was_served: bool = False  # by that library


@dataclass(frozen=True)
class Fault:
    candidate: int
    cause: str  # as for a Trial
    detail: str


@dataclass(frozen=True)
class Check:
    """One that was passed."""

    candidate: int
    shape: tuple[int, ...]
    checksum: str = ""  # of the result's bits, where the whole contract was judged


Line = Start | Sample | Fault | Check
KINDS: dict[str | None, type[Line]] = {kind.__name__.lower(): kind for kind in (Start, Sample, Fault, Check)}


@dataclass
class Log:
    path: Path
    context: str = ""
    candidates: list[SavedConfig] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)

    @classmethod
    def sections(cls, path: Path) -> dict[str, "Log"]:
        """By context, one for each of the library's specs. A Start begins its section afresh."""
        logs, log = {}, cls(path)
        for line in read_log(path, KINDS, FORMAT):
            if isinstance(line, Start):
                log = logs[line.context] = cls(path)
            log._take(line)
        return logs

    @classmethod
    def read(cls, path: Path) -> "Log":
        """The last section."""
        return [cls(path), *cls.sections(path).values()][-1]

    def add(self, *lines: Line) -> None:
        for line in lines:
            self._take(line)
        append_to_log(
            self.path, ({"format": FORMAT, "kind": type(x).__name__.lower(), **asdict(x)} for x in lines), sync=False
        )

    def _take(self, line: Line) -> None:
        if isinstance(line, Start):
            self.context, self.candidates = line.context, line.candidates
            self.samples, self.faults, self.checks = [], [], []
        elif isinstance(line, Sample):
            if len(line.times_us) == len(self.candidates):
                self.samples.append(line)
        elif not 0 <= line.candidate < len(self.candidates):  # the line is damaged
            return
        elif isinstance(line, Fault):
            self.faults.append(line)
        else:
            self.checks.append(line)

    @property
    def sound(self) -> list[int]:
        """The candidates that have never failed."""
        return sorted(set(range(len(self.candidates))) - {fault.candidate for fault in self.faults})
