"""Decides what becomes of each kind of call. It also carries that out, where the native hook does not."""

import contextlib
import functools
import hashlib
import re
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gemmsmith.protocol.operator import BaseCall, arithmetic_name
from gemmsmith.runtime.cache import cached_library
from gemmsmith.runtime.entry_points import OVERWRITTEN
from gemmsmith.runtime.plan import LaunchError, Memo
from gemmsmith.serving import builds, checkpoints
from gemmsmith.serving.catalogue import Catalogue
from gemmsmith.serving.providers import Pick, Provider, first_that_works
from gemmsmith.serving.shortage import Shortage
from gemmsmith.serving.sites import BaseSite, Block, Launch
from gemmsmith.serving.stats import SHORT_OF_MEMORY, Stats, Tally
from gemmsmith.targets import probe

WORKSPACE_ON_HOST = (
    "gemmsmith: the GPU has no memory for a kernel's workspace. To keep the same bits under"
    " torch.use_deterministic_algorithms(True), it goes in the host's memory, and such products take many times as long"
    " as torch's. Free some GPU memory, or run without gemmsmith"
)


class HookDecision(NamedTuple):
    tally: Tally  # where such calls are counted
    launch: Launch | None  # None leaves them to torch
    until_ns: int = 0  # by time.monotonic_ns, when to decide again. 0 for never


@functools.cache
def is_replaced(overload: str, device: str, edition: object) -> bool:
    """Whether the kernel below the hook is a library's or the program's own. `edition` changes along with it."""
    table, key = torch._C._dispatch_dump(f"aten::{overload}"), device.upper()
    by_torch = re.search(rf"^{key}: registered at {re.escape(str(Path(torch.__file__).parent))}/_", table, re.MULTILINE)
    return f"\n{key} (inactive):" in table and not by_torch


class Server:
    def __init__(self, catalogue: Catalogue, stats: Stats) -> None:
        self.stats, self.catalogue = stats, catalogue
        # A device is described at its first call: until then, the program may have changed CUDA_VISIBLE_DEVICES.
        self.kernels_for = functools.cache(lambda device: catalogue.kernels_for(probe.describe(device)))
        self.shipped_for = functools.cache(catalogue.shipped_for)
        self.shortages: dict[torch.device, Shortage] = {}
        self.loaded: dict[Hashable, Any] = {}
        self.failures: dict[Hashable, str] = {}  # of builds, which are not tried again
        self.decisions = Memo()
        self.lock = threading.Lock()

    @property
    def block(self) -> Block:
        return Block(self.serve, self.would_take, self.edition)

    def providers(self, call: BaseCall, device: torch.device) -> list[Provider]:
        kernels, arithmetic = self.kernels_for(device), arithmetic_name(call.dtype, call.precision)
        return kernels.providers_for(call) + self.shipped_for(arithmetic, kernels.device)

    def tally(self, call: BaseCall, reason: str | None) -> Tally:
        return self.stats.tally(call, reason)

    def would_take(self, call: BaseCall, device: torch.device) -> bool:
        return not first_that_works(self.providers(call, device), call, call.shapes, lambda _: "")

    def edition(self) -> str:
        wins = [(one.spec, one.regions) for provider in self.catalogue.providers for one in provider.kernels]
        return hashlib.sha256(repr(wins).encode()).hexdigest()[:16]

    def load(self, site: BaseSite, pick: Pick, companions: Callable[[], Sequence[Pick]]) -> Any:
        """When a build is first needed. If it has to be compiled now, its companions are compiled beside it."""
        spec = pick.kernel.spec
        if (name := (type(site), pick.kernel.source, spec.variant(pick.shape))) in self.failures:
            raise RuntimeError(self.failures[name])
        if name not in self.loaded:
            try:
                if spec.any_shape or not spec.built_ahead:
                    with contextlib.suppress(OSError, RuntimeError):  # which may be a companion's alone
                        builds.build_picks([pick, *companions()])
                self.loaded[name] = site.load(pick, cached_library(*builds.build_of(pick)))
            except (OSError, RuntimeError) as error:
                self.failures[name] = str(error)
                raise
        return self.loaded[name]

    def choose(self, site: BaseSite, call: BaseCall, x: Any, kernel_below: object) -> Launch | str:
        if call.obstacle:
            return call.obstacle
        if is_replaced(site.overload, call.device, kernel_below):
            return "another library or the program has replaced torch's kernel"

        providers = self.providers(call, x[0].device)

        def prepare(chosen: Sequence[Pick]) -> Launch | str:
            def companions() -> list[Pick]:
                later = (first_that_works(providers, call, [shape], list) for shape in site.later_shapes(call))
                return [*chosen, *(found[0] for found in later if not isinstance(found, str))]

            try:
                loaded = [self.load(site, pick, companions) for pick in chosen]
            except (OSError, RuntimeError) as error:
                return f"its build cannot be loaded: {error}"
            return site.prepare(call, x, chosen, loaded)

        return first_that_works(providers, call, site.shapes(call, x), prepare)

    def decide(self, site: BaseSite, call: BaseCall, x: Any, kernel_below: object, no_memory: bool) -> HookDecision:
        """It may depend only on what is in both hooks' keys. `no_memory` says that this call's launch found none."""
        launch = self.choose(site, call, x, kernel_below)
        if isinstance(launch, str):
            return HookDecision(self.tally(call, launch), None)
        shortage = self.shortages.setdefault(x[0].device, Shortage(x[0].device))
        if no_memory:
            shortage.note_failure(launch.need)
        until_ns = 0
        if (wait_s := shortage.wait_s(launch.need)) or no_memory:
            until_ns = time.monotonic_ns() + int(wait_s * 1e9)
            if not torch.are_deterministic_algorithms_enabled():
                return HookDecision(self.tally(call, SHORT_OF_MEMORY), None, until_ns)
            # torch would give other bits, so the kernel must run, however slowly.
            if x[0].is_cuda and not torch.cuda.is_current_stream_capturing():
                launch = launch._replace(workspace_on_host=True)
                if no_memory:
                    warnings.warn(WORKSPACE_ON_HOST, stacklevel=1)
            elif no_memory:
                raise torch.OutOfMemoryError(
                    f"gemmsmith found no memory for a workspace of {launch.workspace_bytes:,} bytes. Under"
                    " torch.use_deterministic_algorithms(True) it cannot leave the product to torch, whose bits differ"
                )
        tally = self.tally(call, None)
        tally.workspace_bytes = max(tally.workspace_bytes, launch.workspace_bytes)
        return HookDecision(tally, launch, until_ns)

    def serve(self, site: BaseSite, call: BaseCall, x: Any, by_torch: Callable[[], Any], key: Hashable = None) -> Any:
        """What templates/native/hook.h does, some tens of microseconds slower. That hook gives a `key` of its own."""
        if site.composite and call.backward and not call.obstacle and checkpoints.was_torchs(call):
            self.count(self.tally(call, checkpoints.NOT_FIRST))
            return by_torch()
        below = f"aten/{site.overload}/{call.device.upper()}" in torch.library._impls
        deterministic = torch.are_deterministic_algorithms_enabled()
        key = key or (site, call, site.key(x), below, deterministic)
        decision = self.decisions.get(key)
        if decision is None or 0 < decision.until_ns < time.monotonic_ns():
            decision = self.decisions.keep(key, self.decide(site, call, x, below, False))
        while decision.launch:
            try:
                result = self.launch(site, decision.launch, call, x)
            except LaunchError as error:
                if OVERWRITTEN in (refusal := str(error).partition(": ")[2]):
                    raise
                if deterministic and "out of memory" in refusal:
                    raise torch.OutOfMemoryError(str(error)) from None
                with self.lock:
                    decision.tally.refusal = refusal.encode()
                    decision.tally.refused += 1
                break
            if result is not None:
                self.count(decision.tally)
                return result
            self.decisions.clear()  # other kinds of call may have to wait for memory too
            decision = self.decisions.keep(key, self.decide(site, call, x, below, True))
        else:
            self.count(decision.tally)
        return by_torch()

    def count(self, tally: Tally) -> None:
        with self.lock:
            tally.calls += 1

    def launch(self, site: BaseSite, launch: Launch, call: BaseCall, x: Any) -> Any:
        """None if memory is short."""
        on_host = launch.workspace_on_host
        try:
            with torch._C._profiler._RecordFunctionFast(launch.name):
                if not on_host:
                    return site.run(launch, call, x, None)
                workspace = torch.empty(launch.workspace_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
                return site.run(launch, call, x, workspace)
        except RuntimeError as error:  # which is all that the CPU's allocator raises
            if isinstance(error, LaunchError) or on_host:
                raise
            return None
        finally:
            if on_host:
                torch.cuda.current_stream(x[0].device).synchronize()
