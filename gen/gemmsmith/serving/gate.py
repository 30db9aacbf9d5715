"""Builds and installs templates/hook/gate.cpp, which keeps products that gain nothing out of Python."""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from gemmsmith.codegen.build import require_compiler
from gemmsmith.codegen.render import TEMPLATES
from gemmsmith.errors import InputError
from gemmsmith.runtime.cache import cache_entry, digest, store_library

SOURCE = TEMPLATES / "hook" / "gate.cpp"
TORCH = Path(torch.__file__).parent
FLAGS = ("-O1", "-std=c++20", "-shared", "-fPIC", f"-I{TORCH / 'include'}", f"-L{TORCH / 'lib'}")

Count = ctypes.c_int64


def gate_library() -> Path:
    """From the build cache. It is compiled against torch's headers, so each installation of torch has its own."""
    recipe = repr((SOURCE.read_text(encoding="utf-8"), FLAGS, torch.__version__))
    for library in cache_entry(recipe, "cpu").glob("*/*.so"):
        if digest(library.read_bytes()) == library.stem:
            return library
    compiler = require_compiler("cpu")
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch, "gate.so")
        command = [*compiler.command, *FLAGS, str(SOURCE), "-lc10", "-ltorch_cpu", "-o", str(built)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise RuntimeError(f"{compiler.version} could not build {SOURCE.name} for torch:\n{result.stderr}")
        return store_library(recipe, "cpu", compiler, built.read_bytes())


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
    except (InputError, RuntimeError, OSError) as error:
        warnings.warn(f"products that stay with torch will each take some microseconds longer: {error}", stacklevel=2)
        return None
