"""Which of torch's backends a call of F.scaled_dot_product_attention gets."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch._C import _SDPBackend as Backend

from gemmsmith.ops.attention.call import Attention
from gemmsmith.ops.attention.runtime.attention_arguments import (
    broadcasts_to,
    in_fours,
    wants_gradients,
    with_four_dimensions,
)
from gemmsmith.ops.attention.runtime.attention_plans import mask_kind
from gemmsmith.ops.attention.serving.calls import are_alike, described

MATH = Backend.MATH.value


class Arguments(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    dropout: float = 0.0
    causal: bool = False
    scale: float | None = None
    grouped: bool = False


def for_kernels(x: Arguments) -> tuple[tuple[Tensor, Tensor, Tensor, Tensor | None], tuple[int, ...]]:
    """Q, K, V and the mask, and the result's leading sizes."""
    q, k, v, mask, leading = with_four_dimensions(*x[:4], x.grouped)
    return (in_fours(q), in_fours(k), in_fours(v), mask), leading


def backend_for(x: Arguments) -> int | None:
    """None if torch has an error for the call."""
    try:
        return torch._fused_sdp_choice(*x[:6], scale=x.scale, enable_gqa=x.grouped)
    except (RuntimeError, IndexError):
        return None


def is_last_resort(on_gpu: bool) -> bool:
    """Whether the math path is allowed, and yet the program has not asked for it with sdpa_kernel."""
    fused = Backend.EFFICIENT_ATTENTION if on_gpu else Backend.FLASH_ATTENTION
    order = torch._C._get_sdp_priority_order()
    allowed = torch._C._get_mem_efficient_sdp_enabled() if on_gpu else torch._C._get_flash_sdp_enabled()
    return allowed and torch._C._get_math_sdp_enabled() and order.index(fused.value) < order.index(MATH)


def is_plain(x: Arguments) -> bool:
    """Whether torch has no error for it, and its result has Q's leading sizes."""
    q, k, v, mask = x[:4]
    if not are_alike(q, k, v) or not (q.numel() and k.numel() and v.numel()) or not 0 <= x.dropout <= 1:
        return False
    if x.grouped and (q.ndim < 3 or q.shape[-3] % k.shape[-3]):
        return False
    if not broadcasts_to(k.shape[: -2 - x.grouped], q.shape[: -2 - x.grouped]):
        return False
    if mask is None:
        return True
    fits = broadcasts_to(mask.shape, (*q.shape[:-1], k.shape[-2])) and mask.dtype in (torch.bool, torch.float32)
    return fits and mask.device == q.device and not x.causal


def on_math_path(x: Arguments) -> Attention | None:
    """The call, if torch has nothing better for it. The products of any other call are seen one by one."""
    if not is_last_resort(x.q.is_cuda) or backend_for(x) != MATH or not is_plain(x):
        return None
    obstacle = "on its math path torch draws another mask for dropout" if x.dropout else None
    kind = mask_kind(x.mask, wants_gradients([x.mask]))
    fields = {"causal": x.causal, "mask": kind, "dropout": x.dropout, "backward": wants_gradients(x[:4])}
    return described("forward", x.q, x.k, x.v, obstacle, **fields, decomposed=True)
