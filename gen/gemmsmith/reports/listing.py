"""A line for each of many folders: on the console, as JSON, and as a page that links their reports."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from rich import box
from rich.table import Table

from gemmsmith.artifact.library import read_library
from gemmsmith.artifact.manifest import FORMAT, REPORT, is_library, read_manifest
from gemmsmith.codegen.render import render
from gemmsmith.errors import InputError
from gemmsmith.reports.comparison import printable
from gemmsmith.reports.console import plain_console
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
    verdict: str | None = None  # the forward kernel's, in a loop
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


def line_of(folder: Path) -> Line:
    try:
        return library_line(folder) if is_library(folder) else module_line(folder)
    except (InputError, OSError) as error:
        return Line(str(folder), "damaged", str(error))


def module_line(folder: Path) -> Line:
    manifest = read_manifest(folder)
    problem, device, edited = manifest.problem, manifest.device, manifest.edited_sources(folder)
    state = "measured" if manifest.measured else "unmeasured"
    if edited or manifest.format < FORMAT:
        state = "edited" if edited else "outdated"
    detail = ", ".join(edited) or "`gemmsmith upgrade` mends it" * (state == "outdated")
    arithmetic = problem.dtype if problem.precision == "full" else problem.precision
    name = f"{problem} in {arithmetic}" + f", any {problem.dynamic}" * bool(problem.dynamic)
    speeds = {role: winner.speed for role, winner in manifest.kernels.items() if winner.speed}
    forward = speeds.pop("forward", None)
    verdict, speedup = (forward.label, forward.sustained_ratio) if forward else ("never measured", None)
    gradients = {role: {"verdict": speed.label, "speedup": speed.sustained_ratio} for role, speed in speeds.items()}
    return Line(str(folder), state, detail, name, device.name, device.arch, verdict, speedup, gradients)


def library_line(folder: Path) -> Line:
    library = read_library(folder)
    edited, points = library.edited_sources(folder), points_of(library, library.held_out)
    band = band_of(points) if points else None
    verdict = (f"on average, serving {band.served} of {band.shapes} shapes", band.use) if band else (None, None)
    facts = (f"any shape in {library.spec.dtype}", library.device.name, library.device.arch)
    return Line(str(folder), "edited" if edited else "measured", ", ".join(edited), *facts, *verdict)


def print_lines(lines: list[Line]) -> None:
    table = Table(*HEADINGS, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in table.columns:
        column.overflow = "fold"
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
