"""How the outputs that were marked are divided among the blocks that sum them again."""

from typing import NamedTuple

from gemmsmith.ops.matmul.families import tiling
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.ops.matmul.spec import KernelSpec, tile_count
from gemmsmith.protocol.config import ceil_div
from gemmsmith.targets.device import Device

STEP_TERMS, LONGEST_CHAIN = 32, 2048
SHORTEST_SLICE, MOST_SHORT = 2048, 4


class Repair(NamedTuple):
    rows: int  # of a patch
    columns: int
    resident: int  # how many blocks the device holds
    in_float64: bool  # on tensor cores. The kernel still takes FFMA if the GPU that runs it is slow in float64
    fixed_slices: int | None = None  # whatever the rows are, so that a row's bits do not depend on them

    @classmethod
    def of(cls, spec: KernelSpec, device: Device, tile: tuple[int, int]) -> "Repair":
        """A kernel for any shape is taken to be for products as thin as its `tile`."""
        m, n = tile if spec.any_shape else (spec.shape.m, spec.shape.n)
        thin, in_float64 = 32 if min(m, n) <= 32 else 64, device.has_fast_float64
        sides = (16, 256) if m <= min(n, 16) else (thin, 128) if m <= n else (128, thin)
        repair = cls(*sides, device.units * (2 if in_float64 or thin == 64 else 1), in_float64)
        return repair._replace(fixed_slices=repair.slices(spec.shape)) if spec.k.fixed else repair

    def slices(self, shape: Shape) -> int:
        """Mirrors repair_slices in include/workspace.cuh."""
        if self.fixed_slices:
            return self.fixed_slices
        patches = tile_count(shape, self.rows, self.columns)
        slices = tiling.balanced_slices(patches, ceil_div(shape.k, STEP_TERMS), self.resident)
        slices = max(slices, min(MOST_SHORT, shape.k // max(shape.m, shape.n, SHORTEST_SLICE)))
        return slices if slices == 1 or self.in_float64 else max(slices, ceil_div(shape.k, LONGEST_CHAIN))

    def bytes_for(self, shape: Shape) -> tuple[int, list[int]]:
        """Of the slices' sums, and of each part of the marks."""
        patches, slices = tile_count(shape, self.rows, self.columns), self.slices(shape)
        parts, outputs = patches * slices * (slices > 1), self.rows * self.columns
        return parts * outputs * 4, [patches * outputs // 8, patches * 4, parts * 4]
