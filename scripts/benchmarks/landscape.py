"""A landscape is the time of every config in a stated space, for one product on one device. This is its file."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gemmsmith.artifact.records import read_versioned
from gemmsmith.errors import InputError
from gemmsmith.ops.matmul.families import FAMILIES
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.config import Config
from gemmsmith.targets.device import Device

FORMAT = 1
PROBLEMS = ("folded", "few_rows_fp16", "vocabulary_bf16")
RACE_ROUNDS = 2
DATA = Path("tests/data")


@dataclass(frozen=True)
class Point:
    family: str
    knobs: dict[str, int]
    estimate_us: float  # when the landscape was recorded
    trial_us: float | None = None  # one timing, as a search sees it
    time_us: float | None = None  # from many races. Both are None for a config that failed

    @property
    def config(self) -> Config:
        return FAMILIES[self.family](**self.knobs)


@dataclass(frozen=True)
class Landscape:
    device: Device
    spec: KernelSpec
    points: list[Point]  # the cost model's best first
    race_error: float = 0.0  # among the fastest configs, the relative standard error of one race
    time_error: float = 0.0  # and of time_us

    def write(self, path: Path) -> None:
        """One line a config."""
        content: dict[str, Any] = {"format": FORMAT, **asdict(self)}
        points = ",\n".join(f"  {json.dumps(point)}" for point in content.pop("points"))
        head = "".join(f' "{key}": {json.dumps(value)},\n' for key, value in content.items())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'{{\n{head} "points": [\n{points}\n ]\n}}\n', encoding="utf-8")


def read_landscape(path: Path) -> Landscape:
    if not path.is_file():
        raise InputError(f"there is no {path}: `scripts/benchmark landscapes` records it, on a GPU")
    return read_versioned(path, Landscape, FORMAT, "damaged")
