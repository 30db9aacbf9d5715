"""A product whose bias and activation are applied by the forward kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.flop_counter import register_flop_formula

from gemmsmith.ops.matmul.runtime.activation import Activation, Broadcast
from gemmsmith.ops.matmul.runtime.product import (
    Product,
    as_matrices,
    bare_apply,
    behind_nodes,
    count_flops,
    define_entry,
    has_tangent,
    is_plain,
    is_traced,
    is_transformed,
    refuse_tangents,
    reshaped,
    save_operands,
    wanted_operands,
)
from gemmsmith.ops.matmul.runtime.shapes import spell

Sizes = Sequence[int] | None
NO_ACTIVATION = Activation(lambda x: x, lambda grad, *others: [grad], ((),))


def is_trained(x: Tensor | None) -> bool:
    return x is not None and x.requires_grad


class Layer:
    """activation(a @ b + bias, *operands). Where backward needs the sums, the kernel writes them too.

    Results get their final `shape` before autograd sees them, so that it notices a change to one that it saved.
    """

    def __init__(self, product: Product, activation: Activation = NO_ACTIVATION) -> None:
        self.product, self.activation, self.shortcuts = product, activation, product.shortcuts
        operands = "".join(f", Tensor p{index}" for index in range(len(activation.operands)))
        self.operator = self.define_operator(
            f"(Tensor a, Tensor b, Tensor? bias, bool keep, SymInt[]? shape{operands})"
        )
        self.eager = self.define_function()
        schema = f"(Tensor a, Tensor b, Tensor? bias, SymInt[]? shape{operands}) -> Tensor"
        self.entry = define_entry(product.namespace, "linear", schema, self.entered)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not is_dynamo_compiling() and (y := self.shortcuts["linear"](x, weight, bias)) is not None:
            return y
        if isinstance(weight, Tensor) and weight.ndim != 2:
            raise ValueError(f"expected a weight of out_features x in_features, got {spell(weight.shape)}")
        return self.apply(x, weight.mT if isinstance(weight, Tensor) else weight, bias)

    def apply(self, a: Tensor, b: Tensor, bias: Tensor | None, *operands: Tensor) -> Tensor:
        if not is_dynamo_compiling() and (y := self.shortcuts["layer"](a, b, bias, *operands)) is not None:
            return y
        a, b, bias, shape, broadcasts = self.fit(a, b, bias, operands)
        if broadcasts is None:
            sums = self.product.multiply(a, b, "forward")
            return self.activation.forward(reshaped(sums if bias is None else sums + bias, shape), *operands)
        fitted = [broadcast.apply(x) for broadcast, x in zip(broadcasts, operands, strict=True)]
        c: Tensor = (self.entry if torch.compiler.is_compiling() else self.dispatch)(a, b, bias, shape or None, *fitted)
        return c.view(()) if shape == () else c  # an operator would take an empty list for one of tensors

    def fit(
        self, a: Tensor, b: Tensor, bias: Tensor | None, operands: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor | None, Sizes, list[Broadcast] | None]:
        """What the kernel takes, and the final shape of what it writes. With None for broadcasts, that is a @ b."""
        admitted = self.product.admit(a, b) if bias is None else self.product.admit(a, b, bias)
        a, b, bias = admitted[0], admitted[1], None if bias is None else admitted[2]
        shape, rows, columns = None, a.ndim > 1, b.ndim > 1
        if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
            a, b, shape = as_matrices(a, b)
        self.check_columns(b, bias)
        if self.activation.by_matrix and shape is not None and not (rows and columns and shape[-2] == a.shape[-2]):
            return a, b, bias, shape, None
        if not (operands or self.activation.operands or self.activation.paired):
            return a, b, bias, shape, []
        if len(operands) != len(self.activation.operands) or not all(isinstance(x, Tensor) for x in operands):
            raise TypeError(f"expected {len(self.activation.operands)} tensors after the bias")
        whole: tuple[int, ...] = (a.shape[0], b.shape[1]) if shape is None else shape
        result = (*whole[:-1], whole[-1] // 2) if self.activation.paired else whole
        axes = "mb"[a.ndim - 2] * (len(whole) - rows - columns) + "m" * rows + "n" * columns
        own_dtype = a.dtype is self.product.kernels.dtype
        broadcasts = self.activation.broadcasts(operands, axes, result, a) if own_dtype else None
        return a, b, bias, shape if shape is None or broadcasts is None else result, broadcasts

    def entered(self, a: Tensor, b: Tensor, bias: Tensor | None, shape: Sizes, *operands: Tensor) -> Tensor:
        self.check(a, b, bias, operands)
        return (self.unfused if has_tangent(a, b, bias, *operands) else self.dispatch)(a, b, bias, shape, *operands)

    def dispatch(self, a: Tensor, b: Tensor, bias: Tensor | None, shape: Sizes, *operands: Tensor) -> Tensor:
        if is_transformed():
            return self.unfused(a, b, bias, shape, *operands)
        wanted = self.wanted(a, b, bias, operands) if torch.is_grad_enabled() else []
        if (keep := self.keeps_sums(wanted)) is None:
            return self.unfused(a, b, bias, shape, *operands)
        results: list[Tensor]
        if is_traced() or not all(x is None or is_plain(x) for x in (a, b, bias, *operands)):
            results = self.operator(a, b, bias, keep, shape, *operands)
        elif any(wanted):
            results = self.eager(*behind_nodes(a, b), bias, keep, shape, *operands)
        else:
            results = self.run(a, b, bias, keep, shape, *operands, inference=True)
        return results[0]

    def wanted(self, a: Tensor, b: Tensor, bias: Tensor | None, operands: Sequence[Tensor]) -> list[bool]:
        return [a.requires_grad or b.requires_grad or is_trained(bias), *map(is_trained, operands)]

    def keeps_sums(self, wanted: Sequence[bool]) -> bool | None:
        """None where autograd, on the unfused layer, saves less than both sums of a pair."""
        keep = any(wanted) and "sums" in self.activation.needed(wanted)
        return None if keep and self.activation.paired and not wanted[0] else keep

    def unfused(self, a: Tensor, b: Tensor, bias: Tensor | None, shape: Sizes, *operands: Tensor) -> Tensor:
        return reshaped(self.activation.forward(self.unfused_sums(a, b, bias), *operands), shape)

    def unfused_sums(self, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        sums = self.product.entered(a, b, "forward")
        return sums if bias is None else sums + bias

    def check_columns(self, b: Tensor, bias: Tensor | None) -> None:
        if bias is not None and (bias.shape != b.shape[-1:] or bias.device != b.device):
            raise ValueError(
                f"expected a bias of {b.shape[-1]} on {b.device}, got {spell(bias.shape)} on {bias.device}"
            )
        if self.activation.paired and b.shape[-1] % 2:
            raise ValueError(f"expected pairs of columns, got {b.shape[-1]} columns")

    def check(self, a: Tensor, b: Tensor, bias: Tensor | None, operands: Sequence[Tensor]) -> None:
        """The operators can be called directly, so they trust nothing."""
        self.product.check_matrices(a, b, "forward")
        self.check_columns(b, bias)
        for x, (varying, dtype) in zip(operands, self.activation.operands, strict=True):
            sizes = zip(self.result_shape(a, b), "bmn"[-a.ndim :], strict=True)
            shape = tuple(size if axis in varying else 1 for size, axis in sizes)
            if x.shape != shape or x.dtype is not getattr(torch, dtype) or x.device != a.device:
                raise ValueError(f"expected an operand of {spell(shape)} in {dtype} on {a.device}")

    def result_shape(self, a: Tensor, b: Tensor) -> tuple[int, ...]:
        return *a.shape[:-1], b.shape[-1] // 2 if self.activation.paired else b.shape[-1]

    def run(
        self,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        keep: bool,
        shape: Sizes,
        *operands: Tensor,
        inference: bool = False,
    ) -> list[Tensor]:
        halved = self.activation.paired
        c, *sums = self.product.kernels.run(a, b, "forward", bias, True, keep, operands, halved, inference)
        return [reshaped(c, shape), *sums]

    def remember(self, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        a, b, bias, keep, _, *operands = inputs
        ctx.role, ctx.matrices = "forward", self.result_shape(a, b)
        ctx.shapes = [(*a.shape[:-1], b.shape[-1]), *(x.shape for x in operands)]
        ctx.dtypes = [x.dtype for x in operands]
        ctx.set_materialize_grads(False)
        ctx.wanted = self.wanted(a, b, bias, operands)
        needed = self.activation.needed(ctx.wanted)
        operands = [x if index in needed else None for index, x in enumerate(operands)]
        ctx.lacks_sums = "sums" in needed and not keep  # a graph that was traced for inference, and is now trained
        if ctx.lacks_sums:
            ctx.strides = a.stride(), b.stride()
            ctx.save_for_backward(a, b, bias, *operands)
        else:
            save_operands(ctx, a, b, output[-1] if keep or "result" in needed else None, *operands)

    def backward(self, ctx: Any, grads: Any) -> tuple[Tensor | None, ...]:
        if not ctx.lacks_sums:
            return self.gradients(ctx, grads, *ctx.saved_tensors)
        (a, b, bias, *operands), (for_a, for_b) = ctx.saved_tensors, ctx.needs_input_grad[:2]
        sums = self.unfused_sums(a, b, bias)
        return self.gradients(ctx, grads, a if for_b else None, b if for_a else None, sums, *operands)

    def gradients(self, ctx: Any, grads: Any, a: Any, b: Any, kept: Any, *operands: Any) -> tuple[Tensor | None, ...]:
        for x, shape, dtype in zip(operands, ctx.shapes[1:], ctx.dtypes, strict=True):
            if x is not None and (x.shape != shape or x.dtype is not dtype):
                raise ValueError(f"an operand was saved as {dtype} {list(shape)}, and is now {x.dtype} {list(x.shape)}")
        grad, others = None, [None] * len(operands)
        if grads[0] is not None:
            kept = kept if kept is None or kept.shape == ctx.shapes[0] else kept.reshape(ctx.matrices)
            given = grads[0] if grads[0].shape == ctx.matrices else grads[0].reshape(ctx.matrices)
            grad, *others = self.activation.gradients(given, kept, operands, ctx.shapes, ctx.wanted)  # type: ignore[assignment]
        if len(grads) > 1 and grads[1] is not None:  # double backward reaches the kept sums
            grad = grads[1] if grad is None else grad + grads[1]
        if grad is None:
            return None, None, None, None, None, *others
        grad_bias = grad.sum(tuple(range(grad.ndim - 1))) if ctx.needs_input_grad[2] else None
        return *self.product.gradients(ctx, a, b, grad), grad_bias, None, None, *others

    def define_operator(self, arguments: str) -> Any:
        kernels, namespace = self.product.kernels, self.product.namespace

        def run(a: Tensor, b: Tensor, bias: Tensor | None, keep: bool, shape: Sizes, *operands: Tensor) -> list[Tensor]:
            self.check(a, b, bias, operands)
            refuse_tangents()
            return self.run(a, b, bias, keep, shape, *operands)

        def fake(a: Tensor, b: Tensor, bias: Tensor | None, keep: bool, shape: Sizes, *others: Tensor) -> list[Tensor]:
            c = a.new_empty(self.result_shape(a, b), dtype=kernels.result_dtype(a, "forward"))
            return [reshaped(c, shape), *[kernels.empty_result(a, b, "forward")] * keep]

        operator = torch.library.custom_op(
            f"{namespace}::layer",
            run,
            mutates_args=(),
            device_types=kernels.device_type,
            schema=f"{arguments} -> Tensor[]",
        )
        operator.register_fake(fake)
        operator.register_autograd(self.backward, setup_context=self.remember)
        packet = getattr(torch.ops, namespace).layer
        register_flop_formula(packet)(count_flops)
        return packet.default

    def define_function(self) -> Any:
        layer = self

        class TunedLayer(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
                results = layer.run(*inputs)
                layer.remember(ctx, inputs, results)
                return tuple(results)

            @staticmethod
            def backward(ctx: Any, *grads: Any) -> Any:
                a, b, *others = ctx.saved_tensors
                return layer.gradients(ctx, grads, *wanted_operands(ctx, a, b), *others)

        return bare_apply(TunedLayer)
