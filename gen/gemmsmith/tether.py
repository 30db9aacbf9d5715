"""Runs a command that cannot outlive its owner or its time limit.

The owner holds the other end of this program's standard input. However the owner ends, `kill -9` included, that
pipe closes, and the command's process group is stopped. This file also runs as a script, without site-packages.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

TIMED_OUT = 124
GRACE_S = 2.0


def limited(command: Sequence[str], seconds: float) -> list[str]:
    """`command`, changed to exit with TIMED_OUT after `seconds`."""
    return [sys.executable, "-I", "-S", __file__, str(seconds), *command]


@contextlib.contextmanager
def tethered(command: Sequence[str], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """Runs `command` for the length of the block. Nothing of it is left when the block ends."""
    process = subprocess.Popen(limited(command, 0), stdin=subprocess.PIPE, start_new_session=True, **options)
    try:
        yield process
    finally:
        assert process.stdin
        process.stdin.close()
        process.send_signal(signal.SIGTERM)  # a fork of the owner may hold the pipe open
        process.wait()


def supervise(command: list[str], seconds: float) -> int:
    """Waits for `command`: at most `seconds`, or if that is 0, until standard input closes."""
    orders = []  # only noted: an exception could strike between starting the child and guarding it
    signal.signal(signal.SIGTERM, lambda number, _: orders.append(number))
    deadline = time.monotonic() + seconds
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0, close_fds=False)
    try:
        while (status := child.poll()) is None:
            if orders or select.select([] if seconds else [sys.stdin], [], [], 0.02)[0]:
                return 128 + signal.SIGTERM
            if seconds and time.monotonic() > deadline:
                return TIMED_OUT
        return status if status >= 0 else 128 - status
    finally:
        for order in (signal.SIGTERM, signal.SIGKILL):  # ninja needs the first, to stop its compilers
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(child.pid, order)
                child.wait(GRACE_S if order == signal.SIGTERM else None)


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[2:], float(sys.argv[1])))
