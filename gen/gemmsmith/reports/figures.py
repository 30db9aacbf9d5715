"""How the page and `reproduce` spell their numbers."""

import math

from gemmsmith.artifact.manifest import Winner
from gemmsmith.artifact.measurement import HUGE, Speed
from gemmsmith.protocol.operator import BaseSpec


def significant(value: float) -> str:
    """A positive number to three digits at least, with no exponent."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}"


def ranges(winner: Winner, spec: BaseSpec) -> str:
    """Where a winner with run-time sizes was timed as faster than torch. Empty for any other."""
    if not (spec.ranges and winner.faster_sizes):
        return ""
    return " and ".join(f"{axis} from {lo:,} to {hi:,}" for axis, lo, hi in winner.faster_bounds(spec))


def duration(time_us: float) -> str:
    return f"{time_us:.1f} µs" if time_us < 1e3 else f"{time_us / 1e3:.3f} ms"


def ratio(value: float) -> str:
    return f"{value:.2f}×" if value >= 0.1 else f"{value:.2g}×"


def interval(speed: Speed) -> str:
    return " to ".join(map(ratio, speed.interval))


def error(value: float) -> str:
    return "0" if value == 0 else "not finite" if value >= HUGE else f"{value:.1e}".replace("e-0", "e-")


def size(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >= 1 << shift:
            return f"{count / (1 << shift):,.1f}".removesuffix(".0") + f" {unit}"
    return f"{count} B"
