"""Elementwise work as straight-line code. It comes from users' functions and from manifests, and is written into
sources, so every name and literal is checked here."""

import re
from dataclasses import dataclass

from gemmsmith.ops.matmul.pointwise import INSTRUCTIONS, OPERATORS, arity
from gemmsmith.ops.matmul.runtime.convention import MOST_OPERANDS

DTYPES = ("float32", "float16", "bfloat16", "bool")
MOST_STEPS = 2000
NAME = r"[a-z]+[0-9]*"
NUMBER = r"-?(?:inf|nan|[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?)"
ARGUMENT = re.compile(rf'(?:[a-z_]+=)?(?:{NAME}|{NUMBER}|None|True|False|"[a-z]+"|torch\.(?:{"|".join(DTYPES)}))')


@dataclass(frozen=True)
class EpilogueInput:
    """An operand of an epilogue, stored densely."""

    axes: str  # along which of C's it varies: "" for a scalar, "m" or "n" for one value a row or column, up to "bmn"
    dtype: str = "float32"

    def __post_init__(self) -> None:
        if not re.fullmatch("b?m?n?", self.axes) or self.dtype not in DTYPES:
            raise ValueError(f"an operand cannot have axes {self.axes[:40]!r} and dtype {self.dtype[:40]!r}")


@dataclass(frozen=True)
class Step:
    name: str
    operator: str
    arguments: tuple[str, ...]  # names and literals, as Python spells them

    def __post_init__(self) -> None:
        words = re.fullmatch(NAME, self.name) and re.fullmatch(r"\w+(\.\w+)?", self.operator, re.ASCII)
        if not (words and all(map(ARGUMENT.fullmatch, self.arguments))):
            raise ValueError(f"a step cannot be {str(self)[:80]!r}")

    def __str__(self) -> str:
        return f"{self.name} = {self.operator}({', '.join(self.arguments)})"


@dataclass(frozen=True)
class Graph:
    """It may read the sums `x` (of a pair, `x` and `u`) and the operands `p0`, `p1` and so on. A derivative may also
    read the result `y` and its gradient `grad`."""

    steps: tuple[Step, ...]
    outputs: tuple[str, ...]  # names, or numbers

    def __post_init__(self) -> None:
        if len(self.steps) > MOST_STEPS or not all(re.fullmatch(f"{NAME}|{NUMBER}", name) for name in self.outputs):
            raise ValueError(f"a graph has at most {MOST_STEPS} steps, and its outputs are names")

    def needs(self, *outputs: str) -> set[str]:
        """The names and numbers that these are worked out from, themselves included."""
        needed = set(outputs)
        for step in reversed(self.steps):
            needed.update(step.arguments if step.name in needed else ())
        return needed

    def reads(self, name: str) -> bool:
        return name in self.needs(*self.outputs)

    @property
    def instructions(self) -> int:
        return sum(INSTRUCTIONS.get(step.operator, 1) for step in self.steps)


@dataclass(frozen=True)
class Chain:
    """All that follows a product and its bias."""

    written: Graph  # in torch.ops.aten, as the user's function ran it
    forward: Graph  # the same in OPERATORS
    backward: Graph  # likewise: the gradients of the sums, then of each operand, element by element
    operands: tuple[EpilogueInput, ...] = ()
    paired: bool = False  # it takes two neighbouring columns of sums, so C has half of B's columns

    def __post_init__(self) -> None:
        if len(self.operands) > MOST_OPERANDS:
            raise ValueError(f"a chain takes at most {MOST_OPERANDS} operands")
        for step in (*self.forward.steps, *self.backward.steps):
            if step.operator not in OPERATORS or arity(step.operator) != len(step.arguments):
                raise ValueError(f"a kernel cannot do {str(step)[:80]}")
        if [len(graph.outputs) for graph in (self.written, self.forward, self.backward)] != [1, 1, len(self.inputs)]:
            raise ValueError("a chain has one result, and a gradient for each input")

    @property
    def kept(self) -> str | None:
        """What the derivative needs of the forward pass."""
        return "sums" if any(map(self.backward.reads, self.sums)) else "result" if self.backward.reads("y") else None

    @property
    def sums(self) -> tuple[str, ...]:
        return ("x", "u")[: 1 + self.paired]

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*self.sums, *(f"p{index}" for index in range(len(self.operands))))

    @property
    def needs(self) -> tuple[tuple[str | int, ...] | None, ...]:
        """As runtime.Activation's."""
        words: dict[str, str | int] = {"x": "sums", "u": "sums", "y": "result"}
        words.update((f"p{index}", index) for index in range(len(self.operands)))
        return tuple(
            None if set(names) == {"0"} else tuple({words[x]: 0 for x in words if x in self.backward.needs(*names)})
            for names in self.gradients
        )

    @property
    def gradients(self) -> list[tuple[str, ...]]:
        """Their names: those for the sums together, and then each operand's."""
        outputs, count = self.backward.outputs, len(self.sums)
        return [outputs[:count], *((name,) for name in outputs[count:])]

    def repeats(self, dtype: str) -> tuple[int, ...]:
        """As runtime.Derivative's `same_as`, for a product in `dtype`."""
        keys = list(zip(self.gradients, (dtype, *(operand.dtype for operand in self.operands)), strict=True))
        return tuple(-1 if key == (("grad",), dtype) else keys.index(key) for key in keys)

    def __str__(self) -> str:
        return ", ".join(step.operator.partition(".")[0] for step in self.written.steps)
