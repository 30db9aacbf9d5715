"""`gemmsmith.use()` on a GPU that has room for a product's result, but not for the kernel's workspace."""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

import gemmsmith
from benchmarks.any_shape import drawn, loop_us
from benchmarks.studies import GPU
from benchmarks.table import print_head, print_row
from gemmsmith.ops.matmul.runtime.selector import Shape

SHAPES = [Shape(1, 4096, 4096, 4096), Shape(1, 2048, 2048, 2048), Shape(1, 16384, 1024, 4096)]
SPARE_BYTES = 8 << 20
LOOP_US = 400_000


@contextlib.contextmanager
def only_free(size_bytes: int) -> Iterator[None]:
    """Takes all the rest of the GPU's memory."""
    torch.cuda.empty_cache()
    kept_free, ballast = torch.empty(size_bytes, dtype=torch.uint8, device=GPU), []
    for power in range(36, 20, -1):
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                ballast.append(torch.empty(1 << power, dtype=torch.uint8, device=GPU))
    del kept_free
    torch.cuda.empty_cache()
    yield


def cache_flushes() -> int:
    return int(torch.cuda.memory_stats()["num_alloc_retries"])


def measure(shape: Shape) -> None:
    call = partial(torch.mm, *drawn(shape))
    calls = int(LOOP_US / loop_us(call, 3))
    with gemmsmith.use():
        roomy_us, bits = loop_us(call, calls), call().cpu()
    with only_free(4 * shape.outputs + SPARE_BYTES):
        torch_us, before = loop_us(call, calls), cache_flushes()
        with gemmsmith.use() as stats:
            own_us = loop_us(call, calls)
        flushes, torch_us = cache_flushes() - before, (torch_us + loop_us(call, calls)) / 2
        torch.use_deterministic_algorithms(True)
        with gemmsmith.use():
            deterministic_us, same = loop_us(call, 5), torch.equal(call().cpu(), bits)
        torch.use_deterministic_algorithms(False)
    times = (f"{time_us:.0f} µs" for time_us in (roomy_us, torch_us, own_us))
    counts = f"{own_us / torch_us:.3f}", f"{stats.hits} of {stats.hits + stats.misses}", flushes
    print_row(f"{shape.m}x{shape.n}x{shape.k}", *times, *counts, f"{deterministic_us:.0f} µs", same)


def short_of_memory(tuned: Path) -> None:
    """Back to back by the wall clock, with 8 MiB free beside the result."""
    headings = ("m x n x k", "use, with room", "torch", "use", "use / torch", "served", "cache flushes")
    print_head(torch.cuda.get_device_name(), (*headings, "use, deterministic", "its bits are as with room"))
    for shape in SHAPES:
        measure(shape)
