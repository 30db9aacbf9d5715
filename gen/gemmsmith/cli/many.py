"""`tune` for a workload or a table of shapes."""

import json
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import typer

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
