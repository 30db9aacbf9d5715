"""The accuracy contract of attention.

Against float64, each result's error in the worst head may be twice that of torch's own float32 attention, by whichever
of its backends errs more. So may the output's worst entry, as a share of P @ |V|. Inf and NaN stay in their own head.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from gemmsmith.artifact.measurement import HUGE, Errors, Verdict
from gemmsmith.ops.attention.inputs import Sample
from gemmsmith.ops.attention.runtime.attention_arguments import scale_for
from gemmsmith.ops.attention.spec import AttentionSpec

FLOOR = 16 * 2.0**-24  # so that a lucky yardstick fails nobody
SLACK = 2
SCORES_AT_ONCE = 1 << 24
QUERIES_AT_ONCE = 1024  # torch draws a dropout mask with a thread for each query, all in one block

Attend = Callable[[Tensor, Tensor, Tensor, Tensor, int], Tensor]  # takes Q, K, V, a mask, and the first query's number
Backend = Callable[[float, Tensor, Tensor, Tensor, Tensor, int], Tensor]  # the same, behind a scale
Measured = tuple[list[list[float]], bool]  # see Group.measure


def on_math_path(scale: float, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, first: int) -> Tensor:
    """Backends are called by name, since sdpa_kernel would switch them for a program's other threads too."""
    return torch._scaled_dot_product_attention_math(q, k, v, mask, scale=scale)[0]


def fused(scale: float, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, first: int) -> Tensor:
    if q.is_cuda:
        in_aligned_rows = pad(mask, (0, -mask.shape[3] % 16))[..., : mask.shape[3]]
        return torch._scaled_dot_product_efficient_attention(q, k, v, in_aligned_rows, True, scale=scale)[0]
    size, value_size = max(q.shape[3], v.shape[3]), v.shape[3]  # the CPU's kernel takes only one
    q, k, v = (pad(x, (0, size - x.shape[3])).contiguous() for x in (q, k, v))
    return torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask, scale=scale)[0][..., :value_size]


class Group:
    """The heads of one sequence that share a head of K and V. Judging every group would take too long."""

    def __init__(self, spec: AttentionSpec, x: Sample, sequence: int, key_head: int) -> None:
        self.spec, self.x, self.sequence, self.key_head = spec, x, sequence, key_head
        self.count, self.scale = spec.shape.group, scale_for(spec.shape.size, x.scale)

    def of(self, x: Tensor) -> Tensor:
        count = self.count if x.shape[1] == self.spec.shape.heads else 1
        return x[self.sequence, None].narrow(1, self.key_head * count, count)

    @torch.enable_grad()
    def results(self, attend: Attend, dtype: torch.dtype, magnitudes: bool = False) -> list[Tensor]:
        """The output, or the three gradients. It takes a few queries at a time, so that the scores fit."""
        shape, backward = self.spec.shape, self.spec.role == "gradients"
        copies = (
            x.new_empty(x.shape, dtype=dtype).copy_(x.detach()) for x in map(self.of, (self.x.q, self.x.k, self.x.v))
        )
        q, k, v = (x.requires_grad_(backward) for x in copies)
        whole_mask = (q.new_zeros(()) if self.x.mask is None else self.x.mask).expand(*self.x.q.shape[:3], shape.keys)
        step, parts = min(max(1, SCORES_AT_ONCE // (self.count * shape.keys)), QUERIES_AT_ONCE), []
        for first in range(0, shape.queries, step):
            rows = slice(first, first + step)
            mask = self.of(whole_mask)[:, :, rows].to(dtype).contiguous()
            if shape.causal:
                mask = mask.masked_fill(torch.ones_like(mask, dtype=torch.bool).triu(first + 1), -math.inf)
            shared = (x.expand(-1, self.count, -1, -1) for x in (k, v.abs() if magnitudes else v))
            parts.append(out := attend(q[:, :, rows], next(shared), next(shared), mask, first))
            if backward:
                out.backward(self.of(self.x.grad)[:, :, rows].to(dtype))
        return [x.grad for x in (q, k, v) if x.grad is not None] if backward else [torch.cat(parts, 2)]

    def with_dropout(self, state: Sequence[int], q: Tensor, k: Tensor, v: Tensor, mask: Tensor, first: int) -> Tensor:
        shape, p = self.spec.shape, self.spec.dropout
        draws = torch.empty(self.count, 1, 1, *mask.shape[2:], dtype=torch.float32, device=q.device)
        for head, of_head in enumerate(draws, (self.sequence * shape.key_heads + self.key_head) * self.count):
            torch._fill_mem_eff_dropout_mask_(
                of_head, p, state[0], state[1] + (head * shape.queries + first) * shape.keys
            )
        weights = torch._safe_softmax(q @ k.mT * self.scale + mask, -1)
        return torch.matmul(weights * (draws[:, 0, 0] > p) / (1 - p), v)

    def scales(self, exact: Sequence[Tensor]) -> list[Tensor]:
        """Of which each result's error in norm is a share, by head."""
        return [x.norm(dim=(2, 3)) for x in exact]

    def errors(self, results: Sequence[Tensor], exact: Sequence[Tensor], spread: Tensor | None) -> list[float]:
        """In norm for each result, and then the output's at the worst entry."""

        def worst(misses: Tensor, scales: Tensor) -> float:
            return float((misses / scales.clamp_min(1e-300)).nan_to_num(HUGE).max().clamp_max(HUGE))

        triples = zip(results, exact, self.scales(exact), strict=True)
        found = [worst((x - y).norm(dim=(2, 3)), scales) for x, y, scales in triples]
        return found if spread is None else [*found, worst((results[0] - exact[0]).abs(), spread)]

    def measure(self, outputs: Sequence[Tensor], state: Sequence[int], backends: Sequence[Backend]) -> Measured:
        """Our errors and each yardstick's, and whether each Inf or NaN is kept. With those, there are no errors."""
        plain = partial(on_math_path, self.scale)

        def exactly(attend: Attend) -> tuple[list[Tensor], Tensor | None]:
            spread = self.results(attend, torch.float64, True)[0] if self.spec.role == "forward" else None
            return self.results(attend, torch.float64), spread

        ours, truth = list(map(self.of, outputs)), exactly(plain)
        if not all(x.isfinite().all() for x in truth[0]):
            return [], not (ours[0].isfinite() & ~truth[0][0].isfinite()).any() or self.spec.role == "gradients"
        yardsticks = [self.errors(self.results(partial(one, self.scale), torch.float32), *truth) for one in backends]
        if self.spec.dropout:
            truth = exactly(partial(self.with_dropout, state))
        return [self.errors(ours, *truth), *yardsticks], True


def judge(spec: AttentionSpec, kind: str, x: Sample, outputs: Sequence[Tensor], state: Sequence[int]) -> Verdict:
    """`outputs` are the output, or the three gradients. `state` is the seed and the offset of dropout."""
    count = spec.shape.batch * spec.shape.key_heads
    groups = [Group(spec, x, *divmod(number, spec.shape.key_heads)) for number in sorted({0, count // 2, count - 1})]
    measured = [group.measure(outputs, state, [on_math_path, *[fused] * x.q.is_cuda]) for group in groups]
    finite = [one.isfinite().flatten(2).all(2).view(count, -1)[int(kind == "non-finite") :].all() for one in outputs]
    return verdict_on(spec, kind, measured, all(finite))


def verdict_on(spec: AttentionSpec, kind: str, measured: Sequence[Measured], others_are_finite: bool) -> Verdict:
    specials_agree = others_are_finite and all(kept for _, kept in measured)
    table = torch.tensor([errors for errors, _ in measured if errors] or [[[0.0]] * 2], dtype=torch.float64).amax(0)
    ours, torchs = table[0], table[1:].amax(0)
    passed = specials_agree and bool((ours <= (SLACK * torchs).clamp_min(FLOOR)).all())
    # The output has an error at its worst entry. For the gradients, that of the worst of the three stands there.
    norm, entry = (
        (0, -1)
        if spec.role == "forward"
        else (int((ours / torchs.clamp_min(FLOOR / SLACK)).argmax()), int(ours.argmax()))
    )
    mine, theirs = (
        Errors(float(one[norm]), float(one[entry]), agree) for one, agree in ((ours, specials_agree), (torchs, True))
    )
    return Verdict(kind, passed, mine, theirs)
