"""gemmsmith.record: notes every product that runs, and what it costs."""

import contextlib
import fcntl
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
from gemmsmith.serving.intercept import intercepted
from gemmsmith.serving.workload import Signature, Usage, Workload, read_workload

SAMPLES = 16  # a product's latest calls, whose median stands for all: its first pays for torch's start-up

Span = Callable[[], float]  # microseconds, to be asked once the work is done


class Recorder:
    def __init__(self) -> None:
        self.calls: Counter[Signature] = Counter()
        self.spans: dict[Signature, deque[Span]] = defaultdict(lambda: deque(maxlen=SAMPLES))
        self.lock = threading.Lock()

    def note(
        self,
        product: Signature,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        out: Tensor | None,
        by_torch: Callable[[], Tensor],
    ) -> Tensor:
        result, span = timed_on_gpu(by_torch, a.device) if a.is_cuda else timed_on_cpu(by_torch)
        with self.lock:
            self.calls[product] += 1
            self.spans[product].extend([span] if span else [])
        return result

    def workload(self) -> Workload:
        with self.lock:  # other threads may still be multiplying
            usages = [
                Usage(product, calls, round(calls * self.typical_us(product), 1))
                for product, calls in self.calls.items()
            ]
        return Workload(sorted(usages, key=lambda usage: -usage.time_us))

    def typical_us(self, product: Signature) -> float:
        return statistics.median_low([span() for span in self.spans[product]] or [0.0])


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


def edition(path: Path) -> tuple[int, int] | None:
    """Changes whenever the file is replaced."""
    return ((status := path.stat()).st_ino, status.st_mtime_ns) if path.exists() else None


def save(workload: Workload, path: Path, outdated: tuple[int, int] | None) -> None:
    """Replaces the `outdated` edition, and adds to any later one: another rank of the same program wrote that."""
    unfinished = path.with_name(f".{path.name}.partial")
    while True:
        with unfinished.open("a", encoding="utf-8") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if not os.path.samestat(os.fstat(file.fileno()), unfinished.stat()):
                    continue
            except FileNotFoundError:  # the lock's last holder has moved this file into place
                continue
            if edition(path) not in (outdated, None):
                workload += read_workload(path)
            file.truncate(0)
            file.write(workload.text())
            file.flush()
            unfinished.replace(path)
            return


@contextlib.contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[Counter[Signature]]:
    """Writes every mm, addmm and bmm that runs inside the block to `path`, also if the block ends in an exception.

    Yields the calls so far, by product. Processes that record to one file at the same time add up.
    """
    path, recorder = Path(path).absolute(), Recorder()
    check_output(path)
    outdated = edition(path)
    # Asking whether there is a GPU would start the driver before the program has set CUDA_VISIBLE_DEVICES, or forked.
    with intercepted(["cpu", "cuda"] if torch.backends.cuda.is_built() else ["cpu"], recorder.note):
        try:
            yield recorder.calls
        finally:
            if recorder.calls or not path.exists():  # a program that fails at once leaves the last recording alone
                save(recorder.workload(), path, outdated)
