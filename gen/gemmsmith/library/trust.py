"""Which parts of a kernel's region `use` takes from torch."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmsmith.library import regions
from gemmsmith.library.regions import Bounds, Leaf, Table
from gemmsmith.library.space import BaseSpace
from gemmsmith.runtime.regions import ENDLESS

SURE = 1.04  # no shape in a part that is served was timed below this ratio to torch
CLEAR = 1.35  # a ratio that leaves room for torch's erratic choices of kernel
LEAST_TIMED = 4  # shapes in a part that is served, unless all its wins are clear
DOUBT_WEIGHT = 20.0  # of a shape that must not be served, beside another's worth
FFMA_INTENSITY, TENSOR_INTENSITY = 1024, 8192  # from which on torch is limited by arithmetic
STEADY_US = 150  # of torch's time, from which on launches no longer count


class Part(NamedTuple):
    bounds: Bounds
    speedup: float | None = None  # None leaves it to torch
    timed: Bounds = ()  # narrower bounds, to which the speed-up is held


@dataclass(frozen=True)
class Evidence:
    """One kernel beside torch. The tables are by shape."""

    space: BaseSpace
    measures: NDArray[np.int64]
    gain: Table  # the logarithm of the ratio
    weights: Table
    torch_us: Table
    timed: NDArray[np.bool_]  # the others are predicted
    margin: float  # the least ratio at which a predicted shape may be served
    least_shapes: int  # in a part
    reach: float  # the factor by which a shape that is served may lie beyond the known ones

    def parts(self, leaf: Leaf) -> list[Part]:
        """Cuts the doubtful shapes off, so that the rest can be served."""
        gain, timed = self.gain[leaf.rows], self.timed[leaf.rows]
        doubtful = gain < np.log(np.where(timed, SURE, self.margin))
        if not doubtful.any() and (timed.sum() >= LEAST_TIMED or gain.min() >= np.log(CLEAR)):
            speedup = round(float(np.exp(gain[timed].mean() if timed.any() else gain.min())), 2)
            return [Part(leaf.bounds, speedup, self.near_samples(leaf))]
        if not doubtful.any():
            doubtful = gain < np.log(CLEAR)
        terms = np.stack([DOUBT_WEIGHT * doubtful, ~doubtful * gain * self.weights[leaf.rows]])
        purer, which, threshold = regions.best_split(self.measures[:, leaf.rows], terms, self.least_shapes, impurity)
        halves = leaf.halves(self.space.measures[which], self.measures[which], threshold) if purer else ()
        parts = [part for half in halves for part in self.parts(half)]
        return parts if any(part.speedup for part in parts) else [Part(leaf.bounds)]

    def near_samples(self, leaf: Leaf) -> Bounds:
        """Those of its bounds that must be narrowed to keep to its samples, as narrowed.

        A region may reach without end. Growing is safe for a call that is limited by arithmetic, and along a size in
        which both times have become linear.
        """
        values, near = dict(zip(self.space.measures, self.measures[:, leaf.rows], strict=True)), leaf.bounds
        for name in self.space.floors:
            near = regions.narrowed(near, name, int(values[name].min() / self.reach), ENDLESS)
        intensive = FFMA_INTENSITY if self.space.spec.passes > 1 else TENSOR_INTENSITY
        for name in self.space.ceilings if values["intensity"].min() < intensive else ():
            far = leaf.rows[values[name] >= max(self.space.steady_from.get(name, ENDLESS), values[name].max() / 4)]
            steady = (self.timed[far] & (self.torch_us[far] >= STEADY_US)).any()
            if not (steady and self.gain[far].min() >= np.log(CLEAR)):
                near = regions.narrowed(near, name, 0, int(values[name].max() * self.reach))
        return tuple(bound for bound in near if bound not in leaf.bounds and bound[1:] != (0, ENDLESS))


def impurity(sums: Table) -> Table:
    """Gini's, from the weights of two classes."""
    mixed: Table = sums[0] * sums[1] / (sums[0] + sums[1] + 1e-9)
    return mixed
