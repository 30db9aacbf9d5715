"""Holds a traced function to what it read when it was traced, such as a layer's temperature or its lack of a bias."""

import dis
import enum
import functools
import hashlib
import math
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

PYTHON = f"in Python {sys.version_info.major}.{sys.version_info.minor}"
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = [getattr(torch.nn.modules.module, f"_global{name}") for name in HOOKS]


class ChangedError(ValueError, TypeError):
    """The original would now compute something else than what was saved."""


def changed(made_for: str, advice: str = "tune it again as it is now") -> ChangedError:
    return ChangedError(f"this module was made for {made_for}: {advice}")


def instructions_of(code: types.CodeType) -> Iterator[object]:
    """What a function does, without its place in a file or the scope of its variables."""
    instructions = list(dis.get_instructions(code))
    targets = [one.offset for one in instructions if one.is_jump_target]
    for one in instructions:
        if one.is_jump_target:
            yield "target"
        if isinstance(one.argval, types.CodeType):
            yield from instructions_of(one.argval)
        elif one.opcode in dis.hasjrel:
            yield one.opname, targets.index(one.argval)
        elif re.match("LOAD_(?!CLOSURE)|STORE_|CALL|BINARY_|COMPARE_|UNARY_|IS_|CONTAINS_|KW_|RETURN_", one.opname):
            yield describe(one.argval) if one.arg is not None else one.opname


@functools.lru_cache(maxsize=1024)
def digest_of(code: types.CodeType) -> str:
    return hashlib.sha256(repr(list(instructions_of(code))).encode()).hexdigest()[:8]


def describe(value: Any) -> str:
    """The same in every process. torch's own functions go by their names, so that torch can be upgraded."""
    if isinstance(value, types.CodeType):
        ours = value.co_filename.startswith(f"{torch.__path__[0]}/")
        return value.co_qualname if ours else f"{value.co_name} (code {digest_of(value)} {PYTHON})"
    if isinstance(value, type) and issubclass(value, torch.Tensor):
        return "Tensor"
    if isinstance(value, type | types.ModuleType | types.BuiltinFunctionType):
        return "None" if value is type(None) else value.__name__.removeprefix("Parametrized")
    if isinstance(value, tuple | frozenset):
        items = [describe(item) for item in value]
        return f"({', '.join(items if isinstance(value, tuple) else sorted(items))})"
    return str(value) if isinstance(value, enum.Enum) else repr(value)


def agree(now: str, then: str) -> bool:
    """Another Python compiles a function to other instructions, so there only its name counts."""
    return now == then or (PYTHON not in then and " (code " in then and now.split()[0] == then.split()[0])


def alike(now: Any, then: Any) -> bool:
    """Stricter than ==, which takes 2.0 for 2 and -0.0 for 0.0. A NaN is like a NaN."""
    if type(now) is not type(then):
        return False
    if type(now) is tuple:
        return len(now) == len(then) and all(alike(x, y) for x, y in zip(now, then, strict=True))
    if isinstance(now, float) and now == 0:
        return bool(then == 0) and math.copysign(1, now) == math.copysign(1, then)
    return bool(now == then or (now != now and then != then))


def is_being_called(layer: torch.nn.Module) -> bool:
    frame: Any = sys._getframe()
    while frame and not (frame.f_code.co_name == "_call_impl" and frame.f_locals.get("self") is layer):
        frame = frame.f_back
    return frame is not None


class Guards:
    """`assumed(original)` yields a name, its value now and the description of its value then, for all that was read."""

    def __init__(self, assumed: Callable[[Any], Iterator[tuple[str, Any, str]]]) -> None:
        self.assumed = assumed
        self.accepted: tuple[list[Any], list[Any]] = ([], [])  # the latest right values: an original's, a ModelNew's
        self.latest: Any = None
        self.several = False  # whether more than one original has been bound

    def check(self, original: Any, is_model_new: bool) -> None:
        accepted, eager = self.accepted[int(is_model_new)], not is_dynamo_compiling()
        for count, (_, value, _) in enumerate(self.assumed(original) if original is not None else ()):
            if count >= len(accepted) or not ((eager and value is accepted[count]) or alike(value, accepted[count])):
                return self.compare(original, accepted)
        return None

    def compare(self, original: Any, accepted: list[Any]) -> None:
        values = []
        for name, value, then in self.assumed(original):
            if not agree(now := describe(value), then):
                raise changed(f"{name}={then}, and it is now {now[:200]}")
            values.append(value)
        accepted[:] = values

    def check_call(self, layer: Any, forward: Callable[..., Any]) -> None:
        """A layer's own hooks run only if it is called, with `forward` in the place of its own."""
        if not is_dynamo_compiling() and isinstance(layer, torch.nn.Module):
            replaced = "forward" in vars(layer) and getattr(layer.forward, "__func__", None) is not forward
            if (replaced or self.hooks(layer)) and not is_being_called(layer):
                raise changed("a layer with no hook and its own forward", "set its forward to fused and call it")

    def bind(self, original: Any, forward: Callable[..., Any], model_new: type, names: dict[str, Any]) -> Any:
        """`names` are the module's globals. There, `fused` becomes the function that is returned."""
        if isinstance(getattr(original, "__self__", None), torch.nn.Module):
            original = original.__self__
        original = getattr(original, "_orig_mod", original)  # from torch.compile
        if not callable(original):
            raise TypeError(f"expected a layer or a function, got {type(original).__name__}")
        self.check(original, isinstance(original, model_new))
        self.several |= self.latest is not None and self.latest is not original
        self.latest, bound = original, types.MethodType(forward, original)
        names["fused"] = bound
        return bound

    def only_bound(self, needed: bool) -> Any:
        """For a `fused` that was read before `bind` was called."""
        if self.latest is None and needed:
            raise RuntimeError("fused needs weights, which are not saved with the kernels: call bind(layer) first")
        if self.several:
            raise RuntimeError("this fused was read before several layers were bound: call what bind(layer) returns")
        return self.latest

    @staticmethod
    def hooks(layer: torch.nn.Module) -> int:
        """Of those on all modules, torch's own only observe, as FlopCounterMode's do."""
        count = len(layer._forward_hooks) + len(layer._forward_pre_hooks)
        count += len(layer._backward_hooks) + len(layer._backward_pre_hooks)
        if any(GLOBAL_HOOKS):
            hooks = [hook for table in GLOBAL_HOOKS for hook in table.values()]
            count += sum(not str(getattr(hook, "__module__", "")).startswith("torch.") for hook in hooks)
        return count

    @staticmethod
    def layer(layer: Any) -> Any:
        """Its class, and whatever else a call of it runs."""
        if not isinstance(layer, torch.nn.Module) or not ((hooks := Guards.hooks(layer)) or "forward" in vars(layer)):
            return type(layer)
        return f"a {type(layer).__name__} with {hooks} hook{'s' * (hooks != 1)}" + " and another forward" * (
            "forward" in vars(layer)
        )

    @staticmethod
    def code(function: Any) -> Any:
        return getattr(function, "__code__", function)

    @staticmethod
    def closed(function: Any, name: str) -> Any:
        """What a variable that it closes over holds now."""
        return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents

    @staticmethod
    def require(holds: bool, condition: str) -> None:
        if not holds:
            raise changed(condition)

    @staticmethod
    def same(name: str, value: Any, then: Any) -> None:
        if not alike(value, then):
            raise changed(f"{name}={then!r}, and it is now {value!r:.200}")

    @staticmethod
    def tensors(names: str, *values: Any) -> None:
        for index, value in enumerate(values):
            if not isinstance(value, torch.Tensor):
                raise changed(f"a tensor as {names.split(', ')[index]}, and it is now {type(value).__name__}")
