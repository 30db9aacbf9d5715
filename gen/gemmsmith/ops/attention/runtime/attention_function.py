"""The meaning and the gradients of F.scaled_dot_product_attention, on top of a folder's kernels.

An operator of torch's costs the host some tens of microseconds, so only the calls that need one go through it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith.ops.attention.runtime.attention_arguments import (
    are_ordinary,
    as_asked,
    check,
    in_fours,
    scale_for,
    wants_gradients,
    with_four_dimensions,
)
from gemmsmith.ops.attention.runtime.attention_kernels import AttentionKernels, AttentionRoute
from gemmsmith.ops.attention.runtime.attention_plans import Options, in_backward, results_of
from gemmsmith.runtime.operators import free_namespace
from gemmsmith.runtime.plan import Memo, kinds_of

ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor? mask"
KEPT = "Tensor? seed, Tensor? offset, Tensor out, Tensor logsumexp, Tensor grad, Tensor? rest"
OPTIONS = "float dropout, bool causal, float scale"


def define_attention(kernels: AttentionKernels) -> Callable[..., Tensor]:
    (operator, gradients), device_type = define_operators(kernels), "cpu" if kernels.arch == "cpu" else "cuda"
    ready = Memo()  # the routes of calls whose tensors the kernels take as they are

    class TunedAttention(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, route: AttentionRoute) -> Tensor:
            results = kernels.launch(route, (q, k, v, mask))
            remember(ctx, (q, k, v, mask, *route.options[:3]), results)
            return results[0]

        @staticmethod
        def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
            return *backward_pass(kernels, gradients, ctx, grad), None

    def follow(route: AttentionRoute, tensors: Sequence[Tensor | None]) -> Tensor:
        if route.options.for_backward:
            return TunedAttention.apply(*tensors, route)  # type: ignore[no-any-return, no-untyped-call]
        return kernels.launch(route, tensors)[0]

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
        given = (query, key, value, attn_mask)
        if ordinary := query is not None and are_ordinary(given):
            devices, trains = [x is None or x.device for x in given], wants_gradients(given)
            kind = (kinds_of(given), *devices, trains, dropout_p, is_causal, scale, enable_gqa)
            if route := ready.get(kind):
                return follow(route, given)

        check(device_type, query, key, value, attn_mask, dropout_p)
        q, k, v, mask, leading = with_four_dimensions(query, key, value, attn_mask, enable_gqa)
        value_size, options = v.shape[3], (dropout_p, is_causal, scale_for(q.shape[3], scale))
        if 0 in (*q.shape[:3], k.shape[2], value_size) or dropout_p == 1:
            # Sums of no terms: zeros, whose gradients are zeros too.
            terms = (q[..., :0].sum(), k[..., :0].sum(), v[..., :0].sum(), 0 if mask is None else mask[..., :0].sum())
            out: Tensor = q.new_zeros(*q.shape[:3], value_size) + sum(terms)
        elif not ordinary:
            out = operator(*map(in_fours, (q, k, v)), mask, *options)[0]
        else:
            tensors = (*map(in_fours, (q, k, v)), mask)
            route = kernels.route("forward", tensors, Options(*options, for_backward=trains))
            if all(x is y for x, y in zip(tensors, given, strict=True)):
                ready.keep(kind, route)
            out = follow(route, tensors)
        return as_asked(out, leading, value_size)

    return attention


def remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.options = inputs[4:]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:4], *output)


def backward_pass(kernels: AttentionKernels, operator: Any, ctx: Any, grad: Tensor | None) -> Sequence[Tensor | None]:
    if grad is None:
        return (None,) * 4
    _, k, _, mask, *_ = inputs = in_backward(ctx.saved_tensors, grad)
    options = (*ctx.options, ctx.needs_input_grad[3])
    if are_ordinary(inputs) and not torch.is_grad_enabled():
        grad_q, grad_k, grad_v, *padded = kernels.run("gradients", inputs, Options(*options))
    else:
        grad_q, grad_k, grad_v, *padded = operator(*inputs, *options)
    return grad_q, grad_k, grad_v, padded[0][..., : k.shape[2]].sum_to_size(mask.shape) if padded else None


def define_operators(kernels: AttentionKernels) -> tuple[Any, Any]:
    """Operators of torch's, so that autograd and torch.compile know them. They trust what `attention` has checked."""
    namespace = free_namespace(kernels.sources, "attention")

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
        lambda *given: kernels.run("forward", given[:4], Options(*given[4:])),
        lambda *given: empty_results("forward", given[:4], Options(*given[4:])),
        torch.Tag.nondeterministic_seeded,
    )
    gradients = define(
        "gradients",
        f"{ARGUMENTS}, {KEPT}, {OPTIONS}, bool of_mask",
        lambda *given: kernels.run("gradients", given[:10], Options(*given[10:])),
        lambda *given: empty_results("gradients", given[:10], Options(*given[10:])),
    )

    def set_up(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        ctx.mark_non_differentiable(*output[1:])
        remember(ctx, inputs, output)

    def backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
        return *backward_pass(kernels, gradients, ctx, grads[0]), None, None, None

    def refuse(*_: object) -> None:
        raise NotImplementedError("attention has no second derivative here, as torch's fused kernels have none")

    torch.library.register_autograd(forward, backward, setup_context=set_up)
    torch.library.register_autograd(gradients, refuse)
    return forward, gradients
