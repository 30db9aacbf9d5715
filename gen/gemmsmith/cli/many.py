"""`tune` and `emit` for many problems: workloads, lists of shapes and several problem files."""

import contextlib
import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import typer

from gemmsmith.artifact.program import Program
from gemmsmith.campaigns import campaign, pools
from gemmsmith.campaigns.dry_run import DryRun
from gemmsmith.campaigns.jobs import Job, label_of, read_jobs
from gemmsmith.campaigns.planning import pending
from gemmsmith.campaigns.summary import Summary, page_for
from gemmsmith.cli.operands import Flags, check_problem_file, problem_of
from gemmsmith.errors import InputError
from gemmsmith.ops.matmul.problem import Problem
from gemmsmith.protocol.operator import BaseProblem
from gemmsmith.reports.console import printable
from gemmsmith.reports.page import write_report
from gemmsmith.reports.views import print_made, summary_of
from gemmsmith.targets.device import nominal_device
from gemmsmith.tuning import making
from gemmsmith.tuning.program_request import coming_from
from gemmsmith.tuning.request import Request

MOST_NOTES, MOST_CAUSES = 20, 3  # on the console


@dataclass(frozen=True)
class Options:
    request_for: Callable[[BaseProblem, bool], Request]  # takes whether gradients are wanted
    scheduler: str | None
    dry_run: bool
    as_json: bool


def tell(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def show_dry_run(plan: DryRun, as_json: bool) -> None:
    print(json.dumps(plan.as_json())) if as_json else plan.show()


def plan_one(request: Request, label: str, as_json: bool) -> None:
    """A problem that is named alone is tuned even where its folder holds winners."""
    job = Job(label, request.problem)
    with pools.local_pool(request.device) as pool:
        request.candidates(pool.device)
        making.check_destination(request, pool.device)
        show_dry_run(DryRun.of([job], {request: job}, pool, []), as_json)


def emit_files(paths: list[Path], request_of: Callable[[Path], Request], arch: str, as_json: bool) -> NoReturn:
    """A file that is refused stops no other. As for `tune`, the exit status is then 1."""
    device, owners, rows = nominal_device(arch), dict[Path, Path](), list[dict[str, object]]()
    for path in paths:
        check_problem_file(path)
    for path in paths:
        try:
            request = request_of(path)
            if (owner := owners.setdefault(folder := request.destination(device).folder, path)) != path:
                raise InputError(f"{folder} is taken by {owner}: give this one another name")
            making.emit(request, arch, write_report)
        except InputError as error:
            rows.append({"file": str(path), "error": str(error).removeprefix(f"{path}: ")})
            tell(printable(f"gemmsmith: {path}: {rows[-1]['error']}"))
            continue
        rows.append({"file": str(path), "error": None, **summary_of(folder)})
        if not as_json:
            print_made(folder)
    if as_json:
        print(json.dumps(rows))
    raise typer.Exit(1 if any(row["error"] for row in rows) else 0)


def problem_file_job(path: Path, flags: Flags) -> Job:
    try:
        problem, source = problem_of([re.sub("^-", "./-", str(path))], flags)
        label = label_of(problem, source) if isinstance(source, Program) else f"{path}: {problem}"
        return Job(label, problem, backward=True, source=source)
    except InputError as error:
        return Job(str(path), None, obstacle=str(error).removeprefix(f"{path}: "), failed=True)


def why_nothing(jobs: list[Job]) -> str:
    """The first product for each of the first causes."""
    firsts: dict[str, Job] = {}
    for job in jobs:
        firsts.setdefault(job.obstacle, job)
    causes = [f"{job.label}: {cause}" for cause, job in firsts.items()]
    return ". ".join(causes[:MOST_CAUSES]) or "No product ran while the program was recorded"


def tune_files(paths: list[Path], given: Flags, options: Options) -> None:
    files = {path: problem_file_job(path, given) for path in paths if path.suffix == ".py"}
    jobs, notes = read_jobs(paths, given.get("dtype"), given.get("precision", "full"), files)
    if not any(job.problem for job in jobs):
        holds = f"{' and '.join(map(str, paths))} hold{'s' * (len(paths) == 1)}"
        raise InputError(f"{holds} no product that can be tuned. {why_nothing(jobs)}")
    for note in notes[:MOST_NOTES] + [f"and {len(notes) - MOST_NOTES} more"] * (len(notes) > MOST_NOTES):
        tell(f"note: {note}")

    def request_of(job: Job) -> Request:
        assert job.problem
        request = options.request_for(job.problem, job.backward)
        return coming_from(job.source, replace(request, name=job.name, device=device))

    tunable = [job for job in jobs if job.problem]
    flags = options.request_for(Problem((1,), (1,)), False)
    kinds = sorted({usage.product.device for job in tunable for usage in job.usages})
    busiest = max(kinds, key=lambda kind: sum(job.weight for job in tunable if job.suits(kind)), default=None)
    device, source = flags.device or busiest, ", ".join(path.name for path in paths)
    page = page_for(paths, flags.out)
    with contextlib.ExitStack() as stack:
        try:
            workers = pools.cluster_pool(options.scheduler, device) if options.scheduler else pools.local_pool(device)
            pool = stack.enter_context(workers)
        except InputError as error:
            if options.scheduler or flags.device or not busiest:
                raise
            raise InputError(f"the products of {source} ran mostly on {busiest}, and {error}") from None
        if not (count := sum(job.suits(pool.device.kind) for job in jobs)):
            raise InputError(f"no product of {source} ran on {pool.device.kind}: leave out --device")
        if options.dry_run:
            show_dry_run(DryRun.of(jobs, pending(jobs, request_of, pool.device), pool, notes), options.as_json)
            raise typer.Exit(1 if any(job.failed for job in jobs) else 0)
        tell(f"{count} problem{'s' * (count > 1)}, on {pool.size} x {pool.device.name}")
        campaign.run(jobs, request_of, pool, lambda job: tell(f"{job.label}: {job.outcome}"))
    lines = [campaign.line_for(job, pool.device, flags.out) for job in jobs]
    summary = Summary(source, pool.device.name, any(job.usages for job in jobs), lines, notes)
    summary.write(page)
    print(json.dumps(summary.as_json(page))) if options.as_json else summary.show(page)
    raise typer.Exit(1 if any(job.failed for job in jobs) else 0)
