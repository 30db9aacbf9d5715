"""Puts a call of the fused operator in the place of each group, in Inductor's own graph."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._inductor.pattern_matcher import fwd_only

from gemmsmith.fusing.backend.fused import Recipe
from gemmsmith.fusing.backend.scratch import RESHAPES
from gemmsmith.fusing.backend.search import Search
from gemmsmith.fusing.graph_pass import Group
from gemmsmith.fusing.nodes import Builder, before, evaluate, val
from gemmsmith.ops.matmul.runtime.convention import MOST_OPERANDS

INHERITED = ("custom", "stack_trace", "nn_module_stack", "fwd_nn_module_stack", "original_aten", "partitioner_tag")


@contextlib.contextmanager
def in_place_of(node: fx.Node) -> Iterator[Builder]:
    """What is built goes before it, and is of the same layer and stream."""
    added = node.prev
    with before(node) as builder:
        yield builder
    while (added := added.next) is not node:
        added.meta = {key: node.meta[key] for key in INHERITED if key in node.meta} | {"val": val(added)}


def arguments(
    a: Any, recipe: Recipe, b: Any, bias: Any, odd: Any = None, packed: Any = None, operands: Sequence[Any] = ()
) -> list[Any]:
    return [a, recipe.text, b, bias, odd, packed, *operands, *[None] * (MOST_OPERANDS - len(operands))]


def carried_over(wanted: fx.Node, search: Search, place: fx.Node) -> fx.Node:
    """The real node for one of the scratch graph. If it is new there, its steps are put before `place`."""
    if real := search.scratch.origin(wanted):
        return real
    known: dict[fx.Node, fx.Node] = {}

    def gather(node: fx.Node) -> None:
        if real := search.scratch.origin(node):
            known[node] = real
        for read in () if real else node.all_input_nodes:
            gather(read)

    def compute(*tensors: torch.Tensor) -> Any:
        def value(node: fx.Node) -> Any:
            return given[node] if node in given else evaluate(node, *fx.map_arg((node.args, node.kwargs), value))

        given = dict(zip(known, tensors, strict=True))
        return value(wanted)

    gather(wanted)
    with val(place).fake_mode:
        traced = fwd_only(compute, [val(x) for x in known.values()]).graph
    with place.graph.inserting_before(place):
        copy: Any = place.graph.graph_copy(traced, dict(zip(traced.nodes, known.values(), strict=False)))
    return copy  # type: ignore[no-any-return]


def kernel_for(group: Group, search: Search, fused: Any) -> dict[fx.Node, fx.Node]:
    """Adds the call, and says which nodes its results stand for."""
    head, last = group.head, search.real(group.calls[-1])
    with before(group.calls[-1]) as builder:
        a, *weights, bias = (x.node if x is not None else None for x in head.arguments(builder))
    b, odd = (*weights, None)[:2]
    a, b, bias, odd, *operands = (x and carried_over(x, search, last) for x in (a, b, bias, odd, *group.operands))
    recipe = search.recipes[group.calls[-1]]
    with in_place_of(last) as builder:
        call = builder.call(fused, *arguments(a, recipe, b, bias, odd=odd, operands=operands))
        result = builder.call(operator.getitem, call, 0)
        views = [search.real(x) for x in head.calls if x.target in RESHAPES]
        if views:
            sizes: Any = views[0].args[1]
            columns = val(last).shape[-1] if head.paired else sizes[-1]
            result = builder.call(torch.ops.aten.reshape.default, result, [*sizes[:-1], columns])
        stand_ins = {last: result.node}
        if recipe.keeps_sums:
            sums = builder.call(operator.getitem, call, 1)
            stand_ins[views[0].all_input_nodes[0] if views else search.real(head.sums[0])] = sums.node
            stand_ins |= {x: builder.call(x.target, sums, *x.args[1:]).node for x in views}
    return stand_ins


def splice(groups: Sequence[Group], search: Search, fused: Any) -> None:
    replaced = {x for group in groups for x in map(search.scratch.origin, group.calls) if x}
    for stand_ins in [kernel_for(group, search, fused) for group in groups]:
        for old, new in stand_ins.items():
            old.replace_all_uses_with(new)
    for node in sorted(replaced, reverse=True):
        node.graph.erase_node(node)
