"""workload.json: the calls that a program made, and which of them one problem serves."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

from gemmsmith.artifact.records import read_versioned
from gemmsmith.errors import InputError
from gemmsmith.protocol.operator import BaseCall

FORMAT = 3
MOST_BYTES = 64 << 20
NO_KERNELS = "no kernels for this dtype or precision"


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


def grouped(usages: list[Usage]) -> list[tuple[str | None, list[Usage]]]:
    """Calls that one problem serves, the one with the most work first, and the size that it takes at run time."""
    groups: dict[tuple[str | None, Hashable], list[Usage]] = defaultdict(list)
    for usage in sorted(usages, key=lambda usage: -usage.calls * usage.product.flops):
        groups[usage.product.tuned_with()].append(usage)
    return [(axis if sizes_in(members) > 1 else None, members) for (axis, _), members in groups.items()]


def sizes_in(usages: list[Usage]) -> int:
    return len({usage.product.forward.shapes[0] for usage in usages})
