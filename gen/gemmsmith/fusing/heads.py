"""Where a chain may start: at a product with its bias, or at a gated pair of them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from gemmsmith.fusing.nodes import (
    Builder,
    follows_inputs,
    is_tensor,
    is_transpose,
    layout,
    name_of,
    product,
    require,
    same_mode,
    val,
    written,
)
from gemmsmith.ops.matmul.problem import obstacle_to_halving

HALVINGS = {"chunk", "split", "split_with_sizes", "tensor_split", "narrow", "getitem", "slice"}
LARGE_WEIGHT = 1 << 20  # values


@dataclass(frozen=True)
class Head:
    calls: tuple[fx.Node, ...]  # that the kernel stands for
    sums: tuple[fx.Node, ...]
    a: fx.Node
    b: tuple[fx.Node, ...]  # one matrix, or the two of a pair
    biases: tuple[fx.Node | None, ...]
    cuts: tuple[fx.Node, ...] = ()  # that halve one product into a pair
    triangle: str | None = None  # "upper" or "lower", if that is all that is kept

    @property
    def paired(self) -> bool:
        return len(self.sums) == 2

    def stored_b(self) -> tuple[tuple[int, ...], bool]:
        shape, transposed = layout(val(self.b[0]))
        columns = len(shape) - 1 - transposed
        return tuple(size * len(self.b) if at == columns else size for at, size in enumerate(shape)), transposed

    def arguments(self, builder: Builder) -> list[Any]:
        """A, B or a pair's two weights, and the bias, in which a pair's values alternate."""
        a, weights, biases = builder((self.a, self.b, self.biases))
        biases = [x.squeeze(tuple(range(val(x).ndim - 1))) if x is not None and val(x).ndim > 1 else x for x in biases]
        given = [x for x in biases if x is not None]
        if self.cuts:
            self.check_cuts(builder)
            weights, biases = [weights[0].chunk(2, -1)], [x.chunk(2) for x in given]
            weights, biases = ([pair[at] for pair in x for at in (0, 1)] for x in (weights, biases))
        if not (self.paired and given):
            return [a, *weights, given[0] if given else None]
        both: Any = [torch.zeros_like(given[0]) if x is None else x for x in biases]
        stacked: Any = torch.stack(both, -1)
        for x in (*both, stacked):
            x.node.meta["is_plumbing"] = x.node.target in (torch.stack, torch.zeros_like) and x.node not in self.biases
        return [a, *weights, stacked.flatten()]

    def check_cuts(self, builder: Builder) -> None:
        """At other sizes they might cut elsewhere."""
        a, b = builder((self.a, self.b[0]))
        given = tree_leaves([(cut.args[1:], cut.kwargs) for cut in self.cuts])
        if name_of(self.cuts[0]) != "chunk" or -1 not in given:
            builder.call(require, f"({{0}}, {{1}}) == {val(a).ndim, val(b).ndim}", a.ndim, b.ndim)
        if name_of(self.cuts[0]) != "chunk":
            builder.call(require, f"{{0}} == {val(b).size(-1)}", b.size(-1))
        for size in (x for cut in self.cuts for x in cut.all_input_nodes if not is_tensor(x)):
            builder.call(require, f"{{0}} == {val(size)}", size)


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 and same_mode(node, *node.users) else None


def bare(node: Any) -> Head:
    return Head((node,), (node,), node.args[0], (node.args[1],), (None,))


def single(node: fx.Node) -> Head:
    """With the bias, if all that becomes of the product is that one value a column is added."""
    head, add = bare(node), only_user(node)
    if not add or name_of(add) != "add" or add.kwargs or len(add.args) != 2 or len(add.all_input_nodes) != 2:
        return head
    (bias,) = set(add.all_input_nodes) - {node}
    x, y = val(bias), val(node)
    if not is_tensor(bias) or val(head.b[0]).ndim < 2 or x.shape[-1:] != y.shape[-1:] or x.numel() != y.shape[-1]:
        return head
    residual = x.ndim > 1 and follows_inputs(bias) and y.numel() == x.numel()  # of an example with one row
    if residual or x.ndim > y.ndim or x.dtype != y.dtype or bias in written(add):
        return head
    return replace(head, calls=(node, add), sums=(add,), biases=(bias,))


def triangles(node: fx.Node) -> Iterator[Head]:
    """If all that becomes of the product is its triu or tril, from the main diagonal."""
    head, cut = bare(node), only_user(node)
    half = {"triu": "upper", "tril": "lower"}.get(name_of(cut) if cut else "")
    if not (cut and half) or cut.args[:1] != (node,) or any(tree_leaves((cut.args[1:], cut.kwargs))):
        return
    if not (obstacle_to_halving(val(head.a).shape, val(head.b[0]).shape) or val(node).is_complex()):
        yield replace(head, calls=(node, cut), sums=(cut,), triangle=half)


def is_gram(head: Head) -> bool:
    """Whether it is x @ x.T and no more."""
    return len(head.calls) == 1 and is_transpose(head.b[0]) and head.b[0].args[0] is head.a


def is_worth_pairing(head: Head) -> bool:
    """A GPU must copy a pair's weights unless they are stored as nn.Linear's. With few rows, that costs too much."""
    a, b = val(head.a), val(head.b[0])
    few_rows = a.numel() < a.size(-1) ** 2 and b.numel() > LARGE_WEIGHT
    return b.ndim > 1 and not (few_rows and (b.ndim > 2 or not layout(b)[1]))


def twins(head: Head) -> Iterator[Head]:
    """Pairs with each later product of the same A and a B like this one's."""
    for node in sorted(head.a.users) if is_worth_pairing(head) else ():
        twin = single(node) if node.target is product and node > head.calls[0] else None
        if twin and twin.a is head.a and layout(val(twin.b[0])) == layout(val(head.b[0])):
            both = (head.sums + twin.sums, head.a, head.b + twin.b, head.biases + twin.biases)
            yield from [Head(head.calls + twin.calls, *both)] * same_mode(node, head.calls[0])


def halves(head: Head) -> Iterator[Head]:
    """The pair that the result is cut into, if it is cut in the middle of its last dimension."""
    whole, cuts = val(head.sums[0]), tuple(head.sums[0].users)
    if not is_worth_pairing(head) or not all(name_of(cut) in HALVINGS for cut in cuts) or whole.shape[-1] % 2:
        return
    found = [x for cut in cuts for x in ([cut] if is_tensor(cut) else cut.users)]
    if not all(map(is_tensor, found)) or not all(takes_all_rows(x.args[1]) for x in cuts if name_of(x) == "getitem"):
        return
    found.sort(key=lambda x: val(x).storage_offset())
    if [geometry(val(x)) for x in found] == [geometry(x) for x in whole.chunk(2, -1)]:
        calls = dict.fromkeys((*head.calls, *cuts, *found))
        yield replace(head, calls=tuple(sorted(calls)), sums=tuple(found), cuts=cuts)


def geometry(x: Any) -> object:
    return x.shape, x.stride()[:-1], x.stride(-1) if x.shape[-1] > 1 else 1, x.storage_offset()


def takes_all_rows(index: Any) -> bool:
    *rows, _ = index if isinstance(index, tuple) else (index,)
    return all(x is ... or x == slice(None) for x in rows)
