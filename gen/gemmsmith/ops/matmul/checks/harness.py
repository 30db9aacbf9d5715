"""Runs kernels on one product's operands, inside guard bands, and finds out whether they are right."""

import contextlib
import enum
import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from gemmsmith.artifact.measurement import Accuracy, Verdict
from gemmsmith.ops.matmul.checks import contract, elementwise, inputs
from gemmsmith.ops.matmul.checks.freivalds import RowSums
from gemmsmith.ops.matmul.epilogue import Epilogue
from gemmsmith.ops.matmul.evaluation import activated, dtypes_of, torch_product
from gemmsmith.ops.matmul.runtime.kernel import Launcher
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.runtime.entry_points import ALIGNMENT_BYTES
from gemmsmith.runtime.plan import LaunchPlan
from gemmsmith.targets.timing import Rival
from gemmsmith.tuning.harness import OTHER_FILLERS, POISON, BaseHarness, Guarded, checksum
from gemmsmith.tuning.rejection import Rejection

MOST_DRAWS = 32


class Judged(enum.Enum):
    """What is judged of a call. The value completes a verdict's name."""

    PRODUCT = ""  # C, of a call without bias or activation
    LAYER = ", whole layer"  # C, of a call with both
    SUMS = ", sums"  # what such a call keeps for the backward pass: C before the activation


class GuardedLauncher(Launcher):
    filler = POISON
    workspace: Guarded | None = None

    def workspace_for(self, plan: LaunchPlan) -> Tensor | None:
        self.workspace = None  # frees the last one first
        self.workspace = Guarded(plan.workspace_bytes, plan.device, self.filler) if plan.workspace_bytes else None
        return self.workspace.inside if self.workspace else None


def stored_operands(spec: KernelSpec, device: torch.device, padding: int = 0) -> tuple[Tensor, Tensor]:
    """Empty stacks of A and B in the layouts that `spec` names. A shared operand is a stack of one.

    With `padding`, at least that many NaNs follow each stored row, and a row of them follows each matrix.
    """
    shape, (dtype_a, dtype_b, _) = spec.shape, dtypes_of(spec)

    def stack(dtype: torch.dtype, count: int, rows: int, columns: int, transposed: bool) -> Tensor:
        if transposed:
            return stack(dtype, count, columns, rows, False).mT
        unit = ALIGNMENT_BYTES // dtype.itemsize if padding and spec.a.strides == "aligned" else 1
        ld = math.ceil((columns + padding) / unit) * unit
        whole = torch.full((count, rows + bool(padding), ld), torch.nan, dtype=dtype, device=device)
        return whole[:, :rows, :columns]

    a = stack(dtype_a, shape.a_count, shape.m, shape.k, shape.transpose_a)
    return a, stack(dtype_b, shape.b_count, shape.k, shape.n, shape.transpose_b)


class Harness(BaseHarness):
    """The typical call of a spec: for another, pass `spec.at(shape)`.

    Holds one copy each of A, B, C and the sums. Between calls, A and B hold the seed's normal inputs.
    """

    spec: KernelSpec

    def __init__(
        self, spec: KernelSpec, seed: int, device: torch.device, padding: int = 0, sampled: int = contract.SAMPLED
    ) -> None:
        super().__init__(spec, seed, device)
        self.kernel = spec.kernel("")
        shape, dtype = spec.shape, dtypes_of(spec)[2]
        self.stored = stored_operands(spec, device, padding)
        self.a, self.b = (x.expand(shape.batch, -1, -1) for x in self.stored)
        self.guarded: dict[str, Guarded] = {}
        self.c = self._result("output")
        self.activated = self.c.view(-1)[: shape.outputs >> spec.epilogue.paired].view(elementwise.result_shape(spec))
        self.sums = self._result("sums") if spec.epilogue.graph else None
        generator = torch.Generator(device).manual_seed(seed)
        self.bias: Tensor | None = None
        if spec.epilogue.bias:
            drawn = torch.promote_types(dtype, torch.float32)
            self.bias = torch.randn(shape.n, generator=generator, dtype=drawn, device=device).to(dtype)
        self.signs = torch.randint(2, (shape.n,), generator=generator, device=device, dtype=torch.int8) * 2 - 1
        self.operands = elementwise.draw_operands(spec, elementwise.result_shape(spec), generator)
        self.sample = contract.OutputSample(spec, seed, device, sampled)

        self.epilogues = {Judged.PRODUCT: Epilogue()}  # what each output has been through
        if spec.epilogue and not spec.epilogue.chain:  # a chain may magnify errors at will: its sums are judged
            self.epilogues[Judged.LAYER] = spec.epilogue
        if spec.epilogue.graph:
            self.epilogues[Judged.SUMS] = Epilogue(spec.epilogue.bias)
        self._draw(inputs.NORMAL, 0)
        self.normal = {output: self._reference(output) for output in self.epilogues}
        self.row_sums = RowSums(spec, self.a, self.stored[1], self.signs)

    def run_torch(self) -> None:
        if self.spec.mixed:
            self.c.copy_(torch_product(self.a, self.b, self.c.dtype))
        else:
            torch.matmul(self.a, self.b, out=self.c)

    def rival(self, library: Path) -> Rival:
        """All that the kernel was made for."""
        b = self.a.mT if self.spec.result.structure == "symmetric" else self.b
        return partial(Launcher(self.kernel, library), self.a, b, self.c, self.bias, True, None, self.operands)

    def screen(self, launcher: GuardedLauncher) -> None:
        """Raises Rejection if the kernel is plainly wrong. It takes one run."""
        self._check_every_row(self._run_guarded(launcher, Judged.PRODUCT, POISON), Judged.PRODUCT)

    def check(self, library: Path, kinds: Sequence[inputs.InputKind] = ()) -> str:
        """Raises Rejection unless the kernel is right and repeatable on normal inputs, and right on `kinds`.

        Returns the checksum of C on normal inputs.
        """
        launcher = GuardedLauncher(self.kernel, library)
        for output, expected in self.normal.items():
            result = self._run_guarded(launcher, output, POISON)
            if self.epilogues[output].activation is None:
                self._check_every_row(result, output)
            if not contract.judge("normal", self.spec, [self.sample.of_output(result)], [expected]).passed:
                self._require(launcher, [inputs.NORMAL], output)
                self._run_guarded(launcher, output, POISON)
        bits = checksum(self.activated)
        for filler in OTHER_FILLERS:
            self._run_guarded(launcher, Judged.LAYER if self.spec.epilogue else Judged.PRODUCT, filler)
            if checksum(self.activated) != bits:
                raise Rejection("unstable", "the same inputs gave other bits")
        if self.sums is not None:
            self._check_activation(launcher)
        if launcher.keeps_symmetry:
            self._check_symmetry(launcher)
        if self.spec.result.structure != "full":
            self._check_structure(launcher)
        if contract.keeps_sums(self.spec):
            self._check_integers(launcher)
        self._check_conjugates(launcher, [inputs.NORMAL], Judged.LAYER if self.spec.epilogue else Judged.PRODUCT)
        if kinds:
            self._require(launcher, kinds, Judged.PRODUCT)
        return bits

    def judge(self, library: Path) -> Accuracy:
        """The whole contract."""
        bits, launcher = self.check(library), GuardedLauncher(self.kernel, library)
        cases = [(kind, Judged.PRODUCT) for kind in inputs.kinds_for(self.spec)]
        cases += [(inputs.NORMAL, output) for output in self.epilogues if output is not Judged.PRODUCT]
        if self.sums is not None:  # outputs that are repaired take another way to the sums
            cases.append((inputs.NON_FINITE, Judged.SUMS))
        verdicts = [self._judge_kind(launcher, *case) for case in cases]
        if self.sums is not None and self.spec.scaled and verdicts[-1].passed:  # and to the activation
            elementwise.check_results(self.spec, self.activated, self.sums, self.operands)
        if self.spec.result.structure != "full":
            for kind, _ in cases:
                self._draw(kind, 0)
                self._check_structure(launcher)
        if all(verdict.passed for verdict in verdicts):
            self._check_conjugates(launcher, inputs.REPAIRED, Judged.PRODUCT)
        self._draw(inputs.NORMAL, 0)
        return Accuracy(verdicts, bits)

    @contextlib.contextmanager
    def _with(self, a: Tensor, b: Tensor) -> Iterator[None]:
        own, (self.a, self.b) = (self.a, self.b), (a, b)
        try:
            yield
        finally:
            self.a, self.b = own

    def _check_conjugates(self, launcher: GuardedLauncher, kinds: Sequence[inputs.InputKind], output: Judged) -> None:
        """One build takes all four pairs."""
        a, b = self.a, self.b
        pairs = {"A": (a.conj(), b), "B": (a, b.conj()), "both": (a.conj(), b.conj())} if a.is_complex() else {}
        for name, pair in pairs.items():
            try:
                with self._with(*pair):
                    self._require(launcher, kinds, output)
            except Rejection as rejection:
                raise Rejection(rejection.cause, f"with {name} conjugated: {rejection.detail}") from None

    def _check_integers(self, launcher: GuardedLauncher) -> None:
        """No partial sum is greater than |A| @ |B|. Where that fits float32, nothing may have been rounded."""
        self._draw(inputs.SMALL_INTEGERS, 0)
        expected = self._reference(Judged.PRODUCT)
        result = self.sample.of_output(self._run_guarded(launcher, Judged.PRODUCT, POISON))
        self._draw(inputs.NORMAL, 0)
        if wrong := int(((result != expected.exact) & (expected.scale <= 1 / contract.UNIT)).sum()):
            raise Rejection("wrong", f"{wrong} sums of small integers are not exact")

    def _check_symmetry(self, launcher: GuardedLauncher) -> None:
        """Where B can be the transpose of A's own memory, such a call takes a path of its own."""
        shape = self.spec.shape
        if self.a.dtype is not self.b.dtype or self.a.is_complex():
            return
        if shape.m == shape.n and shape.transpose_a != shape.transpose_b and shape.shared_a == shape.shared_b:
            with self._with(self.a, self.a.mT):
                self._require(launcher, [inputs.NORMAL], Judged.PRODUCT)
            if not torch.equal(self.c, self.c.mT):
                raise Rejection("wrong", "A @ A.T is not exactly symmetric")

    def _check_structure(self, launcher: GuardedLauncher) -> None:
        """The half that is multiplied has the bits of the whole product, which the contract judges."""
        structure = self.spec.result.structure
        symmetric = structure == "symmetric"
        with self._with(self.a, self.a.clone().mT if symmetric else self.b):
            whole = self._run_guarded(launcher, Judged.PRODUCT, POISON).clone()
        with self._with(self.a, self.a.mT if symmetric else self.b):
            self._run_guarded(launcher, Judged.LAYER, POISON)
        kept = torch.ones(whole.shape[1:], dtype=torch.bool, device=self.device)
        expected = whole.where(kept.triu_() if structure == "upper" else kept.tril_(), whole.mT if symmetric else 0)
        if wrong := int(((self.c != expected) & ~(self.c.isnan() & expected.isnan())).sum()):
            raise Rejection("wrong", f"{wrong} outputs of the {structure} result are not those of the whole product")

    def _require(self, launcher: GuardedLauncher, kinds: Sequence[inputs.InputKind], output: Judged) -> None:
        verdicts = [self._judge_kind(launcher, kind, output) for kind in kinds]
        self._draw(inputs.NORMAL, 0)
        if failures := [verdict for verdict in verdicts if not verdict.passed]:
            raise Rejection("wrong", str(failures[0]))

    def _judge_kind(self, launcher: GuardedLauncher, kind: inputs.InputKind, output: Judged) -> Verdict:
        """The error of a few outputs is mostly luck, so a failure on those is judged again on many draws together."""
        name, results, references = kind.name + output.value, [], []
        draws = min(MOST_DRAWS, math.ceil(contract.ENOUGH_OUTPUTS / self.normal[output].exact.numel()))
        for draw in range(draws):
            self._draw(kind, draw)
            references.append(self._reference(output))
            results.append(self.sample.of_output(self._run_guarded(launcher, output, POISON)))
            # The slow baselines read the operands, so they are formed before they are drawn again.
            if draw == 0 and (verdict := contract.judge(name, self.spec, results, references)).passed:
                return verdict
            references[-1].slow_baselines()
        return contract.judge(name, self.spec, results, references)

    def _result(self, name: str) -> Tensor:
        shape, dtype = self.spec.shape, dtypes_of(self.spec)[2]
        self.guarded[name] = Guarded(shape.outputs * dtype.itemsize, self.device, POISON)
        return self.guarded[name].inside.view(dtype).view(shape.batch, shape.m, shape.n)

    def _draw(self, kind: inputs.InputKind, draw: int) -> None:
        generator = torch.Generator(self.device).manual_seed(self.seed + 7919 * (draw + 1))
        inputs.fill(self.stored[0], kind.a, generator)
        inputs.fill(self.stored[1].mT, kind.b, generator)

    def _reference(self, output: Judged) -> contract.Reference:
        self.run_torch()
        epilogue, torchs = self.epilogues[output], self.sample.of_output(self.c)
        bias = self.bias if epilogue.bias else None
        torchs = activated(epilogue, torchs if bias is None else torchs + bias[self.sample.columns])
        return contract.reference(self.spec, self.sample, self.a, self.b, bias, epilogue.activation, torchs)

    def _run_guarded(self, launcher: GuardedLauncher, output: Judged, filler: int) -> Tensor:
        sums, launcher.filler = self.sums if output is Judged.SUMS else None, filler
        for memory in self.guarded.values():
            memory.inside.fill_(filler)
        layer = output is not Judged.PRODUCT
        launcher(self.a, self.b, self.c, self.bias if layer else None, layer, sums, self.operands)
        for name, guarded in (*self.guarded.items(), ("workspace", launcher.workspace)):
            if guarded and not guarded.intact():
                raise Rejection("overrun", f"it wrote outside its {name}")
        spare = self.guarded["output"].inside[self.activated.nbytes :]
        if layer and bool((spare != filler).any()):
            raise Rejection("overrun", "it wrote outside its output")
        return self.c if sums is None else sums

    def _check_every_row(self, result: Tensor, output: Judged) -> None:
        bias = self.bias if self.epilogues[output].bias else None
        self.row_sums.check(result, bias, "sums" if output is Judged.SUMS else "outputs")

    def _check_activation(self, launcher: GuardedLauncher) -> None:
        """Freivalds' test cannot see through it. These sums lie where activations bend, and are exact in any dtype."""
        bias = self.bias
        self.bias = None if bias is None else (16 * bias).round() / 16
        self._draw(inputs.SIXTEENTHS, 0)
        try:
            sums = self._run_guarded(launcher, Judged.SUMS, POISON)
            elementwise.check_results(self.spec, self.activated, sums, self.operands)
        finally:
            self.bias = bias
            self._draw(inputs.NORMAL, 0)
