"""Divides all shapes into regions, by a decision tree that is grown to lower a cost."""

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmsmith.runtime.regions import ENDLESS

Table = NDArray[np.floating[Any]]
Rows = NDArray[np.intp]
Bounds = tuple[tuple[str, int, int], ...]


class Leaf(NamedTuple):
    bounds: Bounds
    rows: Rows  # the samples in it


def inside(bounds: Bounds, names: Sequence[str], measures: NDArray[np.int64]) -> NDArray[np.bool_]:
    found = np.ones(measures.shape[1], dtype=bool)
    for name, lo, hi in bounds:
        found &= (lo <= measures[names.index(name)]) & (measures[names.index(name)] <= hi)
    return found


def cover(costs: Table, count: int, chosen: Sequence[int] = (), ranks: Sequence[int] = ()) -> list[int]:
    """Adds to `chosen`, one by one, the choice that most lowers the sum of each sample's least cost.

    `costs` is by choice and sample. With `ranks`, each step takes that runner-up instead.
    """
    chosen, steps = list(chosen), iter(ranks)
    while len(chosen) < min(count, len(costs)):
        totals = (np.minimum(costs, costs[chosen].min(0)) if chosen else costs).sum(1)
        others = [int(choice) for choice in totals.argsort(kind="stable") if choice not in chosen]
        chosen.append(others[min(next(steps, 0), len(others) - 1)])
    return chosen


def grow(
    names: Sequence[str],
    measures: NDArray[np.int64],
    costs: Table,
    most_leaves: int,
    least_rows: int,
    least_gain: float,
) -> list[Leaf]:
    """Leaves that hold every shape exactly once. A leaf costs what its cheapest choice costs over its samples.

    `measures` is by name and sample, and `costs` by choice and sample. The split that gains most is made first.
    """
    leaves: list[Leaf] = []
    waiting: list[tuple[float, int, int, int, Leaf]] = []

    def consider(leaf: Leaf) -> None:
        gain, which, threshold = best_split(measures[:, leaf.rows], costs[:, leaf.rows], least_rows)
        if gain > least_gain:
            heapq.heappush(waiting, (-gain, int(leaf.rows[0]), which, threshold, leaf))
        else:
            leaves.append(leaf)

    consider(Leaf((), np.arange(measures.shape[1])))
    while waiting and len(leaves) + len(waiting) < most_leaves:
        _, _, which, threshold, (bounds, rows) = heapq.heappop(waiting)
        below = measures[which, rows] <= threshold
        consider(Leaf(narrowed(bounds, names[which], 0, threshold), rows[below]))
        consider(Leaf(narrowed(bounds, names[which], threshold + 1, ENDLESS), rows[~below]))
    return leaves + [split[-1] for split in waiting]


def best_split(measures: NDArray[np.int64], costs: Table, least_rows: int) -> tuple[float, int, int]:
    """Its gain, its measure's index, and the greatest value that goes to the lower side."""
    count = measures.shape[1]
    if count < 2 * least_rows:
        return 0.0, 0, 0
    order = measures.argsort(1, kind="stable")
    values, totals = np.take_along_axis(measures, order, 1), costs.sum(1)
    lower = costs[:, order].cumsum(2)[:, :, :-1]
    gains = totals.min() - lower.min(0) - (totals[:, None, None] - lower).min(0)
    gains[values[:, :-1] == values[:, 1:]] = 0
    gains[:, : least_rows - 1] = gains[:, count - least_rows :] = 0
    which, place = np.unravel_index(gains.round(6).argmax(), gains.shape)
    if gains[which, place] <= 0:
        return 0.0, 0, 0
    return float(gains[which, place]), int(which), between(int(values[which, place]), int(values[which, place + 1]))


def between(lo: int, hi: int) -> int:
    """The roundest number from `lo` to below `hi`: tiles end at round sizes, and speeds jump there."""
    return next(rounded for bits in range(62, -1, -1) if (rounded := (hi - 1) >> bits << bits) >= lo)


def narrowed(bounds: Bounds, name: str, lo: int, hi: int) -> Bounds:
    ends = {other: (least, most) for other, least, most in bounds}
    least, most = ends.get(name, (0, ENDLESS))
    ends[name] = (max(least, lo), min(most, hi))
    return tuple((other, least, most) for other, (least, most) in ends.items())
