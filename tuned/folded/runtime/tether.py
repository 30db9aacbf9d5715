"""Runs a command that cannot outlive its owner.

A guard reads a pipe whose other end the owner holds. However the owner ends, `kill -9` included, that pipe closes,
and the guard kills the command's process group.
"""

import contextlib
import subprocess
from collections.abc import Iterator, Sequence
from typing import Any

GUARD = 'read group; read end; kill -KILL -"$group"'
ANNOUNCE = 'echo $$ >&0; exec "$@" </dev/null'  # the command names its own group, so it never runs unguarded


@contextlib.contextmanager
def tethered(command: Sequence[str], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """Runs `command` for the length of the block. Nothing of it is left when the block ends."""
    silent: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["/bin/sh", "-c", GUARD], stdin=subprocess.PIPE, start_new_session=True, **silent) as guard:
        announced = ["/bin/sh", "-c", ANNOUNCE, "sh", *command]
        process = subprocess.Popen(announced, stdin=guard.stdin, start_new_session=True, **options)
        try:
            yield process
        finally:
            process.kill()
            process.wait()
            guard.communicate(b"\n\n")  # closing would not do: a fork of the owner may hold the pipe open
