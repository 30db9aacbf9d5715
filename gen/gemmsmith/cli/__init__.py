"""The command line."""

import sys
from typing import NoReturn

import typer

from gemmsmith.cli import doctor, export, make, review
from gemmsmith.errors import GemmsmithError
from gemmsmith.version import VERSION

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
# A negative size looks like an option. Let through, it gets a message about sizes.
app.command(context_settings={"ignore_unknown_options": True})(make.tune)
app.command(context_settings={"ignore_unknown_options": True})(make.emit)
for command in (export.export, review.report, review.reproduce, doctor.doctor):
    app.command()(command)


def show_version(wanted: bool) -> None:
    if wanted:
        print(f"gemmsmith {VERSION}")
        raise typer.Exit


@app.callback()
def program(version: bool = typer.Option(False, "--version", callback=show_version, help="Print the version.")) -> None:
    """Tunes matmul kernels for your exact shapes, and saves them as a torch autograd module."""


def fail(message: str, status: int) -> NoReturn:
    print(f"gemmsmith: {' '.join(message.splitlines())}", file=sys.stderr)
    sys.exit(status)


def main() -> None:
    try:
        app(prog_name="gemmsmith")
    except GemmsmithError as error:
        fail(str(error), error.exit_status)
    except OSError as error:
        fail(f"{error.strerror}: {error.filename}" if error.strerror and error.filename else str(error), 1)
