"""The graph pass, for a graph that has no autograd left in it and whose other kernels Inductor will write.

So sums that the rest needs are written too, and a chain is taken only where that should be faster.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

from torch import fx
from torch._inductor import config
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gemmsmith.fusing.backend import gains
from gemmsmith.fusing.backend.fused import Recipe, Rung
from gemmsmith.fusing.backend.gains import Product, Rated, Readers
from gemmsmith.fusing.backend.scratch import RESHAPES, Scratch, is_view
from gemmsmith.fusing.backend.sizes import example, scales_of
from gemmsmith.fusing.elementwise import is_elementwise
from gemmsmith.fusing.graph_pass import GraphPass, Group, groups_from
from gemmsmith.fusing.heads import Head, halves, single, twins
from gemmsmith.fusing.nodes import is_tensor, shares_memory, tensors_read, val
from gemmsmith.ops.matmul.epilogue import Epilogue
from gemmsmith.ops.matmul.runtime.gated import both_weights
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.runtime.entry_points import ALIGNMENT_BYTES

MOST_RUNGS = 4  # builds of one chain, where sizes vary
NO_GAIN = "fusing what follows would gain nothing"


class Search(GraphPass):
    """Its nodes are the scratch graph's, and those of `products` the real one's."""

    def __init__(self, graph: fx.Graph, products: Mapping[fx.Node, Product], force: bool) -> None:
        super().__init__()
        self.scratch, self.products, self.force = Scratch(graph, products), products, force
        self.taken: Collection[fx.Node] = ()
        self.recipes: dict[fx.Node, Recipe] = {}  # by a group's last call
        self.remarks: dict[fx.Node, str] = {}

    def fused(self) -> list[Group]:
        return [group for group in self.groups(self.scratch.graph) if group.chain]

    def real(self, node: fx.Node) -> fx.Node:
        return cast(fx.Node, self.scratch.origin(node))

    def place_of(self, node: fx.Node) -> fx.Node:
        """The real call that a product comes from. That of a scaled one ends a step or two later."""
        while (origin := self.scratch.origin(node)) not in self.products:
            node = next(iter(node.users))
        return cast(fx.Node, origin)

    def is_stacked(self, head: Head) -> bool:
        return bool(val(head.a).ndim == 3)

    def candidates(self, node: fx.Node, taken: Collection[fx.Node]) -> Iterator[Group]:
        self.taken, head = taken, single(node)
        if any(call in taken for call in head.calls):
            return iter([Group(replace(head, calls=(node,), sums=(node,), biases=(None,)))])
        singles = [head, *self.reshaped(head)]
        pairs = [x for one in singles for x in halves(one)]
        pairs += [x for one in twins(head) for x in (one, *self.reshaped(one))]
        starts = [x for x in (*filter(self.reads_apart, pairs), *singles) if not any(y in taken for y in x.calls)]
        found = [group for start in starts for group in groups_from(start, taken) if group.steps]
        found = [x for x in (*map(self.widened, found), *found) if self.is_possible(x)]
        if found:
            self.remarks[self.place_of(node)] = NO_GAIN
        if self.force:
            found.sort(key=lambda group: (-group.head.paired, -len(group.steps)))
        else:
            found = sorted((x for x in found if self.saved_bytes(x) > 0), key=lambda x: -self.saved_bytes(x))
        return itertools.chain(found, [Group(head)])

    def reshaped(self, head: Head) -> Iterator[Head]:
        """Seen through a reshape that only divides the rows, or the batch of a stack."""

        def keeps_matrices(view: fx.Node) -> bool:
            if view.target not in RESHAPES or not self.scratch.origin(view.all_input_nodes[0]):
                return False
            new, old = (val(self.real(x)).shape[1 - val(head.a).ndim :] for x in (view, view.all_input_nodes[0]))
            return len(new) == len(old) and all(statically_known_true(x == y) for x, y in zip(new, old, strict=True))

        for views in itertools.product(*(filter(keeps_matrices, one.users) for one in head.sums)):
            if len({val(view).shape for view in views}) == 1:
                yield replace(head, calls=tuple(sorted((*head.calls, *views))), sums=views)

    def reads_apart(self, pair: Head) -> bool:
        """Whether it is a pair at all sizes, with weights that are stored as nn.Linear's."""
        weights = [val(self.real(x)) for x in pair.b]
        if not all(x.ndim == 2 and all(isinstance(size, int) for size in (*x.shape, *x.stride())) for x in weights):
            return False
        if not all(is_tensor(x) for cut in pair.cuts for x in cut.all_input_nodes):
            return False
        in_rows = all(x.stride() == (1, len(x)) and len(x) * x.itemsize % ALIGNMENT_BYTES == 0 for x in weights)
        return in_rows and (len(pair.b) == 1 or pair.b[0] is not pair.b[1])

    def widened(self, group: Group) -> Group:
        """With the elementwise calls that compute its operands for it alone, such as an activation's derivative."""
        steps, shape = set(group.steps), val(group.steps[-1]).shape
        waiting = set(group.operands)
        while waiting:
            waiting.remove(node := max(waiting))
            if val(node).shape != shape or self.is_kernel(node) or not steps.issuperset(node.users):
                continue
            if is_elementwise(node):
                steps.add(node)
                waiting.update(tensors_read(node))
        return replace(group, steps=tuple(sorted(steps)))

    def outside(self, group: Group, *nodes: fx.Node) -> list[fx.Node]:
        return [x for node in nodes for x in node.users if x not in group.calls]

    def is_possible(self, group: Group) -> bool:
        head, last = group.head, group.calls[-1]
        biases = [x for x in head.biases if x]
        if not all(map(self.scratch.origin, (last, head.a, *head.b, *biases, *group.operands))):
            return False
        if any(x in group.calls for x in (*head.b, *biases, *group.operands)) or self.outside(group, *group.steps[:-1]):
            return False
        if not all(any(x in group.steps for x in one.users) for one in head.sums):
            return False
        # The backward graph would read a pair's sums, which alternate, in steps of two.
        if any(head.paired or x < last for x in self.outside(group, *head.calls)):
            return False
        reals = [x for x in map(self.scratch.origin, group.calls) if x]
        if len({self.scratch.stretches[x] for x in reals}) > 1:
            return False
        a, b = (val(self.real(x)) for x in (head.a, head.b[0]))
        if shares_memory(a, b) or (config.emulate_precision_casts and a.itemsize < 4):  # x @ x.T is to be symmetric
            return False
        return all(val(self.real(x)).device == a.device and self.is_whole(x, head) for x in group.operands)

    def is_whole(self, operand: fx.Node, head: Head) -> bool:
        """Whether it has all the rows or just one, and the same of the batch."""
        result = val(head.sums[0]).shape
        merged = len(result) + 1 - val(head.a).ndim
        leading = ((1,) * len(result) + val(operand).shape)[-len(result) :][:merged]
        return leading == result[:merged] or set(leading) <= {1}

    def is_kernel(self, node: fx.Node) -> bool:
        return node in self.taken or self.scratch.is_kernel(node)

    def readers(self, users: list[fx.Node]) -> Readers:
        def behind_views(node: fx.Node) -> list[fx.Node]:
            return [x for user in node.users for x in behind_views(user)] if is_view(node) else [node]

        ends = [x for user in users for x in behind_views(user) if not isinstance(val(x), int)]
        are_apart = len({self.scratch.products_before.get(x) for x in ends}) > 1  # as the two that read a residual sum
        return Readers.of([*map(self.is_kernel, ends), *[True] * are_apart])

    def extra_bytes(self, operand: fx.Node, group: Group) -> int:
        """To store and load one that Inductor would compute where it is needed, or read where it lies."""
        source = operand
        while is_view(source):
            source = source.all_input_nodes[0]
        others = [x for x in self.outside(group, source, operand) if not (is_view(x) and x <= operand)]
        is_stored = self.is_kernel(source) or self.readers([*others, *(set(operand.users) & set(group.steps))]).kernels
        return 0 if is_stored and val(operand).is_contiguous() else 2 * int(val(operand).nbytes)

    def saved_bytes(self, group: Group) -> int:
        head, last = group.head, group.calls[-1]
        sums = [self.readers(self.outside(group, *head.calls))] * len(head.sums)
        passes = gains.saved_passes(sums, self.readers(list(last.users)))
        return passes * int(val(last).nbytes) - sum(self.extra_bytes(x, group) for x in group.operands)

    def shapes(self, head: Head) -> list[Shape]:
        """That of this run, and then others if sizes vary."""
        a, b = self.real(head.a), self.real(head.b[0])
        operands = (example((val(a), val(b)), scale, on_meta=True) for scale in scales_of(val(a), val(b)))
        wholes = ((x, both_weights(y) if len(head.b) == 2 else y) for x, y in operands)
        return [Shape.of(x.shape, x.stride(), y.shape, y.stride()) for x, y in wholes]

    def accepts(self, group: Group) -> bool:
        if not (chain := group.chain):
            return False
        product = self.products[self.place_of(group.head.calls[0])]
        kind, shapes = (product.call.dtype, product.call.precision), self.shapes(group.head)
        spec = KernelSpec.for_any_shape(*kind, Epilogue(bias=True, chain=chain))
        if not (now := product.rated(spec, shapes[0])):
            return False
        if not self.force and self.gain_us(group, spec, product, now) <= 0:
            return False
        rungs: dict[Any, Rung] = {}
        for shape in shapes:
            if len(rungs) < MOST_RUNGS and (one := product.rated(spec, shape)):
                rungs.setdefault(one.config, Rung.of(shape, one.config))
        keeps_sums = bool(self.outside(group, *group.head.calls))
        ladder = tuple(sorted(rungs.values(), key=lambda rung: rung.work))
        self.recipes[group.calls[-1]] = Recipe(*kind, ladder, chain, keeps_sums)
        return True

    def gain_us(self, group: Group, spec: KernelSpec, product: Product, rated: Rated) -> float:
        if not (rated.speedup and spec.epilogue.graph):
            return 0.0
        last, device, count = group.calls[-1], product.device, len(group.head.b)
        bare_us, own_us = (gains.torch_us(product.call, device) * count / x.speedup for x in (product, rated))
        launches, outputs = count - self.readers(list(last.users)).fusible, val(last).numel()
        saved_us = self.saved_bytes(group) / (gains.OF_PEAK * device.bytes_per_us) + launches * gains.LAUNCH_US
        return bare_us + saved_us - own_us - gains.epilogue_us(rated.config, spec, outputs, device)
