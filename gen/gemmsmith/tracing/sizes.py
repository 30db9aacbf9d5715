"""The sizes that a function reads, as torch's symbolic integers, so that what it does with them holds at others.

Operators run on plain meta tensors and never see a symbol. So all guards come from the function's own Python, and
a size of 1, or one that happens to equal another, is as free as any.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from gemmsmith.tracing.calls import Formula, Value

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
ALWAYS = "torch.sym_float({0}) >= 0.0"  # what a root asks of a size


class Sizes:
    def __init__(self) -> None:
        self.environment = ShapeEnv()
        self.values: dict[str, Value] = {}
        self.guards_seen = 0

    def symbol(self, size: Value) -> Any:
        source = ConstantSource(f"size_{len(self.values)}")
        symbol: Any = self.environment.create_unspecified_symint_and_symbol(size.example, source, DimDynamic.DYNAMIC)
        self.values[str(symbol)] = size
        self.environment.constrain_symbol_range(symbol.node.expr, 0, 2**62)
        return symbol

    def formula(self, number: Any) -> Formula:
        return self.spelled(number.node.expr, number.node.hint)

    def new_guards(self) -> Iterator[Formula]:
        guards, self.guards_seen = self.environment.guards[self.guards_seen :], len(self.environment.guards)
        formulas = (self.spelled(guard.expr, True) for guard in guards)
        return (formula for formula in formulas if formula.template != ALWAYS)

    def spelled(self, expression: Any, example: Any) -> Formula:
        text = re.sub(r"(\d\.\d+?)0+\b", r"\1", PythonPrinter().doprint(expression))
        names = list(dict.fromkeys(re.findall(r"\bs\d+\b", text)))
        template = re.sub(r"\bs\d+\b", lambda name: f"{{{names.index(name[0])}}}", text)
        return Formula(template, tuple(self.values[name] for name in names), example)
