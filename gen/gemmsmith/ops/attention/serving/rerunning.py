"""Judges a program's own call of attention by the contract."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gemmsmith.artifact.measurement import Verdict
from gemmsmith.ops.attention import contract
from gemmsmith.ops.attention.call import Attention
from gemmsmith.ops.attention.inputs import Sample
from gemmsmith.ops.attention.runtime.attention_arguments import in_fours, scale_for
from gemmsmith.ops.attention.spec import AttentionSpec

CANCELLED = 2.0**-24  # of the most that a gradient could be


class ProgramsGroup(contract.Group):
    def scales(self, exact: Sequence[Tensor]) -> list[Tensor]:
        """Where all values are alike, say, the gradients of Q and K are 0 and float32 gives only noise.

        An error is then a share of the terms that cancel. The tuner's inputs have no such head.
        """
        norms = super().scales(exact)
        if self.spec.role == "forward":
            return norms
        q, k, v = (self.of(x).double().norm(dim=3).amax() for x in (self.x.q, self.x.k, self.x.v))
        through_softmax = abs(self.scale) * self.of(self.x.grad).double().norm() * v
        terms = (through_softmax * k, through_softmax * q)
        return [*(x.where(x > CANCELLED * y, y) for x, y in zip(norms, terms, strict=False)), norms[2]]


def most_different(call: Attention, ours: Sequence[Tensor], torchs: Sequence[Tensor]) -> int:
    """The group of heads, numbered over the whole batch, in which some result is furthest from torch's."""
    gaps = []
    for x, y in zip(ours, torchs, strict=True):
        y = y.reshape(*x.shape[:3], -1)
        x, finite = x[..., : y.shape[3]], y.isfinite()
        norms = (one.where(finite, 0).norm(dim=(2, 3)) for one in (x - y, y))
        gap = (next(norms) / next(norms).clamp_min(torch.finfo(y.dtype).tiny)).nan_to_num(math.inf)
        gaps.append(gap.view(call.batch * call.key_heads, -1).amax(1))
    return int(torch.stack(gaps).amax(0).argmax())


def judge(
    call: Attention,
    given: Sequence[Any],
    scale: float | None,
    ours: Sequence[Tensor],
    torchs: Sequence[Tensor],
    state: Sequence[int] = (),
) -> Verdict:
    """On the first group of heads, and on the one where the two sides differ most.

    `given` holds Q, K, V, an additive mask, and for the backward pass the output's gradient, all with four dimensions.
    The results are the output, or the three gradients. `state` is the seed and the offset of dropout.
    """
    q, k, v, mask, *rest = given
    q, k, v, grad = map(in_fours, (q, k, v, rest[0] if rest else q))
    x = Sample(q, k, v, mask, grad, scale_for(call.size, scale))
    spec, padded = AttentionSpec(call.shape, call.dropout), [in_fours(one) for one in ours]
    backends = [contract.on_math_path, contract.fused]
    backends = backends if call.decomposed else backends[::-1]  # first the one that torch takes for this call
    numbers = sorted({0, most_different(call, ours, torchs)})
    groups = [ProgramsGroup(spec, x, *divmod(number, call.key_heads)) for number in numbers]
    measured = [group.measure(padded, state, backends) for group in groups]
    verdict = contract.verdict_on(spec, "the program's", measured, True)
    beside_first = contract.verdict_on(spec, verdict.name, [(errors[:2], kept) for errors, kept in measured], True)
    return replace(beside_first, passed=True) if verdict.passed else verdict
