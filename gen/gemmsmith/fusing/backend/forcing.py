"""Kernels for the calls at which none was measured to beat torch."""

import functools
import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from gemmsmith.artifact.library import Area, Library
from gemmsmith.codegen.render import kernel_source
from gemmsmith.errors import InputError
from gemmsmith.ops.matmul.call import Signature
from gemmsmith.ops.matmul.epilogue import Epilogue
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.config import Config
from gemmsmith.protocol.operator import BaseCall, BaseSpec, operator_named, ranked_configs
from gemmsmith.runtime.regions import Region
from gemmsmith.serving.providers import Provider, SavedKernel, library_provider
from gemmsmith.targets.device import Device

COMMAND = 'torch.compile(backend="gemmsmith")'
AT_ANY_COST = math.inf  # as a region's speed-up

_everywhere: dict[tuple[Path, int], tuple[Library, Provider]] = {}


def providers(call: BaseCall, libraries: Mapping[Path, Library], device: Device) -> Iterator[Provider]:
    """A library's best for the shape, or else the cost model's pick for all shapes."""
    for folder, library in libraries.items():
        if (key := (folder, id(library))) not in _everywhere:
            won = [replace(x, regions=[Area(one.bounds, AT_ANY_COST) for one in x.regions]) for x in library.entries]
            _everywhere[key] = library, library_provider(folder, replace(library, entries=won))
        yield _everywhere[key][1]
    if not any(x.spec.op == call.op and kind_of(x.spec) == kind_of(call) for x in libraries.values()):
        specs = (spec for spec in specs_for(call) if any(spec.computes(call, shape) for shape in call.shapes))
        yield from (one for spec in specs if (one := estimated(spec, device)))


def kind_of(work: BaseSpec | BaseCall) -> tuple[str, str]:
    return work.dtype, work.precision


def specs_for(call: BaseCall) -> list[BaseSpec]:
    if call.obstacle:
        return []
    if isinstance(call, Signature):
        return [KernelSpec.for_any_shape(call.dtype, call.precision, Epilogue(bias=True))]
    return list(operator_named(call.op).part("space").specs(call.dtype, call.device))


@functools.cache
def best_estimate(spec: BaseSpec, device: Device) -> Config | None:
    try:
        return next(iter(ranked_configs(spec, device)))
    except InputError:
        return None


@functools.cache
def estimated(spec: BaseSpec, device: Device) -> Provider | None:
    if not (config := best_estimate(spec, device)):
        return None
    kernel = rendered(spec, spec, config, device, (Region((), AT_ANY_COST),))
    return Provider(kernel.source.parent, (spec,), device, (kernel,), None)


def rendered(
    spec: BaseSpec, seen_as: BaseSpec, config: Config, device: Device, regions: tuple[Region, ...]
) -> SavedKernel:
    """A kernel that is in no folder. Its path only names it."""
    digest = hashlib.sha256(repr((spec, config, device.arch)).encode()).hexdigest()[:16]
    path = Path("compiled", f"{spec.op}_{config.family}_{digest}")
    return SavedKernel(path, seen_as, regions, functools.partial(source, spec, config, device))


@functools.lru_cache(maxsize=256)
def source(spec: BaseSpec, config: Config, device: Device) -> str:
    return kernel_source(spec, config, device, COMMAND)
