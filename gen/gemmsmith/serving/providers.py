"""Which kernel, if any, should take a call from torch. `use` and the summary of a workload ask alike."""

import functools
import itertools
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

from gemmsmith.artifact.library import Library
from gemmsmith.artifact.manifest import Manifest, edited_sources
from gemmsmith.artifact.records import FLOAT64_REPAIR
from gemmsmith.protocol.operator import BaseCall, BaseSpec, Shape, on_tensor_cores
from gemmsmith.runtime.code import read_code
from gemmsmith.runtime.regions import Region
from gemmsmith.targets.device import Device

NOT_TUNED, ANOTHER_DEVICE = "not tuned", "tuned on another device"
EDITED, ANOTHER_PRECISION = "edited since it was measured", "tuned at another precision than torch is set to"
LIBRARY_LOSES = "no kernel for any shape is faster here"
SLOW_REPAIR = "its kernels repair in float64, which is slow on this GPU: `gemmsmith upgrade` mends them"

# Another model of GPU must be this alike in size, and the win this large after every known difference is taken off.
LEAST_LIKENESS, FLEET_MARGIN = 0.8, 1.2

Taken = TypeVar("Taken")


class SavedKernel(NamedTuple):
    source: Path  # absolute
    spec: BaseSpec
    regions: tuple[Region, ...]  # in which it beat torch
    code: Callable[[], str]  # its source with the headers, read once

    @classmethod
    def at(cls, source: Path, spec: BaseSpec, regions: tuple[Region, ...]) -> "SavedKernel":
        return cls(source.absolute(), spec, regions, functools.cache(functools.partial(read_code, source.absolute())))

    @property
    def label(self) -> str:
        return f"gemmsmith::{self.source.parent.name}/{self.source.stem}"


@dataclass(frozen=True, eq=False)
class Provider:
    """One winner, or one library."""

    source: Path  # the winner's file, or the library's folder
    specs: tuple[BaseSpec, ...]  # a library may have several
    device: Device
    kernels: tuple[SavedKernel, ...]
    objection: str | None  # why it serves nothing
    torch: str = ""  # the version that it was measured against
    needs_fast_float64: bool = False  # see FLOAT64_REPAIR

    @property
    def spec(self) -> BaseSpec:
        return self.specs[0]

    @property
    def folder(self) -> Path:
        return self.source if self.spec.any_shape else self.source.parent

    @property
    def rank(self) -> tuple[bool, int, float]:
        """Fixed sizes go first, libraries last, and among equals the faster."""
        return self.spec.any_shape, len(self.spec.ranges), -(self.kernels[0].regions[0].speedup or 0)

    def on(self, device: Device) -> "Provider":
        """What it can serve on `device`. Whether a library fits it is for the library to say."""
        if self.needs_fast_float64 and device.arch == self.device.arch and not device.has_fast_float64:
            return replace(self, objection=self.objection or SLOW_REPAIR)
        if self.objection or self.spec.any_shape or (self.device.name, self.device.arch) == (device.name, device.arch):
            return self
        (entry,), ours, theirs = self.kernels, device, self.device
        if ours.kind == "cpu" or ours.arch != theirs.arch or ours.smem_bytes < theirs.smem_bytes:
            return replace(self, objection=ANOTHER_DEVICE)
        likeness = min(ours.units, theirs.units) / max(ours.units, theirs.units)
        tensor_rate = min(1.0, ours.tensor_flops_per_unit_us / theirs.tensor_flops_per_unit_us)
        speedup = (entry.regions[0].speedup or 0) * likeness * tensor_rate
        if likeness < LEAST_LIKENESS or speedup < FLEET_MARGIN:
            return replace(self, objection=ANOTHER_DEVICE)
        # Below the tuned size, the margin is not known.
        bounds = tuple((axis, max(lo, getattr(self.spec.shape, axis)), hi) for axis, lo, hi in entry.regions[0].bounds)
        return replace(self, kernels=(entry._replace(regions=(Region(bounds, speedup),)),))


class Pick(NamedTuple):
    provider: Provider
    kernel: SavedKernel
    shape: Shape
    ratio: float  # to torch, back to back and with the host's share
    extra_us: float = 0.0  # see BaseCall.extra_cost. Only `choose` gives it


def needs_fast_float64(record: Manifest | Library, spec: BaseSpec) -> bool:
    return FLOAT64_REPAIR in record.quirks and record.device.arch == "sm_90a" and spec.dtype in ("float32", "complex64")


def providers_of(folder: Path, manifest: Manifest) -> Iterator[Provider]:
    headers = [name for name in manifest.sources if "/" in name and not name.startswith(("runtime/", "any_shape/"))]
    needed = [*headers, *(role + manifest.device.suffix for role in manifest.kernels)]
    edited = edited_sources(folder, {name: manifest.sources[name] for name in needed})
    for role, winner in manifest.kernels.items():
        source, speed, spec = folder / (role + manifest.device.suffix), winner.speed, manifest.problem.spec(role)
        changed = any(name == source.name or name in headers for name in edited)
        objection = spec.obstacle or ("never measured" if speed is None else EDITED if changed else speed.objection)
        bounds = winner.faster_bounds(spec)
        kernel = SavedKernel.at(source, spec, (Region(bounds, speed.sustained_ratio if speed else None),))
        in_float64 = needs_fast_float64(manifest, spec) and on_tensor_cores(spec, winner.family)
        yield Provider(source, (spec,), manifest.device, (kernel,), objection, manifest.environment.torch, in_float64)


def library_provider(folder: Path, library: Library) -> Provider:
    kernels = tuple(
        SavedKernel.at(folder / member.source, member.spec, wins)
        for member in library.entries
        if (wins := tuple(region for region in member.ordered_regions if region.speedup))
    )
    objection = EDITED if library.edited_sources(folder) else None if kernels else "torch is as fast or faster"
    specs = library.specs
    in_float64 = needs_fast_float64(library, library.spec)
    return Provider(folder, specs, library.device, kernels, objection, library.environment.torch, in_float64)


def another_torch(providers: Iterable[Provider], version: str) -> str | None:
    """What to tell the user if some of these wins were measured against another torch, whose speed may differ."""
    others = {provider.folder: provider.torch for provider in providers if provider.torch not in ("", version)}
    if not others:
        return None
    first, rest = next(iter(others)), f" and {len(others) - 1} more" * (len(others) > 1)
    return (
        f"the winners in {first}{rest} were measured against torch {', '.join(sorted(set(others.values())))},"
        f" and this is torch {version}: `gemmsmith reproduce {shlex.quote(str(first))}` shows whether they still win"
    )


def picks(providers: Iterable[Provider], call: BaseCall, shape: Shape) -> Iterator[Pick | str]:
    """For each provider that computes this shape of the call, its kernel or why it declines."""
    known: dict[str, int] = {}
    for provider in providers:
        if (provider.spec.op, provider.device.kind) != (call.op, call.device):
            continue
        if not (specs := [spec for spec in provider.specs if spec.computes(call, shape)]):
            continue
        if objection := ANOTHER_PRECISION if provider.spec.precision != call.precision else provider.objection:
            yield objection
            continue
        kernels = (kernel for spec in reversed(specs) for kernel in provider.kernels if kernel.spec == spec)
        regions = ((kernel, region) for kernel in kernels for region in kernel.regions)
        if found := next((pair for pair in regions if pair[1].holds(shape, known)), None):
            yield Pick(provider, found[0], shape, found[1].speedup or 1.0)
        else:
            yield LIBRARY_LOSES if provider.spec.any_shape else "not measured to be faster at this size"


def first_that_works(
    providers: Sequence[Provider],
    call: BaseCall,
    shapes: Sequence[Shape],
    attempt: Callable[[Sequence[Pick]], Taken | str],
) -> Taken | str:
    """Attempts kernels for all the shapes, the best first. If none works, gives the main reason."""
    reasons = []
    for chosen in itertools.product(*(picks(providers, call, shape) for shape in shapes)):
        declined = next((one for one in chosen if isinstance(one, str)), None)
        if not isinstance(outcome := declined or attempt(cast(Sequence[Pick], chosen)), str):
            return outcome
        reasons.append(outcome)
    reasons.sort(key=lambda reason: reason == ANOTHER_PRECISION)
    # What was tuned here says more than what was tuned elsewhere.
    return min(reasons, key=lambda reason: reason == ANOTHER_DEVICE, default=call.tuning_obstacle or NOT_TUNED)


def choose(providers: Iterable[Provider], call: BaseCall, device: Device) -> Pick | str:
    """The winner that would take a recorded call, or why it would stay with torch. Of several kernels, the slowest."""

    def attempt(chosen: Sequence[Pick]) -> Pick | str:
        pick = min(chosen, key=lambda pick: pick.ratio)
        cost = call.extra_cost(pick.kernel.spec, pick.provider.device, pick.ratio)
        return cost if isinstance(cost, str) else pick._replace(extra_us=cost)

    here = sorted((provider.on(device) for provider in providers), key=lambda provider: provider.rank)
    return call.obstacle or first_that_works(here, call, call.shapes, attempt)
