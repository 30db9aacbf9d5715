"""The winners and libraries that `use` draws on, and which of them each device takes."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from gemmsmith.artifact.finding import tuned_folders
from gemmsmith.artifact.kinds import records_in
from gemmsmith.artifact.library import Library, shipped_libraries
from gemmsmith.artifact.manifest import Manifest
from gemmsmith.protocol.operator import BaseCall
from gemmsmith.serving.offers import ANOTHER_DEVICE, Offer, library_offer, offers_of
from gemmsmith.targets.device import Device


class KernelsForDevice:
    """All offers as they stand on one device, the best first."""

    def __init__(self, device: Device, winners: list[Offer], libraries: list[Offer]) -> None:
        self.device, self.libraries, self.offers = device, libraries, [*winners, *libraries]
        self.by_group: dict[Hashable, list[Offer]] = defaultdict(list)
        for offer in sorted(winners, key=lambda offer: offer.rank):
            self.by_group[offer.spec.group].append(offer)
        self.for_all = [*self.by_group.pop(None, []), *libraries]

    def offers_for(self, call: BaseCall) -> list[Offer]:
        return self.by_group.get(call.group, []) + self.for_all


class Catalogue:
    def __init__(self, roots: Iterable[Path], shipped: bool) -> None:
        self.winners: list[Offer] = []
        self.manifests: dict[Path, Manifest] = {}
        self.libraries: dict[Path, Library] = {}
        for root in tuned_folders(*roots):
            for folder, record in records_in(root).items():
                if isinstance(record, Library):
                    self.libraries[folder] = record
                elif isinstance(record, Manifest):
                    self.manifests[folder] = record
                    self.winners += offers_of(folder, record)
        self.shipped = shipped_libraries() if shipped else {}
        self.libraries |= self.shipped
        self.library_offers = [library_offer(folder, library) for folder, library in self.libraries.items()]

    @property
    def offers(self) -> list[Offer]:
        return [*self.winners, *self.library_offers]

    def kernels_for(self, device: Device) -> KernelsForDevice:
        libraries = [
            offer.on(device) if self.libraries[offer.folder].fits(device) else replace(offer, objection=ANOTHER_DEVICE)
            for offer in self.library_offers
        ]
        return KernelsForDevice(device, list(self.winners_on(device)), libraries)

    def winners_on(self, device: Device) -> Iterator[Offer]:
        """What was measured on this very model has the last word, also where it lost."""
        own = {offer.spec for offer in self.winners if offer.device.name == device.name}
        for offer in self.winners:
            overruled = offer.device.name != device.name and offer.spec in own
            yield replace(offer, objection=ANOTHER_DEVICE) if overruled else offer.on(device)
