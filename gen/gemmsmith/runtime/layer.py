"""A linear layer whose bias and activation are applied by the forward kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmsmith.runtime.product import Product, as_matrices, is_plain, is_traced, is_transformed, save_operands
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
        self.operator, self.eager = self.define_operator(), self.define_function()

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if isinstance(weight, Tensor) and weight.ndim != 2:
            raise ValueError(f"expected a weight of out_features x in_features, got {spell(weight.shape)}")
        return self.apply(x, weight.mT if isinstance(weight, Tensor) else weight, bias)

    def apply(self, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        operands = self.product.admit(a, b) if bias is None else self.product.admit(a, b, bias)
        a, b, shape = as_matrices(operands[0], operands[1])
        bias = None if bias is None else operands[2]
        self.check_bias(b, bias)
        if not torch.compiler.is_compiling() and is_transformed():
            sums = self.product.multiply(a, b, "forward")
            return ACTIVATIONS[self.activation](sums if bias is None else sums + bias).view(shape)

        training = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
        keep = training and self.activation not in (None, "relu")
        results: list[Tensor]
        if is_traced() or not all(is_plain(x) for x in operands):
            results = self.operator(a, b, bias, keep)
        else:
            results = self.eager(a, b, bias, keep) if training else self.run(a, b, bias, keep)
        return results[0].view(shape)

    def check_bias(self, b: Tensor, bias: Tensor | None) -> None:
        if bias is not None and (bias.shape != b.shape[-1:] or bias.device != b.device):
            raise ValueError(
                f"expected a bias of {b.shape[-1]} on {b.device}, got {spell(bias.shape)} on {bias.device}"
            )

    def run(self, a: Tensor, b: Tensor, bias: Tensor | None, keep: bool) -> list[Tensor]:
        return self.product.kernels.run(a, b, "forward", bias, True, keep)

    def remember(self, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        ctx.set_materialize_grads(False)
        save_operands(ctx, inputs[0], inputs[1], output[-1] if self.activation else None)

    def backward(self, ctx: Any, grads: Any) -> tuple[Tensor | None, ...]:
        a, b, sums = ctx.saved_tensors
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
                return layer.backward(ctx, grads)

        return TunedLayer.apply
