"""Moves what stands between a product and its chain out of the way. No arithmetic changes."""

from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from gemmsmith.fusing.elementwise import is_elementwise
from gemmsmith.fusing.heads import only_user, single
from gemmsmith.fusing.nodes import before, is_tensor, name_of, product, require, substitute, tensors_read, val, written

QUESTIONS = {"size", "ndim", "dim", "dtype", "device", "is_cuda", "is_floating_point"}


def rewrite(graph: fx.Graph) -> None:
    changes_in_place = any(map(written, graph.nodes))
    for step in (
        asked_early,
        reshaped_early,
        asked_early,
        with_scalar,
        halved,
        *[without_copies] * (not changes_in_place),
    ):
        for node in list(graph.nodes):
            if not node._erased:
                step(node)


def product_behind(node: Any) -> fx.Node | None:
    """The product whose shape it has at any size: elementwise calls lead there, with no other matrix."""
    while is_tensor(node) and node.target is not product:
        wide = [x for x in tensors_read(node) if val(x).ndim > 1]
        node = wide[0] if len(wide) == 1 and val(wide[0]).shape == val(node).shape and is_elementwise(node) else None
    return node if is_tensor(node) else None


def asked_early(node: Any) -> None:
    """Asks a product's operands about its result, which may then never exist."""
    if name_of(node) not in QUESTIONS or not (behind := product_behind(node.args[0])):
        return
    with before(node) as builder:
        (a, b), result = builder(behind.args), val(node.args[0])
        if val(b).ndim != 2 or val(a).ndim < 2 or result.dtype != val(a).dtype or node.kwargs:
            return
        if name_of(node) == "size" and len(node.args) < 2:
            return
        if name_of(node) == "dtype":
            builder.call(require, "not torch.is_autocast_enabled({0}.type)", a.device)
        elif name_of(node) in ("size", "ndim", "dim"):
            builder.call(require, "{0} == 2", b.ndim)
        dim = node.args[1] if name_of(node) == "size" else 0
        if dim > 0:
            builder.call(require, f"{{0}} == {result.ndim}", a.ndim)
        node.args = (b.node, -1) if dim in (-1, result.ndim - 1) else (a.node, *node.args[1:])
    for question in (node.prev.prev, node):
        if a.node in question.all_input_nodes:
            asked_early(question)


def without_copies(node: Any) -> None:
    """The kernels read an operand in any layout, and copy it if they must."""
    for index, x in enumerate(node.args if node.target is product else ()):
        if name_of(x) in ("contiguous", "clone") and len(x.users) == 1 and not x.meta.get("no_grad"):
            node.update_arg(index, x.args[0])
            node.graph.erase_node(x)


def reshaped_early(node: fx.Node) -> None:
    """(a @ b).view(*rows, n) as a.reshape(*rows, k) @ b, if something elementwise follows."""
    if node.target is not product or not (view := only_user((head := single(node)).sums[0])):
        return
    if (
        name_of(view) not in ("view", "reshape", "unsafe_view")
        or view.kwargs
        or not any(map(is_elementwise, view.users))
    ):
        return
    (*rows, columns), (bias,), b = tree_leaves(view.args[1:]) or [None], head.biases, val(head.b[0])
    if b.ndim != 2 or not isinstance(val(columns), int) or val(view).shape[-1] != b.shape[-1]:
        return
    disturbed = any(written(x) for x in node.graph.nodes if node < x < view)
    if disturbed or not val(head.a).is_contiguous() or (bias and val(bias).ndim > 1):
        return
    with before(view) as builder:
        a, b = builder((head.a, head.b[0]))
        builder.call(require, "{0} == 2", b.ndim)
        if columns != -1:
            builder.call(require, "{0} == {1}", columns, b.size(-1))
        sums = product(a.reshape(*rows, a.size(-1)), b)
        substitute(view, sums + bias if bias else sums)
    for call in reversed(head.calls):
        node.graph.erase_node(call)


def with_scalar(node: Any) -> None:
    """A number that is worked out from sizes, such as an attention's scale, as a tensor that a kernel can read."""
    if name_of(node) not in ("add", "sub", "mul", "div") or len(node.args) != 2 or not is_tensor(node):
        return
    x, number = node.args if is_tensor(node.args[0]) else node.args[::-1]
    behind = isinstance(number, fx.Node) and not is_tensor(number) and product_behind(x)
    if behind and val(x).is_floating_point() and val(x).ndim:
        with before(node) as builder:
            full = builder.call(torch.full, (), number, dtype=torch.float32, device=builder(behind.args[0]).device)
        full.node.meta["is_plumbing"] = True
        node.replace_input_with(number, full.node)


def halved(node: Any) -> None:
    """glu as the gated pair that it is."""
    if name_of(node) == "glu" and node.args and product_behind(node.args[0]):
        dim = [*node.args[1:], node.kwargs.get("dim", -1)][0]
        if dim in (-1, val(node).ndim - 1):
            with before(node) as builder:
                both = builder(node.args[0]).chunk(2, dim)
                substitute(node, both[0] * both[1].sigmoid())
