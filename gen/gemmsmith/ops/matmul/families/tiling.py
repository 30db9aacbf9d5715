"""Rules and costs that hold for any GPU family that divides C into tiles and k into slices."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import fields
from typing import ClassVar, NamedTuple

from gemmsmith.ops.matmul.families.last_wave import LastWave
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.ops.matmul.spec import KernelSpec, tile_count
from gemmsmith.protocol.config import Config, ceil_div
from gemmsmith.targets.device import Device

LAUNCH_US = 2.0
AT_LAUNCH = 0  # as split_k: each launch chooses, by its shape
SPLITS = (AT_LAUNCH, 1, 2, 3, 4, 8, 16, 32, 64, 128, 256)
WHOLE_SPLITS = tuple(sorted({*SPLITS, 6, 11, 22, 33}))  # these fill an H100's or H200's 132 multiprocessors exactly
DEFAULT_RASTER = 8


class Tile(NamedTuple):
    """A part of C, and the terms of one step along k."""

    rows: int
    columns: int
    step: int


class Tiled(Config):
    split_k: int
    # No kernel of the family needs more than so many tiles a multiprocessor, of so many outputs, to keep it busy.
    fullest: ClassVar[tuple[int, int]]
    any_shape_splits: ClassVar[tuple[int, ...]] = (AT_LAUNCH,)
    packs: ClassVar[bool] = False  # whether its calls go through include/pipeline.cuh

    @abstractmethod
    def tile(self, spec: KernelSpec) -> Tile: ...

    @abstractmethod
    def resident_tiles(self, spec: KernelSpec, device: Device) -> int:
        """How many the whole device works on at once."""

    @abstractmethod
    def faults(self, spec: KernelSpec, device: Device) -> Iterator[str]:
        """Why this cannot run, or cannot keep the accuracy contract."""

    @abstractmethod
    def waste(self, spec: KernelSpec, device: Device) -> Iterator[str]:
        """Why this does not suit the typical shape."""

    @property
    def streams(self) -> bool:
        """Whether the tiles of the last wave are cut along k."""
        return False

    def violations(self, spec: KernelSpec, device: Device) -> Iterator[str]:
        if (self.split_k not in self.any_shape_splits) if spec.any_shape else self.split_k == AT_LAUNCH:
            yield "k is split at launch for any shape, and beforehand for one"
            return
        if (need := self.smem_bytes(spec)) > device.smem_bytes:
            yield f"needs {need} B of shared memory, {device.name} has {device.smem_bytes}"
        if not spec.any_shape:
            yield from self.waste(spec, device)
        elif getattr(self, "raster", DEFAULT_RASTER) != DEFAULT_RASTER:
            yield "no other order of tiles suits all shapes"
        yield from self.faults(spec, device)

    @classmethod
    def narrowed(cls, spec: KernelSpec, device: Device) -> dict[str, tuple[int, ...]]:
        if spec.any_shape:
            return {"split_k": cls.any_shape_splits}
        tiles, outputs = cls.fullest
        most = min(tiles * device.units // ceil_div(spec.shape.outputs, outputs), ceil_div(spec.shape.k, 32))
        return {"split_k": tuple(split_k for split_k in cls.choices()["split_k"] if 0 < split_k <= max(1, most))}

    def slices(self, spec: KernelSpec, device: Device) -> int:
        if self.split_k != AT_LAUNCH:
            return self.split_k
        rows, columns, step = self.tile(spec)
        tiles, steps = tile_count(spec.shape, rows, columns), ceil_div(spec.shape.k, step)
        resident = self.resident_tiles(spec, device)
        saved = LastWave.of(tiles, steps, resident).saved_steps if self.streams else 0
        return balanced_slices(tiles, steps, resident, saved)

    def niche(self, spec: KernelSpec) -> tuple[str | int, ...]:
        """The family, the switches that change how the work is divided, and how thin a product the tile suits."""
        switches = (one.name for one in fields(self) if one.metadata["coarse"] and one.metadata["choices"] == (0, 1))
        kinds = (getattr(self, name) for name in switches if name != "stream_k")  # that one serves every niche alike
        return (self.family, *kinds, min(self.tile(spec)[:2]))

    def workspace_bytes(self, spec: KernelSpec, device: Device) -> int:
        return partial_bytes(spec.shape, self.slices(spec, device))


def balanced_slices(tiles: int, steps: int, resident: int, saved_if_whole: int = 0) -> int:
    """Mirrors its namesake in include/tiles.cuh."""

    def cost(slices: int) -> int:
        waves = ceil_div(tiles * slices, resident)
        if slices == 1:
            return waves * (steps + 4) - saved_if_whole
        return waves * (ceil_div(steps, slices) + 6) + 6 + slices // 12

    best = 1
    for quarter_waves in (1, 2, 4, 8, 12, 16):
        if (most := quarter_waves * resident // (4 * tiles)) > 1:
            slices = ceil_div(steps, ceil_div(steps, min(most, 1024)))
            best = slices if cost(slices) * 21 < cost(best) * 20 else best
    return best


def has_dynamic_rows(spec: KernelSpec) -> bool:
    """Whether a row must have the same bits in any batch. In the gradient of a transposed A, the rows are columns."""
    return not spec.any_shape and (not spec.m.fixed or spec.ranges == ("n",))


def slice_terms(shape: Shape, slices: int, step: int) -> int:
    return ceil_div(ceil_div(shape.k, step), slices) * step


def partial_bytes(shape: Shape, slices: int) -> int:
    return 0 if slices == 1 else shape.batch * slices * shape.m * ceil_div(shape.n, 4) * 16


def split_waste(shape: Shape, split_k: int, tile: Tile, room: int) -> Iterator[str]:
    """`room` is how many tiles would keep the device busy for a few waves."""
    if split_k == 1:
        return
    if tile_count(shape, tile.rows, tile.columns) * split_k > room:
        yield "fewer slices already fill the device"
    if (terms := slice_terms(shape, split_k, tile.step)) < 64 or terms * (split_k - 1) >= shape.k:
        yield "k is too short for so many slices"


def raster_waste(shape: Shape, raster: int, rows: int, columns: int) -> Iterator[str]:
    if raster != DEFAULT_RASTER and (shape.m <= 2 * rows or shape.n <= 2 * columns):
        yield "with so few tiles along one side, their order makes no difference"


def chain_faults(spec: KernelSpec, terms: int) -> Iterator[str]:
    """`terms` is the longest run of float32 additions into one sum. On equal terms, their roundings all go one way."""
    if spec.precision == "tf32" and terms > 4096:
        yield "on one-signed inputs so long a chain drifts further than TF32's rounding does"


def reduction_us(shape: Shape, slices: int, device: Device) -> float:
    return 0.0 if slices == 1 else LAUNCH_US + slices / 30 + partial_bytes(shape, slices) / device.bytes_per_us


def resident_blocks(threads: int, registers: int, smem_bytes: int, device: Device) -> int:
    """How many blocks a multiprocessor holds, if each thread needs that many registers."""
    by_registers = 65536 // (threads * ceil_div(min(registers, 255), 8) * 8)
    return max(1, min(by_registers, device.smem_bytes // (smem_bytes + 1024), 1024 // threads, 16))
