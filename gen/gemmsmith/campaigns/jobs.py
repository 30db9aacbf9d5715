"""The problems that some files pose: workloads, lists of shapes and problem files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from types import MappingProxyType

from gemmsmith.artifact.fusion import title_of
from gemmsmith.artifact.program import Program
from gemmsmith.campaigns.table import read_table
from gemmsmith.errors import InputError
from gemmsmith.protocol.operator import BaseProblem
from gemmsmith.serving.causes import explained
from gemmsmith.serving.workload import Usage, Workload, grouped, read_workload, sizes_in
from gemmsmith.tuning.program_request import Source


@dataclass
class Job:
    label: str
    problem: BaseProblem | None  # None where no kernel could serve. Of a program, its first part's
    name: str | None = None
    usages: list[Usage] = field(default_factory=list)  # none for a table's row
    backward: bool = False  # whether its kernels for the backward pass are wanted
    source: Source = None
    weight: float = 1.0  # its claim on the budget: the recorded time, if there is one
    obstacle: str = ""  # why there is no problem
    outcome: str = ""
    failed: bool = False
    folder: Path | None = None  # once it holds measured winners

    def suits(self, kind: str) -> bool:
        """Whether this kind of device should tune it."""
        return self.problem is not None and all(usage.product.device == kind for usage in self.usages)


def workload_jobs(workload: Workload) -> list[Job]:
    jobs = []
    for dynamic, usages in grouped(workload.products):
        product, time_us = usages[0].product.forward, sum(usage.time_us for usage in usages)
        label = f"{product}, at {sizes_in(usages)} sizes" if dynamic else str(product)
        cause = product.tuning_obstacle
        problem, obstacle = (None, explained(product, cause)) if cause else (product.problem(dynamic), "")
        backward = any(usage.product.backward for usage in usages)
        jobs.append(Job(label, problem, usages=usages, backward=backward, weight=time_us, obstacle=obstacle))
    return sorted(jobs, key=lambda job: -job.weight)


def label_of(problem: BaseProblem, source: Source) -> str:
    return title_of(source) if isinstance(source, Program) else str(problem)


def read_jobs(
    paths: Sequence[Path], dtype: str | None, precision: str, files: Mapping[Path, Job] = MappingProxyType({})
) -> tuple[list[Job], list[str]]:
    """The recorded products, all workloads added up and the costliest first, then the rest. And notes on the files.

    `files` holds the job of each problem file among the paths.
    """
    workloads = [path for path in paths if path.suffix.lower() == ".json"]
    if workloads and (dtype or precision != "full"):
        flag = "--dtype" if dtype else "--precision"
        raise InputError(f"{flag} does not go with {workloads[0]}, which describes each problem itself")
    recorded = workload_jobs(sum(map(read_workload, workloads), Workload([])))
    listed, notes = list[Job](), list[str]()
    for path in paths:
        if path in files:
            listed.append(files[path])
        elif path not in workloads:
            table = read_table(path, dtype, precision)
            notes += [f"{path}: {note}" for note in table.notes]
            for row, number in table.rows.items():
                label = row.label if row.problem else f"{path.name}, row {number}: {row.label}"
                listed.append(Job(label, row.problem, row.name, [], not table.lists_gradients, obstacle=row.obstacle))

    distinct: dict[object, Job] = {(None, job.problem, "None"): job for job in recorded if job.problem}
    jobs, weight = list(recorded), fmean([job.weight for job in recorded] or [1.0])
    for job in listed:
        first = distinct.setdefault((job.name, job.problem or job.label, repr(job.source)), job)
        first.backward |= job.backward
        if first is job:
            job.weight = weight
            jobs.append(job)
    return jobs, notes
