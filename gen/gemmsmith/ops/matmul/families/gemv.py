"""Memory-bound products with very few rows or columns."""

from collections.abc import Iterator
from dataclasses import dataclass

from gemmsmith.ops.matmul.families import tiling
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.config import ceil_div, knob
from gemmsmith.targets.device import Device

MOST_LINES = 32


@dataclass(frozen=True)
class Gemv(tiling.Tiled):
    family = "gemv"
    template = "matmul/cuda/gemv.cu.j2"
    fullest = (64, 16 * 1024)
    threads = 256

    few: int = knob(1, 2, 4, 8, 16, default=1, coarse=True)
    thread_lines: int = knob(1, 2, 4, 8, default=4, coarse=True)
    warps_k: int = knob(1, 2, 4, 8, default=4, coarse=True)
    unroll: int = knob(1, 2, 4, 8, default=2)
    split_k: int = knob(*tiling.SPLITS, default=1, coarse=True)
    swap_ab: int = knob(0, 1, default=0, coarse=True)  # for any shape: few columns in place of few rows

    @classmethod
    def suits(cls, spec: KernelSpec, device: Device) -> bool:
        return device.kind == "cuda" and (spec.any_shape or spec.shape.narrow_side <= MOST_LINES)

    def has_few_rows(self, spec: KernelSpec) -> bool:
        return not self.swap_ab if spec.any_shape else spec.shape.m <= spec.shape.n

    def streams_along_k(self, spec: KernelSpec) -> bool:
        """Whether the larger operand's lines are contiguous."""
        return spec.shape.transpose_b if self.has_few_rows(spec) else not spec.shape.transpose_a

    def tile(self, spec: KernelSpec) -> tiling.Tile:
        along_k = self.streams_along_k(spec)
        lines = self.threads // 32 // self.warps_k * (self.thread_lines if along_k else 128)
        sides = (self.few, lines) if self.has_few_rows(spec) else (lines, self.few)
        return tiling.Tile(*sides, self.warps_k * (128 if along_k else 4))

    def promotes(self, spec: KernelSpec) -> bool:
        """Whether chains are kept short whatever k is."""
        return spec.scaled and not spec.k.fixed

    def registers(self, spec: KernelSpec) -> int:
        lines = max(self.thread_lines, 4) if spec.any_shape else self.thread_lines
        sums = self.few * (lines * (1 + self.promotes(spec)) + 2)
        return sums + lines * (self.unroll * 4 + 6) + 4 * self.unroll + 40

    def faults(self, spec: KernelSpec, device: Device) -> Iterator[str]:
        if self.registers(spec) > 232:
            yield "the registers would spill"
        if self.smem_bytes(spec) > 48 << 10:
            yield "static shared memory ends at 48 KiB"
        columns = self.threads // 32 // self.warps_k * self.thread_lines if self.has_few_rows(spec) else self.few
        if spec.epilogue.paired and columns % 2:
            yield "a tile must hold whole pairs of columns"
        if spec.k.fixed:
            step = self.tile(spec).step
            yield from tiling.chain_faults(spec, tiling.slice_terms(spec.shape, self.split_k, step) // step * 4)

    def waste(self, spec: KernelSpec, device: Device) -> Iterator[str]:
        few, tile = spec.shape.narrow_side, self.tile(spec)
        if self.swap_ab:
            yield "the shape says which side has few lines"
        if self.oversized("few", few) or self.few * 4 < few:
            yield "few does not match the problem"
        if not self.streams_along_k(spec) and self.thread_lines != 4:
            yield "across lines, a thread loads four at once"
        if self.unroll > 1 and self.unroll * tile.step > tiling.slice_terms(spec.shape, self.split_k, 128):
            yield "unroll exceeds the slice"
        yield from tiling.split_waste(spec.shape, self.split_k, tile, 64 * device.units)

    def resident_blocks(self, spec: KernelSpec, device: Device) -> int:
        return tiling.resident_blocks(self.threads, self.registers(spec), self.smem_bytes(spec), device)

    def resident_tiles(self, spec: KernelSpec, device: Device) -> int:
        return self.resident_blocks(spec, device) * device.units

    def estimate_us(self, spec: KernelSpec, device: Device) -> float:
        shape, slices, (rows, columns, step) = spec.shape, self.slices(spec, device), self.tile(spec)
        blocks, terms = spec.tiles(rows, columns) * slices, tiling.slice_terms(shape, slices, step)
        trips = ceil_div(terms, self.unroll * step) + 2
        waiting_us = ceil_div(blocks, self.resident_tiles(spec, device)) * trips * 0.6
        readings = ceil_div(shape.m if self.has_few_rows(spec) else shape.n, self.few)
        memory_us = spec.traffic_bytes / device.bytes_per_us * readings**0.5
        flops = ceil_div(blocks, device.units) * 2 * rows * columns * terms
        arithmetic_us = flops * (1 + 4 / self.thread_lines + 2 / self.few) / device.ffma_flops_per_unit_us
        parts = (waiting_us, memory_us, arithmetic_us)
        return tiling.LAUNCH_US + 0.85 * max(parts) + 0.15 * sum(parts) + tiling.reduction_us(shape, slices, device)

    def smem_bytes(self, spec: KernelSpec) -> int:
        """For any shape, the most that a layout needs."""
        warp_lines = self.thread_lines if self.streams_along_k(spec) and not spec.any_shape else 128
        return self.threads // 32 * self.few * warp_lines * 4
