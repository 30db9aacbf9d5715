"""The command line."""

import sys
from collections.abc import Callable
from typing import NoReturn

from gemmsmith.errors import GemmsmithError
from gemmsmith.interrupts import uninterrupted
from gemmsmith.version import VERSION


def program() -> Callable[..., object]:
    """Imports the commands. That is most of the start-up, so it happens where `main` answers Ctrl-C."""
    import typer

    from gemmsmith.cli import build, calibrate, doctor, export, make, programs, review, upgrade
    from gemmsmith.reports.encoding import any_encoding

    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    # A negative size looks like an option. Let through, it gets a message about sizes.
    app.command(context_settings={"ignore_unknown_options": True})(make.tune)
    app.command(context_settings={"ignore_unknown_options": True})(make.emit)
    app.command(context_settings=programs.SETTINGS)(programs.record)
    app.command(context_settings=programs.SETTINGS)(programs.run)
    app.command()(calibrate.calibrate)
    app.command()(calibrate.install)
    app.command("list")(review.list_folders)
    for command in (build.build, export.export, review.report, review.reproduce, upgrade.upgrade, doctor.doctor):
        app.command()(command)

    def show_version(wanted: bool) -> None:
        if wanted:
            print(f"gemmsmith {VERSION}")
            raise typer.Exit

    @app.callback()
    def options(
        context: typer.Context,
        version: bool = typer.Option(False, "--version", callback=show_version, help="Print the version."),
    ) -> None:
        """Tunes matmul kernels for your exact shapes, and saves them as a torch autograd module."""
        if context.invoked_subcommand not in ("record", "run"):  # a user's program gets the streams as they are
            context.with_resource(any_encoding())

    return app


def fail(message: str, status: int) -> NoReturn:
    print(f"gemmsmith: {' '.join(message.splitlines())}", file=sys.stderr)
    sys.exit(status)


def main() -> None:
    try:
        with uninterrupted():
            app = program()
        app(prog_name="gemmsmith")
    except KeyboardInterrupt:
        fail("interrupted: run the same command again to resume", 130)
    except GemmsmithError as error:
        fail(str(error), error.exit_status)
    except OSError as error:
        fail(f"{error.strerror}: {error.filename}" if error.strerror and error.filename else str(error), 1)
