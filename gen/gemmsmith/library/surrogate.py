"""Predicts times at shapes that were not timed, by kernel ridge regression.

A tree that is grown on the timed shapes alone draws its boundaries through the gaps between them. Grown on many
predicted shapes as well, it follows what all the neighbours say.
"""

import itertools

import numpy as np
from numpy.typing import NDArray

from gemmsmith.library.regions import MEASURES, Table, measure
from gemmsmith.ops.matmul.library.spread import spread
from gemmsmith.ops.matmul.runtime.selector import Shape

# How far apart a doubling of a size puts two shapes, and the size in doublings past which it stops mattering.
SIZES = (
    *((name, 0.3, 64) for name in ("work", "elements", "outputs", "k", "batch")),
    ("work", 0.3, 31),
    ("k", 0.6, 9),
    ("narrow_side", 1.0, 11),
    ("wide_side", 0.5, 10),
    ("intensity", 0.5, 13),
)
SWITCHES = {"few_rows": 2.0, "wide_along_k": 1.5, "aligned": 1.5, "transpose_a": 0.7, "transpose_b": 0.7}
REACH, NOISE = 8.0, 0.003
LEAST_SIMILARITY = 0.95  # to some timed shape: a distance of about 3
MOST_SAMPLES = 4000  # the fit's cost grows with their cube
SEED = 1 << 40  # no search has it


def features(measures: NDArray[np.int64]) -> Table:
    by_name = dict(zip(MEASURES, measures, strict=True))
    sizes = [weight * np.log2(by_name[name].clip(1)).clip(0, most) for name, weight, most in SIZES]
    return np.stack([*sizes, *(weight * by_name[name] for name, weight in SWITCHES.items())], 1)


def similarity(one: Table, other: Table) -> Table:
    """Matérn 3/2, which follows the kinks that tiles and waves put in a kernel's time."""
    squares = (one * one).sum(1)[:, None] + (other * other).sum(1) - 2 * one @ other.T
    distance = np.sqrt(squares.clip(0)) / REACH
    alike: Table = (1 + distance) * np.exp(-distance)
    return alike


def trend(measures: NDArray[np.int64]) -> Table:
    """A launch, arithmetic and traffic. Only what a time differs from this by is learnt."""
    logarithm: Table = np.log(4 + measures[MEASURES.index("work")] / 25e6 + measures[MEASURES.index("elements")] / 7e5)
    return logarithm


def predict(measures: NDArray[np.int64], times_us: Table, wanted: NDArray[np.int64]) -> Table:
    """`times_us` has a row for each thing that was timed, and so has the answer."""
    measures, times_us = measures[:, :MOST_SAMPLES], times_us[:, :MOST_SAMPLES]
    known, residuals = features(measures), np.log(times_us) - trend(measures)
    mean = residuals.mean(1, keepdims=True)
    weights = np.linalg.solve(similarity(known, known) + NOISE * np.eye(len(known)), (residuals - mean).T)
    parts = np.array_split(features(wanted), 1 + wanted.shape[1] // 2000)
    predicted: Table = np.exp(np.vstack([similarity(part, known) @ weights for part in parts]).T + mean + trend(wanted))
    return predicted


def shapes_among(timed: list[Shape], count: int) -> list[Shape]:
    """Further shapes of the spread, near the timed ones and no larger. Most tiny ones are left out, as all alike."""
    most_work, most_elements = max(shape.work for shape in timed), max(shape.elements for shape in timed)
    tiny_work = sorted(shape.work for shape in timed)[len(timed) // 8]
    fitting = (
        shape
        for place, shape in enumerate(itertools.islice(spread(SEED), 20 * count))
        if shape.work <= most_work and shape.elements <= most_elements and (shape.work > tiny_work or place % 3 == 0)
    )
    shapes, known = list(itertools.islice(fitting, count)), features(measure(timed[:MOST_SAMPLES]))
    parts = np.array_split(features(measure(shapes)), 1 + len(shapes) // 2000) if shapes else []
    near = (alike >= LEAST_SIMILARITY for part in parts for alike in similarity(part, known).max(1))
    return list(itertools.compress(shapes, near))
