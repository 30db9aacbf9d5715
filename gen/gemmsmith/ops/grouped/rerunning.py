"""Judges a program's own grouped product, for `compare`."""

from collections.abc import Sequence

from torch import Tensor

from gemmsmith.artifact.measurement import HUGE, Errors, Verdict
from gemmsmith.ops.grouped import contract
from gemmsmith.ops.matmul.serving.rerunning import most_different

NAME = "the program's"


def suspect(a: Tensor, spans: Sequence[range], ours: Tensor, torchs: Tensor) -> contract.Place | None:
    """Where the two results differ most, unless its group is empty. torch writes nothing past the last offset."""
    if not any(spans):
        return None
    if ours.ndim == 3:
        group, row, column = most_different(ours, torchs)
        return (group, row, column) if spans[group] else None
    cut = a.ndim - 2
    _, *place = most_different(*(c.narrow(cut, 0, spans[-1].stop)[None] for c in (ours, torchs)))
    group = next(group for group, span in enumerate(spans) if place[cut] in span)
    place[cut] -= spans[group].start
    return group, place[0], place[1]


def judge(a: Tensor, b: Tensor, spans: Sequence[range], ours: Tensor, torchs: Tensor) -> Verdict:
    if ours.ndim == 3 and ours[[group for group, span in enumerate(spans) if not span]].any():
        return Verdict(NAME, False, Errors(HUGE, HUGE, True), contract.EXACT)  # a sum of no terms is not 0
    return contract.judge(NAME, a, b, spans, ours, torchs, suspect(a, spans, ours, torchs))
