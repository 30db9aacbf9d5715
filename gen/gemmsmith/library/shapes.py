"""The part of the seeded spread that is timed on a device, and how much each shape counts."""

import random
from collections.abc import Iterator, Sequence

import numpy as np

from gemmsmith.library.regions import Table
from gemmsmith.library.space import space_of
from gemmsmith.protocol.operator import BaseSpec, Shape
from gemmsmith.targets.device import Device

CHEAP = {"cuda": (1 << 25, 1 << 35), "cpu": (1 << 18, 1 << 23)}  # to check: elements, and multiply-adds
MEMORY_SHARE = {"cuda": 1 / 8, "cpu": 1 / 128}  # for a shape's operands and result
TINY_US, SLOW_US = 3, 3000  # between these lie the boundaries, so outside them the spread is thinned
HOOK_US = 2.0  # what `use` may add to the host's time
PYTHON_US = 100.0  # and what it may add to a call that it runs in Python
CPU_FLOPS_PER_UNIT_US = 40e3


def most_elements(spec: BaseSpec, device: Device, longest_us: float) -> int:
    room_bytes = min(device.memory_bytes * MEMORY_SHARE[device.kind], longest_us * device.bytes_per_us)
    return int(room_bytes) // spec.element_bytes


def is_cheap(shape: Shape, device_kind: str) -> bool:
    return bool(shape.elements <= CHEAP[device_kind][0] and shape.work <= CHEAP[device_kind][1])


def rough_us(shape: Shape, spec: BaseSpec, device: Device) -> float:
    """What torch needs at best, a launch apart."""
    on_gpu = device.ffma_flops_per_unit_us if spec.passes > 1 else device.tensor_flops_per_unit_us
    rate = device.units * (CPU_FLOPS_PER_UNIT_US if device.kind == "cpu" else on_gpu)
    flops = (8 if spec.dtype == "complex64" else 2) * shape.work
    return float(flops / rate + shape.elements * spec.element_bytes / device.bytes_per_us)


def timed_shapes(spec: BaseSpec, device: Device, seed: int, longest_us: float) -> Iterator[tuple[int, Shape]]:
    """Each with its place in the spread. A greater `longest_us` only adds shapes."""
    draw, room = random.Random(seed + 1), most_elements(spec, device, longest_us)
    for place, shape in enumerate(space_of(spec).spread(seed)):
        time_us = rough_us(shape, spec, device)
        share = max(0.15, (time_us / TINY_US) ** 0.5) if time_us < TINY_US else (SLOW_US / time_us) ** 0.9
        if draw.random() < share and time_us <= longest_us and shape.elements <= room:
            yield place, shape


def loops_us(device_us: Table, host_us: Table, torch_device_us: Table, torch_host_us: Table) -> tuple[Table, Table]:
    """Ours and torch's. A loop runs at the pace of the slower of device and host.

    A search overstates torch's host time. So that is a gain only where it is sure to be longer, because torch runs many
    operators for the call. Where it runs one, the gain is at least what it would be if its host took no time. Ours was
    timed from Python, which takes longer than the hook.
    """
    torch_us = np.maximum(torch_device_us, torch_host_us)
    ours_us = np.maximum(device_us, np.minimum(np.maximum(host_us, torch_host_us) + HOOK_US, host_us + PYTHON_US))
    at_most_us = np.maximum(device_us, host_us) * torch_us / torch_device_us
    return np.where(torch_host_us < PYTHON_US / 2, np.minimum(ours_us, at_most_us), ours_us), torch_us


def importance(shapes: Sequence[Shape], torch_us: Table) -> Table:
    """Near 0 where the host sets the pace, 3 from 100 us on, and twice that where every size is large, as in models."""
    large = np.array([shape.least_size >= 512 for shape in shapes])
    weights: Table = np.interp(np.log(torch_us), np.log([15, 100]), [0.2, 3]) * (1 + large)
    return weights
