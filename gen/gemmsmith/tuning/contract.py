"""The accuracy contract's arithmetic, on a sample of rows and columns at full k. docs/accuracy.md states it."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gemmsmith.artifact.measurement import Errors, Verdict
from gemmsmith.spec.epilogue import Epilogue
from gemmsmith.spec.evaluation import activated
from gemmsmith.spec.kernel import KernelSpec

UNIT = 2.0**-24
SLACK = 2.0  # times the baseline's error
SAMPLED = 1 << 15  # outputs, or fewer where k is long
SLAB_ELEMENTS = 1 << 22
HUGE = 1e30  # stands for an error that is not finite


def rounding_floor(spec: KernelSpec) -> float:
    """What k float32 roundings usually add up to: a lucky baseline fails nobody."""
    return max(16.0, math.sqrt(spec.shape.k)) * UNIT


def result_rounding(spec: KernelSpec) -> float:
    return 0.0 if spec.dtype == "float32" else torch.finfo(getattr(torch, spec.dtype)).eps / 2


class Sample:
    """Seeded choices of matrices, rows and columns, with the first, middle and last of each."""

    def __init__(self, spec: KernelSpec, seed: int, device: torch.device, outputs: int = SAMPLED) -> None:
        generator = torch.Generator().manual_seed(seed)

        def choose(size: int, count: int) -> Tensor:
            if size <= count:
                return torch.arange(size, device=device)
            drawn = torch.randint(size, (count,), generator=generator)
            return torch.tensor(sorted({0, size // 2, size - 1, *drawn.tolist()}), device=device)

        room = max(256, min(outputs, outputs * 8192 // spec.shape.k))
        self.matrices = choose(spec.shape.batch, max(1, room // (spec.shape.m * spec.shape.n)))
        room //= len(self.matrices)
        self.rows = choose(spec.shape.m, max(math.isqrt(room), room // spec.shape.n))
        self.columns = choose(spec.shape.n, max(math.isqrt(room), room // spec.shape.m))

    def of_output(self, c: Tensor) -> Tensor:
        return c[self.matrices[:, None, None], self.rows[:, None], self.columns]

    def slabs(self, a: Tensor, b: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The sampled rows of A and columns of B, a stretch of k at a time."""
        step = max(1, SLAB_ELEMENTS // (len(self.matrices) * max(len(self.rows), len(self.columns))))
        matrices = self.matrices[:, None]
        for rows, columns in zip(a.split(step, 2), b.mT.split(step, 2), strict=True):
            yield rows[matrices, self.rows], columns[matrices, self.columns].mT


def to_tf32(x: Tensor) -> Tensor:
    return torch.where(x.isfinite(), ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32), x)


def textbook(slabs: Iterator[tuple[Tensor, Tensor]]) -> Tensor:
    """One float32 sum an output, in the order of k."""
    total = np.zeros((), np.float32)
    with np.errstate(all="ignore"):
        for a, b in slabs:
            rows, columns = a.permute(2, 0, 1).cpu().numpy(), b.permute(1, 0, 2).cpu().numpy()
            step = max(1, SLAB_ELEMENTS // (rows[0].size * columns.shape[2]))
            for at in range(0, len(rows), step):
                terms = np.ascontiguousarray(rows[at : at + step, :, :, None] * columns[at : at + step, :, None, :])
                terms[0] += total
                # numpy adds in order across rows, but pairwise along a single one.
                total = terms.sum(0) if terms[0].size > 1 else terms.cumsum(0)[-1]
    return torch.from_numpy(total)


@dataclass(frozen=True)
class Reference:
    """The sampled outputs in float64, and what torch and the baseline make of them."""

    exact: Tensor
    sums: Tensor  # before any activation
    scale: Tensor  # |A| @ |B|
    torchs: Tensor
    slow_baseline: Callable[[], Tensor]  # computed only where torch's error would fail a kernel


def reference(
    spec: KernelSpec,
    sample: Sample,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    activation_name: str | None,
    torchs: Tensor,
) -> Reference:
    offset = torch.zeros((), device=a.device) if bias is None else bias[sample.columns].float()
    activation = functools.partial(activated, Epilogue(activation=activation_name))

    def product(convert: Callable[[Tensor], Tensor]) -> Tensor:
        parts = (convert(rows).double() @ convert(columns).double() for rows, columns in sample.slabs(a, b))
        return functools.reduce(torch.add, parts)

    def slow_baseline() -> Tensor:
        if spec.dtype != "float32":
            return torchs
        return activation(textbook(sample.slabs(a, b)).to(a.device) + offset)

    sums, scale = product(lambda x: x) + offset, product(torch.abs) + offset.abs()
    if spec.precision == "tf32":
        rounded = activation(product(to_tf32) + offset)
        return Reference(activation(sums), sums, scale, torchs, lambda: rounded)
    return Reference(activation(sums), sums, scale, torchs, functools.cache(slow_baseline))


def errors(results: list[Tensor], references: list[Reference], dtype: torch.dtype) -> Errors:
    """Pooled over several draws."""
    c = torch.cat(results).double()
    exact, sums, scale = (torch.cat([getattr(one, part) for one in references]) for part in ("exact", "sums", "scale"))
    limits = torch.finfo(dtype)
    judged = exact.abs() < 0.99 * limits.max  # beyond that, Inf is an answer as good as any
    special = judged | ~exact.isfinite()
    agree = all(
        torch.equal(test(c[special]), test(exact[special])) for test in (torch.isnan, torch.isposinf, torch.isneginf)
    )
    miss = (c - exact)[judged].abs()
    if miss.numel() == 0:
        return Errors(0.0, 0.0, agree)
    norm = miss.norm() / sums[judged].abs().clamp_min(limits.tiny).norm()
    entry = (miss / scale[judged].clamp_min(limits.tiny)).max()
    in_norm, at_worst = (float(f"{error.nan_to_num(HUGE, HUGE).item():.4g}") for error in (norm, entry))
    return Errors(in_norm, at_worst, agree)


def judge(name: str, spec: KernelSpec, results: list[Tensor], references: list[Reference]) -> Verdict:
    dtype = getattr(torch, spec.dtype)
    ours, torchs = errors(results, references, dtype), errors([one.torchs for one in references], references, dtype)

    def within(*baselines: Errors) -> bool:
        floor, rounding = rounding_floor(spec), result_rounding(spec)
        norms = [SLACK * baseline.norm for baseline in baselines if baseline.norm < HUGE]
        entries = [SLACK * baseline.entry for baseline in baselines if baseline.entry < HUGE]
        return ours.norm <= max([floor / 2, rounding, *norms]) and ours.entry <= max([floor, rounding, *entries])

    first = [torchs] if spec.precision == "full" else []  # torch's own TF32 is no baseline: it truncates
    passed = ours.specials_agree and (
        within(*first) or within(*first, errors([one.slow_baseline() for one in references], references, dtype))
    )
    return Verdict(name, passed, ours, torchs)
