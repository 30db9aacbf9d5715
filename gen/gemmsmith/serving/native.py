"""Builds and installs templates/hook, which remembers the server's decisions and carries them out in C++."""

import contextlib
import ctypes
import functools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch

from gemmsmith.codegen.render import TEMPLATES, call_header
from gemmsmith.runtime.cache import cached_library
from gemmsmith.runtime.code import read_text
from gemmsmith.runtime.convention import ALIGNMENT_BYTES, Call
from gemmsmith.serving.intercept import hidden_from_dynamo, new_library
from gemmsmith.serving.server import Launch, Server
from gemmsmith.serving.sites import SITES, Operands, describe

SOURCES = TEMPLATES / "hook"
TORCH = Path(torch.__file__).parent
DECIDE = (
    "decide(int answer, int site, int kernel_below, bool no_tf32, bool no_memory,"
    " Tensor a, Tensor b, Tensor? addend, Tensor? out, Scalar? beta, Scalar? alpha, ScalarType? out_dtype) -> ()"
)


class Decision(ctypes.Structure):
    """As in templates/hook/decisions.h."""

    _fields_ = (
        ("until_ns", ctypes.c_int64),
        *((name, ctypes.c_void_p) for name in ("tally", "launch", "name", "find_stream", "allocator")),
        *((name, ctypes.c_int64) for name in ("workspace_bytes", "copies_a", "copies_b", "copies_bias")),
        *((name, ctypes.c_int64) for name in ("takes_bias", "scales", "adds", "workspace_on_host")),
        ("call", Call),
    )


def hook_recipe() -> tuple[str, str, tuple[str, ...]]:
    """For the build cache. Each build of torch has a hook of its own, and any CPU of this kind runs it."""
    header = read_text(SOURCES / "decisions.h").replace('#include "call.h"\n', call_header())
    code = read_text(SOURCES / "hook.cpp").replace('#include "decisions.h"\n', header)
    constants = (f"-DALIGNMENT_BYTES={ALIGNMENT_BYTES}", f"-DDECISION_BYTES={ctypes.sizeof(Decision)}")
    against = (f"-DTORCH_BUILD={torch.__version__}-{torch.version.git_version}", f"-I{TORCH / 'include'}")
    quick = ("-O2", "-DNDEBUG", "-fno-plt", "-fno-semantic-interposition", "-fvisibility-inlines-hidden")
    flags = ("-std=c++20", "-w", "-fno-access-control", *quick, *constants, *against)
    return code, "host", (*flags, f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu")


def address(function: Any) -> int | None:
    return ctypes.c_void_p.from_address(ctypes.addressof(function)).value  # ten times as quick as ctypes.cast


@functools.cache
def lasting(name: str) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(name.encode(errors="replace"))


class NativeHook:
    """There is one in a process."""

    server: Server  # the latest, which outlives its block: another thread may still be counting a call in it

    def __init__(self) -> None:
        self.functions = ctypes.PyDLL(
            str(cached_library(*hook_recipe()))
        )  # keeps the GIL, as torch's registration does
        self.functions.hook_install.restype = ctypes.c_char_p
        self.find_stream, self.blocks = None, 0
        if torch.version.cuda:
            cuda = ctypes.CDLL(str(TORCH / "lib" / "libtorch_cuda.so"))
            self.find_stream = address(cuda.aoti_torch_get_current_cuda_stream)
        self.library = new_library("FRAGMENT", "gemmsmith_hook")
        self.library.define(DECIDE, "", ())
        self.library.impl("decide", "CPU", self.decide, False)

    @hidden_from_dynamo
    def decide(self, answer: int, index: int, kernel_below: int, no_tf32: bool, no_memory: bool, *given: Any) -> None:
        site, x = SITES[index], Operands(*given)
        x = x._replace(beta=1, alpha=1) if x.addend is None else x
        if not (product := describe(site, x, "cuda" if x.a.is_cuda else "cpu", no_tf32)):
            return
        decision = Decision.from_address(answer)
        tally, launch, decision.until_ns = self.server.decide(site, product, x, kernel_below, no_memory)
        decision.tally = ctypes.addressof(tally)
        if isinstance(launch, Launch):
            decision.launch, decision.name = address(launch.launcher.launch), ctypes.addressof(lasting(launch.name))
            decision.find_stream = self.find_stream if product.device == "cuda" else None
            decision.workspace_bytes, decision.call = launch.plan.workspace_bytes, launch.plan.call
            decision.workspace_on_host = launch.workspace_on_host
            decision.copies_a, decision.copies_b, decision.copies_bias = launch.copies
            decision.takes_bias, decision.scales, decision.adds = product.bias, product.scaled, product.addend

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
