"""Holds what a kernel makes of its sums, and the derivative of that, against torch: at every output."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from gemmsmith.ops.matmul.checks import inputs
from gemmsmith.ops.matmul.evaluation import activated
from gemmsmith.ops.matmul.runtime.convention import Library
from gemmsmith.ops.matmul.runtime.derivative import derivative_plan
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.runtime.plan import Layout
from gemmsmith.tuning.rejection import Rejection

TOLERANCE = 2.0**-16  # of a chain of float32 operators, beside its inputs and its result
NUDGE = 2.0**-18


def result_shape(spec: KernelSpec) -> tuple[int, int, int]:
    return spec.shape.batch, spec.shape.m, spec.shape.n >> spec.epilogue.paired


def draw_operands(spec: KernelSpec, shape: Sequence[int], generator: torch.Generator) -> list[Tensor]:
    """The epilogue's, for a result of `shape`. Most are positive, so that roots and logarithms give numbers."""
    operands = []
    for operand in spec.epilogue.operands:
        sizes = [size if axis in operand.axes else 1 for size, axis in zip(shape, "bmn"[-len(shape) :], strict=True)]
        x = torch.randn(sizes, generator=generator, device=generator.device)
        x = x > 0 if operand.dtype == "bool" else x + 1 if operand.axes else x.abs() + 0.5
        operands.append(x.to(getattr(torch, operand.dtype)))
    return operands


def disagreements(got: Tensor, function: Callable[..., Tensor], given: Sequence[Tensor]) -> int:
    """How many of `got` are not `function` of `given`. Each of those has `got`'s shape and one more dimension.

    A jump or a steep slope may lie within a rounding of the inputs. So where torch's float32 result differs, that of
    float64 counts too, and all between the results for inputs that are nudged either way.
    """
    limits = torch.finfo(got.dtype)

    def within(values: Tensor, references: list[Tensor], inputs: Sequence[Tensor]) -> Tensor:
        stack = torch.stack([x.float() for x in references])
        size = inputs[0].float().abs().nan_to_num(0, 0).amax(-1) + 1
        slack = (TOLERANCE + limits.eps) * stack.abs().nan_to_num(0, 0).amax(0) + TOLERANCE * size
        low, high = functools.reduce(torch.fmin, stack), functools.reduce(torch.fmax, stack)
        same = (stack.to(got.dtype) == values) | (stack.isnan() & values.isnan())
        return torch.logical_or(same.any(0), (low - slack <= values) & (values <= high + slack))

    doubted = ~within(got, [function(*given)], given)
    if not doubted.any():
        return 0
    given = [x[doubted] for x in given]
    x, *others = (x.double() if x.dtype is torch.float32 else x for x in given)
    nudges = [x.double() + way * NUDGE * (x.abs() + 1).nan_to_num(0, 0) for way in (-1, 0, 1)]
    references = [function(*given), *(function(nudged, *others) for nudged in nudges)]
    return int((~within(got[doubted], references, given)).sum())


def by_output(spec: KernelSpec, sums: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
    """Views with a last dimension that holds all that makes one output."""
    grouped = sums.unflatten(-1, (-1, 1 + spec.epilogue.paired))
    return [grouped, *(x.expand(grouped.shape[:-1])[..., None] for x in operands)]


def torch_function(spec: KernelSpec, sums: Tensor, *operands: Tensor) -> Tensor:
    wide = sums if sums.dtype is torch.float64 else sums.float()
    return activated(spec.epilogue, wide, operands, getattr(torch, spec.dtype) if not spec.scaled else None)[..., 0]


def check_results(spec: KernelSpec, c: Tensor, sums: Tensor, operands: Sequence[Tensor]) -> None:
    """The sums must be those that the kernel had: float32, or exact in their dtype."""
    given, function = by_output(spec, sums, operands), functools.partial(torch_function, spec)
    if wrong := sum(disagreements(c[index], function, [x[index] for x in given]) for index in inputs.pieces(c)):
        raise Rejection("wrong", f"{wrong} of {c.numel()} outputs are not the activation of their sums")


def check_derivative(spec: KernelSpec, library: Path, seed: int, where: torch.device) -> None:
    """For the derivative of the spec's chain, on rows that are aligned and on rows that are not."""
    chain, dtype = spec.epilogue.chain, getattr(torch, spec.dtype)
    assert chain
    generator = torch.Generator(where).manual_seed(seed)
    for shape in ((2, 37, 24), (3, 5, 19)):
        sums = (2 * torch.randn(*shape[:2], shape[2] << chain.paired, generator=generator, device=where)).to(dtype)
        grad, operands = torch.randn(shape, generator=generator, device=where), draw_operands(spec, shape, generator)
        given, grad = by_output(spec, sums, operands), grad.to(dtype)
        result = torch_function(spec, *given).to(dtype)
        into = [torch.full_like(sums, torch.nan), *(grad.new_full(shape, 1, dtype=x.dtype) for x in operands)]
        inputs = (grad, result if chain.kept == "result" else sums, *operands)
        layouts = {number: Layout(x.shape, x.dtype) for number, x in enumerate(into)}
        derivative_plan(Library(str(library)), inputs, layouts).run(inputs, into)

        with torch.enable_grad():
            leaves = [x.clone() if x.dtype is torch.bool else x.clone().requires_grad_() for x in given]
            if (y := torch_function(spec, *leaves)).requires_grad:
                y.backward(grad.to(y.dtype))
        for got, leaf in zip(into, leaves, strict=True):
            if leaf.grad is not None:
                expected = leaf.grad.reshape(got.shape).float()
                narrow = chain.written.reads("torch.float16") or chain.written.reads("torch.bfloat16")
                limit = 2.0**-5 if narrow or got.element_size() == 2 or not spec.scaled else 2.0**-12
                close = torch.isclose(got.float(), expected, limit, limit, equal_nan=True) | (expected.abs() > 1e4)
                if close.float().mean() < 0.98:  # the others may lie at a jump, or where a rounded result says little
                    raise Rejection(
                        "wrong", f"{int((~close).sum())} of {close.numel()} gradients differ from autograd's"
                    )
