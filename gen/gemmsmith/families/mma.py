"""Tensor cores from Ampere on: mma.sync, fed by cp.async."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gemmsmith.families import tiling
from gemmsmith.families.base import Config, ceil_div, knob
from gemmsmith.families.packing import block_k, is_split, packing, staging_bytes
from gemmsmith.spec.kernel import KernelSpec
from gemmsmith.targets.device import Device


@dataclass(frozen=True)
class Mma(Config):
    family = "mma"
    template = "cuda/mma.cu.j2"
    tensor_cores = True

    block_m: int = knob(16, 32, 64, 128, default=128, coarse=True)
    block_n: int = knob(32, 64, 128, 256, default=128, coarse=True)
    warp_m: int = knob(16, 32, 64, default=32)
    warp_n: int = knob(32, 64, default=64)
    stages: int = knob(2, 3, 4, 6, default=3)
    promote_steps: int = knob(1, 2, default=2)
    raster: int = knob(1, 8, default=tiling.DEFAULT_RASTER)
    split_k: int = knob(*tiling.SPLITS, default=1, coarse=True)

    @classmethod
    def suits(cls, spec: KernelSpec, device: Device) -> bool:
        return device.capability >= 80

    @classmethod
    def narrowed(cls, spec: KernelSpec, device: Device) -> dict[str, tuple[int, ...]]:
        return tiling.possible_splits(spec, 128 * 256, 8 * device.units)

    @property
    def warps(self) -> int:
        return (self.block_m // self.warp_m) * (self.block_n // self.warp_n)

    def sum_registers(self, spec: KernelSpec) -> int:
        return self.warp_m * self.warp_n // 32 * (2 if is_split(spec) else 1)

    def violations(self, spec: KernelSpec, device: Device) -> Iterator[str]:
        if not 2 <= self.warps <= 8:
            yield f"a block of {self.warps} warps"
        if self.sum_registers(spec) > (64 if spec.precision == "tf32" else 128):
            yield "the registers would spill"
        if not spec.scaled and self.promote_steps != 2:
            yield "16-bit types are not promoted"
        if is_split(spec) and self.promote_steps > 1 and device.capability != 90:
            yield "only Hopper's accumulator was measured to be exact enough for two steps"
        if self.smem_bytes(spec) > device.smem_bytes:
            yield f"needs {self.smem_bytes(spec)} B of shared memory, {device.name} has {device.smem_bytes}"
        if any(
            self.oversized(name, size) and getattr(self, name) > 64
            for name, size in (("block_m", spec.shape.m), ("block_n", spec.shape.n))
        ):
            yield "the tile is larger than the problem needs"
        tiles = tiling.tile_count(spec, self.block_m, self.block_n)
        yield from tiling.split_violations(spec, self.split_k, block_k(spec), tiles, 8 * device.units)
        yield from tiling.raster_violations(spec, self.raster, self.block_m, self.block_n)
        plan = packing(spec, device, self.split_k)
        if any(not side.fed_k_major and lines % 64 for side, lines in ((plan.a, self.block_m), (plan.b, self.block_n))):
            yield "an operand is read in panels of 64 lines"
        yield from plan.violations()

    def estimate_us(self, spec: KernelSpec, device: Device) -> float:
        plan = packing(spec, device, self.split_k)
        blocks = ceil_div(tiling.tile_count(spec, self.block_m, self.block_n) * self.split_k, device.units)
        resident = tiling.resident_blocks(32 * self.warps, self.sum_registers(spec) + 80, self.smem_bytes(spec), device)
        flops = 2 * self.block_m * self.block_n * (plan.slice_terms + 64) * (3 if is_split(spec) else 1)
        feeding = 0.6 + 6 / self.warp_m + 6 / self.warp_n + 10 / self.block_m + 10 / self.block_n
        stalls = 1 + 1 / (min(blocks, resident) * self.warps) + 0.2 / self.stages + 0.05 / self.promote_steps
        rate = device.tensor_flops_per_unit_us * (0.65 if device.capability in (90, 100, 103) else 1.0)
        tensor_us = blocks * flops * feeding * stalls / rate
        waiting_us = ceil_div(blocks, resident) * plan.slice_terms / block_k(spec) * 0.8 / (self.stages - 1)
        parts = (tensor_us, waiting_us, spec.traffic_bytes / device.bytes_per_us)
        return plan.estimate_us + 0.9 * max(parts) + 0.1 * sum(parts)

    def smem_bytes(self, spec: KernelSpec) -> int:
        return max(self.stages * (self.block_m + self.block_n) * 128, self.warps * staging_bytes(self.warp_n))

    def workspace_bytes(self, spec: KernelSpec, device: Device) -> int:
        return packing(spec, device, self.split_k).workspace_bytes

    def derived(self, spec: KernelSpec, device: Device) -> dict[str, Any]:
        return packing(spec, device, self.split_k).derived()
