"""Keeps built kernels, for the module, `use` and the tuner alike.

An entry is hash(code, flags, architecture)/compiler/DIGEST.so. A library is named after its own digest and
arrives by a rename, so damage shows, and there is no lock for a killed build to leave behind.
"""

import contextlib
import functools
import hashlib
import os
import re
import stat
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from gemmsmith.runtime.compiling import compile_all, usable_cores
from gemmsmith.runtime.toolchain import (
    Compiler,
    compiler_flags,
    find_compiler,
    instruction_set,
    is_cuda,
    missing_compiler,
)

LOG_MARK = b"\n---- what the compiler said ----\n"  # it follows the library, where no loader looks
COMMENT_OR_LITERAL = re.compile(r"""//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*"|'(?<!\w')(?:\\.|[^'\\\n])*')""", re.DOTALL)

Progress = Callable[[int, int], object]  # takes the builds that have ended, and their number in all


def cache_root() -> Path:
    if chosen := os.environ.get("GEMMSMITH_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gemmsmith"


def private_folder(path: Path) -> Path:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = path.stat()
    strangers = stat.S_IWOTH | (0 if status.st_gid == status.st_uid else stat.S_IWGRP)  # a user's own group is none
    if status.st_uid != os.geteuid() or status.st_mode & strangers:
        raise PermissionError(f"other users could plant code in {path}: set GEMMSMITH_CACHE to a folder of your own")
    return path


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def without_comments(source: str) -> str:
    if 'R"' in source:  # a raw string may hold anything
        return source
    lines = COMMENT_OR_LITERAL.sub(r" \1", source.replace("\\\n", "")).split("\n")
    return "\n".join(filter(None, map(str.rstrip, lines)))


def entry_key(source: str, arch: str, flags: Sequence[str] = ()) -> str:
    """Neither comments nor the places of headers and libraries make another build."""
    settings = [*compiler_flags(arch), *(flag for flag in flags if not flag.startswith(("-I", "-L")))]
    return digest(f"{settings} {instruction_set() if arch == 'cpu' else arch}\n{without_comments(source)}".encode())


def compiler_key(compiler: Compiler, arch: str) -> str:
    """nvcc takes further flags from the environment. They belong to the installation, so they count as compiler."""
    names = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS") if is_cuda(arch) else ()
    return digest(repr([compiler.version, *(os.environ.get(name, "") for name in names)]).encode())


def newest_intact(entry: Path, compiler: Compiler | None, arch: str) -> Path | None:
    built = entry.glob(f"{compiler_key(compiler, arch) if compiler else '*'}/*.so")
    newest_first = sorted(built, key=lambda path: path.stat().st_mtime, reverse=True)
    return next((library for library in newest_first if digest(library.read_bytes()) == library.stem), None)


def store(entry: Path, compiler: Compiler, arch: str, binary: bytes) -> Path:
    for folder in (entry, entry / compiler_key(compiler, arch)):
        folder.mkdir(mode=0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        unfinished = Path(scratch, "library")
        unfinished.write_bytes(binary)
        unfinished.chmod(0o600)
        return unfinished.replace(folder / f"{digest(binary)}.so")


def cache_entry(source: str, arch: str, flags: Sequence[str] = ()) -> Path:
    return private_folder(private_folder(cache_root()) / entry_key(source, arch, flags))


def store_library(source: str, arch: str, compiler: Compiler, binary: bytes) -> Path:
    return store(cache_entry(source, arch), compiler, arch, binary)


def find_library(source: str, arch: str, flags: Sequence[str] = ()) -> Path | None:
    """The compiled `source`, if the cache has it. With no compiler, the newest intact build serves."""
    entry = private_folder(cache_root()) / entry_key(source, arch, flags)
    return newest_intact(private_folder(entry), find_compiler(arch), arch) if entry.exists() else None


def build_into(
    root: Path, sources: Sequence[str], arch: str, flags: Sequence[str], jobs: int | None, progress: Progress | None
) -> list[Path | str]:
    """For each source its library, or else the compiler's words. What `root` or the cache has is not built again."""
    keys, compiler = {source: entry_key(source, arch, flags) for source in sources}, find_compiler(arch)
    results: dict[str, Path | str | None] = {}
    wanted = []
    for source, key in keys.items():
        if key not in results:
            results[key] = find_library(source, arch, flags) or newest_intact(root / key, compiler, arch)
            wanted += [] if results[key] else [source]
    if wanted:
        if compiler is None:
            raise RuntimeError(missing_compiler(arch))
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        builds = compile_all(wanted, arch, compiler, [*compiler_flags(arch), *flags], root, jobs or usable_cores())
        with contextlib.closing(builds):
            for done, (source, (binary, log)) in enumerate(builds, 1):
                tail = LOG_MARK + log.encode() if is_cuda(arch) else b""
                results[keys[source]] = store(root / keys[source], compiler, arch, binary + tail) if binary else log
                if progress:
                    progress(done, len(wanted))
    return [results[keys[source]] or "" for source in sources]


def cached_libraries(
    sources: Sequence[str],
    arch: str,
    flags: Sequence[str] = (),
    jobs: int | None = None,
    progress: Progress | None = None,
) -> list[Path]:
    """The compiled `sources`. Those that the cache lacks are built now, side by side."""
    results = build_into(cache_root(), sources, arch, flags, jobs, progress)
    if failures := [result for result in results if isinstance(result, str)]:
        compiler = find_compiler(arch)
        raise RuntimeError(f"{compiler and compiler.version} could not build a kernel for {arch}:\n{failures[0]}")
    return list(map(Path, results))


def cached_library(source: str, arch: str, flags: Sequence[str] = ()) -> Path:
    return cached_libraries([source], arch, flags)[0]


build_once = functools.cache(cached_libraries)


def build_together(source: str, companions: tuple[str, ...], arch: str) -> Path:
    """Builds `companions` beside `source`, so that no later call stops to compile them."""
    build_once(companions, arch)
    return cached_library(source, arch)  # looked up afresh: the cache may have been emptied since
