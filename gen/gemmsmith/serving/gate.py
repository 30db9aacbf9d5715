"""Builds and installs templates/hook/gate.cpp, which keeps products that gain nothing out of Python."""

import contextlib
import ctypes
import functools
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from gemmsmith.codegen.render import TEMPLATES
from gemmsmith.runtime.cache import cached_library

SOURCE = TEMPLATES / "hook" / "gate.cpp"
TORCH = Path(torch.__file__).parent
FLAGS = ("-O1", "-std=c++20", f"-I{TORCH / 'include'}", f"-L{TORCH / 'lib'}")

Count = ctypes.c_int64


def gate_library() -> Path:
    """From the build cache. It is compiled against torch's headers, so each build of torch has its own."""
    torch_build = f"-DTORCH_BUILD={torch.__version__}-{torch.version.git_version}"
    return cached_library(SOURCE.read_text(encoding="utf-8"), "host", (*FLAGS, torch_build, "-lc10", "-ltorch_cpu"))


class Gate:
    def __init__(self) -> None:
        self.native = ctypes.PyDLL(str(gate_library()))  # keeps the GIL, as torch's own registration does
        self.native.gate_prepare.restype = ctypes.c_void_p

    @contextlib.contextmanager
    def over(self, overload: str, key: str, register_hook: Callable[[], None]) -> Iterator[None]:
        """The gate must see torch's kernel before the hook replaces it, and the hook afterwards."""
        site = ctypes.c_void_p(self.native.gate_prepare(overload.encode(), key.encode()))
        try:
            register_hook()
            self.native.gate_install(site)
            yield
        finally:
            self.native.gate_remove(site)

    def bypass(self, count: Count) -> None:
        """Calls like the one that the hook is ending will go straight to torch, and add to `count`."""
        self.native.gate_bypass(ctypes.byref(count))


@functools.cache
def load_gate() -> Gate | None:
    """The gate only saves time, so a compiler or a release of torch that it does not suit is no reason to stop."""
    try:
        return Gate()
    except (RuntimeError, OSError) as error:
        warnings.warn(f"products that stay with torch will each take some microseconds longer: {error}", stacklevel=2)
        return None
