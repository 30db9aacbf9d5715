"""Which jobs need tuning, given what is tuned already, and about how long they will take."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gemmsmith.artifact.finding import tuned_folders
from gemmsmith.artifact.kinds import Record, read_record, records_in
from gemmsmith.artifact.manifest import Manifest
from gemmsmith.artifact.trials import TRIALS, read_trials
from gemmsmith.campaigns.jobs import Job
from gemmsmith.errors import InputError
from gemmsmith.protocol.operator import BaseSpec
from gemmsmith.runtime.compiling import usable_cores
from gemmsmith.targets.device import Device
from gemmsmith.tuning import making
from gemmsmith.tuning.request import Request

# A kernel tuned with --dynamic-rows at 1,024 rows is reused for 64 to 16,384 rows. If it beat torch, only up to 4,096,
# since `use` takes it only at sizes where it was timed.
REACH, MEASURED_REACH = 16, 4
ROUND_S, CLOSING_S = {"cuda": 5.0, "cpu": 2.0}, 4.0  # about: one candidate a core, and a kernel's checks and timing


def measured_folders(out: Path, device: Device) -> dict[Path, Record]:
    found = {}
    for folder in tuned_folders(out) if out.is_dir() else []:
        with contextlib.suppress(InputError):  # a damaged folder is heard of where it is in the way
            if (record := read_record(folder)).measured and record.device.name == device.name:
                found[folder] = record
    return found


def distance(manifest: Manifest, wanted: BaseSpec) -> float:
    """By what factor the folder's forward kernel was tuned for another size. Infinite if it is no use."""
    tuned = manifest.problem.spec("forward")
    if tuned.op != wanted.op or not tuned.stands_for(wanted):
        return math.inf
    factors = [getattr(wanted.shape, axis) / getattr(tuned.shape, axis) for axis in tuned.ranges]
    upwards = MEASURED_REACH if manifest.kernels["forward"].faster_sizes else REACH
    return float(math.prod(max(one, 1 / one) if 1 / REACH <= one <= upwards else math.inf for one in factors))


def modules_in(folder: Path) -> dict[Path, Manifest]:
    """The folder's own, or its parts'."""
    return {home: record for home, record in records_in(folder).items() if isinstance(record, Manifest)}


def earlier_folder(job: Job, request: Request, device: Device, folders: dict[Path, Record]) -> Path | None:
    """A folder that makes tuning needless: the job's own or, for a recorded product, the nearest in size."""

    def has_roles(record: Record) -> bool:
        return isinstance(record, Manifest) and {*record.problem.tuned_roles(request.backward)} <= {*record.kernels}

    own = request.destination(device).folder
    same = own in folders and folders[own].subject == making.subject(request)
    if same and all(has_roles(one) and request.model in (None, one.model) for one in modules_in(own).values()):
        return own
    whole = {folder: one for folder, one in folders.items() if isinstance(one, Manifest) and has_roles(one)}
    wanted = request.problem.spec("forward")
    distances = {folder: distance(manifest, wanted) for folder, manifest in whole.items() if job.usages}
    return min(
        (folder for folder in distances if distances[folder] < math.inf), key=distances.__getitem__, default=None
    )


def tried_in(folder: Path) -> Counter[str]:
    return Counter(trial.role for trial in read_trials(folder / TRIALS) if trial.stage == "search")


def trials_left(request: Request, device: Device) -> list[int]:
    """How many trials each kernel still needs, given those that its search would resume from."""
    limit, home, left = request.trial_limit(device) or 0, request.destination(device).folder, list[int]()
    for search in making.searches(request, device):
        at = search.destination(device)
        replaced = home if search is request else home / at.folder.name
        logs = [at.partial, *[at.folder] * (search is not request), *[replaced] * (not request.force)]
        tried = next(filter(None, map(tried_in, logs)), Counter[str]())
        left += [max(0, limit - tried[role]) for role in search.roles]
    return left


def carried_on(request: Request, folder: Path, record: Record, device: Device) -> Request | None:
    """The request that continues the folder's searches, if --trials asks for more than they have had."""
    if not request.trials:
        return None
    modules = modules_in(folder)
    first = next(iter(modules.values()))
    same = replace(request, problem=first.problem, model=first.model, backward=len(first.kernels) > 1)
    same = replace(same, seed=record.seed)  # trials with another seed would not be resumed
    if folder != same.destination(device).folder:
        same = replace(same, out=folder.parent, name=folder.name)
    for search, tried in zip(making.searches(same, device), map(tried_in, modules), strict=True):
        if min(tried[role] for role in search.roles) < request.trials and any(
            tried[role] < min(request.trials, len(configs)) for role, configs in search.candidates(device).items()
        ):
            return same
    return None


def pending(jobs: list[Job], request_for: Callable[[Job], Request], device: Device) -> dict[Request, Job]:
    """The jobs that need tuning, those with no winners first. The others get their outcome."""
    waiting: dict[Request, Job] = {}
    owners: dict[Path, Job] = {}
    folders: dict[Path, Record] | None = None
    for job in jobs:
        if not job.suits(device.kind):
            cause = job.obstacle or f"it ran on {job.usages[0].product.device}, and this run tunes on {device.kind}"
            job.outcome = f"{'failed' if job.failed else 'not tuned'}: {cause}"
            continue
        try:
            request = request_for(job)
            request.problem.check_device(device)
            folders = measured_folders(request.out, device) if folders is None else folders
            earlier = None if request.force else earlier_folder(job, request, device, folders)
            owner = owners.setdefault(folder := earlier or request.destination(device).folder, job)
            if owner is not job and not (earlier and owner.usages + job.usages):
                raise InputError(f"{folder} is taken by {owner.label}: give this one another name")
            job.outcome, job.folder = "tuned before" if earlier else "no time left", earlier
            wanted = carried_on(request, earlier, folders[earlier], device) if earlier else request
            if wanted and owner is job:
                making.check_destination(wanted, device)
                waiting[wanted] = job
        except InputError as error:
            job.outcome, job.failed = f"failed: {error}", True
    return dict(sorted(waiting.items(), key=lambda item: item[1].folder is not None))


def rough_seconds(request: Request, device: Device) -> float:
    """For a tune that --trials ends, where compiling takes most of the time."""
    at_once = min(request.jobs or math.inf, usable_cores())
    return sum(math.ceil(left / at_once) * ROUND_S[device.kind] + CLOSING_S for left in trials_left(request, device))
