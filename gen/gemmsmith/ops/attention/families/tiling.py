"""How one pass of attention is cut up on Hopper: its memory, its registers and its legality."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from gemmsmith.ops.attention.runtime.attention_call import round_up
from gemmsmith.ops.attention.spec import AttentionSpec
from gemmsmith.protocol.config import ceil_div
from gemmsmith.targets.device import NOMINAL

SMEM_BYTES = NOMINAL["sm_90a"].smem_bytes
OTHER_REGISTERS = 24  # the fewest that a summing thread needs beside its fragments
PACKED_WHILE_SUMMING_EIGHT = {"Forward": 6, "QueryGrad": 8, "KeyGrad": 8}


@dataclass(frozen=True)
class Tiling:
    spec: AttentionSpec
    name: str  # of the pass
    block_m: int
    block_n: int
    held: int = 0
    pack_meanwhile: int = 0
    stage_split: int = 0
    deep_loads: int = 0
    most_stages: int = 4

    @cached_property
    def sizes(self) -> tuple[int, int]:
        """A kernel for many head sizes must fit the largest."""
        return (self.spec.sizes[1],) * 2 if self.spec.sizes else self.spec.own_variant[:2]

    @cached_property
    def own_columns(self) -> int:
        return self.sizes[0] if self.name == "Forward" else sum(self.sizes)

    @cached_property
    def result_sizes(self) -> tuple[int, ...]:
        return {"Forward": self.sizes[1:], "QueryGrad": self.sizes[:1], "KeyGrad": self.sizes}[self.name]

    @property
    def lengths(self) -> tuple[int, int]:
        """Of a head's own rows, and of its streamed ones."""
        shape = self.spec.shape
        return (shape.keys, shape.queries) if self.name == "KeyGrad" else (shape.queries, shape.keys)

    @property
    def meanwhile(self) -> int:
        return self.pack_meanwhile * PACKED_WHILE_SUMMING_EIGHT[self.name]

    # ---- Registers

    @property
    def feeding_registers(self) -> int:
        return 32 if self.block_m == 192 else 72 + 16 * self.deep_loads if self.pack_meanwhile else 24

    @cached_property
    def splitting_registers(self) -> int:
        """For a tile as float32, and 24 or 32 more. What is left must divide between two warpgroups in eights."""
        values = ceil_div(self.block_n, 64) * (sum if self.deep_loads else max)(self.sizes) // 2
        return self.stage_split * (round_up(values + 16 + 8 * (self.deep_loads or values > 32), 16) + 8)

    @cached_property
    def summing_registers(self) -> int:
        if self.block_m != 128:
            return 160 if self.block_m == 192 else 240
        return (504 + 8 * self.stage_split - self.feeding_registers - self.splitting_registers) // 2

    def spare_registers(self, chunk: int) -> int:
        """At the fuller of two moments: when the scores arrive, and while the weights are multiplied."""
        arriving = self.block_n * (1 + (self.name != "Forward") + self.spec.shape.biased)
        weighing = self.block_n * (1 + (self.name == "KeyGrad")) + min(chunk, max(self.result_sizes))
        columns = sum(self.result_sizes) + max(arriving, weighing)
        return self.summing_registers - OTHER_REGISTERS - columns // 2 - self.held * self.own_columns // 4

    @cached_property
    def chunk(self) -> int:
        """Narrower sums take more waiting, but fewer registers."""
        return 128 if self.spare_registers(128) >= 0 else 64 if self.spare_registers(64) >= 12 else 32

    @property
    def weighing_widths(self) -> set[int]:
        sizes = range(16, self.sizes[0] + 1, 16) if self.spec.any_shape else self.result_sizes
        return {min(self.chunk, size - first) for size in sizes for first in range(0, size, self.chunk)}

    # ---- Memory

    @cached_property
    def stage_bytes(self) -> int:
        deltas, least = (self.block_n if self.name == name else few for name, few in (("KeyGrad", 4), ("Forward", 8)))
        return round_up(4 * self.block_n * (sum(self.sizes) + 1) + 8 * deltas + 2 * least + 28, 128)

    def smem_bytes_with(self, stages: int) -> int:
        return (
            round_up(stages * (self.stage_bytes + 40) + 116, 128)
            + (2 - self.held) * 2 * self.block_m * self.own_columns
        )

    @cached_property
    def stages(self) -> int:
        return sum(self.smem_bytes_with(stages) <= SMEM_BYTES for stages in range(1, self.most_stages + 1))

    @property
    def smem_bytes(self) -> int:
        return self.smem_bytes_with(self.stages)

    @property
    def stage_count(self) -> int:
        shape = self.spec.shape
        heads = shape.heads if self.name == "KeyGrad" else shape.key_heads
        return 0 if self.stage_split else shape.batch * heads * ceil_div(self.lengths[1], self.block_n)

    @property
    def own_heads(self) -> int:
        shape = self.spec.shape
        return shape.batch * (shape.key_heads if self.name == "KeyGrad" else shape.heads)

    @property
    def workspace_bytes(self) -> int:
        """As Work in include/work.cuh lays it out."""
        shape, forward = self.spec.shape, self.name == "Forward"
        checks = self.own_heads * (ceil_div(shape.queries, 16) if forward else 8 * len(self.result_sizes))
        deltas = 4 * shape.sequences * round_up(shape.queries, 32) * (not forward)
        visible = 8 * shape.batch * (self.spec.mask == "padding")
        parts = (deltas, 8, checks, visible, 4 * self.stage_count, self.stage_bytes * self.stage_count)
        return sum(round_up(part, 128) for part in parts)

    # ---- Legality

    def violations(self) -> Iterator[str]:
        if self.pack_meanwhile + self.stage_split > 1 or self.deep_loads > self.pack_meanwhile + self.stage_split:
            yield "tiles are split in one way, and deep loads are for the two ways that have warps of their own"
        elif self.deep_loads and self.pack_meanwhile and self.name != "Forward":
            yield "the gradients cannot spare the registers to pack further ahead"
        elif self.block_m == 192 and self.pack_meanwhile + self.stage_split:
            yield "three summing warpgroups leave no registers to split with"
        elif self.splitting_registers > (168 if self.block_m == 64 else 128):
            yield "a tile does not fit the splitting warpgroup's registers"
        elif self.stages < 2:
            yield f"needs {self.smem_bytes_with(2)} B of shared memory for two stages, and has {SMEM_BYTES}"
        elif self.spare_registers(self.chunk) < 0:
            yield f"its fragments do not fit {self.summing_registers} registers"
        elif self.block_m > 64 and self.block_m - 64 >= self.lengths[0]:
            yield "a whole warpgroup would have no rows"
