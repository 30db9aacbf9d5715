"""A user's function or Model as tuned parts, such as products with their chains, and the torch code around them."""

import contextlib
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from gemmsmith.errors import InputError
from gemmsmith.protocol.operator import BaseProblem
from gemmsmith.targets.device import Device


@dataclass(frozen=True)
class Part:
    """One tuned problem. Places that pose the same problem share it."""

    name: str  # of its folder, and of its module in the program's code: product_1, attention_1
    problem: BaseProblem
    fused: tuple[str, ...]  # the operators that its kernel does, in torch's names
    calls: int = 1  # in one run of the program
    # torch's function with the same arguments as the problem's, which stands in on a device that has no kernels for it.
    on_torch: str = field(default="", repr=False)

    @property
    def noun(self) -> str:
        return self.name.rpartition("_")[0]


def in_order(parts: Iterable[Part]) -> tuple[Part, ...]:
    """By number, and first those that every folder of the program has."""
    return tuple(sorted(parts, key=lambda part: (bool(part.on_torch), part.noun, len(part.name), part.name)))


@dataclass(frozen=True)
class Program:
    """`code` and `reference` are Python, spelled from what tracing saw. Both may use `torch`."""

    origin: str  # the problem file as the recorded command names it, or the function's name
    parts: tuple[Part, ...]
    left: tuple[str, ...]  # the operators that run on torch, without mere views. Some say why, in brackets
    # Defines ModelNew, fused and bind. It calls its parts, as in product_1.layer, and uses `_Guards` and `_public`.
    code: str
    reference: str  # defines Model, get_init_inputs and get_inputs: the same on torch alone, at the tuned sizes
    # The parts that `on` has left to torch, and why. Like `on_torch`, it stays out of the digest in a folder's name.
    declined: tuple[tuple[Part, str], ...] = field(default=(), repr=False)

    def on(self, device: Device) -> "Program":
        """Without the parts that this device has no kernels for, if torch can stand in for them."""
        declined = {}
        for part in (part for part in self.parts if part.on_torch):
            try:
                part.problem.check_device(device)
            except InputError as error:
                declined[part] = str(error)
        if not (parts := tuple(part for part in self.parts if part not in declined)):
            raise InputError(f"{self.origin} holds nothing to generate: {declined[self.parts[0]]}")
        return replace(self, parts=parts, declined=(*self.declined, *declined.items()))

    @property
    def all_left(self) -> list[str]:
        declined = (f"{name} ({reason})" for part, reason in self.declined for name in part.fused)
        return [*self.left, *dict.fromkeys(declined)]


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
