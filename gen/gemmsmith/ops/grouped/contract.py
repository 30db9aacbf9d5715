"""The product's accuracy contract, on some of a call's groups."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from gemmsmith.artifact.measurement import Errors, Verdict
from gemmsmith.ops.matmul.checks import contract
from gemmsmith.ops.matmul.spec import KernelSpec

SAMPLED = 1 << 12  # outputs of a group
EXACT = Errors(0.0, 0.0, True)

Place = tuple[int, int, int]  # a group, and a row and a column of its result


def spans_of(offsets: Tensor, rows: int) -> list[range]:
    """What the kernels make of any offsets."""
    return list(itertools.starmap(range, itertools.pairwise([0, *offsets.cummax(0)[0].clamp(0, rows).tolist()])))


def group_of(a: Tensor, b: Tensor, c: Tensor, group: int, span: range) -> tuple[Tensor, Tensor, Tensor]:
    """Its operands and its result, as stacks of one."""
    own = slice(span.start, span.stop)
    if c.ndim == 3:
        return a[None, :, own], b[None, own], c[None, group]
    if a.ndim == 3:
        return a[None, group], b[None, :, own], c[None, :, own]
    return a[None, own], b[None, group], c[None, own]


def hard_groups(spans: Sequence[range]) -> list[int]:
    """Those that are judged by the contract: the longest, and the first and the last that are not empty."""
    filled = [group for group, span in enumerate(spans) if span]
    return sorted({filled[0], max(filled, key=lambda group: len(spans[group])), filled[-1]}) if filled else []


def judge(
    name: str, a: Tensor, b: Tensor, spans: Sequence[range], ours: Tensor, torchs: Tensor, suspect: Place | None = None
) -> Verdict:
    """Groups with equally long sums are judged together, since the error of a few outputs is mostly luck."""
    pools: dict[int, list[tuple[Tensor, contract.Reference]]] = defaultdict(list)
    groups = hard_groups(spans)
    for group in sorted({*groups, suspect[0]}) if suspect else groups:
        x, y, result = group_of(a, b, ours, group, spans[group])
        spec = KernelSpec.of(x.shape[1], y.shape[2], x.shape[2])
        sample = contract.OutputSample(spec, group, a.device, SAMPLED)
        if suspect and suspect[0] == group:
            sample.include(0, *suspect[1:])
        theirs = sample.of_output(group_of(a, b, torchs, group, spans[group])[2])
        reference = contract.reference(spec, sample, x, y, None, None, theirs)
        pools[x.shape[2]].append((sample.of_output(result).flatten(), flattened(reference)))
    verdicts = [judge_pool(name, k, *map(list, zip(*pool, strict=True))) for k, pool in pools.items()]
    return max(verdicts, key=lambda one: (not one.passed, one.ours.norm), default=Verdict(name, True, EXACT, EXACT))


def judge_pool(name: str, k: int, results: list[Tensor], references: list[contract.Reference]) -> Verdict:
    return contract.judge_one_draw(name, KernelSpec.of(1, 1, k), results, references)


def flattened(x: contract.Reference) -> contract.Reference:
    exact, sums, scale, torchs = (one.flatten() for one in (x.exact, x.sums, x.scale, x.torchs))
    return contract.Reference(exact, sums, scale, torchs, lambda: [one.flatten() for one in x.slow_baselines()])
