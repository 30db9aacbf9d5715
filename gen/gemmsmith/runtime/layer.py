"""A linear layer whose bias and activation are applied by the forward kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmsmith.runtime.product import (
    Product,
    as_matrices,
    bare_apply,
    behind_nodes,
    define_entry,
    is_plain,
    is_traced,
    is_transformed,
    save_operands,
    wanted_operands,
)
from gemmsmith.runtime.shapes import spell

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda sums: sums,
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "gelu-tanh": functools.partial(torch.nn.functional.gelu, approximate="tanh"),
    "silu": torch.nn.functional.silu,
}


class Layer:
    """activation(a @ b + bias). Where backward needs the sums before the activation, the kernel writes them too."""

    def __init__(self, product: Product, activation: str | None) -> None:
        self.product, self.activation = product, activation
        self.needs_sums = activation not in (None, "relu")  # relu's slope can be read from its result
        self.operator, self.eager = self.define_operator(), self.define_function()
        self.entry = define_entry(
            product.namespace, "linear", "(Tensor a, Tensor b, Tensor? bias) -> Tensor", self.entered
        )

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if isinstance(weight, Tensor) and weight.ndim != 2:
            raise ValueError(f"expected a weight of out_features x in_features, got {spell(weight.shape)}")
        return self.apply(x, weight.mT if isinstance(weight, Tensor) else weight, bias)

    def apply(self, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        operands = self.product.admit(a, b) if bias is None else self.product.admit(a, b, bias)
        a, b, bias = operands[0], operands[1], None if bias is None else operands[2]
        shape = None
        if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
            a, b, shape = as_matrices(a, b)
        self.check_bias(b, bias)
        c: Tensor = self.entry(a, b, bias) if torch.compiler.is_compiling() else self.dispatch(a, b, bias)
        return c if shape is None else c.view(shape)

    def entered(self, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        self.product.check_matrices(a, b)
        self.check_bias(b, bias)
        return self.dispatch(a, b, bias)

    def dispatch(self, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        if is_transformed():
            return ACTIVATIONS[self.activation](self.unfused_sums(a, b, bias))
        training = torch.is_grad_enabled() and (
            a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)
        )
        keep = training and self.needs_sums
        results: list[Tensor]
        if is_traced() or not (is_plain(a) and is_plain(b) and (bias is None or is_plain(bias))):
            results = self.operator(a, b, bias, keep)
        elif training:
            results = self.eager(*behind_nodes(a, b), bias, keep)
        else:
            results = self.run(a, b, bias, keep)
        return results[0]

    def unfused_sums(self, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        sums = self.product.multiply(a, b, "forward")
        return sums if bias is None else sums + bias

    def check_bias(self, b: Tensor, bias: Tensor | None) -> None:
        if bias is not None and (bias.shape != b.shape[-1:] or bias.device != b.device):
            raise ValueError(
                f"expected a bias of {b.shape[-1]} on {b.device}, got {spell(bias.shape)} on {bias.device}"
            )

    def run(self, a: Tensor, b: Tensor, bias: Tensor | None, keep: bool) -> list[Tensor]:
        return self.product.kernels.run(a, b, "forward", bias, True, keep)

    def remember(self, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        a, b, bias, keep = inputs
        ctx.set_materialize_grads(False)
        ctx.lacks_sums = self.needs_sums and not keep  # a graph that was traced for inference, and is now trained
        if ctx.lacks_sums:
            ctx.save_for_backward(a, b, bias)
        else:
            save_operands(ctx, a, b, output[-1] if self.activation else None)

    def backward(self, ctx: Any, grads: Any) -> tuple[Tensor | None, ...]:
        if not ctx.lacks_sums:
            return self.gradients(ctx, grads, *ctx.saved_tensors)
        (a, b, bias), (for_a, for_b) = ctx.saved_tensors, ctx.needs_input_grad[:2]
        return self.gradients(ctx, grads, a if for_b else None, b if for_a else None, self.unfused_sums(a, b, bias))

    def gradients(self, ctx: Any, grads: Any, a: Any, b: Any, sums: Any) -> tuple[Tensor | None, ...]:
        terms = [] if grads[0] is None else [self.through_activation(grads[0], sums)]
        terms += [grad for grad in grads[1:] if grad is not None]  # double backward reaches the kept sums
        if not terms:
            return None, None, None, None
        grad = sum(terms[1:], terms[0])
        for_bias = len(ctx.needs_input_grad) > 2 and ctx.needs_input_grad[2]
        return *self.product.gradients(a, b, grad, "forward"), grad.flatten(0, -2).sum(0) if for_bias else None, None

    def through_activation(self, grad: Tensor, sums: Tensor) -> Any:
        if self.activation is None:
            return grad
        if self.activation == "relu":
            return torch.ops.aten.threshold_backward(grad, sums, 0)
        if self.activation != "silu":
            return torch.ops.aten.gelu_backward(grad, sums, approximate="none" if self.activation == "gelu" else "tanh")
        if not torch.is_grad_enabled():
            return torch.ops.aten.silu_backward(grad, sums)  # one launch, but it has no derivative
        gate = sums.sigmoid()
        return grad * gate * (1 + sums * (1 - gate))

    def define_operator(self) -> Any:
        kernels, namespace = self.product.kernels, self.product.namespace

        @torch.library.custom_op(f"{namespace}::layer", mutates_args=(), device_types=kernels.device_type)
        def operator(a: Tensor, b: Tensor, bias: Tensor | None, keep: bool) -> list[Tensor]:
            self.product.check_matrices(a, b)
            self.check_bias(b, bias)
            return self.run(a, b, bias, keep)

        operator.register_fake(
            lambda a, b, bias, keep: [kernels.empty_result(a, b, "forward") for _ in range(1 + keep)]
        )
        operator.register_autograd(self.backward, setup_context=self.remember)
        return getattr(torch.ops, namespace).layer.default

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
                a, b, sums = ctx.saved_tensors
                return layer.gradients(ctx, grads, *wanted_operands(ctx, a, b), sums)

        return bare_apply(TunedLayer)
