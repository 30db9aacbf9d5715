"""A linear layer whose bias and activation are applied by the forward kernel."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from gemmsmith.runtime.product import (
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
from gemmsmith.runtime.shapes import spell

Sizes = Sequence[int] | None


class Activation(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor] | None = None  # of the gradient and the sums. Autograd can do without
    from_result: bool = False  # its slope is the same at its result as at the sums, which then need not be kept


class Layer:
    """activation(a @ b + bias). Where backward needs the sums before the activation, the kernel writes them too.

    Results get their final `shape` before autograd sees them, so that it notices a change to one that it saved.
    """

    def __init__(self, product: Product, activation: Activation | None) -> None:
        self.product, self.activation = product, activation
        self.needs_sums = activation is not None and not activation.from_result
        self.operator, self.eager = self.define_operator(), self.define_function()
        schema = "(Tensor a, Tensor b, Tensor? bias, SymInt[]? shape=None) -> Tensor"
        self.entry = define_entry(product.namespace, "linear", schema, self.entered)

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
        c: Tensor = (self.entry if torch.compiler.is_compiling() else self.dispatch)(a, b, bias, shape or None)
        return c.view(()) if shape == () else c  # an operator would take an empty list for one of tensors

    def entered(self, a: Tensor, b: Tensor, bias: Tensor | None, shape: Sizes = None) -> Tensor:
        self.product.check_matrices(a, b)
        self.check_bias(b, bias)
        return (self.unfused if has_tangent(a, b, bias) else self.dispatch)(a, b, bias, shape)

    def dispatch(self, a: Tensor, b: Tensor, bias: Tensor | None, shape: Sizes) -> Tensor:
        if is_transformed():
            return self.unfused(a, b, bias, shape)
        training = torch.is_grad_enabled() and (
            a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)
        )
        keep = training and self.needs_sums
        results: list[Tensor]
        if is_traced() or not (is_plain(a) and is_plain(b) and (bias is None or is_plain(bias))):
            results = self.operator(a, b, bias, keep, shape)
        elif training:
            results = self.eager(*behind_nodes(a, b), bias, keep, shape)
        else:
            results = self.run(a, b, bias, keep, shape)
        return results[0]

    def unfused(self, a: Tensor, b: Tensor, bias: Tensor | None, shape: Sizes) -> Tensor:
        sums = reshaped(self.unfused_sums(a, b, bias), shape)
        return self.activation.forward(sums) if self.activation else sums

    def unfused_sums(self, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        sums = self.product.entered(a, b, "forward")
        return sums if bias is None else sums + bias

    def check_bias(self, b: Tensor, bias: Tensor | None) -> None:
        if bias is not None and (bias.shape != b.shape[-1:] or bias.device != b.device):
            raise ValueError(
                f"expected a bias of {b.shape[-1]} on {b.device}, got {spell(bias.shape)} on {bias.device}"
            )

    def run(self, a: Tensor, b: Tensor, bias: Tensor | None, keep: bool, shape: Sizes) -> list[Tensor]:
        results = self.product.kernels.run(a, b, "forward", bias, True, keep)
        return results if shape is None else [reshaped(result, shape) for result in results]

    def remember(self, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        a, b, bias, keep, shape = inputs
        ctx.role, ctx.matrices = "forward", None if shape is None else (*a.shape[:-1], b.shape[-1])
        ctx.set_materialize_grads(False)
        ctx.lacks_sums = self.needs_sums and not keep  # a graph that was traced for inference, and is now trained
        if ctx.lacks_sums:
            ctx.strides = a.stride(), b.stride()
            ctx.save_for_backward(a, b, bias)
        else:
            save_operands(ctx, a, b, output[-1] if self.activation else None)

    def backward(self, ctx: Any, grads: Any) -> tuple[Tensor | None, ...]:
        if not ctx.lacks_sums:
            return self.gradients(ctx, grads, *ctx.saved_tensors)
        (a, b, bias), (for_a, for_b) = ctx.saved_tensors, ctx.needs_input_grad[:2]
        return self.gradients(ctx, grads, a if for_b else None, b if for_a else None, self.unfused_sums(a, b, bias))

    def gradients(self, ctx: Any, grads: Any, a: Any, b: Any, sums: Any) -> tuple[Tensor | None, ...]:
        if ctx.matrices:
            *grads, sums = [x if x is None else x.reshape(ctx.matrices) for x in (*grads, sums)]
        terms = [] if grads[0] is None else [self.through_activation(grads[0], sums)]
        terms += [grad for grad in grads[1:] if grad is not None]  # double backward reaches the kept sums
        unused = [None] * (1 + (len(ctx.needs_input_grad) > 4))  # torch drops a `shape` of None from the inputs
        if not terms:
            return None, None, None, *unused
        grad = sum(terms[1:], terms[0])
        for_bias = len(ctx.needs_input_grad) > 2 and ctx.needs_input_grad[2]
        grad_bias = grad.sum(tuple(range(grad.ndim - 1))) if for_bias else None
        return *self.product.gradients(ctx, a, b, grad), grad_bias, *unused

    def through_activation(self, grad: Tensor, sums: Tensor) -> Any:
        if self.activation is None:
            return grad
        differentiable = torch.is_grad_enabled()
        if self.activation.backward and not differentiable:
            return self.activation.backward(grad, sums)
        with torch.enable_grad():
            x = sums if differentiable and sums.requires_grad else sums.detach().requires_grad_()
            return torch.autograd.grad(self.activation.forward(x), x, grad, create_graph=differentiable)[0]

    def define_operator(self) -> Any:
        kernels, namespace = self.product.kernels, self.product.namespace

        @torch.library.custom_op(f"{namespace}::layer", mutates_args=(), device_types=kernels.device_type)
        def operator(a: Tensor, b: Tensor, bias: Tensor | None, keep: bool, shape: Sizes = None) -> list[Tensor]:
            self.product.check_matrices(a, b)
            self.check_bias(b, bias)
            refuse_tangents()
            return self.run(a, b, bias, keep, shape)

        def fake(a: Tensor, b: Tensor, bias: Tensor | None, keep: bool, shape: Sizes = None) -> list[Tensor]:
            return [reshaped(kernels.empty_result(a, b, "forward"), shape) for _ in range(1 + keep)]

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
                a, b, sums = ctx.saved_tensors
                return layer.gradients(ctx, grads, *wanted_operands(ctx, a, b), sums)

        return bare_apply(TunedLayer)
