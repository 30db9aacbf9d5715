"""How many k-blocks Hopper's tensor cores may sum before the sum is promoted to ordinary float32."""

from collections.abc import Iterator

from gemmsmith.ops.matmul.spec import KernelSpec

# From which k on a promotion interval keeps the accuracy contract.
LEAST_K_FOR_PROMOTION = {1: 0, 2: 256, 4: 1024}
RANGE_MARGIN = 1.5  # at that very k some shapes fail it, and only a fixed k is checked by itself


class Promoting:
    """A config whose kernel promotes after at most `promote_every` k-blocks."""

    promote_every: int

    def promotions(self, spec: KernelSpec) -> list[tuple[int, int]]:
        """The intervals that the kernel chooses between by k, the longest first, each with its least k."""
        if spec.k.fixed or spec.passes == 1:
            return [(self.promote_every, 0)]
        allowed = [every for every in reversed(LEAST_K_FOR_PROMOTION) if every <= self.promote_every]
        return [(every, int(LEAST_K_FOR_PROMOTION[every] * RANGE_MARGIN)) for every in allowed]

    def typical_promotion(self, spec: KernelSpec) -> int:
        return next(every for every, least_k in self.promotions(spec) if spec.shape.k >= least_k)

    def promotion_faults(self, spec: KernelSpec) -> Iterator[str]:
        """Of a split product."""
        k = spec.k.hi if spec.any_shape else spec.k.typical
        if k < LEAST_K_FOR_PROMOTION.get(self.promote_every, k + 1):
            yield f"promoting every {self.promote_every} k-blocks is too inexact at this k"


def is_near_the_edge(every: int, k: int) -> bool:
    """Cost models charge for this, so that `emit`, which checks nothing, keeps away from the contract's edge."""
    return k < LEAST_K_FOR_PROMOTION[every] * RANGE_MARGIN
