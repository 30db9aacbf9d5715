"""Gives each product the longest chain that it can take, and puts one call of a tuned module in their place."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gemmsmith.artifact.program import Part
from gemmsmith.errors import InputError
from gemmsmith.ops.matmul.graph import Chain, Input
from gemmsmith.ops.matmul.problem import Problem
from gemmsmith.ops.matmul.runtime.convention import MOST_OPERANDS
from gemmsmith.tracing.calls import (
    PRODUCT,
    RANK,
    Call,
    Formula,
    Value,
    aliases,
    is_given,
    may_overlap,
    users,
    values_in,
)
from gemmsmith.tracing.elementwise import chain_of, is_elementwise
from gemmsmith.tracing.heads import Head, halves, is_gram, single, triangles, twins
from gemmsmith.tracing.meta import dtype_name
from gemmsmith.tracing.rewriting import rewritten
from gemmsmith.tracing.terms import layout


@dataclass(frozen=True)
class Group:
    """What one kernel does."""

    head: Head
    steps: tuple[Call, ...] = ()
    chain: Chain | None = None

    @property
    def calls(self) -> tuple[Call, ...]:
        return self.head.calls + self.steps

    @property
    def operands(self) -> list[Value]:
        own = {*self.head.sums, *(step.result for step in self.steps)}
        return [value for value in values_in([step.reads for step in self.steps]) if value not in own]


class Fusion:
    def __init__(self, precision: str, dynamic_rows: bool) -> None:
        self.precision, self.dynamic_rows = precision, dynamic_rows
        self.parts: dict[Problem, Part] = {}

    def fused(self, recorded: Sequence[Call]) -> list[Call]:
        """`recorded` is one run. Of several, a part counts the one that calls it most."""
        calls = rewritten(recorded)
        groups: dict[Call, Group] = {}
        for call in calls:
            if call.name == PRODUCT and call not in groups:
                group = self.best(call, calls, set(groups))
                groups |= dict.fromkeys(group.calls, group)
        problems, result = [], []
        for call in calls:
            if call not in groups:
                result.append(call)
            elif call is (group := groups[call]).calls[-1]:
                problems.append(self.whole_problem(group))
                by_channel = any(step.operator == "prelu" for step in group.steps)  # the columns, in a matrix only
                result += [Call(RANK, (group.head.a,))] * by_channel
                result += [*group.head.checks, self.kernel_call(group, problems[-1])]
        for problem, part in self.parts.items():
            self.parts[problem] = replace(part, calls=max(part.calls, problems.count(problem)))
        return result

    def kernel_call(self, group: Group, problem: Problem) -> Call:
        head, last = group.head, group.calls[-1]
        names = ("matmul" if call.name == PRODUCT else call.operator for call in group.calls)
        part = self.parts.setdefault(problem, Part(f"product_{len(self.parts) + 1}", problem, tuple(names)))
        if not (problem.bias or problem.chain):
            function = "layer" if problem.triangle else "matmul"
            return Call(f"{part.name}.{function}", (head.a, *head.b), result=last.result, with_grad=last.with_grad)
        args = (head.a, head.b_argument(), head.bias_argument(), *group.operands)
        if problem.chain:  # so that the result requires a gradient only if torch's would
            of_sums, *of_operands = problem.chain.needs
            needs = zip(args, (of_sums, of_sums, of_sums, *of_operands), strict=True)
            args = tuple(detached(x) if x and need is None else x for x, need in needs)
        return Call(f"{part.name}.layer", args, result=last.result, with_grad=last.with_grad)

    def problem(self, head: Head) -> Problem:
        (a, transpose_a), (b, transpose_b) = layout(head.a.example), head.stored_b()
        dtype = dtype_name(head.a.example.dtype)
        precision = self.precision if dtype == "float32" else "full"
        problem = Problem(a, b, transpose_a, transpose_b, dtype, precision, bias=any(head.biases))
        free = self.dynamic_rows and head.a.follows_inputs and not (transpose_a or problem.lowered.stack)
        return replace(problem, dynamic_rows=free)

    def whole_problem(self, group: Group) -> Problem:
        problem = self.problem(group.head)
        if is_gram(group.head) and not (group.chain or problem.dynamic_rows):
            return replace(problem, result="symmetric")
        return replace(problem, chain=group.chain, result=group.head.triangle or "full")

    def best(self, product: Call, calls: list[Call], taken: set[Call]) -> Group:
        head = single(product, calls)
        bare = Head((product,), (product.result,), head.a, head.b, (None,))
        for start in itertools.chain(triangles(product, calls), halves(head, calls), twins(head, calls), (head, bare)):
            if not taken.isdisjoint(start.calls):
                continue
            for group in sorted(self.groups(start, calls, taken), key=lambda group: -len(group.steps)):
                if len(group.operands) > MOST_OPERANDS or not is_closed(group, calls) or is_disturbed(group, calls):
                    continue
                if not group.steps:
                    return group
                kinds = {value: self.kind(value, start) for value in group.operands}
                try:
                    chain = chain_of(group.steps, start.sums, kinds)
                except InputError:
                    continue
                changed = any(group.calls[-1].result in aliases(x) for call in calls for x in call.written)
                if not (chain and chain.kept == "result" and changed):  # backward needs it as it was
                    return replace(group, chain=chain)
        raise AssertionError("a product alone is always a group")

    def groups(self, head: Head, calls: list[Call], taken: set[Call]) -> Iterator[Group]:
        """For each elementwise call that could end a chain, all the calls between the head and it."""
        sums, mode = head.sums[0].example, head.calls[0].with_grad
        needs: dict[Value, set[Call]] = {value: set() for value in head.sums}
        beyond: set[Value] = set()  # depends on the product, and is not in the chain
        if not head.paired:
            yield Group(head)
        if head.triangle:  # no chain may follow it
            return
        for call in calls:
            reads = set(call.reads)
            if call in head.calls or (reads.isdisjoint(needs) and reads.isdisjoint(beyond)):
                continue
            fits = isinstance(call.result, Value) and getattr(call.result.example, "shape", None) == sums.shape
            fits = fits and call not in taken and call.with_grad == mode and reads.isdisjoint(beyond)
            if not (fits and is_elementwise(call) and is_unobserved(call, calls)):
                beyond.update(values_in(call.result))
                continue
            needed = needs[call.result] = {call}.union(*(needs.get(value, ()) for value in reads))
            result = call.result.example
            if result.dtype == sums.dtype and result.is_contiguous() and call.operator not in ("detach", "clone"):
                yield Group(head, tuple(step for step in calls if step in needed))

    def kind(self, operand: Value, head: Head) -> Input:
        """Along which axes it varies. Where the example has one row, an operand that follows the inputs does."""
        x, result = operand.example, head.sums[0].example
        letters = ["n"] * (head.b[0].example.ndim > 1) + ["m"] * (head.a.example.ndim > 1)
        letters += ["b" if self.problem(head).lowered.stack else "m"] * result.ndim
        sizes = zip(letters, x.shape[::-1], result.shape[::-1], strict=False)
        axes = {axis for axis, size, whole in sizes if size > 1 or (whole == 1 and operand.follows_inputs)}
        return Input("".join(sorted(axes)), dtype_name(x.dtype))


def detached(x: Value | Formula) -> Value | Formula:
    if isinstance(x, Formula):
        return replace(x, template=f"{x.template}.detach()")
    return Formula("{}.detach()", (x,)) if x.example.is_floating_point() else x


def is_unobserved(call: Call, calls: list[Call]) -> bool:
    """Whether nothing could tell if it left its arguments as they are."""
    index = calls.index(call)
    earlier = set(values_in([one.result for one in calls[:index]]))
    seen = [value for one in calls[index + 1 :] for value in one.reads if value in earlier]
    return not any(is_given(x) or any(may_overlap(x, value) for value in seen) for x in call.written)


def is_closed(group: Group, calls: list[Call]) -> bool:
    """Whether the last result is all that the rest needs, and is made of every sum."""
    inner = values_in([call.result for call in group.calls[:-1]])
    used = not group.steps or all(users(group.steps, value) for value in group.head.sums)
    passed = any(value in inner for value in (*group.head.b, *group.head.biases, *group.operands))
    return used and not passed and all(user in group.calls for value in inner for user in users(calls, value))


def is_disturbed(group: Group, calls: list[Call]) -> bool:
    """Whether something changes what the kernel reads: before it runs in the last call's place, or before backward."""
    read: list[Value] = []
    last = group.calls[-1]
    for call in calls:
        if call in group.calls:
            read = group.operands if call is last else read + call.reads
        elif any(may_overlap(x, value) for x in call.written if last.result not in aliases(x) for value in read):
            return True
    return False
