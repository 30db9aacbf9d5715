"""What `tune --dry-run` shows. It reads folders and asks the device for its name, and writes nothing."""

import math
from dataclasses import asdict, dataclass

from gemmsmith.campaigns.campaign import LEAST_KERNEL_S, allot
from gemmsmith.campaigns.jobs import Job
from gemmsmith.campaigns.planning import rough_seconds
from gemmsmith.campaigns.pools import Pool
from gemmsmith.reports.console import plain_console, plain_table
from gemmsmith.tuning import making
from gemmsmith.tuning.request import Request


@dataclass(frozen=True)
class DryRunLine:
    product: str
    outcome: str
    folder: str | None
    kernels: int
    seconds: float


@dataclass(frozen=True)
class DryRun:
    device: str
    workers: int
    lines: list[DryRunLine]
    notes: list[str]

    @classmethod
    def of(cls, jobs: list[Job], waiting: dict[Request, Job], pool: Pool, notes: list[str]) -> "DryRun":
        steps, shares = {}, [math.inf] * len(waiting)
        if waiting and (seconds := (first := next(iter(waiting))).seconds):
            weights = [job.weight for job in waiting.values()]
            shares = allot(weights, seconds, pool.size, LEAST_KERNEL_S * len(first.roles))
        for (request, job), share in zip(waiting.items(), shares, strict=False):
            needed = rough_seconds(request, pool.device) if request.trial_limit(pool.device) else share
            outcome, folder = "to search further" if job.folder else "to tune", request.destination(pool.device).folder
            kernels = sum(len(search.roles) for search in making.searches(request, pool.device))
            steps[id(job)] = DryRunLine(job.label, outcome, str(folder), kernels, min(share, needed))
        lines = [
            steps.get(id(job), DryRunLine(job.label, job.outcome, str(job.folder) if job.folder else None, 0, 0))
            for job in jobs
        ]
        return cls(pool.device.name, pool.size, lines, notes)

    @property
    def seconds(self) -> float:
        times = [line.seconds for line in self.lines]
        return round(max(sum(times) / self.workers, *times), 1)

    def as_json(self) -> dict[str, object]:
        return {**asdict(self), "dry_run": True, "seconds": self.seconds}

    def show(self) -> None:
        table = plain_table("product", "plan", "kernels", "seconds", "folder", collapse_padding=False)
        for line in self.lines:
            work = (str(line.kernels), f"{line.seconds:.0f}") if line.kernels else ("", "")
            table.add_row(line.product, line.outcome, *work, line.folder)
        console, count = plain_console(), sum(bool(line.kernels) for line in self.lines)
        console.print(table)
        time = f"{self.seconds:.0f} s" if self.seconds < 180 else f"{self.seconds / 60:.0f} minutes"
        total = f"{count} of {len(self.lines)} to tune on {self.workers} x {self.device}, in roughly {time}"
        console.print(f"{total if count else 'Nothing is left to tune'}. Nothing was written.", soft_wrap=True)
