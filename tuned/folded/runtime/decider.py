"""Decides each kind of call for the native path. A decision may depend only on the key in shortcut.h."""

import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .activation import Activation, Broadcast
from .decisions import ByKernel, ByOperator, Decision, Gradients, Sizes, View
from .derivative import Derivative
from .gated import GatedLayer, stand_in
from .kernel_set import Route
from .layer import NO_ACTIVATION, Layer, is_trained
from .product import Product, Shortcut, as_matrices
from .shapes import lower
from .native_build import hidden_from_dynamo
from .plan_words import plan_words


class Spy:
    """Stands for a tensor, to learn which operator a function gives it to."""

    @classmethod
    def __torch_function__(cls, packet: Any, types: Any, args: Any, kwargs: Any = None) -> ByOperator:
        schema, spies = packet.default._schema, sum(isinstance(x, cls) for x in args)
        others = [(kwargs or {}).get(x.name, x.default_value) for x in schema.arguments[len(args) :]]
        return ByOperator(schema.name, spies > 1, [*args[spies:], *others])


def derivative_fields(activation: Activation, by_kernel: Shortcut) -> dict[str, Any]:
    """The fields of Gradients that say how the activation's derivative is computed."""
    if isinstance(derivative := activation.backward, Derivative):
        return {"by_kernel": ByKernel(by_kernel, derivative.same_as)}
    if derivative is None or activation is NO_ACTIVATION:
        return {"native": derivative is not None}
    with torch._C._EnableTorchFunction():
        return {"by_operator": derivative(Spy(), Spy(), (), (True,))[0]}


def records(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(map(is_trained, tensors))


def matrix_views(a: Tensor, b: Tensor, x: Tensor, y: Tensor) -> list[View]:
    """From `a` and `b` to what as_matrices has made of them."""
    stack = lower(a.shape, b.shape).stack
    return [
        View.of(given, (*stack, *made.shape[1:]) if stack else given.shape, made.shape)
        for given, made in ((a, x), (b, y))
    ]


class Decider:
    """Each method takes the arguments of a function, and raises and warns as that would. None leaves the call to it."""

    def __init__(self, product: Product, layer: Layer | None) -> None:
        self.product, self.kernels, self.fused = product, product.kernels, layer
        self.shortcuts: dict[str, Shortcut] = {}  # those that ask this

    def by_name(self) -> dict[str, Callable[..., Decision | None]]:
        roles = {role: lambda a, b, role=role: self.multiply(a, b, role) for role in self.kernels.dtypes}
        return roles | {name: getattr(self, name) for name in ("matmul", "layer", "linear", "gated", "derivative")}

    def derivative(self, *arguments: Any) -> Decision:
        """The last argument has a bit for each gradient that the kernel is to write."""
        *tensors, bits = arguments
        derivative = self.fused and self.fused.activation.backward
        assert isinstance(derivative, Derivative)
        plan = derivative.plan(tensors, [number for number in range(bits.bit_length()) if bits >> number & 1])
        return Decision(sys.intern("backward"), plan_words(plan))

    def multiply(self, a: Tensor, b: Tensor, role: str) -> Decision | None:
        if role != "forward" and records(a, b):
            return None
        return self.bare([], (a, b), a, b, (*a.shape[:-1], b.shape[-1]), role)

    def matmul(self, a: Tensor, b: Tensor) -> Decision | None:
        if torch.is_autocast_enabled(self.kernels.device_type):
            return None
        x, y, shape = as_matrices(*self.product.admit(a, b))
        return self.bare(matrix_views(a, b, x, y), (a, b), x, y, shape, "forward")

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Decision | None:
        if weight.ndim != 2 or not (decision := self.layer(x, weight.mT, bias)):
            return None
        views = [view._replace(transposed=index == 1) for index, view in enumerate(decision.views)]
        return decision._replace(views=views)

    def bare(
        self, views: list[View], given: Sequence[Tensor], a: Tensor, b: Tensor, shape: Sizes, role: str
    ) -> Decision | None:
        if not (a.numel() and b.numel()):
            return None
        route, gradients = self.kernels.route(role, (a, b, None)), None
        if records(a, b):
            ctx = SimpleNamespace(role=role, strides=(a.stride(), b.stride()))
            matrices = (*a.shape[:-1], b.shape[-1])

            def in_python(grads: Any, saved: Any, for_bias: bool) -> Sequence[Tensor | None]:
                (grad,), (x, y) = grads, saved
                return () if grad is None else self.product.gradients(ctx, x, y, grad.reshape(matrices))

            saves = b.requires_grad, a.requires_grad
            gradients = self.gradients("TunedMatmulBackward", in_python, saves, (True, True), matrices, *ctx.strides)
        return self.decision(route, shape, views, given, (a, b), gradients)

    def layer(self, a: Tensor, b: Tensor, bias: Tensor | None, *operands: Tensor) -> Decision | None:
        if not (layer := self.fused) or torch.is_autocast_enabled(self.kernels.device_type):
            return None
        x, y, _, shape, broadcasts = layer.fit(a, b, bias, operands)
        if broadcasts is None or not (x.numel() and y.numel()):
            return None
        if self.kernels.otherwise and not self.kernels.is_tuned(x, y, "forward"):
            return None
        fitted = list(map(Broadcast.apply, broadcasts, operands))
        wanted = layer.wanted(x, y, bias, fitted) if torch.is_grad_enabled() else []
        if (keep := layer.keeps_sums(wanted)) is None:
            return None
        taken = (x, y, bias, *fitted)
        route = self.kernels.route("forward", taken, activate=True, keep=keep, halved=layer.activation.paired)
        views = [View.of(one, *broadcast) for one, broadcast in zip(operands, broadcasts, strict=True)]
        gradients = self.layer_gradients(layer, keep, *taken) if any(wanted) else None
        views = [*matrix_views(a, b, x, y), View(), *views]
        return self.decision(route, shape, views, (a, b, bias, *operands), taken, gradients)

    def gated(self, a: Tensor, even: Tensor, bias: Tensor | None, *others: Tensor) -> Decision | None:
        """The second weight comes last. Python records the gradients."""
        *operands, odd = others
        if not isinstance(layer := self.fused, GatedLayer) or records(a, even, bias, *others):
            return None
        if not (layer.takes(a, even, odd) and a.numel()):
            return None
        x, _, _, shape, broadcasts = layer.fit(a, stand_in(even), bias, operands)
        if broadcasts is None:
            return None
        taken = (x, even, bias, *map(Broadcast.apply, broadcasts, operands), odd)
        views = [View.of(one, *broadcast) for one, broadcast in zip(operands, broadcasts, strict=True)]
        views = [View.of(a, a.shape, x.shape), View(), View(), *views]
        return self.decision(layer.route_apart(taken, False), shape, views, (a, even, bias, *others), taken, None)

    def layer_gradients(self, layer: Layer, keep: bool, a: Any, b: Any, bias: Any, *operands: Any) -> Gradients:
        saves: list[bool] = []
        ctx = SimpleNamespace(needs_input_grad=(a.requires_grad, b.requires_grad), set_materialize_grads=bool)
        ctx.save_for_backward = lambda *tensors: saves.extend(x is not None for x in tensors)
        layer.remember(ctx, (a, b, bias, keep, None, *operands), [a])

        def in_python(grads: Any, saved: Any, for_bias: bool) -> Sequence[Tensor | None]:
            asked = SimpleNamespace(**vars(ctx) | {"needs_input_grad": (None, None, for_bias)})
            found = layer.gradients(asked, grads, *saved)
            return *found[:3], *found[5:]

        of_sums, *of_operands = (needs is not None for needs in layer.activation.needs)
        differentiable = [of_sums] * 3 + of_operands
        found = self.gradients("TunedLayerBackward", in_python, saves, differentiable, ctx.matrices, *ctx.strides)
        fields = derivative_fields(layer.activation, self.shortcuts["derivative"])
        return found._replace(operand_shapes=ctx.shapes[1:], operand_dtypes=ctx.dtypes, **fields)

    def gradients(self, name: str, in_python: Any, *fields: Any) -> Gradients:
        shortcuts = self.shortcuts
        return Gradients(name, hidden_from_dynamo(in_python), shortcuts["grad_a"], shortcuts["grad_b"], *fields)

    def decision(
        self,
        route: Route | None,
        shape: Sizes | None,
        views: list[View],
        given: Sequence[Any],
        taken: Sequence[Any],
        gradients: Gradients | None,
    ) -> Decision | None:
        """The kernel writes its result in the final `shape`. `views` make what it has `taken` of what was `given`."""
        if not route:
            return None
        result, *sums = route.plan.outputs
        result = result if shape is None else result._replace(layout=result.layout._replace(shape=shape))
        moved = any(x is not None and x.data_ptr() != y.data_ptr() for x, y in zip(given, taken, strict=True))
        return Decision(
            name=sys.intern(route.name),
            plan=plan_words(route.plan._replace(outputs=[result, *sums])),
            dtype=None if route.dtype is route.launcher.out_dtype else route.dtype,
            lend=None if gradients or records(*taken) else route.lend,
            views=views if gradients or moved else [],
            gradients=gradients,
        )
