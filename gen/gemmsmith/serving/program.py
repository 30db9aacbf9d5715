"""Runs a user's program under `record` or `use`.

The command's process becomes `python PROGRAM`, so nothing about the program is imitated. startup/sitecustomize.py
joins it there, and in every child that it starts.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from gemmsmith.serving.endings import at_any_ending
from gemmsmith.serving.workload import read_workload
from gemmsmith.serving.workload_file import WorkloadFile, edition

STARTUP = Path(__file__).with_name("startup")
PACKAGE_ROOT = Path(__file__).parents[2]


def become(arguments: list[str], order: dict[str, Any]) -> NoReturn:
    """`arguments` are python's. `order` reaches `attached` in each process of the program."""
    order = order | {"pid": os.getpid(), "prefix": sys.prefix, "root": str(PACKAGE_ROOT)}
    path = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
    given = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    flags = [flag for flag in given if flag not in ("-E", "-I", "-S")]  # which would keep STARTUP from being read
    flags += ["-u"] * getattr(sys.stdout, "write_through", False)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    environment = os.environ | {"PYTHONPATH": path, "GEMMSMITH_PROGRAM": json.dumps(order)}
    os.execve(sys.executable, [sys.executable, *flags, *arguments], environment)


@contextlib.contextmanager
def attached(order: dict[str, Any]) -> Iterator[None]:
    from gemmsmith.serving.recording import recording  # imports torch

    path = Path(order["workload"])

    def summarize() -> None:
        if os.getpid() != order["pid"]:
            return
        if edition(path) != order["outdated"] and (usages := read_workload(path).products):
            calls = sum(usage.calls for usage in usages)
            print(f"Wrote {order['shown']}. Calls: {calls}. Distinct products: {len(usages)}.", file=sys.stderr)
        else:
            print("No product ran.", file=sys.stderr)

    with at_any_ending(summarize), recording(WorkloadFile(path, order["outdated"])):
        yield
