"""How many k-blocks Hopper's tensor cores may sum before the sum is promoted to ordinary float32."""

from collections.abc import Iterator

from gemmsmith.ops.matmul.spec import KernelSpec

# From which k on a promotion interval keeps the accuracy contract.
LEAST_K_FOR_PROMOTION = {1: 0, 2: 256, 4: 1024}
RANGE_MARGIN = 1.5  # at that very k some shapes fail it, and only a fixed k is checked by itself


def promotions(spec: KernelSpec, longest: int) -> list[tuple[int, int]]:
    """The intervals that a kernel chooses between by k, the longest first, each with its least k."""
    if spec.k.fixed or spec.passes == 1:
        return [(longest, 0)]
    allowed = [every for every in reversed(LEAST_K_FOR_PROMOTION) if every <= longest]
    return [(every, int(LEAST_K_FOR_PROMOTION[every] * RANGE_MARGIN)) for every in allowed]


def promotion_faults(spec: KernelSpec, longest: int) -> Iterator[str]:
    """Of a split product."""
    k = spec.k.hi if spec.any_shape else spec.k.typical
    if k < LEAST_K_FOR_PROMOTION.get(longest, k + 1):
        yield f"promoting every {longest} k-blocks is too inexact at this k"
