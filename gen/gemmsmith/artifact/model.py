"""How a problem file's Model is built and called, so that ModelNew can be built and called alike."""

import ast
import re
from dataclasses import dataclass

INTERFACE = ("matmul", "which", "launches", "linear", "Linear")  # what a module may offer beside ModelNew


@dataclass(frozen=True)
class Method:
    signature: str  # such as "(self, x, scale=1)"
    fixed: dict[str, str]  # by argument, the only value that the kernels were made for


@dataclass(frozen=True)
class Model:
    """All but `file` is Python, one line each. It is spelled from what tracing saw, and never copied from the file."""

    file: str  # as the recorded command names it, so never an absolute path
    constructor: Method | None  # None where Model has none of its own
    setup: tuple[str, ...]  # the statements that create and fill the weights, in Model's order
    forward: Method
    operands: tuple[str, ...]  # A, B and the bias if there is one, such as ("x", "self.linear.weight.mT")
    result_views: str  # what follows the product, such as ".permute(1, 0, 2)"
    taken_names: tuple[str, ...]  # the file's globals that an export would otherwise define too

    def __post_init__(self) -> None:
        lines = [*self.setup, *self.operands, f"result{self.result_views}"]
        for method in filter(None, (self.constructor, self.forward)):
            lines += [f"def method{method.signature}: ...", *method.fixed, *method.fixed.values()]
        for line in lines:
            if not is_python_line(line):
                raise ValueError(f"model cannot hold {line[:40]!r}")
        if not self.file.isprintable() or len(self.operands) not in (2, 3):
            raise ValueError("model needs a printable file name, and two or three operands")

    @property
    def linears(self) -> list[str]:
        """The nn.Linear layers that hold an operand, such as "self.linear"."""
        owners = (re.match(r"(.+)\.(weight|bias)\b", operand) for operand in self.operands)
        made = [line for line in self.setup if "torch.nn.Linear(" in line]
        spelled = dict.fromkeys(owner[1] for owner in owners if owner)
        return [owner for owner in spelled if any(line.startswith(creations(owner)) for line in made)]


def creations(member: str) -> tuple[str, str]:
    """How a statement that sets `member` starts: it is spelled self.name, or getattr(self, '0')."""
    return f"{member} = ", f"s{member[1:-1]}, "


def is_python_line(text: str) -> bool:
    try:
        return text.isprintable() and len(ast.parse(text).body) == 1
    except SyntaxError:
        return False
