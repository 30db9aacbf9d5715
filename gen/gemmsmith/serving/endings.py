"""Callbacks for a process that ends without unwinding: by os._exit, as multiprocessing's forks do, or by exec.

Signals are left to the program. A handler in Python would run only when the main thread comes back from torch, and
libraries such as Lightning take a signal only if nobody else has.
"""

import contextlib
import functools
import os
import traceback
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def called_before(name: str, callback: Callable[[], None]) -> Iterator[None]:
    """Inside the block, that function of `os` calls back first. Nothing that the callback raises stops it."""
    original, callbacks, calling = getattr(os, name), [callback], False

    @functools.wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        nonlocal calling
        for function in () if calling else callbacks:  # a signal handler must not wait for the call that it interrupts
            try:
                calling = True
                function()
            except BaseException:
                with contextlib.suppress(OSError, ValueError):
                    traceback.print_exc()
            finally:
                calling = False
        return original(*arguments, **options)

    wrapper.__module__ = "os"  # where pickle will find it
    setattr(os, name, wrapper)
    try:
        yield
    finally:
        callbacks.clear()  # the program may have kept the wrapper
        if getattr(os, name) is wrapper:
            setattr(os, name, original)


@contextlib.contextmanager
def at_exit(callback: Callable[[], None]) -> Iterator[None]:
    """Calls back when the block ends, or when os._exit ends the process inside it."""
    try:
        with called_before("_exit", callback):
            yield
    finally:
        callback()
