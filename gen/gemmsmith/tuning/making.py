"""Makes the folder that a request asks for, be that one product's or a whole program's."""

from collections.abc import Callable
from pathlib import Path

from gemmsmith.artifact.fusion import subject_of
from gemmsmith.targets.device import Device
from gemmsmith.tuning import fusing, tuner
from gemmsmith.tuning.kernel_tuner import Status
from gemmsmith.tuning.program_request import ProgramRequest
from gemmsmith.tuning.request import Request
from gemmsmith.tuning.tuner import Finish
from gemmsmith.tuning.worker import Worker


def emit(request: Request, arch: str, finish: Finish | None = None) -> Path:
    if isinstance(request, ProgramRequest):
        return fusing.emit(request, arch, finish)
    return tuner.emit(request, arch, finish)


def tune(request: Request, watch: Callable[[Status], None], finish: Finish | None = None) -> Path:
    with Worker(request.device) as worker:
        return tune_on(worker, request, watch, finish)


def tune_on(worker: Worker, request: Request, watch: Callable[[Status], None], finish: Finish | None = None) -> Path:
    if isinstance(request, ProgramRequest):
        return fusing.tune_on(worker, request, watch, finish)
    return tuner.tune_on(worker, request, watch, finish)


def searches(request: Request, device: Device) -> list[Request]:
    """One for each product."""
    return request.searches(device) if isinstance(request, ProgramRequest) else [request]


def subject(request: Request) -> object:
    """As the folder's record will say it."""
    return subject_of(request.program) if isinstance(request, ProgramRequest) else request.problem


def check_destination(request: Request, device: Device) -> None:
    """For a tune."""
    request.destination(device).check_replaceable(subject(request), device, True, request.force)
