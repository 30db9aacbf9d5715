"""gemmsmith.use: an unchanged model runs on the kernels that beat torch."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from gemmsmith.artifact.loading import upgrade_advice
from gemmsmith.errors import GemmsmithError
from gemmsmith.protocol.operator import operators
from gemmsmith.serving import builds, calibration
from gemmsmith.serving.catalogue import Catalogue
from gemmsmith.serving.comparing import ComparingServer, Comparison
from gemmsmith.serving.comparison_summary import Summary
from gemmsmith.serving.intercept import intercepted
from gemmsmith.serving.native import native_hook
from gemmsmith.serving.providers import ANOTHER_DEVICE, Provider, another_torch
from gemmsmith.serving.saying import say
from gemmsmith.serving.server import Server
from gemmsmith.serving.sites import in_block
from gemmsmith.serving.stats import NOT_BUILT, Stats
from gemmsmith.serving.turns import TURNS
from gemmsmith.targets import probe
from gemmsmith.targets.device import Device

SLOWER = "every product will take some tens of microseconds longer: "
MAKE_ONE = (
    "Make a library with `gemmsmith calibrate`, or with `gemmsmith tune --any-shape` and then `gemmsmith install` its"
    " folder"
)

_said: set[str] = set()
# A block lasts until it is left, whoever holds its `use`.
_open: list[tuple[contextlib.ExitStack, Stats]] = []


def visible_devices(catalogue: Catalogue, any_shape: bool) -> list[Device]:
    """One of each model. Asking about GPUs may take a second, so it waits for a reason."""
    gpus = (
        probe.visible_gpus()
        if any_shape or any(provider.device.kind == "cuda" for provider in catalogue.providers)
        else []
    )
    return list(dict.fromkeys([*gpus, probe.describe(torch.device("cpu"))]))


class Service:
    """Builds the hook and the winners that might be used, so that no step has to."""

    def __init__(
        self,
        folder: Path | None,
        any_shape: bool,
        devices: list[Device] | None = None,
        comparison: Comparison | None = None,
        calibrate: bool | None = False,
    ) -> None:
        self.folder, self.any_shape = folder, any_shape or folder is None
        self.catalogue = Catalogue([folder] if folder else [], self.any_shape)
        self.devices = devices or visible_devices(self.catalogue, self.any_shape)
        main = (self.devices[:-1] or self.devices) if self.any_shape else []  # the GPUs, or else the CPU
        self.lacking = {device: advice for device in main if (advice := self.provide_for(device, calibrate))}
        self.by_device = [self.catalogue.kernels_for(device) for device in self.devices]
        self.usable = [
            provider for kernels in self.by_device for provider in kernels.providers if not provider.objection
        ]
        self.stats, self.failure = Stats(passed_over=self.passed_over()), None
        try:
            builds.build(builds.kernel_builds(self.usable, only_ahead=True), bool(self.usable or comparison))
        except (RuntimeError, OSError) as error:
            if folder:
                raise GemmsmithError(f"cannot build the winners in {folder}: {error}") from None
            self.failure = f"the shipped library cannot be built, so products stay with torch: {error}"
            self.stats.passed_over |= {provider.source: NOT_BUILT for provider in self.usable}
            self.usable = []
        self.stats.hooked = bool(self.usable)
        self.stats.device_types = tuple(sorted({provider.device.kind for provider in self.usable}))
        self.hooked: dict[str, set[str]] = {}  # by operator, the kinds of device
        for provider in self.usable:
            self.hooked.setdefault(provider.spec.op, set()).add(provider.device.kind)
        self.server = Server(self.catalogue, self.stats)
        if comparison:
            self.server = ComparingServer(self.catalogue, self.stats, self.hooked, comparison)
            self.stats.summarize = functools.partial(Summary, comparison)
            kinds = {"cpu"} if torch.version.hip else {"cpu", "cuda"}  # ROCm's GPUs go by that name too
            self.hooked = {name: kinds for name, operator in operators().items() if operator.sites}

    def provide_for(self, device: Device, calibrate: bool | None) -> str | None:
        """Calibrates if that is called for. Returns what to do about a device that is left without a library."""
        fitting = [library for library in self.catalogue.libraries.values() if library.fits(device)]
        if any(calibration.covers(library, device) for library in fitting):
            return None
        if not (calibrate or device.can_gain):
            cause = (
                "A CPU is calibrated only when asked"
                if device.kind == "cpu"
                else f"It is not calibrated: {device.outlook}"
            )
            return None if fitting else f"{cause}. {MAKE_ONE}"
        if calibrate is False:
            return f"Calibration is turned off. {MAKE_ONE}"
        if not (advice := calibration.calibrate(calibration.Order(device, insists=bool(calibrate)), say)):
            self.catalogue = Catalogue([self.folder] if self.folder else [], True)
        return advice

    def passed_over(self) -> dict[Path, str]:
        reasons = {provider.source: provider.objection or ANOTHER_DEVICE for provider in self.catalogue.providers}
        serving = {provider.source for provider in self.usable}
        return {source: reason for source, reason in reasons.items() if source not in serving} | self.catalogue.unusable

    def notices(self) -> Iterator[str | None]:
        for device, advice in self.lacking.items() if os.environ.get("LOCAL_RANK", "0") == "0" else ():
            yield (
                f"no library for any shape was measured for {device.name}, so {'untuned ' * bool(self.usable)}products"
                f" stay with torch{self.why_nothing_serves()}. {advice}"
            )
        if not (self.usable or self.lacking):
            yield self.failure or f"torch runs untouched{self.why_nothing_serves()}"
        own = [provider for provider in self.usable if provider.folder not in self.catalogue.shipped]
        yield another_torch(own, str(torch.__version__))
        yield upgrade_advice(self.catalogue.manifests | self.catalogue.libraries)
        if self.hooked and isinstance(failure := native_hook(), str):
            yield SLOWER + failure

    def why_nothing_serves(self) -> str:
        if self.usable:
            return ""
        if not self.folder:  # a calibration may have found no gain
            unfit = {ANOTHER_DEVICE, NOT_BUILT, *self.catalogue.unusable.values()}
            causes = (f"{source} serves nothing: {x}" for source, x in self.stats.passed_over.items() if x not in unfit)
            return next((f", as {cause}" for cause in causes), "")
        own = [provider for provider in self.catalogue.providers if provider.folder not in self.catalogue.shipped]
        reasons = "; ".join(dict.fromkeys(map(self.explained, own))) or "it holds no winners"
        return f", as nothing in {self.folder} can serve on {self.devices[0].name}: {reasons}"

    def explained(self, provider: Provider) -> str:
        reason = self.stats.passed_over[provider.source]
        return f"{reason} ({provider.device.name})" if reason == ANOTHER_DEVICE else reason

    @contextlib.contextmanager
    def running(self) -> Iterator[Stats]:
        kinds = self.hooked
        with contextlib.ExitStack() as stack:
            if kinds and not isinstance(hook := native_hook(), str):
                stack.enter_context(hook.installed(self.server, kinds))
            elif kinds:
                stack.enter_context(intercepted(self.server.serve, kinds))
            stack.enter_context(in_block(self.server.block, kinds))
            yield self.stats


def warn_once(notices: Iterable[str | None]) -> None:
    """At the line of the user's `with`."""
    for notice in notices:
        if notice and notice not in _said:
            _said.add(notice)
            warnings.warn(f"gemmsmith: {notice}", stacklevel=3)


class use(contextlib.ContextDecorator):
    """Inside the block, torch's products and attention run on our kernels wherever those were measured to be faster.

    They come from `folder`, or with no folder from the shipped libraries. With `any_shape` they come from both, in that
    order. Entering gives the block's `Stats`.

    With `compare`, the first calls of each kind are also run by torch, timed and judged. `print(stats)` then tells of
    the time saved, and of our error beside torch's.

    A GPU that has no library and can gain is first calibrated, once. `calibrate=False` forbids that, and
    `calibrate=True` asks for it on any device.
    """

    applied = True

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        any_shape: bool = False,
        *,
        compare: bool = False,
        calibrate: bool | None = None,
    ) -> None:
        self.compare, self.calibrate = compare, calibrate
        self.folder, self.any_shape, self.applied = None if folder is None else Path(folder), any_shape, False

    def __enter__(self) -> Stats:
        self.applied = True
        block = contextlib.ExitStack()
        if TURNS.command == "record":
            warn_once(["under `gemmsmith record`, use() leaves every product to torch, so that it is recorded"])
            stats = Stats()
        else:
            own = Comparison(say) if self.compare and not Comparison.of_command else None
            settled = TURNS.command == "run" and not self.calibrate  # it has had its say before the program began
            calibrate = False if settled else self.calibrate
            service = Service(self.folder, self.any_shape, None, own or Comparison.of_command, calibrate)
            if settled:
                service.lacking.clear()
            warn_once(service.notices())
            block.enter_context(TURNS.for_block(service.running))
            block.enter_context(own.clock() if own else contextlib.nullcontext())
            stats = service.stats
        _open.append((block, stats))
        return stats

    def __exit__(self, error_type: object, *_: object) -> None:
        block, stats = _open.pop()
        block.close()
        if error_type is None:
            warn_once(stats.notes)

    def __call__(self, function):  # type: ignore[no-untyped-def]
        self.applied = True
        return super().__call__(function)

    def __del__(self) -> None:
        if not self.applied:
            warnings.warn(
                "gemmsmith.use() does nothing until it is entered: write `with gemmsmith.use():`", stacklevel=2
            )
