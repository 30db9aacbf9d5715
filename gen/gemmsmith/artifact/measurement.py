"""What is measured of a winner, and what the figures amount to."""

import random
import statistics
from dataclasses import dataclass
from functools import cached_property

TIE = 0.03
UNSTEADY = 0.10
RESAMPLES = 1000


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
    """The accuracy contract on one family of inputs."""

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


@dataclass(frozen=True)
class Speed:
    """Whole calls beside torch's. Bursts are kept by round and call; sustained figures are wall time a call."""

    bursts_us: list[list[float]]
    torch_bursts_us: list[list[float]]
    sustained_us: float
    torch_sustained_us: float

    def __post_init__(self) -> None:
        bursts = [*self.bursts_us, *self.torch_bursts_us, [self.sustained_us, self.torch_sustained_us]]
        same_rounds = 0 < len(self.bursts_us) == len(self.torch_bursts_us)
        if not same_rounds or not all(burst and all(map(plausible, burst)) for burst in bursts):
            raise ValueError("timings must be positive, and come in the same rounds for both sides")

    @property
    def time_us(self) -> float:
        return median_us(self.bursts_us)

    @property
    def torch_us(self) -> float:
        return median_us(self.torch_bursts_us)

    @property
    def ratio(self) -> float:
        return self.torch_us / self.time_us

    @property
    def sustained_ratio(self) -> float:
        return self.torch_sustained_us / self.sustained_us

    @cached_property
    def interval(self) -> tuple[float, float]:
        """95% confidence for the ratio. The bootstrap draws whole rounds, since calls in one round share its clocks."""
        rounds, draw = list(zip(self.bursts_us, self.torch_bursts_us, strict=True)), random.Random(0)
        samples = (draw.choices(rounds, k=len(rounds)) for _ in range(RESAMPLES))
        ratios = [
            median_us([pair[1] for pair in sample]) / median_us([pair[0] for pair in sample]) for sample in samples
        ]
        cuts = statistics.quantiles(ratios, n=40)
        return cuts[0], cuts[-1]

    @property
    def verdict(self) -> str:
        """Against torch: "faster", "slower", or "tie" within 3% or where the interval holds 1."""
        if 1 - TIE <= self.ratio <= 1 + TIE or self.interval[0] <= 1 <= self.interval[1]:
            return "tie"
        return "faster" if self.ratio > 1 else "slower"

    @property
    def unsteady(self) -> bool:
        """Whether the middle half of either side's calls spreads wider than an idle device would let it."""
        sides = ([time_us for burst in side for time_us in burst] for side in (self.bursts_us, self.torch_bursts_us))
        quartiles = (statistics.quantiles(times * 2) for times in sides)
        return any(high - low > UNSTEADY * middle + 2 for low, middle, high in quartiles)


@dataclass(frozen=True)
class Accuracy:
    verdicts: list[Verdict]
    checksum: str  # of the whole output's bits, on the seed's normal inputs

    def __post_init__(self) -> None:
        if not self.verdicts:
            raise ValueError("accuracy must hold a verdict for at least one family of inputs")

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
