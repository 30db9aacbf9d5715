"""Every spelling of a product, restated as `product` between views, with plain arithmetic after it."""

import inspect
import math
import string
from collections.abc import Collection, Sequence
from typing import Any

from torch import fx

from gemmsmith.fusing.nodes import before, dtype_name, name_of, product, require, substitute, val, written

# Each takes proxies for the arguments of torch's function, and gives None for a case that is no product of two.


def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    sums = product(input, weight.mT if val(weight).ndim > 1 else weight)
    return sums if bias is None else sums + bias


def addmm(input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if isinstance(alpha, fx.Proxy) or isinstance(beta, fx.Proxy):
        return None
    sums = product(mat1, mat2) if alpha == 1 else product(mat1, mat2) * alpha
    if beta == 0:  # torch ignores even a NaN there
        return sums
    return sums + input if beta == 1 else sums.add(input, alpha=beta)


def ranks_of(*tensors: Any) -> list[int]:
    """Checked, since the restatement holds only for them."""
    for x in tensors:
        x.tracer.call(require, f"{{0}} == {val(x).ndim}", x.ndim)
    return [val(x).ndim for x in tensors]


def tensordot(a: Any, b: Any, dims: Any = 2) -> Any:
    if isinstance(dims, fx.Proxy) or 0 in (ranks := ranks_of(a, b)):
        return None
    left, right = string.ascii_lowercase[: ranks[0]], list(string.ascii_uppercase[: ranks[1]])
    for ours, theirs in zip(*((range(-dims, 0), range(dims)) if isinstance(dims, int) else dims), strict=True):
        right[theirs] = left[ours]
    return contraction(a, b, left, "".join(right), "".join(x for x in (*left, *right) if (x in left) != (x in right)))


def einsum(equation: Any, *operands: Any) -> Any:
    tensors = operands[0] if isinstance(operands[0], list | tuple) else operands
    if not isinstance(equation, str):  # einsum(a, [0, 1], b, [1, 2])
        tensors, lists = (equation, *operands[1:-1:2]), [*operands[::2], *operands[-1:] * (len(operands) % 2 == 0)]
        words = ["".join("..." if x is ... else string.ascii_letters[x - 26] for x in one) for one in lists]
        equation = "->".join([",".join(words[: len(tensors)]), *words[len(tensors) :]])
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    sides = inputs.split(",")
    if not arrow:
        output = "..." + "".join(sorted(x for x in inputs if x.isalpha() and inputs.count(x) == 1))
    ranks = ranks_of(*tensors) if "..." in inputs else map(len, sides)
    counts = [rank - len(side.replace("...", "")) for side, rank in zip(sides, ranks, strict=True)]
    spare = (string.digits + string.punctuation)[: max(counts)]  # a letter for each axis of "..."
    terms = [side.replace("...", spare[len(spare) - count :]) for side, count in zip(sides, counts, strict=True)]
    output, result = output.replace("...", spare), tensors[0]
    sizes = dict(zip("".join(terms), (size for x in tensors for size in val(x).shape), strict=True))
    largest, left = max(math.prod(sizes[x] for x in term) for term in (*terms, output)), terms[0]
    for index, right in enumerate(terms[1:], 1):  # from the left, unless that makes a larger tensor than any
        later = "".join(terms[index + 1 :])
        kept = "".join(x for x in dict.fromkeys(left + right) if x in later + output) if later else output
        by_element = set() < set(left) & set(right) <= set(kept)
        if result is None or by_element or not (left and right) or math.prod(sizes[x] for x in kept) > largest:
            return None
        result, left = contraction(result, tensors[index], left, right, kept), kept
    return result if len(terms) > 1 else None


def arranged(x: Any, letters: Sequence[str], wanted: Sequence[str]) -> Any:
    order, same = [letters.index(one) for one in wanted], list(range(len(wanted)))
    return x if order == same else x.mT if order == same[:-2] + same[-2:][::-1] else x.permute(*order)


def contraction(a: Any, b: Any, left: str, right: str, output: str) -> Any:
    """None if it takes a diagonal, or sums over one operand alone."""
    if len(set(left)) < len(left) or len(set(right)) < len(right) or not set(left) ^ set(right) <= set(output):
        return None
    stack, inner = [x for x in output if x in left and x in right], [x for x in left if x not in output]
    rows, columns = [x for x in output if x not in right], [x for x in output if x not in left]
    if rows and columns and output.index(columns[0]) < output.index(rows[0]):
        return contraction(b, a, right, left, output)  # the result then comes out in its own order
    if any(val(a).shape[left.index(x)] != val(b).shape[right.index(x)] for x in inner):
        return None
    x, y = arranged(a, left, stack + rows + inner), arranged(b, right, stack + inner + columns)
    if len(inner) == 1 and (len(rows) == len(columns) == 1 or (not stack and len(columns) <= 1)):
        return arranged(product(x, y), stack + rows + columns, output)

    def merged(x: Any, *groups: list[str]) -> Any:
        for at, group in enumerate(groups, len(stack)):
            x = x.unsqueeze(at) if not group else x.flatten(at, at + len(group) - 1) if len(group) > 1 else x
        return x

    result = product(merged(x, rows, inner), merged(y, inner, columns))
    for at, (source, letters, group) in ((-2, (a, left, rows)), (-1, (b, right, columns))):
        if len(group) != 1:
            sizes = [source.size(letters.index(x)) for x in group]
            result = result.unflatten(at, sizes) if group else result.squeeze(at)
    return arranged(result, stack + rows + columns, output)


SPELLINGS: dict[str, Any] = {
    **dict.fromkeys(("matmul", "vdot", "dot"), lambda input, other: product(input, other)),
    **dict.fromkeys(("mm", "bmm"), lambda input, mat2: product(input, mat2)),
    **dict.fromkeys(("outer", "ger"), lambda input, vec2: product(input.unsqueeze(1), vec2.unsqueeze(0))),
    **{function.__name__: function for function in (linear, addmm, tensordot, einsum)},
    "mv": lambda input, vec: product(input, vec),
    "rmatmul": lambda input, other: product(other, input),
    "inner": lambda input, other: tensordot(input, other, ([-1], [-1])),
    "addmv": lambda input, mat, vec, **factors: addmm(input, mat, vec, **factors),
    "baddbmm": lambda input, batch1, batch2, **factors: addmm(input, batch1, batch2, **factors),
    "addbmm": lambda input, batch1, batch2, **factors: addmm(
        input, batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1), **factors
    ),
}


def restate_products(graph: fx.Graph, dtypes: Collection[str]) -> None:
    for node in list(graph.nodes):
        spelling, kwargs = SPELLINGS.get(name_of(node)), {key: x for key, x in node.kwargs.items() if x is not None}
        tensors = [val(x) for x in node.all_input_nodes if hasattr(val(x), "dtype")]
        if not spelling or written(node) or "out_dtype" in kwargs or not all(x.numel() for x in tensors):
            continue
        kinds = {dtype_name(x) for x in (*tensors, val(node))}
        if len(kinds) > 1 or not kinds <= set(dtypes) or (name_of(node) == "vdot" and val(node).is_complex()):
            continue
        try:
            inspect.signature(spelling).bind(*node.args, **kwargs)
        except TypeError:
            continue
        last = node.prev
        with before(node) as builder:
            result = spelling(*builder(node.args), **builder(kwargs))
            if result is not None:
                substitute(node, result.node)
        while result is None and node.prev is not last:
            graph.erase_node(node.prev)
