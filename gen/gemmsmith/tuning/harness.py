"""Runs kernels on one product's operands, inside guard bands, and finds out whether they are right."""

import math
from pathlib import Path

import torch
from torch import Tensor

from gemmsmith.artifact.measurement import Accuracy, Verdict
from gemmsmith.runtime.kernel import Kernel, Launcher
from gemmsmith.runtime.layer import ACTIVATIONS
from gemmsmith.spec.kernel import KernelSpec
from gemmsmith.tuning import contract, inputs
from gemmsmith.tuning.rejection import Rejection

GUARD_BYTES = 1 << 20
POISON = 0xFF  # a NaN in every dtype
ENOUGH_OUTPUTS = 1024
MOST_DRAWS = 32


class Guarded:
    """Memory with a band on each side that no kernel may touch."""

    def __init__(self, size_bytes: int, device: torch.device, filler: int) -> None:
        self.whole = torch.full((size_bytes + 2 * GUARD_BYTES,), 0xA5, dtype=torch.uint8, device=device)
        self.inside = self.whole[GUARD_BYTES:-GUARD_BYTES].fill_(filler)

    def intact(self) -> bool:
        return all(bool((band == 0xA5).all()) for band in (self.whole[:GUARD_BYTES], self.whole[-GUARD_BYTES:]))


class GuardedLauncher(Launcher):
    filler = POISON
    workspace: Guarded | None = None

    def allocate(self, size_bytes: int, beside: Tensor) -> Tensor:
        self.workspace = None  # frees the last one first
        self.workspace = Guarded(size_bytes, beside.device, self.filler)
        return self.workspace.inside


def stored_operands(spec: KernelSpec, device: torch.device) -> tuple[Tensor, Tensor]:
    """Empty stacks of A and B in the layouts that `spec` names. A shared operand is a stack of one."""

    def stack(count: int, rows: int, columns: int, transposed: bool) -> Tensor:
        shape = (count, columns, rows) if transposed else (count, rows, columns)
        x = torch.empty(shape, dtype=getattr(torch, spec.dtype), device=device)
        return x.mT if transposed else x

    return stack(spec.shape.a_count, spec.shape.m, spec.shape.k, spec.shape.transpose_a), stack(
        spec.shape.b_count, spec.shape.k, spec.shape.n, spec.shape.transpose_b
    )


def checksum(c: Tensor) -> str:
    """Of the bits and their places, summed where they lie."""
    words, total = c.view(-1).view(torch.int32 if c.element_size() == 4 else torch.int16), 0
    parts = words.split(max(inputs.PIECE_ELEMENTS, len(words) // 256))
    weights = (torch.arange(len(parts[0]), device=c.device) * 2 + 1) * 0x2545F4914F6CDD1D
    for part in torch.stack([(part * weights[: len(part)]).sum() for part in parts]).tolist():
        total = (total * 0x9E3779B97F4A7C15 + part) % (1 << 64)
    return f"{total:016x}"


class Harness:
    """Holds one copy each of A, B and C. Between calls, A and B hold the seed's normal inputs."""

    def __init__(self, spec: KernelSpec, seed: int, device: torch.device) -> None:
        self.spec, self.seed, self.device = spec, seed, device
        dtype = getattr(torch, spec.dtype)
        layouts = (spec.shape.transpose_a, spec.shape.transpose_b, spec.shape.shared_a, spec.shape.shared_b)
        self.kernel = Kernel("", spec.dtype, spec.shape.batch, spec.shape.m, spec.shape.n, spec.shape.k, *layouts)
        self.stored = stored_operands(spec, device)
        self.a, self.b = (x.expand(spec.shape.batch, -1, -1) for x in self.stored)
        self.output = Guarded(spec.shape.outputs * spec.element_bytes, device, POISON)
        self.c = self.output.inside.view(dtype).view(spec.shape.batch, spec.shape.m, spec.shape.n)
        generator = torch.Generator(device).manual_seed(seed)
        self.bias = (
            torch.randn(spec.shape.n, generator=generator, device=device).to(dtype) if spec.epilogue.bias else None
        )
        self.signs = torch.randint(2, (spec.shape.n,), generator=generator, device=device, dtype=torch.int8) * 2 - 1
        self.sample = contract.Sample(spec, seed, device)

        self._draw(inputs.NORMAL, 0)
        self.normal = {layer: self._reference(layer) for layer in {False, bool(spec.epilogue)}}
        self.row_sums, self.row_norms = self._expected_row_sums()

    def run_torch(self, layer: bool = False) -> None:
        torch.matmul(self.a, self.b, out=self.c)
        for index in inputs.pieces(self.c) if layer else ():
            sums = self.c[index] if self.bias is None else self.c[index] + self.bias[index[2]]
            self.c[index] = ACTIVATIONS[self.spec.epilogue.activation](sums)

    def run(self, launcher: Launcher, layer: bool) -> None:
        launcher(self.a, self.b, self.c, self.bias if layer else None, layer)

    def screen(self, launcher: GuardedLauncher) -> None:
        """Raises Rejection if the kernel is plainly wrong. It takes one run."""
        self._run_guarded(launcher, False, POISON)
        self._check_every_row()

    def check(self, library: Path) -> str:
        """Raises Rejection unless the kernel is right and repeatable on normal inputs. Returns their checksum."""
        launcher = GuardedLauncher(self.kernel, library)
        self.screen(launcher)
        for layer, expected in sorted(self.normal.items()):
            if layer:
                self._run_guarded(launcher, True, POISON)
            if not (verdict := contract.judge("normal", self.spec, [self.sample.of_output(self.c)], [expected])).passed:
                verdict = self._judge_family(launcher, inputs.NORMAL, layer)
                self._draw(inputs.NORMAL, 0)
                self._run_guarded(launcher, layer, POISON)
            if not verdict.passed:
                raise Rejection("wrong", str(verdict))
        bits = checksum(self.c)
        for filler in (0x00, 0x3C):
            self._run_guarded(launcher, bool(self.spec.epilogue), filler)
            if checksum(self.c) != bits:
                raise Rejection("unstable", "the same inputs gave other bits")
        return bits

    def judge(self, library: Path) -> Accuracy:
        """The whole contract."""
        bits, launcher = self.check(library), GuardedLauncher(self.kernel, library)
        families = [family for family in inputs.FAMILIES if self.spec.dtype in family.dtypes]
        verdicts = [self._judge_family(launcher, family, False) for family in families]
        if self.spec.epilogue:
            verdicts.append(self._judge_family(launcher, inputs.both("normal, whole layer", inputs.Draw.normal), True))
        self._draw(inputs.NORMAL, 0)
        return Accuracy(verdicts, bits)

    def _judge_family(self, launcher: GuardedLauncher, family: inputs.Family, layer: bool) -> Verdict:
        """The error of a few outputs is mostly luck, so a failure on those is judged again on many draws together."""
        results, references = [], []
        draws = min(MOST_DRAWS, math.ceil(ENOUGH_OUTPUTS / self.normal[False].exact.numel()))
        for draw in range(draws):
            self._draw(family, draw)
            references.append(self._reference(layer))
            self._run_guarded(launcher, layer, POISON)
            results.append(self.sample.of_output(self.c))
            # A second opinion reads the operands, so it is formed before they are drawn again.
            if draw == 0 and (verdict := contract.judge(family.name, self.spec, results, references)).passed:
                return verdict
            references[-1].second_opinion()
        return contract.judge(family.name, self.spec, results, references)

    def _draw(self, family: inputs.Family, draw: int) -> None:
        generator = torch.Generator(self.device).manual_seed(self.seed + 7919 * (draw + 1))
        inputs.fill(self.stored[0], family.a, generator)
        inputs.fill(self.stored[1].mT, family.b, generator)

    def _reference(self, layer: bool) -> contract.Reference:
        self.run_torch(layer)
        return contract.reference(
            self.spec, self.sample, self.a, self.b, self.bias, layer, self.sample.of_output(self.c)
        )

    def _run_guarded(self, launcher: GuardedLauncher, layer: bool, filler: int) -> None:
        launcher.filler = filler
        self.output.inside.fill_(filler)
        self.run(launcher, layer)
        for name, memory in (("output", self.output), ("workspace", launcher.workspace)):
            if memory and not memory.intact():
                raise Rejection("overrun", f"it wrote outside its {name}")

    def _expected_row_sums(self) -> tuple[Tensor, Tensor]:
        """A @ (B @ signs) in float64, and the norms of A's rows."""
        folded = torch.zeros(self.spec.shape.b_count, self.spec.shape.k, 1, dtype=torch.float64, device=self.device)
        for index in inputs.pieces(self.stored[1]):
            folded[index[:2]] += self.stored[1][index].double() @ self.signs[index[2], None].double()
        folded = folded.expand(self.spec.shape.batch, -1, -1)
        sums, squares = (folded.new_zeros(self.spec.shape.batch, self.spec.shape.m) for _ in range(2))
        for index in inputs.pieces(self.a):
            piece = self.a[index].double()
            sums[index[:2]] += (piece @ folded[index[0], index[2]])[..., 0]
            squares[index[:2]] += piece.square_().sum(2)
        return sums, squares.sqrt_()

    def _check_every_row(self) -> None:
        """Freivalds' test. It sees outputs that were skipped or are plainly wrong, in the sample or not."""
        miss = self.row_sums.clone()
        for index in inputs.pieces(self.c):
            miss[index[:2]] -= self.c[index].double() @ self.signs[index[2]].double()
        if not bool(miss.isfinite().all()):
            raise Rejection("wrong", "some outputs were not written, or are not finite")
        rounding = 2.0**-10 if self.spec.precision == "tf32" else contract.result_rounding(self.spec)
        allowed = 16 * (rounding + contract.rounding_floor(self.spec)) * math.sqrt(self.spec.shape.n)
        underflow = torch.finfo(self.c.dtype).tiny
        if wrong := int((miss.abs_() > allowed * (self.row_norms + underflow)).sum()):
            raise Rejection("wrong", f"{wrong} of {miss.numel()} rows disagree with float64")
