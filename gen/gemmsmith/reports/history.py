"""What one kernel's trials amount to: the course of the search, the knobs that mattered, and the failures."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith.artifact.manifest import Winner
from gemmsmith.artifact.measurement import plausible
from gemmsmith.artifact.trials import Trial


class TrialPoint(NamedTuple):
    """A trial that gave a time, and was not disqualified later."""

    number: int
    trial: Trial
    time_us: float


class Setting(NamedTuple):
    """One value of a knob."""

    value: int | str
    trials: int
    behind: float  # its best time over the best of any value, less 1
    chosen: bool


class Effect(NamedTuple):
    knob: str
    share: float  # of the variance in log time
    settings: list[Setting]


@dataclass(frozen=True)
class History:
    winner: Winner
    tried: int
    points: list[TrialPoint]
    finalists: list[TrialPoint]  # the fastest first
    failures: dict[str, list[Trial]]  # by cause, the commonest first

    @property
    def failed_numbers(self) -> list[int]:
        return sorted(set(range(1, self.tried + 1)) - {point.number for point in self.points})

    @property
    def best_so_far_us(self) -> list[float]:
        return list(itertools.accumulate((point.time_us for point in self.points), min))

    @property
    def families(self) -> list[str]:
        return sorted({point.trial.family for point in self.points})

    def won(self, point: TrialPoint) -> bool:
        return identity(point.trial) == identity(self.winner)

    @property
    def effects(self) -> list[Effect]:
        """The choice of family, then the knobs of the winner's family by weight. Only what was varied is listed."""
        family = self.winner.family
        same_family = [point for point in self.points if point.trial.family == family]
        knobs = [
            effect(
                knob,
                chosen,
                [(point.trial.knobs[knob], point.time_us) for point in same_family if knob in point.trial.knobs],
            )
            for knob, chosen in self.winner.knobs.items()
        ]
        families = effect("family", family, [(point.trial.family, point.time_us) for point in self.points])
        return [one for one in (families, *sorted(knobs, key=lambda one: -one.share)) if len(one.settings) > 1]


def identity(config: Trial | Winner) -> tuple[object, ...]:
    return (config.family, *sorted(config.knobs.items()))


def effect(knob: str, chosen: int | str, timings: Sequence[tuple[int | str, float]]) -> Effect:
    groups = defaultdict(list)
    for value, time_us in sorted(timings):
        groups[value].append(time_us)
    best_us = min((time_us for _, time_us in timings), default=0.0)
    settings = [Setting(value, len(times), times[0] / best_us - 1, value == chosen) for value, times in groups.items()]
    return Effect(knob, explained_share([list(map(math.log, times)) for times in groups.values()]), settings)


def explained_share(groups: list[list[float]]) -> float:
    """Epsilon squared: the share of the variance that lies between groups, less what chance would put there."""
    values = [value for group in groups for value in group]
    if len(values) <= len(groups) or not (variance := statistics.variance(values)):
        return 0.0
    within = sum(statistics.pvariance(group) * len(group) for group in groups) / (len(values) - len(groups))
    return max(0.0, 1 - within / variance)


def history(trials: list[Trial], role: str, winner: Winner) -> History:
    own = [trial for trial in trials if trial.role == role]
    failures = defaultdict(list)
    for trial in own:
        if trial.cause:
            failures[trial.cause].append(trial)
    last_cause = {identity(trial): trial.cause for trial in own}  # what ran out of memory may have been tried again

    def timed(stage: str) -> list[TrialPoint]:
        return [
            TrialPoint(number, trial, trial.time_us)
            for number, trial in enumerate((trial for trial in own if trial.stage == stage), 1)
            if trial.time_us and plausible(trial.time_us) and not last_cause[identity(trial)]
        ]

    latest = {identity(point.trial): point for point in timed("final")}  # a resumed run holds its final again
    return History(
        winner,
        tried=sum(trial.stage == "search" for trial in own),
        points=timed("search"),
        finalists=sorted(latest.values(), key=lambda point: point.time_us),
        failures=dict(sorted(failures.items(), key=lambda item: -len(item[1]))),
    )
