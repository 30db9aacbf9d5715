"""Kernel families. A module here that defines a Config with a `family` name is found by itself."""

import importlib
import inspect
import pkgutil

from gemmsmith.protocol.config import Config

FAMILIES: dict[str, type[Config]] = {
    member.family: member
    for module in pkgutil.iter_modules(__path__)
    for _, member in inspect.getmembers(importlib.import_module(f"{__name__}.{module.name}"), inspect.isclass)
    if issubclass(member, Config) and hasattr(member, "family")
}
TENSOR_FAMILIES = frozenset(name for name, member in FAMILIES.items() if member.tensor_cores)
