"""What all of attention's sites do alike: describe a call."""

import math
from typing import Any

import torch
from torch import Tensor

from gemmsmith.ops.attention.call import Attention
from gemmsmith.ops.attention.runtime.attention_call import LARGEST_SIZE
from gemmsmith.ops.attention.spec import ARCHITECTURES, MOST_ROWS
from gemmsmith.runtime.architecture import architecture
from gemmsmith.serving.workload import NO_KERNELS


def are_alike(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether they have one rank, dtype and device, and K fits both others."""
    same = (q.ndim, q.dtype, q.device) == (k.ndim, k.dtype, k.device) == (v.ndim, v.dtype, v.device)
    return same and q.ndim > 1 and q.shape[-1] == k.shape[-1] and k.shape[:-1] == v.shape[:-1]


def described(role: str, q: Tensor, k: Tensor, v: Tensor, obstacle: str | None, **fields: Any) -> Attention:
    """Of tensors that `are_alike`. `obstacle` is the site's own, and `fields` what the tensors do not say."""
    (*outer, heads, queries, size), (*_, key_heads, keys, value_size) = (1, *q.shape), (1, *v.shape)
    batch = math.prod(outer)
    if q.dtype is not torch.float32:
        obstacle = NO_KERNELS
    elif q.is_cuda and (torch.version.hip or architecture(q.get_device()) not in ARCHITECTURES):
        obstacle = "attention has no kernels for this GPU"
    elif not (q.numel() and k.numel() and v.numel()):
        obstacle = "the call is empty"
    elif max(size, value_size) > LARGEST_SIZE:
        obstacle = f"a head has more than {LARGEST_SIZE} values"
    elif batch * heads * max(queries, keys) > MOST_ROWS:
        obstacle = "the call is too large"
    sizes = (batch, heads, key_heads, queries, keys, size, value_size)
    return Attention(role, q.device.type, str(q.dtype).removeprefix("torch."), *sizes, obstacle=obstacle, **fields)
