"""An FX graph as lines of Python, in the spelling of the calls that were traced."""

import builtins
import inspect
import itertools
import math
import operator
import re
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.graph import magic_methods

from gemmsmith.errors import InputError
from gemmsmith.fusing.nodes import (
    before,
    call_layer,
    call_part,
    is_item,
    is_transpose,
    name_of,
    product,
    require,
    store,
    val,
    written,
)

FORMS = {getattr(operator, name): form for name, form in magic_methods.items() if name not in ("div", "getitem")}
FORMS[product] = "{0} @ {1}"
FORMS[torch._C._autograd._get_data_attr] = "{0}.data"  # type: ignore[attr-defined]
FORMS |= {torch.sym_float: "float({0})", torch.sym_int: "int({0})", torch._sym_sqrt: "math.sqrt({0})"}  # type: ignore[attr-defined]
NAMESPACES = (torch, torch.nn.functional, torch.linalg, torch.special, torch.fft, math, operator, builtins)
NAMESPACES += (torch.cuda, torch._C._nn)  # type: ignore[assignment]


def constant(x: Any) -> str:
    if x is None or type(x) in (bool, int, float, str, complex, range, torch.dtype, torch.memory_format, torch.layout):
        return repr(x)
    if isinstance(x, torch.device):
        return f"torch.device({str(x)!r})"
    if x is ... or x in (bool, int, float):
        return "..." if x is ... else x.__name__
    raise InputError(f"uses a {type(x).__name__}, which a saved source cannot spell: use tensors, numbers and tuples")


def function_name(function: Any) -> str:
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return f"torch.ops.{function}"
    name = getattr(function, "__name__", type(function).__name__)
    for space, word in itertools.product(NAMESPACES, (name, name.partition("_")[2], name.replace("_", ""))):
        if getattr(space, word, None) is function:
            return f"{space.__name__}.{word}".removeprefix("builtins.")
    if getattr(Tensor, name, None) is function:
        return f"torch.Tensor.{name}"
    if public := torch.overrides.resolve_name(function):
        return str(public)
    raise InputError(f"uses {name}, which a saved source cannot call: move it out of what is fused")


def is_light(node: fx.Node) -> bool:
    """Whether it only asks, counts or transposes, so that it can be repeated or left out."""
    numbers = not any(isinstance(x, Tensor) for x in torch.utils._pytree.tree_leaves(val(node)))
    idle = node.op.startswith("call") and node.target is not require and not written(node)
    return idle and (
        is_item(node) or is_transpose(node) or name_of(node) == "detach" or (numbers and val(node) is not None)
    )


class GraphWriter:
    """A name is used again once its value is no longer needed, which also frees that tensor.

    Each placeholder's meta holds its expression under "text".
    """

    def __init__(self, graph: fx.Graph, taken: Collection[str], checks: bool = True) -> None:
        for node in reversed(graph.nodes):
            if (is_light(node) and not node.users) or (node.target is require and not checks):
                graph.erase_node(node)
            elif checks and type(val(node)) in (tuple, list) and re.search("split|chunk|unbind", name_of(node)):
                with before(node.next) as builder:
                    builder.call(require, f"len({{0}}) == {len(val(node))}", node)
        stored = {node.meta["text"] for node in graph.nodes if node.target is store}
        self.taken, self.names = taken, dict[fx.Node, str]()
        self.statements: list[fx.Node] = []
        self.behind: dict[fx.Node, set[fx.Node]] = {}  # for what is written where it is used, the variables it reads
        for node in graph.nodes:
            reads = set[fx.Node]().union(*(self.behind.get(x, {x}) for x in node.all_input_nodes))
            holds_tensors = any(isinstance(val(x), Tensor) for x in reads)
            asked_next = list(node.users) == [node.next]
            viewed_apart = isinstance(val(node), Tensor) and not is_item(node) and node.meta.get("no_grad")
            steady = node.op == "placeholder" and node.meta["text"] not in stored
            if steady or (is_light(node) and not viewed_apart and (asked_next or not holds_tensors)):
                self.behind[node] = reads
            else:
                self.statements.append(node)
            node.meta["reads"] = reads
        self.last_reader = {x: node for node in self.statements for x in node.meta["reads"]}

    def spell(self, x: Any, explained: bool = False) -> str:
        """`explained` is in terms of the tensors that the caller knows, for a message."""
        if isinstance(x, fx.Node):
            if x.op == "placeholder" and (explained or x in self.behind):
                return str(x.meta["text"])
            if explained and not is_light(x):
                name = "".join(re.findall(r"([a-z]+)_\d", str(x.args[0]))[:1]) if x.target is call_part else name_of(x)
                return f"{x.meta.get('text') or name or 'product'}(...)"
            return self.expression(x, explained) if x in self.behind or explained else self.names[x]
        if isinstance(x, tuple | list):
            items = ", ".join(self.spell(item, explained) for item in x)
            if fields := getattr(x, "_fields", None):
                return f"_named({type(x).__name__!r}, {fields!r})({items})"
            return f"({items}{',' * (len(x) == 1)})" if isinstance(x, tuple) else f"[{items}]"
        if isinstance(x, dict):
            return "{" + ", ".join(f"{constant(key)}: {self.spell(item)}" for key, item in x.items()) + "}"
        return f"slice{self.spell((x.start, x.stop, x.step))}" if isinstance(x, slice) else constant(x)

    def operand(self, x: Any, explained: bool) -> str:
        text = self.spell(x, explained)
        return f"({text})" if re.search(r"^[-+~]|[^,] ", text) else text

    def index(self, x: Any, explained: bool) -> str:
        if isinstance(x, slice):
            ends = ("" if end is None else self.spell(end, explained) for end in (x.start, x.stop, x.step))
            return ":".join(ends).removesuffix(":")
        if isinstance(x, tuple) and len(x) > 1:
            return ", ".join((self.spell if isinstance(item, tuple) else self.index)(item, explained) for item in x)
        return self.spell(x, explained)

    def expression(self, node: fx.Node, explained: bool = False) -> str:
        target, args, kwargs = node.target, node.args, dict(node.kwargs)
        first = self.operand(args[0], explained) if args else ""
        if node.op == "placeholder":  # that is assigned to later
            return str(node.meta["text"])
        if target is require:
            return str(args[0]).format(*(self.operand(x, explained) for x in args[1:]))
        if target in FORMS:
            return FORMS[target].format(*(self.operand(x, explained) for x in args))
        if target is store:
            return f"{node.meta['text']} = {first}"
        if target is getattr:
            return f"{first}.{args[1]}"
        if target in (operator.getitem, operator.setitem):
            return f"{first}[{self.index(args[1], explained)}]" + "".join(f" = {self.spell(x)}" for x in args[2:])
        if node.op == "call_method" or target is call_part:
            name, args = args[0] if target is call_part else f"{first}.{target}", args[1:]
        else:
            name = node.meta["text"] if target is call_layer else function_name(target)
        if inspect.isfunction(target):  # without the defaults that torch's layers hand on
            defaults = {key: x.default for key, x in inspect.signature(target).parameters.items()}
            kwargs = {key: x for key, x in kwargs.items() if x is not defaults.get(key, ...) and key != "_stacklevel"}
        words = [self.spell(x, explained) for x in args] + [f"{key}={self.spell(x)}" for key, x in kwargs.items()]
        return f"{name}({', '.join(words)})"

    def statement(self, node: fx.Node) -> Iterator[str]:
        text = self.spell(node.args[0]) if node.op == "output" else self.expression(node)
        for x in node.meta["reads"]:
            if self.last_reader[x] is node:
                del self.names[x]
        if node.op == "output":
            yield f"return {text}"
        elif node.target is require:
            yield f"_guards.require({text}, {self.expression(node, explained=True)!r})"
        elif node not in self.last_reader:
            yield text
        else:
            stem, held = "n" if is_light(node) and not isinstance(val(node), Tensor) else "y", {*self.names.values()}
            names = (f"{stem}{count or ''}" for count in itertools.count())
            self.names[node] = name = next(name for name in names if name not in held and name not in self.taken)
            yield f"{name} = {text}"

    def lines(self) -> list[str]:
        lines: list[str] = []
        checked: set[tuple[str, frozenset[fx.Node]]] = set()
        for no_grad, nodes in itertools.groupby(self.statements, lambda node: bool(node.meta.get("no_grad"))):
            lines += ["with torch.no_grad():"] * no_grad
            for node in nodes:
                for line in self.statement(node):
                    check = line, frozenset(node.meta["reads"])
                    lines += ["    " * no_grad + line] * (no_grad or check not in checked)
                    checked |= {check} if node.target is require and not no_grad else set()
        returned = lines[-1].removeprefix("return ")
        if len(lines) > 1 and lines[-2].startswith(f"{returned} = "):
            lines[-2:] = [lines[-2].replace(f"{returned} =", "return", 1)]
        return lines
