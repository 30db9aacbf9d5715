"""Float32 torch._grouped_mm under `gemmsmith.use()`, beside the same call outside it, by the wall clock."""

from functools import partial
from pathlib import Path

import torch

from benchmarks.any_shape import service, under_use
from benchmarks.studies import GPU
from benchmarks.table import print_head, print_row
from gemmsmith.ops.grouped.harness import GroupedHarness
from gemmsmith.ops.grouped.runtime.grouped_shape import GroupedShape
from gemmsmith.ops.grouped.spec import GroupedSpec
from gemmsmith.reports.figures import duration
from gemmsmith.targets.timing import back_to_back_us

# Groups, rows, n and k of `x @ weights.mT`, and the forward pass's goal.
LAYERS = {(64, 32768, 1024, 1024): 4.5, (8, 16384, 4096, 2048): 3.8, (128, 8192, 768, 2048): 6.0}
LOOP_S = 0.3


def served() -> int:
    return sum(calls for call, calls in service().stats.served.items() if call.op == "grouped")


def cells(shape: GroupedShape) -> tuple[str, str, str]:
    """On uneven offsets: torch's time, ours, and the speed-up."""
    call, before = GroupedHarness(GroupedSpec(shape), 0, GPU).typical.by_torch, served()
    call(), under_use(call)
    loop = partial(back_to_back_us, call, GPU, LOOP_S)
    torch_us, own_us = loop(), under_use(loop)
    return duration(torch_us), duration(own_us), f"{torch_us / own_us:.2f}x" + " (not served)" * (served() == before)


def grouped(tuned: Path) -> None:
    print_head(torch.cuda.get_device_name(), ("groups, rows, n, k", "product", "torch", "ours", "speed-up", "goal"))
    for (groups, rows, n, k), goal in LAYERS.items():
        forward = GroupedShape(groups, rows, n, k, transpose_b=True)
        products = zip(("forward", "input gradient", "weight gradient"), (forward, *forward.gradients), strict=True)
        for name, shape in products:
            print_row(f"{groups}, {rows}, {n}, {k}", name, *cells(shape), f"{goal}x" * (shape is forward))
