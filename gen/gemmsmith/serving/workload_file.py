"""One workload file, which several processes may write at once, each of them many times."""

import contextlib
import fcntl
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from gemmsmith.errors import InputError
from gemmsmith.serving.workload import Workload, read_workload


def check_output(path: Path) -> None:
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: {path.parent} is not a folder that can be written to")
    if path.exists() and (path.is_dir() or path.stat().st_size):
        try:
            read_workload(path)
        except InputError:
            raise InputError(f"{path} exists and is not a workload: choose another name") from None


def edition(path: Path) -> str | None:
    """Changes whenever the file is replaced."""
    return f"{(status := path.stat()).st_ino} {status.st_mtime_ns}" if path.exists() else None


@contextlib.contextmanager
def replacement(path: Path) -> Iterator[TextIO]:
    """An empty file that becomes `path` after the block. One process at a time has it."""
    unfinished = path.with_name(f".{path.name}.partial")
    while True:
        with unfinished.open("a", encoding="utf-8") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if is_still_at(file, unfinished):
                    file.truncate(0)
                    yield file
                    file.flush()
                    unfinished.replace(path)
                    return
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing would leave it to a child that was forked meanwhile


def is_still_at(file: TextIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:  # the lock's last holder has moved it into place
        return False


class WorkloadFile:
    """Replaces the `outdated` edition, and adds to any later one: another process of the same program wrote that."""

    def __init__(self, path: Path, outdated: str | None) -> None:
        self.path, self.outdated = path, outdated
        self.recording, self.share = "", Workload([])  # the one that this process has added to, and what it added

    def save(self, share: Workload) -> None:
        """`share` is all that this process has seen."""
        with replacement(self.path) as file:
            recording, others = uuid.uuid4().hex, Workload([])
            if edition(self.path) not in (self.outdated, None):
                others = read_workload(self.path)
                recording = json.loads(self.path.read_bytes()).get("recording", recording)
            total = others.combined(share, self.share if recording == self.recording else Workload([]))
            file.write(total.text(recording))
        self.recording, self.share = recording, share
