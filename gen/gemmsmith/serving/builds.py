"""Builds all that `use` can need, side by side."""

import contextlib
import fcntl
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from gemmsmith.runtime.cache import cached_libraries, find_library
from gemmsmith.runtime.cache_location import cache_root
from gemmsmith.runtime.code import read_code
from gemmsmith.serving.catalogue import Catalogue
from gemmsmith.serving.native import hook_recipe, native_hook
from gemmsmith.serving.offers import Offer
from gemmsmith.serving.server import BuildName, build_name


class Build(NamedTuple):
    """The arguments of cache.cached_library."""

    code: str
    arch: str
    flags: tuple[str, ...] = ()


def kernel_builds(offers: Iterable[Offer]) -> dict[BuildName, Build]:
    return {
        build_name(entry.name, kernel): Build(kernel.source or read_code(Path(entry.name)), offer.device.arch)
        for offer in offers
        for entry in offer.entries
        for kernel in entry.kernel.builds()
    }


def all_builds(folders: Iterable[Path]) -> list[Build]:
    """What `use` can need for these folders and the shipped libraries, on any machine. It asks for no device."""
    offers = [offer for offer in Catalogue(folders, shipped=True).offers if not offer.objection]
    return [Build(*hook_recipe()), *dict.fromkeys(kernel_builds(offers).values())]


@contextlib.contextmanager
def one_process_at_a_time() -> Iterator[None]:
    """The ranks of a job start together, and all but the first find the work done. The lock dies with its process."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a file system with no locks
            stack.callback(os.close, folder := os.open(cache_root(), os.O_RDONLY))
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def shown(total: int) -> Iterator[Callable[..., None]]:
    """Yields what to call after each build. A terminal gets a count, and a log a few lines."""
    terminal, done = bool(sys.stderr and sys.stderr.isatty()), []

    def show() -> None:
        if terminal or len(done) * 4 // total > (len(done) - 1) * 4 // total:
            text = f"gemmsmith: compiling, once for this machine: {len(done)} of {total} done"
            print(text, end="\r" if terminal and len(done) < total else "\n", file=sys.stderr, flush=True)

    show()
    yield lambda *_: (done.append(True), show())[1]


def build(kernels: dict[BuildName, Build]) -> dict[BuildName, Path]:
    """These kernels and the hook. It raises RuntimeError or OSError for a kernel, and `native_hook` tells of itself."""
    found = {one: find_library(*one) for one in dict.fromkeys(kernels.values())}
    missing = [one for one, library in found.items() if library is None]
    hook_missing = bool(kernels) and not native_hook.cache_info().currsize and not find_library(*hook_recipe())
    if missing or hook_missing:
        with shown(len(missing) + hook_missing) as advance, one_process_at_a_time():
            aside = threading.Thread(target=lambda: hook_missing and advance(native_hook()), daemon=True)
            aside.start()
            for arch in {one.arch for one in missing}:
                group = [one for one in missing if one.arch == arch]
                found |= zip(group, cached_libraries([one.code for one in group], arch, progress=advance), strict=True)
            aside.join()
    return {name: library for name, one in kernels.items() if (library := found[one])}
