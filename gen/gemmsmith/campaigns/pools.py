"""The pools of workers that tune a list of requests: this machine's devices, or a Dask cluster."""

import asyncio
import contextlib
import functools
import os
import queue
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gemmsmith.artifact.kinds import own_paths, read_record
from gemmsmith.artifact.manifest import MANIFEST
from gemmsmith.errors import GemmsmithError, InputError
from gemmsmith.reports.page import write_report
from gemmsmith.targets.device import Device
from gemmsmith.tuning import making, tasks
from gemmsmith.tuning.kernel_tuner import Status
from gemmsmith.tuning.request import Request, default_jobs
from gemmsmith.tuning.worker import Worker
from gemmsmith.version import VERSION

CONNECT_LIMIT_S = 30
Outcomes = Iterator[tuple[Request, BaseException | None]]


@dataclass(frozen=True)
class Pool:
    device: Device  # all its workers have this model
    size: int
    tune: Callable[[list[Request]], Outcomes]  # in the order given; yields each as it ends


def one_model(devices: list[Device]) -> Device:
    if len(names := sorted({device.name for device in devices})) > 1:
        raise InputError(f"winners hold for one model of device, but these differ: {', '.join(names)}. Tune each apart")
    return devices[0]


@contextlib.contextmanager
def local_pool(device_names: str | None) -> Iterator[Pool]:
    """One thread and one worker process a device."""
    names: list[str | None] = [name.strip() for name in device_names.split(",")] if device_names else [None]
    gpus = [name if name != "cuda" else "cuda:0" for name in names if name and name != "cpu"]
    if len(set(gpus)) < len(gpus) or "" in names:
        raise InputError(f"--device {device_names} must name each GPU once")
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    stopping = threading.Event()

    def watch(status: Status) -> None:
        if stopping.is_set():
            raise KeyboardInterrupt

    def tune_one(request: Request) -> None:
        worker = idle.get()
        try:
            making.tune_on(worker, replace(request, jobs=request.jobs or default_jobs(len(names))), watch, write_report)
        finally:
            idle.put(worker)

    def tune(requests: list[Request]) -> Outcomes:
        futures = {threads.submit(tune_one, request): request for request in requests}
        return ((futures[future], future.exception()) for future in as_completed(futures))

    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(Worker(name)) for name in names]
        device = one_model([worker.require(tasks.describe)[0] for worker in workers])
        for worker in workers:
            idle.put(worker)
        threads = ThreadPoolExecutor(len(workers))
        stack.callback(threads.shutdown, cancel_futures=True)
        stack.callback(stopping.set)
        yield Pool(device, len(workers), tune)


def worker_here(device_name: str | None) -> Worker:
    """Dask's nanny holds numerical libraries to one thread, which is not how a user's program will run the winner."""
    import dask.config

    imposed = dask.config.get("distributed.nanny.pre-spawn-environ", {})
    names = (name for name in imposed if name.endswith("_NUM_THREADS"))
    return Worker(device_name, tuple(name for name in names if os.environ.get(name) == str(imposed[name]) == "1"))


def describe_here(device_name: str | None) -> tuple[str, Device]:
    """Runs on a Dask worker."""
    with worker_here(device_name) as worker:
        return VERSION, worker.require(tasks.describe)[0]


def tune_here(request: Request) -> dict[str, bytes]:
    """Runs on a Dask worker. Returns the folder's files, since the client may share no disk with it."""
    with tempfile.TemporaryDirectory() as out, worker_here(request.device) as worker:
        folder = making.tune_on(worker, replace(request, out=Path(out)), lambda status: None, write_report)
        return {name: (folder / name).read_bytes() for name in own_paths(folder) if (folder / name).exists()}


def receive(request: Request, device: Device, files: dict[str, bytes]) -> None:
    destination = request.destination(device)
    with destination.claim():
        destination.stage({MANIFEST: files[MANIFEST].decode()})
        record = read_record(destination.staged)  # no record lists a name outside its folder
        one_model([device, record.device])  # a worker may have joined late
        manifests = [MANIFEST, *(f"{part}/{MANIFEST}" for part in record.parts)]
        destination.stage({name: files[name].decode() for name in manifests})
        for name in filter(files.__contains__, own_paths(destination.staged)):
            (destination.staged / name).parent.mkdir(exist_ok=True)
            (destination.staged / name).write_bytes(files[name])
        making.check_destination(request, device)
        destination.publish()


def tune_on_cluster(client: Any, device: Device, requests: list[Request]) -> Outcomes:
    import distributed

    futures = {
        client.submit(tune_here, request, pure=False, priority=-place): request
        for place, request in enumerate(requests)
    }
    for future in distributed.as_completed(futures, loop=client.loop):
        failure = None
        try:
            receive(futures[future], device, future.result())
        except Exception as error:  # Dask hands on whatever went wrong there, a lost worker's last retry too
            failure = error
        future.release()  # or Dask would tune it again on losing the worker that holds the result
        yield futures[future], failure


@contextlib.contextmanager
def cluster_pool(address: str, device_name: str | None) -> Iterator[Pool]:
    """Dask places the problems, and runs again those whose worker was lost."""
    if "," in (device_name or ""):
        raise InputError("--scheduler takes one --device, which every worker opens: start one worker a GPU")
    try:
        import distributed
    except ImportError:
        raise InputError("--scheduler needs Dask: install the cluster extra (pip install '.[cluster]')") from None
    try:
        client: Any = distributed.Client(address, timeout=CONNECT_LIMIT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    with client:
        threads = client.nthreads()
        if not threads or max(threads.values()) > 1:
            raise InputError(f"the cluster at {address} needs one worker a device, each started with --nthreads 1")
        try:  # in a thread, so that each worker keeps answering its scheduler
            answers = client.run(functools.partial(asyncio.to_thread, describe_here, device_name)).values()
        except ImportError as error:
            raise GemmsmithError(f"every worker needs gemmsmith installed ({error})") from None
        if others := sorted({version for version, _ in answers} - {VERSION}):
            raise InputError(f"this is gemmsmith {VERSION}, but workers have {', '.join(others)}")
        device = one_model([device for _, device in answers])
        yield Pool(device, len(threads), functools.partial(tune_on_cluster, client, device))
