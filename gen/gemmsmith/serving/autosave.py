"""Saves counts as the program goes, so that being killed loses only the last second of them."""

import _signal  # type: ignore[import-not-found]
import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from importlib.machinery import BuiltinImporter
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

from gemmsmith.serving.endings import called_before

PERIOD_S = 0.5
MOST_SHARE = 0.05  # of the time: saving holds the GIL, so a slow save is made less often

# A copy of our own, since gevent and eventlet turn the threads and locks of the usual one into coroutines.
_thread: Any = module_from_spec(BuiltinImporter.find_spec("_thread"))  # type: ignore[arg-type]
BuiltinImporter.exec_module(_thread)


def held_lock() -> Any:
    (lock := _thread.allocate_lock()).acquire()
    return lock


class SavingThread:
    def __init__(self) -> None:
        self.stopping = held_lock()  # released to ask for the last save
        self.alive = held_lock()  # released after it
        self.task = Path()  # its folder in /proc

    def join(self) -> None:
        """A signal handler may call this on top of itself, so no lock is held while Python code runs."""
        with contextlib.suppress(RuntimeError):  # it has been asked already
            self.stopping.release()
        with self.alive:
            pass
        while self.task.exists():  # the system counts it a little longer than Python does
            held_lock().acquire(timeout=1e-4)  # time.sleep may be gevent's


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
        self.control = _thread.RLock()  # for starting and stopping
        self.thread: SavingThread | None = None

    @property
    def running(self) -> bool:
        return bool(self.thread and self.thread.alive.locked())

    def start(self) -> None:
        with self.control:
            if self.running or self not in _in_use:
                return
            # A handler may raise between any two lines of Python, and `signal` wraps `_signal` in some.
            thread, mask = SavingThread(), _signal.pthread_sigmask(_signal.SIG_BLOCK, [])
            try:
                _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())  # a thread inherits its mask
                _thread.start_new_thread(self.keep_saving, (thread,))
                self.thread = thread
            except RuntimeError:  # Python is shutting down, or no thread is left
                pass
            finally:
                _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def keep_saving(self, thread: SavingThread) -> None:
        going, spent_s = True, 0.0
        thread.task = Path(f"/proc/self/task/{_thread.get_native_id()}")
        try:
            while going:
                going = not thread.stopping.acquire(timeout=max(PERIOD_S, spent_s / MOST_SHARE))
                if self.thread is not thread:  # a signal handler has cut `start` short
                    return
                began = time.thread_time()
                with contextlib.suppress(Exception):  # the owner's last save reports it, and the program goes on
                    self.save()
                spent_s = time.thread_time() - began
        finally:
            thread.alive.release()

    def stop(self) -> bool:
        """The thread saves once more. Returns whether there was one."""
        with self.control:
            if (running := self.running) and self.thread:
                self.thread.join()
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
        _forking.paused.append((autosave, autosave.resumes and autosave.running))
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
