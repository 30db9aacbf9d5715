"""`gemmsmith.use()` while other kernels hold some of the multiprocessors, as NCCL's do beside a backward pass."""

import math
import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.any_shape import drawn, loop_us, service
from benchmarks.studies import GPU
from benchmarks.table import print_head, print_row
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.targets import timing

HELD = (0, 2, 8, 16)
CALLS, ROUNDS = 4, 5
HOLD_FACTOR, HOLD_US = 4, 5000  # the others hold on for this many times what the calls take alone, and this much more
CYCLES_PER_US = 2000


def held_us(call: timing.Rival, others: Sequence[torch.cuda.Stream], alone_us: float) -> float:
    """A call's time by the GPU's clock, while a kernel of one block sleeps on each of the other streams.

    It is infinite if the calls outlasted one of those, since they may then have waited for it.
    """
    timing.wait(GPU)
    for stream in others:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(int(CYCLES_PER_US * (HOLD_FACTOR * CALLS * alone_us + HOLD_US)))
    time_us, _ = timing.burst_us(call, GPU, CALLS)
    return math.inf if any(stream.query() for stream in others) else time_us


def times_us(call: timing.Rival) -> list[float]:
    """For each of HELD, which take turns."""
    streams, alone_us = [torch.cuda.Stream() for _ in range(max(HELD))], loop_us(call, CALLS)
    rounds = [[held_us(call, streams[:count], alone_us) for count in HELD] for _ in range(ROUNDS)]
    return [statistics.median(own) for own in zip(*rounds, strict=True)]


def shared_gpu(tuned: Path) -> None:
    """Each time is followed by the share of its speed that the call keeps."""
    q, k, v = (torch.randn(8, 16, 2048, 64, device=GPU, requires_grad=True) for _ in range(3))
    attend, grad = partial(F.scaled_dot_product_attention, q, k, v), torch.randn_like(q)
    calls: dict[str, timing.Rival] = {
        "4096³": partial(torch.mm, *drawn(Shape(1, 4096, 4096, 4096))),
        "attention, 8x16x2048x64": torch.no_grad()(attend),
        "the same, with its gradients": lambda: torch.autograd.grad(attend(), (q, k, v), grad),
    }
    print_head(torch.cuda.get_device_name(), ("call", "on", *(f"{count} held" for count in HELD)))
    for name, call in calls.items():
        sides = {"torch": times_us(call)}
        with service().running() as stats:
            hits, ours = stats.hits, times_us(call)
            sides["use" if stats.hits > hits else "use, not served"] = ours
        for side, own in sides.items():
            print_row(name, side, *(f"{x:.0f} µs, {own[0] / x:.0%}" if x < math.inf else "waited" for x in own))
