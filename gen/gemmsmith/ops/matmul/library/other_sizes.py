"""The kernels that a module carries for the sizes that it was not tuned for."""

import functools
import itertools
from typing import NamedTuple

from gemmsmith.artifact.library import Library, shipped_libraries
from gemmsmith.library import regions
from gemmsmith.library.candidates import estimates_us, regrets
from gemmsmith.library.folder import kernel_names
from gemmsmith.ops.matmul.families import FAMILIES
from gemmsmith.ops.matmul.library.space import Space
from gemmsmith.ops.matmul.library.spread import spread
from gemmsmith.ops.matmul.spec import KernelSpec, carried_specs
from gemmsmith.protocol.config import Config
from gemmsmith.protocol.operator import arithmetic_name, ranked_configs
from gemmsmith.runtime.regions import Region
from gemmsmith.targets.device import Device

ROUNDS = ((32, 14), (120, 7))  # the cost model is slow: ever more shapes choose ever fewer configs
FITTING_SHAPES, MOST_REGIONS = 700, 40


class OtherSizesKernel(NamedTuple):
    name: str
    spec: KernelSpec
    config: Config
    regions: tuple[Region, ...]


def other_sizes(device: Device, forward: KernelSpec) -> tuple[OtherSizesKernel, ...]:
    """In the order for `select`, where each spec's last takes all that is left. A CPU has only its general kernel."""
    specs = {} if device.kind == "cpu" else carried_specs(forward)
    return tuple(one for prefix, spec in specs.items() for one in covering(device, spec, prefix))


@functools.cache
def covering(device: Device, spec: KernelSpec, prefix: str) -> tuple[OtherSizesKernel, ...]:
    fitting = (
        library
        for library in shipped_libraries(arithmetic_name(spec.dtype, spec.precision)).values()
        if device.keeps_up_with(library.device)
        and isinstance(library.spec, KernelSpec)
        and (library.spec.formats, library.spec.precision) == (spec.formats, spec.precision)
    )
    library = next(fitting, None)
    won = measured(library, spec, device) if library else estimated(spec, device)
    *others, last = sorted(won, key=lambda config: len(won[config]))
    areas = {config: tuple(won[config]) for config in others} | {last: (Region(),)}
    names = kernel_names(list(areas), prefix)
    return tuple(OtherSizesKernel(name, spec, config, areas[config]) for config, name in names.items())


def measured(library: Library, spec: KernelSpec, device: Device) -> dict[Config, list[Region]]:
    """The library's own regions. An epilogue may rule out one of its configs, and the most similar one stands in."""
    won: dict[Config, list[Region]] = {}
    for member in (member for member in library.entries if member.regions and member.spec == library.spec):
        family = FAMILIES[member.family]
        config = family(**member.knobs)
        if any(config.violations(spec.real, device)):
            config = min(family.legal(spec.real, device), key=functools.partial(unlikeness, config))
        won.setdefault(config, []).extend(area.whole for area in member.regions)
    return won


def unlikeness(one: Config, other: Config) -> tuple[int, int]:
    coarse = sum(ours != theirs for ours, theirs in zip(one.outline, other.outline, strict=True))
    return coarse, sum(getattr(one, name) != getattr(other, name) for name in one.choices())


def estimated(spec: KernelSpec, device: Device) -> dict[Config, list[Region]]:
    fit = (shape for shape in spread(0) if shape.elements * spec.element_bytes < device.memory_bytes)
    shapes = list(itertools.islice((shape for shape in fit if shape.elements > 1 << 17), FITTING_SHAPES))
    outlines = {config.outline: config for config in reversed(ranked_configs(spec, device))}  # the best of each
    configs = list(outlines.values())
    for count, kept in ROUNDS:
        costs = regrets(estimates_us(spec, device, configs, shapes[:count]))
        configs = [configs[index] for index in regions.cover(costs, kept)]
    costs = regrets(estimates_us(spec, device, configs, shapes))
    won: dict[Config, list[Region]] = {}
    for bounds, rows in regions.grow(Space.measures, Space(spec).measure(shapes), costs, MOST_REGIONS, 4, 0.2):
        won.setdefault(configs[costs[:, rows].sum(1).argmin()], []).append(Region(bounds))
    return won
