"""Tunes matmul kernels for exact shapes, and saves them as torch autograd modules."""

import importlib
from typing import TYPE_CHECKING, Any

from gemmsmith.errors import GemmsmithError, InputError
from gemmsmith.version import VERSION as __version__

if TYPE_CHECKING:
    from gemmsmith.api import fuse, tune
    from gemmsmith.artifact.loading import load
    from gemmsmith.fusing.backend.explanation import explain
    from gemmsmith.serving.recording import record
    from gemmsmith.serving.using import use

__all__ = ["GemmsmithError", "InputError", "__version__", "explain", "fuse", "load", "record", "tune", "use"]

_HOMES = {
    "tune": "api",
    "fuse": "api",
    "explain": "fusing.backend.explanation",
    "load": "artifact.loading",
    "record": "serving.recording",
    "use": "serving.using",
}


def __getattr__(name: str) -> Any:
    """Importing torch takes seconds, and the command line's own process does not need it."""
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
