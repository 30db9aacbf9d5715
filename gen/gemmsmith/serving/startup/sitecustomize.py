"""Python imports this as it starts a program of `gemmsmith record` or `gemmsmith run`, and each of its children.

It waits until the program itself imports torch, so that whatever the program sets up before that still has its effect.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib.util
import json
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

HERE = __file__.rpartition(os.sep)[0]


class AfterImport:
    """A finder that calls back once, when torch or gemmsmith has been imported: neither can be used before that."""

    def __init__(self, callback: Callable[[str], None]) -> None:
        self.callback, self.searching = callback, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in ("torch", "gemmsmith") or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec and spec.origin:
            execute = spec.loader.exec_module

            def execute_and_call_back(module: ModuleType) -> None:
                del spec.loader.exec_module
                first = self in sys.meta_path
                sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
                execute(module)
                if first:
                    self.callback(name)

            spec.loader.exec_module = execute_and_call_back
        return spec  # type: ignore[no-any-return]


def watch(order: dict[str, Any]) -> None:
    block = contextlib.ExitStack()

    def attach(imported: str) -> None:
        if imported == "gemmsmith" and sys.argv[0] == "-m" and any(x.startswith("gemmsmith") for x in sys.orig_argv):
            return  # one of our own processes, which must time torch as it is
        if not importlib.util.find_spec("gemmsmith"):
            sys.path.append(order["root"])
        from gemmsmith.serving import program

        block.enter_context(program.attached(order))

    def finish() -> None:
        if finder in sys.meta_path and os.getpid() == order["pid"]:
            print("gemmsmith: the program did not import torch in its own process.", file=sys.stderr)
        block.close()

    sys.meta_path.insert(0, finder := AfterImport(attach))
    atexit.register(finish)  # the first to register runs last: after the program's threads and its own handlers


if __name__ == "sitecustomize":
    sys.path[:] = [folder for folder in sys.path if folder != HERE]
    given = json.loads(os.environ.get("GEMMSMITH_PROGRAM", "{}"))
    if given.get("prefix") == sys.prefix:  # a child may be another installation of Python
        watch(given)
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):  # the one that this file hides
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, this)
