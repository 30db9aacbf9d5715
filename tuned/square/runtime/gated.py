"""A gated pair's layer on its two weights. The kernel's B has their columns in turn, and reads both where they lie."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.flop_counter import register_flop_formula

from .activation import Activation
from .convention import SLOTS, Call
from .kernel import Launcher, Reading
from .kernel_set import Route
from .layer import Layer, Sizes
from .product import (
    Product,
    bare_apply,
    count_flops,
    define_entry,
    has_tangent,
    is_plain,
    is_traced,
    is_transformed,
    no_shortcut,
    refuse_tangents,
    reshaped,
)
from .shapes import spell
from .plan import Input, LaunchPlan, kinds_of

MOST_GAP_BYTES = 1 << 40  # TMA's longest stride
SMALL_WEIGHT_BYTES = 4 << 20  # copying two such weights takes less time than autograd's Python


def interleaved(even: Tensor, odd: Tensor) -> Tensor:
    """A copy of both as one B, in the order in which they are stored."""
    if even.stride(-1) == 1:
        return torch.stack((even, odd), -1).flatten(-2)
    return torch.stack((even.mT, odd.mT), -2).flatten(-3, -2).mT


def stand_in(even: Tensor) -> Tensor:
    """For questions about the shape of that B. Its values are not B's."""
    return even.detach()[:, :1].expand(-1, 2 * even.shape[1])


def are_near(even: Tensor, odd: Tensor) -> bool:
    return is_plain(even) and is_plain(odd) and 0 < abs(even.data_ptr() - odd.data_ptr()) < MOST_GAP_BYTES


def both_weights(even: Tensor) -> Tensor:
    """The layout of that B, to plan with."""
    k, n = even.shape
    strides = (2 * n, 1) if even.stride(1) == 1 else (1, k)
    return torch.empty_strided((k, 2 * n), strides, dtype=even.dtype, device="meta")


def plan_apart(launcher: Launcher, plan: LaunchPlan, a: Tensor, even: Tensor, odd: Tensor) -> LaunchPlan | None:
    """From the plan for `both_weights`, one for A, the even weight, the bias, the operands and the odd weight.

    None if the two cannot be read in place. On a GPU they must be stored as torch.nn.Linear's are.
    """
    wanted = launcher.readings(a, both_weights(even))[1]
    first, second = (Reading.of(x, wanted.dtype, wanted.transposed, False, "any") for x in (even, odd))
    if not launcher.takes_two_weights or even.shape != odd.shape:
        return None
    if first != second or not (first.reads(even) and second.reads(odd)):
        return None
    if a.is_cuda and not (wanted.transposed and wanted.in_place and first.ld == wanted.ld):
        return None
    Call.from_buffer(parameters := bytearray(plan.parameters)).ldb = first.ld
    read = [plan.inputs[0], Input(SLOTS["b"]), *plan.inputs[2:], Input(SLOTS["b_odd"])]
    return plan._replace(parameters=bytes(parameters), inputs=read)


class GatedLayer(Layer):
    def __init__(self, product: Product, activation: Activation) -> None:
        super().__init__(product, activation)
        operands = "".join(f", Tensor p{index}" for index in range(len(activation.operands)))
        start = "(Tensor a, Tensor even, Tensor odd, Tensor? bias"
        self.operator_apart = self.define_operator_apart(f"{start}, bool keep, SymInt[]? shape{operands})")
        self.eager_apart = self.define_function_apart()
        schema = f"{start}, SymInt[]? shape{operands}) -> Tensor"
        self.entry_apart = define_entry(product.namespace, "gated", schema, self.dispatch_apart)

    def gated(self, a: Tensor, even: Tensor, odd: Tensor, bias: Tensor | None, *operands: Tensor) -> Tensor:
        direct = not is_dynamo_compiling() and are_near(even, odd)
        if direct and (y := self.shortcuts["gated"](a, even, bias, *operands, odd)) is not None:
            return y
        if even.shape != odd.shape:
            raise ValueError(f"expected two weights of one shape, got {spell(even.shape)} and {spell(odd.shape)}")
        if direct and self.trains_natively(a, even, odd):
            return self.apply(a, interleaved(even, odd), bias, *operands)
        if self.takes(a, even, odd):
            x, _, bias, shape, broadcasts = self.fit(a, stand_in(even), bias, operands)
            if broadcasts is not None:
                fitted = [broadcast.apply(one) for broadcast, one in zip(broadcasts, operands, strict=True)]
                dispatch = self.entry_apart if torch.compiler.is_compiling() else self.dispatch_apart
                c: Tensor = dispatch(x, even, odd, bias, shape, *fitted)
                return c
        self.product.admit(even, odd)  # torch.stack would promote one
        return self.apply(a, interleaved(even, odd), bias, *operands)

    def trains_natively(self, a: Tensor, even: Tensor, odd: Tensor) -> bool:
        """The native path records gradients only for one B. The input's gradient needs that copy in any case."""
        small = even.nbytes <= SMALL_WEIGHT_BYTES and self.takes(a, even, odd)
        return small and a.requires_grad and torch.is_grad_enabled() and self.shortcuts["forward"] is not no_shortcut

    def takes(self, a: Tensor, even: Tensor, odd: Tensor) -> bool:
        """Whether they are two matrices that need no cast."""
        alike = even.shape == odd.shape and even.dtype is odd.dtype and even.device == odd.device
        return alike and even.ndim == 2 and 0 not in even.shape and not torch.is_autocast_enabled(a.device.type)

    def route_apart(self, inputs: Sequence[Any], keep: bool) -> Route | None:
        """For the inputs of `plan_apart`."""
        a, even, *others, odd = inputs
        whole = both_weights(even)
        route = self.product.kernels.route("forward", (a, whole, *others), activate=True, keep=keep, halved=True)
        if not route or route.dtype is not route.launcher.out_dtype:
            return None
        plan = plan_apart(route.launcher, route.plan, a, even, odd)
        return route._replace(plan=plan, lend=None) if plan else None

    def dispatch_apart(
        self, a: Tensor, even: Tensor, odd: Tensor, bias: Tensor | None, shape: Sizes, *operands: Tensor
    ) -> Tensor:
        tensors = (a, even, odd, bias, *operands)
        wanted = self.wanted(a, even if even.requires_grad else odd, bias, operands) if torch.is_grad_enabled() else []
        if is_transformed() or (keep := self.keeps_sums(wanted)) is None or has_tangent(*tensors):
            return self.unfused(a, interleaved(even, odd), bias, shape, *operands)
        if is_traced() or not all(x is None or is_plain(x) for x in tensors):
            run = self.operator_apart
        else:
            run = self.eager_apart if any(wanted) else self.run_apart
        c: Tensor = run(a, even, odd, bias, keep, shape, *operands)[0]
        return c

    def run_apart(
        self, a: Tensor, even: Tensor, odd: Tensor, bias: Tensor | None, keep: bool, shape: Sizes, *operands: Tensor
    ) -> list[Tensor]:
        inputs, route = (a, even, bias, *operands, odd), None
        if are_near(even, odd):
            routes, key = self.product.kernels.routes, (kinds_of(inputs), keep)
            route = routes.get(key) or routes.keep(key, self.route_apart(inputs, keep))
        if not route:
            return self.run(a, interleaved(even, odd), bias, keep, shape, *operands)
        c, *sums = route.plan.run(inputs)
        self.product.kernels.launches[route.name] += 1
        return [reshaped(c, shape), *sums]

    def remember_apart(self, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        """Saves what the layer would, with the two weights in the place of B."""
        (a, even, odd, *others), saved = inputs, list[Any]()
        for_a, for_even, for_odd, for_bias = ctx.needs_input_grad[:4]
        ctx.whole = SimpleNamespace(needs_input_grad=(for_a, for_even or for_odd, for_bias))
        ctx.whole.set_materialize_grads, ctx.whole.save_for_backward = bool, lambda *tensors: saved.extend(tensors)
        self.remember(ctx.whole, (a, stand_in(even).requires_grad_(for_even or for_odd), *others), output)
        ctx.whole.strides, ctx.whole.save_for_backward = (a.stride(), even.stride()), None
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(saved[0], *((None, None) if saved[1] is None else (even, odd)), *saved[2:])

    def backward_apart(self, ctx: Any, grads: Any) -> tuple[Tensor | None, ...]:
        """The input's gradient sums over B's columns, so that product does take a copy."""
        a, even, odd, *others = ctx.saved_tensors
        b = None if even is None else interleaved(even, odd)
        grad_a, grad_b, *rest = self.backward(SimpleNamespace(**vars(ctx.whole), saved_tensors=(a, b, *others)), grads)
        return grad_a, *((None, None) if grad_b is None else (grad_b[:, 0::2], grad_b[:, 1::2])), *rest

    def define_operator_apart(self, arguments: str) -> Any:
        namespace = self.product.namespace

        def run(a: Tensor, even: Tensor, odd: Tensor, bias: Any, keep: bool, shape: Sizes, *others: Tensor) -> Any:
            self.product.check_matrices(a, odd, "forward")
            self.check(a, stand_in(even), bias, others)
            refuse_tangents()
            return self.run_apart(a, even, odd, bias, keep, shape, *others)

        def fake(a: Tensor, even: Tensor, odd: Tensor, bias: Any, keep: bool, shape: Sizes, *others: Tensor) -> Any:
            m, n = a.shape[0], even.shape[1]
            return [reshaped(a.new_empty((m, n)), shape), *[a.new_empty((m, 2 * n))] * keep]

        options: Any = {"device_types": self.product.kernels.device_type, "schema": f"{arguments} -> Tensor[]"}
        operator = torch.library.custom_op(f"{namespace}::pair", run, mutates_args=(), **options)
        operator.register_fake(fake)
        operator.register_autograd(self.backward_apart, setup_context=self.remember_apart)
        packet = getattr(torch.ops, namespace).pair
        register_flop_formula(packet)(lambda *shapes, **named: 2 * count_flops(*shapes, **named))
        return packet.default

    def define_function_apart(self) -> Any:
        layer = self

        class TunedPair(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
                results = layer.run_apart(*inputs)
                layer.remember_apart(ctx, inputs, results)
                return tuple(results)

            @staticmethod
            def backward(ctx: Any, *grads: Any) -> Any:
                return layer.backward_apart(ctx, grads)

        return bare_apply(TunedPair)
