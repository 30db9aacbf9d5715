"""torch.matmul's meaning and gradients, on top of a kernel set."""

import hashlib
import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gemmsmith.runtime.kernel_set import KernelSet
from gemmsmith.runtime.shapes import lower

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_plain(x: Tensor) -> bool:
    """Whether `x` has memory of its own that a kernel can read."""
    return type(x) in PLAIN_TYPES and torch._C._has_storage(x)


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def as_matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    """Two matrices or two equal stacks, and the shape that their product stands for."""
    stack, m, n, k, result = lower(a.shape, b.shape)
    if not stack:
        return a.reshape(m, k), b.reshape(k, n), result
    count = math.prod(stack)
    return a.expand(*stack, m, k).reshape(count, m, k), b.expand(*stack, k, n).reshape(count, k, n), result


def save_operands(ctx: Any, a: Tensor, b: Tensor, *others: Tensor | None) -> None:
    """Each operand is needed only for the other one's gradient."""
    ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None, *others)


class Product:
    """A differentiable product, with three ways in. Each call takes the cheapest that is correct for it."""

    def __init__(self, kernels: KernelSet) -> None:
        self.kernels = kernels
        # Named by content, so that saved graphs find their operator again; numbered, so that copies can coexist.
        content = hashlib.sha256(repr((kernels.kernels, kernels.swapped)).encode()).hexdigest()[:12]
        names = (f"gemmsmith_{content}_{copy}" for copy in itertools.count())
        self.namespace = next(name for name in names if not hasattr(getattr(torch.ops, name), "product"))
        self.operator = self.define_operator()
        self.eager, self.transformable = self.define_functions()

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        a, b = self.admit(a, b)
        if a.ndim == 2 and b.ndim == 2 and a.shape[1] == b.shape[0]:
            return self.multiply(a, b, "forward")
        a, b, shape = as_matrices(a, b)
        return self.multiply(a, b, "forward").view(shape)

    def which(self, a: Tensor, b: Tensor) -> str:
        a, b, _ = as_matrices(*self.admit(a, b))
        return "general" if self.kernels.choose(a, b, "forward") == "general" else "tuned"

    def admit(self, *operands: Tensor) -> tuple[Tensor, ...]:
        """Refuses what the kernels cannot take. Under autocast, rounds the operands as torch would."""
        device_type, dtype = self.kernels.device_type, self.kernels.dtype
        autocast = torch.is_autocast_enabled(device_type)
        for x in operands:
            if not isinstance(x, Tensor):
                raise TypeError(f"expected tensors, got {type(x).__name__}")
            if not (x.is_cuda if device_type == "cuda" else x.is_cpu):
                raise ValueError(f"expected {device_type} tensors, got one on {x.device}")
            if x.get_device() != operands[0].get_device():
                raise ValueError(f"expected tensors on one device, got {operands[0].device} and {x.device}")
            if x.layout is not torch.strided or x.is_nested:
                raise TypeError("expected dense tensors, got a sparse or nested one")
            if x.dtype is not dtype and not (autocast and x.is_floating_point() and x.dtype is not torch.float64):
                raise TypeError(f"expected {dtype} tensors, got {x.dtype}")
        return tuple([x.to(torch.get_autocast_dtype(device_type)) for x in operands]) if autocast else operands

    def multiply(self, a: Tensor, b: Tensor, role: str) -> Tensor:
        c: Tensor
        if not torch.compiler.is_compiling() and is_transformed():
            c = self.transformable(a, b, role)
        elif is_traced() or not (is_plain(a) and is_plain(b)):
            c = self.operator(a, b, role)
        elif (a.requires_grad or b.requires_grad) and torch.is_grad_enabled():
            c = self.eager(a, b, role)
        else:
            c = self.kernels.run(a, b, role)[0]
        return c

    def gradients(self, a: Any, b: Any, grad: Tensor, role: str) -> tuple[Tensor | None, Tensor | None]:
        """The gradients of the three roles are the same three roles, so every order runs on the tuned kernels."""
        grad_a = grad_b = None
        if b is not None and role == "grad_b":
            grad_a = self.multiply(b, grad.mT, "grad_a").mT
        elif b is not None:
            grad_a = self.multiply(grad, b.mT, "grad_a" if role == "forward" else "forward")
        if a is not None and role == "grad_a":
            grad_b = self.multiply(grad.mT, a, "grad_b").mT
        elif a is not None:
            grad_b = self.multiply(a.mT, grad, "grad_b" if role == "forward" else "forward")
        return grad_a, grad_b

    def remember(self, ctx: Any, inputs: tuple[Tensor, Tensor, str], output: Tensor | None) -> None:
        a, b, ctx.role = inputs
        save_operands(ctx, a, b)

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        a, b = ctx.saved_tensors
        return *self.gradients(a, b, grad, ctx.role), None

    def mapped(self, info: Any, dims: tuple[int | None, ...], a: Tensor, b: Tensor, role: str) -> tuple[Tensor, int]:
        """vmap: samples of the tuned size take turns on the winner, and others become one larger product."""
        a = a[None] if dims[0] is None else a.movedim(dims[0], 0)
        b = b[None] if dims[1] is None else b.movedim(dims[1], 0)
        x, y = (b.mT, a.mT) if role in self.kernels.swapped else (a, b)
        if info.batch_size and self.kernels.choose(x[0], y[0], role) != "general":
            samples = zip(*(side.expand(info.batch_size, *side.shape[1:]) for side in (a, b)), strict=True)
            return torch.stack([self.operator(*sample, role) for sample in samples]), 0
        a, b, shape = as_matrices(a, b)
        return self.operator(a, b, role).reshape(shape), 0

    def check_matrices(self, a: Tensor, b: Tensor) -> None:
        """The operators can be called directly, so they trust nothing."""
        if a.ndim not in (2, 3) or a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
            raise ValueError(f"expected two matrices or equal stacks that multiply, got {a.shape} and {b.shape}")
        if a.dtype is not b.dtype or a.device != b.device:
            raise TypeError(f"expected one dtype and device, got {a.dtype} on {a.device} and {b.dtype} on {b.device}")

    def define_operator(self) -> Any:
        """For torch.compile, torch.export, dispatch modes and tensor subclasses."""

        @torch.library.custom_op(f"{self.namespace}::product", mutates_args=(), device_types=self.kernels.device_type)
        def operator(a: Tensor, b: Tensor, role: str) -> Tensor:
            self.check_matrices(a, b)
            return self.kernels.run(a, b, role)[0]

        operator.register_fake(lambda a, b, role: self.kernels.empty_result(a, b, role))
        operator.register_autograd(self.backward, setup_context=self.remember)
        operator.register_vmap(self.mapped)
        return getattr(torch.ops, self.namespace).product.default

    def define_functions(self) -> tuple[Any, Any]:
        product = self

        class TunedMatmul(torch.autograd.Function):
            """For eager autograd, at a third of the host time of the other two."""

            @staticmethod
            def forward(ctx: Any, a: Tensor, b: Tensor, role: str) -> Tensor:
                product.remember(ctx, (a, b, role), None)
                return product.kernels.run(a, b, role)[0]

            @staticmethod
            def backward(ctx: Any, *grads: Any) -> Any:
                return product.backward(ctx, *grads)

        class TransformableMatmul(torch.autograd.Function):
            """For torch.func and forward-mode differentiation."""

            generate_vmap_rule = True

            @staticmethod
            def forward(a: Tensor, b: Tensor, role: str) -> Any:
                return product.operator(a, b, role)

            @staticmethod
            def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
                a, b, ctx.role = inputs
                ctx.save_for_backward(a, b)
                ctx.save_for_forward(a, b)

            @staticmethod
            def backward(ctx: Any, *grads: Any) -> Any:
                (a, b), (for_a, for_b, _) = ctx.saved_tensors, ctx.needs_input_grad
                return *product.gradients(a if for_b else None, b if for_a else None, grads[0], ctx.role), None

            @staticmethod
            def jvp(ctx: Any, *tangents: Any) -> Tensor:
                a, b = ctx.saved_tensors
                return product.multiply(tangents[0], b, ctx.role) + product.multiply(a, tangents[1], ctx.role)

        return TunedMatmul.apply, TransformableMatmul.apply
