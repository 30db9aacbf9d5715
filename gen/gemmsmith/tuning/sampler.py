"""Optuna samplers that choose among a list of legal configs.

A sampler that picks knob by knob repeats itself and proposes what cannot run. So a study here has one parameter: a
config's place in the list.
"""

from abc import abstractmethod
from typing import Any

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial

from gemmsmith.families.base import Config

PLACE = "place"

Times = dict[int, float | None]  # microseconds by place, and None after a failure


class Sampler(BaseSampler):
    def __init__(self, estimates: dict[Config, float], seed: int) -> None:
        """`estimates` holds every legal config, the best first."""
        self.estimates, self.configs, self.seed = estimates, list(estimates), seed

    @abstractmethod
    def choose(self, times_us: Times, pending: list[int]) -> int:
        """A place that has neither been tried, nor is `pending` in the same batch. There is one."""

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> int:
        others = [other for other in study.get_trials(deepcopy=False) if PLACE in other.params]
        times_us = {other.params[PLACE]: other.value for other in others if other.state.is_finished()}
        return self.choose(times_us, [other.params[PLACE] for other in others if not other.state.is_finished()])

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}
