"""Runs one call of the program again, on both sides, so that the program cannot tell."""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from gemmsmith.artifact.measurement import Verdict
from gemmsmith.protocol.operator import BaseCall
from gemmsmith.runtime.plan import Layout
from gemmsmith.serving.intercept import unseen
from gemmsmith.serving.native import unseen_natively
from gemmsmith.serving.sites import BaseSite, Launch, Rerun
from gemmsmith.targets.timing import Rival, burst_us

BURST_US, MOST_CALLS = 2000, 8
LONG_US = 50_000  # a call that takes this long is timed only once


class Poisoned(Layout):
    """Fresh memory may still hold the right answer, from an earlier call."""

    def allocate(self, device: torch.device) -> Tensor:
        x = super().allocate(device)
        return x.fill_(math.nan) if x.is_floating_point() or x.is_complex() else x


def poisoned(launch: Launch) -> Launch:
    plans = [
        plan._replace(outputs=[one._replace(layout=Poisoned(*one.layout)) for one in plan.outputs])
        for plan in launch.plans
    ]
    return launch._replace(plans=plans)


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """From our hooks, and from all that the program has switched on for this thread. Backward passes stay on it."""
    with contextlib.ExitStack() as stack:
        for guard in (torch._C.DisableTorchFunction, _disable_current_modes, unseen, unseen_natively):
            stack.enter_context(guard())
        stack.enter_context(torch.inference_mode(False))  # which also brings autograd back, for a hook below it
        stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch._C._DisableAutocast())
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if torch._C._autograd._top_saved_tensors_default_hooks(False):  # a checkpoint counts what is saved
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x))
        stack.enter_context(torch._C._profiler._RecordFunctionFast("gemmsmith::compare"))
        yield


def rewinding(side: Rival, where: torch.device) -> Rival:
    """Each call draws the numbers that the program's own is about to."""
    generator = torch.cuda.default_generators[where.index] if where.type == "cuda" else torch.default_generator

    def run() -> object:
        state = generator.get_state()
        try:
            return side()
        finally:
            generator.set_state(state)

    return run


def sides_of(rerun: Rerun, where: torch.device) -> list[Rival]:
    sides = filter(None, (rerun.by_torch, rerun.by_us))
    return [rewinding(side, where) if rerun.draws else side for side in sides]


def times_us(sides: Sequence[Rival], where: torch.device) -> list[float]:
    """On the device, with warm caches. The sides take turns, so that they meet the same clocks."""
    rounds = [[burst_us(side, where, 1)[0] for side in sides]]
    calls = max(1, min(MOST_CALLS, int(BURST_US / max(rounds[0]))))
    if max(rounds[0]) < LONG_US:
        rounds += [[burst_us(side, where, calls)[0] for side in sides] for _ in range(2)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def first_run(rerun: Rerun | None, where: torch.device, judged: Callable[[Verdict], None]) -> None:
    """It also pays for whatever either side sets up once."""
    if rerun:
        results = [side() for side in sides_of(rerun, where)]
        if rerun.judge and rerun.by_us:
            judged(rerun.judge(*results[::-1]))


def measure(
    site: BaseSite, call: BaseCall, x: Any, launch: Launch | None, judged: Callable[[Verdict], None]
) -> list[float]:
    """A call's microseconds by torch and, with a `launch`, by us. None at all if the site cannot run it again."""
    with apart():
        x, where = tree_map_only(Tensor, Tensor.detach, x), x[0].device
        with torch.cuda.device(where.index if where.type == "cuda" else -1):
            first_run(site.rerun(call, x, launch and poisoned(launch)), where, judged)
            rerun = site.rerun(call, x, launch)
            return times_us(sides_of(rerun, where), where) if rerun else []
