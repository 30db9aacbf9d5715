"""Makes the library that a device lacks, and keeps it in the cache. calibration_search.py does the work."""

import contextlib
import ctypes
import fcntl
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

from gemmsmith.artifact.installed import installed_libraries, installed_name, writable_home
from gemmsmith.artifact.library import Library
from gemmsmith.library.request import LibraryRequest
from gemmsmith.protocol.operator import BaseSpec
from gemmsmith.runtime.cache import cached_library
from gemmsmith.runtime.compiling import Aside
from gemmsmith.runtime.tether import tethered
from gemmsmith.runtime.toolchain import find_compiler, missing_compiler
from gemmsmith.serving import saying
from gemmsmith.serving.native import hook_recipe
from gemmsmith.serving.program import PACKAGE_ROOT
from gemmsmith.targets.device import Device
from gemmsmith.version import VERSION

SECONDS = {"cuda": 100.0, "cpu": 20.0}  # that the search aims for. Its last checks may take a little longer
CORES, MOST_STRETCH = 16, 3.0  # with fewer cores a GPU's gets longer, or it would compile too few kernels
SEARCH = "gemmsmith.serving.calibration_search"
LINE_EVERY_S = 15.0  # in a log
JOB_START_S = 300.0  # within which the ranks of one job ask
FAILURE_LASTS_S = 86_400.0
AGAIN = "`gemmsmith calibrate` tries again"
# One run may be debugged with these. They would distort timings that all later runs depend on.
DEBUGGING = ("CUDA_LAUNCH_BLOCKING", "PYTORCH_NO_CUDA_MEMORY_CACHING")

Say = Callable[[str], None]

# Of this process's attempts that failed, by folder and whether they insisted: `use` may be entered at every step.
_outcomes: dict[tuple[Path, bool], str] = {}


@dataclass(frozen=True)
class Order:
    device: Device
    insists: bool = False  # an earlier failure and a damaged library are no obstacle
    afresh: bool = False  # nor is a sound one
    seconds: float | None = None
    index: int | None = None  # of the GPU. By default any of that model that is idle


def calibrated_spec(device: Device) -> BaseSpec:
    """That of plain `tune --any-shape`."""
    return LibraryRequest().specs(device.kind)[0]


def is_calibrated_kind(spec: BaseSpec, device: Device) -> bool:
    wanted = calibrated_spec(device)
    return (spec.op, spec.dtype, spec.precision) == (wanted.op, wanted.dtype, wanted.precision)


def covers(library: Library, device: Device) -> bool:
    return library.fits(device) and is_calibrated_kind(library.spec, device)


def job() -> str:
    """The same for the ranks that one torchrun has started on this machine, and empty for any other process."""
    run = os.environ.get("TORCHELASTIC_RUN_ID")
    return f"{run} {os.uname().nodename} {os.getppid()}" if run else ""


@dataclass(frozen=True)
class Failure:
    """The last attempt's, kept in the lock's file."""

    advice: str
    passing: bool  # the device was busy
    at: float
    job: str
    version: str = VERSION

    def holds(self, asked_at: float, insists: bool) -> bool:
        """For those who waited for that attempt or belong to its job. And for a day, unless it may pass by itself."""
        age_s = time.time() - self.at
        if self.at >= asked_at or (self.job and self.job == job() and age_s < JOB_START_S):
            return True
        return not (self.passing or insists) and self.version == VERSION and 0 <= age_s < FAILURE_LASTS_S


def read_failure(file: IO[str]) -> Failure | None:
    file.seek(0)
    with contextlib.suppress(ValueError, TypeError):
        return Failure(**json.loads(file.read()))
    return None


@contextlib.contextmanager
def turn(path: Path, waiting: Callable[[], None]) -> Iterator[IO[str]]:
    """One process at a time. The lock dies with its process."""
    with path.open("a+", encoding="utf-8") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            waiting()
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield file
        finally:
            file.flush()
            fcntl.flock(file, fcntl.LOCK_UN)  # closing would not do if the program has forked meanwhile


class Progress:
    """A terminal gets one line that changes. A log gets one for each step, and one now and then."""

    def __init__(self) -> None:
        self.began, self.printed = time.monotonic(), dict[str, float]()
        self.terminal, self.width = saying.is_terminal(), 0

    def show(self, step: str, detail: str) -> None:
        now = time.monotonic()
        line = f"gemmsmith: {now - self.began:3.0f} s  {step}: {detail}"
        if self.terminal:
            saying.say(f"\r{line[:79]:{self.width}}", end="")
            self.width = len(line[:79])
        elif now >= self.printed.get(step, -LINE_EVERY_S) + LINE_EVERY_S:
            saying.say(line)
            self.printed[step] = now

    def clear(self) -> None:
        if self.width:
            saying.say(f"\r{'':{self.width}}", end="\r")


def search_path() -> str:
    """This process's, but for the program's own folder, where a module may have the name of one that we import."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    own = {Path.cwd(), *([Path(script).resolve().parent] if script else [])} - {PACKAGE_ROOT.resolve()}
    folders = (one for one in sys.path if isinstance(one, str))  # imports pass over a Path too
    return os.pathsep.join([*(one for one in folders if Path(one).resolve() not in own), str(PACKAGE_ROOT)])


def program_cores() -> list[int]:
    """With OMP_PROC_BIND, importing torch has bound this thread to the first of OpenMP's places."""
    cores, openmp = os.sched_getaffinity(0), ctypes.CDLL(None)
    for place in range(openmp.omp_get_num_places() if hasattr(openmp, "omp_get_num_places") else 0):
        openmp.omp_get_place_proc_ids(place, members := (ctypes.c_int * openmp.omp_get_place_num_procs(place))())
        cores.update(members)
    return sorted(cores)


def search(order: Order, seconds: float) -> Failure | None:
    """In a process of its own, so that this one starts no CUDA, draws no number and keeps no memory."""
    means = {"cores": program_cores(), "seconds": seconds, "began": time.time()}
    words = json.dumps({"device": asdict(order.device), "index": order.index} | means)
    command, progress = [sys.executable, "-P", "-m", SEARCH, words], Progress()
    outcome: dict[str, str] = {}
    with contextlib.ExitStack() as stack:
        errors = stack.enter_context(tempfile.TemporaryFile())
        environment = {name: value for name, value in os.environ.items() if name not in DEBUGGING}
        environment["PYTHONPATH"] = search_path()
        process = stack.enter_context(tethered(command, env=environment, stdout=subprocess.PIPE, stderr=errors))
        stack.callback(progress.clear)
        assert process.stdout
        for line in stack.enter_context(process.stdout):
            with contextlib.suppress(ValueError, TypeError):  # a line that something else has printed
                step, detail = json.loads(line)
                outcome = {step: detail}
                if step in ("done", "busy", "failed"):
                    break
                progress.show(step, detail)
        if "done" in outcome:
            return None
        if "busy" in outcome:
            advice = f"It was not calibrated, as {outcome['busy']}. The next run tries again, as does"
            return Failure(f"{advice} `gemmsmith calibrate`", True, time.time(), job())
        if "failed" not in outcome:
            status = process.wait()
            errors.seek(0)
            last_words = errors.read().decode(errors="replace").strip().splitlines()[-1:]
            outcome["failed"] = ": ".join([f"its process ended with status {status}", *last_words])
        return Failure(f"Calibration failed ({outcome['failed']}). {AGAIN}", False, time.time(), job())


def default_seconds(device: Device) -> float:
    stretch = min(max(CORES / len(program_cores()), 1), MOST_STRETCH) if device.kind == "cuda" else 1
    return SECONDS[device.kind] * stretch


def calibrate(order: Order, say: Say) -> str | None:
    """Returns None once the cache has a library for the device. Or else the cause and what to do, as sentences."""
    device = order.device
    if not find_compiler(device.arch):
        return f"It cannot be calibrated: {missing_compiler(device.arch)}"
    try:
        folder = writable_home() / installed_name(calibrated_spec(device), device)
    except OSError as error:
        return f"It cannot be calibrated: {error}"
    if not (advice := _outcomes.get((folder, order.insists))):
        try:
            advice = in_turn(order, folder, say)
        except OSError as error:  # such as a full disk, or one with no locks
            advice = f"It cannot be calibrated in {folder.parent} ({error}): set GEMMSMITH_CACHE to another folder"
    if advice:
        _outcomes[folder, order.insists] = advice
    return advice


def in_turn(order: Order, folder: Path, say: Say) -> str | None:
    """As `calibrate`. Another process may have done the work by then, or failed at it."""
    device, asked_at = order.device, time.time()
    waiting = f"gemmsmith: waiting for another process, which calibrates for {device.name}"
    with turn(folder.with_name(f".{folder.name}.lock"), lambda: None if job() else say(waiting)) as notes:
        found, unusable = installed_libraries()
        if any(covers(library, device) for library in found.values()) and not order.afresh:
            return None
        if folder in unusable and not order.insists:  # it may be a later release's
            return f"Its library cannot be used ({unusable[folder]}). `gemmsmith calibrate` makes it again"
        if not (failure := read_failure(notes)) or not failure.holds(asked_at, order.insists):
            failure = attempt(order, folder, say)
            notes.truncate(0)
            notes.write(json.dumps(asdict(failure)) if failure else "")
    return failure.advice if failure else None


def build_hook() -> None:
    """It loads nothing, since after Ctrl-C the program may go on and load the hook by itself."""
    with contextlib.suppress(OSError, RuntimeError):  # native_hook will tell
        cached_library(*hook_recipe())


def attempt(order: Order, folder: Path, say: Say) -> Failure | None:
    device, seconds = order.device, order.seconds or default_seconds(order.device)
    way_out = " To go without, pass calibrate=False, or --no-calibrate to `run`." * (not order.insists)
    say(f"gemmsmith: calibrating for {device.name}, once. It takes about {seconds:.0f} s.{way_out}")
    # The hook is needed next. It is compiled while the search compiles too, which is before any timing.
    hook = Aside(build_hook, "gemmsmith's hook") if device.kind == "cuda" else None
    if not (failure := search(order, seconds)):
        say(f"gemmsmith: calibrated. Later runs find the library in {folder}")
    if hook:
        hook.join()
    return failure
