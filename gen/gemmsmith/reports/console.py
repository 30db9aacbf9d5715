"""Progress while tuning, and the table at the end."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Table

from gemmsmith.artifact.kinds import Record
from gemmsmith.artifact.manifest import Manifest
from gemmsmith.reports.encoding import any_encoding
from gemmsmith.reports.figures import duration
from gemmsmith.tuning.kernel_tuner import Status


def plain_console(stderr: bool = False) -> Console:
    """Prints users' text as it is, and into a file without wrapping it."""
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000
    return console


def summary_line(status: Status) -> str:
    parts = [f"{status.tried}/{status.limit} trials" if status.limit else f"{status.tried} trials"]
    if not (status.limit or status.tried):
        return status.activity
    parts += [f"{status.failed} failed"] if status.failed else []
    parts += [f"best {duration(status.best_us)}"] if status.best_us else []
    return f"{', '.join(parts)}: {status.activity}"


@contextlib.contextmanager
def progress() -> Iterator[Callable[[Status], None]]:
    """Bars on a terminal; elsewhere a line whenever the activity changes. Both go to standard error."""
    console = plain_console(stderr=True)
    columns = (
        TextColumn("{task.description:8}"),
        BarColumn(20),
        TimeElapsedColumn(),
        TextColumn("{task.fields[line]}"),
    )
    tasks: dict[str, TaskID] = {}
    activities: dict[str, str] = {}

    def watch(status: Status) -> None:
        if status.role not in tasks:
            tasks[status.role] = bars.add_task(status.role, total=status.limit, line="")
        bars.update(tasks[status.role], completed=status.tried, line=summary_line(status))
        if bars.disable and activities.get(status.role) != status.activity:
            console.print(f"{status.role}: {summary_line(status)}")
        activities[status.role] = status.activity

    bars = Progress(*columns, console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal)
    with any_encoding(), contextlib.nullcontext() if bars.disable else bars:
        yield watch


def kernel_table(manifests: dict[str, Manifest]) -> Table:
    """Each manifest comes under what goes before its kernels' names."""
    table = Table("kernel", "winner", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("back to back", "time", "TFLOP/s", "in bursts", "error", "torch's"):
        table.add_column(heading, justify="right")
    for prefix, manifest in manifests.items():
        for role, winner in manifest.kernels.items():
            if (speed := winner.speed) and winner.accuracy:
                normal, flops = winner.accuracy.verdicts[0], manifest.problem.spec(role).flops
                looped = (f"{speed.sustained_ratio:.2f}x {speed.label}", duration(speed.sustained_us))
                rates = (f"{flops / speed.sustained_us / 1e6:.3g}", f"{speed.ratio:.2f}x")
                errors = (f"{normal.ours.norm:.1e}", f"{normal.torch.norm:.1e}")
                table.add_row(prefix + role, winner.family, *looped, *rates, *errors)
    return table


@any_encoding()
def print_summary(manifest: Manifest, folder: Path) -> None:
    console = plain_console()
    console.print(f"{manifest.problem}, {manifest.problem.arithmetic}, on {manifest.device.name}", style="bold")
    losses = [role for role, winner in manifest.kernels.items() if winner.speed and winner.speed.label == "slower"]
    if manifest.measured:
        console.print(kernel_table({"": manifest}))
    for role, winner in manifest.kernels.items():
        console.print(f"{role}: {winner}", style="dim", soft_wrap=True)
    if losses:
        console.print(f"torch is faster here: {', '.join(losses)}.", style="yellow")
    print_ending(console, manifest, folder)


def print_ending(console: Console, record: Record, folder: Path) -> None:
    for warning in record.warnings:
        console.print(f"warning: {warning}", style="yellow", soft_wrap=True)
    unmeasured = "" if record.measured else ", unmeasured: these are the cost model's picks"
    console.print(f"Saved in {folder}{unmeasured}", soft_wrap=True)


def summary_json(manifest: Manifest, folder: Path) -> dict[str, object]:
    """The manifest, with the figures that follow from it."""
    results = {role: winner.speed.figures() for role, winner in manifest.kernels.items() if winner.speed}
    return {"folder": str(folder), "results": results, **manifest.as_json()}
