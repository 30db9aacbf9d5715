"""Divides all shapes into regions, by a decision tree that is grown to lower a cost."""

import heapq
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmsmith.runtime.regions import ENDLESS

Table = NDArray[np.floating[Any]]
Rows = NDArray[np.intp]
Bounds = tuple[tuple[str, int, int], ...]

OVERGROWTH = 2
SOFTNESS = 0.3  # choices count as near if they differ by about this much a sample


class Leaf(NamedTuple):
    bounds: Bounds
    rows: Rows  # the samples in it

    def halves(self, name: str, values: NDArray[np.int64], threshold: int) -> tuple["Leaf", "Leaf"]:
        """`values` are of that measure, for all samples."""
        below = values[self.rows] <= threshold
        lower = Leaf(narrowed(self.bounds, name, 0, threshold), self.rows[below])
        return lower, Leaf(narrowed(self.bounds, name, threshold + 1, ENDLESS), self.rows[~below])


@dataclass
class Node:
    leaf: Leaf
    cost: float = 0.0
    halves: Sequence["Node"] = ()

    def pruned(self, leaf_cost: float) -> tuple[float, list[Leaf]]:
        """The cheapest leaves below it, and what they cost."""
        below = [half.pruned(leaf_cost) for half in self.halves]
        if below and (cost := sum(cost for cost, _ in below)) < self.cost + leaf_cost:
            return cost, [leaf for _, leaves in below for leaf in leaves]
        return self.cost + leaf_cost, [self.leaf]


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


def thinned(costs: Table, count: int, chosen: Sequence[int], kept: Sequence[int]) -> list[int]:
    """Drops from `chosen`, one by one, the choice that is least missed, until `count` are left. None of `kept` goes."""
    chosen = list(chosen)
    while len(chosen) > count and (spare := [choice for choice in chosen if choice not in kept]):
        chosen.remove(min(spare, key=lambda gone: costs[[one for one in chosen if one != gone]].min(0).sum()))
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

    `measures` is by name and sample, and `costs` by choice and sample. The split that promises most is made first. The
    tree is grown too large and then pruned, since it may take two splits to cut out what another choice wins.
    """
    terms = np.vstack([costs - costs.min(0), np.ones_like(costs[:1])])
    root, order = Node(Leaf((), np.arange(measures.shape[1]))), itertools.count()
    waiting: list[tuple[float, int, int, int, Node]] = []

    def consider(node: Node) -> None:
        own = terms[:, node.leaf.rows]
        node.cost = float(own[:-1].sum(1).min())
        if node.cost > least_gain:
            gain, which, threshold = best_split(measures[:, node.leaf.rows], own, least_rows, soft_least)
            if gain > least_gain / OVERGROWTH:
                heapq.heappush(waiting, (-gain, next(order), which, threshold, node))

    consider(root)
    for _ in range(OVERGROWTH * most_leaves):
        if waiting:
            _, _, which, threshold, node = heapq.heappop(waiting)
            node.halves = list(map(Node, node.leaf.halves(names[which], measures[which], threshold)))
            for half in node.halves:
                consider(half)
    while len(leaves := root.pruned(least_gain)[1]) > most_leaves:
        least_gain *= 1.1
    return leaves


def soft_least(sums: Table) -> Table:
    """Of all rows but the last, which counts the samples. It also falls where a runner-up comes near the cheapest."""
    least, scale = sums[:-1].min(0), SOFTNESS * sums[-1]
    soft: Table = least - scale * np.log(np.exp((least - sums[:-1]) / scale).sum(0))
    return soft


def best_split(
    measures: NDArray[np.int64], terms: Table, least_rows: int, cost: Callable[[Table], Table]
) -> tuple[float, int, int]:
    """Its gain, its measure's index, and the greatest value that goes to the lower side.

    `terms` has a column for each sample, and `cost` says what a side costs from the sum of its columns.
    """
    best, count, totals = (0.0, 0, 0), measures.shape[1], terms.sum(1, keepdims=True)
    for which, own in enumerate(measures if count >= 2 * least_rows else ()):
        values = own[order := own.argsort(kind="stable")]
        starts = np.flatnonzero(values[:-1] != values[1:]) + 1
        starts = starts[(least_rows <= starts) & (starts <= count - least_rows)]
        if len(starts):
            lower = terms[:, order].cumsum(1)[:, starts - 1]
            gains = (cost(totals) - cost(lower) - cost(totals - lower)).round(6)
            if (gain := float(gains.max())) > best[0]:
                best = gain, which, between(*map(int, values[starts[gains.argmax()] - 1 :][:2]))
    return best


def between(lo: int, hi: int) -> int:
    """The roundest number from `lo` to below `hi`: tiles end at round sizes, and speeds jump there."""
    return next(rounded for bits in range(62, -1, -1) if (rounded := (hi - 1) >> bits << bits) >= lo)


def narrowed(bounds: Bounds, name: str, lo: int, hi: int) -> Bounds:
    ends = {other: (least, most) for other, least, most in bounds}
    least, most = ends.get(name, (0, ENDLESS))
    ends[name] = (max(least, lo), min(most, hi))
    return tuple((other, least, most) for other, (least, most) in ends.items())
