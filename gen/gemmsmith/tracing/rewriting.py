"""Moves what stands between a product and its chain out of the way. No arithmetic changes."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gemmsmith.tracing.calls import CHECK, DEVICE, PRODUCT, RANK, SIZE, Call, Formula, Value, leaves, users
from gemmsmith.tracing.elementwise import is_elementwise
from gemmsmith.tracing.heads import single
from gemmsmith.tracing.meta import META


def rewritten(recorded: Sequence[Call]) -> list[Call]:
    calls = [new for call in recorded for new in sized_early(call)]
    for product in [call for call in calls if call.name == PRODUCT]:
        calls = reshaped_early(product, calls)
    return [new for call in calls for new in with_scalar(call) or halved(call) or [call]]


def product_behind(value: object) -> Call | None:
    """The product whose shape it has at any size: elementwise calls lead there, with no other matrix."""
    while isinstance(value, Value) and value.call and value.call.name != PRODUCT:
        wide = [x for x in value.call.reads if getattr(x.example, "ndim", 0) > 1]
        fits = len(wide) == 1 and is_elementwise(value.call) and wide[0].example.shape == value.example.shape
        value = wide[0] if fits else None
    return value.call if isinstance(value, Value) else None


def sized_early(call: Call) -> list[Call]:
    """Asks a product's operands for the sizes of its result, which may then never exist."""
    product = product_behind(call.args[0]) if call.name in (SIZE, RANK) else None
    if not product or product.args[1].example.ndim != 2 or product.result.example.ndim < 2:
        return [call]
    a, b = product.args
    if call.name == RANK:
        return [*sized_early(Call(RANK, (a,))), Call(RANK, (b,))]
    dim = call.args[1]
    asked = (b, -1) if dim in (-1, a.example.ndim - 1) else (a, dim)
    return [*[Call(RANK, (a,))] * (dim > 0), Call(RANK, (b,)), Call(SIZE, asked, result=call.result)]


def reshaped_early(product: Call, calls: list[Call]) -> list[Call]:
    """(a @ b).view(*rows, n) as a.reshape(*rows, k) @ b, if something elementwise follows."""
    head = single(product, calls)
    (a, b), (view, *others) = product.args, users(calls, head.sums[0]) or [product]
    if others or view.operator not in ("view", "reshape") or view.kwargs or view.with_grad != product.with_grad:
        return calls
    *rows, columns = leaves(view.args[1:]) or [None]
    result, at = view.result.example, calls.index(view)
    if b.example.ndim != 2 or not isinstance(columns, int | Formula) or result.shape[-1] != b.example.shape[-1]:
        return calls
    if not a.example.is_contiguous() or any(bias and bias.example.ndim > 1 for bias in head.biases):
        return calls
    if any(call.written for call in calls[calls.index(product) : at]):
        return calls
    if not any(map(is_elementwise, users(calls, view.result))):
        return calls
    last = columns if isinstance(columns, Formula) else Formula(str(columns))
    count = len(last.values)
    same = Call(CHECK, (Formula(f"{last.template} == {{{count}}}.size(-1)", (*last.values, b)),))
    folded = Value(a.example.view(*result.shape[:-1], -1))
    sizes = (*rows, Formula("{}.size(-1)", (a,)))
    new = [Call(RANK, (b,)), *[same] * (columns != -1)]
    new.append(Call("torch.Tensor.reshape", (a, *sizes), result=folded, with_grad=view.with_grad))
    sums = Value(torch.empty_like(result)) if head.biases[0] else view.result
    new.append(replace(product, args=(folded, b), result=sums))
    if head.biases[0]:
        new.append(Call("torch.Tensor.add", (sums, head.biases[0]), {}, view.result, Tensor.add, view.with_grad))
    return [call for call in calls[:at] if call not in head.calls] + new + calls[at + 1 :]


def with_scalar(call: Call) -> list[Call] | None:
    """A number that is worked out from sizes, such as an attention's scale, as a tensor that a kernel can read."""
    if call.operator not in ("add", "sub", "mul", "div") or len(call.args) != 2 or not product_behind(call.args[0]):
        return None
    x, number = call.args
    if not (isinstance(number, Formula) and number.values and x.example.is_floating_point() and x.example.ndim):
        return None
    scalar = Value(torch.empty((), dtype=torch.float32, device=META))
    made = Call("torch.full", ((), number), {"dtype": torch.float32, "device": DEVICE}, scalar)
    return [made, replace(call, args=(x, scalar))]


def halved(call: Call) -> list[Call] | None:
    """glu as the gated pair that it is."""
    if call.operator != "glu" or not call.args or not product_behind(x := call.args[0]):
        return None
    dim = [*call.args[1:], call.kwargs.get("dim", -1)][0]
    if dim not in (-1, x.example.ndim - 1):
        return None
    first, second = halves = tuple(map(Value, x.example.chunk(2, -1)))
    gate = Value(second.example.sigmoid())
    steps = [("chunk", (x, 2, dim), halves), ("sigmoid", (second,), gate), ("mul", (first, gate), call.result)]
    return [
        Call(f"torch.{name}", args, {}, result, getattr(torch, name), call.with_grad) for name, args, result in steps
    ]
