"""Finds or builds native.cc. That takes many seconds, so it is built beside the program, which seldom waits for it."""

import contextlib
import ctypes
import os
import sysconfig
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._C._dynamo import eval_frame

from .cache import cached_library, entry_key, find_library
from .cache_location import cache_root
from .compiling import Aside
from .entry_points import ALIGNMENT_BYTES

NATIVE_SOURCE = "runtime/native.cc"
TORCH = Path(torch.__file__).parent


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break, Dynamo compiles every Python frame that it meets. torch.compiler.disable would import it."""
    if hasattr(eval_frame, "_FrameExecStrategy"):
        skip = eval_frame._FrameAction.SKIP
        eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def python_headers() -> Path | None:
    folder = Path(sysconfig.get_path("include"))
    return folder if (folder / "Python.h").exists() else None


def native_recipe(code: str) -> tuple[str, str, tuple[str, ...]]:
    """For the build cache. Each build of torch and each Python has its own, and any CPU of this kind runs it."""
    against = f"{torch.__version__}-{torch.version.git_version}-{sysconfig.get_config_var('SOABI')}"
    quick = ("-O2", "-DNDEBUG", "-fno-plt", "-fno-semantic-interposition", "-fvisibility-inlines-hidden")
    flags = ("-std=c++20", "-w", "-fno-access-control", *quick)
    constants = (f"-DALIGNMENT_BYTES={ALIGNMENT_BYTES}", f"-DBUILT_FOR={against}")
    places = (f"-I{TORCH / 'include'}", f"-I{python_headers()}", f"-L{TORCH / 'lib'}")
    return code, "host", (*flags, *constants, *places, "-lc10", "-ltorch_cpu", "-ltorch_python")


class NativeBuild:
    """It only saves time, so whatever keeps it from being built or loaded is no reason to stop."""

    def __init__(self, code: str) -> None:
        self.recipe = native_recipe(code)
        self.builder: threading.Thread | None = None
        self.process = 0  # the builder's: a fork has none of its parent's threads

    def load(self) -> ctypes.PyDLL | None:
        with contextlib.suppress(OSError):
            if path := find_library(*self.recipe):
                library, x = ctypes.PyDLL(str(path)), torch.empty(0, device="cpu")
                library.gemmsmith_shortcut.restype = ctypes.py_object
                library.gemmsmith_unpacked.restype = ctypes.c_void_p
                return library if library.gemmsmith_unpacked(ctypes.py_object(x)) == x._cdata else None
        return None

    def start(self) -> threading.Thread:
        """Every folder has its own copy of this file, so they know each other's thread by its name."""
        if self.builder is None or self.process != os.getpid():
            self.process = os.getpid()
            name = f"gemmsmith {cache_root() / entry_key(*self.recipe)}"
            theirs = (thread for thread in threading.enumerate() if thread.name == name and thread.is_alive())
            self.builder = next(theirs, None) or Aside(self.build, name)
        return self.builder

    def build(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):
            if python_headers():
                cached_library(*self.recipe)
