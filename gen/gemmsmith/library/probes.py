"""The shapes at which the chosen kernels are checked, the most needed first."""

import itertools
import random
from collections.abc import Iterator, Sequence

import numpy as np

from gemmsmith.library.fitting import Leaf, Timings
from gemmsmith.library.shapes import LAYOUTS, is_cheap
from gemmsmith.library.tasks import Probe
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.runtime.regions import ENDLESS, Region

TELLING_K = 1536  # the whole contract is judged near this k, which has room for every family of inputs
# Kernels promote their sums more often as k shrinks, and split it as it grows.
K_LADDER = (1, 384, 1536, 65_537, 383, 1535, 136, 4099)
SPARE_ROUNDS = 2


def probes(timings: Timings, leaves: Sequence[Leaf], device_kind: str) -> tuple[list[Probe], list[Probe]]:
    """Those that every kernel must pass whatever the time, and the others."""
    picks, _ = timings.apply(leaves, np.arange(len(timings.shapes)))
    plans = [
        plan(candidate, [timings.shapes[row] for row in np.flatnonzero(picks == candidate)], leaves, device_kind)
        for candidate in sorted({leaf.candidate for leaf in leaves})
    ]
    turns = itertools.zip_longest(*(others for _, others in plans))
    return [probe for needed, _ in plans for probe in needed], [probe for turn in turns for probe in turn if probe]


def plan(
    candidate: int, shapes: list[Shape], leaves: Sequence[Leaf], device_kind: str
) -> tuple[list[Probe], list[Probe]]:
    """`shapes` are the timed ones in its regions."""
    cheap = [shape for shape in shapes if is_cheap(shape, device_kind)] or [min(shapes, key=lambda one: one.elements)]
    draw, needed, ends, wholes, spare = random.Random(candidate), [], [], [], []
    for layout in LAYOUTS:
        own = [shape for shape in cheap if (shape.transpose_a, shape.transpose_b) == layout]
        own = own or [shape._replace(transpose_a=layout[0], transpose_b=layout[1]) for shape in cheap]
        telling = min(own, key=lambda shape: abs(np.log(shape.k / TELLING_K)) + 1024 / shape.outputs)
        needed.append(Probe(candidate, draw.choice(own), padding=draw.choice((0, 3, 4))))
        wholes.append(Probe(candidate, telling, whole=True))
        ends += [Probe(candidate, end(own, key=lambda shape: shape.k)) for end in (min, max)]
        spare += [Probe(candidate, draw.choice(own), padding=turn % 2 * 3) for turn in range(SPARE_ROUNDS)]

    small = min(cheap, key=lambda shape: abs(np.log(shape.outputs / 50_000)))
    ladder = [small._replace(k=k) for k in K_LADDER]
    regions = [leaf.area.whole for leaf in leaves if leaf.candidate == candidate]
    edges = [shape for region in regions for shape in ends_of_k(region, cheap)]
    rungs = [Probe(candidate, shape) for shape in [*ladder, *edges] if is_cheap(shape, device_kind)]
    return [*needed, wholes[0]], list(dict.fromkeys([*ends, *rungs, *wholes[1:], *spare]))


def ends_of_k(region: Region, shapes: Sequence[Shape]) -> Iterator[Shape]:
    """One of `shapes` moved to each bound that the region sets on k. The other side of a bound is a neighbour's."""
    for k in (k for name, *ends in region.bounds for k in ends if name == "k" and 0 < k < ENDLESS):
        yield from itertools.islice(filter(region.holds, (shape._replace(k=k) for shape in shapes)), 1)
