"""What Python tells the native path about a kind of call. The headers of native.cc have the same structures."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .kernel_set import Lend
from .native_build import TORCH
from .plan import Input, LaunchPlan, Layout
from .product import Shortcut

Sizes = Sequence[int]


class View(NamedTuple):
    """From an argument to what the kernel takes: transposed, and then expanded and reshaped."""

    transposed: bool = False
    reshaped: bool = False
    expanded: Sizes = ()
    shape: Sizes = ()

    @classmethod
    def of(cls, x: Tensor, expanded: Sizes, shape: Sizes) -> "View":
        return cls(False, x.shape != shape, expanded, shape)


class Operator(NamedTuple):
    """An activation's derivative that is one operator of torch's."""

    name: str
    takes_kept: bool  # after the gradient
    constants: Sequence[object]


class ByKernel(NamedTuple):
    """A chain's derivative, as in derivative.py."""

    shortcut: Shortcut
    same_as: Sequence[int]


class Gradients(NamedTuple):
    name: str  # of the node
    in_python: Callable[[Any, Any, bool], Sequence[Tensor | None]]  # of the gradients, what was saved, and for_bias
    grad_a: Shortcut
    grad_b: Shortcut
    saves: Sequence[bool]  # A, B, the sums or the result, and each operand
    differentiable: Sequence[bool]  # by argument
    matrices: Sizes  # the result, before it got its final shape
    a_strides: Sizes
    b_strides: Sizes
    native: bool = True  # or else always `in_python`
    by_operator: Operator | None = None
    by_kernel: ByKernel | None = None
    operand_shapes: Sequence[Sizes] = ()
    operand_dtypes: Sequence[torch.dtype] = ()


class Decision(NamedTuple):
    name: str  # in `launches`
    plan: Sequence[int]  # see plan_words
    dtype: torch.dtype | None = None  # to which the results are cast
    lend: Lend | None = None
    views: Sequence[View] = ()  # none if the arguments' addresses are all that is needed
    gradients: Gradients | None = None


def plan_words(plan: LaunchPlan) -> list[int]:
    """The plan as plan.h reads it. A list is its length and then its items."""

    def listed(items: Sequence[Sequence[int]]) -> list[int]:
        return [len(items), *(word for item in items for word in item)]

    def sizes(numbers: Sequence[int]) -> list[int]:
        return [len(numbers), *numbers]

    def layout(x: Layout) -> list[int]:
        return [*sizes(x.shape), *sizes(x.strides), dtype_number(x.dtype)]

    def read(x: Input | None) -> list[int]:
        return [x.slot, 1, *layout(x.copy), *sizes(x.source_strides)] if x and x.copy else [x.slot if x else -1, 0]

    on_gpu = plan.device.type == "cuda"
    return [
        address(plan.entry),
        address(torch_library("cuda").aoti_torch_get_current_cuda_stream) if on_gpu else 0,
        plan.device.index if on_gpu else -1,
        *sizes(memoryview(plan.parameters).cast("q").tolist()),
        *listed([read(x) for x in plan.inputs]),
        *listed([[y.slot, *layout(y.layout)] for y in plan.outputs]),
        plan.stream_slot,
        plan.workspace_slot,
        plan.workspace_bytes,
        *sizes([slot for link in plan.links for slot in link]),
    ]


def address(function: Any) -> int:
    return ctypes.c_void_p.from_address(ctypes.addressof(function)).value or 0  # ten times as quick as ctypes.cast


@functools.cache
def torch_library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(TORCH / "lib" / f"libtorch_{name}.so"))


@functools.cache
def dtype_number(dtype: torch.dtype) -> int:
    """As at::ScalarType counts them."""
    return int(torch_library("cpu")[f"aoti_torch_dtype_{str(dtype).removeprefix('torch.')}"]())
