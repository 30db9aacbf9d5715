"""Register-tiled FFMA. Its defaults make the general kernel."""

from collections.abc import Iterator
from dataclasses import dataclass

from gemmsmith.ops.matmul.families import tiling
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.config import ceil_div, knob
from gemmsmith.targets.device import Device


@dataclass(frozen=True)
class Simt(tiling.Tiled):
    family = "simt"
    template = "matmul/cuda/simt.cu.j2"
    fullest = (32, 64 * 128)
    any_shape_splits = (tiling.AT_LAUNCH, 1)  # a single chain needs half the registers

    block_m: int = knob(16, 32, 64, 128, 256, default=64, coarse=True)
    block_n: int = knob(16, 32, 64, 128, 256, default=128, coarse=True)
    block_k: int = knob(8, 16, 32, default=8, coarse=True)
    thread_m: int = knob(4, 8, 16, default=8, coarse=True)
    thread_n: int = knob(4, 8, default=8, coarse=True)
    unroll: int = knob(8, 16, 32, default=8)
    raster: int = knob(1, 8, default=tiling.DEFAULT_RASTER)
    split_k: int = knob(*tiling.SPLITS, default=1, coarse=True)

    @classmethod
    def suits(cls, spec: KernelSpec, device: Device) -> bool:
        return device.kind == "cuda"

    @property
    def threads(self) -> int:
        return self.block_m // self.thread_m * (self.block_n // self.thread_n)

    def tile(self, spec: KernelSpec) -> tiling.Tile:
        return tiling.Tile(self.block_m, self.block_n, self.block_k)

    def promotes(self, spec: KernelSpec) -> bool:
        """Whether chains are kept short whatever k is. A single one is the textbook's, which full precision allows."""
        return spec.scaled and not spec.k.fixed and (self.split_k != 1 or spec.precision == "tf32")

    def registers(self, spec: KernelSpec) -> int:
        carried = sum(4 * ceil_div(lines * self.block_k, 4 * self.threads) for lines in (self.block_m, self.block_n))
        ragged = spec.ranges or any(size % 4 for size in (spec.shape.m, spec.shape.n, spec.shape.k))
        sums = self.thread_m * self.thread_n * (1 + self.promotes(spec))
        return (
            sums + self.thread_m + self.thread_n + carried * 3 // 2 + (48 if spec.any_shape else 40 if ragged else 28)
        )

    def faults(self, spec: KernelSpec, device: Device) -> Iterator[str]:
        if self.unroll > self.block_k:
            yield "unroll exceeds block_k"
        if not 64 <= self.threads <= 256:
            yield f"a block of {self.threads} threads"
        if self.registers(spec) > 232:
            yield "the registers would spill"
        if spec.k.fixed:
            yield from tiling.chain_faults(spec, terms := tiling.slice_terms(spec.shape, self.split_k, self.block_k))
            if spec.scaled and self.split_k > 1 and terms > 2048:
                yield "a few long chains all drift one way on constant inputs, further than a single one may"

    def waste(self, spec: KernelSpec, device: Device) -> Iterator[str]:
        if self.oversized("block_m", max(spec.shape.m, 32)) or self.oversized("block_n", max(spec.shape.n, 32)):
            yield "the tile is larger than the problem needs"
        yield from tiling.split_waste(spec.shape, self.split_k, self.tile(spec), 2048 // self.threads * device.units)
        yield from tiling.raster_waste(spec.shape, self.raster, self.block_m, self.block_n)

    def resident_blocks(self, spec: KernelSpec, device: Device) -> int:
        return tiling.resident_blocks(self.threads, self.registers(spec), self.smem_bytes(spec), device)

    def resident_tiles(self, spec: KernelSpec, device: Device) -> int:
        return self.resident_blocks(spec, device) * device.units

    def estimate_us(self, spec: KernelSpec, device: Device) -> float:
        slices, resident = self.slices(spec, device), self.resident_blocks(spec, device)
        blocks = ceil_div(spec.tiles(self.block_m, self.block_n) * slices, device.units)
        terms = tiling.slice_terms(spec.shape, slices, self.block_k)
        loads = 2 / self.thread_m + 2 / self.thread_n + 6 / self.block_m + 6 / self.block_n + 1 / self.block_k
        latency = 1 + 48 / (min(blocks, resident) * self.threads)
        flops = blocks * 2 * self.block_m * self.block_n * (terms + 8)
        arithmetic_us = flops * (0.75 + 0.5 * loads) * latency * (1 + 0.4 / self.unroll) / device.ffma_flops_per_unit_us
        waiting_us = ceil_div(blocks, resident) * terms / self.block_k * 0.5  # one trip to memory a step
        busy_us = max(arithmetic_us, waiting_us, spec.traffic_bytes / device.bytes_per_us) + 0.05 * arithmetic_us
        return tiling.LAUNCH_US + busy_us + tiling.reduction_us(spec.shape, slices, device)

    def smem_bytes(self, spec: KernelSpec) -> int:
        return 2 * self.block_k * (self.block_m + self.block_n + 8) * 4
