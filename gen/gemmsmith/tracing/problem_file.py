"""Reads a KernelBench-style file: a Model, get_inputs and get_init_inputs. The file is executed."""

import contextlib
import inspect
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from gemmsmith.artifact.model import INTERFACE, Method, Model
from gemmsmith.errors import InputError
from gemmsmith.ops.matmul.problem import Problem
from gemmsmith.ops.matmul.spec import ELEMENT_BYTES
from gemmsmith.tracing.arguments import Arguments
from gemmsmith.tracing.constructor import follow_arguments, statements
from gemmsmith.tracing.forward import read_forward
from gemmsmith.tracing.meta import Placeless, Weightless, dtype_name, stand_in
from gemmsmith.tracing.terms import Term, layout, member
from gemmsmith.tracing.weights import Step, read_constructor, weights_of

MODULE_NAME = "gemmsmith_problem_file"


def read_problem_file(path: Path) -> tuple[Problem, Model]:
    """The one product that the file's Model computes, and how to offer it as ModelNew."""
    with executed(path) as names:
        return Study(names).outcome(recorded_name(path))


@contextlib.contextmanager
def executed(path: Path) -> Iterator[dict[str, Any]]:
    """The file's globals. Whatever fails while they are in use is an InputError that names the file."""
    if not str(path).isprintable():
        raise InputError(f"the file name {str(path)[:80]!r} has characters that cannot be printed: rename it")
    if not path.is_file():
        raise InputError(f"no such problem file: {path}")
    location = path.absolute()
    try:
        with contained(location) as module:
            with Placeless(), Weightless():
                exec(compile(location.read_bytes(), location, "exec", dont_inherit=True), vars(module))
            yield vars(module)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(location)]
        where = f"{path}, line {lines[-1]}" if lines else path
        cause = str(error).strip().partition("\n")[0][:300]
        raise InputError(f"{where}: {type(error).__name__}{': ' * bool(cause)}{cause}") from None


def recorded_name(path: Path) -> str:
    """As typed if that stays below the working folder, and else without folders."""
    name = path.name if path.is_absolute() or ".." in path.parts else str(path)
    return f"./{name}" if name.startswith("-") else name


@contextlib.contextmanager
def contained(path: Path) -> Iterator[ModuleType]:
    """A module to run the file in. What it prints goes to standard error, and its settings end with it."""
    module = ModuleType(MODULE_NAME)
    module.__file__ = str(path)
    with contextlib.ExitStack() as stack:
        sys.stdout.flush()
        stdout = os.dup(1)
        stack.callback(os.close, stdout)
        stack.callback(os.dup2, stdout, 1)
        stack.callback(sys.stdout.flush)
        os.dup2(2, 1)
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        stack.enter_context(contextlib.chdir(Path.cwd()))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.enable_grad())
        stack.callback(torch.set_default_device, None)
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(vars(sys).update, path=sys.path, argv=sys.argv, dont_write_bytecode=sys.dont_write_bytecode)
        vars(sys).update(path=[str(path.parent), *sys.path], argv=[str(path)], dont_write_bytecode=True)
        sys.modules[MODULE_NAME] = module
        stack.callback(sys.modules.pop, MODULE_NAME)
        yield module


def listed(names: dict[str, Any], function: str) -> list[Any]:
    if not callable(names.get(function)):
        raise InputError(f"it defines no {function}(): a problem file needs Model, get_inputs and get_init_inputs")
    with Placeless(), Weightless():
        values = names[function]()
    if not isinstance(values, list | tuple):
        raise InputError(f"{function}() returns {type(values).__name__}, where a list is expected")
    return list(values)


class ModelFile:
    """A file's Model, and the arguments with which it is built and called."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.names = names
        self.model: Any = names.get("Model")
        if not (isinstance(self.model, type) and issubclass(self.model, nn.Module)):
            raise InputError("it defines no Model that is a torch.nn.Module")
        self.has_constructor = self.model.__init__ is not nn.Module.__init__
        constructor = self.model.__init__ if self.has_constructor else lambda self: None
        self.settings = self.bind(constructor, "get_init_inputs", "constructor")
        self.inputs = self.bind(self.model.forward, "get_inputs", "forward")

    def bind(self, method: Any, function: str, what: str) -> Arguments:
        values = listed(self.names, function)
        try:
            return Arguments(inspect.signature(method), values)
        except TypeError as error:
            raise InputError(f"{function}() does not fit Model's {what}: {error}") from None

    def construct(self, changes: dict[str, Any]) -> tuple[nn.Module, list[Step]]:
        return read_constructor(lambda: self.settings.call(self.model, changes))


class Study(ModelFile):
    """Reads it as one product."""

    def read(self, model: nn.Module) -> Term:
        tensors = {name: stand_in(f"the input {name}", x) for name, x in self.inputs.tensors.items()}
        sources = tensors | {member(key): x for key, x in weights_of(model).items()}
        model.eval()
        term = read_forward(lambda: self.inputs.call(model, tensors), sources)
        model.train()
        if term != read_forward(lambda: self.inputs.call(model, tensors), sources):
            raise InputError("Model.forward computes one thing in training and another in eval mode")
        return term

    def outcome(self, file: str) -> tuple[Problem, Model]:
        try:
            model, steps = self.construct({})
        except InputError:
            # If forward is refused too, its operator says more: batch_norm, rather than how its buffers are made.
            with contextlib.suppress(RuntimeError):
                with Placeless(), Weightless():
                    model = self.settings.call(self.model, {})
                self.read(model)
            raise
        term = self.read(model)
        named, fixed = follow_arguments(
            self.settings, self.construct, steps, lambda other, resized: resized or self.read(other) == term
        )
        return problem_of(term), Model(
            file=file,
            constructor=Method(self.settings.signature(), fixed) if self.has_constructor else None,
            setup=statements(named),
            forward=Method(self.inputs.signature(), self.inputs.others()),
            operands=tuple(operand.text for operand in term.operands),
            result_views=term.text,
            taken_names=tuple(name for name in INTERFACE if name in self.names),
        )


def problem_of(term: Term) -> Problem:
    dtype = dtype_name(term.tensor.dtype)
    if dtype not in ELEMENT_BYTES:
        raise InputError(f"the operands are {dtype}, and the kernels take {', '.join(ELEMENT_BYTES)}")
    (a, transpose_a), (b, transpose_b) = (layout(operand.tensor) for operand in term.operands[:2])
    return Problem(a, b, transpose_a, transpose_b, dtype, bias=len(term.operands) > 2, activation=term.activation)
