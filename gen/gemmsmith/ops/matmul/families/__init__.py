"""Kernel families. A module here that defines a Config with a `family` name is found by itself."""

import importlib
import inspect
import pkgutil

from gemmsmith.errors import InputError
from gemmsmith.ops.matmul.problem import arithmetic_name, check_choice
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.config import Config
from gemmsmith.targets.device import Device

FAMILIES: dict[str, type[Config]] = {
    member.family: member
    for module in pkgutil.iter_modules(__path__)
    for _, member in inspect.getmembers(importlib.import_module(f"{__name__}.{module.name}"), inspect.isclass)
    if issubclass(member, Config) and hasattr(member, "family")
}
TENSOR_FAMILIES = frozenset(name for name, member in FAMILIES.items() if member.tensor_cores)


def ranked_configs(spec: KernelSpec, device: Device, family: str | None = None) -> dict[Config, float]:
    """Every legal config with its estimate, the cost model's best first."""
    if family is not None:
        check_choice("family", family, FAMILIES)
    estimates = {
        config: config.estimate_us(spec.real, device)
        for name, member in FAMILIES.items()
        if family in (None, name)
        for config in member.legal(spec.real, device)
    }
    if not estimates:
        kind = arithmetic_name(spec.arithmetic, spec.precision)
        raise InputError(f"no {family or device.kind} kernel can run {spec} in {kind} on {device.name}")
    return dict(sorted(estimates.items(), key=lambda item: (item[1], item[0].off_defaults)))


def general_config(device: Device) -> Config:
    """The defaults of the portable family, which with run-time sizes make the general kernel."""
    return FAMILIES["cpu" if device.kind == "cpu" else "simt"]()
