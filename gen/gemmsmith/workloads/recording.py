"""gemmsmith.record: notes every product that runs, and what it costs."""

import contextlib
import os
import statistics
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from gemmsmith.errors import InputError
from gemmsmith.workloads.intercept import intercepted
from gemmsmith.workloads.workload import Signature, Usage, Workload, read_workload

SAMPLES = 16  # a product's latest calls, whose median stands for all: its first pays for torch's start-up

Span = Callable[[], float]  # microseconds, to be asked once the work is done


class Recorder:
    def __init__(self) -> None:
        self.calls: Counter[Signature] = Counter()
        self.spans: dict[Signature, deque[Span]] = defaultdict(lambda: deque(maxlen=SAMPLES))
        self.lock = threading.Lock()

    def note(
        self, product: Signature, a: Tensor, b: Tensor, bias: Tensor | None, by_torch: Callable[[], Tensor]
    ) -> Tensor:
        result, span = timed_on_gpu(by_torch, a.device) if a.is_cuda else timed_on_cpu(by_torch)
        with self.lock:
            self.calls[product] += 1
            self.spans[product].extend([span] if span else [])
        return result

    def workload(self) -> Workload:
        usages = [
            Usage(
                product, calls, round(calls * statistics.median_low([span() for span in self.spans[product]] or [0]), 1)
            )
            for product, calls in self.calls.items()
        ]
        return Workload(sorted(usages, key=lambda usage: -usage.time_us))


def timed_on_cpu(call: Callable[[], Tensor]) -> tuple[Tensor, Span | None]:
    start = time.perf_counter()
    result = call()
    time_us = (time.perf_counter() - start) * 1e6
    return result, lambda: time_us


def timed_on_gpu(call: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, Span | None]:
    if torch.cuda.is_current_stream_capturing():  # nothing runs now, and replays go past the hook
        return call(), None
    stream, start, end = torch.cuda.current_stream(device), *(torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record(stream)
    result = call()
    end.record(stream)

    def span() -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3

    return result, span


def check_output(path: Path) -> None:
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: {path.parent} is not a folder that can be written to")
    if path.exists() and (path.is_dir() or path.stat().st_size):
        try:
            read_workload(path)
        except InputError:
            raise InputError(f"{path} exists and is not a workload: choose another name") from None


@contextlib.contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Writes every mm, addmm and bmm that runs inside the block to `path`, also if the block ends in an exception."""
    path, recorder = Path(path).absolute(), Recorder()
    check_output(path)
    with intercepted(["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"], recorder.note):
        try:
            yield
        finally:
            if recorder.calls or not path.exists():  # a program that fails at once leaves the last recording alone
                recorder.workload().write(path)
