"""Memory-bound products with very few rows or columns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gemmsmith.families import tiling
from gemmsmith.families.base import Config, ceil_div, knob
from gemmsmith.spec.kernel import KernelSpec
from gemmsmith.targets.device import Device

THREADS = 256
MOST_LINES = 32


def has_few_rows(spec: KernelSpec) -> bool:
    return spec.shape.m <= spec.shape.n


def streams_along_k(spec: KernelSpec) -> bool:
    """Whether the larger operand's lines are contiguous."""
    return spec.shape.transpose_b if has_few_rows(spec) else not spec.shape.transpose_a


@dataclass(frozen=True)
class Gemv(Config):
    family = "gemv"
    template = "cuda/gemv.cu.j2"

    few: int = knob(1, 2, 4, 8, 16, default=1, coarse=True)
    thread_lines: int = knob(1, 2, 4, 8, default=4, coarse=True)
    warps_k: int = knob(1, 2, 4, 8, default=4, coarse=True)
    unroll: int = knob(1, 2, 4, 8, default=2)
    split_k: int = knob(*tiling.SPLITS, default=1, coarse=True)

    @classmethod
    def suits(cls, spec: KernelSpec, device: Device) -> bool:
        return device.kind == "cuda" and min(spec.shape.m, spec.shape.n) <= MOST_LINES

    def blocks(self, spec: KernelSpec) -> int:
        few, many = sorted((spec.shape.m, spec.shape.n))
        return spec.shape.batch * ceil_div(few, self.few) * ceil_div(many, self.block_lines(spec))

    def block_lines(self, spec: KernelSpec) -> int:
        return THREADS // 32 // self.warps_k * self.thread_lines * (1 if streams_along_k(spec) else 32)

    def step_terms(self, spec: KernelSpec) -> int:
        return self.warps_k * (128 if streams_along_k(spec) else 4)

    def registers(self, spec: KernelSpec) -> int:
        streamed = self.thread_lines * (self.unroll * 4 + 6)
        return self.few * (self.thread_lines + 2) + streamed + 4 * self.unroll + 40

    def violations(self, spec: KernelSpec, device: Device) -> Iterator[str]:
        few = min(spec.shape.m, spec.shape.n)
        if self.oversized("few", few) or self.few * 4 < few:
            yield "few does not match the problem"
        if not streams_along_k(spec) and self.thread_lines != 4:
            yield "across lines, a thread loads four at once"
        if self.registers(spec) > 232:
            yield "the registers would spill"
        if self.smem_bytes(spec) > 48 << 10:
            yield "static shared memory ends at 48 KiB"
        if self.unroll > 1 and self.unroll * self.step_terms(spec) > tiling.slice_terms(spec, self.split_k, 128):
            yield "unroll exceeds the slice"
        step = self.step_terms(spec)
        yield from tiling.chain_violations(spec, tiling.slice_terms(spec, self.split_k, step) // step * 4)
        yield from tiling.split_violations(spec, self.split_k, step, self.blocks(spec), 64 * device.units)

    def resident_blocks(self, spec: KernelSpec, device: Device) -> int:
        return tiling.resident_blocks(THREADS, self.registers(spec), self.smem_bytes(spec), device)

    def estimate_us(self, spec: KernelSpec, device: Device) -> float:
        blocks, resident = self.blocks(spec) * self.split_k, self.resident_blocks(spec, device)
        terms = tiling.slice_terms(spec, self.split_k, self.step_terms(spec))
        trips = ceil_div(terms, self.unroll * self.step_terms(spec)) + 2
        waiting_us = ceil_div(blocks, resident * device.units) * trips * 0.6
        memory_us = (
            spec.traffic_bytes / device.bytes_per_us * ceil_div(min(spec.shape.m, spec.shape.n), self.few) ** 0.5
        )
        flops = ceil_div(blocks, device.units) * 2 * self.few * self.block_lines(spec) * terms
        arithmetic_us = flops * (1 + 4 / self.thread_lines + 2 / self.few) / device.ffma_flops_per_unit_us
        parts = (waiting_us, memory_us, arithmetic_us)
        return (
            tiling.LAUNCH_US + 0.85 * max(parts) + 0.15 * sum(parts) + tiling.reduction_us(spec, self.split_k, device)
        )

    def smem_bytes(self, spec: KernelSpec) -> int:
        return self.warps_k * self.few * self.block_lines(spec) * 4

    def workspace_bytes(self, spec: KernelSpec, device: Device) -> int:
        return tiling.partial_bytes(spec, self.split_k)

    def derived(self, spec: KernelSpec, device: Device) -> dict[str, Any]:
        return {
            "threads": THREADS,
            "few_rows": has_few_rows(spec),
            "many_k_major": streams_along_k(spec),
            "resident_blocks": self.resident_blocks(spec, device),
        }
