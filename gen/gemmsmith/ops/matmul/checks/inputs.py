"""The kinds of input of the accuracy contract. Each one breaks a shortcut that a kernel could take.

Operands are drawn as lines (rows of A, columns of B) and in pieces, so that no temporary is as large as they are.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gemmsmith.ops.matmul.spec import KernelSpec

PIECE_ELEMENTS = 1 << 22


def pieces(x: Tensor) -> Iterator[tuple[slice, ...]]:
    """Indices that cover a stack of matrices in parts of a bounded size, whole rows where they fit."""
    room, steps = max(PIECE_ELEMENTS, x.numel() // 64), []
    for size in reversed(x.shape):
        steps.append(min(size, room))
        room = max(1, room // size)
    spans = (
        [slice(at, at + step) for at in range(0, size, step)] for size, step in zip(x.shape, steps[::-1], strict=True)
    )
    return itertools.product(*spans)


def octaves(span: int, uniform: Tensor) -> Tensor:
    return torch.exp2(((uniform * 2 - 1) * span).round())


@dataclass
class Draw:
    """One piece of an operand."""

    generator: torch.Generator
    shape: torch.Size
    line: Tensor  # a column of line numbers
    term: Tensor  # a row of places along k
    lines: int
    k: int

    def normal(self) -> Tensor:
        return torch.randn(self.shape, generator=self.generator, device=self.generator.device)

    def uniform(self) -> Tensor:
        return torch.rand(self.shape, generator=self.generator, device=self.generator.device)

    def wide(self, span: int) -> Tensor:
        return self.normal() * octaves(span, self.uniform())

    def softmax(self, sharpness: float) -> Tensor:
        return (self.normal() * sharpness).softmax(-1)

    def by(self, index: Tensor) -> Tensor:
        """Uniform numbers that depend on the index alone, and so agree between pieces and operands."""
        mixed = (index + self.generator.initial_seed() % 9973) * 2654435761 % (1 << 31)
        return ((mixed ^ mixed >> 15) * 1103515245 % (1 << 31) / (1 << 31)).float()

    def ramp(self, direction: int) -> Tensor:
        """Falls through 60 octaves, starting at another place in each line."""
        place = (self.line + self.term) % self.k
        return (self.by(place) + 1) * torch.exp2(direction * (30 - 60 * place / self.k).round())

    def planted(self, *entries: tuple[int, int, float]) -> Tensor:
        values = self.normal()
        for line, term, value in entries:
            values.masked_fill_((self.line == line) & (self.term == term), value)
        return values


Recipe = Callable[[Draw], Tensor]


@dataclass(frozen=True)
class InputKind:
    name: str
    a: Recipe
    b: Recipe = Draw.normal
    dtypes: tuple[str, ...] = ("float32", "bfloat16", "float16")  # those whose range holds it
    mild_b: bool = False  # any dtype holds B


def non_finite_a(d: Draw) -> Tensor:
    return d.planted((0, 0, torch.inf), (d.lines // 2, d.k // 2, torch.nan), (d.lines - 1, d.k - 1, -torch.inf))


def non_finite_b(d: Draw) -> Tensor:
    return d.planted((d.lines // 2, 0, 0.0), (d.lines - 1, d.k // 3, torch.inf))


def both(name: str, recipe: Recipe, dtypes: tuple[str, ...] = InputKind.dtypes) -> InputKind:
    return InputKind(name, recipe, recipe, dtypes)


WIDE = ("float32", "bfloat16")
NORMAL = both("normal", Draw.normal)
NON_FINITE = InputKind("non-finite", non_finite_a, non_finite_b)
INPUT_KINDS = (
    NORMAL,
    both("uniform", Draw.uniform),  # truncating accumulators drift on one-signed sums
    InputKind("constant", lambda d: d.uniform().fill_(0.1), lambda d: d.uniform().fill_(0.7)),
    InputKind("relu", lambda d: d.normal().relu(), lambda d: d.normal() * 0.02),
    InputKind("softmax", lambda d: d.softmax(8)),
    InputKind("peaked positive", lambda d: d.softmax(4), Draw.uniform),  # one big term truncates those after it
    InputKind("dominant column", lambda d: d.uniform() * torch.where(d.term == 0, 1e4, 1.0), Draw.uniform),
    InputKind("padded rows", lambda d: d.normal() * (d.by(d.line) < 0.5), lambda d: d.softmax(8)),
    InputKind(
        "cross-entropy",
        lambda d: d.softmax(5) - (d.term == (d.by(d.line) * d.k).long()).float(),
        lambda d: d.normal() * 0.02,
    ),
    InputKind("gradients", lambda d: d.normal() * torch.exp(d.normal() * 3) * 1e-9, dtypes=WIDE, mild_b=True),
    InputKind("outlier channels", lambda d: d.normal() * torch.where(d.by(d.term) < 0.01, 1e3, 1.0)),
    InputKind("huge times small", lambda d: d.normal() * 1e30, lambda d: d.normal() * 1e-25, WIDE),
    both("scaled lines", lambda d: d.normal() * octaves(50, d.by(d.line)), WIDE),
    InputKind(  # cancels exactly in the product, but no scale for a line can hold it
        "scaled inner",
        lambda d: d.uniform() * octaves(40, d.by(d.term)),
        lambda d: d.uniform() / octaves(40, d.by(d.term)),
        WIDE,
    ),
    InputKind("rotated ramp", lambda d: d.ramp(1), lambda d: d.ramp(-1), WIDE),  # nor can a scale along k
    both("wide entries", lambda d: d.wide(40), WIDE),
    InputKind("subnormal", lambda d: d.normal() * 1e-40, lambda d: d.normal() * 1e30, ("float32",)),
    both("sparse", lambda d: d.normal() * (d.uniform() < 0.01)),
    InputKind("triangular", lambda d: d.uniform() * (d.term >= d.line), lambda d: d.uniform() * (d.term <= d.line)),
    InputKind("selection", lambda d: d.wide(30), lambda d: (d.term == d.line).float(), WIDE, mild_b=True),
    both("integers", lambda d: (d.normal() * 8).round()),
    NON_FINITE,
)
# Those whose error depends most on how long a sum is, and on how it is cut up.
DRIFTING = tuple(
    one for one in INPUT_KINDS if one.name in ("uniform", "constant", "peaked positive", "dominant column")
)
# Those that send outputs to be repaired: many, and a few.
REPAIRED = tuple(one for one in INPUT_KINDS if one.name in ("wide entries", "non-finite"))
# Mostly positive, so that their sums soon outgrow 16 bits.
SMALL_INTEGERS = both("small integers", lambda d: (8 - 17 * d.uniform() ** 2).ceil().clamp(-8, 8))
# Sums of about 1.5 in size, in whole sixteenths.
SIXTEENTHS = both("sixteenths", lambda d: d.normal().sign() * (d.uniform() < 24 / d.k**0.5) / 4)


def kinds_for(spec: KernelSpec) -> list[InputKind]:
    """Those that its formats can hold. Beside a float16 operand, the float32 one takes the wide values."""
    if not spec.scaled:
        return [one for one in INPUT_KINDS if spec.dtype in one.dtypes]
    if "float16" not in spec.formats:
        return list(INPUT_KINDS)
    lopsided = [one for one in INPUT_KINDS if one.mild_b and spec.result.format != "float16"]
    if spec.a.format == "float16":
        lopsided = [replace(one, a=one.b, b=one.a) for one in lopsided]
    return [one for one in INPUT_KINDS if "float16" in one.dtypes] + lopsided


def fill(lines: Tensor, recipe: Recipe, generator: torch.Generator) -> None:
    """Draws a stack of (lines, k) matrices in place. Real and imaginary parts are each drawn."""
    if lines.is_complex():
        fill(lines.real, recipe, generator)
        return fill(lines.imag, recipe, generator)
    _, count, k = lines.shape
    for index in pieces(lines):
        piece = lines[index]
        line, term = (torch.arange(piece.shape[axis], device=lines.device) + index[axis].start for axis in (1, 2))
        piece.copy_(recipe(Draw(generator, piece.shape, line[:, None], term[None, :], count, k)))
