"""Installs templates/native/hook.h, which remembers the server's decisions and carries them out in C++."""

import contextlib
import ctypes
import functools
import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gemmsmith.artifact.sources import native_build
from gemmsmith.runtime.cache import cached_library, find_library
from gemmsmith.runtime.native_build import hidden_from_dynamo, python_headers
from gemmsmith.runtime.plan import Memo
from gemmsmith.runtime.plan_words import dtype_number, plan_words
from gemmsmith.serving.intercept import new_library, outlive_block
from gemmsmith.serving.sites import BaseSite, sites_of
from gemmsmith.serving.stats import Tally

if TYPE_CHECKING:  # it builds kernels, and those are built beside this hook
    from gemmsmith.serving.server import Server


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

    server: "Server"  # the latest, which outlives its block: another thread may still ask it

    def __init__(self) -> None:
        library = cached_library(*hook_recipe())
        self.functions = ctypes.PyDLL(str(library))  # keeps the GIL, as torch's registration does
        self.functions.hook_install.restype = self.functions.hook_install_own.restype = ctypes.c_char_p
        self.blocks, self.sites = 0, list[BaseSite]()  # hook.h knows a site by its place here
        self.owners: dict[int, Server] = {}  # by site: those that are served by another than the latest block
        # hook.h counts in these by address, and a call on another thread may end several blocks later.
        self.tallies: deque[Tally] = deque(maxlen=100_000)
        self.numbers, self.calls = itertools.count(1), Memo()  # of the hits that come back to Python
        self.library = new_library("FRAGMENT", "gemmsmith_hook")
        self.define("serve(int site, int number, Any[] arguments) -> Tensor?[]", self.serve)

    def define(self, schema: str, function: Callable[..., Any]) -> None:
        self.library.define(schema, "", ())
        self.library.impl(schema.partition("(")[0], "CPU", function, False)

    def server_of(self, index: int) -> "Server":
        return self.owners.get(index) or self.server

    @hidden_from_dynamo
    def decide(self, index: int, kernel_below: int, no_tf32: bool, no_memory: bool, *given: Any) -> list[int]:
        """The words of hook_decision.h's Decision. None at all for a call that is not even counted."""
        site = self.sites[index]
        x = site.from_hook(*given)
        if not (call := site.describe(x, x[0].device.type, no_tf32)):
            return []
        tally, launch, until_ns = self.server_of(index).decide(site, call, x, kernel_below, no_memory)
        self.tallies.append(tally)
        words = [ctypes.addressof(tally), until_ns, ctypes.addressof(lasting(launch.name)) if launch else 0]
        if launch and (steps := site.hook_steps(call, launch)):
            words += [0, int(launch.workspace_on_host), len(steps), *steps, *plan_words(launch.plans[0])]
        elif launch:
            words.append(next(self.numbers))
        return words

    @hidden_from_dynamo
    def serve(self, index: int, number: int, arguments: list[Any]) -> list[Any]:
        """A hit that hook.h cannot run by itself. No results leave it to torch after all."""
        site = self.sites[index]
        x = site.from_hook(arguments)
        call = self.calls.get(number) or self.calls.keep(number, site.describe(x, x[0].device.type))
        results = self.server_of(index).serve(site, call, x, tuple, number) if call else ()
        return list(results) if isinstance(results, tuple | list) else [results]

    @contextlib.contextmanager
    def installed(self, server: "Server", device_types: Mapping[str, Collection[str]]) -> Iterator[None]:
        self.server, self.blocks = server, self.blocks + 1
        try:
            for op, kinds in device_types.items():
                for site in sites_of(op):
                    self.install(site, "cpu" in kinds, "cuda" in kinds)
            yield
        finally:
            self.functions.hook_remove()

    def place_of(self, site: BaseSite) -> tuple[Any, ...]:
        if all(site.asks != other.asks for other in self.sites):
            self.define(site.asks, self.decide)
        self.sites += [site] * (site not in self.sites)
        name, _, overload = site.aten.name().encode().partition(b".")
        return self.blocks, self.sites.index(site), name, overload, int(site.form), site.first

    def install_own(self, operator: Any, site: BaseSite, server: "Server", pair: Sequence[int] = ()) -> None:
        """For good, on an operator of ours with the site's arguments. No block may have this very `site` object."""
        self.blocks += 1  # which keeps its decisions apart, however many sites there are
        where, names = self.place_of(site), operator.name().encode().split(b"::")
        self.owners[self.sites.index(site)] = server
        if failure := self.functions.hook_install_own(*where, *names, (ctypes.c_int64 * 3)(*pair) if pair else None):
            raise RuntimeError(f"cannot hook {operator}: {failure.decode()}")

    def install(self, site: BaseSite, *devices: bool) -> None:
        where = (*self.place_of(site), site.composite)
        only_dtype = dtype_number(site.only_dtype) if site.only_dtype else -1
        if failure := self.functions.hook_install(*where, only_dtype, *devices):
            raise RuntimeError(f"cannot hook {site.overload}: {failure.decode()}")
        outlive_block(site)


@contextlib.contextmanager
def unseen_natively() -> Iterator[None]:
    """As intercept.unseen, for the hook in C++."""
    hook = native_hook() if native_hook.cache_info().currsize else None
    if not isinstance(hook, NativeHook):
        yield
        return
    before = hook.functions.hook_pause()
    try:
        yield
    finally:
        hook.functions.hook_resume(before)


@functools.cache
def native_hook() -> NativeHook | str:
    """Or why there is none. It only saves time, so a compiler or a torch that it does not suit is no reason to stop."""
    try:
        return NativeHook()
    except (RuntimeError, OSError, AttributeError) as error:
        return str(error)
