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

from gemmsmith.campaigns import campaign, pools
from gemmsmith.campaigns.campaign import Job
from gemmsmith.campaigns.summary import Summary, page_for
from gemmsmith.campaigns.table import read_table
from gemmsmith.errors import InputError
from gemmsmith.serving.workload import read_workload
from gemmsmith.spec.problem import Problem
from gemmsmith.tuning.request import Request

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
    device = options.device
    if recorded and not device:
        kinds = sorted({job.usages[0].product.device for job in tunable})
        device = max(kinds, key=lambda kind: sum(job.weight for job in tunable if job.suits(kind)))
    page = page_for(source, options.out)
    with pools.cluster_pool(scheduler, device) if scheduler else pools.local_pool(device) as pool:
        if not (count := sum(job.suits(pool.device.kind) for job in jobs)):
            raise InputError(f"{source} holds no product that ran on {pool.device.kind}: leave out --device")
        print(f"{count} problem{'s' * (count > 1)}, on {pool.size} x {pool.device.name}", file=sys.stderr)
        campaign.run(
            jobs,
            lambda job: replace(request_of(job), device=device),
            pool,
            lambda job: print(f"{job.label}: {job.outcome}", file=sys.stderr, flush=True),
        )
    summary = Summary(source.name, pool.device.name, recorded, [campaign.line_for(job, pool.device) for job in jobs])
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

    from gemmsmith.serving import recording  # imports torch

    path = output.absolute()
    sys.argv = [str(script), *(arguments or [])]
    sys.path.insert(0, str(script.resolve().parent))
    with recording.record(path) as calls:
        status = run_program(str(script.absolute()))
    if calls:
        print(f"Wrote {output}. Calls: {calls.total()}. Distinct products: {len(calls)}.", file=sys.stderr)
    else:
        print("No product ran in this process. Child processes are not recorded.", file=sys.stderr)
    sys.exit(status)


def run_program(script: str) -> str | int | None:
    """Returns what the program would exit with. Its errors look as they do without us."""
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as ending:
        return ending.code
    except KeyboardInterrupt:  # the usual end of a long training run
        return 130
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0
