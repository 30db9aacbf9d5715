"""A copy of one of Inductor's graphs for the graph pass to search, so that what is not taken stays as it was.

The copy has plain sizes, and its tensors are on the meta device.
"""

import itertools
import operator
from collections.abc import Collection, Hashable
from typing import Any

import torch
from torch import fx
from torch._inductor.lowering import needs_realized_inputs
from torch._inductor.pattern_matcher import is_mutation_op
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, has_free_symbols
from torch.utils._pytree import tree_leaves

from gemmsmith.fusing.backend.sizes import example, is_dense, plain
from gemmsmith.fusing.nodes import call_layer, product, val
from gemmsmith.fusing.products import restate_products
from gemmsmith.ops.matmul.problem import REAL_FORMATS

aten, CAST = torch.ops.aten, torch.ops.prims.convert_element_type.default
PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
RESHAPES = (aten.reshape.default, aten.view.default)


def stretches(graph: fx.Graph) -> dict[fx.Node, Hashable]:
    """Work moves only within one: not past a change in place, or to another stream."""
    changes = itertools.accumulate(map(is_mutation_op, graph.nodes))
    return {x: (count, repr(x.meta.get("custom") or None)) for x, count in zip(graph.nodes, changes, strict=True)}


def merge_operands(graph: fx.Graph) -> None:
    """Each linear layer reshapes and casts its input anew, which would hide that two of them have the same."""
    seen: dict[Hashable, fx.Node] = {}
    for node, stretch in stretches(graph).items():
        prepares = node.target in (*RESHAPES, CAST) and only_multiplied(node)
        if prepares and (first := seen.setdefault((node.target, node.args, stretch), node)) is not node:
            node.replace_all_uses_with(first)
            graph.erase_node(node)


def only_multiplied(node: fx.Node) -> bool:
    return all(x.target in PRODUCTS or (x.target in RESHAPES and only_multiplied(x)) for x in node.users)


def is_known(value: Any) -> bool:
    """Whether its plain sizes say how it broadcasts at any others."""
    leaves = tree_leaves(value)
    if not all(is_dense(x) or isinstance(x, int | torch.SymInt) for x in leaves) or free_unbacked_symbols(leaves):
        return False
    return all(plain(size) > 1 for x in leaves if is_dense(x) for size in x.shape if has_free_symbols(size))


def is_view(node: fx.Node) -> bool:
    is_cast = node.target is aten.to.dtype
    return node.target is operator.getitem or (getattr(node.target, "is_view", False) and not is_cast)


class Scratch:
    """Only the products in `wanted` are restated. That keeps a node's example, by which its origin is found."""

    def __init__(self, graph: fx.Graph, wanted: Collection[fx.Node]) -> None:
        self.graph, self.origins = fx.Graph(), dict[int, tuple[fx.Node, Any]]()
        self.stretches, copies = stretches(graph), dict[fx.Node, fx.Node]()
        for node in graph.nodes:
            copies[node] = copy = self.graph.node_copy(node, copies.__getitem__)
            copy.meta = {"val": example(val(node), on_meta=True) if is_known(val(node)) else None, "is_input": False}
            copy.meta["written"] = ()
            self.origins[id(val(copy))] = node, val(copy)
            if node.op != "call_function":
                continue
            known = all(val(x) is not None for x in (copy, *copy.all_input_nodes))
            if known and node.target is CAST:
                copy.target = aten.to.dtype
            elif not (known and (node in wanted or is_view(node) or is_pointwise(node))):
                copy.target = call_layer
            elif is_view(node):
                copy.meta["elementwise"] = False
        restate_products(self.graph, REAL_FORMATS)
        counts = itertools.accumulate(x.target is product for x in self.graph.nodes)
        self.products_before = dict(zip(self.graph.nodes, counts, strict=True))

    def origin(self, node: fx.Node) -> fx.Node | None:
        """None for one that restating has added."""
        found = self.origins.get(id(val(node))) if node.op != "output" and val(node) is not None else None
        return found[0] if found else None

    def is_kernel(self, node: fx.Node) -> bool:
        """Whether Inductor would fuse nothing with it, so that its arguments and its result are in memory."""
        if node.target is product or not (origin := self.origin(node)) or origin.op != "call_function":
            return True
        if origin.target is aten.sum.dim_IntList:  # a sum over rows takes its elements in another order
            dims: Any = origin.args[1] or [-1]
            return all(dim not in (-1, val(origin.args[0]).ndim - 1) for dim in dims)
        is_torchs = getattr(origin.target, "namespace", None) in ("aten", "prims")
        return not is_torchs or origin.target in needs_realized_inputs or origin.target in PRODUCTS


def is_pointwise(node: fx.Node) -> bool:
    target: Any = node.target
    is_aten = getattr(target, "namespace", None) == "aten"
    return is_aten and torch.Tag.pointwise in target.tags and not is_mutation_op(node)
