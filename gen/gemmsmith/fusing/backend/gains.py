"""Which config a product with a chain gets, and whether that should beat what Inductor would do."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gemmsmith.artifact.library import Library, Member, shape_of
from gemmsmith.fusing.backend.forcing import best_estimate
from gemmsmith.library.space import space_of
from gemmsmith.library.surrogate import features
from gemmsmith.ops.matmul.call import Signature
from gemmsmith.ops.matmul.epilogue import Epilogue
from gemmsmith.ops.matmul.families.wgmma import Wgmma
from gemmsmith.ops.matmul.library.other_sizes import measured
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.ops.matmul.spec import ELEMENT_BYTES, KernelSpec, is_scaled
from gemmsmith.protocol.config import Config
from gemmsmith.runtime.plan import Memo
from gemmsmith.targets.device import Device

NEIGHBOURS = 3
DOUBT = 0.98  # of a speed-up that is only taken from neighbours
STAND_IN = 0.9  # and of one that was measured with another config
LAUNCH_US = 2.0
OF_PEAK = 0.88  # of the memory's speed, which Inductor's kernels reach
# For each output of a multiprocessor: to load an operand as large, and to do without the bare product's TMA stores.
LOADING_IN_BULK_US, LOADING_US, STAGING_US = 1.4e-4, 2.4e-4, 0.8e-4


class Rated(NamedTuple):
    config: Config
    speedup: float  # of the bare product over torch's. 0 if nothing says


class Ratings:
    """What a library's measurements say about its kernels with a chain."""

    def __init__(self, library: Library, device: Device) -> None:
        self.library, self.device, self.configs = library, device, Memo()
        self.outcomes = [one for one in library.held_out if not one.spec]  # not those of x @ x.T

    def rated(self, spec: KernelSpec, shape: Shape) -> Rated | None:
        if not (chosen := self.library.choose(shape)):
            return None
        member, region = chosen
        if (key := (spec, member.source)) not in self.configs:
            self.configs.keep(key, self.config(spec, member))
        is_own = self.configs[key] == spec.config(member.family, member.knobs)
        return Rated(self.configs[key], (region.speedup or self.nearby(shape)) * (1 if is_own else STAND_IN))

    def config(self, spec: KernelSpec, member: Member) -> Config:
        return next(iter(measured(replace(self.library, entries=[member], held_out=()), spec, self.device)))

    @functools.cached_property
    def held_out(self) -> tuple[np.ndarray, np.ndarray]:
        outcomes, space = self.outcomes, space_of(self.library.spec)
        places = features(space, space.measure([shape_of(one.shape, self.library.spec) for one in outcomes]))
        return places, np.array([one.times_us[2] / one.times_us[0] for one in outcomes])

    def nearby(self, shape: Shape) -> float:
        """A region that is not sure to win records no speed-up. The worst of the nearest timed shapes stands in."""
        if len(self.outcomes) < NEIGHBOURS:
            return 0.0
        (places, speedups), space = self.held_out, space_of(self.library.spec)
        distances = np.square(places - features(space, space.measure([shape]))).sum(1)
        return DOUBT * min(1.0, float(speedups[distances.argsort()[:NEIGHBOURS]].min()))


class Product(NamedTuple):
    """One of the graph's that could take a chain."""

    call: Signature
    device: Device
    speedup: float  # that it has without a chain: 1 if it stays with torch
    ratings: Ratings | None

    def rated(self, spec: KernelSpec, shape: Shape) -> Rated | None:
        if self.ratings:
            return self.ratings.rated(spec, shape)
        return Rated(found, 0.0) if (found := best_estimate(spec, self.device)) else None


def torch_us(call: Signature, device: Device) -> float:
    on_tensor_cores = not is_scaled(call.dtype) or call.precision != "full"
    peak = device.tensor_flops_per_unit_us * 2 / ELEMENT_BYTES[call.dtype]
    rate = device.units * (peak if on_tensor_cores else device.ffma_flops_per_unit_us)
    return LAUNCH_US + max(call.flops / rate, call.shape.elements * ELEMENT_BYTES[call.dtype] / device.bytes_per_us)


def epilogue_us(config: Config, spec: KernelSpec, outputs: int, device: Device) -> float:
    """What a chain adds to a product. The tensor cores wait for it, while Inductor's kernel waits only for memory."""
    instructions = spec.epilogue.graph.instructions if spec.epilogue.graph else 0
    bare = replace(spec, epilogue=Epilogue(bias=True))
    in_bulk, bare_in_bulk = (isinstance(config, Wgmma) and config.stores_in_bulk(one) for one in (spec, bare))
    reads = sum(one.axes.endswith("mn") for one in spec.epilogue.operands)
    each_us = reads * (LOADING_IN_BULK_US if in_bulk else LOADING_US) + (bare_in_bulk and not in_bulk) * STAGING_US
    return outputs * (each_us + 2 * instructions / device.ffma_flops_per_unit_us) / device.units


class Readers(NamedTuple):
    """Of a value, outside the group that makes it."""

    kernels: bool  # some need it in memory
    fusible: bool  # Inductor could do some in the kernel that computes it

    @classmethod
    def of(cls, are_kernels: Sequence[bool]) -> "Readers":
        return cls(any(are_kernels), not all(are_kernels))


def saved_passes(sums: Sequence[Readers], result: Readers) -> int:
    """Reads and writes of the result's size. Inductor would write the sums, and read them in a kernel of its own."""
    saved = sum((not (one.kernels or one.fusible)) + (not one.fusible) for one in sums)
    return saved - (not result.kernels) - result.fusible
