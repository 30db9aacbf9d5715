"""Runs a user's program under `record` or `use`.

The command's process becomes `python PROGRAM`, so nothing about the program is imitated. startup/
joins it there, and in every child that it starts.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from gemmsmith.serving.endings import called_before
from gemmsmith.serving.turns import TURNS
from gemmsmith.serving.workload import read_workload
from gemmsmith.serving.workload_file import WorkloadFile, edition
from gemmsmith.targets.device import Device

STARTUP = Path(__file__).with_name("startup")
PACKAGE_ROOT = Path(__file__).parents[2]
# As they were before the command imported torch. With OMP_PROC_BIND, that binds the process to one core.
ENVIRONMENT, CORES = dict(os.environ), os.sched_getaffinity(0)

Say = Callable[[str], None]  # writes a line to standard error, whatever the program has done with sys.stderr


def become(arguments: list[str], order: dict[str, Any]) -> NoReturn:
    """`arguments` are python's. `order` reaches `attached` in each process of the program."""
    order = order | {"pid": os.getpid(), "rank": os.environ.get("RANK"), "root": str(PACKAGE_ROOT)}
    path = os.pathsep.join(filter(None, [str(STARTUP), ENVIRONMENT.get("PYTHONPATH")]))
    given = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    flags = [flag for flag in given if flag not in ("-E", "-I", "-S")]  # which would keep STARTUP from being read
    flags += ["-u"] * getattr(sys.stdout, "write_through", False)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.sched_setaffinity(0, CORES)
    ours = {"GEMMSMITH_PYTHON": f"{os.getpid()}:{sys.prefix}", "GEMMSMITH_PROGRAM": json.dumps(order)}
    os.execve(sys.executable, [sys.executable, *flags, *arguments], ENVIRONMENT | ours | {"PYTHONPATH": path})


def attached(order: dict[str, Any], say: Say) -> contextlib.AbstractContextManager[None]:
    return recorded(order, say) if "workload" in order else served(order, say)


@contextlib.contextmanager
def served(order: dict[str, Any], say: Say) -> Iterator[None]:
    """The command has asked about the devices. Here that would start CUDA before the program has set it up."""
    from gemmsmith.serving.comparing import Comparison  # these import torch
    from gemmsmith.serving.run_summary import summarized
    from gemmsmith.serving.using import Service

    folder = Path(order["tuned"]) if order["tuned"] else None
    Comparison.of_command = comparison = Comparison(say) if order["compare"] else None
    service = Service(folder, True, [Device(**device) for device in order["devices"]], comparison)
    clock = comparison.clock() if comparison else contextlib.nullcontext()
    with TURNS.for_command("run", service.running), summarized(service.stats, order, say), clock:
        yield


@contextlib.contextmanager
def recorded(order: dict[str, Any], say: Say) -> Iterator[None]:
    from gemmsmith.serving.causes import CPP_WRAPPER, has_cpp_wrapper_code
    from gemmsmith.serving.recording import recording  # imports torch

    path = Path(order["workload"])

    def summarize() -> None:
        if os.getpid() != order["pid"]:
            return
        if edition(path) != order["outdated"] and (usages := read_workload(path).products):
            calls = sum(usage.calls for usage in usages)
            say(f"Wrote {order['shown']}. Calls: {calls}. Distinct products: {len(usages)}.")
        else:
            say(f"No product was seen: {CPP_WRAPPER}." if has_cpp_wrapper_code() else "No product ran.")

    file = WorkloadFile(path, order["outdated"])
    with called_before("_exit", summarize), recording(file, lambda hook: TURNS.for_command("record", hook)):
        yield
    summarize()  # and not if saving failed
