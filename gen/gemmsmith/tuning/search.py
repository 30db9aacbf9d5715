"""Decides which configs to try: an opening that needs no timings, and then what an Optuna study asks for."""

import math
from collections import Counter
from collections.abc import Sequence

import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.trial import TrialState

from gemmsmith.families.base import Config
from gemmsmith.tuning.gaussian import GaussianProcess
from gemmsmith.tuning.sampler import PLACE, Sampler

SAMPLER: type[Sampler] = GaussianProcess  # `scripts/benchmark search` compares it with the others


def opening_order(estimates: dict[Config, float]) -> list[Config]:
    """The cost model's best, spread over different ways to divide the work, since it cannot rank close calls."""
    alike: Counter[object] = Counter()
    scores = {}
    for config, estimate_us in estimates.items():
        outline = config.outline
        scores[config] = estimate_us * (1 + 0.1 * math.sqrt(alike[outline]))
        alike[outline] += 1
    for config in sorted(scores, key=scores.__getitem__):  # and over families that it puts close together
        scores[config] *= 1 + 0.01 * min(alike[config.family], 10)
        alike[config.family] += 1
    return sorted(scores, key=scores.__getitem__)


def family_leaders(estimates: dict[Config, float]) -> list[Config]:
    return sorted({config.family: config for config in reversed(estimates)}.values(), key=estimates.__getitem__)


def opening(estimates: dict[Config, float], trials: int, hints: Sequence[Config]) -> list[Config]:
    """About half of the trials: the cost model's pick, the hints, its next best, and the best of each family."""
    first, *others = opening_order(estimates)
    leaders = family_leaders(estimates)
    order = list(dict.fromkeys([first, *hints, *others]))
    return list(dict.fromkeys(order[: max(1 + len(hints), trials // 2 - len(leaders) + 1)] + leaders))


class Search:
    def __init__(
        self,
        estimates: dict[Config, float],
        trials: int,
        seed: int,
        hints: Sequence[Config] = (),
        sampler: type[Sampler] = SAMPLER,
    ) -> None:
        """`estimates` holds every legal config, the best first. `hints` are some of them that did well elsewhere."""
        self.configs = list(estimates)
        self.untried = {config: place for place, config in enumerate(self.configs)}
        self.running: dict[Config, optuna.Trial] = {}
        self.opening = opening(estimates, trials, hints)
        self.space: dict[str, BaseDistribution] = {PLACE: IntDistribution(0, len(self.configs) - 1)}
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.study = optuna.create_study(sampler=sampler(estimates, seed))

    def ask(self, count: int) -> list[Config]:
        """Up to `count` new configs. A batch that holds the end of the opening ends there, to learn from it."""
        batch = [self._start(config) for config in [one for one in self.opening if one in self.untried][:count]]
        return batch or [self._start(None) for _ in range(min(count, len(self.untried)))]

    def tell(self, config: Config, time_us: float | None) -> None:
        """Once for each config that was asked for, or that an earlier run tried."""
        if config in self.untried:
            self._start(config)
        state = TrialState.FAIL if time_us is None else TrialState.COMPLETE
        self.study.tell(self.running.pop(config), time_us, state)

    def _start(self, config: Config | None) -> Config:
        """Opens a trial of `config`, or of the sampler's choice."""
        if config:
            self.study.enqueue_trial({PLACE: self.untried[config]})
        trial = self.study.ask(self.space)
        started: Config = self.configs[trial.params[PLACE]]
        del self.untried[started]
        self.running[started] = trial
        return started
