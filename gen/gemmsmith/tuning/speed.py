"""Times a kernel beside torch, for the record. What comes out unsteady is timed again."""

import statistics
from collections.abc import Callable
from typing import TypeVar

import torch

from gemmsmith.artifact.measurement import UNSTEADY, Speed, burst_spread, median_us, spread
from gemmsmith.targets import timing

SUSTAINED_S = {"cuda": 0.75, "cpu": 0.25}
# A loop is timed in stretches, so that a stall shows. A GPU's are long enough to even out its power limit's swings.
STRETCH_S = {"cuda": 0.15, "cpu": 0.01}
LEAST_STRETCHES = 5
ATTEMPTS = 3

Times = TypeVar("Times")


def rounds_within(seconds: float, round_us: float, least: int, most: int) -> int:
    return max(least, min(most, int(seconds * 1e6 / (timing.BURST * round_us))))


def steadiest(measure: Callable[[], Times], spread_of: Callable[[Times], float]) -> Times:
    """The first steady attempt, or else the one that came nearest. Which side it favours plays no part."""
    attempts = [measure()]
    while spread_of(attempts[-1]) > UNSTEADY and len(attempts) < ATTEMPTS:
        attempts.append(measure())
    return min(attempts, key=spread_of)


def speed_of(ours: timing.Rival, torchs: timing.Rival, where: torch.device) -> Speed:
    round_us = sum(median_us(rounds) for rounds in timing.race([ours, torchs], where, 1))
    rounds = rounds_within(2, round_us, 6, 12 if where.type == "cuda" else 24)
    bursts = steadiest(lambda: timing.race([torchs, ours], where, rounds), lambda sides: burst_spread(*sides))
    torch_us, ours_us = ([[round(time_us, 2) for time_us in burst] for burst in side] for side in bursts)

    stretch_s = STRETCH_S[where.type]
    count = max(LEAST_STRETCHES, round(SUSTAINED_S[where.type] / max(stretch_s, round_us / 2e6)))

    def loop(rival: timing.Rival) -> list[float]:
        return steadiest(lambda: [timing.back_to_back_us(rival, where, stretch_s) for _ in range(count)], spread)

    loops = [loop(ours), loop(torchs)]
    sustained_us, torch_sustained_us = (round(statistics.median(stretches), 2) for stretches in loops)
    return Speed(ours_us, torch_us, sustained_us, torch_sustained_us, round(max(0.0, *map(spread, loops)), 3))
