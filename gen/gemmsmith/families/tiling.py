"""Rules and costs that hold for any GPU family that divides C into tiles and k into slices."""

from collections.abc import Iterator

from gemmsmith.families.base import ceil_div
from gemmsmith.spec.kernel import KernelSpec
from gemmsmith.targets.device import Device

LAUNCH_US = 2.0
SPLITS = (1, 2, 3, 4, 8, 16, 32, 64, 128, 256)
DEFAULT_RASTER = 8


def tile_count(spec: KernelSpec, rows: int, columns: int) -> int:
    return spec.shape.batch * ceil_div(spec.shape.m, rows) * ceil_div(spec.shape.n, columns)


def slice_terms(spec: KernelSpec, split_k: int, step: int) -> int:
    return ceil_div(ceil_div(spec.shape.k, step), split_k) * step


def partial_bytes(spec: KernelSpec, split_k: int) -> int:
    return 0 if split_k == 1 else spec.shape.batch * split_k * spec.shape.m * ceil_div(spec.shape.n, 4) * 16


def split_violations(spec: KernelSpec, split_k: int, step: int, blocks: int, room: int) -> Iterator[str]:
    """`blocks` is the number before splitting, and `room` how many would keep the device busy for a few waves."""
    if split_k == 1:
        return
    if blocks * split_k > room:
        yield "fewer slices already fill the device"
    if (terms := slice_terms(spec, split_k, step)) < 64 or terms * (split_k - 1) >= spec.shape.k:
        yield "k is too short for so many slices"


def possible_splits(
    spec: KernelSpec, largest_tile: int, room: int, splits: tuple[int, ...] = SPLITS
) -> dict[str, tuple[int, ...]]:
    """For Config.narrowed: what split_violations would let through even for tiles of that many outputs."""
    most = min(room // ceil_div(spec.shape.outputs, largest_tile), ceil_div(spec.shape.k, 32))
    return {"split_k": tuple(split_k for split_k in splits if split_k <= max(1, most))}


def chain_violations(spec: KernelSpec, terms: int) -> Iterator[str]:
    """`terms` is the longest run of float32 additions into one sum."""
    if spec.precision == "tf32" and terms > 4096:
        yield "on one-signed inputs so long a chain drifts further than TF32's rounding does"


def raster_violations(spec: KernelSpec, raster: int, rows: int, columns: int) -> Iterator[str]:
    if raster != DEFAULT_RASTER and (spec.shape.m <= 2 * rows or spec.shape.n <= 2 * columns):
        yield "with so few tiles along one side, their order makes no difference"


def reduction_us(spec: KernelSpec, split_k: int, device: Device) -> float:
    return 0.0 if split_k == 1 else LAUNCH_US + split_k / 30 + partial_bytes(spec, split_k) / device.bytes_per_us


def resident_blocks(threads: int, registers: int, smem_bytes: int, device: Device) -> int:
    """How many blocks a multiprocessor holds, if each thread needs that many registers."""
    by_registers = 65536 // (threads * ceil_div(min(registers, 255), 8) * 8)
    return max(1, min(by_registers, device.smem_bytes // (smem_bytes + 1024), 1024 // threads, 16))
