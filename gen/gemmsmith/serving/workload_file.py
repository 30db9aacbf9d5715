"""One workload file, which several processes may write at once, each of them many times."""

import contextlib
import fcntl
import functools
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TextIO

from gemmsmith.errors import InputError
from gemmsmith.protocol.operator import BaseCall
from gemmsmith.serving.workload import FORMAT, read_workload

Totals = tuple[int, float]  # a product's calls, and their microseconds together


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


@functools.cache
def spelled(product: BaseCall) -> str:
    return json.dumps(asdict(product))


class WorkloadFile:
    """Replaces the `outdated` edition, and adds to any later one: another process of the same program wrote that.

    It is saved twice a second, so products stay JSON text here and are not checked again.
    """

    def __init__(self, path: Path, outdated: str | None) -> None:
        self.path, self.outdated = path, outdated
        self.recording = ""  # the one that this process has added to
        self.share: dict[str, Totals] = {}  # and what it added

    def save(self, seen: Mapping[BaseCall, Totals]) -> None:
        """`seen` is all that this process has counted."""
        share = {spelled(product): (calls, round(time_us, 1)) for product, (calls, time_us) in seen.items()}
        with replacement(self.path) as file:
            recording, totals = self.read()
            for sign, part in ((1, share), (-1, self.share if recording == self.recording else {})):
                for product, (calls, time_us) in part.items():
                    before = totals.get(product, (0, 0.0))
                    totals[product] = before[0] + sign * calls, before[1] + sign * time_us
            lines = ",\n".join(
                f'  {{"product": {product}, "calls": {calls}, "time_us": {max(0.0, time_us):.1f}}}'
                for product, (calls, time_us) in sorted(totals.items(), key=lambda item: -item[1][1])
                if calls > 0
            )
            file.write(f'{{"format": {FORMAT}, "recording": "{recording}", "products": [\n{lines}\n]}}\n')
        self.recording, self.share = recording, share

    def read(self) -> tuple[str, dict[str, Totals]]:
        """The recording's name, by which a process knows whether the file still holds what it added, and the totals."""
        if edition(self.path) in (self.outdated, None):
            return uuid.uuid4().hex, {}
        try:
            content = json.loads(self.path.read_bytes())
            totals = {json.dumps(line["product"]): (line["calls"], line["time_us"]) for line in content["products"]}
            return content.get("recording") or uuid.uuid4().hex, totals
        except (ValueError, KeyError, TypeError):
            raise InputError(f"the recording is not saved: something else has been written to {self.path}") from None
