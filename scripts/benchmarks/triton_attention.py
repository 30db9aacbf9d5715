"""Float32 attention's forward pass in Triton, with tf32x3 products, as a rival. Import this on demand."""

import math
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor


@dataclass(frozen=True)
class Config:
    block_m: int  # queries
    block_n: int  # keys
    warps: int
    stages: int
    transpose_v: bool  # Hopper's TF32 instructions need V with its keys side by side, so a copy beforehand may pay

    def __str__(self) -> str:
        copy = ", V transposed" * self.transpose_v
        return f"{self.block_m}x{self.block_n}, {self.warps} warps, {self.stages} stages{copy}"


# Each operand is held as two parts. These fit Hopper's shared memory at head size 128.
CONFIGS = (
    Config(128, 64, 8, 1, transpose_v=True),
    Config(128, 32, 8, 2, transpose_v=True),
    Config(64, 64, 4, 2, transpose_v=True),
    Config(128, 32, 8, 2, transpose_v=False),
)


@triton.jit
def attend_rows(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    q_steps: tl.constexpr,
    k_steps: tl.constexpr,
    v_steps: tl.constexpr,
    out_steps: tl.constexpr,
    queries: tl.constexpr,
    keys: tl.constexpr,
    size: tl.constexpr,
    group: tl.constexpr,
    scale: tl.constexpr,
    causal: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
) -> None:
    """One tile of a head's queries, with a running softmax over tiles of keys. `scale` is for powers of two."""
    # The last rows start first, since under a causal mask they take longest.
    first_row, head, batch = (tl.num_programs(0) - 1 - tl.program_id(0)) * block_m, tl.program_id(1), tl.program_id(2)
    rows, columns = first_row + tl.arange(0, block_m)[:, None], tl.arange(0, block_n)
    channels = tl.arange(0, size)[None, :]
    q_at = q + batch * q_steps[0] + head * q_steps[1] + rows * q_steps[2] + channels * q_steps[3]
    k_at = k + batch * k_steps[0] + head // group * k_steps[1] + columns[:, None] * k_steps[2] + channels * k_steps[3]
    v_at = v + batch * v_steps[0] + head // group * v_steps[1] + columns[:, None] * v_steps[2] + channels * v_steps[3]

    q_tile = tl.load(q_at, rows < queries, other=0.0) * scale
    peak, weight = tl.full((block_m,), -math.inf, tl.float32), tl.zeros((block_m,), tl.float32)
    total = tl.zeros((block_m, size), tl.float32)
    for start in range(0, tl.minimum(keys, first_row + block_m) if causal else keys, block_n):
        if keys % block_n:
            inside = start + columns < keys
            k_tile, v_tile = tl.load(k_at, inside[:, None], other=0.0), tl.load(v_at, inside[:, None], other=0.0)
        else:
            k_tile, v_tile = tl.load(k_at), tl.load(v_at)
        scores = tl.dot(q_tile, k_tile.T, input_precision="tf32x3")
        if keys % block_n:
            scores = tl.where(inside[None, :], scores, -math.inf)
        if causal:
            scores = tl.where(start + columns[None, :] <= rows, scores, -math.inf)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = tl.dot(weights, v_tile, total * decay[:, None], input_precision="tf32x3")
        peak, weight = new_peak, weight * decay + tl.sum(weights, 1)
        k_at += block_n * k_steps[2]
        v_at += block_n * v_steps[2]

    out_at = out + batch * out_steps[0] + head * out_steps[1] + rows * out_steps[2] + channels * out_steps[3]
    tl.store(out_at, total / weight[:, None], rows < queries)


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, config: Config) -> list[Tensor]:
    """The output alone, for a head size that is a power of two. Offsets are 32 bits wide."""
    (batch, heads, queries, size), (_, key_heads, keys, _) = q.shape, k.shape
    tensors = q, k, v.mT.contiguous().mT if config.transpose_v else v, q.new_empty(q.shape)
    attend_rows.run(
        *(*tensors, *(one.stride() for one in tensors)),
        *(queries, keys, size, heads // key_heads, math.log2(math.e) / size**0.5, causal),
        *(config.block_m, config.block_n),
        num_warps=config.warps,
        num_stages=config.stages,
        grid=(triton.cdiv(queries, config.block_m), heads, batch),
        warmup=False,
    )
    return [tensors[-1]]
