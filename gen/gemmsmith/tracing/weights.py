"""Reads how a Model's constructor creates and fills its weights, so that the same seed gives ModelNew the same."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from gemmsmith.errors import InputError
from gemmsmith.tracing.arguments import is_literal
from gemmsmith.tracing.layers import layer_arguments, standard_kind
from gemmsmith.tracing.meta import Placeless, Watcher, Weightless, storage_of

# Each factory is an empty tensor and then this fill, which draws the same numbers.
FACTORIES = {"empty": "", "randn": "normal_", "rand": "uniform_", "zeros": "zero_", "ones": "fill_", "full": "fill_"}
FILLS = {"normal_", "uniform_", "zero_", "fill_", "erfinv_", "clamp_", "mul_", "div_", "add_", "sub_"}
ARITHMETIC = {"mul", "div", "add", "sub"}
HARMLESS = {"detach", "detach_", "alias", "_to_copy"}
W = TypeVar("W", bound="ConstructorWatcher")


@dataclass(frozen=True)
class Step:
    """Creates a weight or a whole layer, or fills a weight in place."""

    target: Any  # its memory while the constructor runs, and then its key in the state dict
    action: str  # "empty", then one of HOLDERS, or "layer"; or a method of the weight, such as one of FILLS
    numbers: tuple[Any, ...]  # sizes, or the arguments of a fill or a layer
    options: str = ""
    kind: Any = None  # a layer's class
    value: str = ""  # what a weight is given in place of an empty tensor, or a whole line


class ConstructorWatcher(Watcher):
    def __init__(self, placeless: Placeless) -> None:
        super().__init__()
        self.placeless = placeless

    @abstractmethod
    def truncate(self, x: Tensor, numbers: tuple[float, ...]) -> None:
        """Sees torch.nn.init.trunc_normal_."""


class Recorder(ConstructorWatcher):
    def __init__(self, placeless: Placeless) -> None:
        super().__init__(placeless)
        self.steps: list[Step] = []
        self.origins: dict[torch.UntypedStorage, torch.UntypedStorage] = {}  # of the latest form of each weight
        self.made_as: dict[torch.UntypedStorage, tuple[torch.dtype, bool]] = {}

    def knows(self, operator: str) -> bool:
        return operator in {*FACTORIES, *FILLS, *ARITHMETIC, *HARMLESS, "lift_fresh"}

    def refuse(self, operator: str, detail: str = "") -> InputError:
        return InputError(
            f"Model's constructor uses {operator}{' ' * bool(detail)}{detail}, which ModelNew cannot repeat: "
            "make weights with nn.Linear, or from randn, rand or constants"
        )

    def see(self, operator: str, given: dict[str, Any], result: Tensor) -> None:
        if given.pop("generator", None) is not None:
            raise self.refuse(operator, "with a generator")
        memory = storage_of(result)
        if operator in FACTORIES or (operator == "lift_fresh" and not result.ndim):
            self.origins[memory], self.made_as[memory] = memory, (result.dtype, self.placeless.making_on_gpu)
            options = f", dtype={result.dtype}" * (result.dtype != torch.float32)
            options += ', device="cuda"' * self.placeless.making_on_gpu
            self.steps.append(Step(memory, "empty", tuple(result.shape), options))
            if operator == "lift_fresh":  # torch.tensor of a number
                with _disable_current_modes():
                    self.fill(memory, "fill_", (result.tolist(),))
            elif fill := FACTORIES[operator]:
                self.fill(memory, fill, (given.get("fill_value", 1),) * (fill == "fill_"))
            return

        x = given.pop("self")
        before = storage_of(x)
        if before not in self.origins:
            raise self.refuse(operator, "on a tensor that it did not make, or has used already")
        origin = self.origins[memory] = self.origins.pop(before)
        on_gpu = before in self.placeless.on_gpu
        self.placeless.placed(result, on_gpu)
        if operator in HARMLESS:
            if result.dtype != x.dtype != self.made_as[origin][0]:
                raise self.refuse("to", "to round a weight twice")
            return
        if (result.dtype, on_gpu) != self.made_as[origin]:
            raise self.refuse(operator, "after a change of dtype or device")
        if given.pop("alpha", 1) != 1 or given.pop("rounding_mode", None):
            raise self.refuse(operator, "with alpha or rounding")
        self.fill(origin, operator.removesuffix("_") + "_", tuple(given.values()))

    def truncate(self, x: Tensor, numbers: tuple[float, ...]) -> None:
        if storage_of(x) not in self.origins:
            raise self.refuse("trunc_normal_", "on a tensor that it did not make, or has used already")
        self.fill(self.origins[storage_of(x)], "trunc_normal_", numbers)

    def fill(self, origin: torch.UntypedStorage, action: str, numbers: tuple[Any, ...]) -> None:
        if not is_literal(numbers):
            raise self.refuse(action, "with other than finite numbers")
        self.steps.append(Step(origin, action, numbers))


def record(construct: Callable[[], nn.Module], watcher: Callable[[Placeless], W]) -> tuple[nn.Module, W]:
    def truncated(x: Tensor, *numbers: float, generator: object = None) -> Tensor:
        """It is repeated as one call, since it draws until the values fit."""
        if generator:
            raise recorder.refuse("trunc_normal_", "with a generator")
        recorder.truncate(x, numbers)
        return x

    with torch.random.fork_rng(devices=[]), mock.patch.object(nn.init, "_no_grad_trunc_normal_", truncated):
        torch.rand(1, device="cpu")  # leaves a state that no seed gives
        state = torch.get_rng_state()
        with Placeless() as placeless, Weightless(), (recorder := watcher(placeless)):
            model = construct()
        if not torch.equal(state, torch.get_rng_state()):
            raise recorder.refuse("manual_seed")
    if any(map(nn.parameter.is_lazy, weights_of(model).values())):
        raise InputError("Model has a lazy layer, whose sizes are unknown until it runs: give them")
    return model, recorder


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers, and tensors that are plain attributes."""
    weights: dict[str, Tensor] = dict(model.named_parameters()) | dict(model.named_buffers())
    known = set(weights.values())
    for path, module in model.named_modules():
        plain = {name: x for name, x in vars(module).items() if isinstance(x, Tensor) and x not in known}
        weights |= {f"{path}.{name}".removeprefix("."): x for name, x in plain.items()}
    return weights


def holder_of(model: nn.Module, key: str, x: Tensor) -> str:
    if isinstance(x, nn.Parameter):
        return "parameter" if x.requires_grad else "frozen"
    path, _, name = key.rpartition(".")
    owner = model.get_submodule(path)
    return (
        "attribute"
        if name not in owner._buffers
        else "unsaved"
        if name in owner._non_persistent_buffers_set
        else "buffer"
    )


def read_constructor(construct: Callable[[], nn.Module]) -> tuple[nn.Module, list[Step]]:
    """The model on the meta device, and the steps that make its weights."""
    model, steps = read_steps(construct)
    for path, layer in model.named_modules():
        if path:
            steps = with_layer(steps, path, layer)
    return model, steps


def read_steps(construct: Callable[[], nn.Module]) -> tuple[nn.Module, list[Step]]:
    model, recorder = record(construct, Recorder)
    weights = weights_of(model)
    keys = {recorder.origins.get(storage_of(x)): key for key, x in weights.items()}
    if None in keys or len(keys) < len(weights):
        raise recorder.refuse("a weight", "that it did not make, or that shares its memory")

    steps, moves = [], []
    for step in recorder.steps:
        if step.target not in keys:
            raise recorder.refuse("a tensor", "that is no parameter or buffer")
        key = keys[step.target]
        if step.action == "empty":
            x = weights[key]
            dtype, on_gpu = recorder.made_as[step.target]
            if x.dtype != dtype:
                moves.append(Step(key, "to", (x.dtype,)))
            if storage_of(x) in recorder.placeless.on_gpu and not on_gpu:
                moves.append(Step(key, "cuda", ()))
            step = replace(step, action=holder_of(model, key, x))
        steps.append(replace(step, target=key))
    return model, steps + moves


def with_layer(steps: list[Step], path: str, layer: nn.Module) -> list[Step]:
    """Puts one step for those that a layer of torch's itself takes, since their numbers depend on its sizes."""
    kind = nn.Linear if isinstance(layer, nn.Linear) else standard_kind(layer)
    start = next((index for index, step in enumerate(steps) if step.target.startswith(f"{path}.")), None)
    if kind is None or start is None or (arguments := layer_arguments(layer, kind)) is None:
        return steps
    own = [
        replace(step, target=f"{path}.{step.target}", options="") for step in read_steps(lambda: kind(**arguments))[1]
    ]
    if not own or [replace(step, options="") for step in steps[start : start + len(own)]] != own:
        return steps
    whole = Step(path, "layer", tuple(arguments.values()), steps[start].options, kind)
    return [*steps[:start], whole, *steps[start + len(own) :]]
