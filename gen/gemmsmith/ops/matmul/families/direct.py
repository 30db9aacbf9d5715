"""Full float32 on Hopper's tensor cores in one launch: nothing is packed, and each block repairs its own tile."""

from collections.abc import Iterator
from dataclasses import dataclass

from gemmsmith.ops.matmul.families import tiling
from gemmsmith.ops.matmul.families.promotion import LEAST_K_FOR_PROMOTION, Promoting, is_near_the_edge
from gemmsmith.ops.matmul.spec import KernelSpec, tile_count
from gemmsmith.protocol.config import ceil_div, knob
from gemmsmith.targets.device import Device

STEP_TERMS, LINE_BYTES, SPLIT_BUFFERS, LARGEST_CLUSTER = 32, 128, 3, 8


def crowding(blocks: int, cluster: int, units: int, together: int) -> int:
    """The time that they all take, in thirds of what one takes alone."""
    each = ceil_div(blocks, units - (cluster > 2) * units * (cluster + 2) // 35)
    return each + 2 * ceil_div(each, together)


def balanced_cluster(tiles: int, steps: int, units: int, together: int, slices: int) -> int:
    """Mirrors its namesake in include/direct_block.cuh."""

    def cost(size: int) -> int:
        parts, more = (size, 3 - 3 // size) if size > 1 else (slices, 0)
        own = crowding(tiles * parts, size, units, together) * (ceil_div(steps, parts) + 5 + more)
        return own + (size == 1 < slices) * (18 + slices // 4)

    return min(range(1, 1 + min(LARGEST_CLUSTER, steps)), key=cost) if tiles < 2 * units * together else 1


@dataclass(frozen=True)
class Direct(tiling.Tiled, Promoting):
    family = "direct"
    template = "matmul/cuda/direct.cu.j2"
    tensor_cores = True
    fullest = (3, 128 * 128)

    block_m: int = knob(64, 128, default=128, coarse=True)
    block_n: int = knob(32, 64, 96, 128, default=128, coarse=True)
    stages: int = knob(3, 4, 5, default=4)
    promote_every: int = knob(*LEAST_K_FOR_PROMOTION, default=4)
    split_k: int = knob(*tiling.WHOLE_SPLITS, default=1, coarse=True)
    cluster: int = knob(tiling.AT_LAUNCH, 1, 2, 3, 4, 6, 8, default=1, coarse=True)  # the blocks that share a tile's k

    raster = tiling.DEFAULT_RASTER

    @classmethod
    def suits(cls, spec: KernelSpec, device: Device) -> bool:
        """How a sum is repaired depends on those around it, so it cannot keep the bits of dynamic rows."""
        is_split = spec.passes == 3 and not spec.real.embedded
        return device.arch == "sm_90a" and is_split and not tiling.has_dynamic_rows(spec)

    def tile(self, spec: KernelSpec) -> tiling.Tile:
        return tiling.Tile(self.block_m, self.block_n, STEP_TERMS)

    def niche(self, spec: KernelSpec) -> tuple[str | int, ...]:
        """A small product wants the tile that fills the device best."""
        return self.family, self.block_m, self.block_n

    def resident_blocks(self, spec: KernelSpec, device: Device) -> int:
        return tiling.resident_blocks(2 * self.block_m, self.block_n * 3 // 2 + 72, self.smem_bytes(spec), device)

    def resident_tiles(self, spec: KernelSpec, device: Device) -> int:
        return self.resident_blocks(spec, device) * device.units

    def blocks_a_tile(self, spec: KernelSpec, device: Device) -> int:
        if self.cluster != tiling.AT_LAUNCH:
            return self.cluster
        tiles, steps = tile_count(spec.shape, self.block_m, self.block_n), ceil_div(spec.shape.k, STEP_TERMS)
        together, slices = self.resident_blocks(spec, device), super().slices(spec, device)
        return balanced_cluster(tiles, steps, device.units, together, slices)

    def slices(self, spec: KernelSpec, device: Device) -> int:
        return 1 if self.blocks_a_tile(spec, device) > 1 else super().slices(spec, device)

    def faults(self, spec: KernelSpec, device: Device) -> Iterator[str]:
        if (self.cluster == tiling.AT_LAUNCH) != spec.any_shape:
            yield "a cluster is chosen at launch for any shape, and beforehand for one"
        if self.cluster > 1 and self.split_k > 1:
            yield "k is cut into slices or shared by a cluster, but not both"
        if self.block_n > self.block_m:
            yield "a warp splits only 16 columns"
        if self.stages == 3 and self.block_m == 128:
            yield "the finished tile does not fit in the stages' place"
        yield from self.promotion_faults(spec)

    def waste(self, spec: KernelSpec, device: Device) -> Iterator[str]:
        if self.oversized("block_m", spec.shape.m) or self.oversized("block_n", spec.shape.n):
            yield "the tile is larger than the problem needs"
        parts = max(self.split_k, self.cluster)
        yield from tiling.split_waste(spec.shape, parts, self.tile(spec), 3 * self.resident_tiles(spec, device))

    def estimate_us(self, spec: KernelSpec, device: Device) -> float:
        slices, cluster = self.slices(spec, device), self.blocks_a_tile(spec, device)
        blocks = spec.tiles(self.block_m, self.block_n) * slices * cluster
        steps = ceil_div(spec.shape.k, STEP_TERMS * slices * cluster)
        every = self.typical_promotion(spec)
        step_us = (0.28 + self.block_m / 640 + self.block_n / 450) * (1 + 0.15 / every + 0.3 / self.stages**2)
        if is_near_the_edge(every, spec.shape.k):
            step_us *= 1.1
        tile_us = steps * step_us + 2.2 + self.block_m * self.block_n / 8e3 * (1.9 - 0.9 / cluster)
        tiles_us = tile_us * crowding(blocks, cluster, device.units, self.resident_blocks(spec, device)) / 3
        busy_us = max(tiles_us, spec.traffic_bytes / device.bytes_per_us + 0.1 * tiles_us)
        return tiling.LAUNCH_US + busy_us + tiling.reduction_us(spec.shape, slices, device)

    def smem_bytes(self, spec: KernelSpec) -> int:
        lines = self.block_m + self.block_n
        operands = (self.stages * lines + SPLIT_BUFFERS * self.block_n) * LINE_BYTES
        return operands + ceil_div(4 * self.block_n + 8 * (lines + self.stages + 1), 1024) * 1024
