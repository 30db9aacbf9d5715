"""Who hooks torch's products: one block at a time, and between blocks the command that started the program."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from gemmsmith.errors import InputError

Hook = Callable[[], contextlib.AbstractContextManager[object]]  # installs it for the length of a block


class Turns:
    def __init__(self) -> None:
        self.taken = threading.Lock()
        self.command: str | None = None  # "run" or "record"
        self.command_hook: Hook = contextlib.nullcontext
        self.installed = contextlib.ExitStack()

    @contextlib.contextmanager
    def for_command(self, name: str, hook: Hook) -> Iterator[None]:
        self.installed.enter_context(hook())
        self.command, self.command_hook = name, hook
        try:
            yield
        finally:
            self.command, self.command_hook = None, contextlib.nullcontext
            self.installed.close()

    @contextlib.contextmanager
    def for_block(self, hook: Hook) -> Iterator[None]:
        """A program with a block of its own must work under a command too, so the command gives way meanwhile."""
        if not self.taken.acquire(blocking=False):
            raise InputError("gemmsmith's record and use cannot be nested or overlap")
        try:
            self.installed.close()
            with hook():
                yield
        finally:
            self.taken.release()
            self.installed.enter_context(self.command_hook())


TURNS = Turns()
