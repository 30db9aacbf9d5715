"""Tensors as Python expressions: an input, a weight or the product, and the views that were taken of it."""

import keyword
import math
import string
import unicodedata
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from gemmsmith.tracing.meta import META


class Axis(NamedTuple):
    """A dimension of an input or a weight. Reshapes are spelled in these, so that they hold at other sizes."""

    text: str
    size: int
    column: bool = False  # of the product: in A @ A.T, nothing else tells it from the rows


Axes = tuple[tuple[Axis, ...], ...]  # for each dimension, the axes that were merged into it


@dataclass(frozen=True)
class Term:
    text: str  # of a product, only the views that follow it
    axes: Axes
    tensor: Tensor = field(compare=False)  # on the meta device, with the strides that `text` gives
    operands: tuple["Term", ...] = ()  # of a product: A, B, and the bias if there is one
    activation: str | None = None

    def permuted(self, order: Sequence[int], spelling: str | None = None) -> "Term":
        same = list(range(len(order)))
        if list(order) == same and spelling is None:
            return self
        swaps_last = list(order) == same[:-2] + same[-2:][::-1]
        text = self.text + (spelling or (".mT" if swaps_last else call("permute", order)))
        return replace(
            self, text=text, axes=tuple(self.axes[i] for i in order), tensor=self.tensor.permute(tuple(order))
        )

    def reshaped(self, axes: Axes, spelling: str | None = None) -> "Term":
        if axes == self.axes and spelling is None:
            return self
        sizes = [" * ".join(axis.text for axis in merged) or "1" for merged in axes]
        tensor = self.tensor.reshape([math.prod(axis.size for axis in merged) for merged in axes])
        return replace(self, text=self.text + (spelling or call("reshape", sizes or ["()"])), axes=axes, tensor=tensor)

    def regrouped(self, shape: Sequence[int]) -> Axes | None:
        """The axes of a reshape to `shape`, or None if it cuts through one."""
        left = [axis for merged in self.axes for axis in merged]
        groups: list[tuple[Axis, ...]] = []
        for size in shape:
            group = [left.pop(0)] if left and left[0].size == size == 1 else []
            while left and math.prod(axis.size for axis in group) < size:
                group.append(left.pop(0))
            if math.prod(axis.size for axis in group) != size:
                return None
            groups.append(tuple(group))
        return (*groups[:-1], groups[-1] + tuple(left)) if groups else ()


def layout(x: Tensor) -> tuple[tuple[int, ...], bool]:
    """The shape as stored, and whether it is used transposed."""
    transposed = x.ndim > 1 and not x.is_contiguous() and x.mT.is_contiguous()
    return tuple((x.mT if transposed else x).shape), transposed


def source(text: str, x: Tensor) -> Term:
    axes = tuple((Axis(f"{text}.shape[{index}]", size),) for index, size in enumerate(x.shape))
    return Term(text, axes, torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=META))


def call(method: str, arguments: Sequence[object]) -> str:
    return f".{method}({', '.join(map(str, arguments))})"


def is_attribute(name: str) -> bool:
    return (
        name.isidentifier()
        and not keyword.iskeyword(name)
        and not name.startswith("__")
        and unicodedata.normalize("NFKC", name) == name
    )


def member(key: str, lists: Container[str] = ()) -> str:
    """The expression for a key of the state dict, or for the start of one. `lists` are the modules to index."""
    text, names = "self", key.split(".") if key else []
    for depth, name in enumerate(names):
        if name.isdecimal() and ".".join(names[:depth]) in lists:
            text = f"{text}[{int(name)}]"
        else:
            text = f"{text}.{name}" if is_attribute(name) else f"getattr({text}, {name!r})"
    return text


def as_columns(merged: tuple[Axis, ...]) -> tuple[Axis, ...]:
    return tuple(axis._replace(column=True) for axis in merged)


def product(a: Term, b: Term) -> Term:
    """a @ b, as torch.matmul means it."""
    stacks = [term.axes[:-2] for term in (a, b)]
    rank = max(map(len, stacks))
    pairs = zip(*(((),) * (rank - len(stack)) + stack for stack in stacks), strict=True)
    stack = tuple(max(pair, key=lambda merged: (math.prod(x.size for x in merged), len(merged))) for pair in pairs)
    axes = stack + a.axes[-2:-1] + ((as_columns(b.axes[-1]),) if len(b.axes) > 1 else ())
    return Term("", axes, a.tensor @ b.tensor, (a, b))


def subscripts(equation: str, ranks: Sequence[int]) -> tuple[str, str, str]:
    """A valid equation of two operands with its result written out, and with a digit or mark for each `...` axis."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    sides = inputs.split(",")
    counts = [rank - len(side.replace("...", "")) for side, rank in zip(sides, ranks, strict=True)]
    spare = (string.digits + string.punctuation)[: max(counts)]
    if not arrow:
        output = "..." + "".join(sorted(x for x in inputs if x.isalpha() and inputs.count(x) == 1))
    left, right = (side.replace("...", spare[len(spare) - count :]) for side, count in zip(sides, counts, strict=True))
    return left, right, output.replace("...", spare)


def summed_subscripts(ranks: Sequence[int], ours: Sequence[int], theirs: Sequence[int]) -> tuple[str, str, str]:
    """Of the einsum that means the same as tensordot."""
    left, right = string.ascii_lowercase[: ranks[0]], list(string.ascii_uppercase[: ranks[1]])
    for our, their in zip(ours, theirs, strict=True):
        right[their] = left[our]
    return left, "".join(right), "".join(x for x in (*left, *right) if (x in left) != (x in right))


def contraction(a: Term, b: Term, left: str, right: str, output: str) -> Term | None:
    """einsum as one product between views. None if it takes a diagonal, or sums over one operand alone."""
    if len(set(left)) < len(left) or len(set(right)) < len(right) or not set(left) ^ set(right) <= set(output):
        return None
    stack = [x for x in output if x in left and x in right]
    rows, columns = [x for x in output if x not in right], [x for x in output if x not in left]
    inner = [x for x in left if x not in output]
    if rows and columns and output.index(columns[0]) < output.index(rows[0]):
        return contraction(b, a, right, left, output)  # the result then comes out in its own order

    of_a, of_b = dict(zip(left, a.axes, strict=True)), dict(zip(right, b.axes, strict=True))
    if any(a.tensor.shape[left.index(x)] != b.tensor.shape[right.index(x)] for x in inner):
        return None
    a = a.permuted([left.index(x) for x in stack + rows + inner])
    b = b.permuted([right.index(x) for x in stack + inner + columns])
    if len(inner) == 1 and (len(rows) == len(columns) == 1 or (not stack and len(columns) <= 1)):
        result = product(a, b)
    else:

        def merge(axes: dict[str, tuple[Axis, ...]], *groups: list[str]) -> Axes:
            return tuple(sum((axes[x] for x in group), ()) for group in (*([x] for x in stack), *groups))

        result = product(a.reshaped(merge(of_a, rows, inner)), b.reshaped(merge(of_b, inner, columns)))
        result = result.reshaped((*result.axes[:-2], *(of_a[x] for x in rows), *(as_columns(of_b[x]) for x in columns)))
    return result.permuted([(stack + rows + columns).index(x) for x in output])
