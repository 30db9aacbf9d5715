"""Hopper's tensor cores: TMA, warp-specialised, persistent."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gemmsmith.families import tiling
from gemmsmith.families.base import Config, ceil_div, knob
from gemmsmith.families.packing import Packing, block_k, is_split, packing, staging_bytes
from gemmsmith.spec.kernel import KernelSpec
from gemmsmith.targets.device import Device

# From which k on a promotion interval keeps the accuracy contract.
LEAST_K_FOR_PROMOTION = {1: 0, 2: 256, 4: 1024}
PROMOTION_STALLS = {1: 0.08, 2: 0.015, 4: 0.02}  # as a share of the time, with both operands packed
ROUNDED_STAGING_BYTES = 16 * 64 * 2  # a warp's panel in the epilogue, with 16-bit outputs
TURNED_STAGING_BYTES = 32 * 20 * 4  # and with the transpose of C
DIRECT_OPERANDS = (None, "a", "b")
SPLITS = tuple(sorted({*tiling.SPLITS, 6, 11, 33}))  # these fill the 132 multiprocessors of an H100 or H200 exactly

swapped = functools.lru_cache(maxsize=16)(KernelSpec.swapped)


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
    split_k: int = knob(*SPLITS, default=1, coarse=True)
    # Which float32 operand is split in registers instead of being packed: none, A or B. The tensor cores take only
    # their first operand from registers, so with B the kernel multiplies B.T by A.T, and block_m counts columns of C.
    direct: int = knob(0, 1, 2, default=0, coarse=True)
    overlap: int = knob(0, 1, default=0)  # whether a tile is stored while the next one is summed

    @classmethod
    def suits(cls, spec: KernelSpec, device: Device) -> bool:
        return device.arch == "sm_90a"

    @classmethod
    def narrowed(cls, spec: KernelSpec, device: Device) -> dict[str, tuple[int, ...]]:
        choices = tiling.possible_splits(spec, 128 * 256, 4 * device.units, SPLITS)
        if min(spec.shape.m, spec.shape.n) <= 64:
            choices["raster"] = (tiling.DEFAULT_RASTER,)
        if is_split(spec):
            return choices | {"block_n": (32, 64, 96, 128), "promote_every": tuple(LEAST_K_FOR_PROMOTION)}
        return choices | {"direct": (0,), "promote_every": (8, 16) if spec.scaled else (0,)}

    @property
    def turned(self) -> bool:
        return DIRECT_OPERANDS[self.direct] == "b"

    def rounded(self, spec: KernelSpec) -> bool:
        """Whether a finished tile waits as 16-bit values, and leaves by TMA."""
        return bool(self.overlap) and not spec.scaled

    def plan(self, spec: KernelSpec, device: Device) -> Packing:
        return packing(spec, device, self.split_k, DIRECT_OPERANDS[self.direct])

    def oriented(self, spec: KernelSpec) -> KernelSpec:
        """The product as the tensor cores see it."""
        return swapped(spec) if self.turned else spec

    def violations(self, spec: KernelSpec, device: Device) -> Iterator[str]:
        yield from self.arithmetic_violations(spec)
        if self.smem_bytes(spec) > device.smem_bytes:
            yield f"needs {self.smem_bytes(spec)} B of shared memory, {device.name} has {device.smem_bytes}"
        seen = self.oriented(spec)
        if self.oversized("block_m", seen.shape.m) or (self.oversized("block_n", seen.shape.n) and self.block_n > 64):
            yield "the tile is larger than the problem needs"
        if self.cluster > ceil_div(seen.shape.m, self.block_m):
            yield "the cluster is taller than the problem"
        tiles = tiling.tile_count(seen, self.block_m, self.block_n)
        yield from tiling.split_violations(spec, self.split_k, block_k(spec), tiles, 4 * device.units)
        yield from tiling.raster_violations(seen, self.raster, self.block_m * self.cluster, self.block_n)
        plan = self.plan(spec, device)
        if not self.direct and not plan.b.fed_k_major and self.block_n % 64:
            yield "B is read in panels of 64 columns"
        yield from plan.violations()

    def arithmetic_violations(self, spec: KernelSpec) -> Iterator[str]:
        if self.overlap and (self.direct or spec.precision == "tf32" or spec.epilogue.activation):
            yield "no registers are free to hold a finished tile"
        if self.direct and not is_split(spec):
            yield "only full float32 is split"
        if is_split(spec):
            k = 0 if spec.ranges == ("k",) else spec.shape.k
            if k < LEAST_K_FOR_PROMOTION.get(self.promote_every, k + 1):
                yield f"promoting every {self.promote_every} k-blocks is too inexact at this k"
            if self.block_n > 128:
                yield "three sets of sums would not fit in registers"
        elif spec.scaled:
            # TF32's own error averages out as k grows, while the tensor cores' drift does not.
            if self.promote_every != (16 if spec.shape.k <= 8192 and spec.ranges != ("k",) else 8):
                yield "tf32 promotes as rarely as its k allows"
        else:
            if self.promote_every:
                yield "16-bit types are not promoted"
            if self.overlap and self.split_k > 1:
                yield "a finished tile waits rounded to 16 bits, so its sums must be final"
            if self.overlap and (spec.shape.n % 8 or self.block_n % 64):
                yield "TMA stores panels of 64 columns, to rows that start on 16-byte boundaries"

    def estimate_us(self, spec: KernelSpec, device: Device) -> float:
        plan, seen = self.plan(spec, device), self.oriented(spec)
        clusters = tiling.tile_count(seen, self.block_m * self.cluster, self.block_n) * self.split_k
        waves, blocks = ceil_div(clusters, device.units // self.cluster), plan.slice_terms / block_k(spec)
        ring_stalls = 0.15 / self.stages
        if self.direct:  # the warps' own instructions set the pace
            stalls = 1 + 0.06 / self.promote_every + ring_stalls
            tensor_us = blocks * stalls * (0.3 + self.block_n / 450) * (1.0 if self.block_m == 128 else 0.72)
        else:
            flops = 2 * self.block_m * self.block_n * plan.slice_terms * (3 if is_split(spec) else 1)
            feeding = max(1.0, 0.5 + 64 / self.block_n) * (1.0 if self.block_m == 128 else 1.25)
            stalls = 1 + PROMOTION_STALLS.get(self.promote_every, 0) + ring_stalls
            tensor_us = flops * feeding * stalls / device.tensor_flops_per_unit_us
        stage_bytes = (self.block_m + self.block_n / self.cluster) * 128
        loading_us = blocks * max(stage_bytes / 65e3, 0.9 / self.stages)
        hidden = self.overlap * (0.3 if not spec.scaled or (self.promote_every == 1 and blocks >= 16) else -0.1)
        storing_us = self.block_m * self.block_n / 12e3 * (1 - hidden * (waves > 1))
        tile_us = max(tensor_us, loading_us) + 0.05 * loading_us + 0.5 + storing_us
        return plan.estimate_us + max(waves * tile_us, spec.traffic_bytes / device.bytes_per_us + 0.1 * waves * tile_us)

    def smem_bytes(self, spec: KernelSpec) -> int:
        ring = self.stages * ((self.block_m + self.block_n) * 128 + 16)
        if self.rounded(spec):
            staging = ROUNDED_STAGING_BYTES
        else:
            staging = TURNED_STAGING_BYTES if self.turned else staging_bytes(self.block_n)
        return ceil_div(ring + self.block_m // 16 * staging, 1024) * 1024

    def workspace_bytes(self, spec: KernelSpec, device: Device) -> int:
        return self.plan(spec, device).workspace_bytes

    def derived(self, spec: KernelSpec, device: Device) -> dict[str, Any]:
        return self.plan(spec, device).derived() | {"turned": self.turned, "rounded": self.rounded(spec)}
