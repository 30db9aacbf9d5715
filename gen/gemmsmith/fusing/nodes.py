"""Questions about the nodes of an FX graph, and a way to add some. Calls may be torch's functions or aten's operators.

A node's `meta` holds its example under "val". It may also say that the node ran without gradients ("no_grad"), which of
its tensor arguments it changed in place ("written", by index), and that a placeholder is no weight ("is_input").
"""

import contextlib
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

META = torch.device("meta")
SYNONYMS = {"truediv": "div", "iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "div", "linalg_matmul": "matmul"}


def product(a: Any, b: Any) -> Any:
    """The one form of all products."""
    return a.tracer.create_proxy("call_function", product, (a, b), {}) if isinstance(a, fx.Proxy) else a @ b


def require(condition: str, *values: Any) -> None:
    """A node that stands for a check. `condition` is Python, with {0}, {1} and so on for the values."""


def store(x: Any) -> None:
    """A node that assigns to a module's attribute."""


def call_layer(*args: Any, **kwargs: Any) -> Any:
    """A node that calls one of torch.nn's layers as it is. Its meta holds an equal one under "twin"."""


def call_part(function: str, *args: Any, **kwargs: Any) -> Any:
    """A node that calls a tuned part, such as "product_1.layer"."""


def val(node: Any) -> Any:
    node = node.node if isinstance(node, fx.Proxy) else node
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def name_of(node: fx.Node) -> str:
    """Such as "softmax" or "mT"."""
    if node.op not in ("call_function", "call_method"):
        return ""
    target: Any = node.args[1] if node.target is getattr else node.target
    name = target if isinstance(target, str) else getattr(target, "_opname", None) or target.__name__
    return SYNONYMS.get(name.strip("_"), name.strip("_"))


def evaluate(node: fx.Node, args: Any, kwargs: Any) -> Any:
    target: Any = node.target
    return getattr(args[0], target)(*args[1:], **kwargs) if node.op == "call_method" else target(*args, **kwargs)


def named_arguments(node: fx.Node, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """`defaults` has all the parameters, in their order."""
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


def written(node: fx.Node) -> list[fx.Node]:
    by_schema = isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
    indices = node.meta.get("written", range(by_schema or node.target is operator.setitem))
    return [[x for x in tree_leaves((node.args, node.kwargs)) if is_tensor(x)][at] for at in indices]


def same_mode(one: fx.Node, other: fx.Node) -> bool:
    return bool(one.meta.get("no_grad")) == bool(other.meta.get("no_grad"))


def is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(val(node), Tensor)


def tensors_read(node: fx.Node) -> list[fx.Node]:
    return [x for x in node.all_input_nodes if is_tensor(x)]


def is_transpose(node: fx.Node) -> bool:
    swaps = name_of(node) == "transpose" and {x % val(node).ndim for x in node.args[1:]} == {
        *range(val(node).ndim)[-2:]
    }
    return swaps or name_of(node) == "mT" or (name_of(node) in ("T", "t") and val(node).ndim == 2)


def is_item(node: fx.Node) -> bool:
    """Whether it is one of the several results of a call."""
    return node.target is operator.getitem and isinstance(val(node.args[0]), tuple | list)


def follows_inputs(node: fx.Node) -> bool:
    """It is asked in the graph's order, so the recursion stays shallow."""
    if "is_input" not in node.meta:
        node.meta["is_input"] = any(map(follows_inputs, node.all_input_nodes))
    return bool(node.meta["is_input"])


def shares_memory(x: Any, y: Any) -> bool:
    return isinstance(x, Tensor) and isinstance(y, Tensor) and x.untyped_storage() is y.untyped_storage()


def aliases(node: fx.Node) -> Iterator[fx.Node]:
    """Itself, and the earlier nodes whose memory it has."""
    yield node
    for read in (node.all_input_nodes[0] if is_item(node) else node).all_input_nodes:
        if shares_memory(val(read), val(node)):
            yield from aliases(read)


def is_given(node: fx.Node) -> bool:
    """Whether it is an input or a weight, or a view of one."""
    return any(alias.op in ("placeholder", "get_attr") for alias in aliases(node))


def may_overlap(one: fx.Node, other: fx.Node) -> bool:
    """Any two tensors that the caller gave may."""
    return is_tensor(other) and (shares_memory(val(one), val(other)) or (is_given(one) and is_given(other)))


def stand_in(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=META)


def dtype_name(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def without_repeats(x: Tensor) -> Tensor:
    """A stack that repeats one matrix has it only once."""
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride()[:-2])]


def layout(x: Tensor) -> tuple[tuple[int, ...], bool]:
    """The shape as stored, and whether it is used transposed."""
    x = without_repeats(x)
    transposed = x.ndim > 1 and not x.is_contiguous() and x.mT.is_contiguous()
    return tuple((x.mT if transposed else x).shape), transposed


class Builder(fx.proxy.GraphAppendingTracer):
    """What is done with `builder(node)` is added to the graph, with its example."""

    def __init__(self, place: fx.Node) -> None:
        super().__init__(place.graph)
        self.no_grad = place.meta.get("no_grad")

    def __call__(self, tree: Any) -> Any:
        wrap: Any = self.proxy
        return fx.map_arg(tree, wrap)

    def create_arg(self, value: Any) -> Any:
        return value if isinstance(value, fx.Node) else super().create_arg(value)

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *others: Any, **named: Any) -> fx.Node:
        node = self.graph.create_node(kind, target, args, kwargs)
        node.meta.update(val=evaluate(node, *fx.map_arg((args, kwargs), val)), no_grad=self.no_grad)
        return node

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        return self.create_proxy("call_function", target, args, kwargs)


@contextlib.contextmanager
def before(node: fx.Node) -> Iterator[Builder]:
    with node.graph.inserting_before(node):
        yield Builder(node)


def substitute(old: fx.Node, new: Any) -> None:
    """`new` is a node, or the Proxy of one."""
    new = getattr(new, "node", new)
    old.replace_all_uses_with(new)
    if val(new) is None or val(new).stride() == val(old).stride():
        new.meta["val"] = val(old)  # whose memory the later views have
    else:
        propagate(new)
    old.graph.erase_node(old)


def propagate(start: fx.Node) -> None:
    """Works out the later examples again, since one has other strides now, as an einsum's result may."""
    stale = {start}
    for node in start.graph.nodes:
        if node.op.startswith("call") and not stale.isdisjoint(node.all_input_nodes):
            if node.target == "view" and not isinstance(node.args[-1], torch.dtype):
                node.target = "reshape"
            elif node.target == "view_as":
                node.target = "reshape_as"
            with contextlib.suppress(Exception):  # it needs a device, so the example stays
                if (example := evaluate(node, *fx.map_arg((node.args, node.kwargs), val))) is not None:
                    node.meta["val"] = example
                    stale.add(node)
