"""From a program to a published fused folder. Each part is tuned like any other problem."""

import contextlib
import math
import platform
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from gemmsmith.artifact.destination import Destination, remove_tree
from gemmsmith.artifact.fusion import Fusion, fusion_sources, subject_of
from gemmsmith.artifact.kinds import own_paths
from gemmsmith.artifact.manifest import Environment, read_manifest, source_hash
from gemmsmith.artifact.measurement import Agreement, Contest
from gemmsmith.artifact.program import Program
from gemmsmith.codegen.build import require_compiler
from gemmsmith.errors import GemmsmithError, InputError
from gemmsmith.targets.device import Device, nominal_device
from gemmsmith.tuning import tasks, tuner
from gemmsmith.tuning.kernel_tuner import Status
from gemmsmith.tuning.program_request import ProgramRequest
from gemmsmith.tuning.rejection import Rejection
from gemmsmith.tuning.request import Request
from gemmsmith.tuning.tuner import Finish
from gemmsmith.tuning.worker import Worker
from gemmsmith.version import VERSION

WHOLE_S = 20.0  # about what checking the whole, torch.compile and the timings take
COMPILE_LIMIT_S = 600.0


def emit(request: ProgramRequest, arch: str, finish: Finish | None = None) -> Path:
    device = nominal_device(arch)
    with replacing(request, device, False) as destination:
        fusion = stage(request, "emit", device, Environment(VERSION, platform.python_version()), destination)
        for part in fusion.program.parts:
            tuner.emit(request.part(part, destination.staged, fusion.command), arch, finish)
        if finish:
            finish(destination.staged)
    return destination.folder


def tune_on(
    worker: Worker, request: ProgramRequest, watch: Callable[[Status], None], finish: Finish | None = None
) -> Path:
    deadline = time.monotonic() + (request.seconds or math.inf) - min(WHOLE_S, (request.seconds or 0) / 4)
    device, environment = worker.require(tasks.describe)
    require_compiler(device.arch)
    searches = request.searches(device)
    with replacing(request, device, True) as destination:
        weights = weights_of(request.program.on(device))
        for done, search in enumerate(searches):
            resume(search, None if request.force else destination.folder, device)
            if request.seconds:
                share_s = (deadline - time.monotonic()) * weights[done] / sum(weights[done:])
                search = replace(search, seconds=max(1.0, share_s))
            tuner.tune_on(worker, search, partial(tell, watch, search), finish)

        fusion = stage(request, "tune", device, environment, destination)
        for name in fusion.parts:
            shutil.copytree(searches[0].out / name, destination.staged / name)
        measured(fusion, destination, worker, watch).write(destination.staged)
        if finish:
            finish(destination.staged)
    return destination.folder


def replacing(request: ProgramRequest, device: Device, tuning: bool) -> contextlib.AbstractContextManager[Destination]:
    request.candidates(device)  # raises if a part cannot be served
    return request.destination(device).replacing(subject_of(request.program), device, tuning, request.force)


def stage(request: ProgramRequest, verb: str, device: Device, environment: Environment, to: Destination) -> Fusion:
    """Writes all but the parts, so far unmeasured."""
    command, program = request.command(verb, device), request.program.on(device)
    sources = fusion_sources(program, device, command)
    hashes = {name: source_hash(text) for name, text in sources.items()}
    fusion = Fusion(to.folder.name, command, program, device, environment, request.seed, hashes)
    to.stage(sources)
    fusion.write(to.staged)
    return fusion


def weights_of(program: Program) -> list[float]:
    """Half of the time is shared evenly, since a search needs as many trials at any size, and half by the work."""
    work = [part.problem.spec("forward").flops * part.calls for part in program.parts]
    return [1 / len(work) + flops / sum(work) for flops in work]


def resume(search: Request, replaced: Path | None, device: Device) -> None:
    """Leaves what the search can go on from: the part that an interrupted run had finished, or else the old one."""
    folder = search.destination(device).folder

    def is_of_use(candidate: Path) -> bool:
        with contextlib.suppress(InputError):
            old = read_manifest(candidate)
            edited = any((candidate / name).exists() for name in old.edited_sources(candidate))
            return (old.problem, old.device) == (search.problem, device) and old.measured and not edited
        return False

    if not is_of_use(folder):
        remove_tree(folder)
        if replaced and is_of_use(old := replaced / folder.name):
            for name in filter(lambda name: (old / name).is_file(), own_paths(old)):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(old / name, folder / name)


def tell(watch: Callable[[Status], None], search: Request, status: Status) -> None:
    watch(replace(status, role=f"{search.name}/{status.role}"))


def measured(fusion: Fusion, destination: Destination, worker: Worker, watch: Callable[[Status], None]) -> Fusion:
    def report(activity: str) -> None:
        watch(Status("whole", activity, 0, None, 0, None))

    folder = destination.staged.absolute()
    report("checking against torch")
    try:
        agreements, untuned = worker.call(tasks.check_whole, folder)
        fault: Agreement | Rejection | None = next((one for one in agreements if not one.passed), None)
    except Rejection as rejection:
        fault = rejection
    if fault:
        raise GemmsmithError(
            f"the module for {fusion.program.origin} failed its check against torch ({fault}), so nothing was saved."
            f" The trials are kept in {destination.partial}"
        )
    report("measuring")
    contest = contest_of(worker, folder, report)
    report("done")

    warnings = [f"{name}: {text}" for name, part in fusion.manifests(folder).items() for text in part.warnings]
    if untuned:
        warnings.append(f"at the tuned sizes, {untuned} of its calls ran a kernel for other sizes")
    if any(speed.unsteady for speed in contest.speeds.values()):
        warnings.append("timings of the whole were unsteady, so they prove nothing: tune again when the device is idle")
    return replace(fusion, agreements=agreements, contest=contest, warnings=tuple(warnings))


def contest_of(worker: Worker, folder: Path, report: Callable[[str], None]) -> Contest:
    """torch.compile goes last and in a call of its own, so that its failure costs nothing else."""
    eager = worker.require(tasks.beside_eager, folder)
    report("waiting for torch.compile")
    try:
        return Contest(eager, worker.call(tasks.beside_compiled, folder, limit_s=COMPILE_LIMIT_S))
    except Rejection as rejection:
        return Contest(eager, None, rejection.detail or rejection.cause)
