"""How the tensor-core families prepare their operands, and the workspace that this takes."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from gemmsmith.families import tiling
from gemmsmith.families.base import ceil_div
from gemmsmith.spec.problem import Gemm
from gemmsmith.targets.device import GIB, Device

PATCH = 128  # marks are kept in squares of this many outputs
SLAB_STEP = 256
MOST_DYNAMIC_ROWS = 1 << 22  # in one slab


def is_scaled(gemm: Gemm) -> bool:
    return gemm.dtype == "float32"


def is_split(gemm: Gemm) -> bool:
    return is_scaled(gemm) and gemm.precision == "full"


def block_k(gemm: Gemm) -> int:
    """The terms in 128 packed bytes."""
    return 32 if is_split(gemm) else 64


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
    gemm: Gemm
    device: Device
    split_k: int
    direct: str | None = None  # the float32 operand, "a" or "b", that the multiplying kernel splits by itself

    @property
    def slice_terms(self) -> int:
        return tiling.slice_terms(self.gemm, self.split_k, block_k(self.gemm))

    @functools.cached_property
    def a(self) -> OperandPlan:
        stored = OperandPlan(self.gemm.a_count, self.gemm.m, not self.gemm.transpose_a)
        return stored if self.direct == "a" else self._plan(stored)

    @functools.cached_property
    def b(self) -> OperandPlan:
        stored = OperandPlan(self.gemm.b_count, self.gemm.n, self.gemm.transpose_b)
        return stored if self.direct == "b" else self._plan(stored)

    def _plan(self, stored: OperandPlan) -> OperandPlan:
        if is_scaled(self.gemm) or not has_aligned_rows(self.gemm, stored):
            return self._plan_rows(stored) if stored.k_major else self._plan_strips(stored)
        return stored

    def _plan_rows(self, stored: OperandPlan) -> OperandPlan:
        quads, scaled = self.slice_terms // 4, is_scaled(self.gemm)
        if self.gemm.dynamic == "k" or quads > (512 * 16 if scaled else 256 * 8):
            return replace(stored, packed=True, surveyed=scaled, team=256, hold=8)
        team = min(512 if quads > 256 * 16 else 256, max(4, power_of_two_above(ceil_div(quads, 4 if scaled else 8))))
        return replace(stored, packed=True, threads=max(team, 256), team=team, hold=ceil_div(quads, team))

    def _plan_strips(self, stored: OperandPlan) -> OperandPlan:
        blocks, scaled = self.slice_terms // block_k(self.gemm), is_scaled(self.gemm)
        hold = 2 if is_split(self.gemm) and blocks > 8 else 1
        warps = power_of_two_above(ceil_div(blocks, hold))
        most_blocks = 8 if self.device.capability == 90 else 1
        if not scaled or self.gemm.dynamic == "k" or warps > 16 * most_blocks:
            return replace(stored, packed=True, surveyed=scaled, team=min(warps, 2), hold=hold)
        team = min(warps, 8 if warps <= 8 * most_blocks else 16)
        cluster = ceil_div(blocks, team * hold)
        return replace(stored, packed=True, threads=32 * max(team, 8), team=team, hold=hold, cluster=cluster)

    def _bytes_for(self, slab: Gemm) -> int:
        """Mirrors Layout."""
        counts = [self.a.packed * slab.a_count * slab.m, self.b.packed * slab.b_count * slab.n]
        sizes = [lines * self.split_k * self.slice_terms // block_k(slab) * 128 for lines in counts]
        sizes.append(tiling.partial_bytes(slab, self.split_k))
        if is_scaled(slab):
            patches = tiling.tile_count(slab, PATCH, PATCH)
            sizes += [*(lines * self.split_k * 8 for lines in counts), patches * PATCH * PATCH // 8, patches * 4]
        return sum(ceil_div(size, 256) * 256 for size in sizes)

    @functools.cached_property
    def slab(self) -> Gemm:
        """The largest part of the product whose workspace is within the limit, or else the smallest there is."""
        slab = replace(self.gemm, m=MOST_DYNAMIC_ROWS) if self.gemm.dynamic == "m" else self.gemm
        while self._bytes_for(slab) > workspace_limit_bytes(self.device):
            m, n = (min(size, ceil_div(size, 2 * SLAB_STEP) * SLAB_STEP) for size in (slab.m, slab.n))
            if slab.batch > 1:
                slab = replace(slab, batch=ceil_div(slab.batch, 2))
            elif smaller := [half for half in (replace(slab, m=m), replace(slab, n=n)) if half != slab]:
                slab = min(smaller, key=self._bytes_for)
            else:
                break
        return slab

    @functools.cached_property
    def workspace_bytes(self) -> int:
        return self._bytes_for(replace(self.slab, m=min(self.slab.m, self.gemm.m)))

    def violations(self) -> Iterator[str]:
        if self.workspace_bytes > workspace_limit_bytes(self.device):
            yield f"even its smallest slab needs {self.workspace_bytes} B of workspace"
        if not all(plan.packed or has_aligned_rows(self.gemm, plan) for plan in (self.a, self.b)):
            yield "an operand that is not packed needs rows that start on 16-byte boundaries"

    @functools.cached_property
    def estimate_us(self) -> float:
        """Everything but the multiplying kernel."""
        total_us = tiling.LAUNCH_US * (1 + is_scaled(self.gemm)) + tiling.reduction_us(
            self.gemm, self.split_k, self.device
        )
        for plan in (self.a, self.b):
            bytes_a_term = self.gemm.element_bytes * (1 + plan.surveyed) + 128 // block_k(self.gemm)
            traffic_bytes = plan.matrices * plan.lines * self.gemm.k * bytes_a_term
            total_us += plan.packed * (
                tiling.LAUNCH_US * (1 + 2 * plan.surveyed) + traffic_bytes / self.device.bytes_per_us
            )
        return total_us

    def derived(self) -> dict[str, Any]:
        gemm = self.gemm
        sliced = [name for name in ("batch", "m", "n") if getattr(self.slab, name) != getattr(gemm, name)]
        # Otherwise the repair kernel needs more than the 128 registers that two blocks would leave it.
        lean = self.device.capability == 90 and not (sliced or gemm.dynamic)
        return {
            "operands": {"a": self.a, "b": self.b},
            "direct": self.direct,
            "block_k": block_k(gemm),
            "scaled": is_scaled(gemm),
            "slab": self.slab,
            "runtime_sizes": (*sliced, gemm.dynamic),
            "repair_blocks": 2 if lean else 1,
        }


def has_aligned_rows(gemm: Gemm, stored: OperandPlan) -> bool:
    """Whether an operand's rows are sure to start on 16-byte boundaries, so that it can be read where it lies."""
    step = 16 // gemm.element_bytes
    return gemm.k % step == 0 and gemm.dynamic != "k" if stored.k_major else stored.lines % step == 0


packing = functools.lru_cache(maxsize=256)(Packing)
