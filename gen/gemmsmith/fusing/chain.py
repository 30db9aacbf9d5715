"""From aten's elementwise operators to a kernel's. torch's decompositions and autograd do the mathematics."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from gemmsmith.fusing.nodes import dtype_name
from gemmsmith.ops.matmul.evaluation import evaluate
from gemmsmith.ops.matmul.graph import DTYPES, Graph, Step
from gemmsmith.ops.matmul.pointwise import OPERATORS, arity

aten = torch.ops.aten
SAME = {"detach", "alias", "clone", "view_of", "lift_fresh", "expand", "broadcast_in_dim", "view", "_unsafe_view"}
FILLS = {
    "scalar_tensor": "s",
    "full": "fill_value",
    "full_like": "fill_value",
    "new_full": "fill_value",
    "fill": "value",
}
CONSTANTS = {"zeros": 0, "ones": 1, "zero": 0, "empty": 0, "efficientzerotensor": 0}
SYNONYMS = {"clamp_min": "maximum", "clamp_max": "minimum", "sgn": "sign"}
ON_BOOLS = {
    **dict.fromkeys(("add", "maximum", "bitwise_or", "or"), "logical_or"),
    **dict.fromkeys(("mul", "minimum", "bitwise_and", "and"), "logical_and"),
    **dict.fromkeys(("bitwise_xor", "xor"), "logical_xor"),
    "bitwise_not": "logical_not",
}
POWERS = {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}  # as torch computes them, which shows at -Inf and -0


def clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    x = x if low is None else x.clamp_min(low)
    return x if high is None else x.clamp_max(high)


def shrink_backward(grad: Tensor, x: Tensor, limit: float) -> Tensor:
    return torch.where(x.abs() <= limit, 0.0, grad)


def idle_rrelu(x: Tensor, noise: Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False) -> Tensor:
    if training:
        raise NotImplementedError("rrelu draws random numbers")
    return torch.nn.functional.leaky_relu(x, (low + high) / 2)


# Where torch has no decomposition, or a long one.
REWRITES: dict[str, Callable[..., Tensor]] = {
    "clamp": clamp,
    "hardshrink_backward": shrink_backward,
    "softshrink_backward": shrink_backward,
    "rrelu_with_noise": idle_rrelu,
}


def number(value: float) -> str:
    with np.errstate(over="ignore"):
        return np.format_float_scientific(np.float32(value), trim="-") if abs(value) >= 1e6 else str(np.float32(value))


class Lowering(TorchDispatchMode):
    """Writes down what runs on meta tensors of one shape, as steps of OPERATORS."""

    def __init__(self, inputs: dict[str, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names = {x.untyped_storage(): name for name, x in inputs.items()}  # so that a view is what it views
        self.steps: dict[tuple[str, tuple[str, ...]], str] = {}

    def name(self, x: Tensor | float) -> str:
        if isinstance(x, Tensor):
            return self.names[x.untyped_storage()] if x.is_meta else number(x.tolist())  # type: ignore[arg-type]
        return number(x)

    def step(self, operator: str, *arguments: str) -> str:
        return self.steps.setdefault((operator, arguments), f"t{len(self.steps)}")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, word, schema = kwargs or {}, func._opname.strip("_"), func._schema.arguments
        given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        required = [given[argument.name] for argument in schema if not argument.has_default_value()]
        plain = all(given.get(x.name, x.default_value) == x.default_value for x in schema if x.has_default_value())
        if func._opname == f"{word}_" and word not in ("copy", "fill", "zero"):
            with self:
                return args[0].copy_(getattr(aten, word)(*args, **kwargs))
        if word in REWRITES:
            with self:
                return REWRITES[word](*args, **kwargs)
        result = func(*args, **kwargs)
        name = self.lowered(word, given, required, plain, result) if isinstance(result, Tensor) else None
        if name is not None:
            self.names[result.untyped_storage()] = name
            return result
        with self:
            result = decomposition_table.get(func, func.decompose)(*args, **kwargs)
        if result is NotImplemented:
            raise NotImplementedError(f"{func._opname} has no elementwise form")
        return result

    def lowered(self, word: str, given: dict[str, Any], values: list[Any], plain: bool, result: Tensor) -> str | None:
        """The result's name, or None if the operator must be decomposed."""
        dtype = dtype_name(result)
        if dtype == "int64" and word in ("where", "scalar_tensor", *SAME):  # as in where(x < 0, 1, -1)
            dtype = "float32"
        if dtype not in DTYPES:
            raise NotImplementedError(f"{word} gives {dtype}")
        if word in SAME:
            return self.name(values[0])
        if word in FILLS or (constant := word.removeprefix("new_").removesuffix("_like")) in CONSTANTS:
            name = self.name(given[FILLS[word]] if word in FILLS else CONSTANTS[constant])
            return name if dtype == "float32" else self.step(f"to_{dtype}", name)
        if word in ("to_copy", "convert_element_type", "copy"):
            source = values[word == "copy"]
            exact = source.dtype is result.dtype or (dtype == "float32" and source.dtype is not torch.bool)
            return self.name(source) if exact else self.step(f"to_{dtype}", self.name(source))

        word = SYNONYMS.get(word, word)
        word = ON_BOOLS.get(word, word) if dtype == "bool" else word
        if not plain or word not in OPERATORS or arity(word) != len(values):
            return None
        names = [self.name(x) for x in values]
        if dtype != "bool":  # C++ would do arithmetic on bools in integers
            for index in range(word == "where", len(values)):
                if isinstance(values[index], Tensor) and values[index].dtype is torch.bool:
                    names[index] = self.step("to_float32", names[index])
        power = values[1] if word == "pow" and not isinstance(values[1], Tensor) else None
        if power in (1, 2, 3):
            name = functools.reduce(functools.partial(self.step, "mul"), names[:1] * int(power))
        else:
            name = self.step(POWERS[power], names[0]) if power in POWERS else self.step(word, *names)
        return name if dtype in ("float32", "bool") else self.step(f"to_{dtype}", name)

    def graph(self, outputs: Sequence[str], result: str | None = None) -> Graph:
        """The steps that `outputs` need, numbered afresh. `result` names a value that is given, as y."""
        needed, kept = set(outputs), []
        for (operator, arguments), name in reversed(self.steps.items()):
            if name in needed and name != result:
                needed |= set(arguments)
                kept.append((name, operator, arguments))
        names = {name: f"t{index}" for index, (name, _, _) in enumerate(reversed(kept))} | {result: "y"}

        def renamed(old: Iterable[str]) -> tuple[str, ...]:
            return tuple(names.get(name, name) for name in old)

        return Graph(
            tuple(Step(names[name], operator, renamed(x)) for name, operator, x in kept[::-1]), renamed(outputs)
        )


def lower(written: Graph, dtypes: dict[str, str], own: str) -> tuple[Graph, Graph]:
    """The function and its derivative in OPERATORS. Values of the kernel's `own` dtype are never rounded."""
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        inputs = {
            name: torch.empty(7, dtype=getattr(torch, "float32" if dtype == own else dtype), device="meta")
            for name, dtype in (dtypes | {"grad": own}).items()
        }
        lowering, grad = Lowering(inputs), inputs.pop("grad")
        varying = {name: x.requires_grad_() for name, x in inputs.items() if x.is_floating_point()}
        with lowering:
            y, gradients = evaluate(written, inputs, getattr(torch, own)), {}
            if y.shape != grad.shape:
                raise NotImplementedError("the result has another shape")
            if y.requires_grad:
                found = torch.autograd.grad(y, list(varying.values()), grad.to(y.dtype), allow_unused=True)
                gradients = {name: lowering.name(x) for name, x in zip(varying, found, strict=True) if x is not None}
    outputs, result = [gradients.get(name, "0") for name in inputs], lowering.name(y)
    backward = lowering.graph(outputs, result)
    if backward.reads("x") or backward.reads("u"):  # then the result is worked out again, and not kept too
        backward = lowering.graph(outputs)
    return lowering.graph([result]), backward
