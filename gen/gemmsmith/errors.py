"""Failures that the command line reports in one line, without a traceback."""


class GemmsmithError(Exception):
    """The work could not be done."""

    exit_status = 1


class InputError(GemmsmithError, ValueError):
    """What the user asked for makes no sense, or cannot be done on this machine."""

    exit_status = 2
