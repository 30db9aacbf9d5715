"""gemmsmith.record: notes every product that runs, and what it costs."""

import contextlib
import os
import threading
import time
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median_low
from typing import Any

import torch
from torch import Tensor

from gemmsmith.protocol.operator import BaseCall, operators
from gemmsmith.serving import checkpoints
from gemmsmith.serving.autosave import Autosave
from gemmsmith.serving.endings import at_exit
from gemmsmith.serving.intercept import intercepted, unseen
from gemmsmith.serving.sites import BaseSite, Block, in_block
from gemmsmith.serving.turns import TURNS, Hook
from gemmsmith.serving.workload_file import WorkloadFile, check_output, edition

SAMPLES = 16  # a product's latest calls, whose median stands for all: its first pays for torch's start-up
EAGER_S = 0.1  # a new product is saved at once, until that has taken this long in all
MOST_QUEUED = 10_000  # calls that the GPU has yet to finish
STUCK_S = 2.0  # at the end, a GPU that finishes no call in this time is not waited for


class WorkloadRecorder:
    def __init__(self, file: WorkloadFile) -> None:
        self.calls: Counter[BaseCall] = Counter()
        self.autosave = Autosave(self.save, resumes=False)
        self.inherited: list[object] = []
        self.begin(file)

    def begin(self, file: WorkloadFile) -> None:
        self.file, self.lock, self.eager_s, self.unsaved = file, threading.RLock(), 0.0, False
        self.times_us: dict[BaseCall, deque[float]] = defaultdict(lambda: deque(maxlen=SAMPLES))
        self.queued: deque[tuple[BaseCall, torch.cuda.Event, torch.cuda.Event]] = deque(maxlen=MOST_QUEUED)

    def forget_parent(self) -> None:
        self.inherited.append(self.queued)  # a forked child must not even free its parent's CUDA events
        self.calls.clear()
        self.begin(WorkloadFile(self.file.path, self.file.outdated))

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        everywhere = {name: ("cpu", "cuda") for name, operator in operators().items() if operator.sites}
        block = Block(self.see, lambda call, device: True, lambda: "record")
        with intercepted(self.see, everywhere), in_block(block, everywhere):
            yield

    def see(self, site: BaseSite, call: BaseCall, x: Any, by_torch: Callable[[], Any]) -> Any:
        """Of a composite site, it notes either the whole call or else the parts that could be tuned."""
        if site.has_parts:
            return by_torch() if call.obstacle else site.in_parts(x, unseen()(lambda step: self.note(call, x, step)))
        if not site.composite:
            return self.note(call, x, by_torch)
        if call.obstacle or checkpoints.was_torchs(call):
            return by_torch()
        with unseen():
            return self.note(call, x, site.as_one_call(call, x, by_torch))

    def note(self, product: BaseCall, x: Any, by_torch: Callable[[], Any]) -> Any:
        result = self.timed_on_gpu(product, by_torch, x[0].device) if x[0].is_cuda else self.timed(product, by_torch)
        with self.lock:
            self.calls[product] = calls = self.calls[product] + 1
            self.unsaved = True
        self.autosave.start()
        if calls == 1 and self.eager_s < EAGER_S:
            began = time.monotonic()
            self.autosave.flush()
            self.eager_s += time.monotonic() - began
        return result

    def timed(self, product: BaseCall, call: Callable[[], Tensor]) -> Tensor:
        start = time.perf_counter()
        result = call()
        time_us = (time.perf_counter() - start) * 1e6
        self.times_us[product].append(time_us)
        return result

    def timed_on_gpu(self, product: BaseCall, call: Callable[[], Tensor], device: torch.device) -> Tensor:
        if torch.cuda.is_current_stream_capturing():  # nothing runs now, and replays go past the hook
            return call()
        stream = torch.cuda.current_stream(device)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record(stream)
        result = call()
        end.record(stream)
        with self.lock:
            self.queued.append((product, start, end))
            self.collect()
        return result

    def collect(self) -> bool:
        """Takes the times of the calls that the GPU has finished, without waiting. Returns whether there were any."""
        with self.lock:
            before = len(self.queued)
            while self.queued and self.queued[0][2].query():
                product, start, end = self.queued.popleft()
                self.times_us[product].append(start.elapsed_time(end) * 1e3)
                self.unsaved = True
            return len(self.queued) < before

    def save(self) -> None:
        """It takes no lock: a signal handler may be waiting for it on top of a `note` that holds one."""
        if self.unsaved:
            self.unsaved = False
            try:
                self.file.save({product: self.totals(product, calls) for product, calls in dict(self.calls).items()})
            except BaseException:
                self.unsaved = True
                raise

    def totals(self, product: BaseCall, calls: int) -> tuple[int, float]:
        return calls, calls * median_low(list(self.times_us.get(product, ())) or [0.0])

    def finish(self) -> None:
        with contextlib.suppress(RuntimeError):  # after a CUDA error, the counts are still worth having
            progressed = time.monotonic()
            while self.queued and time.monotonic() < progressed + STUCK_S:
                progressed = time.monotonic() if self.collect() else progressed
                time.sleep(0.001)
        with self.autosave.control:  # other threads may still be multiplying
            self.autosave.stop()
            self.unsaved |= not self.file.path.exists()  # a program that fails at once leaves the last recording
            self.save()


_recorders: weakref.WeakSet[WorkloadRecorder] = weakref.WeakSet()


def after_fork() -> None:
    for recorder in _recorders:
        recorder.forget_parent()


os.register_at_fork(after_in_child=after_fork)


@contextlib.contextmanager
def recording(
    file: WorkloadFile, turn: Callable[[Hook], contextlib.AbstractContextManager[None]]
) -> Iterator[Counter[BaseCall]]:
    _recorders.add(recorder := WorkloadRecorder(file))
    with turn(recorder.hooked), recorder.autosave.in_use(), at_exit(recorder.finish):
        yield recorder.calls


@contextlib.contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[Counter[BaseCall]]:
    """Writes the block's matrix products and attention to `path`. A process that is killed loses its last second.

    Yields the calls so far, by product. Processes that record to one file at the same time add up.
    """
    path = Path(path).resolve()
    check_output(path)
    with recording(WorkloadFile(path, edition(path)), TURNS.for_block) as calls:
        yield calls
