"""`report` and `reproduce`: the commands that read a folder."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gemmsmith.artifact.manifest import is_library
from gemmsmith.cli.make import Json
from gemmsmith.errors import InputError
from gemmsmith.reports import reproduce as reproducing
from gemmsmith.reports.comparison import print_comparison, printable
from gemmsmith.reports.library_reproduce import LibraryReproduction, print_library_reproduction, reproduce_library
from gemmsmith.reports.page import holds_other_work, render_report, write_report
from gemmsmith.targets.device import parse_device_name

Folder = Annotated[Path, Argument(metavar="FOLDER", help="A folder that tune or emit made.")]


def report(
    folder: Folder,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write here instead. Only an earlier report is replaced.")
    ] = None,
) -> None:
    """Rebuild a folder's report.html. Needs no GPU and no compiler."""
    if output is None:
        output = write_report(folder)
    elif output.is_dir() or not output.parent.is_dir():
        raise InputError(f"cannot write to {output}: name a file in a folder that exists")
    elif holds_other_work(output):
        raise InputError(f"{output} exists and is not a gemmsmith report: choose another name, or delete it first")
    else:
        output.write_bytes(render_report(folder))
    print(printable(f"Wrote {output}"))


def reproduce(
    folder: Folder,
    tolerance: Annotated[
        float, Option(help="The fraction by which a ratio to torch may fall.")
    ] = reproducing.TOLERANCE,
    device: Annotated[
        str | None, Option(help="cuda, cuda:N or cpu. By default the kind that the folder is for.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Rebuild a folder's kernels, and check their results and speed against its record.

    This runs the folder's code, and changes nothing in it.

    Exit status: 0 reproduced, 2 bad input, 3 sources edited, 4 wrong results, 5 slower, 6 cannot run on this machine.
    Where several apply, the order is 3, 6, 4, 5.
    """
    if device is not None:
        parse_device_name(device)  # a typo is 2, an absent GPU is 6
    check = reproduce_library if is_library(folder) else reproducing.reproduce
    result = check(folder, tolerance, device, partial(print, file=sys.stderr))
    if as_json:
        print(json.dumps({"folder": str(folder), **result.as_json()}))
    elif isinstance(result, LibraryReproduction):
        print_library_reproduction(result)
    else:
        print_comparison(result)
    raise typer.Exit(int(result.outcome))
