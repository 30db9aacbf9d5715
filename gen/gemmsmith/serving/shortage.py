"""When to try a kernel again after its workspace did not fit.

A failed allocation is dear on a GPU: torch first waits for the device and empties its cache. So after one failure,
calls that need about as much memory stay with torch until the device has room for them.
"""

import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gemmsmith.runtime.plan import LaunchPlan, Layout

SHORTEST_WAIT_S, LONGEST_WAIT_S = 0.05, 5.0  # between two looks at the free memory
LONGEST_PAUSE_S = 300.0  # after allocations have failed although there seemed to be room


class MemoryNeed(NamedTuple):
    """The memory of one call."""

    result_bytes: int  # torch would need these too
    extra_bytes: int  # the workspace, and copies


def need_of(plan: LaunchPlan) -> MemoryNeed:
    def bytes_of(layouts: Sequence[Layout]) -> int:
        return sum(math.prod(layout.shape) * layout.dtype.itemsize for layout in layouts)

    copies = [read.copy for read in plan.inputs if read and read.copy]
    return MemoryNeed(bytes_of([write.layout for write in plan.outputs]), plan.workspace_bytes + bytes_of(copies))


def free_bytes(device: torch.device) -> int | None:
    """What torch could allocate, from its cache or from the driver. None on a CPU, where failing is cheap."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    with contextlib.suppress(RuntimeError):  # an allocator that is plugged in keeps no statistics
        reserved = torch.cuda.memory_reserved(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return min(free + reserved, allowed) - torch.cuda.memory_allocated(device)
    return free


@dataclass
class Shortage:
    """The failed allocations on one device."""

    device: torch.device
    failures: int = 0
    failed_at: float = 0.0
    least_bytes: float = float("inf")  # a call that needs less is not held back
    useless_bytes: int = 0  # were free at the last failure, perhaps in pieces

    def note_failure(self, need: MemoryNeed) -> None:
        self.failures, self.failed_at = self.failures + 1, time.monotonic()
        self.least_bytes = min(self.least_bytes, max(1, need.extra_bytes // 2))
        self.useless_bytes = max(0, (free_bytes(self.device) or 0) - need.result_bytes)

    def wait_s(self, need: MemoryNeed) -> float:
        """How long such calls should do without device memory before this is asked again. 0 if they may try now."""
        if need.extra_bytes < self.least_bytes:
            return 0.0
        elapsed_s = time.monotonic() - self.failed_at
        pause_s = min(SHORTEST_WAIT_S * 4 ** min(self.failures - 1, 10), LONGEST_PAUSE_S)
        if elapsed_s < pause_s:
            return pause_s - elapsed_s
        if (free := free_bytes(self.device)) is None or free >= sum(need) + self.useless_bytes:
            return 0.0
        return min(max(elapsed_s / 4, SHORTEST_WAIT_S), LONGEST_WAIT_S)
