"""Failures that the command line reports in one line, without a traceback."""

from collections.abc import Collection


class GemmsmithError(Exception):
    """The work could not be done."""

    exit_status = 1


class InputError(GemmsmithError, ValueError):
    """What the user asked for makes no sense, or cannot be done on this machine."""

    exit_status = 2


def check_choice(what: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"unknown {what} {value!r}: choose from {', '.join(choices)}")
