"""What a call that stays with torch could gain."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gemmsmith.artifact.library import shipped_libraries
from gemmsmith.errors import InputError
from gemmsmith.protocol.operator import BaseCall
from gemmsmith.serving.providers import Pick, Provider, first_that_works, library_provider
from gemmsmith.targets.device import Device

LAUNCH_US = 5.0  # no call of ours is shorter on a GPU


class Prospect(NamedTuple):
    least_us: float | None = None  # what a kernel needs at this GPU's peak rates
    shipped_gain: float | None = None  # what a shipped library was measured to gain at such sizes
    shipped_on: str | None = None  # and on which GPU


@functools.cache
def shipped_providers() -> list[Provider]:
    return [library_provider(folder, library) for folder, library in shipped_libraries().items()]


def least_us(call: BaseCall, device: Device) -> float | None:
    """None on a CPU, whose rates are not known, and where no kernel could run."""
    try:
        (problem := call.problem()).check_device(device)
    except InputError:
        return None
    if device.kind == "cpu":
        return None
    spec = problem.spec("forward")
    traffic_bytes = spec.element_bytes * sum(shape.elements for shape in call.shapes)
    arithmetic_us = call.flops / (device.units * device.best_flops_per_unit_us(spec.passes))
    return float(LAUNCH_US + max(arithmetic_us, traffic_bytes / device.bytes_per_us))


def prospect_of(call: BaseCall, device: Device) -> Prospect:
    def slowest(chosen: Sequence[Pick]) -> Pick:
        return min(chosen, key=lambda pick: pick.ratio)

    changes: dict[str, Any] = {"device": "cuda"}
    pick = first_that_works(shipped_providers(), replace(call, **changes), call.shapes, slowest)
    shipped = () if isinstance(pick, str) else (pick.ratio, pick.provider.device.name)
    return Prospect(least_us(call, device), *shipped)
