"""The winners and libraries that `use` draws on, and which of them each device takes."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from gemmsmith.artifact.finding import tuned_folders
from gemmsmith.artifact.installed import installed_libraries, installed_name
from gemmsmith.artifact.kinds import records_in
from gemmsmith.artifact.library import Library, shipped_libraries
from gemmsmith.artifact.manifest import Manifest
from gemmsmith.protocol.operator import BaseCall
from gemmsmith.serving.providers import ANOTHER_DEVICE, Provider, library_provider, providers_of
from gemmsmith.targets.device import Device


class KernelsForDevice:
    """All providers as they stand on one device, the best first."""

    def __init__(self, device: Device, winners: list[Provider], libraries: list[Provider]) -> None:
        self.device, self.libraries, self.providers = device, libraries, [*winners, *libraries]
        self.by_group: dict[Hashable, list[Provider]] = defaultdict(list)
        for provider in sorted(winners, key=lambda provider: provider.rank):
            self.by_group[provider.spec.group].append(provider)
        self.for_all = [*self.by_group.pop(None, []), *libraries]

    def providers_for(self, call: BaseCall) -> list[Provider]:
        return self.by_group.get(call.group, []) + self.for_all


class Catalogue:
    def __init__(self, roots: Iterable[Path], shipped: bool, arithmetic: str | None = "float32") -> None:
        """Of the shipped libraries it reads those of one arithmetic, or with None all. `shipped_for` has the others."""
        self.only = arithmetic if shipped else None
        self.winners: list[Provider] = []
        self.manifests: dict[Path, Manifest] = {}
        self.libraries: dict[Path, Library] = {}
        for root in tuned_folders(*roots):
            for folder, record in records_in(root).items():
                if isinstance(record, Library):
                    self.libraries[folder] = record
                elif isinstance(record, Manifest):
                    self.manifests[folder] = record
                    self.winners += providers_of(folder, record)
        self.installed, self.unusable = installed_libraries() if shipped else ({}, {})
        self.shipped = self.installed | shipped_libraries(arithmetic) if shipped else {}  # all that need no argument
        self.libraries |= self.shipped
        self.library_providers = [library_provider(folder, library) for folder, library in self.libraries.items()]

    @property
    def providers(self) -> list[Provider]:
        return [*self.winners, *self.library_providers]

    def kernels_for(self, device: Device) -> KernelsForDevice:
        fitting = {folder for folder, library in self.libraries.items() if library.fits(device)}
        fitting -= self.overruled(fitting, device)
        libraries = [
            provider.on(device) if provider.folder in fitting else replace(provider, objection=ANOTHER_DEVICE)
            for provider in self.library_providers
        ]
        return KernelsForDevice(device, list(self.winners_on(device)), libraries)

    def overruled(self, fitting: set[Path], device: Device) -> set[Path]:
        """A model with an installed library of its own keeps its bits when another model's joins it in the cache."""
        own = {installed_name(library.spec, library.device) for library in self.installed.values()}
        names = {
            folder: installed_name(self.installed[folder].spec, device) for folder in fitting & self.installed.keys()
        }
        return {
            folder
            for folder, name in names.items()
            if name in own and self.installed[folder].device.name != device.name
        }

    def shipped_for(self, arithmetic: str, device: Device) -> list[Provider]:
        """The libraries of another arithmetic, so that a program reads only those that it runs."""
        found = {} if self.only in (None, arithmetic) else shipped_libraries(arithmetic)
        return [library_provider(folder, one).on(device) for folder, one in found.items() if one.fits(device)]

    def winners_on(self, device: Device) -> Iterator[Provider]:
        """What was measured on this very model has the last word, also where it lost."""
        own = {provider.spec for provider in self.winners if provider.device.name == device.name}
        for provider in self.winners:
            overruled = provider.device.name != device.name and provider.spec in own
            yield replace(provider, objection=ANOTHER_DEVICE) if overruled else provider.on(device)
