"""A dot product for each output. It takes the shapes that would waste most of any tile, so it is only for any shape."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith.ops.matmul.families import tiling
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.config import ceil_div, knob
from gemmsmith.targets.device import Device

THREAD_BITS, STEP_TERMS, TERMS_AT_ONCE = 8, 32, 8


class Division(NamedTuple):
    threads: int  # in all
    terms: int  # of each
    slices: int


@dataclass(frozen=True)
class Dots(tiling.Tiled):
    family = "dots"
    template = "matmul/cuda/dots.cu.j2"

    split_k: int = knob(tiling.AT_LAUNCH, default=tiling.AT_LAUNCH)

    @classmethod
    def suits(cls, spec: KernelSpec, device: Device) -> bool:
        return device.kind == "cuda" and spec.any_shape and spec.result.structure == "full"

    def tile(self, spec: KernelSpec) -> tiling.Tile:
        return tiling.Tile(1, 1, STEP_TERMS)

    def resident_tiles(self, spec: KernelSpec, device: Device) -> int:
        """Blocks."""
        return 4 * device.units

    def faults(self, spec: KernelSpec, device: Device) -> Iterator[str]:
        return iter(())

    waste = faults

    def division(self, spec: KernelSpec, device: Device) -> Division:
        """Mirrors Dots in include/dots.cuh."""
        shape, room = spec.shape, self.resident_tiles(spec, device) << THREAD_BITS
        teams, k, bits = shape.batch * shape.m * ceil_div(shape.n, 1 + spec.epilogue.paired), shape.k, 0
        along_k = not shape.transpose_a if shape.m >= shape.n else shape.transpose_b
        most_bits = THREAD_BITS if along_k else max(3, THREAD_BITS - (teams // shape.batch - 1).bit_length())
        while bits < most_bits and teams << bits < 1 << 36:
            wanting = teams << bits < room or (along_k and bits < 3)
            if k >> bits <= (4 if wanting else 32 if along_k else k):
                break
            bits += 1
        steps, most_slices = ceil_div(k, STEP_TERMS), 1 if k >> bits < 256 else k >> bits >> 5
        slices = ceil_div(steps, ceil_div(steps, max(1, min(room // (teams << bits), most_slices))))
        return Division(slices * teams << bits, ceil_div(k, slices << bits), slices)

    def slices(self, spec: KernelSpec, device: Device) -> int:
        return self.division(spec, device).slices

    def estimate_us(self, spec: KernelSpec, device: Device) -> float:
        threads, terms, slices = self.division(spec, device)
        trips = ceil_div(terms, TERMS_AT_ONCE)
        waiting_us = ceil_div(threads, self.resident_tiles(spec, device) << THREAD_BITS) * (trips + 1) * 0.6
        issuing_us = 2 * threads * (150 + 90 * trips) / (device.units * device.ffma_flops_per_unit_us)
        parts = (waiting_us, issuing_us, spec.traffic_bytes / device.bytes_per_us)
        reduction_us = tiling.reduction_us(spec.shape, slices, device)
        return tiling.LAUNCH_US + 0.85 * max(parts) + 0.15 * sum(parts) + reduction_us
