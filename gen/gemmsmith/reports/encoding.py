"""Printing to a console that cannot show every character."""

import codecs
import contextlib
import io
import sys
from collections.abc import Iterator

LOOKALIKES = str.maketrans("µ×…", "ux~")  # one for one, so that tables stay aligned
HANDLER = "gemmsmith.lookalike"


def lookalike(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].translate(LOOKALIKES)
    return text.encode("ascii", "backslashreplace").decode(), error.end


@contextlib.contextmanager
def any_encoding() -> Iterator[None]:
    """Inside, what standard output or error cannot encode is printed as a lookalike, or else as an escape."""
    codecs.register_error(HANDLER, lookalike)
    with contextlib.ExitStack() as restore:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                restore.callback(stream.reconfigure, errors=stream.errors)
                stream.reconfigure(errors=HANDLER)
        yield
