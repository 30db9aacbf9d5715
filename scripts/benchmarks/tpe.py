"""Optuna's TPE as a sampler of legal configs."""

import math

import optuna
from optuna.distributions import CategoricalDistribution, IntDistribution

from gemmsmith.families import FAMILIES
from gemmsmith.families.base import Config
from gemmsmith.tuning.sampler import Sampler, Times

FAILURE_PENALTY = 10.0  # a failed trial counts as this many times its estimate


def coordinates(config: Config) -> dict[str, int]:
    """Each knob as its place among its choices, so that neighbouring values are one step apart."""
    return {f"{config.family}.{name}": config.choices()[name].index(value) for name, value in config.knobs.items()}


def knob_distributions(family: str) -> dict[str, IntDistribution]:
    choices = FAMILIES[family].choices()
    return {f"{family}.{name}": IntDistribution(0, len(values) - 1) for name, values in choices.items()}


class SnappedTpe(Sampler):
    """TPE suggests knobs in a study of its own, and each suggestion is snapped to the nearest untried config."""

    def __init__(self, estimates: dict[Config, float], seed: int) -> None:
        super().__init__(estimates, seed)
        self.coordinates = [coordinates(config) for config in self.configs]
        self.families = CategoricalDistribution(sorted({config.family for config in self.configs}))
        self.family_best_us: dict[str, float] = {}
        self.learnt: set[int] = set()
        self.study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=1))

    def choose(self, times_us: Times, pending: list[int]) -> int:
        for place, time_us in times_us.items():
            if place not in self.learnt:
                self.learn(place, time_us)
        trial = self.study.ask({"family": self.families})
        family, best_us = trial.params["family"], self.family_best_us
        if best_us and best_us.get(family, math.inf) > 1.5 * min(best_us.values()):  # too far behind to catch up
            family = min(best_us, key=best_us.__getitem__)
        untried = sorted(set(range(len(self.configs))) - {*times_us, *pending})
        pool = [place for place in untried if self.configs[place].family == family] or untried
        distributions = knob_distributions(self.configs[pool[0]].family)
        wish = {name: trial.suggest_int(name, 0, steps.high) for name, steps in distributions.items()}
        self.study.tell(trial, state=optuna.trial.TrialState.FAIL)  # what is really tried is told in its place

        def remoteness(place: int) -> float:
            steps = sum(abs(self.coordinates[place].get(name, 99) - step) for name, step in wish.items())
            return steps + 10 * math.log(self.estimates[self.configs[place]])

        return min(pool, key=remoteness)

    def learn(self, place: int, time_us: float | None) -> None:
        config = self.configs[place]
        self.learnt.add(place)
        if time_us is not None:
            self.family_best_us[config.family] = min(time_us, self.family_best_us.get(config.family, math.inf))
        value = math.log(time_us or FAILURE_PENALTY * max(self.estimates[config], *self.family_best_us.values(), 0))
        params = {"family": config.family, **self.coordinates[place]}
        distributions = {"family": self.families, **knob_distributions(config.family)}
        self.study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=value))
