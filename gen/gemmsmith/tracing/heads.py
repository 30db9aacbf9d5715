"""Where a chain may start: at a product with its bias, or at a gated pair of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gemmsmith.ops.matmul.problem import obstacle_to_halving
from gemmsmith.tracing.calls import CHECK, PRODUCT, RANK, Call, Formula, Value, is_transpose, leaves, users
from gemmsmith.tracing.terms import layout

HALVINGS = {"chunk", "split", "split_with_sizes", "tensor_split", "narrow", "getitem"}


@dataclass(frozen=True)
class Head:
    calls: tuple[Call, ...]  # that the kernel stands for
    sums: tuple[Value, ...]
    a: Value
    b: tuple[Value, ...]  # one matrix, or the two of a pair
    biases: tuple[Value | None, ...]
    checks: tuple[Call, ...] = ()  # on which it relies
    triangle: str | None = None  # "upper" or "lower", if that is all that is kept

    @property
    def paired(self) -> bool:
        return len(self.sums) == 2

    def stored_b(self) -> tuple[tuple[int, ...], bool]:
        shape, transposed = layout(self.b[0].example)
        columns = len(shape) - 1 - transposed
        return tuple(size * len(self.b) if at == columns else size for at, size in enumerate(shape)), transposed

    def b_argument(self) -> Value | Formula:
        """A pair's columns alternate. They are copied in the order in which they are stored."""
        if not self.paired:
            return self.b[0]
        if not self.stored_b()[1]:
            return alternating([("{}", b) for b in self.b], -1)
        stored = alternating([as_stored(b) for b in self.b], -2)
        return replace(stored, template=stored.template + ".mT")

    def bias_argument(self) -> Value | Formula | None:
        present = [("{}" + ".squeeze(0)" * (bias.example.ndim - 1), bias) for bias in self.biases if bias]
        if not present:
            return None
        if not self.paired:
            return Formula(present[0][0], (present[0][1],))
        if len(present) < len(self.biases):
            present.insert(self.biases.index(None), (f"torch.zeros_like({present[0][0]})", present[0][1]))
        return alternating(present, -1)


def as_stored(b: Value) -> tuple[str, Value]:
    if b.call and is_transpose(b.call) and b.call.with_grad and (b.call.operator == "mT" or b.example.ndim == 2):
        return "{}", b.call.args[0]
    return "{}.mT", b


def alternating(parts: Sequence[tuple[str, Value]], dim: int) -> Formula:
    """Two tensors, or the halves of one, with their slices along `dim` taking turns."""
    texts, values = zip(*parts, strict=True)
    if len(parts) == 2:
        return Formula(f"torch.stack(({texts[0]}, {texts[1]}), {dim}).flatten({dim - 1}, {dim})", values)
    both = f"{dim - 1}, {dim}"
    return Formula(f"{texts[0]}.unflatten({dim}, (2, -1)).transpose({both}).flatten({both})", values)


def single(product: Call, calls: Sequence[Call]) -> Head:
    """With the bias, if all that becomes of the product is that one value a column is added."""
    (a, b), sums = product.args, product.result
    bare = Head((product,), (sums,), a, (b,), (None,))
    add, *others = users(calls, sums) or [product]
    if others or add.operator not in ("add", "radd", "iadd") or add.kwargs or add.with_grad != product.with_grad:
        return bare
    if len(add.args) != 2 or len(add.reads) != 2 or not all(isinstance(x, Value) for x in add.args):
        return bare
    (bias,) = set(add.args) - {sums}
    x, y = bias.example, sums.example
    if b.example.ndim < 2 or x.shape[-1:] != y.shape[-1:] or x.numel() != y.shape[-1] or x.ndim > y.ndim:
        return bare
    residual = x.ndim > 1 and bias.follows_inputs and y.numel() == x.numel()  # of an example with one row
    if residual or x.dtype != y.dtype or bias in add.written:
        return bare
    return Head((product, add), (add.result,), a, (b,), (bias,))


def triangles(product: Call, calls: Sequence[Call]) -> Iterator[Head]:
    """If all that becomes of the product is its triu or tril, from the main diagonal."""
    (a, b), (cut, *others) = product.args, users(calls, product.result) or [product]
    half = {"triu": "upper", "tril": "lower"}.get(cut.operator)
    if not half or others or cut.with_grad != product.with_grad or any(leaves((cut.args[1:], cut.kwargs))):
        return
    if cut.args[:1] == (product.result,) and not obstacle_to_halving(a.example.shape, b.example.shape):
        yield Head((product, cut), (cut.result,), a, (b,), (None,), triangle=half)


def is_gram(head: Head) -> bool:
    """Whether it is x @ x.T and no more."""
    call = head.b[0].call
    return len(head.calls) == 1 and call is not None and is_transpose(call) and call.args[0] is head.a


def twins(head: Head, calls: Sequence[Call]) -> Iterator[Head]:
    """Pairs with each later product of the same A and a B like this one's."""
    (b,) = head.b
    for call in calls[calls.index(head.calls[0]) + 1 :] if b.example.ndim > 1 else ():
        if call.name == PRODUCT and call.args[0] is head.a and layout(call.args[1].example) == layout(b.example):
            twin = single(call, calls)
            yield Head(
                head.calls + twin.calls, head.sums + twin.sums, head.a, head.b + twin.b, head.biases + twin.biases
            )


def halves(head: Head, calls: Sequence[Call]) -> Iterator[Head]:
    """The pair that the result is cut into, if it is cut in the middle of its last dimension."""
    whole, cuts = head.sums[0].example, users(calls, head.sums[0])
    if head.b[0].example.ndim < 2 or not all(cut.operator in HALVINGS for cut in cuts):
        return
    found = sorted((x for cut in cuts for x in leaves(cut.result)), key=lambda x: x.example.storage_offset())
    middle = whole.shape[-1] // 2
    wanted = (whole[..., :middle], whole[..., middle:])
    if whole.shape[-1] % 2 or [geometry(x.example) for x in found] != list(map(geometry, wanted)):
        return
    if any(cut.operator == "getitem" and not takes_all_rows(cut.args[1]) for cut in cuts):
        return
    given = leaves([(cut.args[1:], cut.kwargs) for cut in cuts])
    checks = [] if cuts[0].operator == "chunk" and -1 in given else [Call(RANK, (head.a,)), Call(RANK, head.b)]
    if cuts[0].operator != "chunk":  # it may cut elsewhere at other sizes
        checks.append(Call(CHECK, (Formula(f"{{}}.size(-1) == {2 * middle}", head.b),)))
    for size in dict.fromkeys(x for x in given if isinstance(x, Formula)):
        checks.append(Call(CHECK, (replace(size, template=f"{size.template} == {size.example}"),)))
    yield replace(head, calls=(*head.calls, *cuts), sums=tuple(found), checks=tuple(checks))


def geometry(x: Any) -> object:
    return x.shape, x.stride()[:-1], x.stride(-1) if x.shape[-1] > 1 else 1, x.storage_offset()


def takes_all_rows(index: Any) -> bool:
    *rows, _ = index if isinstance(index, tuple) else (index,)
    return all(x is ... or x == slice(None) for x in rows)
