"""Builds all that `use` can need, side by side."""

import contextlib
import fcntl
import itertools
import os
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from gemmsmith.protocol.operator import BaseCall, BaseSpec
from gemmsmith.runtime.cache import cached_libraries, compiler_key, entry_key, find_library
from gemmsmith.runtime.cache_location import readable_cache, writable_cache
from gemmsmith.runtime.compiling import usable_cores
from gemmsmith.runtime.toolchain import find_compiler
from gemmsmith.serving.catalogue import Catalogue
from gemmsmith.serving.native import hook_recipe, native_hook
from gemmsmith.serving.providers import Pick, Provider, picks
from gemmsmith.serving.saying import is_terminal, say


class BuildJob(NamedTuple):
    """The arguments of cache.cached_library."""

    code: str
    arch: str
    flags: tuple[str, ...] = ()


def builds_of(spec: BaseSpec, code: str) -> list[str]:
    return list(dict.fromkeys(spec.build(code, variant) for variant in spec.variants))


def build_of(pick: Pick) -> BuildJob:
    spec = pick.kernel.spec
    return BuildJob(spec.build(pick.kernel.code(), spec.variant(pick.shape)), pick.provider.device.arch)


def built_ahead(spec: BaseSpec, arch: str) -> bool:
    """A library's builds wait for a call that needs them. With no compiler, `use` says at once what is lacking."""
    return spec.built_ahead and not (spec.any_shape and find_compiler(arch))


def kernel_builds(providers: Iterable[Provider], only_ahead: bool) -> list[BuildJob]:
    kernels = ((one, provider.device.arch) for provider in providers for one in provider.kernels)
    wanted = ((one, arch) for one, arch in kernels if not only_ahead or built_ahead(one.spec, arch))
    return [BuildJob(code, arch) for one, arch in wanted for code in builds_of(one.spec, one.code())]


def all_builds(folders: Iterable[Path]) -> list[BuildJob]:
    """What `use` can need for these folders and the shipped libraries, on any machine. It asks for no device."""
    providers = [provider for provider in Catalogue(folders, True, None).providers if not provider.objection]
    return [BuildJob(*hook_recipe()), *dict.fromkeys(kernel_builds(providers, False))]


def recorded_builds(folders: Iterable[Path], calls: Iterable[BaseCall]) -> list[BuildJob]:
    """Of every kernel, in these folders or shipped, that could take one of the calls."""
    providers = Catalogue(folders, True, None).providers
    found = (pick for call in calls if not call.obstacle for x in call.shapes for pick in picks(providers, call, x))
    distinct = {(x.kernel.source, x.kernel.spec.variant(x.shape)): x for x in found if not isinstance(x, str)}
    return [build_of(pick) for pick in distinct.values()]


class Turn:
    """A process's turn to build, which its threads share. The lock dies with the process."""

    def __init__(self) -> None:
        self.guard, self.holders, self.stack = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self.guard:
            if not self.holders:
                with contextlib.suppress(OSError):  # the builds say what is wrong with a cache, and some have no locks
                    self.stack.callback(os.close, folder := os.open(writable_cache(), os.O_RDONLY))
                    fcntl.flock(folder, fcntl.LOCK_EX)
                    self.stack.callback(fcntl.flock, folder, fcntl.LOCK_UN)  # or a fork would keep the lock
            self.holders += 1

    def __exit__(self, *_: object) -> None:
        with self.guard:
            self.holders -= 1
            if not self.holders:
                self.stack.close()


_turns: dict[int, Turn] = {}  # by process, so that a fork has its own


def one_process_at_a_time() -> Turn:
    """The ranks of a job start together, and all but the first find the work done."""
    return _turns.setdefault(os.getpid(), Turn())


def progress(total: int) -> Callable[..., None]:
    """What to call after each build. A terminal gets a running count, and a log a few lines."""
    terminal, counter = is_terminal(), itertools.count()

    def advance(*_: object) -> None:
        done = next(counter)
        if terminal or done * 4 // total > (done - 1) * 4 // total:
            text = f"gemmsmith: compiling, once for this machine: {done} of {total} done"
            say(text, "\r" if terminal and done < total else "\n")

    advance()
    return advance


def unbuilt(codes: list[str], arch: str) -> list[str]:
    """A glance does for most: whether a build is intact is checked when it is loaded."""
    root, compiler = readable_cache(), find_compiler(arch)
    if root and compiler:
        inner = compiler_key(compiler, arch)
        codes = [code for code in codes if not any(root.joinpath(entry_key(code, arch), inner).glob("*.so"))]
    return [code for code in codes if not find_library(code, arch)]


def build_picks(needed: Sequence[Pick]) -> None:
    """Cores that would idle build the same variant of a library's other kernels, which other sizes will need."""
    own = list(dict.fromkeys(map(build_of, needed)))
    if any(unbuilt([job.code], job.arch) for job in own):
        alike = (x._replace(kernel=one) for x in needed for one in x.provider.kernels if one.spec == x.kernel.spec)
        build(list(dict.fromkeys([*own, *map(build_of, alike)]))[: max(len(own), usable_cores())], hook=False)


def build(kernels: Collection[BuildJob], hook: bool) -> None:
    """These kernels and the hook. It raises RuntimeError or OSError for a kernel, and `native_hook` tells of itself."""
    archs = {one.arch for one in kernels}
    missing = {arch: unbuilt([one.code for one in dict.fromkeys(kernels) if one.arch == arch], arch) for arch in archs}
    for arch in (arch for arch, codes in missing.items() if codes and not find_compiler(arch)):
        cached_libraries(missing[arch], arch)  # it says what is lacking, and there is no progress to tell of
    hook_missing = hook and not native_hook.cache_info().currsize and not find_library(*hook_recipe())
    if total := sum(map(len, missing.values())) + hook_missing:
        advance = progress(total)
        with one_process_at_a_time():
            aside = threading.Thread(target=lambda: hook_missing and advance(native_hook()), daemon=True)
            aside.start()
            for arch, codes in missing.items():
                cached_libraries(codes, arch, progress=advance)
            aside.join()
