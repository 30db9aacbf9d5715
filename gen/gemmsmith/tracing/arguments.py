"""The arguments of a Model's two methods, as ModelNew spells them."""

import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from gemmsmith.errors import InputError

RESERVED = {"self", "torch", "super", "getattr", "setattr", "ValueError"}
RESERVED |= {"_product", "_layer", "_on_gpu", "_check_plain"}


def is_literal(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(is_literal, value))
    if type(value) is dict:
        return is_literal(list(value.items()))
    return type(value) in (type(None), bool, int, str, torch.dtype) or (type(value) is float and math.isfinite(value))


def literal(name: str, value: Any) -> str:
    if not is_literal(value):
        raise InputError(
            f"Model's argument {name} is of type {type(value).__name__}, which ModelNew cannot spell: "
            "use numbers, strings, None, dtypes, or lists of them"
        )
    return repr(value)


class Arguments:
    """One call of a method. Its leaves are its single values, each by the expression that names it."""

    def __init__(self, method: Callable[..., Any], values: Iterable[Any]) -> None:
        """`method` is a plain function, whose first parameter is the module."""
        signature = inspect.signature(method)
        self.bound = signature.bind(None, *values)
        self.bound.apply_defaults()
        self.parameters = list(signature.parameters.values())
        if self.parameters[0].kind is inspect.Parameter.VAR_POSITIONAL:
            raise InputError("Model's methods must name their first parameter: remove what wraps them")
        self.parameters.pop(0)
        self.leaves: dict[str, Any] = {}
        for parameter in self.parameters:
            if parameter.name in RESERVED:
                raise InputError(
                    f"Model has an argument called {parameter.name}, a name that ModelNew needs: rename it"
                )
            walk(parameter.name, self.bound.arguments[parameter.name], self.leaves.setdefault)

    def signature(self) -> str:
        """Without annotations, which may name anything in the file."""
        for parameter in self.parameters:
            if parameter.default is not parameter.empty:
                literal(parameter.name, parameter.default)
        bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in self.parameters])
        return f"(self, {str(bare)[1:]}" if self.parameters else "(self)"

    def call(self, function: Callable[..., Any], changes: dict[str, Any]) -> Any:
        """Calls `function`, which takes no module, with some leaves changed."""
        values = {name: walk(name, value, changes.get) for name, value in self.bound.arguments.items()}
        changed = inspect.BoundArguments(self.bound.signature, values)
        return function(*changed.args[1:], **changed.kwargs)


def walk(name: str, value: Any, visit: Callable[[str, Any], Any]) -> Any:
    """`value` with each leaf replaced by what `visit` makes of it."""
    if type(value) in (list, tuple) and value:
        return type(value)(walk(f"{name}[{index}]", item, visit) for index, item in enumerate(value))
    return visit(name, value)
