"""Where Q, K and V are parts of one layer's result, attention writes their gradients side by side, as that layer wants.

Inductor would copy the three together.
"""

from collections.abc import Iterable, Sequence
from operator import getitem
from typing import Any, cast

import torch
from torch import Tensor, fx

from gemmsmith.fusing.backend.own import OwnSite
from gemmsmith.fusing.backend.scratch import RESHAPES
from gemmsmith.fusing.backend.sizes import example
from gemmsmith.fusing.nodes import META, val
from gemmsmith.ops.attention.runtime.attention_plans import GRADIENTS, steps_of
from gemmsmith.ops.attention.serving.fused import CpuBackward, EfficientBackward, Fused, Named
from gemmsmith.runtime.plan import Layout

aten = torch.ops.aten
MOVES = (*RESHAPES, aten.clone.default, aten.unsqueeze.default, aten.permute.default, aten.cat.default)


def joined_layout(heads: Sequence[Tensor]) -> Layout:
    """(batch, length, all the values of Q, K and V)."""
    batch, _, length, _ = heads[0].shape
    return Layout((batch, length, sum(x.shape[1] * x.shape[3] for x in heads)), heads[0].dtype)


def parts_of(whole: Tensor, heads: Sequence[Tensor]) -> list[Tensor]:
    parts = whole.split([x.shape[1] * x.shape[3] for x in heads], 2)
    return [part.unflatten(2, (x.shape[1], x.shape[3])).transpose(1, 2) for part, x in zip(parts, heads, strict=True)]


class Joined(OwnSite, Fused):
    """torch's operator for the gradients, with one result."""

    def __init__(self, namespace: str) -> None:
        super().__init__(namespace)
        self.schema = str(self.torchs._schema).rpartition(" -> ")[0] + " -> Tensor"

    def layouts(self, given: Named, usual: dict[str, Layout]) -> dict[str, Layout]:
        return {GRADIENTS: joined_layout([given[name] for name in "qkv"])}

    def fake(self, *arguments: Any, **options: Any) -> Tensor:
        return joined_layout(arguments[1:4]).allocate(arguments[0].device)

    def by_torch(self, *arguments: Any, **options: Any) -> Tensor:
        return torch.cat([x.transpose(1, 2).flatten(2) for x in self.torchs(*arguments, **options)[:3]], 2)


class JoinedEfficient(Joined, EfficientBackward):
    overload, torchs = "joined_efficient", EfficientBackward().aten


class JoinedCpu(Joined, CpuBackward):
    overload, torchs = "joined_for_cpu", CpuBackward().aten


SITES = (JoinedEfficient, JoinedCpu)


def shape_of(node: Any) -> torch.Size:
    return cast(torch.Size, example(val(node), on_meta=True).shape)


def axis_of(cat: fx.Node) -> int:
    axis: Any = (*cat.args[1:], cat.kwargs.get("dim", 0))[0]
    return int(axis % val(cat).ndim)


def is_stack(node: fx.Node, cat: Any) -> bool:
    """torch.stack comes as a cat and a reshape."""
    if node.target not in RESHAPES or cat.target is not aten.cat.default or len(cat.users) > 1:
        return False
    axis, shape, parts = axis_of(cat), list(shape_of(node)), cat.args[0]
    is_count = len(shape) > axis and isinstance(val(node).shape[axis], int) and shape.pop(axis) == len(parts)
    return is_count and all(list(shape_of(x)) == shape for x in parts)


def undone(node: fx.Node, whole: Tensor) -> Iterable[tuple[fx.Node, Tensor]]:
    """Where each of its inputs would lie, if its value lay in `whole` and nothing were copied."""
    first, *others = cast(Any, node.args)
    if node.target is aten.cat.default:
        return zip(first, whole.split([shape_of(x)[axis_of(node)] for x in first], axis_of(node)), strict=True)
    if node.target is aten.permute.default:
        return [(first, whole.movedim(tuple(range(whole.ndim)), others[0]))]
    if is_stack(node, first):
        return zip(first.args[0], whole.unbind(axis_of(first)), strict=True)
    return [(first, whole.view(shape_of(first)))]


def places(node: fx.Node, whole: Tensor, source: fx.Node) -> list[tuple[Any, Tensor]]:
    """The same for the results of `source`, by their numbers, as far as only this node needs them."""
    if node.target is getitem and node.args[0] is source:
        return [(node.args[1], whole)]
    inputs = undone(node, whole) if node.target in MOVES else ()
    return [found for part, view in inputs if len(part.users) == 1 for found in places(part, view, source)]


def holds_them(node: fx.Node, source: fx.Node) -> bool:
    heads = [example(val(x), on_meta=True) for x in source.args[1:4]]
    if node.target not in RESHAPES or not val(node).is_contiguous() or len({x.shape[2] for x in heads}) > 1:
        return False
    whole = joined_layout(heads).allocate(META)
    try:
        found = places(node, whole.view(shape_of(node)), source)
    except (RuntimeError, ValueError):  # some step is no view of it
        return False

    def form(x: Tensor) -> tuple[Any, ...]:
        return x.shape, steps_of(x.shape, x.stride()), x.storage_offset()

    return sorted((index, form(x)) for index, x in found) == list(enumerate(map(form, parts_of(whole, heads))))


def destination(source: fx.Node) -> fx.Node | None:
    """The reshape of the three gradients joined, if nothing else reads them."""
    node = source if len(source.users) == 3 else None
    while node and (node := next(iter(node.users), None)) and node.target in (getitem, *MOVES):
        if holds_them(node, source):
            return node
    return None


def join(source: fx.Node, whole: fx.Node, site: OwnSite) -> None:
    """`whole` is its destination."""
    dead, waiting = set[fx.Node](), list(source.users)
    while waiting:
        if (node := waiting.pop()) is not whole:
            dead.add(node)
            waiting += node.users
    whole.update_arg(0, source)
    for node in sorted(dead, reverse=True):
        node.graph.erase_node(node)
    with val(whole).fake_mode:
        source.meta["val"] = site.fake(*fx.map_arg(source.args, val))
    source.target = site.aten
    source.meta.pop("eager_input_vals", None)
