"""A line for each of many folders: on the console, as JSON, and as a page that links their reports."""

import os
from pathlib import Path
from urllib.parse import quote

from rich import box
from rich.table import Table

from gemmsmith.artifact.manifest import REPORT
from gemmsmith.codegen.render import render
from gemmsmith.errors import InputError
from gemmsmith.reports.console import plain_console, printable
from gemmsmith.reports.lines import Line
from gemmsmith.reports.views import view_of

HEADINGS = ("folder", "problem", "device", "verdict", "gradients", "state")


def line_of(folder: Path) -> Line:
    try:
        return view_of(folder).line(folder)
    except (InputError, OSError) as error:
        return Line(str(folder), "damaged", str(error))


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
