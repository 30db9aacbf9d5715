"""ModelNew's constructor: its steps, how they follow its arguments, and their spelling."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from gemmsmith.tracing.arguments import Arguments, literal
from gemmsmith.tracing.layers import LISTS, is_called, layer_arguments, parameters_of, standard_kind
from gemmsmith.tracing.terms import call, is_attribute, layout, member
from gemmsmith.tracing.weights import FILLS, Step, holder_of, weights_of

Construct = Callable[[dict[str, Any]], tuple[nn.Module, list[Step]]]


@dataclass(frozen=True)
class Name:
    """An argument, in the place of a number."""

    text: str

    def __repr__(self) -> str:
        return self.text


def follow_arguments(
    settings: Arguments, construct: Construct, steps: list[Step], same_forward: Callable[[nn.Module, bool], bool]
) -> tuple[list[Step], dict[str, str]]:
    """Builds the model with another value for each argument, to see what that does.

    Gives the steps with Names in them, and the arguments that must keep their value, since something else may
    depend on them. `same_forward` is asked about each such model, and told whether its steps differ.
    """
    named, fixed = [step.numbers for step in steps], dict(settings.lengths)
    for name, value in settings.leaves.items():
        try:
            other, (model, changed) = probe(construct, name, value)
            if [replace(step, numbers=()) for step in changed] != [replace(step, numbers=()) for step in steps]:
                raise ValueError("it makes other weights")
            if not same_forward(model, changed != steps):
                raise ValueError("forward depends on it")
            if changed == steps:
                model, made = construct({name: type(value)(0)})
                if made != steps or not same_forward(model, False):
                    raise ValueError("it is a switch")
            old, new = ([step.numbers for step in x] for x in (steps, changed))
            named = followed(named, old, new, (value, other), name)
        except Exception:  # Model may refuse the other value, and ModelNew then refuses all others
            fixed[name] = literal(name, value)
    return [replace(step, numbers=numbers) for step, numbers in zip(steps, named, strict=True)], fixed


def probe(construct: Construct, name: str, value: Any) -> tuple[Any, tuple[nn.Module, list[Step]]]:
    if type(value) not in (int, float, bool):
        raise ValueError("it is no number")
    others = [not value] if type(value) is bool else [2 * value + 1, 2 * value, type(value)(value / 2)]
    for other in others:  # a multiple, where a norm's groups must divide it
        with contextlib.suppress(Exception):
            if other != value:
                return other, construct({name: other})
    raise ValueError("Model takes no other value")


def followed(named: Any, old: Any, new: Any, change: tuple[Any, Any], name: str) -> Any:
    """`named` with the argument wherever `old` became `new` just as it did."""
    if isinstance(old, list | tuple):
        return type(old)(followed(*each, change, name) for each in zip(named, old, new, strict=True))
    if old == new:
        return named
    if (old, new) != change or isinstance(named, Name):
        raise ValueError("a number is worked out from it")
    return Name(name)


def holding(
    model: nn.Module,
    weight: Callable[[str, Tensor], list[Step]],
    layer: Callable[[Step, dict[str, Tensor]], list[Step]],
) -> list[Step]:
    """The steps that `layer` gives for each of torch's layers with its weights, and `weight` for any other weight."""
    steps, weights = [], weights_of(model)
    for path, module in model.named_modules():
        kind = standard_kind(module) if path else None
        below = {key: x for key, x in weights.items() if key.startswith(f"{path}.")}
        if kind and below and (arguments := layer_arguments(module, kind)) is not None:
            steps += layer(Step(path, "layer", tuple(arguments.values()), kind=kind), below)
            weights = {key: x for key, x in weights.items() if key not in below}
        steps += [step for key, x in weights.items() if key.rpartition(".")[0] == path for step in weight(key, x)]
    return steps


def as_it_stands(model: nn.Module) -> list[Step]:
    """Steps that make weights like those of a model that is built already. A state dict then gives their values."""

    def weight(key: str, x: Tensor) -> list[Step]:
        """What a state dict would lack becomes a buffer, so that loading one does not pass over it."""
        holder = holder_of(model, key, x) if isinstance(x, nn.Parameter) else "buffer"
        shape, transposed = layout(x)
        made = Step(key, holder, (), value=f"torch.empty({shape}{dtype_option(x)})" + ".mT" * transposed)
        if not x.is_floating_point():
            return [made, Step(key, "zero_", ())]
        spread = float(f"{max([1, *shape]) ** -0.5:.1g}")
        return [made, Step(key, "normal_", (0, spread)) if x.ndim > 1 else Step(key, "uniform_", (0.5, 1.5))]

    def layer(step: Step, weights: dict[str, Tensor]) -> list[Step]:
        frozen = [key for key, x in weights.items() if holder_of(model, key, x) == "frozen"]
        made = replace(step, options=dtype_option(next(iter(weights.values()))))
        return [made, *(Step(key, "freeze", ()) for key in frozen)]

    return holding(model, weight, layer)


def dtype_option(x: Tensor) -> str:
    return f", dtype={x.dtype}" * (x.dtype != torch.float32)


def with_modules(model: nn.Module, steps: list[Step]) -> list[Step]:
    """Also what holds no weights: other layers, empty modules, second names, and eval mode."""
    steps, first = list(steps), dict[Any, str]()
    wholes = [step.target for step in steps if step.action == "layer"]
    for path, module in model.named_modules(remove_duplicate=False):
        if first.setdefault(module, path) != path:
            if first[model.get_submodule(parent := path.rpartition(".")[0])] == parent:
                steps.append(Step(path, "alias", (first[module],)))
            continue
        for key, x in module.named_parameters(path, recurse=False, remove_duplicate=False):
            if first.setdefault(x, key) != key:
                steps.append(Step(key, "alias", (first[x],)))
        if path and not any(f"{path}.".startswith(f"{whole}.") for whole in wholes):
            kind = None if weights_of(module) else standard_kind(module)
            arguments = layer_arguments(module, kind) if kind else None
            made = Step(path, "layer", tuple((arguments or {}).values()), kind=kind)
            steps.append(Step(path, "module", ()) if arguments is None else made)
    for path, module in model.named_modules():
        if module.training != (model.get_submodule(path.rpartition(".")[0]).training if path else True):
            steps.append(Step(path, "train" if module.training else "eval", ()))
    return steps


def lists_of(model: nn.Module) -> dict[str, str]:
    """By path, how to make each module that is indexed, with room for its members."""
    lists = {}
    for path, module in model.named_modules():
        if path and type(module) in LISTS and list(module._modules) == [str(i) for i in range(len(module._modules))]:
            room = f"[None] * {len(module._modules)}"
            lists[path] = f"torch.nn.{type(module).__name__}({'*' * (type(module) is nn.Sequential)}{room})"
    return lists


def called_layers(model: nn.Module, steps: list[Step]) -> list[str]:
    return [step.target for step in steps if step.action == "layer" and is_called(model.get_submodule(step.target))]


def layer_text(step: Step) -> str:
    arguments = []
    for parameter, x in zip(parameters_of(step.kind), step.numbers, strict=True):
        if parameter.default is parameter.empty or x != parameter.default:
            arguments.append(f"{parameter.name}=" * (parameter.default is not parameter.empty) + repr(x))
    return f"torch.nn.{step.kind.__name__}({(', '.join(arguments) + step.options).removeprefix(', ')})"


def statements(steps: list[Step], lists: Mapping[str, str] = {}) -> tuple[str, ...]:
    lines, modules = [], {""}

    def assign(key: str, value: str, register: str | None = None) -> None:
        owner, _, name = key.rpartition(".")
        make(owner)
        modules.add(key)
        if register is not None:
            lines.append(member(owner, lists) + call("register_buffer", [repr(name), value + register]))
        elif is_attribute(name) or owner in lists:
            lines.append(f"{member(key, lists)} = {value}")
        else:
            lines.append(f"setattr({member(owner, lists)}, {name!r}, {value})")

    def make(path: str) -> None:
        if path not in modules:
            assign(path, lists.get(path, "torch.nn.Module()"))

    for step in steps:
        empty = step.value or f"torch.empty({', '.join(map(str, step.numbers)) or '()'}{step.options})"
        target = member(step.target, lists)
        match step.action:
            case "layer":
                assign(step.target, layer_text(step))
                modules.update(f"{step.target}.{name}" for name in ["out_proj"] * (step.kind is nn.MultiheadAttention))
            case "module":
                make(step.target)
            case "alias":
                assign(step.target, member(step.numbers[0], lists))
            case "attribute":
                assign(step.target, empty)
            case "buffer" | "unsaved":
                assign(step.target, empty, ", persistent=False" * (step.action == "unsaved"))
            case "parameter" | "frozen":
                assign(step.target, f"torch.nn.Parameter({empty}{', requires_grad=False' * (step.action == 'frozen')})")
            case "freeze":
                lines.append(f"{target}.requires_grad_(False)")
            case "train" | "eval":
                lines.append(f"{target}.{step.action}()")
            case "trunc_normal_":
                lines.append("torch.nn.init" + call(step.action, [target, *step.numbers]))
            case "line":
                lines.append(step.value)
            case _:
                lines.append(
                    f"{target}.data = " * (step.action not in FILLS)
                    + f"{target}.data"
                    + call(step.action, step.numbers)
                )
    return tuple(lines)
