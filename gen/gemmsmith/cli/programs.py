"""The commands that run a user's program."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gemmsmith.errors import InputError
from gemmsmith.serving import program
from gemmsmith.serving.workload_file import check_output, edition

# Whatever follows the program's name is the program's, whether it looks like an option or not.
SETTINGS = {"allow_interspersed_args": False}

Program = Annotated[str, Argument(help="A Python script, or with -m a module. It is executed.")]
Arguments = Annotated[list[str] | None, Argument(help="The program's own arguments.")]
AsModule = Annotated[bool, Option("-m", help="Run the program as `python -m` does.")]
COMPARE_HELP = "Also run torch on the first calls of each kind, and tell of the time saved and of both sides' errors."
CALIBRATE_HELP = "Whether to first make a library for a device that has none. By default for a GPU that can gain."


def python_arguments(name: str, as_module: bool, arguments: list[str] | None) -> list[str]:
    if not (as_module or name == "-" or Path(name).exists()):
        raise InputError(f"there is no file {name}")
    return ["-m" if as_module else "--", name, *(arguments or [])]


def record(
    script: Program,
    arguments: Arguments = None,
    output: Annotated[Path, Option("--output", "-o", help="The workload file to write.")] = Path("workload.json"),
    as_module: AsModule = False,
) -> None:
    """Run a program, and note its matrix products and attention, for `tune WORKLOAD.json`."""
    command, path = python_arguments(script, as_module, arguments), output.resolve()
    if output.suffix.lower() != ".json":
        raise InputError(f"{output} must end in .json, by which `tune` knows a workload")
    check_output(path)
    program.become(command, {"workload": str(path), "shown": str(output), "outdated": edition(path)})


def run(
    script: Program,
    arguments: Arguments = None,
    tuned: Annotated[
        Path | None, Option(metavar="DIR", help="Winners and libraries to try before the shipped ones.")
    ] = None,
    stats: Annotated[Path | None, Option(metavar="FILE", help="Also write the summary there, as JSON.")] = None,
    compare: Annotated[bool, Option("--compare", help=COMPARE_HELP)] = False,
    calibrate: Annotated[bool | None, Option("--calibrate/--no-calibrate", help=CALIBRATE_HELP)] = None,
    as_module: AsModule = False,
) -> None:
    """Run an unedited program with its matrix products and attention on our kernels, wherever those are faster."""
    command = python_arguments(script, as_module, arguments)
    if stats:
        check_stats_file(stats)

    from gemmsmith.serving.comparing import Comparison  # these import torch
    from gemmsmith.serving.saying import say
    from gemmsmith.serving.using import Service

    service = Service(tuned, any_shape=True, comparison=Comparison(say) if compare else None, calibrate=calibrate)
    for notice in filter(None, service.notices()):
        say(f"gemmsmith: {notice}")
    paths = {"tuned": tuned and str(tuned.absolute()), "stats": stats and str(stats.absolute())}
    program.become(command, paths | {"compare": compare, "devices": [asdict(device) for device in service.devices]})


def check_stats_file(path: Path) -> None:
    if path.is_dir() or not os.access(path.parent, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {path}: it is not a file in a folder that can be written to")
    if path.is_file():
        with path.open("rb") as file:
            if (start := file.read(12)) and start != b'{\n "hooked":':
                raise InputError(f"{path} exists and holds no stats of gemmsmith's: choose another name")
