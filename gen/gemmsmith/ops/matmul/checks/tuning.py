"""The rest of what the tuner's worker asks about a product: its module beside torch, and its kernels at other calls."""

import functools
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from gemmsmith.artifact.measurement import verdict_of
from gemmsmith.library.stopwatch import GAP
from gemmsmith.ops.matmul.checks import coverage, elementwise
from gemmsmith.ops.matmul.checks.elementwise import draw_operands, result_shape
from gemmsmith.ops.matmul.checks.harness import Harness, stored_operands
from gemmsmith.ops.matmul.checks.inputs import DRIFTING
from gemmsmith.ops.matmul.evaluation import activated, dtypes_of, torch_product
from gemmsmith.ops.matmul.problem import Problem
from gemmsmith.ops.matmul.runtime.kernel import Launcher
from gemmsmith.ops.matmul.runtime.product import as_matrices
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.operator import arithmetic_name
from gemmsmith.runtime.plan import LaunchPlan, Layout
from gemmsmith.targets import timing
from gemmsmith.targets.timing import Rival
from gemmsmith.tuning.harness import Case
from gemmsmith.tuning.rejection import kept

# The distance from torch's result, over a typical output. The greatest of a billion is some 40 times as large.
PLAINLY_WRONG = {"float32": 0.01, "complex64": 0.01, "tf32": 0.2, "float16": 0.5, "bfloat16": 0.5}
DIAGONAL_SHARE = 1 / 32  # of k, beside that: the diagonal of x @ x.T is about k, and is rounded as such
launcher = functools.cache(Launcher)


def torch_layer(a: Tensor, b: Tensor, bias: Tensor | None, spec: KernelSpec, operands: list[Tensor]) -> Tensor:
    if spec.mixed:
        c = torch_product(a, b, getattr(torch, spec.result.format))
        return c if bias is None else c.add_(bias)
    if b.ndim == 2:
        return activated(spec.epilogue, torch.nn.functional.linear(a, b.mT, bias), operands)
    return activated(spec.epilogue, a @ b if bias is None else a @ b + bias, operands)


def torch_triangle(a: Tensor, b: Tensor, structure: str) -> Tensor:
    return (a @ b).triu() if structure == "upper" else (a @ b).tril()


def normal_operands(spec: KernelSpec, where: torch.device) -> list[Tensor]:
    """Two matrices, or two equal stacks."""
    return [x.normal_().expand(spec.shape.batch, -1, -1).squeeze(0) for x in stored_operands(spec, where)]


class ProductHarness(Harness):
    @staticmethod
    def module_rivals(module: ModuleType, problem: Problem, role: str, where: torch.device) -> tuple[Rival, Rival]:
        spec = problem.spec(role)
        dtypes = dtypes_of(spec)
        if role == "forward":
            shapes = zip((problem.a, problem.b, (spec.shape.n,)), dtypes, strict=True)
            a, b, bias = (torch.randn(shape, dtype=dtype, device=where) for shape, dtype in shapes)
            a, b = a.mT if problem.transpose_a else a, b.mT if problem.transpose_b else b
        else:
            a, b = normal_operands(spec, where)
        b = a.mT if spec.result.structure == "symmetric" else b
        if spec.result.triangular:
            ours, torchs = partial(module.layer, a, b), partial(torch_triangle, a, b, spec.result.structure)
        elif spec.epilogue:
            offsets = bias if problem.bias else None
            others = []
            if spec.epilogue.operands:
                a, b, _ = as_matrices(a, b)
                others = draw_operands(
                    spec, result_shape(spec)[-a.ndim :], torch.Generator(where).manual_seed(torch.initial_seed())
                )
            ours = partial(module._layer.apply, a, b, offsets, *others)
            torchs = partial(torch_layer, a, b, offsets, spec, others)
        else:
            operands = (b.mT, a.mT) if role in problem.swapped_roles else (a, b)
            ours = (
                partial(module.matmul, a, b)
                if role == "forward"
                else partial(module._product.multiply, *operands, role)
            )
            torchs = partial(torch_product, a, b, dtypes[2]) if spec.mixed else partial(torch.matmul, a, b)
        return ours, torchs

    @staticmethod
    def faster_sizes(module: ModuleType, problem: Problem, role: str, where: torch.device) -> tuple[int, ...]:
        """Halves and doubles the run-time sizes for as long as the kernel, host time included, still beats torch."""

        def is_faster(spec: KernelSpec) -> bool:
            a, b = normal_operands(spec, where)
            b = a.mT if spec.result.structure == "symmetric" else b
            bias = a.new_ones(spec.shape.n, dtype=dtypes_of(spec)[2]) if spec.epilogue.bias else None
            operands = (b.mT, a.mT) if role in problem.swapped_roles else (a, b)
            others = draw_operands(spec, result_shape(spec)[-a.ndim :], torch.Generator(where))
            rivals = (
                partial(module._layer.apply, a, b, bias, *others)
                if spec.epilogue or spec.result.triangular
                else partial(module._product.multiply, *operands, role),
                partial(torch_triangle, a, b, spec.result.structure)
                if spec.result.triangular
                else partial(torch_layer, a, b, bias, spec, others),
            )
            own_us, torch_us = (min(timing.back_to_back_us(rival, where, 0.005) for _ in range(2)) for rival in rivals)
            return verdict_of(torch_us / own_us) == "faster"

        return tuple(size for call in coverage.faster_calls(problem.spec(role), where, is_faster) for size in call)

    @classmethod
    def check_elsewhere(
        cls, spec: KernelSpec, name: str, builds: Mapping[Any, Path], seed: int, where: torch.device
    ) -> None:
        if name in ("winner", "backward"):
            check = coverage.check_range if name == "winner" else elementwise.check_derivative
            return check(spec, next(iter(builds.values())), seed, where)
        (coverage.check_general if name == "general" else coverage.check_any_shape)(spec, builds, seed, where)

    @classmethod
    def probe(cls, spec: KernelSpec, library: Path, seed: int, where: torch.device, whole: bool, padding: int) -> str:
        harness = cls(spec, seed, where, padding, coverage.SAMPLED)
        return kept(harness.judge(library)).checksum if whole else harness.check(library, DRIFTING)

    @classmethod
    def quick_case(cls, spec: KernelSpec, noise: Tensor) -> Case:
        def carve(start: int, count: int, rows: int, columns: int, transposed: bool) -> Tensor:
            if transposed:
                return carve(start, count, columns, rows, False).mT
            stack = noise[start : start + count * rows * columns].view(count, rows, columns)
            return stack[0] if shape.batch == 1 else stack.expand(shape.batch, -1, -1)

        def plan(library: Path) -> LaunchPlan:
            return launcher(kernel, library).plan((a, b, None), [Layout((*a.shape[:-1], shape.n), a.dtype)])

        shape, kernel = spec.shape, spec.kernel("")
        a = carve(0, shape.a_count, shape.m, shape.k, shape.transpose_a)
        b = carve(math.ceil(shape.a_elements / GAP) * GAP, shape.b_count, shape.k, shape.n, shape.transpose_b)
        tolerance = PLAINLY_WRONG[arithmetic_name(spec.dtype, spec.precision)] * math.sqrt(shape.k)
        if spec.result.structure == "symmetric":
            b, tolerance = a.mT, tolerance + DIAGONAL_SHARE * shape.k
        return Case((a, b, None), plan, partial(torch.mm if shape.batch == 1 else torch.bmm, a, b), tolerance)
