"""torch.matmul's rules for rank and broadcasting, on sizes alone."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Lowered(NamedTuple):
    """A product of any rank, as one (m, k) @ (k, n) or as a stack of them."""

    stack: tuple[int, ...]  # empty where B is a single matrix: A's leading sizes are then folded into m
    m: int
    n: int
    k: int
    result: tuple[int, ...]


def spell(shape: Sequence[int]) -> str:
    return "x".join([str(size) for size in shape])


def lower(a: Sequence[int], b: Sequence[int]) -> Lowered:
    if len(a) == 0 or len(b) == 0:
        raise ValueError("expected operands with at least one dimension, got a scalar")
    rows, k = tuple(a[-2:-1]), a[-1]
    columns, b_k = ((b[-1],), b[-2]) if len(b) > 1 else ((), b[0])
    if k != b_k:
        raise ValueError(f"inner sizes differ in {spell(a)} @ {spell(b)}: expected B to have {k} rows, got {b_k}")

    rank = max(len(a), len(b))
    a_stack, b_stack = (((1,) * (rank - len(a))) + tuple(a))[:-2], (((1,) * (rank - len(b))) + tuple(b))[:-2]
    stack: tuple[int, ...] = ()
    for ours, theirs in zip(a_stack, b_stack, strict=True):
        if ours != theirs and ours != 1 and theirs != 1:
            raise ValueError(f"batch sizes differ in {spell(a)} @ {spell(b)}: expected {ours} or 1, got {theirs}")
        stack += (theirs if ours == 1 else ours,)

    result = stack + rows + columns
    if math.prod(b_stack) == 1:
        return Lowered((), math.prod(stack + rows), math.prod(columns), k, result)
    return Lowered(stack, math.prod(rows), math.prod(columns), k, result)
