"""Reads a KernelBench-style file: a Model, get_inputs and get_init_inputs. The file is executed."""

import contextlib
import json
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves

from gemmsmith.artifact.model import INTERFACE, Model
from gemmsmith.artifact.program import Program, arguments_for, in_order
from gemmsmith.codegen.render import render
from gemmsmith.errors import InputError
from gemmsmith.fusing.assembly import Inputs, Trace, left_in, with_tensors
from gemmsmith.fusing.carrying import carried
from gemmsmith.fusing.graph_pass import GraphPass
from gemmsmith.fusing.nodes import META, aliases, call_part, dtype_name, is_tensor, written
from gemmsmith.fusing.writing import GraphWriter
from gemmsmith.ops.matmul.epilogue import ACTIVATIONS
from gemmsmith.ops.matmul.problem import REAL_FORMATS, Problem, check_cast
from gemmsmith.runtime.guards import describe

MODULE_NAME = "gemmsmith_problem_file"
MOST_VALUES = 64  # of a global tensor that is written out as a constant
NOT_RANDOM = {"tensor", "as_tensor", "arange", "linspace", "logspace", "full", "ones", "zeros", "eye"}
SILU_IN_STEPS = {("sigmoid.default(x)", f"mul.Tensor({operands})") for operands in ("x, t0", "t0, x")}


def read_problem_file(
    path: Path, *, dtype: str | None = None, precision: str = "full", dynamic_rows: bool = False
) -> tuple[Problem, Model | Program]:
    """One product or layer if that is all that the file holds, and else a program and its first problem.

    With a `dtype`, the model and its floating-point inputs are cast to it, as KernelBench's evaluator does.
    """
    if dtype:
        check_cast(dtype)
    with executed(path) as names:
        location = Path(names["__file__"])
        if not (isinstance(names.get("Model"), type) and issubclass(names["Model"], nn.Module)):
            raise InputError("it defines no Model that is a torch.nn.Module")
        with OnMetaDevice():
            settings = called(names, "get_init_inputs", names["Model"], "constructor")
            model = names["Model"](*settings[0], **settings[1])
            args, kwargs = called(names, "get_inputs", model.forward, "forward")
            if dtype:
                own = {
                    dtype_name(x) for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.is_floating_point()
                }
                if own and own.isdisjoint(("float32", dtype)):
                    raise InputError(f"--dtype {dtype} contradicts its inputs, which are {' and '.join(sorted(own))}")
                model.to(wanted := getattr(torch, dtype))
                args, kwargs = with_tensors(lambda x: x.to(wanted) if x.is_floating_point() else x, (args, kwargs))
        device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")  # for a forward that asks
        default = torch.get_default_dtype()
        values: dict[str, Any] = {"default": default if default != torch.float32 else None, "cast": dtype}
        source = render("module/carried.py.j2", source=carried(location, {"Model"}, False), **values)
        try:
            trace = Trace(model, "self.forward", Inputs(model.forward, args, kwargs), aliased=False, device=device)
            inline_globals(trace)
            graph_pass = GraphPass(precision, dynamic_rows, (*REAL_FORMATS, "complex64"))
            single = as_one_layer(graph_pass, graphs := trace.fused(graph_pass))
            if not single and any(problem.dtype == "complex64" for problem in graph_pass.parts):
                graphs = trace.fused(graph_pass := GraphPass(precision, dynamic_rows))
            for node in (x for graph in graphs for x in graph.nodes if single and x.target is call_part):
                node.update_arg(0, "_run")
            body = trace.body(graphs)
        except InputError as error:
            raise InputError(f"Model.forward {error}") from None
        own_values = described(trace, source, settings)
        if single:
            code = trace.code(body, source, own_values, bindable=False)
            taken = tuple(name for name in INTERFACE if name in names)
            return replace(single, dynamic="m" if dynamic_rows else None), Model(recorded_name(path), code, taken)
        whole = carried(location, {"Model", "get_init_inputs"}, True)
        reference = render("module/carried_reference.py.j2", source=whole, inputs=trace.inputs, **values)
        parts, code = in_order(graph_pass.parts.values()), trace.code(body, source, own_values)
        return cast(Problem, parts[0].problem), Program(recorded_name(path), parts, left_in(graphs), code, reference)


def called(names: dict[str, Any], function: str, method: Any, what: str) -> tuple[list[Any], dict[str, Any]]:
    if not callable(names.get(function)):
        raise InputError(f"it defines no {function}(): a problem file needs Model, get_inputs and get_init_inputs")
    if not isinstance(values := names[function](), list | tuple | dict):
        raise InputError(f"{function}() returns {type(values).__name__}, where a list is expected")
    try:
        return arguments_for(method, values)
    except TypeError as error:
        raise InputError(f"{function}() does not fit Model's {what}: {error}") from None


def inline_globals(trace: Trace) -> None:
    """ModelNew has Model's members, but not the globals of its forward."""
    for _, graph in trace.graphs:
        changed = {x for node in graph.nodes for y in written(node) for x in aliases(y)}
        for node in (x for x in graph.nodes if "place" in x.meta):
            place = node.meta["place"]
            if "__globals__" in place.text:
                x = place.value
                if (
                    not isinstance(x, Tensor)
                    or x.is_meta
                    or x.numel() > MOST_VALUES
                    or x.requires_grad
                    or node in changed
                ):
                    raise InputError(f"uses {place.label}, which is no input, parameter or buffer: make it one")
                numbers = GraphWriter(fx.Graph(), ()).spell(x.tolist())
                node.meta["text"] = f"torch.tensor({numbers}, dtype={x.dtype})"
                del node.meta["place"]


def described(trace: Trace, source: str, settings: tuple[list[Any], dict[str, Any]]) -> dict[str, str]:
    """What the carried constructor leaves in the places that forward reads. That must be what Model's own leaves."""
    exec(source, names := dict[str, Any](torch=torch, __name__=MODULE_NAME))
    with OnMetaDevice():
        new, found = names["_Model"](*settings[0], **settings[1]), {}
    for entry in trace.assumptions.entries.values():
        if not entry.of_argument and not re.search(r"__globals__|type\(self\)\.(forward|__mro__)", entry.text):
            found[entry.text] = describe(trace.assumptions.evaluate(entry.text, self=new))
            if found[entry.text] != describe(entry.value):
                raise InputError(f"Model's constructor gives {entry.label} another value each time: make it a buffer")
    return found


def as_one_layer(graph_pass: GraphPass, graphs: list[fx.Graph]) -> Problem | None:
    """If all is one product between views, with perhaps a bias and one of the command line's activations."""
    (part, *others), results = graph_pass.parts.values(), [graph.output_node().args[0] for graph in graphs]
    problem = part.problem
    calls = [[x for x in graph.nodes if x.target is call_part] for graph in graphs]
    if (
        others
        or not isinstance(problem, Problem)
        or left_in(graphs)
        or problem.triangle
        or {len(x) for x in calls} != {1}
        or not all(map(is_tensor, results))
    ):
        return None
    activation = activation_named(problem.chain.written.steps) if problem.chain else None
    return (
        replace(problem, chain=None, activation=activation, result="full") if activation or not problem.chain else None
    )


def activation_named(steps: Sequence[object]) -> str | None:
    calls = tuple(re.sub(r"\w+ ?= ?", "", str(step)) for step in steps)  # without the results' and the keywords' names
    for name, one in ACTIVATIONS.items():
        if calls == (f"{one.function}.default({', '.join(['x', *map(json.dumps, one.options.values())])})",):
            return name
    return "silu" if calls in SILU_IN_STEPS else None


class OnMetaDevice(TorchFunctionMode):
    """Puts new tensors on the meta device, so that they need no memory and no GPU.

    Small ones that are not random keep their values, since a constructor may read them.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {key: x for key, x in (kwargs or {}).items() if key != "pin_memory"}
        if func in (Tensor.cuda, Tensor.cpu, Tensor.pin_memory):
            return args[0]
        if func is Tensor.to and len(args) > 1 and type(args[1]) in (str, int, torch.device):
            args = (args[0], args[0].device, *args[2:])
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if func in _device_constructors() or kwargs.get("device") is not None:
            placed = kwargs | {"device": META}
            small = (
                func.__name__ in NOT_RANDOM
                and not any(x.is_meta for x in tensors)
                and func(*args, **placed).numel() <= 1 << 16
            )
            kwargs = kwargs | {"device": "cpu"} if small else placed
        if len({x.is_meta for x in tensors}) > 1 and getattr(func, "__name__", "") != "__set__":
            args, kwargs = with_tensors(lambda x: x if x.is_meta else x.detach().to(META), (args, kwargs))
        elif len({x.is_meta for x in tensors}) > 1:  # x.data = y, across devices
            args = (args[0], torch.empty_like(args[1], device=args[0].device))
        return func(*args, **kwargs)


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
            with OnMetaDevice():
                exec(compile(location.read_bytes(), location, "exec", dont_inherit=True), vars(module))
            yield vars(module)
    except InputError as error:
        raise InputError(f"{path}: {error}".replace(f"({location}, line", "(line")) from None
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
        stack.enter_context(torch.random.fork_rng([]))
        stack.callback(torch.set_default_device, None)
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(vars(sys).update, path=sys.path, argv=sys.argv, dont_write_bytecode=sys.dont_write_bytecode)
        vars(sys).update(path=[str(path.parent), *sys.path], argv=[str(path)], dont_write_bytecode=True)
        sys.modules[MODULE_NAME] = module
        stack.callback(sys.modules.pop, MODULE_NAME)
        yield module
