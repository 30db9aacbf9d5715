"""Products of one operand, such as those for Q, K and V, pack it only once.

They must run the same build, at fixed sizes. The kernels treat the copy as that of a weight which stays packed.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from gemmsmith.fusing.backend.fused import Recipe, Rung, Sharing
from gemmsmith.fusing.backend.gains import LAUNCH_US, Product
from gemmsmith.fusing.backend.scratch import stretches
from gemmsmith.fusing.backend.sizes import varies
from gemmsmith.fusing.backend.splicing import arguments, in_place_of
from gemmsmith.fusing.nodes import shares_memory, val
from gemmsmith.ops.attention.runtime.attention_call import round_up
from gemmsmith.ops.matmul.epilogue import Epilogue
from gemmsmith.ops.matmul.families.packing import OnTensorCores
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.config import Config

MATRICES = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
LEAST_BYTES = 8 << 20  # to see that a smaller operand has not changed, a kernel reads most of it


class Siblings(NamedTuple):
    nodes: list[fx.Node]  # in the graph's order
    side: int
    recipe: Recipe


def operands_of(node: Any) -> tuple[fx.Node, fx.Node, fx.Node | None]:
    """A, B and the bias."""
    *bias, a, b = node.args
    return a, b, bias[0] if bias else None


def packed_sides(product: Product, config: Config, spec: KernelSpec) -> dict[int, int]:
    """With the slices of k that each is packed in."""
    if not isinstance(config, OnTensorCores):
        return {1: 1} if product.device.kind == "cpu" else {}
    plan = config.packing(spec.at(product.call.shape), product.device)
    return {side: plan.slices for side, one in enumerate((plan.a, plan.b)) if one.packed}


def gain_us(operand: fx.Node, count: int, product: Product) -> float:
    """Packing reads and writes it. The first product reads it once more, and each has one more kernel."""
    size_bytes = val(operand).nbytes
    passes = 2 * (count - 1) - 1 if size_bytes >= LEAST_BYTES else 0
    return float(passes * size_bytes / product.device.bytes_per_us - count * LAUNCH_US)


def families(products: Mapping[fx.Node, Product], force: bool) -> Iterator[Siblings]:
    """Each product is in at most one."""
    alike: dict[tuple[fx.Node, int, Config, Hashable], list[fx.Node]] = defaultdict(list)
    stretch = stretches(next(iter(products)).graph) if products else {}
    for node, product in products.items():
        call = product.call
        if node.target not in MATRICES or call.addend or call.scaled or node.kwargs:
            continue
        a, b, _ = operands_of(node)
        spec = KernelSpec.for_any_shape(call.dtype, call.precision, Epilogue(bias=True))
        if varies(val(a), val(b)) or shares_memory(val(a), val(b)) or not (rated := product.rated(spec, call.shape)):
            continue
        for side, slices in packed_sides(product, rated.config, spec).items():
            alike[(a, b)[side], side, rated.config, (slices, spec.variant(call.shape), stretch[node])].append(node)

    taken: set[fx.Node] = set()
    for (operand, side, config, _), found in sorted(alike.items(), key=lambda item: -val(item[0][0]).nbytes):
        nodes = [x for x in found if x not in taken]
        if len(nodes) > 1 and (force or gain_us(operand, len(nodes), products[nodes[0]]) > 0):
            taken.update(nodes)
            call = products[nodes[0]].call
            room_bytes = 4 * round_up((call.m, call.n)[side], 1024) * (call.k * 9 // 8 + 512)  # for any padding
            sharing = Sharing(side, room_bytes, (call.m, call.n))
            rungs = (Rung.of(call.shape, config),)
            yield Siblings(nodes, side, Recipe(call.dtype, call.precision, rungs, sharing=sharing))


def share(siblings: Siblings, fused: Any) -> None:
    packed = None
    for node in siblings.nodes:
        a, b, bias = operands_of(node)
        with in_place_of(node) as builder:
            call = builder.call(fused, *arguments(a, siblings.recipe, b, bias, packed=packed))
            node.replace_all_uses_with(builder.call(operator.getitem, call, 0).node)
            packed = packed or builder.call(operator.getitem, call, 2).node
        node.graph.erase_node(node)
