"""Which candidates are worth timing on a shape: the cost model's estimates, corrected by the nearest timings so far."""

from typing import NamedTuple

import numpy as np

from gemmsmith.library.regions import Table
from gemmsmith.library.space import BaseSpace
from gemmsmith.library.surrogate import features
from gemmsmith.protocol.operator import Shape

NEIGHBOURS = 4
LEAST_DOUBT, DOUBT_PER_DISTANCE, MOST_DOUBT = 0.08, 0.04, 0.6  # as logarithms of a factor


class Prospect(NamedTuple):
    """By candidate."""

    likely_us: Table
    least_us: Table  # with luck


class Forecast:
    def __init__(self, space: BaseSpace, candidates: int) -> None:
        self.space = space
        self.places = features(space, space.measure([]))
        self.errors = np.empty((0, candidates))  # of the estimates, as logarithms. NaN where nothing was timed

    def learn(self, shape: Shape, estimates_us: Table, times_us: Table) -> None:
        """`times_us` has NaN for a candidate that was not timed."""
        self.places = np.vstack([self.places, features(self.space, self.space.measure([shape]))])
        self.errors = np.vstack([self.errors, np.log(times_us / estimates_us)])

    def of(self, shape: Shape, estimates_us: Table) -> Prospect:
        """A candidate that was never timed near this shape gets the benefit of the doubt."""
        if len(self.errors) < NEIGHBOURS:
            return Prospect(estimates_us, estimates_us * np.exp(-MOST_DOUBT))
        distances = np.linalg.norm(self.places - features(self.space, self.space.measure([shape])), axis=1)
        distances = np.where(np.isnan(self.errors), 1e3, distances[:, None])
        nearest = distances.argpartition(NEIGHBOURS - 1, 0)[:NEIGHBOURS]
        distances, errors = (np.take_along_axis(x, nearest, 0) for x in (distances, self.errors))
        errors, weights = np.nan_to_num(errors), (1 + distances) ** -2
        error = np.average(errors, 0, weights)
        scatter = np.sqrt(np.average((errors - error) ** 2, 0, weights))
        doubt = (LEAST_DOUBT + DOUBT_PER_DISTANCE * distances.min(0) + scatter).clip(0, MOST_DOUBT)
        return Prospect(estimates_us * np.exp(error), estimates_us * np.exp(error - doubt))
