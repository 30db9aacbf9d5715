"""Decides which configs to try. The only user of Optuna.

Its TPE sampler repeats itself and learns nothing from illegal points, so it only suggests: each suggestion is
snapped to the nearest legal config that has not been tried.
"""

import math
from collections import Counter

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from gemmsmith.families import FAMILIES
from gemmsmith.families.base import Config

FAILURE_PENALTY = 10.0  # a failed trial counts as this many times its estimate


def opening_order(estimates: dict[Config, float]) -> list[Config]:
    """The cost model's best, spread over different ways to divide the work, since it cannot rank close calls."""
    alike: Counter[object] = Counter()
    scores = {}
    for config, estimate_us in estimates.items():
        scores[config] = estimate_us * (1 + 0.1 * math.sqrt(alike[config.outline]))
        alike[config.outline] += 1
    for config in sorted(scores, key=scores.__getitem__):  # and over families that it puts close together
        scores[config] *= 1 + 0.01 * min(alike[config.family], 10)
        alike[config.family] += 1
    return sorted(scores, key=scores.__getitem__)


def coordinates(config: Config) -> dict[str, int]:
    """Each knob as its place among its choices, so that neighbouring values are one step apart."""
    return {f"{config.family}.{name}": config.choices()[name].index(value) for name, value in config.knobs.items()}


class Search:
    def __init__(self, estimates: dict[Config, float], trials: int, seed: int) -> None:
        """`estimates` holds every legal config, the best first."""
        self.estimates = estimates
        self.untried = {config: coordinates(config) for config in estimates}
        order = opening_order(estimates)
        leaders = list({config.family: config for config in reversed(estimates)}.values())
        opening = order[: max(1, trials // 2 - len(leaders) + 1)] + sorted(leaders, key=estimates.__getitem__)
        self.opening = list(dict.fromkeys(opening))
        self.families = CategoricalDistribution(sorted(config.family for config in leaders))
        self.family_best_us: dict[str, float] = {}
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=1))

    def ask(self, count: int) -> list[Config]:
        """Up to `count` new configs. A batch that holds the end of the opening ends there, to learn from it."""
        batch = [config for config in self.opening if config in self.untried][:count]
        for config in batch:
            del self.untried[config]
        if not batch:
            batch = [self._suggest() for _ in range(min(count, len(self.untried)))]
        return batch

    def tell(self, config: Config, time_us: float | None) -> None:
        self.untried.pop(config, None)
        if time_us is not None:
            self.family_best_us[config.family] = min(time_us, self.family_best_us.get(config.family, math.inf))
        value = math.log(time_us or FAILURE_PENALTY * max(self.estimates[config], *self.family_best_us.values(), 0))
        params = {"family": config.family, **coordinates(config)}
        distributions = {"family": self.families, **knob_distributions(config.family)}
        self.study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=value))

    def _suggest(self) -> Config:
        trial = self.study.ask({"family": self.families})
        family, best_us = trial.params["family"], self.family_best_us
        if best_us and best_us.get(family, math.inf) > 1.5 * min(best_us.values()):  # too far behind to catch up
            family = min(best_us, key=best_us.__getitem__)
        pool = [config for config in self.untried if config.family == family] or list(self.untried)
        family = pool[0].family
        wish = {
            f"{family}.{name}": trial.suggest_int(f"{family}.{name}", 0, len(choices) - 1)
            for name, choices in FAMILIES[family].choices().items()
        }
        self.study.tell(trial, state=optuna.trial.TrialState.FAIL)  # what is really tried is told in its place

        def remoteness(config: Config) -> float:
            steps = sum(abs(self.untried[config].get(name, 99) - place) for name, place in wish.items())
            return steps + 10 * math.log(self.estimates[config])

        config = min(pool, key=remoteness)
        del self.untried[config]
        return config


def knob_distributions(family: str) -> dict[str, BaseDistribution]:
    choices = FAMILIES[family].choices()
    return {f"{family}.{name}": IntDistribution(0, len(values) - 1) for name, values in choices.items()}
