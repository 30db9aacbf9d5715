"""Which winner, if any, should take a product from torch. `use` and the summary of a workload ask alike."""

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gemmsmith.artifact.manifest import Manifest
from gemmsmith.serving.workload import Signature
from gemmsmith.spec.kernel import KernelSpec
from gemmsmith.targets.device import Device


@dataclass(frozen=True)
class Offer:
    """One kernel of one folder."""

    source: Path
    spec: KernelSpec
    device: Device
    ratio: float  # to torch, back to back and with the host's share
    faster_sizes: tuple[int, ...]
    objection: str | None  # why it serves nothing
    torch: str = ""  # the version that it was measured against

    def computes(self, product: Signature) -> bool:
        spec = self.spec
        return (
            (spec.shape.batch, spec.shape.n, spec.dtype, self.device.kind)
            == (product.batch, product.n, product.dtype, product.device)
            and (not spec.m.fixed or spec.shape.m == product.m)
            and (not spec.k.fixed or spec.shape.k == product.k)
            # A single line is the same memory in both layouts.
            and (spec.shape.transpose_a == product.transpose_a or 1 in (product.m, product.k))
            and (spec.shape.transpose_b == product.transpose_b or 1 in (product.k, product.n))
            and spec.epilogue.bias == (product.operator == "addmm")
            and not (spec.epilogue.activation or spec.shape.shared_a or spec.shape.shared_b)
        )

    def objection_to(self, product: Signature, device_name: str) -> str | None:
        if self.spec.precision != product.precision:
            return "tuned at another precision than torch is set to"
        if self.objection:
            return self.objection
        if self.device.name != device_name:
            return "tuned on another device"
        for axis in self.spec.ranges:
            size = getattr(product, axis)
            if not min(self.faster_sizes, default=size + 1) <= size <= max(self.faster_sizes):
                return "not measured to be faster at this size"
        return None


def offers_of(folder: Path, manifest: Manifest) -> Iterator[Offer]:
    edited = manifest.edited_sources(folder)
    for role, winner in manifest.kernels.items():
        source, speed, objection = folder / (role + manifest.device.suffix), winner.speed, None
        if speed is None:
            objection = "never measured"
        elif source.name in edited:
            objection = "edited since it was measured"
        else:
            objection = speed.objection
        ratio = speed.sustained_ratio if speed else 1.0
        spec, torch = manifest.problem.spec(role), manifest.environment.torch
        yield Offer(source, spec, manifest.device, ratio, winner.faster_sizes, objection, torch)


def another_torch(offers: Iterable[Offer], version: str) -> str | None:
    """What to tell the user if some of these wins were measured against another torch, whose speed may differ."""
    others = {offer.source.parent: offer.torch for offer in offers if offer.torch not in ("", version)}
    if not others:
        return None
    first, rest = next(iter(others)), f" and {len(others) - 1} more" * (len(others) > 1)
    return (
        f"the winners in {first}{rest} were measured against torch {', '.join(sorted(set(others.values())))},"
        f" and this is torch {version}: `gemmsmith reproduce {shlex.quote(str(first))}` shows whether they still win"
    )


def choose(offers: Iterable[Offer], product: Signature, device_name: str) -> Offer | str:
    """The offer that takes the product, or why it stays with torch."""
    if product.obstacle:
        return product.obstacle
    objections = {offer: offer.objection_to(product, device_name) for offer in offers if offer.computes(product)}
    if willing := [offer for offer, objection in objections.items() if objection is None]:
        return max(willing, key=lambda offer: (not offer.spec.ranges, offer.ratio))
    return next(filter(None, objections.values()), "not tuned")
