"""The accuracy contract's arithmetic, on a sample of rows and columns at full k. docs/accuracy.md states it."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gemmsmith.artifact.measurement import HUGE, Errors, Verdict
from gemmsmith.ops.matmul.epilogue import Epilogue
from gemmsmith.ops.matmul.evaluation import activated, dtypes_of
from gemmsmith.ops.matmul.spec import KernelSpec

UNIT = 2.0**-24
SLACK = 2.0  # times the baseline's error
SAMPLED = 1 << 15  # outputs, or fewer where k is long
SLAB_ELEMENTS = 1 << 22
ENOUGH_OUTPUTS = 1024  # the error of fewer is mostly luck
CHAIN_STEP = 16  # terms that a tensor core adds to its sum at once


def rounding_floor(spec: KernelSpec) -> float:
    """What k float32 roundings usually add up to: a lucky baseline fails nobody."""
    return max(16.0, math.sqrt(spec.shape.k)) * UNIT


def result_rounding(spec: KernelSpec) -> float:
    dtype = dtypes_of(spec)[2]
    return torch.finfo(dtype).eps / 2 if dtype.itemsize == 2 else 0.0


def keeps_sums(spec: KernelSpec) -> bool:
    """Whether the result is the float32 sums of two 16-bit operands."""
    return spec.mixed and not spec.scaled


def widened(x: Tensor) -> Tensor:
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


class OutputSample:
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

    def include(self, *place: int) -> None:
        """This matrix, row and column too."""
        self.matrices, self.rows, self.columns = (
            torch.cat([chosen, chosen.new_tensor([one])]).unique()
            for chosen, one in zip((self.matrices, self.rows, self.columns), place, strict=True)
        )

    def of_output(self, c: Tensor) -> Tensor:
        return c[self.matrices[:, None, None], self.rows[:, None], self.columns]

    def slabs(self, a: Tensor, b: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The sampled rows of A and columns of B, a stretch of k at a time."""
        lines = len(self.matrices) * max(len(self.rows), len(self.columns))
        step = max(1, SLAB_ELEMENTS // lines // CHAIN_STEP) * CHAIN_STEP
        matrices = self.matrices[:, None]
        for rows, columns in zip(a.split(step, 2), b.mT.split(step, 2), strict=True):
            yield rows[matrices, self.rows], columns[matrices, self.columns].mT


def to_tf32(x: Tensor) -> Tensor:
    x = x.float()
    return torch.where(x.isfinite(), ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32), x)


def textbook(slabs: Iterator[tuple[Tensor, Tensor]]) -> Tensor:
    """One float32 sum an output, in the order of k."""
    total = np.zeros((), np.float32)
    with np.errstate(all="ignore"):
        for a, b in slabs:
            rows, columns = a.permute(2, 0, 1).float().cpu().numpy(), b.permute(1, 0, 2).float().cpu().numpy()
            step = max(1, SLAB_ELEMENTS // (rows[0].size * columns.shape[2]))
            for at in range(0, len(rows), step):
                terms = np.ascontiguousarray(rows[at : at + step, :, :, None] * columns[at : at + step, :, None, :])
                terms[0] += total
                # numpy adds in order across rows, but pairwise along a single one.
                total = terms.sum(0) if terms[0].size > 1 else terms.cumsum(0)[-1]
    return torch.from_numpy(total)


def complex_textbook(slabs: Iterator[tuple[Tensor, Tensor]]) -> Tensor:
    """Each part is one float32 sum of 2 k terms."""

    def embedded(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        pairs = [torch.view_as_real(x.resolve_conj()).flatten(2) for x in (a, b, b.resolve_conj() * 1j)]
        return pairs[0], torch.stack(pairs[1:], 2).flatten(1, 2)

    return torch.view_as_complex(textbook(itertools.starmap(embedded, slabs)).unflatten(2, (-1, 2)).contiguous())


def tensor_core_chain(slabs: Iterator[tuple[Tensor, Tensor]]) -> Tensor:
    """One chain an output. Each step cuts the sum and its terms at 2^-25 of the largest, and their total to 24 bits."""
    total = None
    for a, b in slabs:
        for rows, columns in zip(a.double().split(CHAIN_STEP, 2), b.double().mT.split(CHAIN_STEP, 2), strict=True):
            terms = rows[:, :, None] * columns[:, None]
            terms = terms if total is None else torch.cat([total, terms], 3)
            power = (terms.abs().amax(3, keepdim=True).view(torch.int64) & (0x7FF << 52)).view(torch.float64)
            unit = power.clamp(1e-200, 1e200) * 2.0**-25
            total = (terms / unit).trunc_().sum(3, keepdim=True) * unit
            total = (total.view(torch.int64) & (-1 << 29)).view(torch.float64)
    assert total is not None
    return torch.squeeze(total, 3).float()


@dataclass(frozen=True)
class Reference:
    """The sampled outputs in float64, and what torch and the baseline make of them."""

    exact: Tensor
    sums: Tensor  # before any activation
    scale: Tensor  # |A| @ |B|
    torchs: Tensor
    slow_baselines: Callable[[], list[Tensor]]  # computed only where torch's error would fail a kernel


def reference(
    spec: KernelSpec,
    sample: OutputSample,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    activation_name: str | None,
    torchs: Tensor,
) -> Reference:
    offset = torch.zeros((), device=a.device) if bias is None else bias[sample.columns]
    activation = functools.partial(activated, Epilogue(activation=activation_name))

    def product(convert: Callable[[Tensor], Tensor]) -> Tensor:
        parts = (widened(convert(rows)) @ widened(convert(columns)) for rows, columns in sample.slabs(a, b))
        return functools.reduce(torch.add, parts)

    def slow_baselines() -> list[Tensor]:
        loops = [complex_textbook if a.is_complex() else textbook] * (spec.scaled or spec.mixed)
        loops += [tensor_core_chain] * keeps_sums(spec)
        return [activation(loop(sample.slabs(a, b)).to(a.device) + offset).to(torchs.dtype) for loop in loops]

    sums, scale = product(lambda x: x) + offset, product(lambda x: widened(x).abs()) + offset.abs()
    if spec.precision == "tf32":
        rounded = activation(product(to_tf32) + offset)
        rounded = rounded.to(torchs.dtype) if result_rounding(spec) else rounded
        return Reference(activation(sums), sums, scale, torchs, lambda: [rounded])
    return Reference(activation(sums), sums, scale, torchs, functools.cache(slow_baselines))


def errors(results: list[Tensor], references: list[Reference], dtype: torch.dtype) -> Errors:
    """Pooled over several draws."""
    c = widened(torch.cat(results))
    exact, sums, scale = (torch.cat([getattr(one, part) for one in references]) for part in ("exact", "sums", "scale"))
    limits = torch.finfo(dtype)
    judged = exact.abs() < 0.99 * limits.max  # beyond that, Inf is an answer as good as any
    special = judged | ~exact.isfinite()
    tests = (torch.isfinite,) if c.is_complex() else (torch.isnan, torch.isposinf, torch.isneginf)
    agree = all(torch.equal(test(c[special]), test(exact[special])) for test in tests)
    miss = (c - exact)[judged].abs()
    if miss.numel() == 0:
        return Errors(0.0, 0.0, agree)
    norm = miss.norm() / sums[judged].abs().clamp_min(limits.tiny).norm()
    entry = (miss / scale[judged].clamp_min(limits.tiny)).max()
    in_norm, at_worst = (float(f"{error.nan_to_num(HUGE, HUGE).item():.4g}") for error in (norm, entry))
    return Errors(in_norm, at_worst, agree)


def judge(name: str, spec: KernelSpec, results: list[Tensor], references: list[Reference]) -> Verdict:
    dtype = dtypes_of(spec)[2]
    ours, torchs = errors(results, references, dtype), errors([one.torchs for one in references], references, dtype)

    def within(*baselines: Errors) -> bool:
        floor, rounding = rounding_floor(spec), result_rounding(spec)
        norms = [SLACK * baseline.norm for baseline in baselines if baseline.norm < HUGE]
        entries = [SLACK * baseline.entry for baseline in baselines if baseline.entry < HUGE]
        return ours.norm <= max([floor / 2, rounding, *norms]) and ours.entry <= max([floor, rounding, *entries])

    first = [torchs] if spec.precision == "full" else []  # torch's own TF32 is no baseline: it truncates

    def slow() -> list[Errors]:
        drawn = zip(*(one.slow_baselines() for one in references), strict=True)
        return [errors(list(baseline), references, dtype) for baseline in drawn]

    passed = ours.specials_agree and (within(*first) or within(*first, *slow()))
    return Verdict(name, passed, ours, torchs)


def judge_one_draw(name: str, spec: KernelSpec, results: list[Tensor], references: list[Reference]) -> Verdict:
    """Too few outputs may cancel by chance, so their error in norm is then held against |A| @ |B|."""
    verdict = judge(name, spec, results, references)
    if verdict.passed or sum(map(Tensor.numel, results)) >= ENOUGH_OUTPUTS:
        return verdict
    uncancelled = [replace(one, sums=one.scale) for one in references]
    return replace(verdict, passed=judge(name, spec, results, uncancelled).passed)
