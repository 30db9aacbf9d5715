"""What won for similar problems, in the folders beside the one that is being tuned."""

import contextlib
import heapq
import math
from dataclasses import dataclass, fields
from pathlib import Path

from gemmsmith.artifact.manifest import FORMAT, MANIFEST, MOST_BYTES
from gemmsmith.artifact.records import read_versioned
from gemmsmith.errors import InputError
from gemmsmith.protocol.config import Config
from gemmsmith.protocol.operator import BaseProblem, BaseSpec
from gemmsmith.targets.device import Device

MOST_HINTS = 3
MOST_DISTANCE = 6.0


@dataclass(frozen=True)
class SavedConfig:
    family: str
    knobs: dict[str, int]

    def __str__(self) -> str:
        return " ".join([self.family, *(f"{name}={value}" for name, value in self.knobs.items())])


@dataclass(frozen=True)
class Neighbour:
    """The part of a manifest that matters here."""

    problem: BaseProblem
    device: Device
    measured: bool
    kernels: dict[str, SavedConfig]


def read_neighbours(folder: Path, device: Device) -> list[tuple[BaseSpec, SavedConfig]]:
    """Every winner that was measured on this model of device, in a readable folder beside `folder`."""
    winners = []
    for sibling in sorted(folder.parent.glob("*")):
        with contextlib.suppress(InputError, OSError):
            path = sibling / MANIFEST
            if sibling != folder and path.is_file() and path.stat().st_size <= MOST_BYTES:
                neighbour = read_versioned(path, Neighbour, FORMAT, "damaged")
                if neighbour.measured and (neighbour.device.name, neighbour.device.arch) == (device.name, device.arch):
                    roles = (role for role in neighbour.problem.roles if role in neighbour.kernels)
                    winners += [(neighbour.problem.spec(role), neighbour.kernels[role]) for role in roles]
    return winners


def snap(choice: SavedConfig, estimates: dict[Config, float]) -> Config | None:
    """The most similar legal config of the same family. A knob that `choice` lacks is taken at its default."""
    if not (alike := [config for config in estimates if config.family == choice.family]):
        return None
    defaults = type(alike[0])()
    knobs = defaults.knobs | choice.knobs
    wishes = [(item.name, math.log1p(abs(knobs[item.name])), 1 + item.metadata["coarse"]) for item in fields(defaults)]

    def remoteness(config: Config) -> float:
        return math.fsum(weight * abs(math.log1p(getattr(config, name)) - wish) for name, wish, weight in wishes)

    return min(alike, key=remoteness)


def hints(
    spec: BaseSpec, estimates: dict[Config, float], neighbours: list[tuple[BaseSpec, SavedConfig]]
) -> list[Config]:
    """The winners of the nearest specs, made legal for `spec`."""
    nearest = heapq.nsmallest(MOST_HINTS, (x for x in neighbours if x[0].op == spec.op), lambda x: spec.distance(x[0]))
    snapped = (snap(choice, estimates) for other, choice in nearest if spec.distance(other) <= MOST_DISTANCE)
    return list(dict.fromkeys(filter(None, snapped)))
