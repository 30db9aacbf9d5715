"""From a function or a module, with examples, to a Program."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._prims_common import clone_preserve_strides
from torch.utils._pytree import tree_leaves

from gemmsmith.artifact.program import Program, in_order
from gemmsmith.codegen.render import render
from gemmsmith.errors import InputError
from gemmsmith.fusing.assembly import Inputs, Trace, left_in, modes_after, with_tensors
from gemmsmith.fusing.capture import plain_attention
from gemmsmith.fusing.graph_pass import GraphPass
from gemmsmith.fusing.nodes import META, aliases, written
from gemmsmith.fusing.skeleton import Skeleton, assignment, is_literal, like, member
from gemmsmith.fusing.watching import first_line
from gemmsmith.runtime.guards import Guards, alike, describe


def name_of(function: Any) -> str:
    function = function.func if isinstance(function, functools.partial) else function
    name = str(getattr(function, "__name__", type(function).__name__))
    return name if name.isidentifier() else "function"


def parameters_of(function: Any, positional: int, keywords: Collection[str]) -> list[str]:
    """Those of `keywords` that it takes after so many arguments."""
    try:
        parameters = [*inspect.signature(getattr(function, "forward", function)).parameters.values()]
    except (TypeError, ValueError):
        return []
    names = [x.name for at, x in enumerate(parameters) if at >= positional or x.kind is x.KEYWORD_ONLY]
    return [name for name in keywords if name in names or any(x.kind is x.VAR_KEYWORD for x in parameters)]


def read_function(
    function: Callable[..., Any],
    examples: Sequence[Any],
    keywords: dict[str, Any] | None = None,
    *,
    precision: str = "full",
    dynamic_rows: bool = False,
    on_gpu: bool = False,
) -> Program:
    """Runs the function too, to see that the trace is the same. `on_gpu` says where meta examples stand for."""
    if not callable(function):
        raise InputError(f"expected a function or a module, got {type(function).__name__}")
    function = getattr(function, "_orig_mod", function)  # from torch.compile
    name, is_module = name_of(function), isinstance(function, nn.Module)
    owner = getattr(function, "__self__", None)
    method = isinstance(owner, nn.Module) and getattr(owner, name, None) == function
    callee: Any = function.forward if isinstance(function, nn.Module) else function
    try:
        if is_module and Guards.layer(function) is not type(function):
            raise InputError("has a hook or another forward than its class's: remove that while you call fuse")
        try:
            inputs = Inputs(callee, examples, keywords or {})
        except TypeError as error:
            raise InputError(f"does not fit its examples: {error}") from None
        places = [x.device for x in tree_leaves(inputs.values) if isinstance(x, Tensor) and x.ndim and not x.is_meta]
        device = [*places, torch.device("cuda:0" if on_gpu else "cpu")][0]
        call = member("self", name) if method else "self.forward" if is_module else "self"
        trace = Trace(owner if method else function, call, inputs, stands_for_layer=is_module, device=device)
        graphs = trace.fused(graph_pass := GraphPass(precision, dynamic_rows))
        model, body, plain = model_for(trace), trace.body(graphs), trace.body(trace.copies())
        own = described(trace, model)
        check_against(function, trace, trace.code(plain, model, own))
    except InputError as error:
        code = getattr(inspect.unwrap(getattr(callee, "func", callee)), "__code__", None)
        where = f" ({code.co_filename}, line {code.co_firstlineno})" if code and ", line " not in str(error) else ""
        raise InputError(f"{name} {error}{where}") from None
    unchecked = trace.body(trace.copies(), checks=False)
    reference = render(
        "module/reference.py.j2", model=model, body=unchecked, inputs=inputs, aliases=trace.aliases_in(plain)
    )
    return Program(name, in_order(graph_pass.parts.values()), left_in(graphs), trace.code(body, model, own), reference)


def model_for(trace: Trace) -> str:
    """ModelNew without its forward."""
    skeleton, original = Skeleton(), trace.original
    setup = [] if getattr(original, "training", True) else ["self.eval()"]
    setup += skeleton.members("self", original) if isinstance(original, nn.Module) else ()
    members = dict(skeleton.made)
    for name, place in trace.assumptions.aliases.items():
        if id(place.value) in members:  # under a second name, the state dict would have it twice
            setup.append(f"vars(self)[{name!r}] = {members[id(place.value)]}")
        else:
            setup += skeleton.add("self", name, place.value)
    made = set(skeleton.made.values()) | {"self"}
    for entry in trace.assumptions.entries.values():
        owner, _, name = (entry.own or "").rpartition(".")
        if owner in made and name.isidentifier() and entry.text.endswith(name) and is_literal(entry.value):
            holder = trace.assumptions.evaluate(entry.text.rpartition(".")[0])
            if not type(holder).__module__.startswith("torch.") and name in vars(holder):
                setup.append(assignment(owner, name, repr(entry.value)))
    exceptions = {
        mode: [
            f"{skeleton.made.get(id(root.get_submodule(path)), 'self')}.training = {training}"
            for root in trace.roots.values()
            for path, training in modes_after(root, mode).items()
            if training != mode
        ]
        for mode in (True, False)
    }
    return render("module/skeleton.py.j2", setup=setup, exceptions={mode: x for mode, x in exceptions.items() if x})


def described(trace: Trace, model: str) -> dict[str, str]:
    """What a new ModelNew has in the places that the original is checked in."""
    exec(model, names := dict[str, Any](torch=torch, inf=math.inf, nan=math.nan))
    with META:
        new, found = names["ModelNew"](), {}
    for text in filter(None, (entry.own for entry in trace.assumptions.entries.values())):
        with contextlib.suppress(AttributeError):
            found[text] = describe(trace.assumptions.evaluate(text, self=new))
    return found


def check_against(function: Callable[..., Any], trace: Trace, code: str) -> None:
    """`code` makes the same calls as the function, so the results may differ only by a nondeterministic operator."""
    nodes = [node for _, graph in trace.graphs for node in graph.nodes]
    held = {x: x.meta["place"].value for x in nodes if "place" in x.meta and not x.meta["place"].of_argument}
    modules = [module for root in trace.roots.values() for module in root.modules()]
    if any(getattr(x, "is_meta", False) for x in (*held.values(), *nn.ModuleList(modules).parameters())):
        return
    changing = [held[x] for node in nodes for y in written(node) for x in aliases(y) if x in held]
    changing += [x for one in modules for x in (*one._buffers.values(), getattr(one, "max_norm", 0) and one.weight)]
    changing = [x for x in changing if isinstance(x, Tensor)]
    exec(code, names := dict[str, Any](torch=torch, _Guards=Guards, _public={}))

    def outcome(one: Callable[..., Any]) -> list[Any]:
        """On copies of the examples. What it changes is put back, and so are the random number generators."""
        tables = [(table, dict(table)) for module in modules for table in (vars(module), module._buffers)]
        saved, copy = [x.detach().clone() for x in changing], functools.cache(copy_of)
        with torch.random.fork_rng([trace.device] * (trace.device.type == "cuda")), plain_attention():
            with trace.device:
                args, kwargs = with_tensors(copy, (trace.inputs.args, trace.inputs.kwargs))
            try:
                return tree_leaves((one(*args, **kwargs), args, kwargs, [x.detach().clone() for x in changing]))
            finally:
                for x, old in zip(changing, saved, strict=True):
                    x.data.copy_(old)
                for table, before in tables:
                    table.update(before)

    for mode in (False, True) if modules else (None,):
        with trace.in_mode(mode):
            try:
                theirs, ours = outcome(function), outcome(names["bind"](trace.original))
            except Exception as error:
                raise InputError(f"fails on its examples: {type(error).__name__}: {first_line(error)}") from error
        if len(ours) != len(theirs) or not all(map(is_close, ours, theirs)):
            raise InputError("gives another result than its trace, as when it keeps a cache: make that an argument")


def copy_of(x: Tensor) -> Any:
    return eval(like(x), {"torch": torch}) if x.is_meta else clone_preserve_strides(x.detach())


def is_close(x: Any, y: Any) -> bool:
    if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
        return alike(x, y)
    if (x.shape, x.dtype) != (y.shape, y.dtype) or not (x.is_floating_point() and x.numel()):
        return x.dtype == y.dtype and x.shape == y.shape and bool(torch.isclose(x, y, equal_nan=True).all())
    slack = max(1e-4, 4 * torch.finfo(x.dtype).eps) * float(y.detach().nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(x, y, rtol=0, atol=slack, equal_nan=True)
