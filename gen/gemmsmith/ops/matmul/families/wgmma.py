"""Hopper's tensor cores: TMA, warp-specialised, persistent."""

from collections.abc import Iterator
from dataclasses import dataclass

from gemmsmith.ops.matmul.families import tiling
from gemmsmith.ops.matmul.families.last_wave import StreamK
from gemmsmith.ops.matmul.families.packing import (
    LONGEST_HELD_ROW,
    PROGRESS_LINES,
    OnTensorCores,
    block_bytes,
    block_k,
    staging_bytes,
)
from gemmsmith.ops.matmul.families.promotion import LEAST_K_FOR_PROMOTION, Promoting, is_near_the_edge
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.config import ceil_div, knob
from gemmsmith.targets.device import Device

# As a share of the time with both operands packed, by passes and interval.
PROMOTION_STALLS = {(3, 1): 0.08, (3, 2): 0.025, (3, 4): 0.015, (2, 1): 0.2, (2, 2): 0.09, (2, 4): 0.03}
MOST_STAGE_SPLITS = 24  # of one line, by the tiles that read it. With more, packing is sooner done
SQUARE_WAVE_LINES = 3200  # about the fewest rows and columns that a wave can read
LEAST_OUTPUTS_MEANWHILE = 1 << 21
TMA_STAGING_BYTES = 16 * 64 * 2  # a warp's panel in the store, with 16-bit outputs
SWAPPED_STAGING_BYTES = 32 * 20 * 4  # and with A and B swapped
SMEM_BYTES = 232448  # of a block, on every Hopper
JOB_BYTES = 32
MOST_UNROLLED_INSTRUCTIONS = 64  # of an epilogue that is written out for each of a thread's sums


def may_stream(spec: KernelSpec) -> bool:
    """Stream-K's counts are cleared with the marks. It makes a row's bits depend on its place among the tiles."""
    return spec.scaled and spec.result.structure == "full" and not tiling.has_dynamic_rows(spec)


@dataclass(frozen=True)
class Wgmma(OnTensorCores, Promoting):
    family = "wgmma"
    template = "matmul/cuda/wgmma.cu.j2"
    fullest = (4, 128 * 256)
    switches = 6

    block_m: int = knob(64, 128, default=128, coarse=True)
    block_n: int = knob(32, 64, 96, 128, 192, 256, default=128, coarse=True)
    stages: int = knob(3, 4, 5, 6, 8, 12, default=6)
    cluster: int = knob(1, 2, default=2, coarse=True)
    promote_every: int = knob(0, 1, 2, 4, 8, 16, default=4)
    raster: int = knob(1, 4, 8, 16, default=tiling.DEFAULT_RASTER)
    split_k: int = knob(*tiling.WHOLE_SPLITS, default=1, coarse=True)
    # Whether the left operand is split in registers instead of being packed. The tensor cores take only that one from
    # registers, so to spare B the kernel swaps them and multiplies B.T by A.T; block_m then counts columns of C.
    register_split: int = knob(0, 1, default=0, coarse=True)
    swap_ab: int = knob(0, 1, default=0, coarse=True)
    overlap: int = knob(0, 1, default=0)  # whether a tile is stored while the next one is summed
    # Whether nothing is packed: the left operand is split in registers, and the right one in shared memory.
    stage_split: int = knob(0, 1, default=0, coarse=True)
    pack_meanwhile: int = knob(0, 1, default=0, coarse=True)  # whether one is packed while tiles are summed
    stream_k: int = knob(0, 1, default=0, coarse=True)  # whether the tiles of the last wave are cut along k

    @classmethod
    def suits(cls, spec: KernelSpec, device: Device) -> bool:
        return device.arch == "sm_90a"

    @classmethod
    def narrowed(cls, spec: KernelSpec, device: Device) -> dict[str, tuple[int, ...]]:
        choices = super().narrowed(spec, device)
        if spec.any_shape or spec.shape.narrow_side <= 64:
            choices["raster"] = (tiling.DEFAULT_RASTER,)
        if spec.passes < 3 or (not spec.any_shape and spec.shape.narrow_side > 128 * MOST_STAGE_SPLITS):
            choices["stage_split"] = (0,)
        if not spec.scaled or spec.any_shape or spec.shape.outputs < LEAST_OUTPUTS_MEANWHILE:
            choices["pack_meanwhile"] = (0,)
        if not may_stream(spec):
            choices["stream_k"] = (0,)
        if spec.passes > 1:
            return choices | {"block_n": (32, 64, 96, 128), "promote_every": tuple(LEAST_K_FOR_PROMOTION)}
        return choices | {"register_split": (0,), "swap_ab": (0,), "promote_every": (8, 16) if spec.scaled else (0,)}

    @property
    def unpacked(self) -> str | None:
        return ("ab", "ba")[self.swap_ab][: self.register_split + 2 * self.stage_split] or None

    @property
    def block(self) -> tuple[int, int]:
        return (self.block_n, self.block_m) if self.swap_ab else (self.block_m, self.block_n)

    @property
    def streams(self) -> bool:
        return bool(self.stream_k)

    @property
    def summing_warps(self) -> int:
        return self.block_m // 16 * self.cluster

    def streaming(self, spec: KernelSpec, device: Device) -> StreamK | None:
        if not self.stream_k:
            return None
        return StreamK(*self.tile(spec), self.summing_warps, self.resident_tiles(spec, device))

    def saved_steps(self, spec: KernelSpec, device: Device) -> int:
        stream_k = self.packing(spec, device).stream_k
        return stream_k.last_wave(spec.shape).saved_steps if stream_k else 0

    def staggers(self, spec: KernelSpec) -> bool:
        """Whether tiles may start at different k-blocks. As with stream-K, a row's bits then depend on its place."""
        return bool(self.register_split) and may_stream(spec)

    def meanwhile(self, spec: KernelSpec) -> str | None:
        """The larger of the operands whose lines are contiguous."""
        if not self.pack_meanwhile:
            return None
        shape = spec.shape
        a, b = shape.a_elements * (not shape.transpose_a), shape.b_elements * (shape.transpose_b and not spec.embedded)
        return "b" if b > a else "a" if a else None

    def wave_lines(self, spec: KernelSpec, device: Device) -> tuple[int, int]:
        """The rows and columns that the first wave of tiles reads."""
        (rows, columns, _), wave = self.tile(spec), self.resident_tiles(spec, device)
        height = min(self.raster, ceil_div(spec.shape.m, rows))
        across = ceil_div(wave, height)
        return ceil_div(across, ceil_div(spec.shape.n, columns)) * height * rows, across * columns

    def lines_beforehand(self, spec: KernelSpec, device: Device) -> int:
        return ceil_div(self.wave_lines(spec, device)[self.meanwhile(spec) == "b"], PROGRESS_LINES) * PROGRESS_LINES

    def share_beforehand(self, spec: KernelSpec, device: Device) -> float:
        elements = spec.shape.a_elements if self.meanwhile(spec) == "a" else spec.shape.b_elements
        return self.lines_beforehand(spec, device) * spec.shape.k / elements

    def stage_bytes(self, spec: KernelSpec) -> tuple[int, int]:
        """Of the left operand and the right one."""
        left, right = (spec.b, spec.a) if self.swap_ab else (spec.a, spec.b)
        return self.block_m * block_bytes(spec, left), self.block_n * block_bytes(spec, right)

    def cluster_shape(self, spec: KernelSpec) -> tuple[int, int]:
        """Its blocks along the left operand and the right one. A pair shares B, unless that has half of A's bytes."""
        return (
            (1, self.cluster) if spec.halves(spec.a) > spec.halves(spec.b) and not self.unpacked else (self.cluster, 1)
        )

    def held_operand(self, spec: KernelSpec) -> int:
        """The epilogue's operand that is loaded ahead, into the registers where the finished tile will wait, or -1."""
        wholes = (i for i, x in enumerate(spec.epilogue.operands) if x.axes.endswith("mn") and x.dtype.endswith("16"))
        return next(wholes, -1) if self.stores_by_tma(spec) and not spec.epilogue.paired else -1

    def stores_by_tma(self, spec: KernelSpec) -> bool:
        return bool(self.overlap) and not spec.scaled

    def stores_in_bulk(self, spec: KernelSpec) -> bool:
        """Whether float32 tiles leave by TMA. They do wherever the stages leave room for a whole one."""
        graph = spec.epilogue.graph
        is_short = not graph or (graph.instructions <= MOST_UNROLLED_INSTRUCTIONS and not spec.epilogue.paired)
        plain = spec.scaled and spec.result.format == "float32" and is_short
        room = self.ring_bytes(spec) + 4 * self.block_m * self.block_n <= SMEM_BYTES
        return plain and room and not (self.swap_ab or self.overlap)

    def takes_unaligned_rows(self, spec: KernelSpec) -> bool:
        """Whether an operand that is not packed may have rows that TMA cannot load."""
        return bool(self.unpacked) and spec.a.strides == "any"

    def ptx_type(self, spec: KernelSpec) -> str:
        return "bf16" if spec.dtype == "bfloat16" and not spec.scaled else "f16"

    def headers(self, spec: KernelSpec) -> dict[str, str]:
        """The optional parts of the kernel that this config uses, and what each does."""
        parts = [
            ("sum_shared", not self.unpacked, "sums the stages as they are"),
            ("sum_registers", self.unpacked, "splits one operand in registers, and sums"),
            ("stage_splitter", self.stage_split, "splits the other in its stages"),
            ("pack_meanwhile", self.pack_meanwhile, "packs most of one operand while the first tiles are summed"),
            ("store", not self.stores_by_tma(spec), "stores a tile through shared memory"),
            ("bulk_store", self.stores_in_bulk(spec), "stores most tiles by TMA instead"),
            ("tma_store", self.stores_by_tma(spec), "stores a tile by TMA"),
        ]
        return {name: purpose for name, used, purpose in parts if used}

    def oriented(self, spec: KernelSpec) -> Shape:
        """The sizes as the tensor cores see them."""
        return Shape(spec.shape.batch, spec.shape.n, spec.shape.m, spec.shape.k) if self.swap_ab else spec.shape

    def tile(self, spec: KernelSpec) -> tiling.Tile:
        """A cluster's."""
        down, across = self.cluster_shape(spec)
        left, right = self.block_m * down, self.block_n * across
        return tiling.Tile(*((right, left) if self.swap_ab else (left, right)), block_k(spec))

    def resident_tiles(self, spec: KernelSpec, device: Device) -> int:
        return device.units // self.cluster

    def clashes(self) -> Iterator[str]:
        if self.overlap + self.register_split + self.stage_split + self.pack_meanwhile > 1:
            yield "a held tile, each way of splitting, and packing meanwhile all want the same registers"
        if self.stream_k and (self.overlap or self.stage_split):
            yield "stream-K stores a tile at once, and under one scale a line"
        if self.swap_ab and not self.unpacked:
            yield "swapping A and B only serves to split B in registers"

    def violations(self, spec: KernelSpec, device: Device) -> Iterator[str]:
        yield from self.clashes()
        crowded = spec.precision == "tf32" or spec.epilogue.graph if spec.scaled else spec.element_bytes > 2
        if self.overlap and crowded:
            yield "no registers are free to hold a finished tile"
        if self.stage_split and self.block_n > self.block_m:
            yield "a splitting warpgroup leaves registers for no wider tile"
        if self.pack_meanwhile and (self.block_m != 128 or self.split_k != 1):
            yield "packing meanwhile takes registers from two summing warpgroups, and whole lines"
            return
        if self.pack_meanwhile and not (spec.scaled and spec.k.hi <= LONGEST_HELD_ROW and self.meanwhile(spec)):
            yield "only contiguous lines that are scaled, and read once, are packed meanwhile"
            return
        if self.stream_k and (self.split_k > 1 or not may_stream(spec)):
            yield "stream-K cuts whole sums of float32, whose bits may depend on their place"
            return
        yield from super().violations(spec, device)

    def waste(self, spec: KernelSpec, device: Device) -> Iterator[str]:
        seen, tile = self.oriented(spec), tiling.Tile(self.block_m, self.block_n, block_k(spec))
        if self.oversized("block_m", seen.m) or self.oversized("block_n", max(seen.n, 64)):
            yield "the tile is larger than the problem needs"
        down, across = self.cluster_shape(spec)
        if down > ceil_div(seen.m, self.block_m) or across > ceil_div(seen.n, self.block_n):
            yield "the cluster is larger than the problem"
        if self.stage_split and seen.m > self.block_m * MOST_STAGE_SPLITS:
            yield "too many tiles would split each line"
        if self.pack_meanwhile and (
            seen.outputs < LEAST_OUTPUTS_MEANWHILE
            or spec.result.structure == "symmetric"
            or self.share_beforehand(spec, device) > 0.5
        ):
            yield "the first tiles need most of the packed lines"
        if self.stream_k and not self.saved_steps(spec, device):
            yield "the last wave is too full or too short to be cut"
        yield from tiling.split_waste(seen, self.split_k, tile, 4 * device.units)
        yield from tiling.raster_waste(seen, self.raster, self.block_m * down, self.block_n * across)

    def faults(self, spec: KernelSpec, device: Device) -> Iterator[str]:
        if spec.passes > 1:
            yield from self.promotion_faults(spec)
            if self.block_n > 128:
                yield "three sets of sums would not fit in registers"
        elif spec.scaled:
            # TF32's own error averages out as k grows, while the tensor cores' drift does not.
            if self.promote_every != (16 if spec.k.hi <= 8192 else 8):
                yield "tf32 promotes as rarely as its k allows"
        else:
            if self.promote_every:
                yield "16-bit types are not promoted"
            if self.overlap and self.split_k != 1:
                yield "a finished tile waits as 16-bit values, so its sums must be final"
            sums = 1 + spec.epilogue.paired
            if self.overlap and (not spec.n.fixed or spec.shape.n % (8 * sums) or self.block_n % (64 * sums)):
                yield "TMA stores panels of 64 columns, to rows that start on 16-byte boundaries"
        plan = self.packing(spec, device)
        if plan.b.in_panels and self.block_n % 64:
            yield "B is read in panels of 64 columns"
        yield from plan.faults()

    def estimate_us(self, spec: KernelSpec, device: Device) -> float:
        plan, (rows, columns, step) = self.packing(spec, device), self.tile(spec)
        waves = ceil_div(spec.tiles(rows, columns) * plan.slices, self.resident_tiles(spec, device))
        every = self.typical_promotion(spec)
        blocks, ring_stalls = plan.slice_terms / step, 0.15 / self.stages
        if every == 4 and is_near_the_edge(every, spec.shape.k):
            ring_stalls += 0.03
        crowding = 1.0 if self.block_m == 128 else 0.72
        if self.register_split:  # the warps' own instructions set the pace
            stalls = 1 + 0.06 / every + ring_stalls + 0.01 * self.stream_k
            tensor_us = blocks * stalls * (0.26 + self.block_n / 430) * crowding
        elif self.stage_split:  # and here the splitting warps'
            tensor_us = blocks * (1 + ring_stalls) * (0.52 + self.block_n / 330) * crowding
        else:
            flops = 2 * self.block_m * self.block_n * plan.slice_terms * spec.passes
            narrowness = max(0.0, 128 / self.block_n - 1) * (0.5 if spec.passes == 1 else 0.3)
            feeding = (1 + narrowness) * (1.0 if self.block_m == 128 else 1.25)
            stalls = 1 + PROMOTION_STALLS.get((spec.passes, every), 0) + ring_stalls
            tensor_us = flops * feeding * stalls / device.tensor_flops_per_unit_us
        (left, right), (down, across) = self.stage_bytes(spec), self.cluster_shape(spec)
        stage_bytes = left / across + right / down
        loading_us = blocks * max(stage_bytes / 65e3, 0.9 / self.stages)
        hidden = self.overlap * (0.3 if not spec.scaled or (every == 1 and blocks >= 16) else -0.1)
        storing_us = self.block_m * self.block_n / 12e3 * (1 - hidden * (waves > 1))
        storing_us *= 0.55 if self.stores_in_bulk(spec) and self.stages >= 5 else 1  # fewer lose what it gains
        storing_us *= 2.2 if spec.any_shape and spec.scaled else 1
        starting_us = 0.5 + 0.3 * self.register_split + 1.3 * self.stage_split
        tile_us = max(tensor_us, loading_us) + 0.05 * loading_us + starting_us + storing_us
        tiles_us = waves * tile_us - self.saved_steps(spec, device) * max(tensor_us, loading_us) / blocks
        busy_us = max(tiles_us, spec.traffic_bytes / device.bytes_per_us + 0.1 * waves * tile_us)
        return plan.estimate_us + busy_us - (self.hidden_packing_us(spec, device, waves) if self.pack_meanwhile else 0)

    def hidden_packing_us(self, spec: KernelSpec, device: Device, waves: int) -> float:
        """Packing slows the tiles beside it. Low bands of tiles let more of A wait, but read B more often."""
        shape, (rows, columns), terms_us = spec.shape, self.wave_lines(spec, device), 4 / device.bytes_per_us
        elements = shape.a_elements if self.meanwhile(spec) == "a" else shape.b_elements
        extra_lines = max(0, rows + min(columns, shape.n) - SQUARE_WAVE_LINES)
        return (
            1.2 * (1 - self.share_beforehand(spec, device)) * elements - waves * extra_lines * shape.k / 4
        ) * terms_us

    def ring_bytes(self, spec: KernelSpec) -> int:
        """All the shared memory but the staging."""
        stage = sum(self.stage_bytes(spec)) + JOB_BYTES + 28 + self.stage_split * 268
        return self.stages * stage + (self.block_m // 16 + 4 * self.stage_split) * JOB_BYTES + 20

    def smem_bytes(self, spec: KernelSpec) -> int:
        if self.stores_by_tma(spec):
            staging = TMA_STAGING_BYTES
        elif self.stores_in_bulk(spec):
            staging = 16 * self.block_n * 4
        else:
            staging = SWAPPED_STAGING_BYTES if self.swap_ab else staging_bytes(self.block_n)
        return ceil_div(self.ring_bytes(spec) + self.block_m // 16 * staging, 1024) * 1024
