"""From a function with examples, or from a problem file, to a Program."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gemmsmith.artifact.model import Method
from gemmsmith.artifact.program import Program
from gemmsmith.errors import InputError
from gemmsmith.ops.matmul.problem import check_cast
from gemmsmith.tracing.arguments import Arguments, is_literal, is_reserved
from gemmsmith.tracing.assembly import Construction, assemble
from gemmsmith.tracing.constructor import as_it_stands, called_layers, follow_arguments, lists_of, with_modules
from gemmsmith.tracing.meta import Placeless, Weightless, dtype_name, stand_in
from gemmsmith.tracing.problem_file import ModelFile, executed, recorded_name
from gemmsmith.tracing.replay import replay_constructor
from gemmsmith.tracing.runs import Subject
from gemmsmith.tracing.terms import is_attribute
from gemmsmith.tracing.weights import Step, weights_of


def read_program_file(
    path: Path, *, dtype: str | None = None, precision: str = "full", dynamic_rows: bool = False
) -> Program:
    """With a `dtype`, the model and its floating-point inputs are cast to it, as KernelBench's evaluator does."""
    if dtype:
        check_cast(dtype)
    with executed(path) as names:
        file = ModelFile(names)

        def construct(changes: dict[str, Any]) -> tuple[nn.Module, list[Step]]:
            try:
                model, steps = file.construct(changes)
            except InputError:
                model, steps = replay_constructor(lambda: file.settings.call(file.model, changes))
            return model, with_modules(model, steps)

        for parameter in file.inputs.parameters:
            if is_reserved(parameter.name):
                raise InputError(
                    f"Model has an argument called {parameter.name}, a name that ModelNew needs: rename it"
                )
        model, steps = construct({})
        if dtype:
            cast(file.inputs, model, dtype)
        subject = Subject("Model.forward", model, file.inputs, model, called_layers(model, steps), lists_of(model))
        modes = subject.modes(restate=True)
        named, fixed = follow_arguments(file.settings, construct, steps, lambda other, _: reads_alike(subject, other))
        method = Method(file.settings.signature(), fixed)
        made = Construction(named, method, file.settings.spelled_values(), dtype)
        return assemble(recorded_name(path), subject, modes, made, precision, dynamic_rows)


def cast(inputs: Arguments, model: nn.Module, dtype: str) -> None:
    floats = {name: x for name, x in inputs.tensors.items() if x.is_floating_point()}
    own = {dtype_name(x.dtype) for x in floats.values()}
    if own and own.isdisjoint(("float32", dtype)):
        raise InputError(f"--dtype {dtype} contradicts its inputs, which are {' and '.join(sorted(own))}")
    inputs.leaves |= {name: stand_in(name, x).to(getattr(torch, dtype)) for name, x in floats.items()}
    with Placeless(), Weightless():
        model.to(getattr(torch, dtype))


def reads_alike(subject: Subject, other: nn.Module) -> bool:
    """Whether forward finds the same in another model, but for the weights and the settings of called layers."""
    pairs = zip(subject.owner.named_modules(), other.modules(), strict=True)
    for (path, ours), theirs in pairs:
        if type(ours) is not type(theirs) or vars(ours).keys() != vars(theirs).keys():
            return False
        for name in subject.read.get(ours, ()) if path not in subject.layers else ():
            one, two = vars(ours)[name], vars(theirs)[name]
            if not (one is two or isinstance(one, Tensor) or (is_literal([one, two]) and one == two)):
                return False
    return True


def read_function(
    function: Callable[..., Any], examples: Sequence[Any], *, precision: str = "full", dynamic_rows: bool = False
) -> Program:
    return trace_function(function, examples, precision=precision, dynamic_rows=dynamic_rows)[0]


def trace_function(
    function: Callable[..., Any], examples: Sequence[Any], *, precision: str = "full", dynamic_rows: bool = False
) -> tuple[Program, nn.Module | None]:
    """Also the module to give to the program's `bind`, if the function reads anything but its arguments."""
    if not callable(function):
        raise InputError(f"expected a function or a module, got {type(function).__name__}")
    name = name_of(function)
    inputs = arguments_of(name, function, examples)
    owner = getattr(function, "__self__", function)
    try:
        if not isinstance(owner, nn.Module):
            owner = holder(name, function, inputs)
        if any(map(nn.parameter.is_lazy, owner.parameters())):
            raise InputError(f"{name} has lazy parameters: call it once first")
        steps = with_modules(owner, as_it_stands(owner))
        subject = Subject(name, function, inputs, owner, called_layers(owner, steps), lists_of(owner))
        made = Construction(steps, Method("(self)", {}))
        program = assemble(name, subject, subject.modes(restate=True), made, precision, dynamic_rows)
    except InputError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300]
        raise InputError(f"{name} fails on its examples: {type(error).__name__}: {cause}") from error
    return program, owner if "def bind(" in program.code else None


def name_of(function: Any) -> str:
    function = function.func if isinstance(function, functools.partial) else function
    name = str(getattr(function, "__name__", type(function).__name__))
    return name if name.isidentifier() else "function"


def arguments_of(name: str, function: Any, examples: Sequence[Any]) -> Arguments:
    """One parameter for each example, under the function's own name for it where that will do."""
    names: list[str] = []
    try:
        signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
        bound = signature.bind(*examples).arguments
        names = [word for word in bound if signature.parameters[word].kind is not inspect.Parameter.VAR_POSITIONAL]
    except ValueError:  # one of torch's own functions
        pass
    except TypeError as error:
        raise InputError(f"the examples do not fit {name}: {error}") from None
    parameters = [inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
    for index, example in enumerate(examples):
        word = names[index] if index < len(names) else f"x{index + 1}"
        while is_reserved(word) or word in names[:index] + names[index + 1 :] or word in (x.name for x in parameters):
            word = f"x{word}"
        default = example if is_literal(list(examples[index:])) else inspect.Parameter.empty
        parameters.append(parameters[0].replace(name=word, default=default))
    return Arguments(inspect.Signature(parameters), examples)


def holder(name: str, function: Callable[..., Any], inputs: Arguments) -> nn.Module:
    """A module of all the modules and tensors that a plain function reads, under its names for them."""
    subject, again = (Subject(name, function, inputs, nn.Module(), strangers=[]) for _ in range(2))
    for each in (subject, again):  # what two runs do not share, the function makes itself
        each.run((), restate=False)
    owner, names = nn.Module(), {id(x): name for name, x in closed_over(function)}

    def free_name(x: object, stem: str) -> str:
        others = (f"{stem}_{count}" for count in range(1, len(dir(owner))))
        return next(name for name in (names.get(id(x), ""), *others) if is_attribute(name) and not hasattr(owner, name))

    for module in subject.read:
        if module in again.read and module not in set(owner.modules()):
            owner.add_module(free_name(module, "layer"), module)
    for x in subject.strangers or ():
        if x in set(again.strangers or ()) and x not in set(weights_of(owner).values()):
            register = owner.register_parameter if isinstance(x, nn.Parameter) else owner.register_buffer
            register(free_name(x, "tensor"), x)  # type: ignore[arg-type]
    return owner


def closed_over(function: Any) -> Iterable[tuple[str, object]]:
    named: dict[str, object] = {}
    with contextlib.suppress(TypeError, ValueError):
        named |= {name: x.default for name, x in inspect.signature(function).parameters.items()}
        variables = inspect.getclosurevars(function)
        named |= {**variables.globals, **variables.nonlocals}
    return named.items()
