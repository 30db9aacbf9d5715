"""Runs a function under the Recorder, in training and in eval mode, and leaves its modules as they were."""

import contextlib
import itertools
import math
import re
import threading
import warnings
from collections.abc import Callable, Collection, Container, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from gemmsmith.errors import InputError
from gemmsmith.tracing.arguments import Arguments
from gemmsmith.tracing.calls import RETURN, Call, Formula, aliases, escaped, leaves, mapped
from gemmsmith.tracing.meta import Placeless, Weightless, stand_in
from gemmsmith.tracing.recording import Recorder
from gemmsmith.tracing.terms import member
from gemmsmith.tracing.weights import weights_of
from gemmsmith.tracing.writing import Writer, needed, spell

BOOKKEEPING = set(vars(nn.Module())) - {"training"}
MOST_VALUES = 64  # of a tensor from elsewhere that is written out as a constant


@dataclass(frozen=True)
class Modes:
    """The calls in eval mode, and in training mode if they are others."""

    runs: tuple[list[Call], ...]
    switches: tuple[str, ...] = ()  # that choose between two runs, such as "self.training"


@dataclass
class Subject:
    """A function, and the module that holds all else that it reads. Modules go by their paths in `owner`."""

    name: str
    function: Callable[..., Any]
    inputs: Arguments
    owner: nn.Module
    layers: Collection[str] = ()  # that are called as they are
    lists: Container[str] = ()
    fixed: tuple[slice, ...] = (slice(0), slice(-1, None), slice(1, None), slice(None))  # dimensions, to try in turn
    read: dict[nn.Module, set[str]] = field(default_factory=dict)  # the plain attributes that any run read
    strangers: list[Tensor] | None = None  # where a list, it collects the tensors that `owner` lacks
    odd_dtypes: list[str] = field(default_factory=list)

    def run(self, training: Container[str], restate: bool) -> list[Call]:
        try:
            return self.attempt(training, restate)
        except InputError:
            raise
        except Exception:
            if len(self.fixed) == 1:
                raise
            self.fixed = self.fixed[1:]  # it may need true ints, as for numpy or a dict's key
            return self.run(training, restate)

    def attempt(self, training: Container[str], restate: bool) -> list[Call]:
        texts = {id(x): member(key, self.lists) for key, x in weights_of(self.owner).items()}

        def text_of(x: Tensor) -> str:
            if id(x) in texts:
                return texts[id(x)]
            if self.strangers is not None:
                self.strangers.append(x)
                return "stranger"
            with torch._C.DisableTorchFunction(), _disable_current_modes():
                if x.is_cpu and x.numel() <= MOST_VALUES and not x.requires_grad:
                    return f"torch.tensor({spell(x.tolist())}, dtype={x.dtype})"
            raise recorder.refuse("uses a tensor that is no input, parameter or buffer")

        devices = [str(x.device) for x in self.inputs.tensors.values() if x.ndim and not x.is_meta]
        recorder = Recorder(self.name, text_of, [*devices, "cpu"][0], restate=restate, fixed=self.fixed[0])
        tensors = {name: stand_in(f"the input {name}", x) for name, x in self.inputs.tensors.items()}
        for name, x in tensors.items():
            recorder.admit(x, name, is_input=True)
        with (
            self.restored(),
            torch.compiler.set_stance("force_eager"),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            for path, module in self.owner.named_modules():
                module.training = path in training
                if path in self.layers:
                    vars(module)["forward"] = partial(recorder.call_layer, module, member(path, self.lists))
            with (
                warnings.catch_warnings(action="ignore"),
                self.watched(),
                self.lengths_as_sizes(),
                Placeless() as placeless,
                Weightless(),
                recorder,
            ):
                result = self.inputs.call(self.function, tensors)
            recorder.add(Call(RETURN, (mapped(recorder.traced, result),)))
        if placeless.saw_autocast:
            recorder.refuse("uses autocast: give it tensors of the dtype to compute in")
        if any(x.text.startswith("torch.") for call in recorder.calls for y in call.written for x in aliases(y)):
            recorder.refuse("changes a tensor that is no input, parameter or buffer")
        if recorder.refusal:
            raise recorder.refusal
        self.odd_dtypes = recorder.odd_dtypes
        return needed(recorder.calls)

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        thread = threading.get_ident()

        def get(module: nn.Module, name: str) -> Any:
            plain = name not in BOOKKEEPING and name in object.__getattribute__(module, "__dict__")
            if threading.get_ident() == thread:
                self.read.setdefault(module, set()).update([name] * plain)
            return object.__getattribute__(module, name)

        with mock.patch.object(nn.Module, "__getattribute__", get):
            yield

    @contextlib.contextmanager
    def lengths_as_sizes(self) -> Iterator[None]:
        """Python's own len gives only true ints, which would fix the batch size."""
        functions = [self.function, *(type(module).forward for module in self.owner.modules())]
        with contextlib.ExitStack() as stack:
            for names in (getattr(function, "__globals__", {}) for function in functions):
                if "len" not in names and not names.get("__name__", "").startswith("torch."):
                    names["len"] = lambda x: x.size(0) if isinstance(x, Tensor) else len(x)
                    stack.callback(names.pop, "len")
            yield

    def exceptions(self, mode: bool) -> list[str]:
        """What an override of train(mode) leaves in the other mode, as when it keeps a norm frozen."""
        with self.restored():
            self.owner.train(mode)
            modules = self.owner.named_modules()
            return [f"{member(path, self.lists)}.training = {not mode}" for path, x in modules if x.training != mode]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        modules = list(self.owner.modules())
        tables = [table for x in modules for table in (vars(x), x._parameters, x._buffers, x._modules)]
        saved = [dict(table) for table in tables]
        try:
            yield
        finally:
            pairs: Any = list(zip(tables, saved, strict=True))
            changed = [name for now, old in pairs for name, x in now.items() if old.get(name, ...) is not x]
            for table, old in pairs:
                table.clear()
                table.update(old)
        if changed := [name for name in changed if name not in ("training", "forward")]:
            raise InputError(f"{self.name} sets the attribute {changed[0][:80]!r}: only buffers may change, in place")

    def modes(self, restate: bool) -> Modes:
        paths = {module: path for path, module in self.owner.named_modules()}
        resting, training = self.run((), restate), self.run(set(paths.values()), restate)
        asked = [paths[x] for x, names in self.read.items() if x in paths and "training" in names]
        asked = [path for path in asked if path not in self.layers]
        if text(resting) != text(training) and text(resting) != text(self.run((), restate)):
            raise InputError(f"{self.name} does something else in each call, such as drawing Python's random numbers")
        switches = tuple(f"{member(path, self.lists)}.training" for path in asked)
        codes = dict(zip(asked, distinct_sets(len(asked)), strict=False))
        trials = range(len(set[int]().union(*codes.values())))
        mixed = [self.run([path for path in asked if trial in codes[path]], restate) for trial in trials]
        if (
            merged := with_flags(resting, training, mixed, dict(zip(codes.values(), switches, strict=True)))
        ) is not None:
            return Modes((merged,))
        return Modes((resting, training), switches)


def distinct_sets(count: int) -> Iterator[tuple[int, ...]]:
    """For each of `count` modules, the few trials in which it trains. No set holds another, so a mix of two shows."""
    trials = next(n for n in itertools.count(1) if math.comb(n, (n + 1) // 2) >= count)
    return itertools.combinations(range(trials), (trials + 1) // 2)


def text(calls: list[Call]) -> str:
    return "\n".join(Writer(calls, (), "device").lines())


def with_flags(
    resting: list[Call], training: list[Call], mixed: list[list[Call]], switches: dict[tuple[int, ...], str]
) -> list[Call] | None:
    """One run for every mode, if each module's mode is only handed on, as to dropout."""
    texts = {text(run) for run in (resting, training, *mixed)}
    if len({re.sub(r"\b(True|False)\b", "", one) for one in texts}) > 1:
        return None
    merged = []
    for calls in zip(resting, training, *mixed, strict=True):
        for own, trained, *others in zip(*(leaves((x.args, x.kwargs)) for x in calls), strict=True):
            if type(own) is not bool or {trained, *others} == {own}:
                merged.append(own)
            elif trained != own and (switch := switches.get(tuple(i for i, x in enumerate(others) if x != own))):
                merged.append(Formula("not " * own + escaped(switch)))
            else:
                return None
    arguments = iter(merged)
    for call in resting:
        call.args, call.kwargs = mapped(lambda _: next(arguments), (call.args, call.kwargs))
    return resting
