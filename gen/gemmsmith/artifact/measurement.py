"""What is measured of a winner, and what the figures amount to."""

import operator
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

TIE = 0.03
UNSTEADY = 0.10
CLOCK_JITTER_US = 2
RESAMPLES = 1000
HUGE = 1e30  # stands for an error that is not finite


def plausible(figure: float) -> bool:
    """Whether a clock could have given this time or rate. Ratios and logarithms of such figures are finite."""
    return 1e-6 <= figure <= 1e15


@dataclass(frozen=True)
class Errors:
    norm: float  # ||C - exact|| / ||exact||
    entry: float  # the largest |C - exact| / (|A| @ |B|)
    specials_agree: bool  # Inf and NaN stand where the exact product has them


@dataclass(frozen=True)
class Verdict:
    """The accuracy contract on one kind of input."""

    name: str
    passed: bool
    ours: Errors
    torch: Errors

    def __str__(self) -> str:
        if not self.ours.specials_agree:
            return f"Inf or NaN misplaced on {self.name} inputs"
        return (
            f"on {self.name} inputs the error is {self.ours.norm:.1e} in norm and {self.ours.entry:.1e} at worst,"
            f" where torch's is {self.torch.norm:.1e} and {self.torch.entry:.1e}"
        )


def median_us(rounds: list[list[float]]) -> float:
    return statistics.median(time_us for burst in rounds for time_us in burst)


def spread(times_us: Sequence[float]) -> float:
    """The width of the middle half as a share of the median, less what the clock itself adds."""
    low, middle, high = statistics.quantiles([*times_us] * 2, method="inclusive")
    return (high - low - CLOCK_JITTER_US) / middle


def burst_spread(*sides: list[list[float]]) -> float:
    return max(spread([time_us for burst in side for time_us in burst]) for side in sides)


def verdict_of(ratio: float, noise: float = 0.0) -> str:
    """What torch's time over a kernel's amounts to. `noise` is the spread of the times behind it."""
    return "faster" if ratio / (1 + noise) > 1 + TIE else "slower" if ratio * (1 + noise) < 1 - TIE else "tie"


@dataclass(frozen=True)
class Speed:
    """Whole calls beside torch's, and the one verdict that the console, the pages, the JSON and `use` all give.

    Bursts are the device's time, by round and call. Sustained figures are wall time a call in a loop: they come first.
    """

    bursts_us: list[list[float]]
    torch_bursts_us: list[list[float]]
    sustained_us: float
    torch_sustained_us: float
    sustained_spread: float = 0.0  # between the stretches of a loop, on the less steady side

    def __post_init__(self) -> None:
        bursts = [*self.bursts_us, *self.torch_bursts_us, [self.sustained_us, self.torch_sustained_us]]
        same_rounds = 0 < len(self.bursts_us) == len(self.torch_bursts_us)
        if not same_rounds or not all(burst and all(map(plausible, burst)) for burst in bursts):
            raise ValueError("timings must be positive, and come in the same rounds for both sides")
        if self.sustained_spread < 0:
            raise ValueError("sustained_spread cannot be negative")

    @property
    def time_us(self) -> float:
        return median_us(self.bursts_us)

    @property
    def torch_us(self) -> float:
        return median_us(self.torch_bursts_us)

    @property
    def ratio(self) -> float:
        """In bursts."""
        return self.torch_us / self.time_us

    @property
    def sustained_ratio(self) -> float:
        return self.torch_sustained_us / self.sustained_us

    @cached_property
    def interval(self) -> tuple[float, float]:
        """95% confidence for `ratio`. The bootstrap draws whole rounds, since calls in one round share its clocks."""
        rounds, draw = list(zip(self.bursts_us, self.torch_bursts_us, strict=True)), random.Random(0)
        samples = (draw.choices(rounds, k=len(rounds)) for _ in range(RESAMPLES))
        ratios = [
            median_us([pair[1] for pair in sample]) / median_us([pair[0] for pair in sample]) for sample in samples
        ]
        cuts = statistics.quantiles(ratios, n=40)
        return cuts[0], cuts[-1]

    @property
    def verdict(self) -> str:
        """The loop's: "faster", "slower" or "tie". A lead counts only if the bursts clearly show one too."""
        looped = verdict_of(self.sustained_ratio, self.sustained_spread)
        if looped != "faster":
            return looped
        return looped if verdict_of(self.ratio) == "faster" and (self.always_ahead or self.interval[0] > 1) else "tie"

    @property
    def always_ahead(self) -> bool:
        """Whether every draw of rounds must show a lead, which spares the bootstrap."""
        ours, torchs = ([sorted(burst) for burst in side] for side in (self.bursts_us, self.torch_bursts_us))
        if max(map(statistics.median_high, ours)) < min(map(statistics.median_low, torchs)):
            return True
        return all(len(a) == len(b) and all(map(operator.lt, a, b)) for a, b in zip(ours, torchs, strict=True))

    @property
    def unsteady(self) -> bool:
        """Whether either side's times spread wider than an idle device would let them."""
        return max(burst_spread(self.bursts_us, self.torch_bursts_us), self.sustained_spread) > UNSTEADY

    @property
    def label(self) -> str:
        """The verdict as it is shown: an unsteady timing gets none."""
        return "unsteady" if self.unsteady else self.verdict

    @property
    def objection(self) -> str | None:
        """Why this is no win. Only a win takes a product from torch, or counts as a gain."""
        if self.unsteady:
            return "its timings were unsteady"
        return None if self.verdict == "faster" else "torch is as fast or faster"

    def figures(self) -> dict[str, object]:
        """For JSON."""
        looped = ("verdict", "unsteady", "sustained_ratio", "sustained_us", "torch_sustained_us")
        return {name: getattr(self, name) for name in (*looped, "ratio", "interval", "time_us", "torch_us")}


@dataclass(frozen=True)
class Contest:
    """A whole function beside eager torch, and beside torch.compile."""

    eager: Speed
    compiled: Speed | None
    compile_error: str = ""  # why there is no `compiled`

    @property
    def speeds(self) -> dict[str, Speed]:
        return {"eager torch": self.eager} | ({"torch.compile": self.compiled} if self.compiled else {})

    @property
    def rival(self) -> str:
        """The one against which the function does worst, and whose verdict is therefore the function's."""
        standing = ("slower", "unsteady", "tie", "faster").index
        return min(self.speeds, key=lambda name: (standing(self.speeds[name].label), self.speeds[name].sustained_ratio))

    @property
    def speed(self) -> Speed:
        return self.speeds[self.rival]

    def figures(self) -> dict[str, object]:
        """For JSON."""
        compiled = self.compiled.figures() if self.compiled else None
        sides = {"eager": self.eager.figures(), "compiled": compiled, "compile_error": self.compile_error or None}
        return {"verdict": self.speed.verdict, "unsteady": self.speed.unsteady, "rival": self.rival, **sides}


@dataclass(frozen=True)
class Agreement:
    """One tensor that a whole function gives, beside its reference's. Errors are relative, and in norm."""

    name: str
    passed: bool
    error: float
    torch_error: float | None  # None where float64 cannot be had, so that the error is the distance from torch

    def __str__(self) -> str:
        torchs = "from torch's" if self.torch_error is None else f"where torch's is {self.torch_error:.1e}"
        return f"the {self.name} is off by {self.error:.1e} {torchs}"


@dataclass(frozen=True)
class Accuracy:
    verdicts: list[Verdict]
    checksum: str  # of the whole output's bits, on the seed's normal inputs

    def __post_init__(self) -> None:
        if not self.verdicts:
            raise ValueError("accuracy must hold a verdict for at least one kind of input")

    @property
    def failures(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if not verdict.passed]


@dataclass(frozen=True)
class Ceilings:
    """The best that torch gets out of the device, measured beside the winners."""

    copy_gb_per_s: float  # bytes read plus bytes written
    float32_tflops: float
    tensor_tflops: float | None  # float16; None on a CPU

    def __post_init__(self) -> None:
        rates = (self.copy_gb_per_s, self.float32_tflops, self.tensor_tflops)
        if not all(rate is None or plausible(rate) for rate in rates):
            raise ValueError("ceilings must be positive")
