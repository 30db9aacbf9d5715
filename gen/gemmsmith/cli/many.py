"""`tune` for a workload or a table of shapes, and `record`, which makes a workload."""

import json
import runpy
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gemmsmith.errors import InputError
from gemmsmith.problem import Problem
from gemmsmith.tuning.request import Request
from gemmsmith.workloads import campaign, crews
from gemmsmith.workloads.campaign import Job
from gemmsmith.workloads.summary import Summary, page_for
from gemmsmith.workloads.table import read_table
from gemmsmith.workloads.workload import read_workload

SUFFIXES = (".json", ".csv", ".tsv")


def tune_many(
    source: Path, request_for: Callable[[Problem, bool], Request], backward: bool, scheduler: str | None, as_json: bool
) -> None:
    recorded = source.suffix.lower() == ".json"
    if recorded:
        jobs = campaign.workload_jobs(read_workload(source))
    else:
        jobs = [
            Job(f"{name}: {problem}" if name else str(problem), problem, name) for name, problem in read_table(source)
        ]
    tunable = [job for job in jobs if job.problem]
    if not tunable:
        raise InputError(f"{source} holds no product that can be tuned")

    def request_of(job: Job) -> Request:
        assert job.problem
        # A workload lists its backward products by themselves.
        return replace(request_for(job.problem, backward and not recorded), name=job.name)

    options = request_of(tunable[0])
    device = options.device or (tunable[0].usages[0].product.device if recorded else None)
    page = page_for(source, options.out)
    with crews.cluster_crew(scheduler, device) if scheduler else crews.local_crew(device) as crew:
        print(f"{len(tunable)} problems, on {crew.width} x {crew.device.name}", file=sys.stderr)
        campaign.run(
            jobs,
            lambda job: replace(request_of(job), device=device),
            crew,
            lambda job: print(f"{job.label}: {job.outcome}", file=sys.stderr, flush=True),
        )
    summary = Summary(source.name, crew.device.name, recorded, [campaign.line_for(job, crew.device) for job in jobs])
    summary.write(page)
    if as_json:
        print(json.dumps(summary.as_json(page)))
    else:
        summary.show(page)
    raise typer.Exit(1 if any(job.failed for job in jobs) else 0)


def record(
    script: Annotated[Path, Argument(help="A Python program, which is executed.")],
    arguments: Annotated[list[str] | None, Argument(help="The program's own arguments.")] = None,
    output: Annotated[Path, Option("--output", "-o", help="The workload file to write.")] = Path("workload.json"),
) -> None:
    """Run a program, and note every mm, addmm and bmm in it, for `tune WORKLOAD.json`."""
    if not script.is_file():
        raise InputError(f"there is no file {script}")
    if output.suffix.lower() != ".json":
        raise InputError(f"{output} must end in .json, by which `tune` knows a workload")

    from gemmsmith.workloads import recording  # imports torch

    path = output.absolute()
    recording.check_output(path)
    sys.argv = [str(script), *(arguments or [])]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        with recording.record(path):
            runpy.run_path(str(script), run_name="__main__")
    except Exception as error:  # the program's own, which must look as it does without us
        sys.excepthook(type(error), error, error.__traceback__)
        raise typer.Exit(1) from None
    finally:
        if path.exists():
            print(f"{output} lists {len(read_workload(path).products)} distinct products.", file=sys.stderr)
