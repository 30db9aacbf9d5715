"""Gives each product of an FX graph the longest chain that it can take, and puts one call in their place.

Each call of attention that the kernels can take becomes a part too.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import cast

from torch import fx

from gemmsmith.artifact.program import Part
from gemmsmith.errors import InputError
from gemmsmith.fusing.attention import ATTENTION, ON_TORCH, attention_calls, attention_problems, call_attention
from gemmsmith.fusing.elementwise import chain_of, is_elementwise
from gemmsmith.fusing.heads import Head, bare, halves, is_gram, single, triangles, twins
from gemmsmith.fusing.nodes import (
    aliases,
    before,
    call_part,
    dtype_name,
    follows_inputs,
    is_given,
    is_item,
    is_tensor,
    layout,
    may_overlap,
    name_of,
    product,
    require,
    same_mode,
    substitute,
    tensors_read,
    val,
    written,
)
from gemmsmith.fusing.products import restate_products
from gemmsmith.fusing.rewriting import rewrite
from gemmsmith.ops.matmul.graph import Chain, EpilogueInput
from gemmsmith.ops.matmul.problem import REAL_FORMATS, Problem
from gemmsmith.ops.matmul.runtime.convention import MOST_OPERANDS
from gemmsmith.protocol.operator import BaseProblem


@dataclass(frozen=True)
class Group:
    """What one kernel does."""

    head: Head
    steps: tuple[fx.Node, ...] = ()
    chain: Chain | None = None

    @property
    def calls(self) -> tuple[fx.Node, ...]:
        return self.head.calls + self.steps

    @property
    def operands(self) -> list[fx.Node]:
        read = dict.fromkeys(x for step in self.steps for x in tensors_read(step))
        return [x for x in read if x not in self.head.sums and x not in self.steps]


@dataclass
class GraphPass:
    """Call it on each graph of a program. Places that pose the same problem share a part."""

    precision: str = "full"
    dynamic_rows: bool = False
    dtypes: Collection[str] = REAL_FORMATS
    parts: dict[BaseProblem, Part] = field(default_factory=dict)

    def __call__(self, graph: fx.Graph) -> None:
        """Changes `graph`: its parts become calls of `call_part`. See nodes.py for what its nodes must say."""
        for node in graph.nodes:
            follows_inputs(node)
        self.take_attention(graph)  # first, since the products depend on the layout of its results
        restate_products(graph, self.dtypes)
        rewrite(graph)
        places = self.groups(graph)
        problems, kernels = [self.whole_problem(group) for group in places], {}
        for group, problem in zip(places, problems, strict=True):
            names = ("matmul" if x.target is product else name_of(x) for x in group.calls if not is_item(x))
            part = self.part("product", problem, tuple(names), problems.count(problem))
            kernels[group.calls[-1]] = kernel_call(group, part)
        taken = {call for group in places for call in group.calls}
        for node in reversed(graph.nodes):
            if node in taken:
                substitute(node, kernels[node]) if node in kernels else graph.erase_node(node)

    def take_attention(self, graph: fx.Graph) -> None:
        problems = {node: attention_problems(node) for node in attention_calls(graph)}
        calls = Counter(itertools.chain(*problems.values()))
        for node, found in problems.items():
            if any(found):
                parts = [self.part("attention", x, (ATTENTION,), calls[x], ON_TORCH) if x else None for x in found]
                call_attention(node, parts)

    def part(self, noun: str, problem: BaseProblem, fused: tuple[str, ...], calls: int, on_torch: str = "") -> Part:
        """For a problem that one graph poses `calls` times."""
        number = 1 + sum(part.noun == noun for part in self.parts.values())
        part = self.parts.get(problem, Part(f"{noun}_{number}", problem, fused, on_torch=on_torch))
        self.parts[problem] = replace(part, calls=max(part.calls, calls))
        return part

    def problem(self, head: Head) -> Problem:
        (a, transpose_a), (b, transpose_b), dtype = layout(val(head.a)), head.stored_b(), dtype_name(val(head.a))
        precision = self.precision if dtype == "float32" else "full"
        problem = Problem(a, b, transpose_a, transpose_b, dtype=dtype, precision=precision, bias=any(head.biases))
        free = self.dynamic_rows and follows_inputs(head.a) and not (transpose_a or problem.lowered.stack)
        return replace(problem, dynamic="m" if free else None)

    def whole_problem(self, group: Group) -> Problem:
        problem = self.problem(group.head)
        if is_gram(group.head) and not (group.chain or problem.dynamic or val(group.head.a).is_complex()):
            return replace(problem, result="symmetric")
        return replace(problem, chain=group.chain, result=group.head.triangle or "full")

    def groups(self, graph: fx.Graph) -> list[Group]:
        """Of a graph whose products are restated, in the order in which their kernels run. Each product is in one."""
        groups: dict[fx.Node, Group] = {}
        for node in graph.nodes:
            if node.target is product and node not in groups:
                group = self.best(node, groups)
                groups |= dict.fromkeys(group.calls, group)
        return [groups[node] for node in graph.nodes if node in groups and node is groups[node].calls[-1]]

    def best(self, node: fx.Node, taken: Collection[fx.Node]) -> Group:
        for group in self.candidates(node, taken):
            if not group.steps:
                return group
            if len(group.operands) > MOST_OPERANDS:
                continue
            try:
                chain = chain_of(group.steps, group.head.sums, {x: self.kind(x, group.head) for x in group.operands})
            except InputError:
                continue
            if (chain or not group.head.paired) and self.accepts(group := replace(group, chain=chain)):
                return group
        raise AssertionError("a product alone is always a group")

    def candidates(self, node: fx.Node, taken: Collection[fx.Node]) -> Iterator[Group]:
        """That could start at this product, the best first."""
        head = single(node)
        for start in itertools.chain(triangles(node), halves(head), twins(head), (head, bare(node))):
            if not any(call in taken for call in start.calls):
                longest_first = sorted(groups_from(start, taken), key=lambda group: -len(group.steps))
                yield from (group for group in longest_first if is_closed(group) and not is_disturbed(group))

    def accepts(self, group: Group) -> bool:
        """Backward needs a kept result as it was."""
        last = group.calls[-1]
        if not (group.chain and group.chain.kept == "result"):
            return True
        return not any(last in aliases(x) for call in last.graph.nodes for x in written(call))

    def is_stacked(self, head: Head) -> bool:
        return bool(self.problem(head).lowered.stack)

    def kind(self, operand: fx.Node, head: Head) -> EpilogueInput:
        """Along which axes it varies. Where the example has one row, an operand that follows the inputs does."""
        x, result = val(operand), val(head.sums[0])
        letters = ["n"] * (val(head.b[0]).ndim > 1) + ["m"] * (val(head.a).ndim > 1)
        letters += ["b" if self.is_stacked(head) else "m"] * result.ndim
        sizes = zip(letters, x.shape[::-1], result.shape[::-1], strict=False)
        axes = {axis for axis, size, whole in sizes if size > 1 or (whole == 1 and follows_inputs(operand))}
        return EpilogueInput("".join(sorted(axes)), dtype_name(x))


def kernel_call(group: Group, part: Part) -> fx.Node:
    problem, last = cast(Problem, part.problem), group.calls[-1]
    with before(last) as builder:
        if any(name_of(step) == "prelu" for step in group.steps):  # its channels are the columns only in a matrix
            builder.call(require, f"{{0}} == {val(group.head.a).ndim}", builder(group.head.a).ndim)
        args, operands = group.head.arguments(builder), builder(group.operands)
        if problem.chain:  # so that the result requires a gradient only if torch's would
            needs = zip((*args, *operands), problem.chain.needs[:1] * len(args) + problem.chain.needs[1:], strict=True)
            args = [
                x.detach() if x is not None and need is None and val(x).is_floating_point() else x for x, need in needs
            ]
        function = "gated" if group.head.paired else "layer" if problem.has_layer else "matmul"
        node: fx.Node = builder.call(call_part, f"{part.name}.{function}", *(args if problem.fused else args[:2])).node
    return node


def groups_from(head: Head, taken: Collection[fx.Node]) -> Iterator[Group]:
    """For each elementwise call that could end a chain, all the calls between the head and it."""
    sums = val(head.sums[0])
    needs: dict[fx.Node, set[fx.Node]] = {x: set() for x in head.sums}
    beyond: set[fx.Node] = set()  # depends on the product, and is not in the chain
    if not head.paired:
        yield Group(head)
    ahead = set() if head.triangle else {x for one in head.sums for x in one.users if may_follow(x, head)}
    node = head.calls[0]
    while ahead:
        node = node.next
        reads, could_follow = set(node.all_input_nodes), node in ahead
        ahead.discard(node)
        if node in head.calls or (reads.isdisjoint(needs) and reads.isdisjoint(beyond)):
            continue
        fits = could_follow and reads.isdisjoint(beyond) and node not in taken
        if not (fits and is_elementwise(node) and is_unobserved(node)):
            beyond.add(node)
            continue
        needs[node] = {node}.union(*(needs.get(x, ()) for x in reads))
        ahead.update(x for x in node.users if may_follow(x, head))
        if val(node).dtype == sums.dtype and val(node).is_contiguous() and name_of(node) not in ("detach", "clone"):
            yield Group(head, tuple(sorted(needs[node])))


def may_follow(node: fx.Node, head: Head) -> bool:
    return is_tensor(node) and val(node).shape == val(head.sums[0]).shape and same_mode(node, head.calls[0])


def is_unobserved(call: fx.Node) -> bool:
    """Whether nothing could tell if it left its arguments as they are."""
    later = [x for node in call.graph.nodes if node > call for x in node.all_input_nodes] if written(call) else []
    return not any(is_given(x) or any(y < call and may_overlap(x, y) for y in later) for x in written(call))


def is_closed(group: Group) -> bool:
    """Whether the last result is all that the rest needs, and is made of every sum."""
    inner, head = group.calls[:-1], group.head
    used = not group.steps or all(any(user in group.steps for user in x.users) for x in head.sums)
    handed_on = any(x in inner for x in (*head.b, *head.biases, *group.operands))
    return used and not handed_on and all(user in group.calls for x in inner for user in x.users)


def is_disturbed(group: Group) -> bool:
    """Whether something changes what the kernel reads: before it runs in the last call's place, or before backward."""
    read: list[fx.Node] = []
    last = group.calls[-1]
    for node in last.graph.nodes:
        if node in group.calls:
            read = group.operands if node is last else read + tensors_read(node)
        elif any(may_overlap(x, y) for x in written(node) if last not in aliases(x) for y in read):
            return True
    return False
