"""Split FP16 on Hopper's tensor cores. A config is one Tiling for each of its passes."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import ClassVar, Self

from gemmsmith.ops.attention.families.cost import pass_us
from gemmsmith.ops.attention.families.tiling import Tiling
from gemmsmith.ops.attention.spec import AttentionSpec
from gemmsmith.protocol.config import Config, knob
from gemmsmith.targets.device import Device

BLOCK_M, BLOCK_N = (64, 128, 192), (32, 48, 64, 80, 96, 112, 128)
CUTS = list(product(BLOCK_M, BLOCK_N, (0, 1, 2), (0, 1), (0, 1), (0, 1)))  # the knobs of one pass, as Tiling takes them
LIKELIEST_TILINGS = 24  # of each pass of the gradients, whose pairs are searched
LIBRARY_LENGTHS = [*((same, same) for same in (32, 64, 128, 200, 512, 4096)), (64, 1024), (1024, 64)]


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
        return sum(pass_us(tiling, device) for tiling in self.tilings(spec))

    def workspace_bytes(self, spec: AttentionSpec, device: Device) -> int:
        return max(tiling.workspace_bytes for tiling in self.tilings(spec))

    def smem_bytes(self, spec: AttentionSpec) -> int:
        return max(tiling.smem_bytes for tiling in self.tilings(spec))

    def niche(self, spec: AttentionSpec) -> tuple[int, ...]:
        first = self.tilings(spec)[0]
        return first.block_m, first.pack_meanwhile, first.stage_split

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
    stage_split: int = knob(0, 1, default=0, coarse=True)
    deep_loads: int = knob(0, 1, default=0)
    stages: int = knob(2, 3, 4, default=3)

    def tilings(self, spec: AttentionSpec) -> list[Tiling]:
        return [Tiling(spec, "Forward", *vars(self).values())]

    def violations(self, spec: AttentionSpec, device: Device) -> Iterator[str]:
        yield from super().violations(spec, device)
        if (fitting := self.tilings(spec)[0].stages) < self.stages:
            yield f"only {fitting} stages fit in shared memory"


@dataclass(frozen=True)
class HopperGradients(OnHopper):
    """The knobs that start with q_ are of the pass for dQ, and the others of that for dK and dV."""

    family, role = "hopper_gradients", "gradients"

    q_block_m: int = knob(*BLOCK_M, default=128, coarse=True)
    q_block_n: int = knob(*BLOCK_N, default=64, coarse=True)
    q_held: int = knob(0, 1, 2, default=1)
    q_pack_meanwhile: int = knob(0, 1, default=0, coarse=True)
    q_stage_split: int = knob(0, 1, default=0, coarse=True)
    q_deep_loads: int = knob(0, 1, default=0)
    k_block_m: int = knob(*BLOCK_M, default=128, coarse=True)
    k_block_n: int = knob(*BLOCK_N, default=64, coarse=True)
    k_held: int = knob(0, 1, 2, default=1)
    k_pack_meanwhile: int = knob(0, 1, default=0, coarse=True)
    k_stage_split: int = knob(0, 1, default=0, coarse=True)
    k_deep_loads: int = knob(0, 1, default=0)

    def tilings(self, spec: AttentionSpec) -> list[Tiling]:
        knobs, each = list(vars(self).values()), len(CUTS[0])
        return [Tiling(spec, "QueryGrad", *knobs[:each]), Tiling(spec, "KeyGrad", *knobs[each:])]

    @classmethod
    def legal(cls, spec: AttentionSpec, device: Device) -> list[Self]:
        """Pairs of the likeliest tilings. A library's are the likeliest at each of several lengths."""

        def likeliest(at: AttentionSpec, name: str) -> Sequence[tuple[int, ...]]:
            tilings = {knobs: Tiling(at, name, *knobs) for knobs in CUTS}
            times = {knobs: pass_us(one, device) for knobs, one in tilings.items() if not any(one.violations())}
            return sorted(times, key=times.__getitem__)[: LIKELIEST_TILINGS // len(places) + 1]

        if not cls.suits(spec, device):
            return []
        lengths = LIBRARY_LENGTHS if spec.any_shape else [(spec.shape.queries, spec.shape.keys)]
        places = [spec.at(spec.shape._replace(queries=queries, keys=keys)) for queries, keys in lengths]
        pairs = (pair for at in places for pair in product(likeliest(at, "QueryGrad"), likeliest(at, "KeyGrad")))
        return [cls(*first, *second) for first, second in dict.fromkeys(pairs)]


@dataclass(frozen=True)
class HopperGeneral(OnHopper):
    """Fits every head size. It is never searched."""

    family, role = "hopper_general", "forward"

    def tilings(self, spec: AttentionSpec) -> list[Tiling]:
        return [Tiling(spec, name, 128, 64 if name == "Forward" else 48) for name in spec.pass_names]
