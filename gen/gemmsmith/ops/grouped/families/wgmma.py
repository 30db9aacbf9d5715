"""The product's wgmma kernel, on groups. The tensor cores' left operand is always split in registers.

For groups of rows that is B, so a weight is read where it lies, and `block_n` counts a group's rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gemmsmith.ops.grouped.spec import GroupedSpec
from gemmsmith.ops.matmul.families.packing import paged
from gemmsmith.ops.matmul.families.tiling import AT_LAUNCH, LAUNCH_US
from gemmsmith.ops.matmul.families.wgmma import Wgmma
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.ops.matmul.spec import tile_count
from gemmsmith.protocol.config import Config, ceil_div, knob
from gemmsmith.targets.device import Device


@dataclass(frozen=True)
class GroupedWgmma(Config):
    family, template, tensor_cores = "grouped_wgmma", "grouped/cuda/wgmma.cu.j2", True

    block_m: int = knob(64, 128, default=128, coarse=True)
    block_n: int = knob(32, 64, 96, 128, default=128, coarse=True)
    stages: int = knob(4, 5, 6, 8, default=5)
    cluster: int = knob(1, 2, default=2, coarse=True)
    stage_split: int = knob(0, 1, default=1, coarse=True)  # whether the right operand is split in its stages, or packed

    @classmethod
    def suits(cls, spec: GroupedSpec, device: Device) -> bool:
        return Wgmma.suits(spec.product, device)

    def for_product(self, spec: GroupedSpec) -> Wgmma:
        return Wgmma(**self.knobs, register_split=1 - self.stage_split, swap_ab=int(not spec.shape.along_k))

    def violations(self, spec: GroupedSpec, device: Device) -> Iterator[str]:
        if spec.shape.along_k and not self.stage_split:
            yield "a packed line would have one scale for all groups, and k-blocks that straddle them"
        if self.block_m == 64 and self.cluster > 1:
            yield "one block with two summing warpgroups does the same"
        yield from replace(self.for_product(spec), split_k=AT_LAUNCH).violations(spec.product, device)

    def niche(self, spec: GroupedSpec) -> tuple[str | int, ...]:
        return self.stage_split, self.block_n

    def smem_bytes(self, spec: GroupedSpec) -> int:
        return self.for_product(spec).smem_bytes(spec.product)

    def estimate_us(self, spec: GroupedSpec, device: Device) -> float:
        """As one product with the same tiles, unless the groups' own matrices take longer to read or write."""
        shape = spec.shape
        if shape.along_k:
            busy, alike = shape.groups, Shape(shape.groups, shape.m, shape.n, shape.group_rows + 16, True)
        else:
            busy = min(shape.groups, shape.m)
            rows = max(busy * self.block_n, shape.m + busy * self.block_n // 2)
            alike = Shape(1, rows, shape.n, shape.k, False, shape.transpose_b)
        tiles_us = self.for_product(spec).estimate_us(spec.product.at(alike), device)
        traffic_us = 4 * shape._replace(groups=busy).elements / device.bytes_per_us
        return LAUNCH_US + max(tiles_us, traffic_us) + 0.2 * min(tiles_us, traffic_us)

    def workspace_bytes(self, spec: GroupedSpec, device: Device) -> int:
        """Mirrors lay_out_groups in include/grouped_pipeline.cuh."""
        shape, repair = spec.shape, self.for_product(spec).packing(spec.product, device).repair
        result = Shape(shape.groups if shape.along_k else 1, shape.m, shape.n, shape.k)
        patches = tile_count(result, repair.rows, repair.columns)
        packed = 0 if self.stage_split else shape.m * ceil_div(shape.k, 32) * 128
        lines = shape.groups * shape.n if shape.along_k else shape.m
        marks = [patches * repair.rows * repair.columns // 8, 4 * patches, 4]
        bands = 0 if shape.along_k else shape.m // self.block_n + min(shape.groups, shape.m)
        table = [4, 4 * (shape.groups + 1), 8 * bands]
        return paged([packed, 8 * lines, *marks, *table, 4 * result.outputs * shape.staged])
