"""The arguments of F.scaled_dot_product_attention, brought into the form that the kernels take."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from gemmsmith.ops.attention.runtime.attention_call import LARGEST_SIZE
from gemmsmith.runtime.operators import PLAIN_TYPES


def are_ordinary(tensors: Sequence[Any]) -> bool:
    """Whether they are dense tensors with memory, or None, and no compiler, transform or mode wants to see the call."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return False
    for x in tensors:
        if x is not None and (type(x) not in PLAIN_TYPES or not torch._C._has_storage(x) or x.is_nested or x.is_meta):
            return False
    return not is_transformed()


def is_transformed() -> bool:
    """By torch.func, or for forward-mode derivatives."""
    return bool(torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0)


def wants_gradients(tensors: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def scale_for(size: int, scale: float | None) -> float:
    return scale if scale is not None else 1 / math.sqrt(size) if size else 1.0


def additive(mask: Tensor) -> Tensor:
    return torch.where(mask, 0.0, -math.inf).float() if mask.dtype is torch.bool else mask


def broadcasts_to(shape: Sequence[int], whole: Sequence[int]) -> bool:
    return len(shape) <= len(whole) and all(x in (1, y) for x, y in zip(shape[::-1], whole[::-1], strict=False))


def check(device_type: str, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> None:
    for name, x in (("query", q), ("key", k), ("value", v), *([] if mask is None else [("attn_mask", mask)])):
        if not isinstance(x, Tensor) or x.layout is not torch.strided or x.is_nested:
            raise TypeError(f"{name} must be a dense tensor")
        if x.dtype is not torch.float32 and not (name == "attn_mask" and x.dtype is torch.bool):
            raise TypeError(f"these kernels are for float32, but {name} is {x.dtype}")
        if x.device != q.device or x.device.type not in (device_type, "meta"):
            raise ValueError(f"expected all tensors on one {device_type} device, but {name} is on {x.device}")
        if x.ndim < 2 and name != "attn_mask":
            raise ValueError(f"{name} needs a length and a size, but its shape is {tuple(x.shape)}")
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        shapes = f"{tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        raise ValueError(f"query and key need one size, and key and value one length, but they are {shapes}")
    if max(q.shape[-1], v.shape[-1]) > LARGEST_SIZE:
        raise ValueError(f"a head's size can be at most {LARGEST_SIZE}, not {max(q.shape[-1], v.shape[-1])}")
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, not {dropout}")
    if 0 < dropout < 1 and device_type == "cpu":
        raise ValueError("the CPU's attention kernels have no dropout")


def with_four_dimensions(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, tuple[int, ...]]:
    """Q, K, V and an additive mask for the kernels, and the result's leading sizes. Shared heads are not copied."""
    heads, key_heads, value_heads = (x.shape[-3] if x.ndim > 2 else 1 for x in (q, k, v))
    if grouped and heads and (not (key_heads and value_heads) or heads % key_heads or heads % value_heads):
        raise ValueError(f"the heads of key and value must divide the query's {heads}: {key_heads}, {value_heads}")
    if not grouped and not heads == key_heads == value_heads:
        (heads,) = torch.broadcast_shapes((heads,), (key_heads,), (value_heads,))
    if key_heads != value_heads:
        k, v = (x if x.ndim < 3 or x.shape[-3] == 1 else x.repeat_interleave(heads // x.shape[-3], -3) for x in (k, v))
        key_heads = heads
    outer = q.shape[:-3]
    if not outer == k.shape[:-3] == v.shape[:-3]:
        outer = torch.broadcast_shapes(outer, k.shape[:-3], v.shape[:-3])
    leading = (*outer, heads) if max(q.ndim, k.ndim, v.ndim) > 2 else ()

    def folded(x: Tensor, heads: int) -> Tensor:
        shape = (math.prod(outer), heads, *x.shape[-2:])
        return x if x.shape == shape and len(outer) == 1 else x.expand(*outer, *shape[1:]).reshape(shape)

    if mask is not None:
        scores = (*leading, q.shape[-2], k.shape[-2])
        if not broadcasts_to(mask.shape, scores):
            raise ValueError(f"a mask of {tuple(mask.shape)} does not broadcast to the scores' {scores}")
        mask, last = additive(mask), (1, 1, 1, *mask.shape)[-3:]
        if mask.ndim != 4 or len(outer) != 1:
            mask = mask.reshape(1, *last) if math.prod(mask.shape[:-3]) == 1 else folded(mask, last[0])
    return folded(q, heads), folded(k, key_heads), folded(v, key_heads), mask, leading


def in_fours(x: Tensor) -> Tensor:
    return x if x.shape[3] and x.shape[3] % 4 == 0 else pad(x, (0, 4 - x.shape[3] % 4))


def as_asked(out: Tensor, leading: tuple[int, ...], value_size: int) -> Tensor:
    """Undoes `with_four_dimensions` and `in_fours`."""
    out = out[..., :value_size] if out.shape[3] != value_size else out
    return out if len(leading) == 2 else out.reshape(*leading, *out.shape[2:])
