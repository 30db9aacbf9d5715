"""The elementwise function that follows a layer's sums, as autograd needs to know it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith.ops.matmul.runtime.product import is_plain, is_traced, is_transformed


class Broadcast(NamedTuple):
    """How an operand becomes what the kernel reads."""

    expanded: Sequence[int]
    shape: tuple[int, ...]

    def apply(self, x: Tensor) -> Tensor:
        return x if x.shape == self.shape else x.expand(self.expanded).reshape(self.shape)


class Activation(NamedTuple):
    """Gradients come in one order: the sums', and then each operand's."""

    forward: Callable[..., Tensor]  # of the sums and the operands, by torch
    # Of the result's gradient, what was kept, the operands, and which gradients are wanted. Autograd can do without.
    backward: Callable[..., Sequence[Tensor | None]] | None = None
    # For each gradient what it is worked out from: "sums", "result", or an operand's number. None if there is none.
    needs: tuple[tuple[str | int, ...] | None, ...] = (("sums",),)
    from_result: Callable[..., Sequence[Tensor | None]] | None = None  # as `backward`, by torch, if that needs "result"
    operands: tuple[tuple[str, str], ...] = ()  # the axes along which each one varies, and its dtype
    paired: bool = False  # two neighbouring sums make one output
    by_matrix: bool = False  # it depends on the place in a matrix, so no stack can be folded into rows

    def needed(self, wanted: Sequence[bool]) -> set[str | int]:
        return {one for needs, asked in zip(self.needs, wanted, strict=True) if asked for one in needs or ()}

    def broadcasts(
        self, operands: Sequence[Tensor], axes: str, shape: Sequence[int], like: Tensor
    ) -> list[Broadcast] | None:
        """One for each operand, or None if one does not fit the kernel.

        The result has `shape`, and `axes` says for each of its dimensions whether that is part of b, m or n.
        """
        fitted = []
        for x, (varying, dtype) in zip(operands, self.operands, strict=True):
            if x.ndim > len(shape) or x.dtype is not getattr(torch, dtype) or x.device != like.device:
                return None
            sizes, merged = [], dict.fromkeys("bmn"[-like.ndim :], 1)
            for size, whole, axis in zip([1] * (len(shape) - x.ndim) + list(x.shape), shape, axes, strict=True):
                sizes.append(whole if axis in varying else 1)
                merged[axis] *= sizes[-1]
                if size != 1 and size != sizes[-1]:
                    return None
            fitted.append(Broadcast(sizes, tuple(merged.values())))
        return fitted

    def gradients(
        self, grad: Tensor, kept: Any, operands: Sequence[Any], shapes: Sequence[Sequence[int]], wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """`shapes` are those of the sums and the operands. What the wanted gradients do not need may be None."""
        wanted = [asked and needs is not None for asked, needs in zip(wanted, self.needs, strict=True)]
        if not any(wanted):
            return [None] * len(wanted)
        direct = not (torch.is_grad_enabled() or is_traced() or is_transformed())
        if self.backward and direct and all(x is None or is_plain(x) for x in (grad, kept, *operands)):
            found = self.backward(grad, kept, operands, wanted)
        else:
            dtypes = [grad.dtype, *(getattr(torch, dtype) for _, dtype in self.operands)]
            given = [
                torch.zeros((), dtype=dtype, device=grad.device).expand(shape) if x is None else x
                for x, dtype, shape in zip((kept, *operands), dtypes, shapes, strict=True)
            ]
            by_result = self.from_result and "result" in self.needed(wanted)
            found = self.from_result(grad, *given) if by_result else self.by_autograd(grad, given, wanted)  # type: ignore[misc]
            found = [x if x is None else x.to(dtype) for x, dtype in zip(found, dtypes, strict=True)]
        return [
            None if x is None or not asked else x if x.shape == shape else x.sum_to_size(shape)
            for x, shape, asked in zip(found, shapes, wanted, strict=True)
        ]

    def by_autograd(self, grad: Tensor, given: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            # A view is a node of its own, so the gradient of one input does not flow on to another that it came from.
            inputs = [
                x[...] if again and x.requires_grad else x.detach().requires_grad_(asked)
                for x, asked in zip(given, wanted, strict=True)
            ]
            asked_for = [x for x, asked in zip(inputs, wanted, strict=True) if asked]
            found = iter(torch.autograd.grad(self.forward(*inputs), asked_for, grad, create_graph=again))
        return [next(found) if asked else None for asked in wanted]
