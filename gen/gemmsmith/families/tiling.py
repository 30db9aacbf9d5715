"""Rules and costs that hold for any GPU family that divides C into tiles and k into slices."""

from collections.abc import Iterator

from gemmsmith.families.base import ceil_div
from gemmsmith.spec.problem import Gemm
from gemmsmith.targets.device import Device

LAUNCH_US = 2.0
SPLITS = (1, 2, 3, 4, 8, 16, 32, 64, 128, 256)
DEFAULT_RASTER = 8


def tile_count(gemm: Gemm, rows: int, columns: int) -> int:
    return gemm.batch * ceil_div(gemm.m, rows) * ceil_div(gemm.n, columns)


def slice_terms(gemm: Gemm, split_k: int, step: int) -> int:
    return ceil_div(ceil_div(gemm.k, step), split_k) * step


def partial_bytes(gemm: Gemm, split_k: int) -> int:
    return 0 if split_k == 1 else gemm.batch * split_k * gemm.m * ceil_div(gemm.n, 4) * 16


def split_violations(gemm: Gemm, split_k: int, step: int, blocks: int, room: int) -> Iterator[str]:
    """`blocks` is the number before splitting, and `room` how many would keep the device busy for a few waves."""
    if split_k == 1:
        return
    if blocks * split_k > room:
        yield "fewer slices already fill the device"
    if (terms := slice_terms(gemm, split_k, step)) < 64 or terms * (split_k - 1) >= gemm.k:
        yield "k is too short for so many slices"


def possible_splits(
    gemm: Gemm, largest_tile: int, room: int, splits: tuple[int, ...] = SPLITS
) -> dict[str, tuple[int, ...]]:
    """For Config.narrowed: what split_violations would let through even for tiles of that many outputs."""
    most = min(room // ceil_div(gemm.outputs, largest_tile), ceil_div(gemm.k, 32))
    return {"split_k": tuple(split_k for split_k in splits if split_k <= max(1, most))}


def chain_violations(gemm: Gemm, terms: int) -> Iterator[str]:
    """`terms` is the longest run of float32 additions into one sum."""
    if gemm.precision == "tf32" and terms > 4096:
        yield "on one-signed inputs so long a chain drifts further than TF32's rounding does"


def raster_violations(gemm: Gemm, raster: int, rows: int, columns: int) -> Iterator[str]:
    if raster != DEFAULT_RASTER and (gemm.m <= 2 * rows or gemm.n <= 2 * columns):
        yield "with so few tiles along one side, their order makes no difference"


def reduction_us(gemm: Gemm, split_k: int, device: Device) -> float:
    return 0.0 if split_k == 1 else LAUNCH_US + split_k / 30 + partial_bytes(gemm, split_k) / device.bytes_per_us


def resident_blocks(threads: int, registers: int, smem_bytes: int, device: Device) -> int:
    """How many blocks a multiprocessor holds, if each thread needs that many registers."""
    by_registers = 65536 // (threads * ceil_div(min(registers, 255), 8) * 8)
    return max(1, min(by_registers, device.smem_bytes // (smem_bytes + 1024), 1024 // threads, 16))
