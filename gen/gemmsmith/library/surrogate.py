"""Predicts times at shapes that were not timed, by kernel ridge regression.

A tree that is grown on the timed shapes alone draws its boundaries through the gaps between them. Grown on many
predicted shapes as well, it follows what all the neighbours say.
"""

import itertools

import numpy as np
from numpy.typing import NDArray

from gemmsmith.library.regions import Table
from gemmsmith.library.space import BaseSpace
from gemmsmith.protocol.operator import Shape

REACH, NOISE = 8.0, 0.003
LEAST_SIMILARITY = 0.95  # to some timed shape: a distance of about 3
MOST_SAMPLES = 4000  # the fit's cost grows with their cube
SEED = 1 << 40  # no search has it


def features(space: BaseSpace, measures: NDArray[np.int64]) -> Table:
    by_name = dict(zip(space.measures, measures, strict=True))
    sizes = [weight * np.log2(by_name[name].clip(1)).clip(0, most) for name, weight, most in space.distances]
    return np.stack([*sizes, *(weight * by_name[name] for name, weight in space.switches.items())], 1)


def similarity(one: Table, other: Table) -> Table:
    """Matérn 3/2, which follows the kinks that tiles and waves put in a kernel's time."""
    squares = (one * one).sum(1)[:, None] + (other * other).sum(1) - 2 * one @ other.T
    distance = np.sqrt(squares.clip(0)) / REACH
    alike: Table = (1 + distance) * np.exp(-distance)
    return alike


def trend(space: BaseSpace, measures: NDArray[np.int64]) -> Table:
    """A launch, arithmetic and traffic. Only what a time differs from this by is learnt."""
    work, elements = (measures[space.measures.index(name)] for name in ("work", "elements"))
    work_per_us = 25e6 if space.spec.passes > 1 else 250e6
    logarithm: Table = np.log(4 + work / work_per_us + elements * space.spec.element_bytes / 2.8e6)
    return logarithm


def predict(space: BaseSpace, measures: NDArray[np.int64], times_us: Table, wanted: NDArray[np.int64]) -> Table:
    """`times_us` has a row for each thing that was timed, and so has the answer."""
    measures, times_us = measures[:, :MOST_SAMPLES], times_us[:, :MOST_SAMPLES]
    known, residuals = features(space, measures), np.log(times_us) - trend(space, measures)
    mean = residuals.mean(1, keepdims=True)
    weights = np.linalg.solve(similarity(known, known) + NOISE * np.eye(len(known)), (residuals - mean).T)
    parts = np.array_split(features(space, wanted), 1 + wanted.shape[1] // 2000)
    predicted: Table = np.exp(
        np.vstack([similarity(part, known) @ weights for part in parts]).T + mean + trend(space, wanted)
    )
    return predicted


def shapes_among(space: BaseSpace, timed: list[Shape], count: int) -> list[Shape]:
    """Further shapes of the spread, near the timed ones and no larger. Most tiny ones are left out, as all alike."""
    most_work, most_elements = max(shape.work for shape in timed), max(shape.elements for shape in timed)
    tiny_work = sorted(shape.work for shape in timed)[len(timed) // 8]
    fitting = (
        shape
        for place, shape in enumerate(itertools.islice(space.spread(SEED), 20 * count))
        if shape.work <= most_work and shape.elements <= most_elements and (shape.work > tiny_work or place % 3 == 0)
    )
    shapes, known = list(itertools.islice(fitting, count)), features(space, space.measure(timed[:MOST_SAMPLES]))
    parts = np.array_split(features(space, space.measure(shapes)), 1 + len(shapes) // 2000) if shapes else []
    near = (alike >= LEAST_SIMILARITY for part in parts for alike in similarity(part, known).max(1))
    return list(itertools.compress(shapes, near))
