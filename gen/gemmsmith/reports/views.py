"""How each kind of folder is shown and checked."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from gemmsmith.artifact.fusion import Fusion
from gemmsmith.artifact.kinds import read_record
from gemmsmith.artifact.library import Library
from gemmsmith.artifact.manifest import Manifest, kind_of
from gemmsmith.reports import console, fusion, library
from gemmsmith.reports.fusion_reproduce import FusionReproduction
from gemmsmith.reports.library_reproduce import LibraryReproduction
from gemmsmith.reports.module_page import render_module_report
from gemmsmith.reports.module_reproduce import ModuleReproduction
from gemmsmith.reports.reproduction import TOLERANCE, Reproduction, check_tolerance


class FolderView(NamedTuple):
    page: Callable[[Path], bytes]
    print_summary: Callable[[Any, Path], None]  # these two take the folder's record
    summary_json: Callable[[Any, Path], dict[str, object]]
    reproduction: type[Reproduction[Any]]


VIEWS = {
    Manifest.kind: FolderView(render_module_report, console.print_summary, console.summary_json, ModuleReproduction),
    Library.kind: FolderView(library.render_page, library.print_library, library.library_json, LibraryReproduction),
    Fusion.kind: FolderView(fusion.render_page, fusion.print_fusion, fusion.fusion_json, FusionReproduction),
}


def view_of(folder: Path) -> FolderView:
    """A module's reader says what is wrong with a folder of no known kind."""
    return VIEWS.get(kind_of(folder), VIEWS[Manifest.kind])


def print_made(folder: Path) -> None:
    view_of(folder).print_summary(read_record(folder), folder)


def summary_of(folder: Path) -> dict[str, object]:
    return view_of(folder).summary_json(read_record(folder), folder)


def reproduce(
    folder: Path, tolerance: float = TOLERANCE, device: str | None = None, watch: Callable[[str], None] = lambda _: None
) -> Reproduction[Any]:
    check_tolerance(tolerance)
    result = view_of(folder).reproduction(folder, read_record(folder), tolerance, watch)
    result.run(device)
    return result
