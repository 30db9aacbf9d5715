"""How the outputs that were marked are divided among the blocks that sum them again."""

from typing import NamedTuple

from gemmsmith.families import tiling
from gemmsmith.families.base import ceil_div
from gemmsmith.runtime.selector import Shape
from gemmsmith.spec.kernel import KernelSpec, tile_count
from gemmsmith.targets.device import Device

STEP_TERMS, LONGEST_CHAIN = 32, 2048


class Repair(NamedTuple):
    rows: int  # of a patch
    columns: int
    resident: int  # how many blocks the device holds
    fixed_slices: int | None = None  # whatever the rows are, so that a row's bits do not depend on them

    @classmethod
    def of(cls, spec: KernelSpec, device: Device, tile: tuple[int, int]) -> "Repair":
        """A kernel for any shape is taken to be for products as thin as its `tile`."""
        m, n = tile if spec.any_shape else (spec.shape.m, spec.shape.n)
        roomy = not spec.ranges and not spec.embedded and device.capability == 90  # in registers
        thin = 32 if min(m, n) <= 32 else 128 if min(m, n) >= 128 and roomy else 64
        sides = (16, 256) if m <= min(n, 16) else (thin, 128) if m <= n else (128, thin)
        repair = cls(*sides, device.units * (2 if roomy or thin == 64 else 1))
        return repair._replace(fixed_slices=repair.slices(spec.shape)) if spec.k.fixed else repair

    def slices(self, shape: Shape) -> int:
        """Mirrors repair_slices in include/workspace.cuh."""
        if self.fixed_slices:
            return self.fixed_slices
        patches = tile_count(shape, self.rows, self.columns)
        slices = tiling.balanced_slices(patches, ceil_div(shape.k, STEP_TERMS), self.resident)
        return 1 if slices == 1 else max(slices, ceil_div(shape.k, LONGEST_CHAIN))

    def bytes_for(self, shape: Shape) -> tuple[int, list[int]]:
        """Of the slices' sums, and of each part of the marks."""
        patches, slices = tile_count(shape, self.rows, self.columns), self.slices(shape)
        parts, outputs = patches * slices * (slices > 1), self.rows * self.columns
        return parts * outputs * 4, [patches * outputs // 8, patches * 4, parts * 4]
