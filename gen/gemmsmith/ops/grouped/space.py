"""The grouped products that a library is made for: mixtures of experts, from one token to a training batch."""

import math
import random
from collections.abc import Iterator
from typing import ClassVar

from gemmsmith.errors import InputError
from gemmsmith.library.space import BaseSpace
from gemmsmith.library.tasks import Probe
from gemmsmith.ops.grouped.runtime.grouped_shape import GroupedShape
from gemmsmith.ops.grouped.spec import LIBRARY_SHAPES, GroupedSpec
from gemmsmith.runtime.regions import Region

GROUPS = (1, 2, 3, 4, 8, 8, 16, 16, 32, 32, 60, 64, 64, 128, 128, 160, 256, 512)
MOST_ROWS = 1 << 19


class Space(BaseSpace):
    spec: GroupedSpec

    measures = ("group_rows", "intensity", "work", "elements", "groups", "n", "weight_side", "transpose_b", "copied")
    floors, ceilings = ("groups",), ("group_rows",)  # torch pays for each group, so small calls gain the most
    distances = (("group_rows", 0.8, 13), ("groups", 0.6, 9), ("n", 0.5, 12), ("weight_side", 0.5, 12))
    switches: ClassVar = {"copied": 2.0, "transpose_b": 0.5}
    candidates: ClassVar = {"cuda": 8, "cpu": 2}
    kernels: ClassVar = {"cuda": (1, 3), "cpu": (1, 1)}
    maps: ClassVar = {"the groups": {"groups": "groups", "group_rows": "rows a group"}}

    @staticmethod
    def specs(dtype: str, device_kind: str) -> list[GroupedSpec]:
        if dtype != "float32":
            raise InputError(f"--dtype {dtype[:40]} does not go with --grouped, which is in float32")
        return [GroupedSpec(shape, any_shape=True) for shape in LIBRARY_SHAPES]

    def spread(self, seed: int) -> Iterator[GroupedShape]:
        draw, along_k = random.Random(seed), self.spec.shape.along_k

        def width() -> int:
            octave = draw.uniform(2, 8) if small else draw.triangular(7, 13.5, 10.5)
            step = max(4, 2 ** (int(octave) - draw.choice((0, 1, 3))))
            return int(2**octave // step * step)

        while True:
            groups, small, usual = draw.choice(GROUPS), draw.random() < 0.25, draw.random() < 0.85
            rows = 4 * math.ceil(groups * 2 ** draw.triangular(-4, 14, 8) / 4)
            layouts = [draw.random() < 0.5 for _ in range(3)]
            of_a, of_b = (along_k, layouts[1] and not along_k) if usual else layouts[:2]
            turned = layouts[2] and not (usual or along_k)
            if rows <= MOST_ROWS:
                side = width()
                yield GroupedShape(groups, side, width(), side, along_k, of_a, of_b, turned).with_rows(rows)

    def probes(
        self, candidate: int, shapes: list[GroupedShape], regions: list[Region], device_kind: str
    ) -> tuple[list[Probe], list[Probe]]:
        """Each build at ragged sizes, and then the kernel's own shapes."""
        ragged = self.spec.ragged_shapes
        own = random.Random(candidate).sample(shapes, min(len(shapes), 4))
        return [Probe(candidate, x, whole=x is ragged[0]) for x in ragged], [Probe(candidate, x) for x in own]
