"""How one pass of attention is cut up on Hopper: its memory, its registers, its legality and its rough cost."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from gemmsmith.ops.attention.runtime.attention_call import round_up
from gemmsmith.ops.attention.spec import AttentionSpec
from gemmsmith.protocol.config import ceil_div
from gemmsmith.targets.device import NOMINAL, Device

SMEM_BYTES = NOMINAL["sm_90a"].smem_bytes
OTHER_REGISTERS = 24  # the fewest that a summing thread needs beside its fragments
PACKED_WHILE_SUMMING_EIGHT = {"Forward": 6, "QueryGrad": 8, "KeyGrad": 8}

# Fitted to an H100.
FLOPS_PER_UNIT_US = 5.8e6
SOFTMAX_US = 0.7e-5  # for a score
STEP_US = {"Forward": 0.15, "QueryGrad": 0.3, "KeyGrad": 0.3}
JOB_US = 1.8  # to load a job's own rows and store its results, at a head size of 64
LAUNCHES_US = 8


@dataclass(frozen=True)
class Tiling:
    spec: AttentionSpec
    name: str  # of the pass
    block_m: int
    block_n: int
    held: int
    packs_meanwhile: int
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
        return self.packs_meanwhile * PACKED_WHILE_SUMMING_EIGHT[self.name]

    # ---- Registers

    @property
    def feeding_registers(self) -> int:
        return 32 if self.block_m == 192 else 72 if self.packs_meanwhile else 24

    @property
    def summing_registers(self) -> int:
        return 160 if self.block_m == 192 else (504 - self.feeding_registers) // 2

    def spare_registers(self, chunk: int) -> int:
        """At the fuller of two moments: when the scores arrive, and while the weights are multiplied."""
        arriving = self.block_n * (1 + (self.name != "Forward") + (self.spec.mask == "bias"))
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
        return round_up(stages * (self.stage_bytes + 40), 128) + (2 - self.held) * 2 * self.block_m * self.own_columns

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
        return shape.batch * heads * ceil_div(self.lengths[1], self.block_n)

    @property
    def own_heads(self) -> int:
        shape = self.spec.shape
        return shape.batch * (shape.key_heads if self.name == "KeyGrad" else shape.heads)

    @property
    def workspace_bytes(self) -> int:
        """As Work in include/work.cuh lays it out."""
        shape, forward = self.spec.shape, self.name == "Forward"
        checks = self.own_heads * (ceil_div(shape.queries, 16) if forward else 8 * len(self.result_sizes))
        deltas = 4 * shape.batch * shape.heads * round_up(shape.queries, 32) * (not forward)
        visible = 8 * shape.batch * (self.spec.mask == "padding")
        parts = (deltas, 8, checks, visible, 4 * self.stage_count, self.stage_bytes * self.stage_count)
        return sum(round_up(part, 128) for part in parts)

    # ---- Legality and cost

    def violations(self) -> Iterator[str]:
        if self.stages < 2:
            yield f"needs {self.smem_bytes_with(2)} B of shared memory for two stages, and has {SMEM_BYTES}"
        if self.spare_registers(self.chunk) < 0:
            yield f"its fragments do not fit {self.summing_registers} registers"
        if self.block_m == 192 and self.packs_meanwhile:
            yield "three summing warpgroups leave no registers to pack with"
        if self.block_m > 64 and self.block_m - 64 >= self.lengths[0]:
            yield "a whole warpgroup would have no rows"

    def estimate_us(self, device: Device) -> float:
        shape, (own, streamed), groups = self.spec.shape, self.lengths, self.block_m // 64
        jobs = self.own_heads * ceil_div(own, self.block_m)
        steps = ceil_div(streamed, self.block_n) * (shape.heads // shape.key_heads if self.name == "KeyGrad" else 1.0)
        if shape.causal:
            steps *= min(1, shape.scores / (shape.batch * shape.heads * own * streamed) + self.block_m / 2 / streamed)
        # Shared memory limits a narrow product whose own rows are not in registers.
        dots = self.own_columns * max(1, 0.6 + (3, 1, 0)[self.held] * 10 / self.block_n) * (1.06, 1, 0.99)[self.held]
        tensor_us = 6 * (dots + sum(self.result_sizes) * (1 + 12 / self.chunk)) / FLOPS_PER_UNIT_US
        softmax_us = SOFTMAX_US * (1 + (self.spec.mask == "bias") + 4 * (self.spec.dropout > 0)) * (2 / groups) ** 2
        step_us = STEP_US[self.name] + self.block_m * self.block_n * (
            tensor_us * (1 + 0.3 * (groups == 1)) + softmax_us
        )
        # The compiler also likes to keep the scores while it splits them, and spills if it cannot.
        lacking = (self.block_n if self.name != "KeyGrad" or groups == 3 else max(0, self.block_n - 64)) // 2
        lacking -= self.spare_registers(self.chunk)
        step_us *= 1 + max(0, lacking) / 300 + 0.03 * (self.stages == 2)
        waves = max(1, jobs / device.units + 0.5) if shape.causal else ceil_div(jobs, device.units)
        summing_us = waves * (steps * step_us + JOB_US * sum(self.sizes) / 128)
        packing_us = 2 * self.stage_bytes * self.stage_count / device.bytes_per_us
        # Packing meanwhile pays where the packing warps keep up: with narrow heads, and tiles that several jobs read.
        keeps_up = max(self.sizes) <= 64 and jobs * steps > self.stage_count
        return LAUNCHES_US + summing_us + packing_us * (1.15 if not self.meanwhile else 0.7 if keeps_up else 1.2)
