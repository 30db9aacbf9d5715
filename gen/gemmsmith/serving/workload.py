"""workload.json: the calls that a program made, and which of them one problem serves."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gemmsmith.artifact.records import read_versioned
from gemmsmith.errors import InputError
from gemmsmith.protocol.operator import BaseCall, axes_in

FORMAT = 3
MOST_BYTES = 64 << 20
NO_KERNELS = "no kernels for this dtype or precision"
PRICE_OF_A_SIZE = 3  # a problem takes a further size at run time only if it then serves over this many times the shapes

Sizes = tuple[int, ...]
Group = tuple[str | None, list["Usage"]]


@dataclass(frozen=True)
class Usage:
    product: BaseCall
    calls: int
    time_us: float  # of all calls together

    def __post_init__(self) -> None:
        if self.calls < 1 or self.time_us < 0:
            raise ValueError("calls must be positive, and time_us not negative")
        try:
            self.product.check()
        except InputError as error:
            raise ValueError(f"{self.product}: {error}") from None

    @property
    def flops(self) -> int:
        return self.calls * self.product.flops


@dataclass(frozen=True)
class Workload:
    products: list[Usage]

    def __add__(self, other: "Workload") -> "Workload":
        """The costliest product first."""
        calls: Counter[BaseCall] = Counter()
        times_us: dict[BaseCall, float] = defaultdict(float)
        for usage in self.products + other.products:
            calls[usage.product] += usage.calls
            times_us[usage.product] += usage.time_us
        usages = (Usage(product, count, round(times_us[product], 1)) for product, count in calls.items())
        return Workload(sorted(usages, key=lambda usage: -usage.time_us))


def read_workload(path: Path) -> Workload:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB")
    return read_versioned(path, Workload, FORMAT, "not a workload that `gemmsmith record` wrote")


def grouped(usages: list[Usage]) -> Iterator[Group]:
    """Calls that one problem serves, the one to tune for first, and the sizes that it takes at run time."""
    groups: dict[tuple[str | None, Hashable], list[Usage]] = defaultdict(list)
    for usage in sorted(usages, key=lambda usage: -usage.flops):
        groups[usage.product.tuned_with()].append(usage)
    for (dynamic, _), members in groups.items():
        if len(axes := axes_in(dynamic)) > 1:
            yield from divided(members, axes)
        else:
            yield dynamic if sizes_in(members) > 1 else None, members


def divided(usages: list[Usage], axes: list[str]) -> Iterator[Group]:
    """Into series, such as the lengths of a cache, and single shapes."""
    by_sizes: dict[Sizes, list[Usage]] = defaultdict(list)
    for usage in usages:
        by_sizes[tuple(getattr(usage.product.shapes[0], axis) for axis in axes)].append(usage)
    while series := best_series(list(by_sizes)):
        varying = (axis for axis, *sizes in zip(axes, *series, strict=True) if len(set(sizes)) > 1)
        yield ",".join(varying), middle_first([usage for sizes in series for usage in by_sizes.pop(sizes)])
    yield from ((None, members) for members in by_sizes.values())


def best_series(shapes: list[Sizes]) -> list[Sizes] | None:
    """Shapes that have some of their sizes in common. The first size is the batch, which is free to vary.

    It takes three, and more where several other sizes vary. So a model's few unrelated products keep their own kernels.
    """
    best, best_merit = None, 0.0
    for fixed in itertools.product((True, False), repeat=len(shapes[0]) - 1) if shapes else ():
        alike: dict[Sizes, list[Sizes]] = defaultdict(list)
        for sizes in shapes:
            alike[tuple(itertools.compress(sizes[1:], fixed))].append(sizes)
        for series in (one for one in alike.values() if len(one) > 2):
            _, *others = zip(*series, strict=True)
            # Sizes that are always equal, as the two lengths in self-attention, count as one.
            varying = len({sizes for sizes in others if len(set(sizes)) > 1})
            if len(series) > 1 + varying and (merit := len(series) / PRICE_OF_A_SIZE**varying) > best_merit:
                best, best_merit = series, merit
    return best


def middle_first(usages: list[Usage]) -> list[Usage]:
    """Half of the work is in calls up to that one's size. A winner is timed only up to 4 times its own sizes."""
    ordered = sorted(usages, key=lambda usage: usage.product.flops)
    totals = list(itertools.accumulate(usage.flops for usage in ordered))
    return [ordered.pop(bisect.bisect_left(totals, totals[-1] / 2)), *ordered]


def sizes_in(usages: list[Usage]) -> int:
    return len({usage.product.forward.shapes[0] for usage in usages})
