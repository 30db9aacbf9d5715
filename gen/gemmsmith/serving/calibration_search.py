"""The process in which a device is calibrated. It prints a step and a detail on each line, as JSON.

The last step is "done", "busy" or "failed".
"""

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from gemmsmith.artifact.destination import remove_tree
from gemmsmith.artifact.installed import place_for, seal
from gemmsmith.errors import GemmsmithError, InputError
from gemmsmith.library.request import LibraryRequest
from gemmsmith.library.search import Watch, tune
from gemmsmith.targets import probe
from gemmsmith.targets.device import Device

LOOK_EVERY_S = 10.0  # at the GPU's load. The search must pause for that, for up to a second
LEAST_FREE = 0.5  # of the GPU's memory: the largest shapes need it
STUCK_S = 900  # beyond its time, after which the process ends so that nobody waits for ever


class Busy(Exception):
    """Timings would be wrong."""


def require_idle(where: torch.device) -> None:
    if percent := probe.foreign_load_percent(where):
        raise Busy(f"other work kept it {percent}% busy")


def require_room(where: torch.device) -> None:
    free, total = (probe.ask_driver(where, f"memory.{part}") for part in ("free", "total"))
    if free.isdigit() and total.isdigit() and int(free) < LEAST_FREE * int(total):
        raise Busy(f"only {int(free):,} of its {int(total):,} MiB were free")


def idle_one(device: Device, only: int | None) -> torch.device:
    """Of that model. Under torchrun this rank's own goes first, since the others may be at work."""
    if device.kind == "cpu":
        candidates = [torch.device("cpu")]
    else:
        models = enumerate((gpu.name, gpu.units) for gpu in probe.visible_gpus())
        same = [index for index, model in models if model == (device.name, device.units) and only in (None, index)]
        same.sort(key=lambda index: str(index) != os.environ.get("LOCAL_RANK"))
        candidates = [torch.device("cuda", index) for index in same]
    causes: list[Exception] = []
    for where in candidates:
        try:
            require_room(where)
            require_idle(where)
            return where
        except Busy as busy:
            causes.append(busy)
    raise causes[0] if causes else GemmsmithError(f"a new process does not find {device.name}")


def watching_load(where: torch.device, watch: Watch) -> Watch:
    """Also looks for other work on the device, before and after the timing, and now and then."""
    last_step, looked_at = "", time.monotonic()

    def watch_and_look(step: str, detail: str) -> None:
        nonlocal last_step, looked_at
        if step == "rejected":
            return
        watch(step, detail)
        if (step == "timing") != (last_step == "timing") or time.monotonic() > looked_at + LOOK_EVERY_S:
            require_idle(where)
            looked_at = time.monotonic()
        last_step = step

    return watch_and_look


def calibrate(device: Device, index: int | None, seconds_left: Callable[[], float], watch: Watch) -> None:
    """An interrupted search is resumed. Of one that met other work or failed, nothing is kept."""
    destination = place_for(LibraryRequest().specs(device.kind)[0], device)
    try:
        where, folder = idle_one(device, index), destination.folder
        request = LibraryRequest(
            device=str(where), seconds=seconds_left(), out=folder.parent, name=folder.name, force=True
        )
        tune(request, watching_load(where, watch), seal)
    except InputError:  # it has not begun, and the folder may be another writer's
        raise
    except (Busy, GemmsmithError):  # kernels that failed for want of memory, say, would never be tried again
        remove_tree(destination.partial)
        raise


def main(device: dict[str, Any], index: int | None, cores: list[int], seconds: float, began: float) -> None:
    def tell(step: str, detail: str = "") -> None:
        print(json.dumps([step, detail]), flush=True)

    def seconds_left() -> float:
        return max(round(seconds - max(time.time() - began, 0)), seconds / 2)

    os.sched_setaffinity(0, cores)  # for the compilers and the worker
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(min(seconds, 1e8)) + STUCK_S)
    try:
        calibrate(Device(**device), index, seconds_left, tell)
    except Busy as busy:
        tell("busy", str(busy))
    except (GemmsmithError, OSError) as error:
        tell("failed", str(error))
    else:
        tell("done")


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
