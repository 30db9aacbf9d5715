"""What the tuner's worker needs of an operator: to check a kernel, and to time it beside torch."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith.artifact.measurement import Accuracy, Verdict
from gemmsmith.runtime.plan import LaunchPlan
from gemmsmith.targets.timing import Rival
from gemmsmith.tuning.rejection import Rejection, kept

GUARD_BYTES = 1 << 20

POISON = 0xFF  # a NaN in every dtype
OTHER_FILLERS = (0x00, 0x3C)


class Guarded:
    """Memory with a band on each side that no kernel may touch."""

    def __init__(self, size_bytes: int, device: torch.device, filler: int) -> None:
        self.whole = torch.full((size_bytes + 2 * GUARD_BYTES,), 0xA5, dtype=torch.uint8, device=device)
        self.inside = self.whole[GUARD_BYTES:-GUARD_BYTES].fill_(filler)

    def intact(self) -> bool:
        bands = torch.cat([self.whole[:GUARD_BYTES], self.whole[-GUARD_BYTES:]])
        return torch.stack(bands.aminmax()).tolist() == [0xA5, 0xA5]


def checksum(c: Tensor) -> str:
    """Of the bits and their places, summed where they lie."""
    words, total = c.view(-1).view(torch.int16 if c.element_size() == 2 else torch.int32), 0
    parts = words.split(max(1 << 22, len(words) // 256))
    weights = (torch.arange(len(parts[0]), device=c.device) * 2 + 1) * 0x2545F4914F6CDD1D
    for part in torch.stack([(part * weights[: len(part)]).sum() for part in parts]).tolist():
        total = (total * 0x9E3779B97F4A7C15 + part) % (1 << 64)
    return f"{total:016x}"


class Case(NamedTuple):
    """One call, with its tensors on the device."""

    inputs: Sequence[Tensor | None]
    plan: Callable[[Path], LaunchPlan]  # for a compiled kernel
    by_torch: Callable[[], Any]  # the same work. It gives a tensor, or several: the plan's first outputs
    tolerance: float = 1e-2  # an output that is further from torch's is plainly wrong
    waits: bool = False  # torch's way waits for the device, so its time on the host cannot be told apart


class BaseHarness:
    """The typical call of a spec, on inputs that the seed fixes.

    An operator writes `case`, `verdict` and `module_rivals`. The checks then run its kernels inside guard bands, on
    memory that is full of NaN, and on every kind of input.
    """

    kinds: Sequence[str] = ("normal",)  # of inputs. Trials are checked and timed on the first

    def __init__(self, spec: Any, seed: int, device: torch.device) -> None:
        self.spec, self.seed, self.device = spec, seed, device

    def case(self, kind: str) -> Case:
        raise NotImplementedError

    def verdict(self, kind: str, case: Case, outputs: Sequence[Tensor]) -> Verdict:
        raise NotImplementedError

    def written(self, outputs: list[Tensor]) -> list[Tensor]:
        """The parts of the outputs that the kernel must write. Only those are judged."""
        return outputs

    @cached_property
    def typical(self) -> Case:
        return self.case(self.kinds[0])

    def run_torch(self) -> None:
        self.typical.by_torch()

    def rival(self, library: Path) -> Rival:
        """A call of the kernel, as it is timed."""
        return partial(self.typical.plan(library).run, self.typical.inputs)

    def run_guarded(self, case: Case, library: Path, filler: int = POISON) -> list[Tensor]:
        plan = case.plan(library)
        likes = [output.layout.allocate(torch.device("meta")) for output in plan.outputs]
        sizes = [*(like.untyped_storage().nbytes() for like in likes), plan.workspace_bytes]
        *memories, workspace = guarded = [Guarded(size, self.device, filler) for size in sizes]
        outputs = [x.inside.view(y.dtype).as_strided(y.shape, y.stride()) for x, y in zip(memories, likes, strict=True)]
        plan.run(case.inputs, outputs, workspace.inside)
        if not all(memory.intact() for memory in guarded):
            raise Rejection("overrun", "it wrote outside its outputs or its workspace")
        return self.written(outputs)

    def check(self, library: Path) -> str:
        """Raises Rejection unless the kernel is right and repeatable on the first inputs. Returns its checksum."""

        def bits(outputs: Sequence[Tensor]) -> str:
            return checksum(torch.cat([x.reshape(-1).view(torch.int16) for x in outputs]))

        outputs = self.run_guarded(self.typical, library)
        if not (verdict := self.verdict(self.kinds[0], self.typical, outputs)).passed:
            raise Rejection("wrong", str(verdict))
        if any(bits(self.run_guarded(self.typical, library, filler)) != bits(outputs) for filler in OTHER_FILLERS):
            raise Rejection("unstable", "the same inputs gave other bits")
        return bits(outputs)

    def judge(self, library: Path) -> Accuracy:
        """The whole contract."""
        bits, cases = self.check(library), ((kind, self.case(kind)) for kind in self.kinds)
        return Accuracy([self.verdict(kind, case, self.run_guarded(case, library)) for kind, case in cases], bits)

    @staticmethod
    def module_rivals(module: ModuleType, problem: Any, role: str, where: torch.device) -> tuple[Rival, Rival]:
        """A whole call through a folder's module that runs this one kernel, and torch's."""
        raise NotImplementedError

    @staticmethod
    def faster_sizes(module: ModuleType, problem: Any, role: str, where: torch.device) -> tuple[int, ...]:
        """For a winner with `ranges`: the calls at which it still beats torch, as Winner.faster_sizes has them."""
        return ()

    @classmethod
    def check_elsewhere(cls, spec: Any, name: str, builds: Mapping[Any, Path], seed: int, where: torch.device) -> None:
        """Raises Rejection unless a folder's untuned kernel, or a "winner" with `ranges`, is right at other calls."""
        cls(spec, seed, where).check(builds[spec.variant(spec.shape)])

    @classmethod
    def probe(cls, spec: Any, library: Path, seed: int, where: torch.device, whole: bool, padding: int) -> str:
        """Checks a library's kernel at one shape. With `whole` it judges the contract. Returns a checksum."""
        harness = cls(spec, seed, where)
        return kept(harness.judge(library)).checksum if whole else harness.check(library)

    @classmethod
    def quick_case(cls, spec: Any, noise: Tensor) -> Case:
        """For timing thousands of shapes. Its inputs may be views of `noise`, which is normal and long enough."""
        return cls(spec, 0, noise.device).typical
