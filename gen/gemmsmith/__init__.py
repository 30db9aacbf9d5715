"""Tunes matmul kernels for exact shapes, and saves them as torch autograd modules."""

from typing import TYPE_CHECKING, Any

from gemmsmith.artifact.loading import load
from gemmsmith.errors import GemmsmithError, InputError
from gemmsmith.version import VERSION as __version__

if TYPE_CHECKING:
    from gemmsmith.api import tune

__all__ = ["GemmsmithError", "InputError", "__version__", "load", "tune"]


def __getattr__(name: str) -> Any:
    """Importing torch takes seconds, and the command line's own process does not need it."""
    if name == "tune":
        from gemmsmith import api

        return api.tune
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
