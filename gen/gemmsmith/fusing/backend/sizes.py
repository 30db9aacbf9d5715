"""Plain sizes for a graph's symbolic ones. Reading them puts no guard on the graph."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.utils._pytree import tree_leaves, tree_map

from gemmsmith.fusing.nodes import META

UNKNOWN_SIZE = 1024  # stands for one that depends on data
# Sizes that vary are tried at these multiples of what they are now, the nearest first.
SCALES = sorted((2.0**power for power in range(-8, 9)), key=lambda scale: max(scale, 1 / scale))
MOST_ELEMENTS = 1 << 33
ENDLESS_BYTES = 1 << 56

_addresses = itertools.count(1 << 60, 256)  # aligned, each its own, and where nothing can be read


def plain(x: Any, scale: float = 1) -> Any:
    """A guessed size is at least 1, though `length - 5` or `rows // (length // 4)` may make no sense at a guess."""
    if not isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
        return x
    sizes = x.node.shape_env
    known = sizes.backed_var_to_val if hasattr(sizes, "backed_var_to_val") else sizes.var_to_val
    hints = {symbol: known.get(symbol, UNKNOWN_SIZE) for symbol in x.node.expr.free_symbols}
    is_size, is_guess = isinstance(x, torch.SymInt), scale != 1 or not hints.keys() <= known.keys()
    try:
        if scale != 1 and is_size:
            hints = {symbol: max(2, int(hint * scale)) for symbol, hint in hints.items()}
        value = x.node.pytype(x.node.expr.xreplace(hints))
    except (ArithmeticError, AssertionError, TypeError, ValueError):  # also for a jagged length, which is no number
        return x.node.pytype(1)
    return max(1, value) if is_size and is_guess else value


def is_dense(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout is torch.strided and not x.is_nested


def examples_of(*nodes: fx.Node) -> list[Any] | None:
    """For nodes of Dynamo's graph. None unless all are plain tensors: no subclasses, and none under torch.func."""
    values = [node.meta.get("example_value") for node in nodes]
    return values if all(isinstance(x, FakeTensor) and is_dense(x) for x in values) else None


def hollow(shape: Sequence[int], strides: Sequence[int], like: Tensor) -> Tensor:
    """A real tensor that only has the right sizes, strides, dtype and device: its elements must never be touched."""
    memory = torch._C._construct_storage_from_data_pointer(next(_addresses), like.device, ENDLESS_BYTES)
    return torch.empty(0, dtype=like.dtype, device=like.device).set_(memory, 0, shape, strides)


def example(value: Any, scale: float = 1, on_meta: bool = False) -> Any:
    """With plain numbers, and with tensors that are hollow or on the meta device."""

    def real(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return plain(x, scale)
        shape, strides = ([plain(one, scale) for one in sizes] for sizes in (x.shape, x.stride()))
        if not on_meta:
            return hollow(shape, strides, x)
        return torch.empty(ENDLESS_BYTES, dtype=x.dtype, device=META).as_strided(
            shape, strides, plain(x.storage_offset())
        )

    return tree_map(real, value)


def varies(*values: Any) -> bool:
    return has_free_symbols([x for x in tree_leaves(values) if is_dense(x)])


def reach(x: Tensor, scale: float) -> int:
    """About how many elements it has or spans, whichever is more."""
    spans = (plain(size, scale) * plain(step, scale) for size, step in zip(x.shape, x.stride(), strict=True))
    return int(max([plain(x.numel(), scale), *spans]))


def scales_of(*values: Any) -> list[float]:
    """The first is 1."""
    tensors = [x for x in tree_leaves(values) if is_dense(x)]
    scales = SCALES if varies(tensors) else [1.0]
    return [one for one in scales if one <= 1 or all(reach(x, one) < MOST_ELEMENTS for x in tensors)]
