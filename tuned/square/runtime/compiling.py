"""The one way to compile: self-contained sources to shared libraries, side by side."""

import atexit
import contextlib
import errno
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import NamedTuple

from .tether import tethered
from .toolchain import Compiler, is_cuda

COMPILE_LIMIT_S = 300.0
NEARLY_FULL_BYTES = 32 << 20


class Compiled(NamedTuple):
    binary: bytes | None  # None if the compiler failed
    log: str


class Aside(threading.Thread):
    """Compiles beside the program, whose end it does not delay. It then stops its compilers and clears up."""

    def __init__(self, work: Callable[[], None], name: str) -> None:
        super().__init__(target=work, name=name, daemon=True)
        self.abandoned = False
        self.start()
        atexit.register(self.abandon)

    def abandon(self) -> None:
        self.abandoned = True
        self.join(1)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def compile_all(
    sources: Iterable[str], arch: str, compiler: Compiler, flags: Iterable[str], within: Path, jobs: int
) -> Generator[tuple[str, Compiled], None, None]:
    """Yields each source as its compiler ends. One failure stops no other, and closing this stops them all."""
    name = "kernel.cu" if is_cuda(arch) else "kernel.cpp"
    command = [*compiler.command, name, *flags, "-o", "kernel.so"]
    # A stopped compiler's litter goes away with its folder, and its messages are the ones that are searched for.
    environment = os.environ | {"TMPDIR": ".", "LC_ALL": "C"}

    def run(source: str) -> Generator[Compiled | None, None, None]:
        """Yields None while the compiler runs, and then the outcome."""
        folder, deadline = Path(tempfile.mkdtemp(dir=within)), time.monotonic() + COMPILE_LIMIT_S
        try:  # a TemporaryDirectory would be removed by any fork that exits meanwhile
            (folder / name).write_text(source, encoding="utf-8")
            with (
                (folder / "log").open("wb") as log,
                tethered(command, cwd=folder, env=environment, stdout=log, stderr=subprocess.STDOUT) as process,
            ):
                while (status := process.poll()) is None and time.monotonic() < deadline:
                    yield None
            yield outcome(folder, status)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    waiting, running = deque(sources), dict[Generator[Compiled | None, None, None], str]()
    with contextlib.ExitStack() as stack:
        while waiting or running:
            while waiting and len(running) < jobs:
                running[stack.enter_context(contextlib.closing(run(waiting[0])))] = waiting[0]
                waiting.popleft()
            time.sleep(0.01)
            if getattr(threading.current_thread(), "abandoned", False):
                raise InterruptedError("the program has ended")
            for job in list(running):
                if compiled := next(job):
                    job.close()
                    yield running.pop(job), compiled


def outcome(folder: Path, status: int | None) -> Compiled:
    """Raises OSError if a failure was for want of room, which may also have kept the compiler from saying so."""
    log = (folder / "log").read_text(errors="replace")
    if status == 0:
        return Compiled((folder / "kernel.so").read_bytes(), log)
    codes = [code for code in (errno.ENOSPC, errno.EDQUOT) if os.strerror(code) in log]
    if codes or shutil.disk_usage(folder).free < NEARLY_FULL_BYTES:
        code = codes[0] if codes else errno.ENOSPC
        raise OSError(code, os.strerror(code), str(folder.parent))
    if status is None:
        return Compiled(None, f"the compiler was still running after {COMPILE_LIMIT_S:g} s")
    return Compiled(None, log or f"the compiler exited with status {status if status > 0 else 128 - status}")
