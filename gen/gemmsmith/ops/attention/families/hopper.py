"""Split FP16 on Hopper's tensor cores. A config is one Tiling for each of its passes."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import ClassVar, Self

from gemmsmith.ops.attention.families.tiling import Tiling
from gemmsmith.ops.attention.spec import AttentionSpec
from gemmsmith.protocol.config import Config, knob
from gemmsmith.targets.device import Device

BLOCK_M, BLOCK_N = (64, 128, 192), (32, 48, 64, 80, 96, 112, 128)
LIKELIEST_TILINGS = 24  # of each pass of the gradients, whose pairs are searched


@dataclass(frozen=True)
class OnHopper(Config):
    template, tensor_cores = "attention/cuda/hopper.cu.j2", True
    role: ClassVar[str]

    @abstractmethod
    def tilings(self, spec: AttentionSpec) -> list[Tiling]: ...

    @classmethod
    def suits(cls, spec: AttentionSpec, device: Device) -> bool:
        return device.arch == "sm_90a" and spec.role == cls.role

    def violations(self, spec: AttentionSpec, device: Device) -> Iterator[str]:
        for tiling in self.tilings(spec):
            yield from tiling.violations()

    def estimate_us(self, spec: AttentionSpec, device: Device) -> float:
        return sum(tiling.estimate_us(device) for tiling in self.tilings(spec))

    def workspace_bytes(self, spec: AttentionSpec, device: Device) -> int:
        return max(tiling.workspace_bytes for tiling in self.tilings(spec))

    def smem_bytes(self, spec: AttentionSpec) -> int:
        return max(tiling.smem_bytes for tiling in self.tilings(spec))

    def dot_widths(self, spec: AttentionSpec) -> list[int]:
        return sorted({tiling.block_n for tiling in self.tilings(spec)})

    def weighing_widths(self, spec: AttentionSpec) -> list[int]:
        return sorted({width for tiling in self.tilings(spec) for width in tiling.weighing_widths})


@dataclass(frozen=True)
class Hopper(OnHopper):
    family, role = "hopper", "forward"

    block_m: int = knob(*BLOCK_M, default=128, coarse=True)
    block_n: int = knob(*BLOCK_N, default=128, coarse=True)
    held: int = knob(0, 1, 2, default=1)
    pack_meanwhile: int = knob(0, 1, default=0, coarse=True)
    stages: int = knob(2, 3, 4, default=3)

    def tilings(self, spec: AttentionSpec) -> list[Tiling]:
        return [Tiling(spec, "Forward", self.block_m, self.block_n, self.held, self.pack_meanwhile, self.stages)]

    def violations(self, spec: AttentionSpec, device: Device) -> Iterator[str]:
        yield from super().violations(spec, device)
        if (fitting := self.tilings(spec)[0].stages) < self.stages:
            yield f"only {fitting} stages fit in shared memory"


@dataclass(frozen=True)
class HopperGradients(OnHopper):
    """The knobs that start with q_ are of the pass for dQ, and the others of that for dK and dV."""

    family, role = "hopper_gradients", "gradients"

    q_block_m: int = knob(*BLOCK_M, default=128)
    q_block_n: int = knob(*BLOCK_N, default=64, coarse=True)
    q_held: int = knob(0, 1, 2, default=1)
    q_pack_meanwhile: int = knob(0, 1, default=0)
    k_block_m: int = knob(*BLOCK_M, default=128)
    k_block_n: int = knob(*BLOCK_N, default=64, coarse=True)
    k_held: int = knob(0, 1, 2, default=1)
    k_pack_meanwhile: int = knob(0, 1, default=0)

    def tilings(self, spec: AttentionSpec) -> list[Tiling]:
        return [
            Tiling(spec, "QueryGrad", self.q_block_m, self.q_block_n, self.q_held, self.q_pack_meanwhile),
            Tiling(spec, "KeyGrad", self.k_block_m, self.k_block_n, self.k_held, self.k_pack_meanwhile),
        ]

    @classmethod
    def legal(cls, spec: AttentionSpec, device: Device) -> list[Self]:
        def likeliest(name: str) -> list[tuple[int, int, int, int]]:
            tilings = {knobs: Tiling(spec, name, *knobs) for knobs in product(BLOCK_M, BLOCK_N, (0, 1, 2), (0, 1))}
            times = {knobs: one.estimate_us(device) for knobs, one in tilings.items() if not any(one.violations())}
            return sorted(times, key=times.__getitem__)[:LIKELIEST_TILINGS]

        if not cls.suits(spec, device):
            return []
        return [cls(*first, *second) for first, second in product(likeliest("QueryGrad"), likeliest("KeyGrad"))]


@dataclass(frozen=True)
class HopperGeneral(OnHopper):
    """Fits every head size. It is never searched."""

    family, role = "hopper_general", "forward"

    def tilings(self, spec: AttentionSpec) -> list[Tiling]:
        return [Tiling(spec, name, 128, 64 if name == "Forward" else 48, 0, 0) for name in spec.pass_names]
