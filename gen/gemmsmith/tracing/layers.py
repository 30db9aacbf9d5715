"""torch.nn's own layers: which of them generated code calls, and the arguments that build one again."""

import inspect
from typing import Any

import torch
from torch import nn

from gemmsmith.tracing.arguments import is_literal

LISTS = (nn.Sequential, nn.ModuleList)


def standard_kind(layer: nn.Module) -> Any:
    """Its class, if that is one of torch's layers and is made of no others."""
    kind = type(layer)
    simple = kind is nn.MultiheadAttention or not (
        layer._modules or kind.__module__.endswith((".container", ".module"))
    )
    return kind if getattr(nn, kind.__name__, None) is kind and simple else None


def is_called(layer: nn.Module) -> bool:
    """Others are traced through: those that a kernel may do, and those that a hook or a new forward has changed."""
    kind = standard_kind(layer)
    fusible = kind in (nn.Linear, nn.Identity) or type(layer).__module__.endswith(".activation")
    changed = layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
    return bool(kind and not changed and (not fusible or kind is nn.MultiheadAttention))


def parameters_of(kind: Any) -> list[inspect.Parameter]:
    named = (x for x in inspect.signature(kind).parameters.values() if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD))
    return [x for x in named if x.name not in ("device", "dtype") and not x.name.startswith("_")]


def layer_arguments(layer: nn.Module, kind: Any) -> dict[str, Any] | None:
    """By parameters_of(kind), or None if they do not build its equal."""
    arguments = {x.name: getattr(layer, x.name, x.default) for x in parameters_of(kind)}
    if "bias" in arguments and not isinstance(arguments["bias"], bool):
        arguments["bias"] = arguments["bias"] is not None or getattr(layer, "weight", None) is None
    if not is_literal(arguments):
        return None
    try:
        with torch.device("meta"):
            twin = kind(**arguments)
    except (AssertionError, RuntimeError, TypeError, ValueError):
        return None
    settings = {name: x for name, x in vars(twin).items() if is_literal(x) and name[0] != "_" and name != "training"}
    shapes = [{key: x.shape for key, x in one.state_dict().items()} for one in (twin, layer)]
    return arguments if shapes[0] == shapes[1] and all(vars(layer).get(x) == settings[x] for x in settings) else None
