"""How the tensor-core families prepare their operands, and the workspace that this takes."""

import enum
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith.ops.matmul.families import tiling
from gemmsmith.ops.matmul.families.last_wave import StreamK
from gemmsmith.ops.matmul.families.repair import Repair
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.ops.matmul.spec import ELEMENT_BYTES, KernelSpec, Operand, Size
from gemmsmith.protocol.config import ceil_div
from gemmsmith.targets.device import GIB, Device

PROGRESS_LINES = 64
SLAB_STEP = 256
LONGEST_HELD_ROW = 32768  # terms; a longer one is read twice
SLAB_AXES = ("batch", "m", "n")
MANY_ROWS = 1 << 22  # a kernel with dynamic rows keeps its workspace within the limit at least up to here


def block_k(spec: KernelSpec) -> int:
    """The terms in 128 packed bytes of the wider operand."""
    return 32 if spec.passes > 1 else 64


def block_bytes(spec: KernelSpec, operand: Operand) -> int:
    """A line's share of a k-block."""
    return 2 * block_k(spec) * spec.halves(operand)


def paged(sizes: list[int]) -> int:
    """Each part of a workspace takes whole pages."""
    return sum(ceil_div(size, 256) * 256 for size in sizes)


def staging_bytes(warp_n: int) -> int:
    """One warp's share of shared memory in the store."""
    return 8 * (next(span for span in (128, 64, 32) if warp_n % span == 0) + 8) * 4


class OperandRoute(enum.Enum):
    """How an operand reaches the tensor cores. include/workspace.cuh has the same names."""

    IN_PLACE = "InPlace"
    PACKED = "Packed"
    PACKED_MEANWHILE = "PackedMeanwhile"
    SPLIT_IN_REGISTERS = "SplitInRegisters"
    SPLIT_IN_STAGES = "SplitInStages"


class Side(NamedTuple):
    k_major: bool  # as stored
    aligned: bool  # its rows are sure to start on 16-byte boundaries, so that TMA can read it where it lies
    route: OperandRoute
    in_panels: bool  # the tensor cores may have to read it across its lines, 64 at a time
    element_bytes: int
    block_bytes: int

    @property
    def packed(self) -> bool:
        return self.route in (OperandRoute.PACKED, OperandRoute.PACKED_MEANWHILE)


@dataclass(frozen=True)
class PackingPlan:
    spec: KernelSpec
    device: Device
    slices: int
    unpacked: str | None = None  # what the multiplying kernel splits: the first in registers, a second in its stages
    tile: tuple[int, int] = (128, 128)  # a block's rows and columns, which matter only for any shape
    meanwhile: str | None = None  # the operand that is packed, for the most part, by the multiplying kernel
    stream_k: StreamK | None = None

    @property
    def block_k(self) -> int:
        return block_k(self.spec)

    @property
    def slice_terms(self) -> int:
        return tiling.slice_terms(self.spec.shape, self.slices, self.block_k)

    @property
    def limit_bytes(self) -> int:
        return min(2 * GIB, self.device.memory_bytes // 16)

    @functools.cached_property
    def a(self) -> Side:
        return self._side("a", self.spec.a, not self.spec.a.transposed, self.spec.m)

    @functools.cached_property
    def b(self) -> Side:
        return self._side("b", self.spec.b, bool(self.spec.b.transposed), self.spec.n)

    def _side(self, name: str, operand: Operand, k_major: bool, lines: Size) -> Side:
        row = self.spec.k if k_major else lines
        size = ELEMENT_BYTES[operand.format]
        whole_rows = row.fixed and row.lo * size % 16 == 0
        aligned = operand.strides == "aligned" or (operand.strides == "dense" and whole_rows)
        if self.unpacked and name in self.unpacked:
            route = OperandRoute.SPLIT_IN_REGISTERS if name == self.unpacked[0] else OperandRoute.SPLIT_IN_STAGES
        elif name == self.meanwhile:
            route = OperandRoute.PACKED_MEANWHILE
        else:
            route = OperandRoute.PACKED if self.spec.scaled or not aligned else OperandRoute.IN_PLACE
        in_panels = route is OperandRoute.IN_PLACE and (not k_major or self.spec.any_shape)
        return Side(k_major, aligned, route, in_panels, size, block_bytes(self.spec, operand))

    @functools.cached_property
    def repair(self) -> Repair:
        return Repair.of(self.spec, self.device, self.tile)

    def _bytes_for(self, slab: Shape) -> int:
        """Mirrors lay_out in include/workspace.cuh."""
        sides = [(self.a, slab.a_count * slab.m * self.slices), (self.b, slab.b_count * slab.n * self.slices)]
        steps = self.slice_terms // self.block_k
        blocks = [side.packed * lines * steps * side.block_bytes for side, lines in sides]
        part_sums, parts_done = self.stream_k.bytes_for(slab) if self.stream_k else (0, 0)
        multiplying = paged([*blocks, tiling.partial_bytes(slab, self.slices), part_sums])
        if not self.spec.scaled:
            return multiplying
        repairing, marks = self.repair.bytes_for(slab)
        noted = [lines * 8 for side, lines in sides if side.route is not OperandRoute.SPLIT_IN_REGISTERS]
        progress = [
            4 + 4 * ceil_div(n, PROGRESS_LINES) for side, n in sides if side.route is OperandRoute.PACKED_MEANWHILE
        ]
        return max(multiplying, repairing) + paged([*noted, *marks, *progress, parts_done, 4])

    def _largest_slab(self, slab: Shape, axes: tuple[str, ...]) -> Shape:
        """Mirrors largest_slab in include/pipeline.cuh."""
        while self._bytes_for(slab) > self.limit_bytes:
            m, n = (min(size, ceil_div(size, 2 * SLAB_STEP) * SLAB_STEP) for size in (slab.m, slab.n))
            halves = {"m": slab._replace(m=m), "n": slab._replace(n=n)}
            if slab.batch > 1:
                slab = slab._replace(batch=ceil_div(slab.batch, 2))
            elif smaller := [half for axis, half in halves.items() if axis in axes and half != slab]:
                slab = min(smaller, key=self._bytes_for)
            else:
                break
        return slab

    @functools.cached_property
    def cut_axes(self) -> tuple[str, ...]:
        """Along these, a product whose workspace would pass the limit is done in slabs."""
        whole = self.spec.shape if self.spec.m.fixed else self.spec.shape._replace(m=MANY_ROWS)
        slab = self._largest_slab(whole, SLAB_AXES)
        return tuple(x for x in SLAB_AXES if x in self.spec.ranges or getattr(slab, x) != getattr(whole, x))

    @functools.cached_property
    def slab(self) -> Shape:
        return self._largest_slab(self.spec.shape, self.cut_axes)

    @functools.cached_property
    def workspace_bytes(self) -> int:
        return self._bytes_for(self.slab)

    def faults(self) -> Iterator[str]:
        for name in self.unpacked or "":
            operand = getattr(self.spec, name)
            if self.spec.halves(operand) == 1:
                yield "only full float32 is split"
            if self.spec.embedded and (name == "b" or operand.transposed is not False):
                yield "only packing can embed this complex operand"
        if self.spec.any_shape:  # its slabs are as small as they can be, and unaligned rows are copied without TMA
            return
        if self.workspace_bytes > self.limit_bytes:
            yield f"even its smallest slab needs {self.workspace_bytes} B of workspace"
        if not all(side.packed or side.aligned for side in (self.a, self.b)):
            yield "an operand that is not packed needs rows that start on 16-byte boundaries"

    @functools.cached_property
    def estimate_us(self) -> float:
        """Everything but the multiplying kernel."""
        spec, shape = self.spec, self.spec.shape
        total_us = tiling.LAUNCH_US * (1 + spec.scaled) + tiling.reduction_us(shape, self.slices, self.device)
        sides = [(self.a, shape.a_elements), (self.b, shape.b_elements)]
        if spec.result.structure == "symmetric" and self.a.packed and self.b.packed:
            sides.pop()  # A's packed copy serves as B's
        for side, elements in sides:
            held_terms = LONGEST_HELD_ROW if side.k_major else 8192 if self.device.capability == 90 else 1024
            surveyed = spec.scaled and self.slice_terms > held_terms  # and so read twice
            traffic_bytes = elements * (side.element_bytes * (1 + surveyed) + side.block_bytes // self.block_k)
            total_us += side.packed * (tiling.LAUNCH_US * (1 + 2 * surveyed) + traffic_bytes / self.device.bytes_per_us)
        return total_us


packing = functools.lru_cache(maxsize=256)(PackingPlan)


class OnTensorCores(tiling.Tiled):
    tensor_cores = packs = True
    block_m: int
    block_n: int

    @property
    def unpacked(self) -> str | None:
        return None

    @property
    def block(self) -> tuple[int, int]:
        """Its rows and columns of C."""
        return self.block_m, self.block_n

    def meanwhile(self, spec: KernelSpec) -> str | None:
        return None

    def streaming(self, spec: KernelSpec, device: Device) -> StreamK | None:
        return None

    def packing(self, spec: KernelSpec, device: Device) -> PackingPlan:
        block, slices = self.block if spec.any_shape else (0, 0), self.slices(spec, device)
        stream_k = self.streaming(spec, device) if slices == 1 else None
        return packing(spec, device, slices, self.unpacked, block, self.meanwhile(spec), stream_k)

    def workspace_bytes(self, spec: KernelSpec, device: Device) -> int:
        return self.packing(spec, device).workspace_bytes

    def run_time_axes(self, spec: KernelSpec, device: Device) -> tuple[str, ...]:
        return (*spec.ranges, *self.packing(spec, device).cut_axes)
