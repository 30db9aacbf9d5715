"""The library that a search starts from."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from gemmsmith.artifact.library import Library, Member, read_library, shipped_libraries
from gemmsmith.artifact.sources import recorded_config
from gemmsmith.errors import InputError
from gemmsmith.protocol.config import Config
from gemmsmith.protocol.operator import BaseSpec, Shape
from gemmsmith.targets.device import Device


class Earlier:
    """The one in `folder`, or else a shipped one, if it has kernels for this spec and fits this device."""

    def __init__(self, folder: Path, spec: BaseSpec, device: Device) -> None:
        self.spec, self.device = spec, device
        fitting = (x for x in libraries(folder) if x.fits(device) and spec in x.specs)
        self.library = next(fitting, None)
        members = [member for member in self.library.entries if member.spec == spec] if self.library else []
        self.configs = {member.name: config for member in members if (config := self.config_of(member))}

    def config_of(self, member: Member) -> Config | None:
        """None if it is no longer allowed."""
        config = recorded_config(self.spec, member.family, member.knobs, self.device)
        return None if isinstance(config, str) or any(config.violations(self.spec.real, self.device)) else config

    def choose(self, shape: Shape) -> tuple[Config | None, bool]:
        """Its config for the shape, and whether `use` served it."""
        choice = self.library.choose(shape, self.spec) if self.library else None
        return (self.configs.get(choice[0].name), choice[1].speedup is not None) if choice else (None, False)


def libraries(folder: Path) -> Iterator[Library]:
    with contextlib.suppress(InputError):  # there is none, or --force replaces a damaged one
        yield read_library(folder)
    yield from shipped_libraries().values()
