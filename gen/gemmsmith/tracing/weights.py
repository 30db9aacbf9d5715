"""Reads how a Model's constructor creates and fills its weights, so that the same seed gives ModelNew the same."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from gemmsmith.errors import InputError
from gemmsmith.tracing.arguments import is_literal
from gemmsmith.tracing.meta import Placeless, Watcher, Weightless, storage_of
from gemmsmith.tracing.terms import call, is_attribute, member

# Each factory is an empty tensor and then this fill, which draws the same numbers.
FACTORIES = {"empty": "", "randn": "normal_", "rand": "uniform_", "zeros": "zero_", "ones": "fill_", "full": "fill_"}
FILLS = {"normal_", "uniform_", "zero_", "fill_", "erfinv_", "clamp_", "mul_", "div_", "add_", "sub_"}
ARITHMETIC = {"mul", "div", "add", "sub"}
HARMLESS = {"detach", "alias", "_to_copy"}


@dataclass(frozen=True)
class Step:
    """Creates a weight or a whole nn.Linear, or fills a weight in place."""

    target: Any  # its memory while the constructor runs, and then its key in the state dict
    action: str  # "empty", then "parameter", "frozen", "buffer" or "linear"; or one of FILLS
    numbers: tuple[Any, ...]  # sizes, or the fill's arguments
    options: str = ""


class Recorder(Watcher):
    def __init__(self, placeless: Placeless) -> None:
        super().__init__()
        self.placeless = placeless
        self.steps: list[Step] = []
        self.origins: dict[torch.UntypedStorage, torch.UntypedStorage] = {}  # of the latest form of each weight
        self.made_as: dict[torch.UntypedStorage, tuple[torch.dtype, bool]] = {}

    def knows(self, operator: str) -> bool:
        return operator in {*FACTORIES, *FILLS, *ARITHMETIC, *HARMLESS}

    def refuse(self, operator: str, detail: str = "") -> InputError:
        return InputError(
            f"Model's constructor uses {operator}{' ' * bool(detail)}{detail}, which ModelNew cannot repeat: "
            "make weights with nn.Linear, or from randn, rand or constants"
        )

    def see(self, operator: str, given: dict[str, Any], result: Tensor) -> None:
        if given.pop("generator", None) is not None:
            raise self.refuse(operator, "with a generator")
        memory = storage_of(result)
        if operator in FACTORIES:
            self.origins[memory], self.made_as[memory] = memory, (result.dtype, self.placeless.making_on_gpu)
            options = f", dtype={result.dtype}" * (result.dtype != torch.float32)
            options += ', device="cuda"' * self.placeless.making_on_gpu
            self.steps.append(Step(memory, "empty", tuple(result.shape), options))
            if fill := FACTORIES[operator]:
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

    def fill(self, origin: torch.UntypedStorage, action: str, numbers: tuple[Any, ...]) -> None:
        if not is_literal(numbers):
            raise self.refuse(action, "with other than finite numbers")
        self.steps.append(Step(origin, action, numbers))


def record(construct: Callable[[], nn.Module]) -> tuple[nn.Module, Recorder]:
    with torch.random.fork_rng(devices=[]):
        torch.rand(1, device="cpu")  # leaves a state that no seed gives
        state = torch.get_rng_state()
        with Placeless() as placeless, Weightless(), Recorder(placeless) as recorder:
            model = construct()
        if not torch.equal(state, torch.get_rng_state()):
            raise recorder.refuse("manual_seed")
    return model, recorder


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def read_constructor(construct: Callable[[], nn.Module]) -> tuple[nn.Module, list[Step]]:
    """The model on the meta device, and the steps that make its weights."""
    model, recorder = record(construct)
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
            kind = "buffer" if not isinstance(x, nn.Parameter) else "parameter" if x.requires_grad else "frozen"
            dtype, on_gpu = recorder.made_as[step.target]
            if x.dtype != dtype:
                moves.append(Step(key, "to", (x.dtype,)))
            if storage_of(x) in recorder.placeless.on_gpu and not on_gpu:
                moves.append(Step(key, "cuda", ()))
            step = replace(step, action=kind)
        steps.append(replace(step, target=key))
    for path, layer in model.named_modules():
        if path and isinstance(layer, nn.Linear):
            steps = with_linear(steps, path, layer)
    return model, steps + moves


def with_linear(steps: list[Step], path: str, layer: nn.Linear) -> list[Step]:
    """Puts one step for those that nn.Linear itself takes, since their numbers depend on its sizes."""
    sizes, biased = (layer.in_features, layer.out_features), layer.bias is not None
    start = next((index for index, step in enumerate(steps) if step.target == f"{path}.weight"), None)
    if start is None:
        return steps
    options = steps[start].options
    own = [
        replace(step, target=f"{path}.{step.target}", options=options * (step.action == "parameter"))
        for step in read_constructor(lambda: nn.Linear(*sizes, biased, dtype=torch.float32))[1]
    ]
    if steps[start : start + len(own)] != own:
        return steps
    return [
        *steps[:start],
        Step(path, "linear", sizes, ", bias=False" * (not biased) + options),
        *steps[start + len(own) :],
    ]


def statements(steps: list[Step]) -> tuple[str, ...]:
    lines, modules = [], {""}

    def assign(key: str, value: str, register: str | None = None) -> None:
        owner, _, name = key.rpartition(".")
        if owner not in modules:
            assign(owner, "torch.nn.Module()")
        modules.add(key)
        if register:
            lines.append(member(owner) + call(register, [repr(name), value]))
        else:
            lines.append(
                f"{member(key)} = {value}" if is_attribute(name) else f"setattr({member(owner)}, {name!r}, {value})"
            )

    for step in steps:
        numbers = ", ".join(map(str, step.numbers))
        empty = f"torch.empty({numbers or '()'}{step.options})"
        if step.action == "linear":
            assign(step.target, f"torch.nn.Linear({numbers}{step.options})")
        elif step.action == "buffer":
            assign(step.target, empty, "register_buffer")
        elif step.action in ("parameter", "frozen"):
            assign(step.target, f"torch.nn.Parameter({empty}{', requires_grad=False' * (step.action == 'frozen')})")
        else:
            data = f"{member(step.target)}.data"
            lines.append(f"{data} = " * (step.action not in FILLS) + data + call(step.action, step.numbers))
    return tuple(lines)
