"""Plain tiled loops, so that a machine with no GPU runs the same pipeline."""

from collections.abc import Iterator
from dataclasses import dataclass

from gemmsmith.ops.attention.runtime.attention_call import round_up
from gemmsmith.ops.attention.spec import AttentionSpec
from gemmsmith.protocol.config import Config, knob
from gemmsmith.targets.device import Device

FLOPS_PER_THREAD_US = 1e4


@dataclass(frozen=True)
class Loops(Config):
    family, template = "loops", "attention/cpu/loops.cpp.j2"

    block_m: int = knob(16, 32, 64, default=32, coarse=True)
    block_n: int = knob(16, 32, 64, default=32, coarse=True)

    @classmethod
    def suits(cls, spec: AttentionSpec, device: Device) -> bool:
        return device.kind == "cpu"

    def violations(self, spec: AttentionSpec, device: Device) -> Iterator[str]:
        return iter(())

    def estimate_us(self, spec: AttentionSpec, device: Device) -> float:
        padding = round_up(spec.shape.keys, self.block_n) / spec.shape.keys
        copying = 1 + 8 / self.block_m + 8 / self.block_n
        return float(spec.flops * padding * copying / (device.units * FLOPS_PER_THREAD_US))

    def workspace_bytes(self, spec: AttentionSpec, device: Device) -> int:
        shape = spec.shape
        return 8 * shape.sequences * round_up(shape.queries, 32) * (spec.role == "gradients")
