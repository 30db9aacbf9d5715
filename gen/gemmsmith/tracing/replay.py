"""Reads any constructor that weights.py cannot, as the aten operators that it runs. ModelNew runs the same."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gemmsmith.errors import InputError
from gemmsmith.tracing.calls import Formula, leaves, mapped
from gemmsmith.tracing.constructor import holding
from gemmsmith.tracing.meta import Placeless, stand_in, storage_of
from gemmsmith.tracing.weights import ConstructorWatcher, Step, holder_of, record
from gemmsmith.tracing.writing import spell

IMPLIED = ("device", "layout", "pin_memory")


def place_of(x: Tensor) -> object:
    """The same for a tensor, its `.data`, and a Parameter that was made of it."""
    return storage_of(x), x.dtype, x.shape, x.stride(), x.storage_offset()


class Replay(ConstructorWatcher):
    def __init__(self, placeless: Placeless) -> None:
        super().__init__(placeless)
        self.names: dict[object, str] = {}
        self.lines: list[str] = []

    def knows(self, operator: str) -> bool:
        return operator != "_local_scalar_dense"

    def refuse(self, operator: str, detail: str = "") -> InputError:
        what = "a tensor's value" if not self.knows(operator) else f"{operator} {detail}".strip()
        return InputError(f"Model's constructor uses {what}, which ModelNew cannot repeat")

    def name(self, x: Any) -> Any:
        if isinstance(x, Tensor) and place_of(x) not in self.names:
            raise self.refuse("a tensor", "that it did not make")
        return Formula(self.names[place_of(x)]) if isinstance(x, Tensor) else x

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.inplace_view in func.tags and func._opname in ("t_", "transpose_", "squeeze_", "unsqueeze_"):
            view = getattr(getattr(torch.ops.aten, func._opname[:-1]), func._overloadname)
            self.__torch_dispatch__(view, types, args, kwargs)  # names what the tensor is about to be
            return func(*args, **kwargs or {})
        if func is torch.ops.aten.lift_fresh.default:  # torch.tensor
            made = stand_in("", args[0])
            self.assign(made, f"torch.tensor({spell(args[0].tolist())}, dtype={made.dtype})")
            return made
        return super().__torch_dispatch__(func, types, args, kwargs)

    def truncate(self, x: Tensor, numbers: tuple[float, ...]) -> None:
        self.lines.append(f"torch.nn.init.trunc_normal_{spell((self.name(x), *numbers))}")

    def see(self, operator: str, given: dict[str, Any], result: Any) -> None:
        if given.get("generator") is not None:
            raise self.refuse(operator, "with a generator")
        schema = self.running._schema
        if not schema.is_mutable and not self.new(result):
            return
        words = {name: spell(mapped(self.name, x)) for name, x in given.items() if name not in IMPLIED}
        arguments = [words[x.name] for x in schema.arguments if not x.kwarg_only and x.name in words]
        keywords = (x for x in schema.arguments if x.kwarg_only and x.name in words)
        arguments += [f"{x.name}={words[x.name]}" for x in keywords if words[x.name] != repr(x.default_value)]
        arguments += ['device="cuda"'] * (self.placeless.making_on_gpu and "device" in given)
        self.assign(result, f"torch.ops.{self.running}({', '.join(arguments)})")

    def new(self, result: Any) -> list[Tensor]:
        return [x for x in leaves(result) if isinstance(x, Tensor) and place_of(x) not in self.names]

    def assign(self, result: Any, text: str) -> None:
        new = self.new(result)
        for x in new:
            self.names.setdefault(place_of(x), f"_t{len(self.names)}")
        self.lines.append(f"{spell(mapped(self.name, result))} = {text}" if new else text)


def replay_constructor(construct: Callable[[], nn.Module]) -> tuple[nn.Module, list[Step]]:
    model, replay = record(construct, Replay)

    def given(key: str, x: Tensor) -> list[Step]:
        value = replay.name(x).template + ".cuda()" * (storage_of(x) in replay.placeless.on_gpu)
        return [Step(key, holder_of(model, key, x), (), value=value)]

    def layer(step: Step, weights: dict[str, Tensor]) -> list[Step]:
        """Without memory, it draws no numbers."""
        empty = Step(step.target, "layer", step.numbers, ', device="meta"', step.kind)
        return [empty, *(one for key, x in weights.items() for one in given(key, x))]

    return model, [*(Step("", "line", (), value=line) for line in replay.lines), *holding(model, given, layer)]
