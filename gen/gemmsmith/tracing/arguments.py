"""The arguments of a Model's two methods, as ModelNew spells them."""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from gemmsmith.errors import InputError

RESERVED = {"self", "torch", "super", "getattr", "setattr", "ValueError"}
RESERVED |= {"_product", "_layer", "_on_gpu", "_check_plain", "len"}
RESERVED_IN_PROGRAMS = r"_|_require|_bound|fused|ModelNew|RuntimeError|product_\d+|math|float|slice|range"


def is_reserved(name: str) -> bool:
    return name in RESERVED or bool(re.fullmatch(RESERVED_IN_PROGRAMS, name))


def is_literal(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(is_literal, value))
    if type(value) is dict:
        return is_literal(list(value.items()))
    return type(value) in (type(None), bool, int, str, torch.dtype) or (type(value) is float and math.isfinite(value))


def literal(name: str, value: Any) -> str:
    if not is_literal(value):
        raise InputError(
            f"the argument {name} is of type {type(value).__name__}, which ModelNew cannot spell: "
            "use numbers, strings, None, dtypes, or lists of them"
        )
    return repr(value)


class Arguments:
    """One call of a method. Its leaves are its single values, each by the expression that names it."""

    def __init__(self, signature: inspect.Signature, values: Iterable[Any]) -> None:
        """The first parameter is the module."""
        self.bound = signature.bind(None, *values)
        self.given = list(self.bound.arguments)[1:]
        self.bound.apply_defaults()
        self.parameters = list(signature.parameters.values())
        if self.parameters[0].kind is inspect.Parameter.VAR_POSITIONAL:
            raise InputError("Model's methods must name their first parameter: remove what wraps them")
        self.parameters.pop(0)
        self.leaves: dict[str, Any] = {}
        self.lengths: dict[str, str] = {}  # of the lists among them, such as {"len(sizes)": "3"}
        for parameter in self.parameters:
            if parameter.name in RESERVED:
                raise InputError(
                    f"Model has an argument called {parameter.name}, a name that ModelNew needs: rename it"
                )
            walk(parameter.name, self.bound.arguments[parameter.name], self.leaves.setdefault, self.lengths)

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: x for name, x in self.leaves.items() if isinstance(x, torch.Tensor)}

    def others(self) -> dict[str, str]:
        return {name: literal(name, x) for name, x in self.leaves.items() if name not in self.tensors}

    def signature(self) -> str:
        """Without annotations, which may name anything in the file."""
        for parameter in self.parameters:
            if parameter.default is not parameter.empty:
                literal(parameter.name, parameter.default)
        bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in self.parameters])
        return f"(self, {str(bare)[1:]}" if self.parameters else "(self)"

    def passed_on(self) -> str:
        """The arguments of a call that hands every parameter to a function of the same signature."""
        forms = {"VAR_POSITIONAL": "*{0}", "KEYWORD_ONLY": "{0}={0}", "VAR_KEYWORD": "**{0}"}
        return ", ".join(forms.get(parameter.kind.name, "{0}").format(parameter.name) for parameter in self.parameters)

    def spelled_values(self, changes: Mapping[str, Any] = {}) -> str:
        """The list that was given, with some leaves changed."""
        values = {name: walk(name, self.bound.arguments[name], changes.get, {}) for name in self.given}
        return repr(
            list(
                inspect.BoundArguments(self.bound.signature, {next(iter(self.bound.arguments)): None} | values).args[1:]
            )
        )

    def call(self, function: Callable[..., Any], changes: dict[str, Any]) -> Any:
        """Calls `function`, which takes no module, with some leaves changed."""
        values = {name: walk(name, value, changes.get, {}) for name, value in self.bound.arguments.items()}
        changed = inspect.BoundArguments(self.bound.signature, values)
        return function(*changed.args[1:], **changed.kwargs)


def walk(name: str, value: Any, visit: Callable[[str, Any], Any], lengths: dict[str, str]) -> Any:
    """`value` with each leaf replaced by what `visit` makes of it."""
    if type(value) in (list, tuple) and value:
        lengths[f"len({name})"] = str(len(value))
        return type(value)(walk(f"{name}[{index}]", item, visit, lengths) for index, item in enumerate(value))
    if type(value) is dict and value and is_literal(list(value)):
        lengths[f"len({name})"] = str(len(value))
        return {key: walk(f"{name}[{key!r}]", item, visit, lengths) for key, item in value.items()}
    return visit(name, value)
