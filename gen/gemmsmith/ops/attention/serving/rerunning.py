"""Judges a program's own call of attention by the contract."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from gemmsmith.artifact.measurement import Verdict
from gemmsmith.ops.attention import contract
from gemmsmith.ops.attention.call import Attention
from gemmsmith.ops.attention.inputs import Sample
from gemmsmith.ops.attention.runtime.attention_arguments import in_fours, scale_for
from gemmsmith.ops.attention.spec import AttentionSpec

CANCELLED = 2.0**-24  # of the most that a gradient could be
ENOUGH_ROWS, MOST_DRAWS = 1024, 32  # the error of a few rows is mostly luck
TILE = 16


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


def shuffled(backend: contract.Backend, seed: int) -> contract.Backend:
    """The same attention with its channels in another order, which gives another draw of torch's roundings.

    Idle queries and keys fill a tile, since torch sums a few rows in another way than those on which the tuner judges.
    """

    def attend(scale: float, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, first: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        of_keys, of_values = (torch.randperm(x.shape[3], generator=generator).to(x.device) for x in (k, v))
        q, k, v = q.index_select(3, of_keys), k.index_select(3, of_keys), v.index_select(3, of_values)
        queries, mask = q.shape[2], pad(mask, (0, -k.shape[2] % TILE), value=-math.inf)
        q, k, v, mask = (pad(x, (0, 0, 0, -x.shape[2] % TILE)) for x in (q, k, v, mask))
        return backend(scale, q, k, v, mask, first)[:, :, :queries].index_select(3, of_values.argsort())

    return attend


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

    def verdict_on(measured: Sequence[contract.Measured]) -> Verdict:
        return contract.verdict_on(spec, "the program's", measured, True)

    measured = [group.measure(padded, state, backends) for group in groups]
    verdict, draws = verdict_on(measured), min(ENOUGH_ROWS // call.shape.least_size, MOST_DRAWS)
    if draws and not verdict.passed:
        more = [*backends, *(shuffled(backends[seed % 2], seed) for seed in range(draws))]
        verdict = replace(verdict, passed=verdict_on([group.measure(padded, state, more) for group in groups]).passed)
    beside_first = verdict_on([(errors[:2], kept) for errors, kept in measured])
    return replace(beside_first, passed=True) if verdict.passed else verdict
