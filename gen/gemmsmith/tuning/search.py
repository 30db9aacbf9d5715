"""Decides which configs to try: seeds from the cost model, and then what Optuna's TPE asks for."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import optuna

from gemmsmith.protocol.config import Config

TRUST = 15.0  # in snapping, an estimate that is 7% longer weighs like one more knob that differs
MOST_FAMILY_LAG = 1.5  # a family whose best is further behind does not catch up


def diverse_order(estimates: dict[Config, float]) -> list[Config]:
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


def best_of_each_family(estimates: dict[Config, float]) -> list[Config]:
    return sorted({config.family: config for config in reversed(estimates)}.values(), key=estimates.__getitem__)


def seed_configs(estimates: dict[Config, float], trials: int, hints: Sequence[Config]) -> list[Config]:
    """About half of the trials: the cost model's pick, the hints, its next best, and the best of each family."""
    first, *others = diverse_order(estimates)
    leaders = best_of_each_family(estimates)
    order = list(dict.fromkeys([first, *hints, *others]))
    return list(dict.fromkeys(order[: max(1 + len(hints), trials // 2 - len(leaders) + 1)] + leaders))


class KnobSpace:
    """One family's legal configs as Optuna sees them: a parameter a knob, with the values that are legal somewhere."""

    def __init__(self, family: str, estimates: dict[Config, float]) -> None:
        self.configs = [config for config in estimates if config.family == family]
        columns = {knob: [getattr(config, knob) for config in self.configs] for knob in self.configs[0].knobs}
        self.values = {f"{family}.{knob}": sorted(set(column)) for knob, column in columns.items()}
        self.rows = np.array(list(columns.values())).T
        self.penalties = TRUST * np.log([estimates[config] for config in self.configs])

    def params(self, config: Config) -> dict[str, int]:
        return dict(zip(self.values, config.knobs.values(), strict=True))

    def suggest(self, trial: optuna.Trial) -> list[object]:
        return [trial.suggest_categorical(name, values) for name, values in self.values.items()]

    def snap(self, wish: list[object], untried: set[Config]) -> Config:
        """Knobs chosen one by one seldom make a config that is legal and new. This is the nearest that is."""
        order = ((self.rows != wish).sum(1) + self.penalties).argsort(kind="stable")
        return next(config for config in map(self.configs.__getitem__, order) if config in untried)


class Search:
    def __init__(self, estimates: dict[Config, float], trials: int, seed: int, hints: Sequence[Config] = ()) -> None:
        """`estimates` holds every legal config, the best first. `hints` are some of them that did well elsewhere."""
        self.untried, self.left = set(estimates), Counter(config.family for config in estimates)
        self.spaces = {family: KnobSpace(family, estimates) for family in self.left}
        self.best_us = dict.fromkeys(self.spaces, math.inf)
        self.running: dict[Config, optuna.Trial] = {}
        self.seeds = seed_configs(estimates, trials, hints)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=1))

    def ask(self, count: int) -> list[Config]:
        """Up to `count` new configs. A batch that holds the last seed ends there, to learn from it."""
        batch = [self._start(config) for config in [one for one in self.seeds if one in self.untried][:count]]
        return batch or [self._start(self._suggest()) for _ in range(min(count, len(self.untried)))]

    def tell(self, config: Config, time_us: float | None) -> None:
        """Once for each config that was asked for, or that an earlier run tried."""
        if config in self.untried:
            self._start(config)
        value = math.inf if time_us is None else time_us  # TPE would ignore a failed trial, and ask for it again
        self.best_us[config.family] = min(value, self.best_us[config.family])
        self.study.tell(self.running.pop(config), value)

    def _suggest(self) -> Config:
        wish = self.study.ask()
        family, families = wish.suggest_categorical("family", list(self.spaces)), list(+self.left)
        leader = min(families, key=self.best_us.__getitem__)
        if family not in families or self.best_us[family] > MOST_FAMILY_LAG * self.best_us[leader]:
            family = leader
        config = self.spaces[family].snap(self.spaces[family].suggest(wish), self.untried)
        self.study.tell(wish, state=optuna.trial.TrialState.FAIL)  # it never runs: `config` does in its place
        return config

    def _start(self, config: Config) -> Config:
        space = self.spaces[config.family]
        self.study.enqueue_trial({"family": config.family, **space.params(config)})
        trial = self.running[config] = self.study.ask()
        trial.suggest_categorical("family", list(self.spaces))
        space.suggest(trial)
        self.untried.remove(config)
        self.left[config.family] -= 1
        return config
