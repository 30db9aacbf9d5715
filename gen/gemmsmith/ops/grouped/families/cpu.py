"""Plain loops, so that a machine with no GPU runs the same pipeline."""

from collections.abc import Iterator
from dataclasses import dataclass

from gemmsmith.ops.grouped.spec import GroupedSpec
from gemmsmith.protocol.config import Config, ceil_div, knob
from gemmsmith.targets.device import Device

FLOPS_PER_THREAD_US = 5e3


@dataclass(frozen=True)
class Loops(Config):
    family, template = "grouped_loops", "grouped/cpu/loops.cpp.j2"

    block_n: int = knob(16, 32, 64, default=32, coarse=True)

    @classmethod
    def suits(cls, spec: GroupedSpec, device: Device) -> bool:
        return device.kind == "cpu"

    def violations(self, spec: GroupedSpec, device: Device) -> Iterator[str]:
        return iter(())

    def estimate_us(self, spec: GroupedSpec, device: Device) -> float:
        columns = ceil_div(spec.shape.n, self.block_n) * (self.block_n + 8)
        return 1 + 2 * spec.shape.m * spec.shape.k * columns / (device.units * FLOPS_PER_THREAD_US)

    def workspace_bytes(self, spec: GroupedSpec, device: Device) -> int:
        return 0
