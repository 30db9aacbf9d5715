"""Writes to the program's standard error, which it may have closed, or replaced with a logger."""

import contextlib
import sys

LACKS = (OSError, ValueError, AttributeError)


def is_terminal() -> bool:
    with contextlib.suppress(*LACKS):
        return sys.stderr.isatty()
    return False


def say(text: str, end: str = "\n") -> None:
    """Not by a warning, which a filter may turn into an error in the middle of the program's call."""
    with contextlib.suppress(*LACKS):
        sys.stderr.write(text + end)
        sys.stderr.flush()
