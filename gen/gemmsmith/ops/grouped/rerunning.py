"""Judges a program's own grouped product, for `compare`."""

from collections.abc import Sequence

from torch import Tensor

from gemmsmith.artifact.measurement import HUGE, Errors, Verdict
from gemmsmith.ops.grouped import contract
from gemmsmith.ops.matmul.serving.rerunning import most_different

NAME = "the program's"


def suspect(a: Tensor, spans: Sequence[range], ours: Tensor, torchs: Tensor) -> contract.Place:
    """Where the two results differ most. torch writes nothing past the last offset."""
    if ours.ndim == 3:
        group, row, column = most_different(ours, torchs)
        return group, row, column
    cut = a.ndim - 2
    _, *place = most_different(*(c.narrow(cut, 0, spans[-1].stop)[None] for c in (ours, torchs)))
    group = next(group for group, span in enumerate(spans) if place[cut] in span)
    place[cut] -= spans[group].start
    return group, place[0], place[1]


def judge(a: Tensor, b: Tensor, spans: Sequence[range], ours: Tensor, torchs: Tensor) -> Verdict:
    if ours.ndim == 3 and ours[[group for group, span in enumerate(spans) if not span]].any():
        return Verdict(NAME, False, Errors(HUGE, HUGE, True), contract.EXACT)  # a sum of no terms is not 0
    places = [suspect(a, spans, ours, torchs)] if any(spans) else []
    return contract.judge(NAME, a, b, spans, ours, torchs, *(place for place in places if spans[place[0]]))
