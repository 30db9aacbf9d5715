"""The commands that run a user's program."""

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
    """Run a program, and note every matrix product in it, for `tune WORKLOAD.json`."""
    command, path = python_arguments(script, as_module, arguments), output.absolute()
    if output.suffix.lower() != ".json":
        raise InputError(f"{output} must end in .json, by which `tune` knows a workload")
    check_output(path)
    program.become(command, {"workload": str(path), "shown": str(output), "outdated": edition(path)})
