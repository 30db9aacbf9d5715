"""How the tensor-core families prepare their operands, and the workspace that this takes."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from gemmsmith.families import tiling
from gemmsmith.families.base import ceil_div
from gemmsmith.runtime.selector import Shape
from gemmsmith.spec.kernel import KernelSpec
from gemmsmith.targets.device import GIB, Device

PATCH = 128  # marks are kept in squares of this many outputs
SLAB_STEP = 256
MOST_DYNAMIC_ROWS = 1 << 22  # in one slab


def is_scaled(spec: KernelSpec) -> bool:
    return spec.dtype == "float32"


def is_split(spec: KernelSpec) -> bool:
    return spec.scaled and spec.precision == "full"


def block_k(spec: KernelSpec) -> int:
    """The terms in 128 packed bytes."""
    return 32 if is_split(spec) else 64


def staging_bytes(warp_n: int) -> int:
    """One warp's share of shared memory in the epilogue."""
    return 8 * (next(span for span in (128, 64, 32) if warp_n % span == 0) + 8) * 4


def workspace_limit_bytes(device: Device) -> int:
    return min(2 * GIB, device.memory_bytes // 16)


def power_of_two_above(size: int) -> int:
    return 1 << (size - 1).bit_length()


@dataclass(frozen=True)
class OperandPlan:
    """Mirrors SideA and SideB; the packing kernels say what a team holds."""

    matrices: int
    lines: int
    k_major: bool  # as stored
    packed: bool = False
    surveyed: bool = False
    threads: int = 256
    team: int = 1
    hold: int = 1
    cluster: int = 1

    @property
    def fed_k_major(self) -> bool:
        return self.packed or self.k_major


@dataclass(frozen=True)
class Packing:
    spec: KernelSpec
    device: Device
    split_k: int
    direct: str | None = None  # the float32 operand, "a" or "b", that the multiplying kernel splits by itself

    @property
    def slice_terms(self) -> int:
        return tiling.slice_terms(self.spec, self.split_k, block_k(self.spec))

    @functools.cached_property
    def a(self) -> OperandPlan:
        stored = OperandPlan(self.spec.shape.a_count, self.spec.shape.m, not self.spec.shape.transpose_a)
        return stored if self.direct == "a" else self._plan(stored)

    @functools.cached_property
    def b(self) -> OperandPlan:
        stored = OperandPlan(self.spec.shape.b_count, self.spec.shape.n, self.spec.shape.transpose_b)
        return stored if self.direct == "b" else self._plan(stored)

    def _plan(self, stored: OperandPlan) -> OperandPlan:
        if self.spec.scaled or not has_aligned_rows(self.spec, stored):
            return self._plan_rows(stored) if stored.k_major else self._plan_strips(stored)
        return stored

    def _plan_rows(self, stored: OperandPlan) -> OperandPlan:
        quads, scaled = self.slice_terms // 4, self.spec.scaled
        if self.spec.ranges == ("k",) or quads > (512 * 16 if scaled else 256 * 8):
            return replace(stored, packed=True, surveyed=scaled, team=256, hold=8)
        team = min(512 if quads > 256 * 16 else 256, max(4, power_of_two_above(ceil_div(quads, 4 if scaled else 8))))
        return replace(stored, packed=True, threads=max(team, 256), team=team, hold=ceil_div(quads, team))

    def _plan_strips(self, stored: OperandPlan) -> OperandPlan:
        blocks, scaled = self.slice_terms // block_k(self.spec), self.spec.scaled
        hold = 2 if is_split(self.spec) and blocks > 8 else 1
        warps = power_of_two_above(ceil_div(blocks, hold))
        most_blocks = 8 if self.device.capability == 90 else 1
        if not scaled or self.spec.ranges == ("k",) or warps > 16 * most_blocks:
            return replace(stored, packed=True, surveyed=scaled, team=min(warps, 2), hold=hold)
        team = min(warps, 8 if warps <= 8 * most_blocks else 16)
        cluster = ceil_div(blocks, team * hold)
        return replace(stored, packed=True, threads=32 * max(team, 8), team=team, hold=hold, cluster=cluster)

    def _bytes_for(self, slab: Shape) -> int:
        """Mirrors Layout."""
        counts = [self.a.packed * slab.a_count * slab.m, self.b.packed * slab.b_count * slab.n]
        sizes = [lines * self.split_k * self.slice_terms // block_k(self.spec) * 128 for lines in counts]
        sizes.append(tiling.partial_bytes(sized(slab), self.split_k))
        if self.spec.scaled:
            patches = tiling.tile_count(sized(slab), PATCH, PATCH)
            sizes += [*(lines * self.split_k * 8 for lines in counts), patches * PATCH * PATCH // 8, patches * 4]
        return sum(ceil_div(size, 256) * 256 for size in sizes)

    @functools.cached_property
    def slab(self) -> Shape:
        """The largest part of the product whose workspace is within the limit, or else the smallest there is."""
        slab = self.spec.shape._replace(m=MOST_DYNAMIC_ROWS) if self.spec.ranges == ("m",) else self.spec.shape
        while self._bytes_for(slab) > workspace_limit_bytes(self.device):
            m, n = (min(size, ceil_div(size, 2 * SLAB_STEP) * SLAB_STEP) for size in (slab.m, slab.n))
            if slab.batch > 1:
                slab = slab._replace(batch=ceil_div(slab.batch, 2))
            elif smaller := [half for half in (slab._replace(m=m), slab._replace(n=n)) if half != slab]:
                slab = min(smaller, key=self._bytes_for)
            else:
                break
        return slab

    @functools.cached_property
    def workspace_bytes(self) -> int:
        return self._bytes_for(self.slab._replace(m=min(self.slab.m, self.spec.shape.m)))

    def violations(self) -> Iterator[str]:
        if self.workspace_bytes > workspace_limit_bytes(self.device):
            yield f"even its smallest slab needs {self.workspace_bytes} B of workspace"
        if not all(plan.packed or has_aligned_rows(self.spec, plan) for plan in (self.a, self.b)):
            yield "an operand that is not packed needs rows that start on 16-byte boundaries"

    @functools.cached_property
    def estimate_us(self) -> float:
        """Everything but the multiplying kernel."""
        total_us = tiling.LAUNCH_US * (1 + self.spec.scaled) + tiling.reduction_us(self.spec, self.split_k, self.device)
        for plan in (self.a, self.b):
            bytes_a_term = self.spec.element_bytes * (1 + plan.surveyed) + 128 // block_k(self.spec)
            traffic_bytes = plan.matrices * plan.lines * self.spec.shape.k * bytes_a_term
            total_us += plan.packed * (
                tiling.LAUNCH_US * (1 + 2 * plan.surveyed) + traffic_bytes / self.device.bytes_per_us
            )
        return total_us

    def derived(self) -> dict[str, Any]:
        spec = self.spec
        sliced = [name for name in ("batch", "m", "n") if getattr(self.slab, name) != getattr(spec.shape, name)]
        # Otherwise the repair kernel needs more than the 128 registers that two blocks would leave it.
        lean = self.device.capability == 90 and not (sliced or spec.ranges)
        return {
            "operands": {"a": self.a, "b": self.b},
            "direct": self.direct,
            "block_k": block_k(spec),
            "scaled": spec.scaled,
            "slab": self.slab,
            "runtime_sizes": (*sliced, *spec.ranges),
            "repair_blocks": 2 if lean else 1,
        }


def has_aligned_rows(spec: KernelSpec, stored: OperandPlan) -> bool:
    """Whether an operand's rows are sure to start on 16-byte boundaries, so that it can be read where it lies."""
    step = 16 // spec.element_bytes
    return spec.shape.k % step == 0 and spec.ranges != ("k",) if stored.k_major else stored.lines % step == 0


def sized(shape: Shape) -> KernelSpec:
    return KernelSpec.of(shape.m, shape.n, shape.k, shape.batch)


packing = functools.lru_cache(maxsize=256)(Packing)
