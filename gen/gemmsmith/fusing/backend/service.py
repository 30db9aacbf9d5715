"""Defines the operators that compiled graphs call, and serves them as `use` serves torch's."""

import contextlib
import copy
import functools
import hashlib
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._inductor import lowering

from gemmsmith.artifact.library import Library
from gemmsmith.artifact.manifest import MANIFEST
from gemmsmith.fusing.backend import forcing, joining
from gemmsmith.fusing.backend.building import Builders
from gemmsmith.fusing.backend.fused import PAIR, FusedCall, FusedSite, Jobs
from gemmsmith.fusing.backend.grouped import GroupedSite
from gemmsmith.fusing.backend.own import OwnSite, as_for_torchs
from gemmsmith.protocol.operator import BaseCall, operators
from gemmsmith.runtime.cache import cached_library
from gemmsmith.runtime.compiling import Aside
from gemmsmith.runtime.native_build import hidden_from_dynamo
from gemmsmith.runtime.toolchain import find_compiler
from gemmsmith.serving import builds
from gemmsmith.serving.catalogue import Catalogue
from gemmsmith.serving.intercept import new_library
from gemmsmith.serving.native import hook_recipe, native_hook
from gemmsmith.serving.providers import Pick, Provider
from gemmsmith.serving.server import Server
from gemmsmith.serving.sites import BaseSite, sites_of
from gemmsmith.serving.stats import Stats
from gemmsmith.serving.using import MAKE_ONE, SLOWER, warn_once
from gemmsmith.targets import probe

DEVICE_TYPES = ("cpu", "cuda")

services: dict[str, "Service"] = {}  # by namespace. Their operators last as long as the process


class Settings(NamedTuple):
    force: bool = False
    tuned: Path | None = None


@functools.cache
def service_for(settings: Settings) -> "Service":
    """The namespace is the same in every process, since Inductor's caches hold code that names it."""
    catalogue = Catalogue([settings.tuned] if settings.tuned else [], shipped=True, arithmetic=None)
    manifests = [(folder / MANIFEST).read_bytes() for folder in catalogue.manifests | catalogue.libraries]
    facts = settings.force, manifests, [(one.source, one.objection) for one in catalogue.providers]
    namespace = f"gemmsmith_{hashlib.sha256(repr(facts).encode()).hexdigest()[:8]}"
    if namespace not in services:
        services[namespace] = Service(catalogue, settings.force, namespace)
    return services[namespace]


forget_folders = service_for.cache_clear


def has_mirror(site: BaseSite) -> bool:
    """Whether an operator of Inductor's graphs could be this one."""
    return not (site.composite or site.aten._schema.is_mutable)


def without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """A graph has its casts written out, yet backward() may be called under autocast."""

    def call(*arguments: Any, **options: Any) -> Any:
        with torch._C._DisableAutocast():
            return function(*arguments, **options)

    return call


class Service(Server):
    """Calls run in Python until the hook has been compiled, which nothing waits for."""

    def __init__(self, catalogue: Catalogue, force: bool, namespace: str) -> None:
        super().__init__(catalogue, Stats(hooked=True))
        self.force, self.namespace = force, namespace
        self.library = new_library("FRAGMENT", namespace)
        self.builders = Builders()
        self.unhooked: list[tuple[Any, BaseSite]] = []
        self.hook_builder: threading.Thread | None = None
        self.sites = {site.aten: site for op in operators() for site in sites_of(op) if has_mirror(site)}
        self.mirrors = {aten: self.define_mirror(site) for aten, site in self.sites.items()}
        self.fused = self.define_own(FusedSite(namespace)).aten
        self.joined = {kind.torchs: self.define_own(kind(namespace)) for kind in joining.SITES}
        self.grouped = self.define_own(GroupedSite(namespace))
        self.sites[self.grouped.aten], self.mirrors[self.grouped.aten] = self.grouped, self.grouped.aten

    def define_mirror(self, site: BaseSite) -> Any:
        aten, name = site.aten, site.overload.strip("_").replace(".", "_")
        self.declare(name, str(aten._schema), aten)
        self.library.impl(name, "Autograd", torch.library.fallthrough_kernel, False)
        return self.implement(name, site, aten, aten, as_for_torchs(aten))

    def define_own(self, site: OwnSite) -> OwnSite:
        self.declare(site.overload, site.schema, site.torchs)
        site.register_gradients(self.library)
        self.implement(site.overload, site, site.by_torch, site.fake, site.constrain)
        return site

    def declare(self, name: str, schema: str, like: Any) -> None:
        random = [tag for tag in getattr(like, "tags", ()) if tag == torch.Tag.nondeterministic_seeded]
        self.library.define(name + schema[schema.index("(") :], "", random)

    def implement(self, name: str, site: BaseSite, by_torch: Any, fake: Any, constraint: Callable[..., Any]) -> Any:
        @hidden_from_dynamo
        @without_autocast
        def kernel(*arguments: Any, **options: Any) -> Any:
            if self.unhooked:
                self.hook_if_built()
            x, otherwise = site.bind(arguments, options), functools.partial(by_torch, *arguments, **options)
            call = site.describe(x, x[0].device.type)
            return self.serve(site, call, x, otherwise) if call else otherwise()

        for device in DEVICE_TYPES:
            self.library.impl(name, device.upper(), kernel, False)
        operator = getattr(getattr(torch.ops, self.namespace), name).default
        torch.library.register_fake(operator, without_autocast(fake))
        lowering.make_fallback(operator, constraint, warn=False)
        self.unhooked.append((operator, copy.copy(site)))
        return operator

    def start_hook(self) -> threading.Thread:
        def build() -> None:
            with contextlib.suppress(OSError, RuntimeError):  # native_hook will tell
                cached_library(*hook_recipe())

        self.hook_builder = self.hook_builder or Aside(build, "gemmsmith's hook")
        return self.hook_builder

    def hook_if_built(self) -> None:
        if self.start_hook().is_alive():
            return
        with self.lock:
            waiting, self.unhooked = self.unhooked, []
        if isinstance(hook := native_hook(), str):
            warn_once([SLOWER + hook])
        else:
            for operator, site in waiting:
                hook.install_own(operator, site, self, PAIR if isinstance(site, FusedSite) else ())

    def settle(self) -> None:
        """Waits for all that is being compiled beside the program."""
        self.builders.join()
        self.start_hook().join()
        self.hook_if_built()

    def providers(self, call: BaseCall, device: torch.device) -> list[Provider]:
        here = self.kernels_for(device).device
        if isinstance(call, FusedCall):
            return [call.provider(here)]
        measured = super().providers(call, device)
        return [*measured, *forcing.providers(call, self.libraries(device), here)] if self.force else measured

    def libraries(self, device: torch.device) -> dict[Path, Library]:
        """Those whose measurements hold on the device, the preferred first."""
        kernels = self.kernels_for(device)
        return {
            one.folder: library
            for one in kernels.libraries
            if (library := self.catalogue.libraries[one.folder]).fits(kernels.device)
            and not (one.objection and one.kernels)  # one with no kernels has only lost everywhere
        }

    def edition(self) -> str:
        return self.namespace

    def circumstances(self, devices: Iterable[torch.device]) -> str:
        """What the choices for a graph depend on, beside the graph and the namespace."""
        known = [probe.describe(device) for device in devices if device.type in DEVICE_TYPES]
        return repr([(one.name, one.arch, one.units, bool(find_compiler(one.arch))) for one in known])

    def warn_if_idle(self, devices: Sequence[torch.device]) -> None:
        main = [one for one in devices if one.type == "cuda"] or [one for one in devices if one.type == "cpu"]
        for kernels in map(self.kernels_for, () if self.force else main):
            if all(one.objection for one in kernels.providers):
                warn_once(
                    [f"no library beats torch on {kernels.device.name}, so products stay with Inductor. {MAKE_ONE}"]
                )

    def build_aside(self, wanted: Sequence[Jobs]) -> None:
        if any(map(any, wanted)):
            self.start_hook()
            self.builders.start(wanted)

    def load(self, site: BaseSite, pick: Pick, companions: Callable[[], Sequence[Pick]]) -> Any:
        self.builders.wait_for(builds.build_of(pick))
        try:
            return super().load(site, pick, tuple)  # the backward graph builds its own
        except (OSError, RuntimeError) as error:
            warnings.warn(f"gemmsmith: a kernel cannot be built, so torch does its work: {error}", stacklevel=1)
            raise
