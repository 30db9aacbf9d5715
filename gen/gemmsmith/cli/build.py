"""`build`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gemmsmith.artifact.finding import required_folders
from gemmsmith.cli.make import Json
from gemmsmith.errors import InputError
from gemmsmith.reports.console import printable
from gemmsmith.targets.device import nominal_device

ARCH_HELP = "The GPUs that will run them, such as sm_90a or sm_80,sm_90a. By default the folders' own."
WORKLOAD_HELP = "Also compile attention for the head sizes, masks and dropout of the calls in this recording."


def show_progress(arch: str, done: int, total: int) -> None:
    """A terminal gets a count, and a log a few lines."""
    if (terminal := sys.stderr.isatty()) or done == total or done % 10 == 0:
        end = "\r" if terminal and done < total else "\n"
        print(f"{arch}: {done} of {total} compiled", end=end, file=sys.stderr, flush=True)


def build(
    folders: Annotated[
        list[Path] | None, Argument(metavar="[FOLDER]...", help="Tuned folders, or directories of them.")
    ] = None,
    workload: Annotated[list[Path] | None, Option(metavar="FILE", help=WORKLOAD_HELP)] = None,
    arch: Annotated[list[str] | None, Option(help=ARCH_HELP)] = None,
    jobs: Annotated[int | None, Option(help="Compilers to run at once. By default one a core.")] = None,
    as_json: Json = False,
) -> None:
    """Compile all that the folders, the shipped libraries and `use` can need into the cache. Needs no GPU.

    A machine that gets a copy of the cache, which GEMMSMITH_CACHE names, then needs no compiler.
    """
    if jobs is not None and jobs < 1:
        raise InputError(f"--jobs must be a positive number, not {jobs}")
    asked = list(dict.fromkeys(nominal_device(name.strip()).arch for names in arch or [] for name in names.split(",")))
    found = required_folders(folders or [])

    from gemmsmith.campaigns.prebuilding import prebuild  # imports torch, against which `use` is built

    outcome = prebuild(found, asked, jobs, show_progress, workload or [])
    for line in [*(f"warning: {warning}" for warning in outcome.warnings), *outcome.failures]:
        print(printable(f"gemmsmith: {line}"), file=sys.stderr)
    if as_json:
        print(json.dumps({**asdict(outcome), "folders": found}, default=str))
    else:
        count = f"{outcome.libraries} libraries for {' and '.join([*outcome.architectures, '`use`'])}"
        rest = ", but not all that is needed" * bool(outcome.status)
        print(printable(f"{outcome.cache} holds {count}{rest}. Compiled now: {outcome.compiled}."))
    raise typer.Exit(outcome.status)
