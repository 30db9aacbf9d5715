"""`upgrade`."""

import json
from typing import Annotated

import typer
from typer import Option

from gemmsmith.artifact import upgrade as upgrading
from gemmsmith.artifact.finding import required_folders
from gemmsmith.cli.review import Folders, complain
from gemmsmith.errors import InputError
from gemmsmith.reports.console import printable
from gemmsmith.reports.page import write_report


def upgrade(
    folders: Folders,
    force: Annotated[bool, Option("--force", help="Replace edited files too.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON value in place of the lines.")] = False,
) -> None:
    """Give folders today's module and kernel sources, and keep their winners, trials and measurements.

    Needs no GPU and no compiler. If a folder cannot be upgraded, the others still are, and the exit status is 2.
    """
    upgrading.restore_interrupted(folders)
    rows = []
    for folder in required_folders(folders):
        try:
            outcome = upgrading.upgrade(folder, force, write_report)
        except InputError as error:
            rows.append({"folder": str(folder), "upgraded": False, "kept": {}, "error": str(error)})
            complain(error)
            continue
        rows.append({"folder": str(folder), "upgraded": outcome.changed, "kept": outcome.kept, "error": None})
        if not as_json:
            print(printable(f"Upgraded {folder}" if outcome.changed else f"{folder} is up to date"))
            for name, why in outcome.kept.items():
                print(f"  {name} stays as it was: {why}")
    if as_json:
        print(json.dumps(rows))
    raise typer.Exit(2 if any(row["error"] for row in rows) else 0)
