"""A user's function or Model as products, each with the chain that it takes, and the torch code around them."""

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gemmsmith.protocol.operator import BaseProblem


@dataclass(frozen=True)
class Part:
    """One tuned product. Places that pose the same problem share it."""

    name: str  # of its folder, and of its module in the program's code: product_1
    problem: BaseProblem
    fused: tuple[str, ...]  # the operators that its kernel does, in torch's names
    calls: int = 1  # in one run of the program


@dataclass(frozen=True)
class Program:
    """`code` and `reference` are Python, spelled from what tracing saw. Both may use `torch`."""

    origin: str  # the problem file as the recorded command names it, or the function's name
    parts: tuple[Part, ...]
    left: tuple[str, ...]  # the operators that run on torch, without mere views
    # Defines ModelNew, fused and bind. It calls product_1.matmul, .layer or .gated, and uses `_Guards` and `_public`.
    code: str
    reference: str  # defines Model, get_init_inputs and get_inputs: the same on torch alone, at the tuned sizes


def arguments_for(function: Callable[..., Any], values: Any) -> tuple[list[Any], dict[str, Any]]:
    """Of what get_inputs or get_init_inputs returns: a list, a dict, or [arguments, keywords]. Raises TypeError."""
    bind = inspect.signature(function).bind
    pair = [[], values] if isinstance(values, dict) else values
    if len(pair) == 2 and isinstance(pair[0], list | tuple) and isinstance(pair[1], dict):
        with contextlib.suppress(*[TypeError] * (pair is values)):
            bind(*pair[0], **pair[1])
            return list(pair[0]), pair[1]
    bind(*values)
    return list(values), {}
