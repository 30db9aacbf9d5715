"""The manifest of a library: a few kernels for any shape, and the regions in which each is the best."""

import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import ClassVar

from gemmsmith.artifact.manifest import FORMAT, Environment, edited_sources, read_kind, write_manifest
from gemmsmith.artifact.measurement import plausible
from gemmsmith.ops.matmul.runtime.selector import Entry, Shape
from gemmsmith.ops.matmul.runtime.shapes import MAX_SIZE
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.runtime.code import read_code
from gemmsmith.runtime.regions import ENDLESS, Region
from gemmsmith.targets.device import Device

SHIPPED = Path(__file__).parents[1] / "shipped"


def stored(shape: Shape) -> tuple[int, ...]:
    return tuple(map(int, shape))


def shape_of(numbers: tuple[int, ...]) -> Shape:
    if len(numbers) != len(Shape._fields) or not 1 <= min(numbers[:4]) <= max(numbers) <= MAX_SIZE:
        raise ValueError(f"{list(numbers[:9])} is not a shape")
    batch, m, n, k, *flags = numbers
    return Shape(batch, m, n, k, *map(bool, flags))


@dataclass(frozen=True)
class Area:
    """Shapes for which one kernel is the best."""

    bounds: dict[str, tuple[int, ...]]  # by measure, its least and greatest value
    speedup: float | None = None
    timed: dict[str, tuple[int, ...]] = field(default_factory=dict)  # narrower bounds, to which the speed-up is held

    def __post_init__(self) -> None:
        for name, ends in [*self.bounds.items(), *self.timed.items()]:
            if len(ends) != 2 or not isinstance(getattr(Shape(1, 1, 1, 1), name, None), int):
                raise ValueError(f"a region cannot be bounded by {name[:40]!r} = {list(ends[:3])}")

    @property
    def whole(self) -> Region:
        return region_of(self.bounds, None)

    @property
    def regions(self) -> list[Region]:
        """In the order for `select`."""
        return [region_of(self.bounds | self.timed, self.speedup), *[self.whole] * bool(self.timed)]

    def __str__(self) -> str:
        served = f" (served where {spell_bounds(self.timed)})" if self.timed else ""
        return (spell_bounds(self.bounds) or "every shape") + served


def region_of(bounds: dict[str, tuple[int, ...]], speedup: float | None) -> Region:
    """Fields come first: they are read several times as fast as the measures that are worked out from them."""
    names = sorted(bounds, key=lambda name: (name not in Shape._fields, name in ("elements", "intensity")))
    return Region(tuple((name, bounds[name][0], bounds[name][1]) for name in names), speedup)


def spell_bounds(bounds: dict[str, tuple[int, ...]]) -> str:
    def bound(name: str, lo: int, hi: int) -> str:
        if isinstance(getattr(Shape(1, 1, 1, 1), name), bool):
            return name if lo else f"not {name}"
        return f"{lo:,} ≤ " * (lo > 0) + name + f" ≤ {hi:,}" * (hi < ENDLESS)

    return "; ".join(bound(name, *ends) for name, ends in bounds.items())


@dataclass(frozen=True)
class Member:
    """One kernel. On a GPU it is built once for each layout."""

    source: str  # a file name
    spec: KernelSpec
    family: str
    knobs: dict[str, int]
    regions: list[Area]
    checks: int = 0  # calls on which its builds were checked
    judged_at: tuple[int, ...] = (1, 1, 1, 1, 0, 0, 0, 0)  # a shape at which it kept the whole accuracy contract
    checksum: str = ""  # of its result there

    def __post_init__(self) -> None:
        shape_of(self.judged_at)

    @property
    def name(self) -> str:
        return Path(self.source).stem

    def __str__(self) -> str:
        return " ".join([self.family, *(f"{name}={value}" for name, value in self.knobs.items())])


@dataclass(frozen=True)
class HeldOutShape:
    """The kernel that the regions give a shape which had no part in fitting them, beside torch."""

    shape: tuple[int, ...]  # Shape's fields
    times_us: tuple[float, ...]  # a call, by the device's clock and in a loop: that kernel's, and then torch's

    def __post_init__(self) -> None:
        shape_of(self.shape)
        if len(self.times_us) != 4 or not all(map(plausible, self.times_us)):
            raise ValueError("timings must be positive, and come in fours")


@dataclass(frozen=True)
class Library:
    name: str
    command: str
    device: Device
    environment: Environment
    seed: int
    entries: list[Member]
    sources: dict[str, str]  # by file name: source_hash of its text
    held_out: tuple[HeldOutShape, ...] = ()
    warnings: tuple[str, ...] = ()
    format: int = FORMAT
    upgraded: bool = False  # the kernels were rendered again after they were measured

    kind: ClassVar[str] = "library"
    measured: ClassVar[bool] = True
    parts: ClassVar[tuple[str, ...]] = ()
    winner_sources: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        if not self.entries or not all(member.spec.any_shape for member in self.entries):
            raise ValueError("entries must hold kernels for any shape")
        if not re.fullmatch(r"cpu|sm_[0-9]{2,3}a?", self.device.arch):
            raise ValueError(f"device.arch cannot be {self.device.arch[:40]!r}")
        if strays := [name for name in self.sources if not re.fullmatch(r"(include/)?\w+\.\w+", name)]:
            raise ValueError(f"sources cannot list {strays[0][:40]!r}")
        if missing := [member.source for member in self.entries if member.source not in self.sources]:
            raise ValueError(f"sources must list {missing[0][:40]!r}")

    @property
    def spec(self) -> KernelSpec:
        return self.entries[0].spec

    @property
    def subject(self) -> object:
        return self.spec.dtype

    @property
    def title(self) -> str:
        return f"any shape in {self.spec.dtype}"

    def fits(self, device: Device) -> bool:
        """GPUs of one architecture, size and rate, such as an H100 and an H200, share their regions. CPUs do not."""
        if device.kind == "cpu":  # as for a winner, with any number of threads: torchrun gives each rank one
            return (device.arch, device.name) == (self.device.arch, self.device.name)
        return device.units == self.device.units and device.keeps_up_with(self.device)

    def selector_entries(self, folder: Path | None) -> list[Entry]:
        """For `select`. Without a folder they hold no code, and only say which kernel a shape gets."""
        return [
            Entry(member.name, member.spec.kernel(code), self.device.arch, regions)
            for member in self.entries
            for regions in [tuple(region for area in member.regions for region in area.regions)]
            for code in [read_code(folder / member.source) if folder else ""]
        ]

    def edited_sources(self, folder: Path) -> list[str]:
        return edited_sources(folder, self.sources)

    def as_json(self) -> dict[str, object]:
        return {"format": self.format, "kind": self.kind, **asdict(self)}

    def write(self, folder: Path) -> None:
        write_manifest(folder, self.as_json())


def read_library(folder: Path) -> Library:
    return read_kind(folder, Library, FORMAT)


def shipped_libraries() -> dict[Path, Library]:
    """Those that come with gemmsmith, by folder."""
    return {path.parent: read_library(path.parent) for path in sorted(SHIPPED.glob("*/manifest.json"))}
