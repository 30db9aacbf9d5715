"""Hopper's tensor cores: TMA, warp-specialised, persistent."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gemmsmith.families import tiling
from gemmsmith.families.base import Config, ceil_div, knob
from gemmsmith.families.packing import block_k, is_scaled, is_split, packing, staging_bytes
from gemmsmith.problem import Gemm
from gemmsmith.targets.device import Device

# From which k on a promotion interval keeps the accuracy contract.
LEAST_K_FOR_PROMOTION = {1: 0, 2: 256, 4: 1024}


@dataclass(frozen=True)
class Wgmma(Config):
    family = "wgmma"
    template = "cuda/wgmma.cu.j2"
    tensor_cores = True

    block_m: int = knob(64, 128, default=128, coarse=True)
    block_n: int = knob(32, 64, 96, 128, 192, 256, default=128, coarse=True)
    stages: int = knob(3, 4, 5, 6, 8, 12, default=6)
    cluster: int = knob(1, 2, default=2, coarse=True)
    promote_every: int = knob(0, 1, 2, 4, 8, 16, default=4)
    raster: int = knob(1, 4, 8, 16, default=tiling.DEFAULT_RASTER)
    split_k: int = knob(*tiling.SPLITS, default=1, coarse=True)

    @classmethod
    def suits(cls, gemm: Gemm, device: Device) -> bool:
        return device.arch == "sm_90a"

    @classmethod
    def narrowed(cls, gemm: Gemm, device: Device) -> dict[str, tuple[int, ...]]:
        return tiling.possible_splits(gemm, 128 * 256, 4 * device.units)

    def violations(self, gemm: Gemm, device: Device) -> Iterator[str]:
        if is_split(gemm):
            k = 0 if gemm.dynamic == "k" else gemm.k
            if k < LEAST_K_FOR_PROMOTION.get(self.promote_every, k + 1):
                yield f"promoting every {self.promote_every} k-blocks is too inexact at this k"
            if self.block_n > 128:
                yield "three sets of sums would not fit in registers"
        elif is_scaled(gemm):
            # TF32's own error averages out as k grows, while the tensor cores' drift does not.
            if self.promote_every != (16 if gemm.k <= 8192 and gemm.dynamic != "k" else 8):
                yield "tf32 promotes as rarely as its k allows"
        elif self.promote_every:
            yield "16-bit types are not promoted"
        if self.smem_bytes(gemm) > device.smem_bytes:
            yield f"needs {self.smem_bytes(gemm)} B of shared memory, {device.name} has {device.smem_bytes}"
        if self.oversized("block_m", gemm.m) or (self.oversized("block_n", gemm.n) and self.block_n > 64):
            yield "the tile is larger than the problem needs"
        if self.cluster > ceil_div(gemm.m, self.block_m):
            yield "the cluster is taller than the problem"
        tiles = tiling.tile_count(gemm, self.block_m, self.block_n)
        yield from tiling.split_violations(gemm, self.split_k, block_k(gemm), tiles, 4 * device.units)
        yield from tiling.raster_violations(gemm, self.raster, self.block_m * self.cluster, self.block_n)
        plan = packing(gemm, device, self.split_k)
        if not plan.b.fed_k_major and self.block_n % 64:
            yield "B is read in panels of 64 columns"
        yield from plan.violations()

    def estimate_us(self, gemm: Gemm, device: Device) -> float:
        plan = packing(gemm, device, self.split_k)
        clusters = tiling.tile_count(gemm, self.block_m * self.cluster, self.block_n) * self.split_k
        waves = ceil_div(clusters, device.units // self.cluster)
        flops = 2 * self.block_m * self.block_n * plan.slice_terms * (3 if is_split(gemm) else 1)
        feeding = max(1.0, 0.5 + 64 / self.block_n) * (1.0 if self.block_m == 128 else 1.25)
        stalls = 1 + (0.06 / self.promote_every if is_split(gemm) else 0) + 0.15 / self.stages
        tensor_us = flops * feeding * stalls / device.tensor_flops_per_unit_us
        stage_bytes = (min(self.block_m, gemm.m) + self.block_n / self.cluster) * 128
        loading_us = plan.slice_terms / block_k(gemm) * max(stage_bytes / 55e3, 0.9 / self.stages)
        tile_us = max(tensor_us, loading_us) + 0.05 * loading_us + 0.5 + self.block_m * self.block_n / 12e3
        return plan.estimate_us + max(waves * tile_us, gemm.traffic_bytes / device.bytes_per_us + 0.1 * waves * tile_us)

    def smem_bytes(self, gemm: Gemm) -> int:
        ring = self.stages * ((self.block_m + self.block_n) * 128 + 16)
        return ceil_div(ring + self.block_m // 16 * staging_bytes(self.block_n), 1024) * 1024

    def workspace_bytes(self, gemm: Gemm, device: Device) -> int:
        return packing(gemm, device, self.split_k).workspace_bytes

    def derived(self, gemm: Gemm, device: Device) -> dict[str, Any]:
        return packing(gemm, device, self.split_k).derived()
