"""Tunes many problems within one budget, and sums up what that gains."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from gemmsmith.artifact.fusion import Fusion
from gemmsmith.artifact.kinds import Record, read_record
from gemmsmith.artifact.manifest import Manifest
from gemmsmith.campaigns.jobs import Job
from gemmsmith.campaigns.planning import pending
from gemmsmith.campaigns.pools import Pool
from gemmsmith.serving.providers import choose, providers_of
from gemmsmith.targets.device import Device
from gemmsmith.tuning.request import Request

LEAST_KERNEL_S = 12.0  # what one round of compiling, the contract and the measurement take


@dataclass(frozen=True)
class JobSummary:
    """One job in the summary. Times are of all its recorded calls, or of one call for a table's row."""

    product: str
    folder: str | None
    calls: int
    before_us: float | None
    after_us: float | None
    outcome: str
    with_torch: str  # why some or all of it stays with torch
    failed: bool
    warnings: tuple[str, ...] = ()  # its folder's
    recorded: bool = True  # and not a row or a problem file

    @property
    def is_ruled_out(self) -> bool:
        return self.outcome.startswith("not tuned")


def allot(weights: list[float], seconds: float, workers: int, least_s: float) -> list[float]:
    """Seconds for as many of the first jobs as fit. Each gets `least_s`, and a share of the rest by its weight."""
    weights = weights[: max(1, int(seconds // least_s)) * workers]
    weights = weights if any(weights) else [1.0] * len(weights)  # products that were only captured have no time
    spare_s, total = max(0.0, seconds * workers - least_s * len(weights)), sum(weights)
    return [min(seconds, round(least_s + spare_s * weight / total, 1)) for weight in weights]


def rounds(waiting: dict[Request, Job], workers: int) -> Iterator[dict[Request, Job]]:
    """Each request carries the whole budget, which is divided here. What a round leaves of it goes to the next."""
    if not waiting or not (seconds := (first := next(iter(waiting))).seconds):
        yield waiting
        return
    queue, deadline, least_s = list(waiting.items()), time.monotonic() + seconds, LEAST_KERNEL_S * len(first.roles)
    while queue:
        shares = allot([job.weight for _, job in queue], seconds, workers, least_s)
        if workers == 1:  # no device would idle between rounds, so look at the clock after every problem
            shares = shares[:1]
        yield {replace(request, seconds=share): job for (request, job), share in zip(queue, shares, strict=False)}
        queue, seconds = queue[len(shares) :], deadline - time.monotonic()
        if seconds < least_s:
            return


def run(jobs: list[Job], request_for: Callable[[Job], Request], pool: Pool, tell: Callable[[Job], None]) -> None:
    """Fills in each job's outcome."""
    for chosen in rounds(pending(jobs, request_for, pool.device), pool.size):
        for request, failure in pool.tune(list(chosen)):
            job = chosen[request]
            if failure:
                job.outcome, job.failed = f"failed: {str(failure) or type(failure).__name__}", True
            else:
                job.outcome = "searched further" if job.folder else "tuned"
                job.folder = request.destination(pool.device).folder
            tell(job)


def line_for(job: Job, device: Device, out: Path) -> JobSummary:
    record = read_record(job.folder) if job.folder else None
    name = job.folder.relative_to(out).as_posix() if job.folder else None
    warnings = record.warnings if record else ()
    if not job.usages:
        return JobSummary(
            job.label, name, 1, *row_figures(job.folder, record, job), job.failed, warnings, recorded=False
        )

    providers = list(providers_of(job.folder, record)) if job.folder and isinstance(record, Manifest) else []
    after_us, reasons = 0.0, []
    for usage in job.usages:
        choice = choose(providers, usage.product, device)
        if isinstance(choice, str):
            reasons.append(choice if usage.product.device == device.kind else f"it ran on {usage.product.device}")
            after_us += usage.time_us
        else:
            after_us += usage.time_us / choice.ratio + usage.calls * choice.extra_us
    calls, with_torch = sum(usage.calls for usage in job.usages), "; ".join(dict.fromkeys(reasons))
    return JobSummary(job.label, name, calls, job.weight, after_us, job.outcome, with_torch, job.failed, warnings)


def row_figures(folder: Path | None, record: Record | None, job: Job) -> tuple[float | None, float | None, str, str]:
    """For a table's row or a problem file. A fused one is compared with the rival against which it does worse."""
    if isinstance(record, Fusion) and record.contest:
        speed, objection = record.contest.speed, record.contest.speed.objection
    elif folder and isinstance(record, Manifest) and (forward := record.kernels["forward"].speed):
        speed, objection = forward, next(providers_of(folder, record)).objection
    else:
        return None, None, job.outcome, "not tuned"
    before_us = speed.torch_sustained_us
    return before_us, before_us if objection else speed.sustained_us, job.outcome, objection or ""
