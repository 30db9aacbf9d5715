"""The meaning and the gradients of F.grouped_mm, on top of a folder's kernels."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmsmith.ops.grouped.runtime.grouped_plans import grouped_plan, grouped_shape, is_column_major, padded_rows
from gemmsmith.ops.grouped.runtime.grouped_shape import GroupedShape, build_for
from gemmsmith.runtime.architecture import architecture
from gemmsmith.runtime.cache import cached_library
from gemmsmith.runtime.entry_points import EntryPoints
from gemmsmith.runtime.operators import free_namespace
from gemmsmith.runtime.plan import LaunchPlan, Memo, kinds_of


class GroupedKernels:
    """`kernels` holds, by name, the fields of the shape that each was made for, and its source. All take any sizes."""

    def __init__(self, *, arch: str, kernels: dict[str, tuple[tuple[Any, ...], str]]) -> None:
        self.arch, self.sources = arch, {name: source for name, (_, source) in kernels.items()}
        self.shapes = {name: GroupedShape(*fields) for name, (fields, _) in kernels.items()}
        self.launches: Counter[str] = Counter()
        self.loaded: dict[tuple[str, bool], EntryPoints] = {}
        self.routes = Memo()

    def run(self, *tensors: Tensor) -> Tensor:
        if not all(x.numel() for x in tensors):
            return empty_result(*tensors).zero_()
        key = kinds_of(tensors)
        name, plan = self.routes.get(key) or self.routes.keep(key, self.route(*tensors))
        self.launches[name] += 1
        result: Tensor = plan.run(tensors)[0]
        return result

    def route(self, a: Tensor, b: Tensor, offsets: Tensor) -> tuple[str, LaunchPlan]:
        if (arch := architecture(a.get_device())) != self.arch:
            raise RuntimeError(f"these grouped kernels are for {self.arch}, but the tensors are on {arch}")
        shape = grouped_shape(a, b, offsets)
        able = (name for name, own in self.shapes.items() if own.along_k == shape.along_k)
        name = max(able, key=lambda name: self.shapes[name].with_rows(shape.rows) == shape)
        if (build := (name, shape.reads_transposed[1])) not in self.loaded:
            self.loaded[build] = EntryPoints(cached_library(build_for(self.sources[name], build[1]), arch))
        return name, grouped_plan(self.loaded[build], a, b, offsets)


def empty_result(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return padded_rows(grouped_shape(a, b, offsets).result).allocate(a.device)


def mismatch(a: Tensor, b: Tensor, offsets: Tensor | None) -> str | None:
    """Why these cannot be multiplied, whatever their strides and devices."""
    if a.ndim not in (2, 3) or b.ndim not in (2, 3):
        return f"each operand is a matrix or a stack of them, but they have {a.ndim} and {b.ndim} dimensions"
    if a.dtype is not torch.float32 or b.dtype is not torch.float32:
        return f"the operands must be float32, not {a.dtype} and {b.dtype}"
    if a.ndim + b.ndim > 4 and a.shape[-1] != b.shape[-2]:
        return f"the inner sizes differ: {a.shape[-1]} and {b.shape[-2]}"
    if (offsets is None) != (a.ndim + b.ndim == 6):
        return "offs is needed if an operand is a matrix, and only then"
    if offsets is not None and (offsets.ndim != 1 or offsets.dtype is not torch.int32):
        return f"offs must be a vector of int32, not {tuple(offsets.shape)} of {offsets.dtype}"
    counts = [x.shape[0] for x in (a, b, offsets) if x is not None and x.ndim != 2]
    return f"the numbers of groups differ: {counts[0]} and {counts[-1]}" if counts[0] != counts[-1] else None


def register_gradients(multiply: Any) -> None:
    """Of an operator that takes A, B and the offsets."""

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """The products of GroupedShape.gradients."""
        (a, b, offsets), of_a, of_b = ctx.saved_tensors, None, None
        if ctx.needs_input_grad[0]:
            of_a = multiply(b, grad.mT, offsets).mT if is_column_major(a) else multiply(grad, b.mT, offsets)
        if ctx.needs_input_grad[1]:
            of_b = multiply(grad.mT, a, offsets).mT if is_column_major(b) else multiply(a.mT, grad, offsets)
        return of_a, of_b, None

    torch.library.register_autograd(
        multiply, backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
    )


def define_grouped_mm(kernels: GroupedKernels) -> Callable[..., Tensor]:
    namespace = free_namespace(kernels.sources, "grouped_mm")
    name = f"{namespace}::grouped_mm"
    torch.library.define(name, "(Tensor a, Tensor b, Tensor offsets) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(name, ("cpu", "cuda"), kernels.run)
    torch.library.register_fake(name, empty_result)
    multiply: Callable[..., Tensor] = getattr(torch.ops, namespace).grouped_mm.default
    register_gradients(multiply)

    def grouped_mm(
        mat_a: Tensor,
        mat_b: Tensor,
        offs: Tensor | None = None,
        bias: None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """As F.grouped_mm, for float32 with any strides. Rows past the last offset are zeros."""
        if cause := mismatch(mat_a, mat_b, offs):
            raise RuntimeError(f"grouped_mm: {cause}")
        if bias is not None or out_dtype not in (None, torch.float32):
            raise RuntimeError("grouped_mm takes no bias and gives float32, as torch's does")
        if mat_b.device != mat_a.device or (offs is not None and offs.device != mat_a.device):
            raise RuntimeError(f"grouped_mm: mat_b and offs must be on mat_a's device, {mat_a.device}")
        if offs is None:
            groups, rows, _ = mat_a.shape
            ends = torch.arange(1, groups + 1, dtype=torch.int32, device=mat_a.device) * rows
            return torch.unflatten(multiply(mat_a.flatten(0, 1), mat_b, ends), 0, (groups, rows))
        if mat_a.shape[-1] != mat_b.shape[-2]:  # torch allows that of two matrices
            terms = min(mat_a.shape[1], mat_b.shape[0])
            mat_a, mat_b = mat_a[:, :terms], mat_b[:terms]
        return multiply(mat_a, mat_b, offs)

    return grouped_mm
