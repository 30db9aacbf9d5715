"""Replays searches on recorded landscapes. It needs no GPU.

The estimates are the recorded ones. So a change to the search shows here, and a change to the cost model does not:
one that was fitted to these very timings would leave the search nothing to find.
"""

import math
import random
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.landscape import DATA, PROBLEMS, RACE_ROUNDS, Landscape, read_landscape
from benchmarks.table import print_head, print_row
from gemmsmith.protocol.config import Config
from gemmsmith.tuning.kernel_tuner import FINALISTS
from gemmsmith.tuning.request import DEFAULT_TRIALS
from gemmsmith.tuning.search import Search
from gemmsmith.tuning.tasks import FINAL_ROUNDS

TRIALS = DEFAULT_TRIALS["cuda"]
BATCHES = (18, 4)  # with 16 cores, and with 2
SEEDS = range(10)

Strategy = Callable[[int], list[Config]]  # from a seed to the configs that it tries


class Replay:
    def __init__(self, landscape: Landscape) -> None:
        self.final_error = landscape.race_error * math.sqrt(RACE_ROUNDS / FINAL_ROUNDS)
        self.estimates = {point.config: point.estimate_us for point in landscape.points}
        self.trials_us = {point.config: point.trial_us for point in landscape.points if point.trial_us}
        self.times_us = {point.config: point.time_us for point in landscape.points if point.time_us}

    def searched(self, seed: int, batch: int = BATCHES[0]) -> list[Config]:
        search, tried = Search(self.estimates, TRIALS, seed), list[Config]()
        while configs := search.ask(min(batch, TRIALS - len(tried))):
            for config in configs:
                search.tell(config, self.trials_us.get(config))
            tried += configs
        return tried

    def at_random(self, seed: int) -> list[Config]:
        return random.Random(seed).sample(list(self.estimates), min(TRIALS, len(self.estimates)))

    def by_estimate(self, seed: int, count: int = TRIALS) -> list[Config]:
        return list(self.estimates)[:count]

    def lag(self, tried: list[Config], seed: int) -> float:
        """How much slower than the best config the winner is."""
        finalists = sorted(filter(self.trials_us.__contains__, tried), key=self.trials_us.__getitem__)[:FINALISTS]
        noise, times_us = random.Random(seed), [self.times_us[config] for config in finalists]
        winner_us = min(times_us, key=lambda time_us: time_us * noise.gauss(1, self.final_error), default=math.inf)
        return winner_us / min(self.times_us.values()) - 1

    def lags(self, strategy: Strategy) -> list[float]:
        return [self.lag(strategy(seed), seed) for seed in SEEDS]

    def strategies(self) -> dict[str, Strategy]:
        searches: dict[str, Strategy] = {
            f"TPE, batches of {size}": partial(self.searched, batch=size) for size in BATCHES
        }
        return searches | {
            "random search": self.at_random,
            f"the cost model's best {TRIALS}": self.by_estimate,
            "the cost model's first pick": partial(self.by_estimate, count=1),
        }


def search(tuned: Path) -> None:
    landscapes = [read_landscape(DATA / f"{name}.json") for name in PROBLEMS]
    rows: dict[str, list[str]] = {}
    for replay in map(Replay, landscapes):
        for name, strategy in replay.strategies().items():
            lags = replay.lags(strategy)
            rows.setdefault(name, []).append(f"{statistics.mean(lags):.1%} ({max(lags):.1%})")
    devices = ", ".join(dict.fromkeys(landscape.device.name for landscape in landscapes))
    title = f"{devices}: behind the best config after {TRIALS} trials, mean (worst) of {len(SEEDS)} seeds"
    print_head(title, ("search", *PROBLEMS))
    for name, cells in rows.items():
        print_row(name, *cells)
