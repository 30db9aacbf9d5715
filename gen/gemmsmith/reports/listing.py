"""A line for each of many folders: on the console, as JSON, and as a page that links their reports."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from gemmsmith.artifact.kinds import Record, records_in
from gemmsmith.artifact.library import Library
from gemmsmith.artifact.manifest import REPORT, Manifest
from gemmsmith.artifact.records import OUTDATED
from gemmsmith.codegen.render import render
from gemmsmith.errors import InputError
from gemmsmith.protocol.operator import arithmetic_name
from gemmsmith.reports.console import plain_console, plain_table, printable
from gemmsmith.reports.library import band_of, points_of

HEADINGS = ("folder", "problem", "device", "verdict", "gradients", "state")


@dataclass(frozen=True)
class Line:
    folder: str
    state: str  # damaged, edited, outdated, unmeasured or measured: the first that applies
    detail: str = ""
    problem: str | None = None
    device: str | None = None
    arch: str | None = None
    verdict: str | None = None  # the forward kernel's or the whole function's, in a loop
    speedup: float | None = None
    gradients: dict[str, dict[str, object]] = field(default_factory=dict)  # by role, the same two

    @property
    def cells(self) -> list[str]:
        gradients = ", ".join(verdict_cell(one["verdict"], one["speedup"]) for one in self.gradients.values())
        device = self.device if self.device == self.arch else f"{self.device} ({self.arch})"
        cells = (self.folder, self.problem, device, verdict_cell(self.verdict, self.speedup), gradients)
        return [printable(cell or "") for cell in (*cells, ": ".join(filter(None, [self.state, self.detail])))]


def verdict_cell(verdict: object, speedup: object) -> str:
    """An unsteady timing proves nothing, so it shows no figure."""
    shown = isinstance(speedup, float) and verdict != "unsteady"
    return f"{speedup:.2f}x {verdict}" if shown else str(verdict or "")


def state_of(record: Record, edited: list[str]) -> tuple[str, str]:
    """And its detail."""
    if edited:
        return "edited", ", ".join(edited)
    if OUTDATED in record.quirks:
        return "outdated", "`gemmsmith upgrade` mends it"
    return "measured" if record.measured else "unmeasured", ""


def figures_of(record: Record) -> tuple[str | None, float | None, dict[str, dict[str, object]]]:
    """A line's verdict, speed-up and gradients."""
    if isinstance(record, Library):
        if not (points := points_of(record, record.held_out)):
            return None, None, {}
        band = band_of(points)
        return f"on average, serving {band.served} of {band.shapes} shapes", band.use, {}
    if isinstance(record, Manifest):
        speeds = {role: winner.speed for role, winner in record.kernels.items() if winner.speed}
    else:
        speeds = {"forward": record.contest.speed} if record.contest else {}
    forward = speeds.pop("forward", None)
    gradients = {role: {"verdict": speed.label, "speedup": speed.sustained_ratio} for role, speed in speeds.items()}
    return (forward.label, forward.sustained_ratio, gradients) if forward else ("never measured", None, gradients)


def line_of(folder: Path) -> Line:
    try:
        record = records_in(folder)[folder]  # a damaged part is heard of as such
        (state, detail), name = state_of(record, record.edited_sources(folder)), record.title
    except (InputError, OSError) as error:
        return Line(str(folder), "damaged", str(error))
    if isinstance(record, Manifest):
        problem = record.problem
        name = f"{problem} in {arithmetic_name(problem.arithmetic, problem.precision)}"
        name += f", any {problem.dynamic}" * bool(problem.dynamic)
    return Line(str(folder), state, detail, name, record.device.name, record.device.arch, *figures_of(record))


def print_lines(lines: list[Line]) -> None:
    table = plain_table(*HEADINGS)
    for line in lines:
        table.add_row(*line.cells, style="yellow" if line.state in ("damaged", "edited") else None)
    plain_console().print(table)


def render_index(folders: list[Path], page: Path) -> bytes:
    """Names and links are relative to `page`, so that the tree can be moved."""
    rows = []
    for folder in folders:
        place, line = os.path.relpath(folder, page.parent), line_of(folder)
        link = f"{place}/{REPORT}" if (folder / REPORT).is_file() else None
        rows.append((printable(place), link and quote(os.fsencode(link)), line.cells[1:]))
    return render("report/index.html.j2", rows=rows, headings=HEADINGS).encode(errors="replace")
