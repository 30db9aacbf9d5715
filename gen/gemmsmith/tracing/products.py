"""Every spelling of a product, restated as torch.matmul between views, with plain arithmetic after it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith.tracing.terms import contraction, source, subscripts, summed_subscripts

Matmul = Callable[[Tensor, Tensor], Tensor]


class Spellings:
    """Each method has the arguments of torch's function, and gives None for a case that is no product of two.

    They run while calls are recorded, and so do their views and their questions about sizes.
    """

    def __init__(self, product: Matmul, example: Callable[[Tensor], Tensor]) -> None:
        self.product, self.example = product, example

    def rank(self, x: Tensor) -> int:
        """Where torch's function takes no other, so that it needs no check."""
        with torch._C.DisableTorchFunction():
            return self.example(x).ndim

    def matmul(self, input: Tensor, other: Tensor) -> Tensor:
        return self.product(input, other)

    def rmatmul(self, input: Tensor, other: Tensor) -> Tensor:
        return self.product(other, input)

    def mm(self, input: Tensor, mat2: Tensor) -> Tensor:
        return self.product(input, mat2)

    def mv(self, input: Tensor, vec: Tensor) -> Tensor:
        return self.product(input, vec)

    def dot(self, input: Tensor, tensor: Tensor) -> Tensor:
        return self.product(input, tensor)

    def outer(self, input: Tensor, vec2: Tensor) -> Tensor:
        return self.product(input.unsqueeze(1), vec2.unsqueeze(0))

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        sums = self.product(input, weight.mT if self.rank(weight) > 1 else weight)
        return sums if bias is None else sums + bias

    def addmm(self, input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
        sums = self.product(mat1, mat2)
        sums = sums if alpha == 1 else sums * alpha
        if beta == 0:  # torch ignores even a NaN there
            return sums
        return sums + input if beta == 1 else sums.add(input, alpha=beta)

    def addmv(self, input: Tensor, mat: Tensor, vec: Tensor, **factors: Any) -> Tensor:
        return self.addmm(input, mat, vec, **factors)

    def baddbmm(self, input: Tensor, batch1: Tensor, batch2: Tensor, **factors: Any) -> Tensor:
        return self.addmm(input, batch1, batch2, **factors)

    def addbmm(self, input: Tensor, batch1: Tensor, batch2: Tensor, **factors: Any) -> Tensor:
        return self.addmm(input, batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1), **factors)

    def inner(self, input: Tensor, other: Tensor) -> Tensor | None:
        return self.tensordot(input, other, ([-1], [-1]))

    def tensordot(self, a: Tensor, b: Tensor, dims: Any = 2) -> Tensor | None:
        if isinstance(dims, Tensor) or 0 in (a.ndim, b.ndim):
            return None
        ours, theirs = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
        return self.contracted(a, b, summed_subscripts((a.ndim, b.ndim), ours, theirs))

    def einsum(self, equation: str, *operands: Any) -> Tensor | None:
        tensors = operands[0] if isinstance(operands[0], list | tuple) else operands
        if len(tensors) > 2 and "->" in equation and "..." not in equation:
            return self.in_turn(equation.replace(" ", ""), tensors)
        if len(tensors) != 2:
            return None
        a, b = tensors
        ranks = [x.ndim if "..." in equation else self.rank(x) for x in tensors]
        left, right, output = subscripts(equation, ranks)
        if not (left and right) or set() < set(left) & set(right) <= set(output):  # it multiplies element by element
            return None
        return self.contracted(a, b, (left, right, output))

    def in_turn(self, equation: str, tensors: Sequence[Tensor]) -> Tensor | None:
        """From the left, unless that makes a tensor larger than any operand and the result."""
        sides, output = equation.split("->")
        first, second, *others = terms = sides.split(",")
        kept = "".join(x for x in dict.fromkeys(first + second) if x in "".join(others) + output)
        with torch._C.DisableTorchFunction():
            sizes = dict(zip("".join(terms), (size for x in tensors for size in self.example(x).shape), strict=True))
        if max([*terms, output, kept], key=lambda term: math.prod(sizes[x] for x in term)) not in (*terms, output):
            return None
        start = torch.einsum(f"{first},{second}->{kept}", *tensors[:2])
        return torch.einsum(f"{','.join([kept, *others])}->{output}", start, *tensors[2:])

    def contracted(self, a: Tensor, b: Tensor, letters: tuple[str, str, str]) -> Tensor | None:
        with torch._C.DisableTorchFunction():
            term = contraction(source("a", self.example(a)), source("b", self.example(b)), *letters)
        if term is None:
            return None
        first, second = (operand.text for operand in term.operands)  # our own text: views of a and b
        result: Tensor = eval(f"product({first}, {second}){term.text}", {"product": self.product, "a": a, "b": b})
        return result


SYNONYMS = {"bmm": "mm", "ger": "outer", "vdot": "matmul"}
NAMES = {"matmul", "rmatmul", "mm", "mv", "dot", "outer", "linear", "inner", "tensordot", "einsum", *SYNONYMS}
NAMES |= {"addmm", "addmv", "baddbmm", "addbmm"}
