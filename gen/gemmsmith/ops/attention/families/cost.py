"""The rough time of one pass of attention on Hopper. The constants are fitted to an H100."""

import math

from gemmsmith.ops.attention.families.tiling import Tiling
from gemmsmith.ops.attention.runtime.attention_call import round_up
from gemmsmith.protocol.config import ceil_div
from gemmsmith.targets.device import Device

FLOPS_PER_UNIT_US = 5.8e6
SOFTMAX_US = 0.7e-5  # for a score
STEP_US = {"Forward": 0.2, "QueryGrad": 0.3, "KeyGrad": 0.25}
JOB_US = {"Forward": 1.8, "QueryGrad": 3.5, "KeyGrad": 3.5}  # for its own rows and results, at a head size of 64
SPLIT_US = (2.3e-4, 1.9e-4)  # for a value that a warpgroup splits into its stage, by `deep_loads`
PACK_US = (7.3e-4, 7.0e-4)  # and one that a block's idle warps pack
LAUNCHES_US = 8
EASY_SPARE_REGISTERS = 24  # with fewer, the compiler spills


def overlapped(*times_us: float) -> float:
    """Work that runs side by side, but gets in each other's way."""
    return math.pow(sum(time_us**2.5 for time_us in times_us), 1 / 2.5)


def step_us(x: Tiling) -> float:
    """For a job's rows to meet one tile."""
    shape, groups = x.spec.shape, x.block_m // 64
    # Shared memory limits a narrow product whose own rows are not in registers.
    dots = x.own_columns * max(1, 0.6 + (3, 1, 0)[x.held] * 10 / x.block_n) * (1.12, 1, 0.97)[x.held]
    tensor_us = 6 * (dots + sum(x.result_sizes) * (1 + 8 / x.chunk)) / FLOPS_PER_UNIT_US
    softmax_us = SOFTMAX_US * (1 + 4 * shape.biased + 8 * shape.dropout) * (2 / groups) ** 1.3
    summing_us = STEP_US[x.name] + x.block_m * x.block_n * (tensor_us * (1 + 0.3 * (groups == 1)) + softmax_us)
    summing_us *= 1 + max(0, EASY_SPARE_REGISTERS - x.spare_registers(x.chunk)) / 300 + (0.05, 0.002, 0)[x.stages - 2]
    values = (x.block_n + round_up(x.block_n, 64)) / 2 * sum(x.sizes)
    return overlapped(summing_us, x.stage_split * values * SPLIT_US[x.deep_loads])


def pass_us(x: Tiling, device: Device) -> float:
    shape, (own, streamed) = x.spec.shape, x.lengths
    blocks, tiles = ceil_div(own, x.block_m), ceil_div(streamed, x.block_n)
    jobs, steps = x.own_heads * blocks, tiles * (shape.group if x.name == "KeyGrad" else 1.0)
    if shape.causal:
        steps *= min(1, shape.scores / (shape.sequences * own * streamed) + x.block_m / 2 / streamed)
    waves = max(1, jobs / device.units + 0.5) if shape.causal else ceil_div(jobs, device.units)
    summing_us = waves * (steps * step_us(x) + JOB_US[x.name] * sum(x.sizes) / 128 * (x.block_m / 128) ** 0.5)

    moved_bytes = 4 * shape.elements * (1 if x.name == "Forward" else 1.5)
    packing_us = 2 * x.stage_bytes * x.stage_count / device.bytes_per_us
    later = max(0, 1 - device.units / jobs) * min(1, jobs * steps / max(x.stage_count, 1) * x.meanwhile / 8)
    packers_us = later * x.stage_count * x.stage_bytes / 4 * PACK_US[x.deep_loads] / device.units
    busy_us = overlapped(summing_us, packers_us, 0.8 * moved_bytes / device.bytes_per_us)
    return LAUNCHES_US + 1.1 * (1 - later) * packing_us + busy_us
