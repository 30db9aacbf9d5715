"""Last words for a process that ends without unwinding: by a scheduler's signal, or by os._exit as a fork does."""

import contextlib
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)

_callbacks: list[Callable[[], None]] = []
_postponed = threading.local()
_exit = os._exit


def say_last_words() -> None:
    while _callbacks:
        try:
            _callbacks.pop()()
        except Exception:
            traceback.print_exc()


def exit_now(status: int) -> NoReturn:
    say_last_words()
    _exit(status)


def on_signal(number: int, _: object) -> None:
    if signal.getsignal(number) is not on_signal:  # the program's handler calls the one before it, and expects to go on
        return
    if (heard := getattr(_postponed, "signals", None)) is not None:
        return heard.append(number)  # type: ignore[no-any-return]
    signal.signal(number, signal.SIG_DFL)
    say_last_words()
    signal.raise_signal(number)


@contextlib.contextmanager
def signals_postponed() -> Iterator[None]:
    """For work that the last words must not find half done."""
    heard = _postponed.signals = []
    try:
        yield
    finally:
        _postponed.signals = None
        for number in heard:
            signal.raise_signal(number)


@contextlib.contextmanager
def at_any_ending(callback: Callable[[], None]) -> Iterator[None]:
    """Calls back when the block ends, or the process ends in it. Signals that the program handles stay its own."""
    main = threading.current_thread() is threading.main_thread()
    taken = [number for number in SIGNALS if main and signal.getsignal(number) is signal.SIG_DFL]
    for number in taken:
        signal.signal(number, on_signal)
    _callbacks.append(callback)
    before, os._exit = os._exit, exit_now
    try:
        yield
    finally:
        try:
            callback()
        finally:
            _callbacks[:] = [other for other in _callbacks if other is not callback]
            os._exit = before
            for number in taken:
                if signal.getsignal(number) is on_signal:
                    signal.signal(number, signal.SIG_DFL)
