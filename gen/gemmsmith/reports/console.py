"""Progress while tuning, and the table at the end."""

import contextlib
import keyword
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Table

from gemmsmith.artifact.kinds import Record
from gemmsmith.artifact.library import Library
from gemmsmith.artifact.manifest import REPORT, Manifest
from gemmsmith.reports.encoding import any_encoding
from gemmsmith.reports.figures import duration, ranges
from gemmsmith.tuning.kernel_tuner import Status


def plain_console(stderr: bool = False) -> Console:
    """Prints users' text as it is, and into a file without wrapping it."""
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000
    return console


def plain_table(*headings: str, figures: slice = slice(0), collapse_padding: bool = True) -> Table:
    """The columns in `figures` are set to the right. In the others, a long word is folded and not cut off."""
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=collapse_padding)
    for column in table.columns:
        column.overflow = "fold"
    for column in table.columns[figures]:
        column.justify = "right"
    return table


def printable(text: str) -> str:
    """One line, in which a stranger's manifest or a compiler cannot send the terminal an order."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in " ".join(text.splitlines()))


def say(console: Console, text: str, style: str | None = None) -> None:
    console.print(printable(text), style=style, soft_wrap=True)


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
    headings = ["back to back", "time", "torch's time", "TFLOP/s", "in bursts", "error", "torch's error"]
    table = plain_table("kernel", "winner", *headings, figures=slice(2, None))
    if plain_console().width < 110:  # like this, it fits 80 columns
        table.padding = 0
        for column, name in zip(table.columns[2:], headings, strict=True):
            column.header = name.replace(" ", "\n") if name.count(" ") == 1 else name
    for prefix, manifest in manifests.items():
        for role, winner in manifest.kernels.items():
            if (speed := winner.speed) and winner.accuracy:
                normal, flops = winner.accuracy.verdicts[0], manifest.problem.spec(role).flops
                times = map(duration, (speed.sustained_us, speed.torch_sustained_us))
                looped = (f"{speed.sustained_ratio:.2f}x {speed.label}", *times)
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
        if span := ranges(winner, manifest.problem.spec(role)):
            console.print(f"{role} beat torch with {span}. `use` takes it at no other size.", soft_wrap=True)
    if losses:
        console.print(f"torch is faster here: {', '.join(losses)}.", style="yellow")
    print_ending(console, manifest, folder)


def usage_line(record: Record, folder: Path) -> str:
    """The Python that takes the folder into a program that runs in the current directory."""
    here = Path(os.path.relpath(folder))
    path = str(folder if ".." in here.parts else here)
    if isinstance(record, Library):
        return f"with gemmsmith.use({path!r}):"
    if not isinstance(record, Manifest):
        name = "ModelNew" if record.program.origin.endswith(".py") else "fused"
    else:
        name = "ModelNew" if record.model else record.problem.function
    if all(part.isidentifier() and not keyword.iskeyword(part) for part in here.parts or ["."]):
        return f"from {'.'.join(here.parts)} import {name}"
    return f"{name} = gemmsmith.load({path!r}).{name}"


def print_ending(console: Console, record: Record, folder: Path) -> None:
    for warning in record.warnings:
        console.print(f"warning: {warning}", style="yellow", soft_wrap=True)
    unmeasured = "" if record.measured else ", unmeasured: these are the cost model's picks"
    console.print(f"Saved in {folder}{unmeasured}", soft_wrap=True)
    console.print(f"Use it: {usage_line(record, folder)}\nReport: {folder / REPORT}", soft_wrap=True)


def summary_json(manifest: Manifest, folder: Path) -> dict[str, object]:
    """The manifest, with the figures that follow from it."""
    results = {role: winner.speed.figures() for role, winner in manifest.kernels.items() if winner.speed}
    return {"folder": str(folder), "results": results, **manifest.as_json()}
