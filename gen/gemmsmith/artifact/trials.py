"""trials.jsonl: one line a finished trial, only ever appended to."""

from dataclasses import asdict, dataclass
from pathlib import Path

from gemmsmith.artifact.records import append_to_log, read_log

FORMAT = 2
TRIALS = "trials.jsonl"


@dataclass(frozen=True)
class Trial:
    context: str  # stands for the problem, device, compiler, templates and seed: only equal contexts compare
    role: str
    stage: str  # "search", or "final" for a finalist's second timing or its rejection
    family: str
    knobs: dict[str, int]
    estimate_us: float
    time_us: float | None = None
    cause: str | None = None  # why it failed: compile, crash, hang, memory, launch, overrun, wrong or unstable
    detail: str = ""


def read_trials(path: Path) -> list[Trial]:
    return list(read_log(path, {None: Trial}, FORMAT))


def append_trials(path: Path, trials: list[Trial]) -> None:
    append_to_log(path, ({"format": FORMAT, **asdict(trial)} for trial in trials), sync=True)
