"""torch.matmul's meaning and gradients, on top of a kernel set."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils.flop_counter import register_flop_formula

from .kernel_set import KernelSet
from .shapes import lower
from .operators import PLAIN_TYPES, free_namespace

AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

Shortcut = Callable[..., Tensor | None]  # a function's result by the native path, or None: see native.py


def no_shortcut(*arguments: object) -> None:
    return None


def is_plain(x: Tensor) -> bool:
    """Whether `x` has memory of its own that a kernel can read."""
    return type(x) in PLAIN_TYPES and torch._C._has_storage(x) and not x.is_meta


def is_traced() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def has_tangent(*operands: Tensor | None) -> bool:
    """A compiled graph enters forward mode without telling forward_ad, so only its tensors can say."""
    below_autograd = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality)
    if below_autograd or is_transformed():
        return False
    duals = (forward_ad.unpack_dual(x, level=0) for x in operands if x is not None and not x.is_inference())
    return any(dual.tangent is not None for dual in duals)


def as_matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    """Two matrices or two equal stacks, and the shape that their product stands for."""
    stack, m, n, k, result = lower(a.shape, b.shape)
    if not stack:
        return a if a.ndim == 2 else a.reshape(m, k), b if b.ndim == 2 else b.reshape(k, n), result
    if a.ndim == b.ndim == 3 and a.shape[0] == b.shape[0]:
        return a, b, result
    count = math.prod(stack)
    return a.expand(*stack, m, k).reshape(count, m, k), b.expand(*stack, k, n).reshape(count, k, n), result


def reshaped(c: Tensor, shape: Sequence[int] | None) -> Tensor:
    """A new result in its final shape. Like torch's, it is no view, so it may be detached or changed in place."""
    if shape is None or (c.ndim == len(shape) and c.shape == shape):
        return c
    if not (torch.compiler.is_compiling() or c.requires_grad or is_traced() or is_transformed()) and is_plain(c):
        return c.resize_(shape)  # the same, at a third of the host's time
    result: Tensor = torch.ops.aten._unsafe_view.default(c, shape)
    return result


def laid_out(grad: Tensor | None, strides: tuple[int, ...]) -> Tensor | None:
    """A gradient by rows or by columns, as its operand is. Programs flatten it by `view`, since torch's allows that."""
    if grad is None or grad.stride() == strides or 0 in strides:
        return grad
    return grad.mT.contiguous().mT if strides[-2] == 1 and strides[-1] != 1 else grad.contiguous()


def count_flops(a: Sequence[int], b: Sequence[int], *others: Any, **shapes: Any) -> int:
    return 2 * math.prod(a) * b[-1]


def refuse_tangents() -> None:
    """torch would give an operator's result a tangent of zeros. Our own forward mode calls with tangents off."""
    if forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
        raise NotImplementedError("forward-mode derivatives cannot go through a traced graph of this module: call it")


def save_operands(ctx: Any, a: Tensor, b: Tensor, *others: Tensor | None) -> None:
    """Each operand is needed only for the other one's gradient."""
    ctx.strides = a.stride(), b.stride()
    ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None, *others)


def behind_nodes(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The operands for `wanted_operands`: the autograd engine answers its question about any node but a leaf."""
    if a.requires_grad and b.requires_grad:
        return a[...] if a.is_leaf else a, b[...] if b.is_leaf else b
    return a, b


def wanted_operands(ctx: Any, a: Tensor | None, b: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Drops the saved operand whose use is a gradient that this backward run was not asked for."""
    if a is None or b is None or torch.compiler.is_compiling() or torch._C._current_graph_task_id() < 0:
        return a, b
    edges, will_run = ctx.next_functions, torch._C._will_engine_execute_node
    return a if will_run(edges[1][0]) else None, b if will_run(edges[0][0]) else None


def bare_apply(function: Any) -> Any:
    """`function.apply` without its preparations for torch.func, which cost more than the launch."""
    base: Any = super(torch.autograd.Function, function)
    return base.apply


def define_entry(namespace: str, name: str, schema: str, dispatch: Callable[..., Tensor]) -> Any:
    """An operator that torch.compile records unread. `dispatch` then sees transforms and grad mode as eager code does.

    Called directly from a compiled graph, a custom operator would give torch.func.jvp a tangent of zeros.
    """
    torch.library.define(f"{namespace}::{name}", schema, tags=[torch.Tag.pt2_compliant_tag])
    for key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"):
        torch.library.impl(f"{namespace}::{name}", key, dispatch)
    return getattr(getattr(torch.ops, namespace), name).default


class Product:
    """A differentiable product, with four ways in. Each call takes the cheapest that is correct for it."""

    def __init__(self, kernels: KernelSet) -> None:
        self.kernels = kernels
        functions = (*kernels.dtypes, "matmul", "layer", "linear", "gated")
        self.shortcuts: dict[str, Shortcut] = dict.fromkeys(functions, no_shortcut)
        self.namespace = free_namespace((kernels.kernels, kernels.swapped), "product")
        self.operator = self.define_operator()
        self.eager, self.transformable = self.define_functions()
        self.entry = define_entry(self.namespace, "matmul", "(Tensor a, Tensor b, str role) -> Tensor", self.entered)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        if not is_dynamo_compiling() and (c := self.shortcuts["matmul"](a, b)) is not None:
            return c
        a, b = self.admit(a, b)
        if a.ndim == 2 and b.ndim == 2 and a.shape[1] == b.shape[0]:
            return self.multiply(a, b, "forward")
        a, b, shape = as_matrices(a, b)
        return reshaped(self.multiply(a, b, "forward"), shape)

    def which(self, a: Tensor, b: Tensor) -> str:
        a, b, _ = as_matrices(*self.admit(a, b))
        return "tuned" if self.kernels.is_tuned(a, b, "forward") else "general"

    def admit(self, *operands: Tensor) -> tuple[Tensor, ...]:
        """Refuses an A, B or bias that the kernels cannot take.

        Under autocast, rounds them as torch would, or to their own formats in a module that names one for each.
        """
        device_type, dtypes = self.kernels.device_type, self.kernels.dtypes["forward"][: len(operands)]
        autocast, device = torch.is_autocast_enabled(device_type) and not dtypes[0].is_complex, None
        for x, dtype in zip(operands, dtypes, strict=True):
            if not isinstance(x, Tensor):
                raise TypeError(f"expected tensors, got {type(x).__name__}")
            if not ((x.is_cuda if device_type == "cuda" else x.is_cpu) or x.is_meta):
                raise ValueError(f"expected {device_type} tensors, got one on {x.device}")
            if device is None:
                device, autocast = x.device, autocast and not x.is_meta
            elif x.device != device:
                raise ValueError(f"expected tensors on one device, got {device} and {x.device}")
            if x.layout is not torch.strided or x.is_nested:
                raise TypeError("expected dense tensors, got a sparse or nested one")
            if x.dtype is not dtype and not (autocast and x.is_floating_point() and x.dtype is not torch.float64):
                raise self.wrong_dtypes("forward", *operands)
        if not autocast:
            return operands
        rounded = dtypes if self.kernels.mixed else [torch.get_autocast_dtype(device_type)] * len(operands)
        return tuple([x.to(dtype) for x, dtype in zip(operands, rounded, strict=True)])

    def wrong_dtypes(self, role: str, *operands: Tensor) -> TypeError:
        wanted, given = self.kernels.dtypes[role][: len(operands)], [getattr(x, "dtype", None) for x in operands]
        if self.kernels.mixed:
            return TypeError(f"expected {', '.join(map(str, wanted))} in that order, got {', '.join(map(str, given))}")
        return TypeError(f"expected {wanted[0]} tensors, got {next(x for x in given if x is not wanted[0])}")

    def multiply(self, a: Tensor, b: Tensor, role: str) -> Tensor:
        c: Tensor | None = self.entry(a, b, role) if torch.compiler.is_compiling() else self.shortcuts[role](a, b)
        return self.dispatch(a, b, role) if c is None else c

    def entered(self, a: Tensor, b: Tensor, role: str) -> Tensor:
        self.check_matrices(a, b, role)
        c: Tensor = (self.transformable if has_tangent(a, b) else self.dispatch)(a, b, role)
        return c

    def dispatch(self, a: Tensor, b: Tensor, role: str) -> Tensor:
        c: Tensor
        if is_transformed():
            c = self.transformable(a, b, role)
        elif is_traced() or not (is_plain(a) and is_plain(b)):
            c = self.operator(a, b, role)
        elif (a.requires_grad or b.requires_grad) and torch.is_grad_enabled():
            c = self.eager(*behind_nodes(a, b), role)
        else:
            c = self.kernels.run(a, b, role, inference=True)[0]
        return c

    def gradients(self, ctx: Any, a: Any, b: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The gradients of the three roles are the same three roles, so every order runs on the tuned kernels."""
        role, grad_a, grad_b = ctx.role, None, None
        if grad.is_complex():
            a, b = (x if x is None else x.conj() for x in (a, b))
        if b is not None and role == "grad_b":
            grad_a = self.multiply(b, grad.mT, "grad_a").mT
        elif b is not None:
            grad_a = self.multiply(grad, b.mT, "grad_a" if role == "forward" else "forward")
        if a is not None and role == "grad_a":
            grad_b = self.multiply(grad.mT, a, "grad_b").mT
        elif a is not None:
            grad_b = self.multiply(a.mT, grad, "grad_b" if role == "forward" else "forward")
        return laid_out(grad_a, ctx.strides[0]), laid_out(grad_b, ctx.strides[1])

    def remember(self, ctx: Any, inputs: tuple[Tensor, Tensor, str], output: Tensor) -> None:
        a, b, ctx.role = inputs
        save_operands(ctx, a, b)

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        a, b = ctx.saved_tensors
        return *self.gradients(ctx, a, b, grad), None

    def mapped(self, info: Any, dims: tuple[int | None, ...], a: Tensor, b: Tensor, role: str) -> tuple[Tensor, int]:
        """vmap: samples of the tuned size take turns on the winner, and others become one larger product."""
        a = a[None] if dims[0] is None else a.movedim(dims[0], 0)
        b = b[None] if dims[1] is None else b.movedim(dims[1], 0)
        if info.batch_size and self.kernels.is_tuned(a[0], b[0], role):
            samples = zip(*(side.expand(info.batch_size, *side.shape[1:]) for side in (a, b)), strict=True)
            return torch.stack([self.dispatch(x, y, role) for x, y in samples]), 0
        a, b, shape = as_matrices(a, b)
        return self.dispatch(a, b, role).reshape(shape), 0

    def check_matrices(self, a: Tensor, b: Tensor, role: str) -> None:
        """The operators can be called directly, so they trust nothing."""
        if a.ndim not in (2, 3) or a.ndim != b.ndim or a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
            raise ValueError(f"expected two matrices or equal stacks that multiply, got {a.shape} and {b.shape}")
        if (a.dtype is not b.dtype and not self.kernels.mixed) or a.device != b.device:
            raise TypeError(f"expected one dtype and device, got {a.dtype} on {a.device} and {b.dtype} on {b.device}")
        cast = not self.kernels.mixed and a.dtype in AUTOCAST_DTYPES and self.kernels.dtype in AUTOCAST_DTYPES
        if not cast and (a.dtype, b.dtype) != self.kernels.dtypes[role][:2]:
            raise self.wrong_dtypes(role, a, b)
        if a.device.type not in (self.kernels.device_type, "meta"):
            raise ValueError(f"expected {self.kernels.device_type} tensors, got one on {a.device}")

    def define_operator(self) -> Any:
        """For torch.compile, torch.export, dispatch modes and tensor subclasses."""

        @torch.library.custom_op(f"{self.namespace}::product", mutates_args=(), device_types=self.kernels.device_type)
        def operator(a: Tensor, b: Tensor, role: str) -> Tensor:
            self.check_matrices(a, b, role)
            refuse_tangents()
            return self.kernels.run(a, b, role)[0]

        operator.register_fake(lambda a, b, role: self.kernels.empty_result(a, b, role))
        operator.register_autograd(self.backward, setup_context=self.remember)
        operator.register_vmap(self.mapped)
        packet = getattr(torch.ops, self.namespace).product
        register_flop_formula(packet)(count_flops)
        return packet.default

    def define_functions(self) -> tuple[Any, Any]:
        product = self

        class TunedMatmul(torch.autograd.Function):
            """For eager autograd, at a third of the host time of the other two."""

            @staticmethod
            def forward(ctx: Any, a: Tensor, b: Tensor, role: str) -> Tensor:
                ctx.role = role
                ctx.set_materialize_grads(False)
                save_operands(ctx, a, b)
                return product.kernels.run(a, b, role)[0]

            @staticmethod
            def backward(ctx: Any, *grads: Any) -> Any:
                if grads[0] is None:
                    return None, None, None
                return *product.gradients(ctx, *wanted_operands(ctx, *ctx.saved_tensors), grads[0]), None

        class TransformableMatmul(torch.autograd.Function):
            """For torch.func and forward-mode differentiation."""

            vmap = staticmethod(product.mapped)

            @staticmethod
            def forward(a: Tensor, b: Tensor, role: str) -> Any:
                return product.operator(a, b, role)

            @staticmethod
            def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
                a, b, ctx.role = inputs
                ctx.strides = a.stride(), b.stride()
                ctx.set_materialize_grads(False)
                ctx.save_for_backward(a, b)
                ctx.save_for_forward(a, b)

            @staticmethod
            def backward(ctx: Any, *grads: Any) -> Any:
                if grads[0] is None:
                    return None, None, None
                (a, b), (for_a, for_b, _) = ctx.saved_tensors, ctx.needs_input_grad
                return *product.gradients(ctx, a if for_b else None, b if for_a else None, grads[0]), None

            @staticmethod
            def jvp(ctx: Any, *tangents: Any) -> Tensor:
                # torch turns forward mode off here, which would hide these products from an enclosing jvp.
                with forward_ad._set_fwd_grad_enabled(True):
                    a, b = (forward_ad.unpack_dual(x, level=0).primal for x in ctx.saved_tensors)
                    pairs = ((tangents[0], b), (a, tangents[1]))
                    terms = [product.multiply(x, y, ctx.role) for x, y in pairs if x is not None and y is not None]
                    return sum(terms[1:], terms[0])

        return bare_apply(TunedMatmul), TransformableMatmul.apply
