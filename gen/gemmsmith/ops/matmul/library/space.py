"""How the shapes of products are told apart, and at which of them a library's kernels are checked."""

import bisect
import itertools
import random
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from gemmsmith.library.shapes import is_cheap
from gemmsmith.library.space import BaseSpace
from gemmsmith.library.tasks import Probe
from gemmsmith.ops.matmul.epilogue import Epilogue
from gemmsmith.ops.matmul.library.spread import USUAL, WHERE_CUBLAS_IS_WEAK, grams, spread
from gemmsmith.ops.matmul.problem import check_formats
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.ops.matmul.spec import AXES, LAYOUTS, PRECISIONS, KernelSpec, Result
from gemmsmith.protocol.config import Config
from gemmsmith.runtime.regions import ENDLESS, Region

TELLING_K = 1536  # the whole contract is judged near this k, which has room for every kind of input
# Kernels promote their sums more often as k shrinks, and split it as it grows.
K_LADDER = (1, 384, 1536, 65_537, 383, 1535, 136, 4099)
SPARE_ROUNDS = 2
SIXTEEN_BITS = ("bfloat16", "float16")
ALIGNMENTS = ("alignment", "wide_alignment", "narrow_alignment", "result_alignment")
NARROW_SIDES, SHORT_K = (1, 4, 16, 64, 128, 256, 1024), 256  # where one kind of shape ends


class Space(BaseSpace):
    measures = (
        *("intensity", "work", "narrow_side", "elements", "outputs", "k", "wide_side", "m", "n", "batch", "tiles"),
        *("few_rows", "wide_along_k", *ALIGNMENTS, "transpose_a", "transpose_b", "tile_fill"),
    )
    floors, ceilings = ("intensity", "work", "narrow_side", "outputs", "k"), AXES
    steady_from: ClassVar = {"batch": 1 << 10, "m": 1 << 16, "n": 1 << 16, "k": 1 << 16}
    distances = (
        *(("work", 0.15, 64), ("elements", 0.5, 64), ("outputs", 0.3, 64), ("k", 0.5, 64), ("batch", 0.3, 64)),
        *(("work", 0.3, 31), ("k", 0.6, 9), ("narrow_side", 1.0, 11), ("wide_side", 0.5, 10), ("intensity", 0.5, 13)),
        *(("narrow_side", 1.2, 1), ("batch", 1.2, 1), ("tiles", 0.6, 8), ("tile_fill", 1.2, 7)),
        *((name, 0.5 if name == "alignment" else 0.3, 3) for name in ALIGNMENTS),
    )
    switches: ClassVar = {"few_rows": 3.0, "wide_along_k": 1.4, "transpose_a": 0.7, "transpose_b": 1.2}
    candidates: ClassVar = {"cuda": 72, "cpu": 8}
    kernels: ClassVar = {"cuda": (20, 24), "cpu": (1, 3)}
    maps: ClassVar = {
        "the lesser of m and n, and k": {"narrow_side": "min(m, n)", "k": "k"},
        "the result's two sides": {"narrow_side": "min(m, n)", "wide_side": "max(m, n)"},
    }
    precisions = PRECISIONS

    @staticmethod
    def specs(dtype: str, device_kind: str) -> list[KernelSpec]:
        """In 16 bits, where most products only tie with torch, x @ x.T has kernels that multiply half of it."""
        general = KernelSpec.for_any_shape(check_formats(dtype)[0], "full", Epilogue(bias=True))
        symmetric = replace(general, result=Result(dtype, "symmetric"), epilogue=Epilogue())
        return [general, symmetric] if dtype in SIXTEEN_BITS else [general]

    @classmethod
    def of(cls, spec: Any) -> "Space":
        return SymmetricSpace(spec) if spec.result.structure == "symmetric" else Space(spec)

    @property
    def variants(self) -> Sequence[tuple[bool, bool]]:
        return LAYOUTS

    def spread(self, seed: int) -> Iterator[Shape]:
        return spread(seed, WHERE_CUBLAS_IS_WEAK if self.spec.dtype in SIXTEEN_BITS else USUAL)

    def kind(self, shape: Shape) -> Hashable:
        """How narrow C is, and whether rows or columns stream by, or a long sum does."""
        along = "k" if shape.k > 4 * shape.wide_side else "n" if shape.few_rows else "m"
        return bisect.bisect_left(NARROW_SIDES, shape.narrow_side), along, shape.k <= SHORT_K

    def probes(
        self, candidate: int, shapes: list[Shape], regions: list[Region], device_kind: str
    ) -> tuple[list[Probe], list[Probe]]:
        draw, needed, ends, wholes, spare = random.Random(candidate), [], [], [], []
        for layout in self.variants:
            own = [shape for shape in shapes if (shape.transpose_a, shape.transpose_b) == layout]
            own = own or [shape._replace(transpose_a=layout[0], transpose_b=layout[1]) for shape in shapes]
            telling = min(own, key=lambda shape: abs(np.log(shape.k / TELLING_K)) + 1024 / shape.outputs)
            needed.append(Probe(candidate, draw.choice(own), padding=draw.choice((0, 3, 4))))
            wholes.append(Probe(candidate, telling, whole=True))
            ends += [Probe(candidate, end(own, key=lambda shape: shape.k)) for end in (min, max)]
            spare += [Probe(candidate, draw.choice(own), padding=turn % 2 * 3) for turn in range(SPARE_ROUNDS)]

        small = min(shapes, key=lambda shape: abs(np.log(shape.outputs / 50_000)))
        ladder = [small._replace(k=k) for k in K_LADDER]
        edges = [shape for region in regions for shape in ends_of_k(region, shapes)]
        rungs = [Probe(candidate, shape) for shape in [*ladder, *edges] if is_cheap(shape, device_kind)]
        return [*needed, wholes[0]], list(dict.fromkeys([*ends, *rungs, *wholes[1:], *spare]))


class SymmetricSpace(Space):
    candidates: ClassVar = {"cuda": 10, "cpu": 2}
    kernels: ClassVar = {"cuda": (2, 4), "cpu": (1, 1)}
    share = 0.25

    @property
    def variants(self) -> Sequence[tuple[bool, bool]]:
        return (False, True), (True, False)

    def spread(self, seed: int) -> Iterator[Shape]:
        return grams(seed)

    def worth_trying(self, config: Config) -> bool:
        return config.family != "gemv"


def ends_of_k(region: Region, shapes: Sequence[Shape]) -> Iterator[Shape]:
    """One of `shapes` moved to each bound that the region sets on k. The other side of a bound is a neighbour's."""
    for k in (k for name, *ends in region.bounds for k in ends if name == "k" and 0 < k < ENDLESS):
        yield from itertools.islice(filter(region.holds, (shape._replace(k=k) for shape in shapes)), 1)
