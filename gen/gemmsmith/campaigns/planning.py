"""Which jobs need tuning, given what is tuned already, and about how long they will take."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gemmsmith.artifact.finding import tuned_folders
from gemmsmith.artifact.manifest import Manifest, read_manifest
from gemmsmith.artifact.trials import TRIALS, read_trials
from gemmsmith.campaigns.jobs import Job
from gemmsmith.errors import InputError
from gemmsmith.runtime.compiling import usable_cores
from gemmsmith.spec.kernel import KernelSpec
from gemmsmith.targets.device import Device
from gemmsmith.tuning.request import Request

REACH = 16  # a kernel for a run-time size stands for sizes within this factor of the one that it was tuned at
MEASURED_REACH = 4  # but a winner is timed, and so used, only up to this multiple
ROUND_S, CLOSING_S = {"cuda": 5.0, "cpu": 2.0}, 4.0  # about: one candidate a core, and a kernel's checks and timing


def measured_folders(out: Path, device: Device) -> dict[Path, Manifest]:
    found = {}
    for folder in tuned_folders(out) if out.is_dir() else []:
        with contextlib.suppress(InputError):  # a damaged folder is heard of where it is in the way
            if (manifest := read_manifest(folder)).measured and manifest.device.name == device.name:
                found[folder] = manifest
    return found


def distance(manifest: Manifest, wanted: KernelSpec) -> float:
    """By what factor the folder's forward kernel was tuned for another size. Infinite if it is no use."""
    tuned = manifest.problem.spec("forward")
    axis = next(iter(tuned.ranges), "m")
    size, tuned_size = getattr(wanted.shape, axis), getattr(tuned.shape, axis)
    kinds = {(spec.dtype, spec.precision, spec.epilogue) for spec in (tuned, wanted)}
    if (
        len(kinds) > 1
        or wanted.shape._replace(**{axis: tuned_size}) != tuned.shape
        or {*wanted.ranges} - {*tuned.ranges}
    ):
        return math.inf
    upwards = MEASURED_REACH if manifest.kernels["forward"].faster_sizes else REACH
    within = tuned_size / REACH <= size <= tuned_size * upwards if tuned.ranges else size == tuned_size
    return float(max(size / tuned_size, tuned_size / size)) if within else math.inf


def earlier_folder(job: Job, request: Request, device: Device, folders: dict[Path, Manifest]) -> Path | None:
    """The job's own folder, or for a recorded product whichever serves it best, under any name."""
    whole = {folder: manifest for folder, manifest in folders.items() if set(request.roles) <= set(manifest.kernels)}
    own = request.destination(device).folder
    if own in whole and whole[own].problem == request.problem and request.model in (None, whole[own].model):
        return own
    wanted = request.problem.spec("forward")
    distances = {folder: distance(manifest, wanted) for folder, manifest in whole.items() if job.usages}
    return min(
        (folder for folder in distances if distances[folder] < math.inf), key=distances.__getitem__, default=None
    )


def trials_left(request: Request, device: Device) -> list[int]:
    """For each kernel, by the trials that a search of its folder would resume from."""
    destination, limit = request.destination(device), request.trial_limit(device) or 0
    trials = read_trials(destination.partial / TRIALS) or read_trials(destination.folder / TRIALS) * (not request.force)
    tried = Counter(trial.role for trial in trials if trial.stage == "search")
    return [max(0, limit - tried[role]) for role in request.roles]


def carried_on(request: Request, folder: Path, manifest: Manifest, device: Device) -> Request | None:
    """The request that continues the folder's searches, if --trials asks for more than they have had."""
    if not request.trials:
        return None
    same = replace(request, problem=manifest.problem, model=manifest.model, backward=len(manifest.kernels) > 1)
    same = replace(same, seed=manifest.seed)  # trials with another seed would not be resumed
    if folder != same.destination(device).folder:
        same = replace(same, out=folder.parent, name=folder.name)
    tried = Counter(trial.role for trial in read_trials(folder / TRIALS) if trial.stage == "search")
    if min(tried[role] for role in same.roles) >= request.trials:
        return None
    room = any(tried[role] < min(request.trials, len(configs)) for role, configs in same.candidates(device).items())
    return same if room else None


def pending(jobs: list[Job], request_for: Callable[[Job], Request], device: Device) -> dict[Request, Job]:
    """The jobs that need tuning, those with no winners first. The others get their outcome."""
    waiting: dict[Request, Job] = {}
    owners: dict[Path, Job] = {}
    folders: dict[Path, Manifest] | None = None
    for job in jobs:
        if not job.suits(device.kind):
            job.outcome = ("failed" if job.failed else "not tuned") + f": {job.obstacle}" * bool(job.obstacle)
            continue
        try:
            request = request_for(job)
            device.check_serves(request.problem)
            folders = measured_folders(request.out, device) if folders is None else folders
            earlier = None if request.force else earlier_folder(job, request, device, folders)
            owner = owners.setdefault(folder := earlier or request.destination(device).folder, job)
            if owner is not job and not (earlier and owner.usages + job.usages):
                raise InputError(f"{folder} is taken by {owner.label}: give this one another name")
            job.outcome, job.folder = "tuned before" if earlier else "no time left", earlier
            wanted = carried_on(request, earlier, folders[earlier], device) if earlier else request
            if wanted and owner is job:
                wanted.destination(device).check_replaceable(wanted.problem, device, True, wanted.force)
                waiting[wanted] = job
        except InputError as error:
            job.outcome, job.failed = f"failed: {error}", True
    return dict(sorted(waiting.items(), key=lambda item: item[1].folder is not None))


def rough_seconds(request: Request, device: Device) -> float:
    """For a tune that --trials ends, where compiling takes most of the time."""
    at_once = min(request.jobs or math.inf, usable_cores())
    return sum(math.ceil(left / at_once) * ROUND_S[device.kind] + CLOSING_S for left in trials_left(request, device))
