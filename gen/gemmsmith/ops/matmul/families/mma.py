"""Tensor cores from Ampere on: mma.sync, fed by cp.async."""

from collections.abc import Iterator
from dataclasses import dataclass

from gemmsmith.ops.matmul.families import tiling
from gemmsmith.ops.matmul.families.packing import OnTensorCores, block_k, staging_bytes
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.config import ceil_div, knob
from gemmsmith.targets.device import Device

LONGEST_IN_SINGLE_STEPS = 1 << 15  # terms of one slice


@dataclass(frozen=True)
class Mma(OnTensorCores):
    family = "mma"
    template = "matmul/cuda/mma.cu.j2"
    fullest = (8, 128 * 256)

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

    @property
    def warps(self) -> int:
        return (self.block_m // self.warp_m) * (self.block_n // self.warp_n)

    def tile(self, spec: KernelSpec) -> tiling.Tile:
        return tiling.Tile(self.block_m, self.block_n, block_k(spec))

    def sum_registers(self, spec: KernelSpec) -> int:
        return self.warp_m * self.warp_n // 32 * min(spec.passes, 2)

    def faults(self, spec: KernelSpec, device: Device) -> Iterator[str]:
        if not 2 <= self.warps <= 8:
            yield f"a block of {self.warps} warps"
        if self.sum_registers(spec) > (64 if spec.precision == "tf32" else 128):
            yield "the registers would spill"
        if not spec.scaled and self.promote_steps != 2:
            yield "16-bit types are not promoted"
        if spec.passes > 1 and self.promote_steps > 1 and device.capability != 90:
            yield "only Hopper's accumulator was measured to be exact enough for two steps"
        plan = self.packing(spec, device)
        if (plan.a.in_panels and self.block_m % 64) or (plan.b.in_panels and self.block_n % 64):
            yield "an operand is read in panels of 64 lines"
        yield from plan.faults()

    def waste(self, spec: KernelSpec, device: Device) -> Iterator[str]:
        if self.oversized("block_m", max(spec.shape.m, 64)) or self.oversized("block_n", max(spec.shape.n, 64)):
            yield "the tile is larger than the problem needs"
        is_long = self.split_k and spec.k.hi > LONGEST_IN_SINGLE_STEPS * self.split_k
        if spec.passes > 1 and self.promote_steps == 1 and device.capability == 90 and is_long:
            yield "on constant inputs, so many additions can drift too far for the contract"
        yield from tiling.split_waste(spec.shape, self.split_k, self.tile(spec), 8 * device.units)
        yield from tiling.raster_waste(spec.shape, self.raster, self.block_m, self.block_n)

    def resident_tiles(self, spec: KernelSpec, device: Device) -> int:
        registers = self.sum_registers(spec) + 80
        return tiling.resident_blocks(32 * max(self.warps, 1), registers, self.smem_bytes(spec), device) * device.units

    def estimate_us(self, spec: KernelSpec, device: Device) -> float:
        plan, resident = self.packing(spec, device), self.resident_tiles(spec, device) // device.units
        blocks = ceil_div(spec.tiles(self.block_m, self.block_n) * plan.slices, device.units)
        flops = 2 * self.block_m * self.block_n * (plan.slice_terms + 64) * spec.passes
        feeding = 0.6 + 6 / self.warp_m + 6 / self.warp_n + 10 / self.block_m + 10 / self.block_n
        # Two steps of split fragments leave too few registers to load the next ones ahead.
        promoting = 0.15 if spec.passes > 1 and self.promote_steps > 1 else 0.05 / self.promote_steps
        stalls = 1 + 1 / (min(blocks, resident) * self.warps) + 0.2 / self.stages + promoting
        rate = device.tensor_flops_per_unit_us * (0.65 if device.capability in (90, 100, 103) else 1.0)
        tensor_us = blocks * flops * feeding * stalls / rate
        waiting_us = ceil_div(blocks, resident) * plan.slice_terms / plan.block_k * 0.8 / (self.stages - 1)
        parts = (tensor_us, waiting_us, spec.traffic_bytes / device.bytes_per_us)
        return plan.estimate_us + 0.9 * max(parts) + 0.1 * sum(parts)

    def smem_bytes(self, spec: KernelSpec) -> int:
        return max(self.stages * (self.block_m + self.block_n) * 128, self.warps * staging_bytes(self.warp_n))
