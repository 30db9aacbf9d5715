"""What Python tells the native path about a kind of call. The headers of native.cc have the same structures."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .kernel_set import Lend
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


class ByOperator(NamedTuple):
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
    by_operator: ByOperator | None = None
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
