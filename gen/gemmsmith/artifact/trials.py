"""trials.jsonl: one line a finished trial, only ever appended to."""

import contextlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from gemmsmith.artifact.records import decode
from gemmsmith.families import StoredConfig

FORMAT = 2  # format 1 had other names for some knobs
TRIALS = "trials.jsonl"


@dataclass(frozen=True)
class Trial(StoredConfig):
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
    """Every whole line of a known format. A kill can tear the last one; that trial had not finished."""
    trials = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):
            content = json.loads(line)
            trial = decode(Trial, content)
            if content.get("format") in range(1, FORMAT + 1):
                trials.append(trial)
    return trials


def append_trials(path: Path, trials: list[Trial]) -> None:
    with path.open("a+b") as file:
        size = file.seek(0, os.SEEK_END)
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            file.write(b"\n")
        file.writelines(json.dumps({"format": FORMAT, **asdict(trial)}).encode() + b"\n" for trial in trials)
        file.flush()
        os.fsync(file.fileno())
