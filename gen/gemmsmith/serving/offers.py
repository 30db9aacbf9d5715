"""Which kernel, if any, should take a product from torch. `use` and the summary of a workload ask alike."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, cast

from gemmsmith.artifact.library import Library
from gemmsmith.artifact.manifest import Manifest, edited_sources
from gemmsmith.ops.matmul.runtime.selector import Entry, Kernel, Shape, select
from gemmsmith.ops.matmul.spec import ELEMENT_BYTES, KernelSpec, is_scaled
from gemmsmith.runtime.regions import Region
from gemmsmith.serving.workload import SCALED_OR_ADDED, Signature
from gemmsmith.targets.device import Device

NOT_TUNED, ANOTHER_DEVICE = "not tuned", "tuned on another device"
EDITED, ANOTHER_PRECISION = "edited since it was measured", "tuned at another precision than torch is set to"
STRIDED, UNALIGNED = "an operand is strided or broadcast", "an operand is not aligned to 16 bytes"
LAZY_SIGN = "an operand is lazily negated or conjugated"
LIBRARY_LOSES = "no kernel for any shape is faster here"
NOT_AN_OPERATOR = "torch has no operator in these formats: only its module runs it"
SLOW_REPAIR = "its kernels repair in float64, which is slow on this GPU: `gemmsmith upgrade` mends them"

# Another model of GPU must be this alike in size, and the win this large after every known difference is taken off.
LEAST_LIKENESS, FLEET_MARGIN = 0.8, 1.2

PASS_US = 6.0  # what a further operator of torch's costs the host
SURE = 1.5  # a gain is sure if it is this many times the estimated cost


@dataclass(frozen=True, eq=False)
class Offer:
    """One winner, or one library."""

    source: Path  # the winner's file, or the library's folder
    spec: KernelSpec
    device: Device
    entries: tuple[Entry, ...]  # each named by the path of its source
    objection: str | None  # why it serves nothing
    torch: str = ""  # the version that it was measured against
    needs_fast_float64: bool = False  # it repairs in float64 on any GPU, as format 2 did for sm_90a

    @property
    def folder(self) -> Path:
        return self.source if self.spec.any_shape else self.source.parent

    @property
    def rank(self) -> tuple[int, float]:
        """Fixed sizes go first, libraries last, and among equals the faster."""
        return len(self.spec.ranges), -(self.entries[0].regions[0].speedup or 0)

    def computes(self, product: Signature, shape: Shape) -> bool:
        spec = self.spec
        if spec.result.triangular or (spec.result.structure == "symmetric" and not product.symmetric):
            return False
        if (spec.formats, self.device.kind) != (product.formats, product.device) or spec.epilogue.graph:
            return False
        if spec.any_shape:
            return spec.epilogue.bias or not product.bias
        return (
            self.entries[0].kernel.computes(shape, product.formats)
            # A single line is the same memory in both layouts.
            and (spec.a.transposed == product.transpose_a or 1 in (product.m, product.k))
            and (spec.b.transposed == product.transpose_b or 1 in (product.k, product.n))
            and spec.epilogue.bias == product.bias
        )

    def on(self, device: Device) -> "Offer":
        """What it has to offer on `device`. Whether a library fits it is for the library to say."""
        if self.needs_fast_float64 and device.arch == self.device.arch and not device.has_fast_float64:
            return replace(self, objection=self.objection or SLOW_REPAIR)
        if self.objection or self.spec.any_shape or (self.device.name, self.device.arch) == (device.name, device.arch):
            return self
        (entry,), ours, theirs = self.entries, device, self.device
        if ours.kind == "cpu" or ours.arch != theirs.arch or ours.smem_bytes < theirs.smem_bytes:
            return replace(self, objection=ANOTHER_DEVICE)
        likeness = min(ours.units, theirs.units) / max(ours.units, theirs.units)
        tensor_rate = min(1.0, ours.tensor_flops_per_unit_us / theirs.tensor_flops_per_unit_us)
        speedup = (entry.regions[0].speedup or 0) * likeness * tensor_rate
        if likeness < LEAST_LIKENESS or speedup < FLEET_MARGIN:
            return replace(self, objection=ANOTHER_DEVICE)
        # Below the tuned size, the margin is not known.
        bounds = tuple((axis, max(lo, getattr(self.spec.shape, axis)), hi) for axis, lo, hi in entry.regions[0].bounds)
        return replace(self, entries=(entry._replace(regions=(Region(bounds, speedup),)),))


class Copy(NamedTuple):
    """Of an operand that torch reads in place, and a kernel cannot."""

    elements: int
    cause: str


class Pick(NamedTuple):
    offer: Offer
    source: str
    kernel: Kernel  # a winner's holds no code
    ratio: float  # to torch, back to back and with the host's share

    def passes_us(self, product: Signature, copies: Sequence[Copy]) -> float:
        """The estimated cost of copies before the kernel, and of alpha and the addend after it."""
        passes, outputs = len(copies) + product.scaled + product.addend, product.batch * product.m * product.n
        moved = 2 * sum(copy.elements for copy in copies) + (2 * product.scaled + 3 * product.addend) * outputs
        return passes * PASS_US + moved * ELEMENT_BYTES[product.dtype] / self.offer.device.bytes_per_us

    def objection_to_passes(self, product: Signature, copies: Sequence[Copy]) -> str | None:
        """They must leave a sure gain."""
        if not (cost_us := self.passes_us(product, copies)):
            return None
        device = self.offer.device
        on_tensor_cores = not is_scaled(product.dtype) or product.precision != "full"
        peak = device.tensor_flops_per_unit_us if on_tensor_cores else device.ffma_flops_per_unit_us
        if product.flops / (device.units * peak) * (1 - 1 / self.ratio) > SURE * cost_us:  # torch is never that quick
            return None
        return max(copies).cause if copies else SCALED_OR_ADDED


def always_repairs_in_float64(record: Manifest | Library, spec: KernelSpec) -> bool:
    return record.format == 2 and record.device.arch == "sm_90a" and spec.scaled


def offers_of(folder: Path, manifest: Manifest) -> Iterator[Offer]:
    headers = [name for name in manifest.sources if name.startswith("include/")]
    needed = [*headers, *(role + manifest.device.suffix for role in manifest.kernels)]
    edited = edited_sources(folder, {name: manifest.sources[name] for name in needed})
    for role, winner in manifest.kernels.items():
        source, speed, spec = folder / (role + manifest.device.suffix), winner.speed, manifest.problem.spec(role)
        changed = any(name == source.name or name in headers for name in edited)
        objection = "never measured" if speed is None else EDITED if changed else speed.objection
        objection = NOT_AN_OPERATOR if spec.mixed and spec.scaled else objection
        sizes = winner.faster_sizes
        bounds = tuple((axis, min(sizes, default=1), max(sizes, default=0)) for axis in spec.ranges)
        region = Region(bounds, speed.sustained_ratio if speed else None)
        entry = Entry(str(source), spec.kernel(""), manifest.device.arch, (region,))
        in_float64 = always_repairs_in_float64(manifest, spec) and winner.family in ("wgmma", "mma")
        yield Offer(source, spec, manifest.device, (entry,), objection, manifest.environment.torch, in_float64)


def library_offer(folder: Path, library: Library) -> Offer:
    edited = bool(library.edited_sources(folder))
    entries = [
        entry._replace(name=str(folder / member.source), regions=wins)
        for member, entry in zip(library.entries, library.selector_entries(None if edited else folder), strict=True)
        if (wins := tuple(region for region in entry.regions if region.speedup))
    ]
    objection = EDITED if edited else None if entries else "torch is as fast or faster"
    in_float64 = always_repairs_in_float64(library, library.spec)
    return Offer(folder, library.spec, library.device, tuple(entries), objection, library.environment.torch, in_float64)


def another_torch(offers: Iterable[Offer], version: str) -> str | None:
    """What to tell the user if some of these wins were measured against another torch, whose speed may differ."""
    others = {offer.folder: offer.torch for offer in offers if offer.torch not in ("", version)}
    if not others:
        return None
    first, rest = next(iter(others)), f" and {len(others) - 1} more" * (len(others) > 1)
    return (
        f"the winners in {first}{rest} were measured against torch {', '.join(sorted(set(others.values())))},"
        f" and this is torch {version}: `gemmsmith reproduce {shlex.quote(str(first))}` shows whether they still win"
    )


class Measures:
    """Stands for a Shape, and works out each measure once: a library's regions ask for them a hundred times."""

    def __init__(self, shape: Shape) -> None:
        self.__dict__.update(shape._asdict(), shape=shape)

    def __getattr__(self, name: str) -> int:
        return self.__dict__.setdefault(name, getattr(self.shape, name))  # type: ignore[no-any-return]


def picks(offers: Iterable[Offer], product: Signature, shape: Shape) -> Iterator[Pick | str]:
    """For each offer that computes the product, its kernel or why it declines."""
    for offer in offers:
        if not offer.computes(product, shape):
            continue
        if offer.spec.precision != product.precision:
            yield ANOTHER_PRECISION
        elif offer.objection:
            yield offer.objection
        elif choice := select(offer.entries, cast(Shape, Measures(shape)), product.formats, offer.device.arch):
            yield Pick(offer, choice.entry.name, choice.kernel, choice.region.speedup or 1.0)
        else:
            yield LIBRARY_LOSES if offer.spec.any_shape else "not measured to be faster at this size"


def main_reason(reasons: list[str]) -> str:
    """What was tuned here says more than what was tuned elsewhere."""
    return min(reasons, key=lambda reason: reason == ANOTHER_DEVICE, default=NOT_TUNED)


def recorded_copies(product: Signature) -> list[Copy]:
    """The most that a winner needs: a recording does not say which operand is padded."""
    elements = {"a": product.shape.a_elements, "b": product.shape.b_elements, "bias": product.n}
    causes = dict.fromkeys(("a", "b") * product.padded, STRIDED) | dict.fromkeys(product.unaligned, UNALIGNED)
    return [Copy(count, causes[name]) for name, count in elements.items() if name in causes]


def choose(offers: Iterable[Offer], product: Signature, device: Device) -> Pick | str:
    """The winner that would take a recorded product, or why it would stay with torch."""
    if product.obstacle:
        return product.obstacle
    reasons, shape = [], product.shape
    for pick in picks(sorted((offer.on(device) for offer in offers), key=lambda offer: offer.rank), product, shape):
        reason = pick if isinstance(pick, str) else pick.objection_to_passes(product, recorded_copies(product))
        if not reason:
            return pick
        reasons.append(reason)
    return main_reason(reasons)
