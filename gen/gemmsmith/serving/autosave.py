"""Saves counts as the program goes, so that being killed loses only the last second of them."""

import contextlib
import os
import signal
import threading
import time
from _thread import allocate_lock, start_new_thread
from collections.abc import Callable, Iterator
from pathlib import Path
from queue import Empty, SimpleQueue

from gemmsmith.serving.endings import called_before

PERIOD_S = 0.5
MOST_SHARE = 0.05  # of the time: saving holds the GIL, so a slow save is made less often


class Autosave:
    """Calls `save` twice a second on a thread, which also gets to it while the program is stuck inside torch.

    The program should not notice the thread. So `threading` does not know of it, it blocks every signal, and it is
    stopped for each fork. `save` must not call CUDA, which would break a graph capture on another thread.
    """

    def __init__(self, save: Callable[[], None], resumes: bool) -> None:
        """Unless it `resumes`, it waits for `start` after a fork, since early 3.13s count threads only then."""
        self.save, self.resumes = save, resumes
        self.reset()

    def reset(self) -> None:
        self.control = threading.RLock()  # for starting and stopping
        self.alive = allocate_lock()  # the thread holds it
        self.stops: SimpleQueue[None] = SimpleQueue()

    def start(self) -> None:
        with self.control:
            if self.alive.locked() or self not in _in_use:
                return
            stops, alive = SimpleQueue[None](), allocate_lock()
            alive.acquire()
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # a thread inherits its mask
            try:
                with contextlib.suppress(RuntimeError):  # Python is shutting down, or no thread is left
                    start_new_thread(self.keep_saving, (stops, alive))
                    self.stops, self.alive = stops, alive
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def keep_saving(self, stops: SimpleQueue[None], alive: threading.Lock) -> None:
        going, spent_s = True, 0.0
        self.task = Path(f"/proc/self/task/{threading.get_native_id()}")
        try:
            while going:
                with contextlib.suppress(Empty):
                    stops.get(timeout=max(PERIOD_S, spent_s / MOST_SHARE))
                    going = False
                began = time.thread_time()
                with contextlib.suppress(Exception):  # the owner's last save reports it, and the program goes on
                    self.save()
                spent_s = time.thread_time() - began
        finally:
            alive.release()

    def stop(self) -> bool:
        """The thread saves once more. Returns whether there was one."""
        with self.control:
            running = self.alive.locked()
            self.stops.put(None)
            with self.alive:
                while running and self.task.exists():  # the system counts it a little longer than Python does
                    time.sleep(1e-4)
                return running

    def flush(self) -> None:
        """Saves now. That too is done on the thread, where the program's signal handlers cannot cut it short."""
        with self.control:
            if self.stop():
                self.start()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """`start` works inside this block. A forked child has to call it again."""
        _in_use.append(self)
        try:
            with called_before("execv", self.flush), called_before("execve", self.flush):
                yield
        finally:
            _in_use.remove(self)
            self.stop()


_in_use: list[Autosave] = []
_forking = threading.local()


def before_fork() -> None:
    """A child must not inherit a half-written file or its lock, and Python 3.12 warns of a fork beside a thread."""
    _forking.paused = []
    for autosave in _in_use:
        autosave.control.acquire()
        _forking.paused.append((autosave, autosave.resumes and autosave.alive.locked()))
        autosave.stop()


def after_fork_in_parent() -> None:
    for autosave, resumes in _forking.paused:
        if resumes:
            autosave.start()
        autosave.control.release()


def after_fork_in_child() -> None:
    for autosave in _in_use:
        autosave.reset()


os.register_at_fork(before=before_fork, after_in_parent=after_fork_in_parent, after_in_child=after_fork_in_child)
