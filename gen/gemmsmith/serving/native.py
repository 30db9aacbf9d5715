"""Installs templates/native/hook.h, which remembers the server's decisions and carries them out in C++."""

import contextlib
import ctypes
import functools
from collections.abc import Collection, Iterator
from typing import Any

from gemmsmith.artifact.sources import native_build
from gemmsmith.ops.matmul.serving.sites import SITES, Operands, describe
from gemmsmith.runtime.cache import cached_library, find_library
from gemmsmith.runtime.native_build import hidden_from_dynamo, python_headers
from gemmsmith.runtime.plan_words import plan_words
from gemmsmith.serving.intercept import new_library
from gemmsmith.serving.server import Server

DECIDE = (
    "decide(int site, int kernel_below, bool no_tf32, bool no_memory,"
    " Tensor a, Tensor b, Tensor? addend, Tensor? out, Scalar? beta, Scalar? alpha, ScalarType? out_dtype) -> int[]"
)


def hook_recipe() -> tuple[str, str, tuple[str, ...]]:
    """For the build cache: the same build as a module's. Without Python's headers, only the hook's part of it."""
    code, arch, flags = native_build()
    whole = python_headers() or find_library(code, arch, flags)
    return code, arch, flags if whole else (*flags, "-DWITHOUT_PYTHON")


@functools.cache
def lasting(name: str) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(name.encode(errors="replace"))


class NativeHook:
    """There is one in a process."""

    server: Server  # the latest, which outlives its block: another thread may still be counting a call in it

    def __init__(self) -> None:
        library = cached_library(*hook_recipe())
        self.functions = ctypes.PyDLL(str(library))  # keeps the GIL, as torch's registration does
        self.functions.hook_install.restype = ctypes.c_char_p
        self.blocks = 0
        self.library = new_library("FRAGMENT", "gemmsmith_hook")
        self.library.define(DECIDE, "", ())
        self.library.impl("decide", "CPU", self.decide, False)

    @hidden_from_dynamo
    def decide(self, index: int, kernel_below: int, no_tf32: bool, no_memory: bool, *given: Any) -> list[int]:
        """The words of hook.h's Decision. None at all if the call is no product."""
        site, x = SITES[index], Operands(*given)
        x = x._replace(beta=1, alpha=1) if x.addend is None else x
        if not (product := describe(site, x, "cuda" if x.a.is_cuda else "cpu", no_tf32)):
            return []
        tally, launch, until_ns = self.server.decide(site, product, x, kernel_below, no_memory)
        if not launch:
            return [ctypes.addressof(tally), until_ns, 0]
        flags = map(int, (product.scaled, product.addend, launch.workspace_on_host))
        name = ctypes.addressof(lasting(launch.name))
        return [ctypes.addressof(tally), until_ns, name, *flags, *plan_words(launch.plan)]

    @contextlib.contextmanager
    def installed(self, server: Server, device_types: Collection[str]) -> Iterator[None]:
        self.server, self.blocks = server, self.blocks + 1
        devices = ("cpu" in device_types, "cuda" in device_types)
        try:
            for index, site in enumerate(SITES):
                name, _, overload = f"aten::{site.overload}".encode().partition(b".")
                where = (self.blocks, index, name, overload, int(site.form), site.first, *devices)
                if failure := self.functions.hook_install(*where):
                    raise RuntimeError(f"cannot hook {site.overload}: {failure.decode()}")
            yield
        finally:
            self.functions.hook_remove()


@functools.cache
def native_hook() -> NativeHook | str:
    """Or why there is none. It only saves time, so a compiler or a torch that it does not suit is no reason to stop."""
    try:
        return NativeHook()
    except (RuntimeError, OSError, AttributeError) as error:
        return str(error)
