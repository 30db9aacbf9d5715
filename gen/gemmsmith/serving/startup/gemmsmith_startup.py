"""Joins a process of `gemmsmith record` or `gemmsmith run`. sitecustomize.py calls `start`.

It waits until the program itself imports torch, so that whatever the program sets up before that still has its effect.
Until then it imports only modules that are built into Python.
"""

import _signal  # type: ignore[import-not-found]
import atexit
import os
import sys
import time
from _frozen_importlib import module_from_spec
from _frozen_importlib_external import PathFinder, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager
    from types import ModuleType
    from typing import Any

LIBRARIES = ("jinja2", "markupsafe", "msgspec")  # what we import in a program, beside torch and the standard library


def is_watched(name: str) -> bool:
    return name == "torch" or name.startswith("gemmsmith.")


def after_torch(callback: "Callable[[], None]") -> None:
    """Calls back once torch has been imported. If a module of gemmsmith's is importing it, waits for that one too.

    Until then it stands in for SourceFileLoader.exec_module. Import hooks, wrapped loaders and lazy loaders all end up
    there, whereas any of them can get around a finder in sys.meta_path.
    """
    original: Any = SourceFileLoader.exec_module
    importing, waiting = [], [callback]

    def exec_module(loader: SourceFileLoader, module: "ModuleType") -> None:
        if not is_watched(getattr(loader, "name", "")):
            return original(loader, module)  # type: ignore[no-any-return]
        importing.append(loader.name)
        try:
            original(loader, module)
        finally:
            importing.remove(loader.name)
        if waiting and not importing and "torch._C" in sys.modules:
            if vars(SourceFileLoader).get("exec_module") is stand_in:  # unless the program has replaced it too
                SourceFileLoader.exec_module = original  # type: ignore[method-assign]
            waiting.pop()()

    class Method:
        """Other modules get the original, so that their tracebacks and warnings show no frame of ours."""

        def __get__(self, loader: "SourceFileLoader | None", kind: type) -> "Any":
            ours = loader is None or is_watched(getattr(loader, "name", ""))
            return (exec_module if ours else original).__get__(loader, kind)

    stand_in: Any = Method()
    SourceFileLoader.exec_module = stand_in  # type: ignore[method-assign]


def standard_error() -> "tuple[int, int] | None":
    try:
        status = os.fstat(2)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def origin_of(name: str) -> object:
    return getattr(sys.modules[name], "__file__", None)


def take_modules(package: str) -> "dict[str, ModuleType]":
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == package}


class WatchedProcess:
    def __init__(self, is_main: bool) -> None:
        self.main_pid = os.getpid() if is_main else None
        self.order, self.stderr, self.path = os.environ["GEMMSMITH_PROGRAM"], standard_error(), list(sys.path)
        self.block: AbstractContextManager[None] | None = None
        self.imported_torch = False

    def say(self, text: str) -> None:
        """To the standard error that the process began with, if it still has that. A broken pipe does no harm."""
        if self.stderr and standard_error() == self.stderr:  # or else descriptor 2 may be one of the program's files
            mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGPIPE])
            try:
                os.write(2, (text + "\n").encode(sys.getfilesystemencoding(), "replace"))
            except OSError:
                _signal.sigtimedwait([_signal.SIGPIPE], 0)
            finally:
                _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def attach(self) -> None:
        self.imported_torch = True
        try:
            self.without_own_modules(self.enter)
        except Exception as error:
            self.say(f"gemmsmith: this process runs on torch alone: {error}")

    def enter(self) -> None:
        import json

        order = json.loads(self.order)
        if "gemmsmith" not in sys.modules:  # the command's own, even if it is not on the program's path
            spec: Any = PathFinder.find_spec("gemmsmith", [order["root"]])
            spec.loader.exec_module(sys.modules.setdefault("gemmsmith", module_from_spec(spec)))
        from gemmsmith.serving import program

        block = program.attached(order, self.say)
        block.__enter__()
        self.block = block

    def without_own_modules(self, call: "Callable[[], None]") -> None:
        """If the program has a statistics.py, say, we get the standard library's and the program gets its own."""
        path, own = list(sys.path), {}
        added = [folder for folder in path if folder not in self.path]
        for name in (*sys.stdlib_module_names, *LIBRARIES):
            spec = PathFinder.find_spec(name, added)
            if spec and spec.origin and (name not in sys.modules or origin_of(name) == spec.origin):
                own[name] = take_modules(name)
        if own:
            sys.path[:] = self.path + added
        try:
            call()
        finally:
            if own:
                sys.path[:] = path
            for name, modules in own.items():
                take_modules(name)
                sys.modules.update(modules)

    def finish(self) -> None:
        if not self.imported_torch and os.getpid() == self.main_pid:
            cause = "loaded torch in a way that is not seen" if "torch._C" in sys.modules else "did not import torch"
            self.say(f"gemmsmith: the program {cause} in its own process.")
        try:
            if self.block:
                self.block.__exit__(None, None, None)
        except Exception as error:
            self.say(f"gemmsmith: {error}")
        # Daemon threads have had to wait for us, inside torch. Python aborts if it ends while they are still there.
        if self.block and len(sys._current_frames()) > 1:
            time.sleep(0.05)


def start(is_main: bool) -> None:
    if "GEMMSMITH_PROGRAM" not in os.environ:
        return
    if sys.argv[0] == "-m" and sys.orig_argv[-len(sys.argv)].removeprefix("-m").split(".")[0] == "gemmsmith":
        return  # one of our own processes, which must time torch as it is
    program = WatchedProcess(is_main)
    atexit.register(program.finish)  # the first to register runs last: after the program's threads and its handlers
    if "torch" in sys.modules:  # by a .pth file
        program.attach()
    else:
        after_torch(program.attach)
