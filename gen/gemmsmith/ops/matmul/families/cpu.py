"""A packed, vectorised, threaded float32 micro-kernel."""

from collections.abc import Iterator
from dataclasses import dataclass

from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.config import Config, ceil_div, knob
from gemmsmith.targets.device import Device


@dataclass(frozen=True)
class Cpu(Config):
    family = "cpu"
    template = "matmul/cpu/gemm.cpp.j2"

    block_m: int = knob(24, 48, 96, 192, 264, 528, default=192, coarse=True)
    block_n: int = knob(64, 128, 256, 512, 1024, default=256, coarse=True)
    block_k: int = knob(64, 128, 256, 512, default=256)
    tile_m: int = knob(4, 6, 12, default=6)
    tile_vectors: int = knob(1, 2, 4, default=2)
    unroll: int = knob(1, 2, 4, default=4)

    @classmethod
    def suits(cls, spec: KernelSpec, device: Device) -> bool:
        return device.kind == "cpu"

    def violations(self, spec: KernelSpec, device: Device) -> Iterator[str]:
        if self.tile_m * self.tile_vectors > 24:
            yield "the tile's sums outgrow the vector registers"
        for name, size in (("block_m", spec.shape.m), ("block_n", spec.shape.n), ("block_k", spec.shape.k)):
            if self.oversized(name, size) and not spec.any_shape:
                yield f"{name} is larger than the problem needs"

    def estimate_us(self, spec: KernelSpec, device: Device) -> float:
        blocks = spec.tiles(self.block_m, self.block_n)
        rows, columns, sums = (
            min(spec.shape.m, self.block_m),
            min(spec.shape.n, self.block_n),
            self.tile_m * self.tile_vectors,
        )
        register_use = 1.0 if sums == 12 and self.tile_vectors == 2 else 1.15 if sums >= 8 else 1.6
        cycles = spec.shape.k * (rows * columns / 16 * register_use * (1 + 16 / self.block_k) + rows + columns / 2)
        cache_misses = 1.1 if (self.block_m + self.block_n) * self.block_k > 1 << 17 else 1.0
        return ceil_div(blocks, device.units) * cycles * cache_misses / 3e3

    def panel_floats(self, spec: KernelSpec) -> int:
        holds_sums = spec.epilogue.paired or spec.takes_extras
        return (self.block_m + self.block_n) * self.block_k + self.block_m * self.block_n * holds_sums

    def workspace_bytes(self, spec: KernelSpec, device: Device) -> int:
        blocks = spec.shape.batch * ceil_div(spec.shape.m, self.block_m) * ceil_div(spec.shape.n, self.block_n)
        return min(device.units, blocks) * self.panel_floats(spec) * 4
