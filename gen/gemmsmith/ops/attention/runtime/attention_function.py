"""The meaning and the gradients of F.scaled_dot_product_attention, on top of a folder's kernels."""

import hashlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from gemmsmith.ops.attention.runtime.attention_call import LARGEST_SIZE
from gemmsmith.ops.attention.runtime.attention_kernels import AttentionKernels
from gemmsmith.ops.attention.runtime.attention_plans import Options, results_of

ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor? mask"
OPTIONS = "float dropout, bool causal, float scale"


def define_attention(kernels: AttentionKernels) -> Callable[..., Tensor]:
    operator, device_type = define_operators(kernels), "cpu" if kernels.arch == "cpu" else "cuda"

    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """As F.scaled_dot_product_attention, for float32 and heads of up to 128."""
        check(device_type, query, key, value, attn_mask, dropout_p)
        q, k, v, mask, leading = with_four_dimensions(query, key, value, attn_mask, enable_gqa)
        size, value_size = q.shape[3], v.shape[3]
        if scale is None:
            scale = 1 / math.sqrt(size) if size else 1.0
        if 0 in (*q.shape[:3], k.shape[2], value_size) or dropout_p == 1:
            # Sums of no terms: zeros, whose gradients are zeros too.
            terms = (q[..., :0].sum(), k[..., :0].sum(), v[..., :0].sum(), 0 if mask is None else mask[..., :0].sum())
            out: Tensor = q.new_zeros(*q.shape[:3], value_size) + sum(terms)
        else:
            out = operator(*map(in_fours, (q, k, v)), mask, dropout_p, is_causal, scale)[0]
            out = out[..., :value_size] if value_size % 4 else out
        return out if len(leading) == 2 else out.reshape(*leading, *out.shape[2:])

    return attention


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
        if mask.ndim > len(scores) or any(
            x not in (1, y) for x, y in zip(mask.shape[::-1], scores[::-1], strict=False)
        ):
            raise ValueError(f"a mask of {tuple(mask.shape)} does not broadcast to the scores' {scores}")
        if mask.dtype is torch.bool:
            mask = torch.where(mask, 0.0, -math.inf).float()
        last = (1, 1, 1, *mask.shape)[-3:]
        mask = mask.reshape(1, *last) if math.prod(mask.shape[:-3]) == 1 else folded(mask, last[0])
    return folded(q, heads), folded(k, key_heads), folded(v, key_heads), mask, leading


def in_fours(x: Tensor) -> Tensor:
    return x if x.shape[3] and x.shape[3] % 4 == 0 else pad(x, (0, 4 - x.shape[3] % 4))


def define_operators(kernels: AttentionKernels) -> Any:
    """Operators of torch's, so that autograd and torch.compile know them. They trust what `attention` has checked."""
    # Named by content, so that saved graphs find them again; numbered, so that copies of a folder can coexist.
    content = hashlib.sha256(repr(kernels.sources).encode()).hexdigest()[:12]
    names = (f"gemmsmith_{content}_{copy}" for copy in itertools.count())
    namespace = next(name for name in names if not hasattr(getattr(torch.ops, name), "attention"))

    def define(name: str, schema: str, run: Any, fake: Any, *tags: torch.Tag) -> Any:
        torch.library.define(
            f"{namespace}::{name}", f"({schema}) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag, *tags]
        )
        torch.library.impl(f"{namespace}::{name}", ("cpu", "cuda"), run)
        torch.library.register_fake(f"{namespace}::{name}", fake)
        return getattr(getattr(torch.ops, namespace), name).default

    def empty_results(role: str, inputs: tuple[Any, ...], options: Options) -> list[Tensor]:
        return [layout.allocate(inputs[0].device) for layout in results_of(role, inputs, options).values()]

    forward = define(
        "attention",
        f"{ARGUMENTS}, {OPTIONS}",
        lambda q, k, v, mask, *options: kernels.forward(q, k, v, mask, Options(*options)),
        lambda *given: empty_results("forward", given[:4], Options(*given[4:])),
        torch.Tag.nondeterministic_seeded,
    )
    gradients = define(
        "gradients",
        f"{ARGUMENTS}, Tensor? seed, Tensor? offset, Tensor out, Tensor logsumexp, Tensor grad, {OPTIONS}, bool of_mask",
        lambda *given: kernels.gradients(given[:9], Options(*given[9:])),
        lambda *given: empty_results("gradients", given[:9], Options(*given[9:])),
    )

    def remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        out, logsumexp, *state = output
        ctx.options = inputs[4:]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(logsumexp)
        ctx.save_for_backward(*inputs[:4], *(state or (None, None)), out, logsumexp)

    def backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
        if grads[0] is None:
            return (None,) * 7
        _, k, _, mask, *_ = saved = ctx.saved_tensors
        grad_q, grad_k, grad_v, *padded = gradients(*saved, grads[0], *ctx.options, ctx.needs_input_grad[3])
        grad_mask = padded[0][..., : k.shape[2]].sum_to_size(mask.shape) if padded else None
        return grad_q, grad_k, grad_v, grad_mask, None, None, None

    def refuse(*_: object) -> None:
        raise NotImplementedError("attention has no second derivative here, as torch's fused kernels have none")

    torch.library.register_autograd(forward, backward, setup_context=remember)
    torch.library.register_autograd(gradients, refuse)
    return forward
