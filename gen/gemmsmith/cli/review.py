"""`list`, `report` and `reproduce`: the commands that read folders."""

import json
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from gemmsmith.artifact.finding import required_folders, tuned_folders
from gemmsmith.artifact.kinds import records_in
from gemmsmith.cli.make import Json
from gemmsmith.errors import GemmsmithError, InputError
from gemmsmith.reports import listing, views
from gemmsmith.reports.console import printable
from gemmsmith.reports.page import holds_other_work, render_report, write_report
from gemmsmith.reports.reproduction import TOLERANCE, ExitStatus, check_tolerance
from gemmsmith.targets.device import parse_device_name

INDEX = "index.html"
Folders = Annotated[list[Path], Argument(metavar="FOLDER...", help="Tuned folders, or directories of them.")]


def is_one(roots: list[Path]) -> bool:
    """A folder that is named alone, however damaged, gets its own answer and no summary."""
    return len(roots) == 1 and (not roots[0].is_dir() or tuned_folders(*roots) in (roots, []))


def complain(error: Exception) -> None:
    print(printable(f"gemmsmith: {error}"), file=sys.stderr, flush=True)


def list_folders(
    directories: Annotated[list[Path] | None, Argument(metavar="[DIR]", help="By default tuned.")] = None,
    as_json: Json = False,
) -> None:
    """Show the problem, device, verdict and state of each tuned folder under a directory, at any depth."""
    roots = directories or [Path("tuned")]
    lines = list(map(listing.line_of, tuned_folders(*roots)))
    if as_json:
        print(json.dumps(list(map(asdict, lines))))
    elif lines:
        listing.print_lines(lines)
    else:
        print(printable(f"No tuned folder is under {' or '.join(map(str, roots))}."))


def check_page(page: Path) -> None:
    if page.is_dir() or not page.parent.is_dir():
        raise InputError(f"cannot write to {page}: name a file in a folder that exists")
    if holds_other_work(page):
        raise InputError(f"{page} exists and is not a gemmsmith report: choose another name, or delete it first")


def write_reports(folder: Path) -> Path:
    """The folder's page, and its parts'."""
    page, *_ = map(write_report, records_in(folder))
    return page


def report(
    roots: Folders,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write it, or the index, here. Only an earlier report is replaced.")
    ] = None,
) -> None:
    """Rebuild each folder's report.html, and a directory's index.html. Needs no GPU and no compiler."""
    if is_one(roots):
        if output:
            check_page(output)
            output.write_bytes(render_report(roots[0]))
        return print(printable(f"Wrote {output or write_reports(roots[0])}"))

    folders, status = required_folders(roots), 0
    indexes = (
        {output: folders} if output else {root / INDEX: tuned_folders(root) for root in roots if root not in folders}
    )
    for page in indexes:
        check_page(page)
    for folder in folders:
        try:
            print(printable(f"Wrote {write_reports(folder)}"), flush=True)
        except (InputError, OSError) as error:
            complain(error)
            status = max(status, getattr(error, "exit_status", 1))
    for page, members in indexes.items():
        page.write_bytes(listing.render_index(members, page))
        print(printable(f"Wrote {page}"))
    raise typer.Exit(status)


def reproduce_one(folder: Path, tolerance: float, device: str | None, quiet: bool) -> dict[str, Any]:
    result = views.reproduce(folder, tolerance, device, partial(print, file=sys.stderr))
    if not quiet:
        result.show()
    return {"folder": str(folder), **result.as_json()}


def reproduce(
    roots: Folders,
    tolerance: Annotated[float, Option(help="The fraction by which a ratio to torch may fall.")] = TOLERANCE,
    device: Annotated[
        str | None, Option(help="cuda, cuda:N or cpu. By default the kind that the folder is for.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Rebuild each folder's kernels, and check their results and speed against its record.

    This runs the folder's code, and changes nothing in it.

    Exit status: 0 reproduced, 2 bad input, 3 sources edited, 4 wrong results, 5 slower, 6 cannot run on this machine.
    Where several apply, in one folder or in many, the order is 2, 3, 6, 4, 5.
    """
    if device is not None:
        parse_device_name(device)  # a typo is 2, an absent GPU is 6
    check_tolerance(tolerance)
    if is_one(roots):
        whole = reproduce_one(roots[0], tolerance, device, as_json)
    else:
        results = []
        for folder in required_folders(roots):
            print(printable(f"{folder}:"), file=sys.stderr, flush=True)
            try:
                results.append(reproduce_one(folder, tolerance, device, as_json))
            except (GemmsmithError, OSError) as error:
                complain(error)
                status = getattr(error, "exit_status", 1)
                outcome = "damaged" if status == 2 else "failed"
                results.append({"folder": str(folder), "status": status, "outcome": outcome, "error": str(error)})
        statuses = [result["status"] for result in results]
        whole = {"status": int(min(statuses, key=[2, 1, *ExitStatus].index)), "folders": results}
        for result in results * (not as_json):
            print(printable(f"{result['outcome'].replace('_', ' '):12}{result['folder']}"))
    if as_json:
        print(json.dumps(whole))
    raise typer.Exit(whole["status"])
