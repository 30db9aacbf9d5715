"""gemmsmith.record: notes every product that runs, and what it costs."""

import contextlib
import os
import threading
import time
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from gemmsmith.errors import InputError
from gemmsmith.serving.endings import at_any_ending, signals_postponed
from gemmsmith.serving.intercept import intercepted, sole_hook
from gemmsmith.serving.sites import Operands, Site
from gemmsmith.serving.workload import Signature, Usage, Workload
from gemmsmith.serving.workload_file import WorkloadFile, check_output, edition

SAMPLES = 16  # a product's latest calls, whose median stands for all: its first pays for torch's start-up

# A process that is killed outright leaves what it saved last: soon after each new product, and now and then.
SAVE_EVERY_S = 5.0
SAVING_SHARE, SAVING_GRACE_S = 0.02, 0.1  # of the program's time, and beyond that

Span = Callable[[], float]  # microseconds, to be asked once the work is done


class Recorder:
    def __init__(self, file: WorkloadFile) -> None:
        self.calls: Counter[Signature] = Counter()
        self.spans: dict[Signature, deque[Span]] = defaultdict(lambda: deque(maxlen=SAMPLES))
        self.inherited: list[object] = []
        self.begin(file)

    def begin(self, file: WorkloadFile) -> None:
        self.file, self.lock = file, threading.RLock()
        self.started = self.saved = time.monotonic()
        self.saving_s = 0.0

    def forget_parent(self) -> None:
        self.inherited.append(self.spans.copy())  # a forked child must not even free its parent's CUDA events
        self.calls.clear()
        self.spans.clear()
        self.begin(WorkloadFile(self.file.path, self.file.outdated))

    def note(self, site: Site, product: Signature, x: Operands, by_torch: Callable[[], Tensor]) -> Tensor:
        result, span = timed_on_gpu(by_torch, x.a.device) if x.a.is_cuda else timed_on_cpu(by_torch)
        with self.lock:
            self.calls[product] += 1
            self.spans[product].extend([span] if span else [])
            now = time.monotonic()
            due = len(self.calls) > len(self.file.share.products) or now > self.saved + SAVE_EVERY_S
            if span and due and self.saving_s < SAVING_GRACE_S + SAVING_SHARE * (now - self.started):
                with contextlib.suppress(OSError, InputError):  # the last save reports it, and the program goes on
                    self.save()
                self.saved = time.monotonic()
                self.saving_s += self.saved - now
        return result

    def save(self) -> None:
        with signals_postponed(), self.lock:  # other threads may still be multiplying
            if self.calls or not self.file.path.exists():  # a program that fails at once leaves the last recording
                self.file.save(Workload([self.usage(product) for product in self.calls]))

    def usage(self, product: Signature) -> Usage:
        calls, times_us = self.calls[product], sorted(span() for span in self.spans[product]) or [0.0]
        return Usage(product, calls, round(calls * times_us[(len(times_us) - 1) // 2], 1))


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


_recorders: weakref.WeakSet[Recorder] = weakref.WeakSet()


def after_fork() -> None:
    for recorder in _recorders:
        recorder.forget_parent()


os.register_at_fork(after_in_child=after_fork)


@contextlib.contextmanager
def recording(file: WorkloadFile) -> Iterator[Counter[Signature]]:
    _recorders.add(recorder := Recorder(file))
    with sole_hook(), intercepted(recorder.note), at_any_ending(recorder.save):
        yield recorder.calls


@contextlib.contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[Counter[Signature]]:
    """Writes every matrix product that runs inside the block to `path`, however the block or the process ends.

    Yields the calls so far, by product. Processes that record to one file at the same time add up.
    """
    path = Path(path).absolute()
    check_output(path)
    with recording(WorkloadFile(path, edition(path))) as calls:
        yield calls
