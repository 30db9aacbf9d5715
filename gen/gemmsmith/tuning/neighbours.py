"""What won for similar products, in the folders beside the one that is being tuned."""

import contextlib
import math
from dataclasses import dataclass, fields
from pathlib import Path

from gemmsmith.artifact.manifest import FORMAT, MANIFEST, MOST_BYTES
from gemmsmith.artifact.records import read_versioned
from gemmsmith.errors import InputError
from gemmsmith.families import FAMILIES
from gemmsmith.families.base import Config
from gemmsmith.spec.problem import ROLES, Gemm, Problem
from gemmsmith.targets.device import Device

MOST_HINTS = 3
MOST_DISTANCE = 6.0


@dataclass(frozen=True)
class Choice:
    family: str
    knobs: dict[str, int]


@dataclass(frozen=True)
class Summary:
    """The part of a manifest that matters here. Decoding its measurements too would take many times as long."""

    problem: Problem
    device: Device
    measured: bool
    kernels: dict[str, Choice]


def read_neighbours(folder: Path, device: Device) -> list[tuple[Gemm, Choice]]:
    """Every winner that was measured on this model of device, in a readable folder beside `folder`."""
    winners = []
    for sibling in sorted(folder.parent.glob("*")):
        with contextlib.suppress(InputError, OSError):
            path = sibling / MANIFEST
            if sibling != folder and path.is_file() and path.stat().st_size <= MOST_BYTES:
                summary = read_versioned(path, Summary, FORMAT, "damaged")
                if summary.measured and (summary.device.name, summary.device.arch) == (device.name, device.arch):
                    roles = (role for role in ROLES if role in summary.kernels)
                    winners += [(summary.problem.gemm(role), summary.kernels[role]) for role in roles]
    return winners


def distance(one: Gemm, other: Gemm) -> float:
    """In doublings of a size. An operand in another layout counts as one."""
    if (one.dtype, one.precision) != (other.dtype, other.precision):
        return math.inf
    doublings = sum(abs(math.log2(getattr(one, size) / getattr(other, size))) for size in ("batch", "m", "n", "k"))
    return doublings + (one.transpose_a != other.transpose_a) + (one.transpose_b != other.transpose_b)


def snap(choice: Choice, estimates: dict[Config, float]) -> Config | None:
    """The most similar legal config of the same family. A knob that `choice` lacks is taken at its default."""
    if choice.family not in FAMILIES:
        return None
    defaults = FAMILIES[choice.family]()
    knobs = defaults.knobs | choice.knobs
    wishes = [(item.name, math.log1p(abs(knobs[item.name])), 1 + item.metadata["coarse"]) for item in fields(defaults)]

    def remoteness(config: Config) -> float:
        return math.fsum(weight * abs(math.log1p(getattr(config, name)) - wish) for name, wish, weight in wishes)

    return min((config for config in estimates if config.family == choice.family), key=remoteness, default=None)


def hints(gemm: Gemm, estimates: dict[Config, float], neighbours: list[tuple[Gemm, Choice]]) -> list[Config]:
    """The winners of the nearest products, made legal for `gemm`."""
    nearest = sorted(neighbours, key=lambda neighbour: distance(gemm, neighbour[0]))[:MOST_HINTS]
    snapped = (snap(choice, estimates) for other, choice in nearest if distance(gemm, other) <= MOST_DISTANCE)
    return list(dict.fromkeys(filter(None, snapped)))
