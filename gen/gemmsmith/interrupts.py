"""Makes Ctrl-C wait where it would do harm."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Delivers Ctrl-C after the block. Imports need this: they can swallow it, or turn it into another error."""
    if threading.current_thread() is not threading.main_thread():  # the only one that Python interrupts
        yield
        return
    heard = []
    previous = signal.signal(signal.SIGINT, lambda *_: heard.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if heard:
            signal.raise_signal(signal.SIGINT)
