"""What `use` gained, and what is left."""

import ctypes
import shlex
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gemmsmith.protocol.operator import BaseCall
from gemmsmith.serving import causes
from gemmsmith.serving.providers import ANOTHER_DEVICE, ANOTHER_PRECISION, LIBRARY_LOSES, NOT_TUNED

if TYPE_CHECKING:  # it reads stats
    from gemmsmith.serving.comparison_summary import Summary

MOST_LINES = 20
MOST_COMMANDS = 5
MOST_PRODUCTS = 100_000  # beyond these, sizes are counted to three binary digits, so that the stats stop growing
NEXT_TO_NOTHING = 0.05  # of the FLOPs
SHORT_OF_MEMORY = "no memory for the kernel's workspace"
NOT_BUILT = "it cannot be built"
TUNING_MAY_HELP = (
    NOT_TUNED,
    ANOTHER_DEVICE,
    ANOTHER_PRECISION,
    LIBRARY_LOSES,
    "not measured to be faster at this size",
)


class Tally(ctypes.Structure):
    """As in templates/native/hook_decision.h, which counts in it."""

    _fields_ = (("calls", ctypes.c_int64), ("refused", ctypes.c_int64), ("refusal", ctypes.c_char_p))
    workspace_bytes = 0


class Miss(NamedTuple):
    product: BaseCall
    reason: str
    calls: int

    @property
    def flops(self) -> int:
        return self.calls * self.product.flops

    @property
    def command(self) -> str | None:
        """The one that would tune it, if that can help."""
        if self.product.tuning_obstacle or self.reason not in TUNING_MAY_HELP:
            return None
        flags = [
            *["--no-backward"] * (not self.product.backward),
            *["--device", "cpu"] * (self.product.device == "cpu"),
        ]
        return shlex.join(["gemmsmith", "tune", *self.product.problem().arguments(), *flags])


def rounded(size: int) -> int:
    spare = max(size.bit_length() - 3, 0)
    return (size + (1 << spare >> 1)) >> spare << spare


@dataclass
class Stats:
    """What happened inside a `use` block. With no kernel that beats torch, nothing is hooked and nothing counted."""

    hooked: bool = False
    passed_over: dict[Path, str] = field(default_factory=dict)  # kernels that serve nothing here, and why
    tallies: dict[tuple[BaseCall, str | None], Tally] = field(default_factory=dict, repr=False)  # None for a hit
    device_types: tuple[str, ...] = ()  # on which products are counted
    summarize: "Callable[[], Summary] | None" = field(default=None, repr=False)  # under `compare`

    def tally(self, product: BaseCall, reason: str | None) -> Tally:
        if len(self.tallies) >= MOST_PRODUCTS and (product, reason) not in self.tallies:
            sizes = {name: size for name, size in asdict(product).items() if type(size) is int}
            coarse: dict[str, Any] = {name: rounded(size) for name, size in sizes.items() if name not in product.exact}
            product = replace(product, **coarse)
        return self.tallies.setdefault((product, reason), Tally())

    @property
    def served(self) -> Counter[BaseCall]:
        """Calls that ran on our kernels, by product."""
        return +Counter(
            {product: tally.calls for (product, reason), tally in self.tallies.copy().items() if not reason}
        )

    @property
    def left(self) -> Counter[tuple[BaseCall, str]]:
        """Calls that stayed with torch, by product and reason."""
        left: Counter[tuple[BaseCall, str]] = Counter()
        for (product, reason), tally in self.tallies.copy().items():
            if reason:
                left[product, reason] += tally.calls
            elif tally.refused:
                left[product, f"the launch was refused: {tally.refusal.decode()}"] += tally.refused
        return +left

    @property
    def hits(self) -> int:
        return self.served.total()

    @property
    def misses(self) -> int:
        return self.left.total()

    @property
    def reasons(self) -> Counter[str]:
        reasons: Counter[str] = Counter()
        for (_, reason), calls in self.left.items():
            reasons[reason] += calls
        return reasons

    @property
    def workspace_bytes(self) -> int:
        """The most that one call has taken."""
        return max((tally.workspace_bytes for tally in self.tallies.copy().values() if tally.calls), default=0)

    @property
    def flops(self) -> int:
        """Of all calls, served or not. Those of a miss that torch decomposes are counted with its parts."""
        left = (product.flops * calls for (product, _), calls in self.left.items() if not product.decomposed)
        return self.flops_served + sum(left)

    @property
    def flops_served(self) -> int:
        return sum(product.flops * calls for product, calls in self.served.items())

    @property
    def flops_share(self) -> float:
        return self.flops_served / (self.flops or 1)

    @property
    def costliest_misses(self) -> list[Miss]:
        """All of them, by FLOPs."""
        return sorted((Miss(*miss, calls) for miss, calls in self.left.items()), key=lambda miss: -miss.flops)

    @property
    def compared(self) -> list[dict[str, Any]]:
        """Under `compare`, the times and errors of each kind of call, the costliest first."""
        return [kind.as_json() for kind in self.summarize().kinds] if self.summarize else []

    @property
    def comparison(self) -> dict[str, Any] | None:
        """Their totals, for the run and for each operator."""
        return self.summarize().overview() if self.summarize else None

    @property
    def notes(self) -> list[str]:
        """What the user should hear at the end, even without asking for the counts."""
        return self.notes_on_counts + (self.summarize().breaches if self.summarize else [])

    @property
    def notes_on_counts(self) -> list[str]:
        notes = []
        if self.hooked and not self.hits + self.misses:
            return [f"nothing was served: {causes.why_nothing_was_seen(self.device_types)}"]
        if self.misses and self.flops_share < NEXT_TO_NOTHING:
            notes += [f"{'next to ' * bool(self.hits)}nothing was served: {causes.main_cause(self.left)}"]
        return notes + [causes.CPP_WRAPPER] * (self.hooked and causes.has_cpp_wrapper_code())

    def as_json(self) -> dict[str, Any]:
        totals = ("hooked", "hits", "misses", "flops", "flops_served", "flops_share", "workspace_bytes", "notes")
        served = sorted(self.served.items(), key=lambda hit: -hit[0].flops * hit[1])
        counts = {name: getattr(self, name) for name in totals} | {
            "reasons": dict(self.reasons),
            "served": [{"product": asdict(hit), "calls": calls, "flops": calls * hit.flops} for hit, calls in served],
            "left": [
                miss._asdict() | {"product": asdict(miss.product), "flops": miss.flops, "command": miss.command}
                for miss in self.costliest_misses
            ],
            "passed_over": {str(source): reason for source, reason in self.passed_over.items()},
        }
        return counts | self.summarize().as_json() if self.summarize else counts

    def __str__(self) -> str:
        return f"{self.counts_as_text()}\n\n{self.summarize()}" if self.summarize else self.counts_as_text()

    def counts_as_text(self) -> str:
        if not self.hooked:
            cause = "No winner beats torch on this machine" if self.passed_over else "There are no winners"
            lines = [f"  {source}: {reason}" for source, reason in self.passed_over.items()]
            return "\n".join([f"{cause}, so torch ran untouched.", *abridged(lines)])
        misses, flops = self.costliest_misses, self.flops or 1
        share = min(self.flops_share, 0.999) if misses else self.flops_share  # "100%" is for when nothing is left
        head = f"{self.hits} calls ran on winners, and {self.misses} stayed with torch."
        head += f" The winners did {share:.1%} of the FLOPs."
        lines = [f"{miss.calls:8} {miss.flops / flops:6.1%} {miss.product}: {miss.reason}" for miss in misses]
        commands = list(dict.fromkeys(f"  {miss.command}" for miss in misses[:MOST_LINES] if miss.command))
        advice = ["To tune the costliest:", *commands[:MOST_COMMANDS]] if commands and not self.summarize else []
        table = ["   calls  FLOPs left with torch"] * bool(lines) + abridged(lines)
        return "\n".join([head, *table, *advice, *(f"Note: {note}." for note in self.notes_on_counts)])


def abridged(lines: list[str]) -> list[str]:
    return lines[:MOST_LINES] + [f"  and {len(lines) - MOST_LINES} more"] * (len(lines) > MOST_LINES)
