"""A float32 matmul in Triton, as a rival. Triton comes with torch's CUDA builds only, so import this on demand."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

ROW_ALIGNMENT = 32  # values: a packed row starts on a cache line
PACK_BLOCK = 64
GROUP_M = 8


@dataclass(frozen=True)
class Config:
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    tma: bool  # which reads k-major, aligned rows, so other operands are copied first

    def __str__(self) -> str:
        loads = "TMA" if self.tma else "pointers"
        return f"{self.block_m}x{self.block_n}x{self.block_k}, {self.warps} warps, {self.stages} stages, {loads}"


# Both precisions hold a second accumulator, so a tile of more than 64 outputs a thread spills. These fit Hopper.
CONFIGS = (
    Config(128, 128, 32, 8, 3, tma=True),
    Config(128, 128, 32, 8, 5, tma=True),
    Config(128, 128, 64, 8, 3, tma=True),
    Config(256, 64, 32, 8, 4, tma=True),
    Config(128, 64, 32, 4, 3, tma=True),
    Config(128, 64, 64, 4, 2, tma=True),
    Config(64, 128, 32, 4, 3, tma=True),
    Config(128, 128, 32, 8, 4, tma=False),
    Config(128, 128, 64, 8, 3, tma=False),
    Config(128, 64, 32, 4, 3, tma=False),
    Config(64, 128, 32, 4, 3, tma=False),
    Config(64, 64, 32, 4, 3, tma=False),
)


@triton.jit
def pack_rows(
    source: tl.tensor,
    packed: tl.tensor,
    rows: tl.constexpr,
    k: tl.constexpr,
    row_stride: tl.constexpr,
    k_stride: tl.constexpr,
    pitch: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Copies a strided matrix into k-major rows that lie `pitch` apart, and fills the gaps with zeros."""
    row = tl.program_id(1) * block + tl.arange(0, block)[:, None]
    inner = tl.program_id(0) * block + tl.arange(0, block)[None, :]
    tile = tl.load(source + row * row_stride + inner * k_stride, (row < rows) & (inner < k), other=0.0)
    tl.store(packed + row * pitch + inner, tile, (row < rows) & (inner < pitch))


@triton.jit
def multiply_tiles(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    m: tl.constexpr,
    n: tl.constexpr,
    k: tl.constexpr,
    a_m_stride: tl.constexpr,
    a_k_stride: tl.constexpr,
    b_k_stride: tl.constexpr,
    b_n_stride: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
    group_m: tl.constexpr,
    tma: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    """One tile of a contiguous C. With `tma`, a and b describe A and B's transpose; otherwise they point to A and B."""
    # Programs go down `group_m` tiles before they go across, so that those that run together share operands in L2.
    group_tiles = group_m * tl.cdiv(n, block_n)
    top, place = tl.program_id(0) // group_tiles * group_m, tl.program_id(0) % group_tiles
    height = tl.minimum(tl.cdiv(m, block_m) - top, group_m)
    first_row, first_column = (top + place % height) * block_m, place // height * block_n
    rows, columns = first_row + tl.arange(0, block_m), first_column + tl.arange(0, block_n)

    total = tl.zeros((block_m, block_n), tl.float32)
    if tma:
        for start in range(0, k, block_k):
            a_tile, b_tile = a.load([first_row, start]), b.load([first_column, start])
            total = tl.dot(a_tile, b_tile.T, total, input_precision=precision)
    else:
        # Rows and columns past the edge wrap around, and are never stored. Only k needs a mask.
        inner = tl.arange(0, block_k)
        a_at = a + (rows % m if m % block_m else rows)[:, None] * a_m_stride + inner[None, :] * a_k_stride
        b_at = b + (columns % n if n % block_n else columns)[None, :] * b_n_stride + inner[:, None] * b_k_stride
        for start in range(0, k, block_k):
            if k % block_k:
                a_tile = tl.load(a_at, inner[None, :] < k - start, other=0.0)
                b_tile = tl.load(b_at, inner[:, None] < k - start, other=0.0)
            else:
                a_tile, b_tile = tl.load(a_at), tl.load(b_at)
            total = tl.dot(a_tile, b_tile, total, input_precision=precision)
            a_at += block_k * a_k_stride
            b_at += block_k * b_k_stride

    c_at = c + rows[:, None] * n + columns[None, :]
    if m % block_m or n % block_n:
        tl.store(c_at, total, (rows[:, None] < m) & (columns[None, :] < n))
    else:
        tl.store(c_at, total)


def describe(x: Tensor, block: list[int]) -> Any:
    """A TMA descriptor of x, whose columns are k, or of a copy if TMA cannot read x's rows as they lie."""
    rows, k = x.shape
    if x.stride(1) != 1 or x.stride(0) % ROW_ALIGNMENT:
        pitch = triton.cdiv(k, ROW_ALIGNMENT) * ROW_ALIGNMENT
        packed, grid = x.new_empty(rows, pitch), (triton.cdiv(pitch, PACK_BLOCK), triton.cdiv(rows, PACK_BLOCK))
        pack_rows.run(x, packed, rows, k, *x.stride(), pitch, PACK_BLOCK, grid=grid, warmup=False)
        x = packed
    return TensorDescriptor(x, [rows, k], list(x.stride()), block)


def matmul(a: Tensor, b: Tensor, precision: str, config: Config) -> Tensor:
    """a @ b for a matrix b. Offsets are 32 bits wide."""
    c, a = a.new_empty(*a.shape[:-1], b.shape[1]), a.flatten(0, -2)
    (m, k), n = a.shape, b.shape[1]
    operands = [a, b]
    if config.tma:
        sides = ((a, config.block_m), (b.T, config.block_n))
        operands = [describe(x, [block, config.block_k]) for x, block in sides]
    multiply_tiles.run(
        *(*operands, c, m, n, k, *a.stride(), *b.stride()),
        *(config.block_m, config.block_n, config.block_k, GROUP_M, config.tma, precision),
        num_warps=config.warps,
        num_stages=config.stages,
        grid=(triton.cdiv(m, config.block_m) * triton.cdiv(n, config.block_n),),
        warmup=False,
    )
    return c
