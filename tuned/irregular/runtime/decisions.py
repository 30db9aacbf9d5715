"""What Python tells the native path about a kind of call. The headers of native.cc have the same structures."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .kernel import Lend, Reading, is_readable
from .native_build import TORCH
from .product import Shortcut

Sizes = Sequence[int]


class Place(NamedTuple):
    example: Tensor  # its device, and its allocator
    find_stream: int

    @classmethod
    def of(cls, x: Tensor) -> "Place":
        return cls(torch.empty(0, device=x.device), stream_finder() if x.is_cuda else 0)


class View(NamedTuple):
    """From an argument to what the kernel takes: transposed, and then expanded and reshaped."""

    transposed: bool = False
    reshaped: bool = False
    expanded: Sizes = ()
    shape: Sizes = ()

    @classmethod
    def of(cls, x: Tensor, expanded: Sizes, shape: Sizes) -> "View":
        return cls(False, x.shape != shape, expanded, shape)


class Copy(NamedTuple):
    """From there to where the kernel can read it."""

    needed: bool = False
    dtype: torch.dtype = torch.float32
    shared: bool = False  # of the first matrix alone
    strides: Sizes = ()  # none if it is contiguous

    @classmethod
    def of(cls, reading: Reading, x: Tensor, swapped: bool) -> "Copy":
        step, down, across = reading.strides
        strides = (step, across, down) if swapped else (step, down, across)
        return cls(not reading.reads(x), reading.dtype, reading.shared, strides[3 - x.ndim + reading.shared :])

    @classmethod
    def dense(cls, x: Tensor, dtype: torch.dtype) -> "Copy":
        return cls(not (x.dtype is dtype and x.is_contiguous() and is_readable(x)), dtype)


class Launch(NamedTuple):
    name: str  # in `launches`
    lend: Lend | None
    place: Place
    entry: int
    call: bytes  # it lacks only addresses
    workspace_bytes: int
    swapped: bool
    mirrored: bool
    copies: Sequence[Copy]
    shape: Sizes
    strides: Sizes  # none if it is contiguous
    sums_shape: Sizes  # none if they are not kept
    written_dtype: torch.dtype
    dtype: torch.dtype


class Operator(NamedTuple):
    name: str
    takes_kept: bool  # after the gradient
    constants: Sequence[object]


class Sweep(NamedTuple):
    name: str
    find_entry: Callable[[], int]
    place: Place
    same_as: Sequence[int]
    dtypes: Sequence[torch.dtype]
    paired: bool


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
    by_sweep: Sweep | None = None
    operand_shapes: Sequence[Sizes] = ()
    operand_dtypes: Sequence[torch.dtype] = ()


class Decision(NamedTuple):
    views: Sequence[View]  # none if the arguments' addresses are all that is needed
    launch: Launch
    gradients: Gradients | None


def address(function: Any) -> int:
    return ctypes.c_void_p.from_address(ctypes.addressof(function)).value or 0


@functools.cache
def stream_finder() -> int:
    return address(ctypes.CDLL(str(TORCH / "lib" / "libtorch_cuda.so")).aoti_torch_get_current_cuda_stream)
