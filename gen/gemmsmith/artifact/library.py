"""The manifest of a library: a few kernels for any shape, and the regions in which each is the best."""

import re
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import ClassVar

from gemmsmith.artifact.manifest import (
    FORMAT,
    BaseRecord,
    Environment,
    read_kind,
)
from gemmsmith.artifact.measurement import plausible
from gemmsmith.protocol.operator import DEFAULT_OPERATOR, BaseSpec, Shape, arithmetic_name
from gemmsmith.runtime.regions import ENDLESS, MAX_SIZE, Region
from gemmsmith.targets.device import Device

SHIPPED = Path(__file__).parents[1] / "shipped"


def stored(shape: Shape) -> tuple[int, ...]:
    return tuple(map(int, shape))


def shape_of(numbers: tuple[int, ...], spec: BaseSpec) -> Shape:
    """Undoes `stored`, for a shape of the spec's operator."""
    typical = spec.shape
    if len(numbers) == len(typical) and 0 <= min(numbers) <= max(numbers) <= MAX_SIZE:
        shape = typical._make(type(field)(number) for field, number in zip(typical, numbers, strict=True))
        if shape.work:
            return shape
    raise ValueError(f"{list(numbers[:9])} is not a shape")


@dataclass(frozen=True)
class Area:
    """Shapes for which one kernel is the best."""

    bounds: dict[str, tuple[int, ...]]  # by measure, its least and greatest value
    speedup: float | None = None
    timed: dict[str, tuple[int, ...]] = field(default_factory=dict)  # narrower bounds, to which the speed-up is held

    @property
    def whole(self) -> Region:
        return region_of(self.bounds, None)

    @property
    def regions(self) -> list[Region]:
        """The first that holds a shape counts."""
        return [region_of(self.bounds | self.timed, self.speedup), *[self.whole] * bool(self.timed)]

    def spell(self, example: Shape) -> str:
        def bound(name: str, lo: int, hi: int) -> str:
            if isinstance(getattr(example, name), bool):
                return name if lo else f"not {name}"
            return f"{lo:,} ≤ " * (lo > 0) + name + f" ≤ {hi:,}" * (hi < ENDLESS)

        whole, timed = ("; ".join(bound(name, *ends) for name, ends in x.items()) for x in (self.bounds, self.timed))
        return (whole or "every shape") + f" (served where {timed})" * bool(timed)


def region_of(bounds: dict[str, tuple[int, ...]], speedup: float | None) -> Region:
    return Region(tuple((name, lo, hi) for name, (lo, hi) in bounds.items()), speedup)


@dataclass(frozen=True)
class Member:
    """One kernel, which is built once for each variant of its spec."""

    source: str  # a file name
    spec: BaseSpec
    family: str
    knobs: dict[str, int]
    regions: list[Area]
    checks: int = 0  # calls on which its builds were checked
    judged_at: tuple[int, ...] = ()  # a shape at which it kept the whole accuracy contract
    checksum: str = ""  # of its result there

    def __post_init__(self) -> None:
        if self.judged_at:
            shape_of(self.judged_at, self.spec)
        for name, ends in (bound for area in self.regions for bound in [*area.bounds.items(), *area.timed.items()]):
            if len(ends) != 2 or not isinstance(getattr(self.spec.shape, name, None), int):
                raise ValueError(f"a region cannot be bounded by {name[:40]!r} = {list(ends[:3])}")

    @cached_property
    def ordered_regions(self) -> tuple[Region, ...]:
        return tuple(region for area in self.regions for region in area.regions)

    @property
    def name(self) -> str:
        return Path(self.source).stem

    def __str__(self) -> str:
        return " ".join([self.family, *(f"{name}={value}" for name, value in self.knobs.items())])


@dataclass(frozen=True)
class HeldOutShape:
    """The kernel that the regions give a shape which had no part in fitting them, beside torch."""

    shape: tuple[int, ...]  # see `stored`
    times_us: tuple[float, ...]  # a call, by the device's clock and in a loop: that kernel's, and then torch's
    earlier_us: tuple[float, ...] = ()  # the same two for the library before. Where it left the loop to torch, torch's
    spec: int | None = None  # a place in the library's specs. By default the first that takes the shape

    def __post_init__(self) -> None:
        if len(self.times_us) != 4 or not all(map(plausible, self.times_us)):
            raise ValueError("timings must be positive, and come in fours")
        if len(self.earlier_us) not in (0, 2) or not all(map(plausible, self.earlier_us)):
            raise ValueError("an earlier library's timings must be positive, and come in pairs")


@dataclass(frozen=True)
class Library(BaseRecord):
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
    quirks: tuple[str, ...] = ()  # see records.py. They follow from the format, and are not stored
    upgraded: bool = False  # the kernels were rendered again after they were measured

    kind: ClassVar[str] = "library"
    stored_first: ClassVar[tuple[str, ...]] = ("format", "kind")
    measured: ClassVar[bool] = True
    parts: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        if not self.entries or not all(member.spec.any_shape for member in self.entries):
            raise ValueError("entries must hold kernels for any shape")
        for outcome in self.held_out:
            shape_of(outcome.shape, self.spec)
            if outcome.spec is not None and not 0 <= outcome.spec < len(self.specs):
                raise ValueError(f"a held-out shape cannot be of spec {outcome.spec}")
        super().__post_init__()
        if strays := [name for name in self.sources if not re.fullmatch(r"(\w+/)?\w+\.\w+", name)]:
            raise ValueError(f"sources cannot list {strays[0][:40]!r}")
        if missing := [member.source for member in self.entries if member.source not in self.sources]:
            raise ValueError(f"sources must list {missing[0][:40]!r}")

    @property
    def spec(self) -> BaseSpec:
        """The first of them. All have the same operator, dtype and precision."""
        return self.entries[0].spec

    @property
    def subject(self) -> object:
        return self.spec.op, self.spec.dtype, self.spec.precision

    @property
    def title(self) -> str:
        return f"{self.spec.op} of " * (self.spec.op != DEFAULT_OPERATOR) + f"any shape in {self.arithmetic}"

    @property
    def arithmetic(self) -> str:
        return arithmetic_name(self.spec.dtype, self.spec.precision)

    @cached_property
    def specs(self) -> tuple[BaseSpec, ...]:
        return tuple(dict.fromkeys(member.spec for member in self.entries))

    @property
    def has_kinds(self) -> bool:
        """Whether its kernels differ in what they compute or take."""
        return len(self.specs) > 1

    def fits(self, device: Device) -> bool:
        """GPUs of one architecture, size and rate, such as an H100 and an H200, share their regions. CPUs do not."""
        if device.kind == "cpu":  # as for a winner, with any number of threads: torchrun gives each rank one
            return (device.arch, device.name) == (self.device.arch, self.device.name)
        return device.units == self.device.units and device.keeps_up_with(self.device)

    def choose(self, shape: Shape, spec: BaseSpec | None = None) -> tuple[Member, Region] | None:
        """Among the kernels of `spec`, or by default of the first one that takes the shape."""
        known: dict[str, int] = {}
        spec = spec or next((one for one in self.specs if one.takes(shape)), None)
        members = (member for member in self.entries if member.spec == spec)
        return next(((x, region) for x in members for region in x.ordered_regions if region.holds(shape, known)), None)


def read_library(folder: Path) -> Library:
    return read_kind(folder, Library)


@lru_cache(maxsize=32)
def read_once(folder: Path, manifest: bytes) -> Library:
    """For each content of its manifest. That takes tens of milliseconds, and every entry of `use` asks."""
    return read_library(folder)


def shipped_libraries(arithmetic: str | None = None) -> dict[Path, Library]:
    """Those that come with gemmsmith, by folder. With an `arithmetic`, such as tf32, no other is even read."""
    folders = (path.parent for path in sorted(SHIPPED.glob("*/manifest.json")))
    wanted = (folder for folder in folders if arithmetic in (None, arithmetic_by_name(folder)))
    return {folder: read_once(folder, (folder / "manifest.json").read_bytes()) for folder in wanted}


def arithmetic_by_name(folder: Path) -> str:
    """As `tune --any-shape` names it."""
    return next((word for word in folder.name.split("_") if re.fullmatch(r"(tf|b?float|complex)\d+", word)), "float32")
