"""In the worker: times torch and the candidates on shape after shape, with operands carved from one random buffer."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gemmsmith.library.log import Fault
from gemmsmith.library.tasks import TORCH, Times, Track
from gemmsmith.protocol.operator import BaseSpec
from gemmsmith.runtime.plan import LaunchError
from gemmsmith.targets import timing
from gemmsmith.targets.timing import Rival, burst_us, wait
from gemmsmith.tuning.harness import Case
from gemmsmith.tuning.rejection import Rejection

GAP = 512  # elements, so that a second input can start as well aligned as an allocation
BURST_US, MOST_CALLS = 500, 6
LOOP_CALLS, LEAST_HOST_US = 32, 12  # no call of ours takes the host less
CLOSE = 1.4  # to the best, and so worth a second burst
SURE_US = 3000  # a first call this slow stands, unless it is close or the host was loading its kernels
PATIENCE_US = 1e6  # of the device's time, after which no further candidate starts on a shape


class Stopwatch:
    def __init__(self, track: Track, where: torch.device) -> None:
        self.where = where
        self.marker = os.open(track.marker, os.O_WRONLY | os.O_CREAT, 0o600)
        generator = torch.Generator(where).manual_seed(track.seed)
        self.buffer = torch.empty(track.elements + GAP, dtype=getattr(torch, track.dtype), device=where)
        for part in self.buffer.split(1 << 28):
            part.normal_(generator=generator)
        if where.type == "cuda":
            torch.mm(*self.buffer[:512].view(2, 16, 16))  # cuBLAS takes its memory now
            # Freed at once, it is what torch carves all results and workspaces from, with no call to the driver.
            torch.empty(torch.cuda.mem_get_info(where)[0] // 2, dtype=torch.uint8, device=where)

    def race(
        self, quick_case: Callable[[Any, Tensor], Case], spec: BaseSpec, libraries: dict[int, Path]
    ) -> tuple[dict[int, Times], list[Fault]]:
        """By candidate, and TORCH. Every result is also compared with torch's. The likely winners come first."""
        self.mark(TORCH)
        case = quick_case(spec, self.buffer)
        rivals: dict[int, Rival] = {TORCH: case.by_torch}
        expected, outputs = tree_leaves(case.by_torch()), list[Tensor]()
        times, faults = {TORCH: burst_us(case.by_torch, self.where, 1)}, []
        if times[TORCH][0] < SURE_US:  # now, while the host's caches still hold torch's code
            times[TORCH] = self.again(case.by_torch, self.again(case.by_torch, times[TORCH]))
        for candidate, library in libraries.items():
            if len(times) > 1 and sum(device_us - host_us for device_us, host_us in times.values()) > PATIENCE_US:
                break
            self.mark(candidate)
            try:
                plan = case.plan(library)
                outputs = outputs or [output.layout.allocate(self.where) for output in plan.outputs]
                run = functools.partial(plan.run, case.inputs)  # as a hit under `use`: the allocations and the launch
                first = burst_us(functools.partial(run, [poisoned(y) for y in outputs]), self.where, 1)
                for low, high in (reals(y.sub_(exact)).aminmax() for y, exact in zip(outputs, expected, strict=False)):
                    if not (miss := float(high.maximum(-low))) <= case.tolerance:
                        raise Rejection("wrong", f"an output is {miss:.3g} away from torch's")
                times[candidate], rivals[candidate] = first, run
            except torch.OutOfMemoryError:
                continue
            except Rejection as rejection:
                faults.append(Fault(candidate, rejection.cause, rejection.detail))
            except LaunchError as error:
                wait(self.where)  # raises if the device is lost with it
                faults.append(Fault(candidate, "launch", str(error)))
        del outputs, expected

        for turn in range(2):
            best_us = min((times[candidate][0] for candidate in rivals if candidate != TORCH), default=0)
            for candidate, rival in rivals.items():
                device_us, host_us = times[candidate]
                close = candidate == TORCH or device_us < CLOSE * best_us + 3
                turns = close + 1 if device_us - host_us < SURE_US else close
                if turn < turns:
                    self.mark(candidate)
                    times[candidate] = self.again(rival, times[candidate])
        times |= self.in_a_loop(rivals, times)
        self.mark(TORCH)
        if case.waits:  # the device then idles while the host works, so its time holds both
            times[TORCH] = times[TORCH][0], 0.0
        return times, faults

    def in_a_loop(self, rivals: dict[int, Rival], times: dict[int, Times]) -> dict[int, Times]:
        """A short burst overstates the host's time. Where that alone hides a win, it is taken again over many calls."""
        torch_us, again = times[TORCH][0], {}
        hidden = [one for one in rivals if times[one][0] < min(torch_us, times[one][1]) and one != TORCH]
        for candidate in [TORCH, *hidden] if hidden and torch_us > LEAST_HOST_US else []:
            self.mark(candidate)
            device_us, burst_host_us = times[candidate]
            again[candidate] = device_us, min(burst_host_us, timing.host_us(rivals[candidate], LOOP_CALLS) / LOOP_CALLS)
            wait(self.where)
        return again

    def again(self, rival: Rival, before: Times) -> Times:
        """The better of two timings. After dozens of other libraries, a first call is slow on the host."""
        if before[0] < BURST_US:
            rival()
        device_us, host_us = burst_us(rival, self.where, max(1, min(MOST_CALLS, int(BURST_US / before[0]))))
        return min(device_us, before[0]), min(host_us, before[1])

    def mark(self, candidate: int) -> None:
        """Says who is running, for whoever finds this process dead."""
        os.pwrite(self.marker, f"{candidate:8}".encode(), 0)


def reals(y: Tensor) -> Tensor:
    return torch.view_as_real(y) if y.is_complex() else y


def poisoned(y: Tensor) -> Tensor:
    return y if y.dtype is torch.int64 else y.fill_(torch.nan)


stopwatch = functools.lru_cache(maxsize=1)(Stopwatch)
