"""Traces a call in each of its modes, runs the graph pass, and puts the results together as a Program."""

import contextlib
import copy
import inspect
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from gemmsmith.codegen.render import render
from gemmsmith.errors import InputError, check_choice
from gemmsmith.fusing.assumptions import Assumptions, Place, is_reserved
from gemmsmith.fusing.attention import ATTENTION, restate_wide_heads
from gemmsmith.fusing.capture import Capture
from gemmsmith.fusing.graph_pass import GraphPass
from gemmsmith.fusing.nodes import (
    META,
    call_layer,
    call_part,
    dtype_name,
    name_of,
    require,
    shares_memory,
    stand_in,
    store,
    tensors_read,
    val,
    written,
)
from gemmsmith.fusing.products import SPELLINGS
from gemmsmith.fusing.skeleton import is_literal, like
from gemmsmith.fusing.writing import GraphWriter, is_light
from gemmsmith.ops.matmul.problem import REAL_FORMATS, Problem
from gemmsmith.ops.matmul.spec import PRECISIONS
from gemmsmith.runtime.guards import describe

REGROUPINGS = {"reshape", "reshape_as", "flatten", "unflatten", "contiguous", "permute", "squeeze", "resolve_conj"}


class Inputs:
    """One call of a function, by parameter. A parameter whose default cannot be spelled is left to that default."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        try:
            signature = inspect.signature(function)
        except ValueError:  # one of torch's own functions
            signature = inspect.signature(lambda *x, **options: None)
        bound = signature.bind(*args, **kwargs)
        self.args, self.kwargs, self.values = list(args), kwargs, dict[str, Any]()
        self.parameters: list[inspect.Parameter] = []
        self.handed_on: list[str] = []
        skipped = False
        for name, one in signature.parameters.items():
            starred = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}.get(one.kind.name, "")
            default = one.default if is_literal(one.default) else one.empty
            if name not in bound.arguments and not starred and default is one.empty:
                skipped = True
                continue
            own = name
            while is_reserved(own) or (own != name and own in signature.parameters):
                own = f"x{own}"
            self.values[own] = bound.arguments.get(name, {"*": (), "**": {}}.get(starred, default))
            kind = one.KEYWORD_ONLY if skipped and not starred else one.kind
            self.parameters.append(inspect.Parameter(own, kind, default=default))
            self.handed_on.append(f"{name}={own}" if kind is one.KEYWORD_ONLY else starred + own)
        for x in tree_leaves(self.values):
            if isinstance(x, Tensor) and (x.layout is not torch.strided or x.is_nested):
                raise InputError("is given a sparse or nested tensor, where a dense one is expected")
        for name, x in [*kwargs.items(), *self.values.items()]:
            if not is_literal(with_tensors(lambda _: None, x)):
                odd = next((y for y in tree_leaves(x) if not (isinstance(y, Tensor) or is_literal(y))), x)
                raise InputError(
                    f"is given a {type(odd).__name__} as {name}, which a saved source cannot build: "
                    "pass the tensors and numbers that it holds"
                )

    @property
    def signature(self) -> str:
        """A parameter that has lost its default takes those of the earlier ones with it."""
        last = max((at for at, x in enumerate(self.parameters) if x.default is x.empty and x.kind < 2), default=0)
        parameters = [x.replace(default=x.empty) if at < last else x for at, x in enumerate(self.parameters)]
        return str(inspect.Signature(sorted(parameters, key=lambda x: x.kind)))[1:-1]

    @property
    def arguments(self) -> str:
        forms = {"VAR_POSITIONAL": "*{0}", "KEYWORD_ONLY": "{0}={0}", "VAR_KEYWORD": "**{0}"}
        return ", ".join(forms.get(x.kind.name, "{0}").format(x.name) for x in self.parameters)

    def spelled(self) -> str:
        """For get_inputs(). The keywords are given even if there are none, where a list could be mistaken for them."""
        spell = type("Spelled", (str,), {"__repr__": str.__str__})
        args, kwargs = with_tensors(lambda x: spell(like(x)), (self.args, self.kwargs))
        return repr([args, kwargs] if kwargs or (len(args) == 2 and isinstance(args[1], dict)) else args)


def with_tensors(convert: Any, tree: Any) -> Any:
    return tree_map_only(Tensor, convert, tree)


@dataclass
class Trace:
    """`call` is what is traced, such as "self.forward". Each graph comes with the modes under which it holds."""

    original: Any
    call: str
    inputs: Inputs
    aliased: bool = True
    stands_for_layer: bool = True  # and not just for one of its methods
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def __post_init__(self) -> None:
        self.graphs: list[tuple[list[Place], fx.Graph]] = []
        apart = with_tensors(stand_in, self.inputs.values)  # an example that is given twice is two tensors
        self.assumptions = Assumptions({"self": self.original, **apart}, self.aliased)
        first = self.captured(with_grad=True)
        if first.asks_identity:
            same = {id(x): stand_in(x) for x in tree_leaves(self.inputs.values) if isinstance(x, Tensor)}
            self.assumptions.values |= with_tensors(lambda x: same[id(x)], self.inputs.values)
            first = self.captured(with_grad=True)
        self.add(first)
        for mode, with_grad in itertools.product((None, False, True), (True, False)):
            with self.in_mode(mode), torch.set_grad_enabled(with_grad):
                if not any(all(self.assumptions.evaluate(x.text) == x.value for x in one) for one, _ in self.graphs):
                    self.add(self.captured(with_grad))

    def captured(self, with_grad: bool) -> Capture:
        call, capture = f"{self.call}({', '.join(self.inputs.handed_on)})", Capture(self.device, with_grad, True)
        try:
            return capture.run(call, self.assumptions.values)
        except InputError:
            if not capture.sizes:
                raise
        return Capture(self.device, with_grad, False).run(call, self.assumptions.values)  # it may need true ints

    def add(self, capture: Capture) -> None:
        modes = self.assumptions.add(capture)
        for node in capture.graph.nodes:
            if source := node.meta.get("source"):
                place = self.assumptions.place(source)
                node.meta.update(text=place.label, place=place)
                node.meta |= {"is_input": place.of_argument} if node.op == "placeholder" else {}
        recording = Place("torch.is_grad_enabled()", "torch.is_grad_enabled()", capture.with_grad)
        self.graphs.append(([*modes.values(), *[recording] * capture.asks_gradients], capture.graph))

    @property
    def roots(self) -> dict[str, nn.Module]:
        places = {x.label: x.value for x in self.assumptions.aliases.values()} | {"self": self.original}
        return {name: x for name, x in places.items() if isinstance(x, nn.Module)}

    @contextlib.contextmanager
    def in_mode(self, mode: bool | None) -> Iterator[None]:
        before = {x: x.training for root in self.roots.values() for x in root.modules()}
        try:
            for root in self.roots.values() if mode is not None else ():
                for module, training in zip(root.modules(), modes_after(root, bool(mode)).values(), strict=True):
                    module.training = training
            yield
        finally:
            for module, training in before.items():
                module.training = training

    def copies(self) -> list[fx.Graph]:
        return [copy.deepcopy(graph) for _, graph in self.graphs]

    def body(self, graphs: list[fx.Graph], checks: bool = True) -> list[str]:
        """Python for the checks of the arguments, and for a graph in each mode."""
        entries = [x for x in self.assumptions.entries.values() if x.of_argument and checks]
        tensors = sorted(x.label for x in entries if describe(x.value) == "Tensor")
        lines = [
            f"_guards.same({x.label!r}, {x.text}, {spelled(x.value)})"
            for x in entries
            if x.label not in tensors or " is " in x.text
        ] + [f"_guards.tensors({', '.join(tensors)!r}, {', '.join(tensors)})"] * bool(tensors)
        bodies: dict[tuple[str, ...], list[str]] = {}
        for (modes, _), graph in zip(self.graphs, graphs, strict=True):
            written_out = tuple(
                GraphWriter(graph, [*self.assumptions.values, *self.assumptions.aliases], checks).lines()
            )
            bodies.setdefault(written_out, []).append(" and ".join("not " * (not x.value) + x.label for x in modes))
        *others, (last, conditions) = bodies.items()
        for body, some in others:
            lines += [f"if {' or '.join(some)}:", *(f"    {line}" for line in body)]
        if checks and any(len(modes) > 1 for modes, _ in self.graphs):
            asked = ", ".join(x.label for x in self.graphs[0][0])[:300]
            lines.append(f"_guards.require({' or '.join(conditions)}, {f'{asked} all alike, or as they were'!r})")
        return [*lines, *last]

    def code(self, body: list[str], model: str, own: dict[str, str], bindable: bool = True) -> str:
        """`model` defines ModelNew. `own` describes what those expressions give on a new one."""
        entries = [x for x in self.assumptions.entries.values() if not x.of_argument]
        linears = {f"type({x.text[14:-1]}.weight)" for x in entries if x.value is nn.Linear}  # which never lack one
        entries = [x for x in entries if x.text not in linears]
        of_original = [(x.label, x.text, describe(x.value)) for x in entries if bindable]
        of_new = [(x.label, text, own[text]) for x in entries if (text := x.own if self.aliased else x.text) in own]
        shared = [x for x in of_new if x in of_original or not bindable]
        nodes = [node for _, graph in self.graphs for node in graph.nodes]
        weights = any("place" in x.meta and not x.meta["place"].of_argument for x in nodes)
        return render(
            "module/traced.py.j2",
            inputs=self.inputs,
            body=body,
            model=model,
            aliases=self.aliases_in(body),
            tables=[
                sorted((x for x in table if x not in shared or table is shared), key=depth)
                for table in (of_new, of_original, shared)
            ],
            stands_for_layer=bindable and self.stands_for_layer,
            needs_binding=weights or any(".training" in line for line in body),
            bindable=bindable,
        )

    def aliases_in(self, body: list[str]) -> dict[str, Place]:
        words = set(re.findall(r"(?<![.\w])\w+", "\n".join(body)))
        return {name: place for name, place in self.assumptions.aliases.items() if name in words}

    def fused(self, graph_pass: GraphPass) -> list[fx.Graph]:
        check_choice("precision", graph_pass.precision, PRECISIONS)
        for graph in (graphs := self.copies()):
            graph_pass(graph)
        if not graph_pass.parts:
            for graph in (graphs := self.copies()):
                restate_wide_heads(graph)
                graph_pass(graph)
        problems = list(graph_pass.parts)
        if not problems:
            products = [x for x in graphs[0].nodes if name_of(x) in SPELLINGS]
            seen = [sorted({dtype_name(val(x)) for x in tensors_read(node)}) for node in products]
            if odd := next((x for x in seen if len(x) > 1 or not set(x) <= set(REAL_FORMATS)), None):
                kinds = ", ".join(REAL_FORMATS) + ", or complex64 in one product alone" * ("complex64" in odd)
                raise InputError(f"multiplies {' and '.join(odd)} matrices, and the kernels take {kinds}")
            raise InputError(
                f"holds no matrix product to generate: it runs {', '.join(left_in(graphs)[:12]) or 'no operator'}"
            )
        if graph_pass.precision != "full" and all(problem.precision == "full" for problem in problems):
            dtypes = [problem.dtype for problem in problems if isinstance(problem, Problem)]
            holds = f"multiplies {dtypes[0]}" if dtypes else "holds no product but those inside attention"
            raise InputError(f"{holds}, and precision {graph_pass.precision} is for float32 operands of products")
        return graphs


def spelled(value: object) -> str:
    return "torch.Size" if value is torch.Size else value.__name__ if isinstance(value, type) else repr(value)


def depth(entry: tuple[str, str, str]) -> tuple[int, bool]:
    """An object is checked before its members are read, and a class before its size."""
    text = entry[1].removeprefix("_guards.").replace("._modules", "")
    return len(re.findall(r"[.\[]|getattr\(|closed\(", text)), not text.startswith(("layer", "type", "code"))


def modes_after(root: nn.Module, mode: bool) -> dict[str, bool]:
    """By path, what train(mode) would leave. An override may keep a norm frozen, or merge weights: it gets a copy."""
    if all(type(x).train is nn.Module.train for x in root.modules()):
        return {path: mode for path, _ in root.named_modules()}
    weights = {
        id(x): type(x)(x.detach().to(META)) if type(x) is nn.Parameter else x.to(META)
        for x in (*root.parameters(), *root.buffers())
    }
    (twin := copy.deepcopy(root, weights)).train(mode)
    return {path: x.training for path, x in twin.named_modules()}


def left_in(graphs: list[fx.Graph]) -> tuple[str, ...]:
    """The operators that torch computes, without mere views."""
    names = []
    for node in (node for graph in graphs for node in graph.nodes if node.op.startswith("call")):
        results = [x for x in tree_leaves(val(node)) if isinstance(x, Tensor)]
        view = all(any(shares_memory(x, val(read)) for read in node.all_input_nodes) for x in results)
        if node.target is call_layer:
            names.append(type(node.meta["twin"]).__name__)
        elif "obstacle" in node.meta:
            names.append(f"{ATTENTION} ({node.meta['obstacle']})")
        elif node.target not in (call_part, require, store) and not is_light(node) and not node.meta.get("is_plumbing"):
            names += [name_of(node)] * bool(written(node) or "dropout" in name_of(node) or not view)
    return tuple(name for name in dict.fromkeys(names) if name not in REGROUPINGS)
