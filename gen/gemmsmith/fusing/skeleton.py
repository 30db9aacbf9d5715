"""A constructor for a module that is built already: it makes weights like that module's, for a state dict to fill."""

import inspect
import keyword
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gemmsmith.fusing.nodes import META, layout

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def is_literal(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(is_literal, value.items() if type(value) is dict else value))
    return type(value) in (type(None), bool, int, float, str, torch.dtype)


def member(owner: str, name: str) -> str:
    plain = name.isidentifier() and name.isascii() and not keyword.iskeyword(name)
    return f"{owner}.{name}" if plain else f"getattr({owner}, {name!r})"


def assignment(owner: str, name: str, value: str) -> str:
    return f"{owner}.{name} = {value}" if member("", name)[0] == "." else f"setattr({owner}, {name!r}, {value})"


def rebuilt(layer: nn.Module) -> tuple[str, nn.Module] | None:
    """For one of torch's own layers, the call that builds its equal, and that equal on the meta device."""
    kind: Any = type(layer)
    whole = kind is nn.MultiheadAttention or not (layer._modules or kind.__module__.endswith((".container", ".module")))
    if vars(nn).get(kind.__name__) != kind or not whole:
        return None
    signature = inspect.signature(nn.RNNBase if isinstance(layer, nn.RNNBase) else kind)
    named = [x for x in signature.parameters.values() if x.kind is x.POSITIONAL_OR_KEYWORD and x.name[0] != "_"]
    defaults = {x.name: x.default for x in named[isinstance(layer, nn.RNNBase) :] if x.name not in ("device", "dtype")}
    defaults |= {"nonlinearity": "tanh"} if kind is nn.RNN else {}
    given: dict[str, Any] = {name: getattr(layer, name, default) for name, default in defaults.items()}
    if "bias" in given and not isinstance(given["bias"], bool):
        given["bias"] = given["bias"] is not None or getattr(layer, "weight", None) is None
    if kind is nn.MultiheadAttention:
        given |= {"bias": layer.in_proj_bias is not None, "add_bias_kv": layer.bias_k is not None}
    given = {name: x for name, x in given.items() if x != defaults[name]}
    dtypes = [x.dtype for x in (*layer.parameters(), *layer.buffers()) if x.is_floating_point() or x.is_complex()]
    given |= {"dtype": dtypes[0]} if dtypes and dtypes[0] != torch.float32 else {}
    try:
        with META:
            twin = kind(**given)
    except (AssertionError, RuntimeError, TypeError, ValueError):
        return None
    settings = {name: x for name, x in vars(twin).items() if is_literal(x) and name[0] != "_" and name != "training"}
    shapes = [{key: x.shape for key, x in (*one.named_parameters(), *one.named_buffers())} for one in (twin, layer)]
    if not is_literal(given) or shapes[0] != shapes[1] or any(vars(layer).get(x) != settings[x] for x in settings):
        return None
    words = (f"{name}=" * (defaults.get(name) is not inspect.Parameter.empty) + repr(x) for name, x in given.items())
    return f"torch.nn.{kind.__name__}({', '.join(words)})", twin


def like(x: Tensor) -> str:
    """Random values in its layout. Integers are zeros, which any table has as an index."""
    numbers = x.is_floating_point() or x.is_complex()
    maker = "torch.randn({})" if numbers else "torch.randint(2, {})" if x.dtype is torch.bool else "torch.zeros({})"
    option = f", dtype={x.dtype}" * (x.dtype != torch.float32)
    if x.is_contiguous() or (x.ndim > 1 and x.mT.is_contiguous()):
        return maker.format(f"{layout(x)[0]}{option}") + ".mT" * layout(x)[1]
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return maker.format(f"({span},){option}") + f".as_strided({tuple(x.shape)}, {x.stride()})"


class Skeleton:
    def __init__(self) -> None:
        self.made: dict[int, str] = {}  # by id, the expression for each module and weight

    def add(self, owner: str, name: str, x: Tensor | nn.Module, training: bool = True) -> Iterator[str]:
        """What a state dict would lack becomes a buffer, so that loading one does not pass over it."""
        text = member(owner, name)
        if (first := self.made.setdefault(id(x), text)) != text and isinstance(x, nn.Module | nn.Parameter):
            yield assignment(owner, name, first)
        elif isinstance(x, nn.Module):
            container = f"torch.nn.{type(x).__name__ if type(x) in CONTAINERS else 'Module'}()"
            yield assignment(owner, name, whole[0] if (whole := rebuilt(x)) else container)
            yield from [f"{text}.train({x.training})"] * (x.training != training)
            yield from self.members(text, x, built=bool(whole))
        else:
            value = first if first != text else like(x)
            if first == text and x.is_floating_point():
                value += f".mul_({max(1, *x.shape) ** -0.5:.1g})" if x.ndim > 1 else ".uniform_(0.5, 1.5)"
            if isinstance(x, nn.Parameter):
                yield assignment(owner, name, f"torch.nn.Parameter({value}{', False' * (not x.requires_grad)})")
            else:
                yield f"{owner}.register_buffer({name!r}, {value})"

    def members(self, text: str, module: nn.Module, built: bool = False) -> Iterator[str]:
        """Of a layer that is `built` whole, only what its constructor does not see to."""
        plain = {name: x for name, x in vars(module).items() if isinstance(x, Tensor)}
        for name, x in (module._parameters | module._buffers | plain | module._modules).items():
            if x is None:
                continue
            if not built or id(x) in self.made or name in plain:
                yield from self.add(text, name, x, module.training)
            elif isinstance(x, nn.Module):
                yield from self.members(self.made.setdefault(id(x), member(text, name)), x, built)
            else:
                self.made[id(x)] = member(text, name)
                yield from [f"{member(text, name)}.requires_grad_(False)"] * (
                    type(x) is nn.Parameter and not x.requires_grad
                )
