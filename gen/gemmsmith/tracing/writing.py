"""Calls as lines of Python."""

import itertools
import math
import numbers
import re
from collections.abc import Collection, Sequence
from typing import Any

import torch

from gemmsmith.errors import InputError
from gemmsmith.tracing.calls import (
    CHECK,
    DEVICE,
    LAYER,
    PRODUCT,
    RANK,
    RETURN,
    SIZE,
    Call,
    Formula,
    Value,
    is_transpose,
    values_in,
)

SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "truediv": "/", "floordiv": "//", "mod": "%"}
SIGNS |= {"matmul": "@", "and": "&", "or": "|", "xor": "^", "eq": "==", "ne": "!="}
SIGNS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def constant(x: Any) -> str:
    if x is None or isinstance(x, bool | torch.dtype | torch.memory_format | torch.layout | range) or type(x) is str:
        return repr(x)
    if isinstance(x, numbers.Integral):
        return repr(int(x))
    if isinstance(x, numbers.Real):
        return repr(float(x)) if math.isfinite(x) else f'float("{float(x)}")'
    if isinstance(x, torch.device):
        return repr(str(x))
    if x is ...:
        return "..."
    raise InputError(f"a {type(x).__name__} is given to torch or returned, and has no spelling")


def needed(calls: Sequence[Call]) -> list[Call]:
    """Without the sizes and transposes that nothing reads, and with each check once."""
    read: set[Value] = set()
    kept: list[Call] = []
    for call in reversed(calls):
        if call.result in read if call.name == SIZE or is_transpose(call) else True:
            read.update(call.reads)
            kept.insert(0, call)
    firsts = {(call.name, call.args): call for call in reversed(kept) if call.name in (RANK, CHECK)}
    return [call for call in kept if call.name not in (RANK, CHECK) or firsts[call.name, call.args] is call]


class Writer:
    """A name is used again once its value is no longer needed, which also frees that tensor."""

    def __init__(self, calls: Sequence[Call], taken: Collection[str], device: str) -> None:
        self.calls, self.taken, self.device = needed(calls), taken, device
        self.last_reader = {value: call for call in self.calls for value in call.reads}
        self.names: dict[Value, str] = {}
        self.inlined: dict[Value, Call] = {}
        changed = {value for call in self.calls for value in call.written}
        for call in self.calls:
            if is_transpose(call) and call.with_grad and call.args[0].text and call.args[0] not in changed:
                self.inlined[call.result] = call

    def spell(self, x: Any) -> str:
        if isinstance(x, Value):
            return x.text or (self.expression(self.inlined[x]) if x in self.inlined else self.names[x])
        if isinstance(x, Formula):
            return self.device if x is DEVICE else x.template.format(*map(self.spell, x.values))
        if isinstance(x, tuple):
            return f"({', '.join(map(self.spell, x))}{',' * (len(x) == 1)})"
        if isinstance(x, list):
            return f"[{', '.join(map(self.spell, x))}]"
        if isinstance(x, dict):
            return "{" + ", ".join(f"{constant(key)}: {self.spell(item)}" for key, item in x.items()) + "}"
        return f"slice{self.spell((x.start, x.stop, x.step))}" if isinstance(x, slice) else constant(x)

    def operand(self, x: Any) -> str:
        text = self.spell(x)
        return text if isinstance(x, Value) or re.fullmatch(r"[\w.]+", text) else f"({text})"

    def index(self, x: Any) -> str:
        if isinstance(x, slice):
            ends = ("" if end is None else self.spell(end) for end in (x.start, x.stop, x.step))
            return ":".join(ends).removesuffix(":")
        if isinstance(x, tuple) and len(x) > 1:
            return ", ".join(self.spell(item) if isinstance(item, tuple) else self.index(item) for item in x)
        return self.spell(x)

    def expression(self, call: Call) -> str:
        name, args = call.name.replace("torch.functional.", "torch."), call.args
        if name == SIZE:
            return f"{self.spell(args[0])}.size({args[1]})"
        if name == LAYER:
            name, args = self.spell(args[0]), args[1:]
        elif name.startswith("torch.Tensor."):
            method, operator = name.split(".")[2], call.operator
            if method == "__getitem__":
                return f"{self.spell(args[0])}[{self.index(args[1])}]"
            if method == "__setitem__":
                return f"{self.spell(args[0])}[{self.index(args[1])}] = {self.spell(args[2])}"
            if len(args) == 2 and not call.kwargs and not call.written:
                if operator in SIGNS:
                    return f" {SIGNS[operator]} ".join(map(self.operand, args))
                if method.startswith("__r") and operator[1:] in SIGNS:
                    return f" {SIGNS[operator[1:]]} ".join(map(self.operand, args[::-1]))
            name, args = f"{self.spell(args[0])}.{method}", args[1:]
            if call.name.endswith(".__get__"):
                return name
        keywords = (f"{key}={self.spell(x)}" for key, x in call.kwargs.items())
        return f"{'torch.matmul' if name == PRODUCT else name}({', '.join([*map(self.spell, args), *keywords])})"

    def target(self, result: Any) -> str:
        if isinstance(result, tuple | list):
            return f"({', '.join(map(self.target, result))}{',' * (len(result) == 1)})"
        if not isinstance(result, Value) or result not in self.last_reader:
            return "_"
        stem, held = "n" if isinstance(result.example, int) else "y", {*self.taken, *self.names.values()}
        self.names[result] = next(name for count in itertools.count() if (name := f"{stem}{count or ''}") not in held)
        return self.names[result]

    def statement(self, call: Call) -> str:
        first = call.args[0] if call.args else None
        if call.name == RANK:
            text = f"{self.spell(first)}.ndim == {call.args[0].example.ndim}"
        else:
            text = self.spell(first) if call.name in (CHECK, RETURN) else self.expression(call)
        for value in call.reads:
            if self.last_reader[value] is call:
                self.names.pop(value, None)
        if call.name in (RANK, CHECK):
            return f"_require({text}, {self.explained(call)!r})"
        if call.name == RETURN:
            return f"return {text}"
        target = self.target(call.result)
        if target.startswith("(") and not target.endswith(",)"):
            target = target[1:-1]
        return text if target == "_" else f"{target} = {text}"

    def explained(self, check: Call) -> str:
        """In terms of the tensors that the caller knows, as far as possible."""

        def origin(value: Value) -> str:
            if value.call and value.call.name == SIZE:
                return f"{origin(value.call.args[0])}.size({value.call.args[1]})"
            if value.call and is_transpose(value.call):
                return f"{origin(value.call.args[0])}.mT"
            if value.call and value.call.name == LAYER:
                return f"{self.spell(value.call.args[0])}(...)"
            return value.text or f"{value.call.operator if value.call else ''}(...)"

        (what,) = check.args
        if check.name == RANK:
            return f"{origin(what)}.ndim == {what.example.ndim}"
        text: str = what.template.format(*map(origin, what.values))
        return text

    def lines(self) -> list[str]:
        lines: list[str] = []
        shown = [call for call in self.calls if not any(value in self.inlined for value in values_in(call.result))]
        for with_grad, calls in itertools.groupby(shown, lambda call: call.with_grad):
            lines += ["with torch.no_grad():"] * (not with_grad)
            lines += ["    " * (not with_grad) + self.statement(call) for call in calls]
        returned = lines[-1].removeprefix("return ")
        if len(lines) > 1 and lines[-2].startswith(f"{returned} = "):
            lines[-2:] = [lines[-2].replace(f"{returned} =", "return", 1)]
        return lines


def spell(x: Any) -> str:
    """Constants and Formulas of no values, alone or in lists."""
    return Writer((), (), "").spell(x)
