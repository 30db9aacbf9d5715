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
from gemmsmith.targets.device import Device

STARTUP = Path(__file__).with_name("startup")
PACKAGE_ROOT = Path(__file__).parents[2]
ENVIRONMENT = dict(os.environ)  # as it was before torch could add to it


def become(arguments: list[str], order: dict[str, Any]) -> NoReturn:
    """`arguments` are python's. `order` reaches `attached` in each process of the program."""
    order = order | {"pid": os.getpid(), "prefix": sys.prefix, "root": str(PACKAGE_ROOT)}
    path = os.pathsep.join(filter(None, [str(STARTUP), ENVIRONMENT.get("PYTHONPATH")]))
    given = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    flags = [flag for flag in given if flag not in ("-E", "-I", "-S")]  # which would keep STARTUP from being read
    flags += ["-u"] * getattr(sys.stdout, "write_through", False)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    environment = ENVIRONMENT | {"PYTHONPATH": path, "GEMMSMITH_PROGRAM": json.dumps(order)}
    os.execve(sys.executable, [sys.executable, *flags, *arguments], environment)


def attached(order: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    return recorded(order) if "workload" in order else served(order)


@contextlib.contextmanager
def served(order: dict[str, Any]) -> Iterator[None]:
    """The command has asked about the devices. Here that would start CUDA before the program has set it up."""
    from gemmsmith.serving.using import Service  # imports torch

    folder = Path(order["tuned"]) if order["tuned"] else None
    service, pid = Service(folder, True, [Device(**device) for device in order["devices"]]), os.getpid()

    def summarize() -> None:
        if os.getpid() != pid or not (pid == order["pid"] or service.stats.hits):  # a fork holds its parent's counts
            return
        who = f"rank{os.environ['RANK']}" if "RANK" in os.environ else "" if pid == order["pid"] else f"pid{pid}"
        sys.stderr.write(f"gemmsmith{f' ({who})' * bool(who)}: {service.stats}\n")  # in one piece, among other ranks
        if path := order["stats"] and Path(order["stats"]):
            path = path.with_stem(f"{path.stem}.{who}") if who else path
            path.write_text(json.dumps(service.stats.as_json(), indent=1) + "\n", encoding="utf-8")

    with service.running(), at_any_ending(summarize):
        yield


@contextlib.contextmanager
def recorded(order: dict[str, Any]) -> Iterator[None]:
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
