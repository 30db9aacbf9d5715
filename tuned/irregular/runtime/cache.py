"""Keeps built kernels, for the module, `use` and the tuner alike.

An entry is hash(code, flags, architecture)/compiler/DIGEST.so. A library is named after its own digest and
arrives by a rename, so damage shows, and there is no lock for a killed build to leave behind.
"""

import contextlib
import functools
import hashlib
import os
import platform
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from .cache_location import cache_root, is_read_only, readable_cache, trusted, writable_cache
from .compiling import compile_all, usable_cores
from .toolchain import (
    Compiler,
    compiler_flags,
    find_compiler,
    instruction_set,
    is_cuda,
    missing_compiler,
    stand_ins,
)

LOG_MARK = b"\n---- what the compiler said ----\n"  # it follows the library, where no loader looks
COMMENT_OR_LITERAL = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?<!\w')(?:\\.|[^'\\\n])*'""", re.DOTALL)

Progress = Callable[[int, int], object]  # takes the builds that have ended, and their number in all


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def without_comments(source: str) -> str:
    if 'R"' in source:  # a raw string may hold anything
        return source
    code = COMMENT_OR_LITERAL.sub(lambda found: " " if found[0][0] == "/" else found[0], source.replace("\\\n", ""))
    return "\n".join(filter(None, map(str.rstrip, code.split("\n"))))


def entry_key(source: str, arch: str, flags: Sequence[str] = ()) -> str:
    """Neither comments nor the places of headers and libraries make another build."""
    settings = [*compiler_flags(arch), *(flag for flag in flags if not flag.startswith(("-I", "-L")))]
    machine = instruction_set() if arch == "cpu" else platform.machine()
    return digest(f"{settings} {machine}\n{without_comments(source)}".encode())


def compiler_key(compiler: Compiler, arch: str) -> str:
    """Flags in CXX or in nvcc's variables belong to the installation, so they count as compiler."""
    names = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS") if is_cuda(arch) else ()
    return digest(
        repr(
            [compiler.version, *compiler.command[1:] * (not names), *(os.environ.get(name, "") for name in names)]
        ).encode()
    )


def newest_intact(entry: Path, compiler: Compiler | None, arch: str) -> Path | None:
    if not os.access(entry, os.R_OK | os.X_OK):
        return None
    built = entry.glob(f"{compiler_key(compiler, arch) if compiler else '*'}/*.so")
    newest_first = sorted(
        (path for path in built if os.access(path, os.R_OK)), key=lambda path: path.stat().st_mtime, reverse=True
    )
    return next((library for library in newest_first if digest(library.read_bytes()) == library.stem), None)


def store(entry: Path, compiler: Compiler, arch: str, binary: bytes) -> Path:
    for folder in (entry, entry / compiler_key(compiler, arch)):
        folder.mkdir(mode=0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        unfinished = Path(scratch, "library")
        unfinished.write_bytes(binary)
        unfinished.chmod(0o600)
        return unfinished.replace(folder / f"{digest(binary)}.so")


def store_library(source: str, arch: str, compiler: Compiler, binary: bytes) -> Path:
    return store(writable_cache() / entry_key(source, arch), compiler, arch, binary)


def find_library(source: str, arch: str, flags: Sequence[str] = ()) -> Path | None:
    """The compiled `source`, if the cache has it. Where nothing could be built, any compiler's build that runs here."""
    if (root := readable_cache()) is None:
        return None
    compiler = find_compiler(arch)
    choices: list[tuple[str, Compiler | None]] = [(arch, compiler)] if compiler else []
    if compiler is None or is_read_only(root):
        choices += [(other, None) for other in (arch, *stand_ins(arch))]
    for target, builder in choices:
        if library := newest_intact(root / entry_key(source, target, flags), builder, target):
            for path in (library.parents[1], library.parent, library):
                trusted(path)
            return library
    return None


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
            raise RuntimeError(f"{missing_compiler(arch)}, or set GEMMSMITH_CACHE to what `gemmsmith build` filled")
        writable_cache() if root == cache_root() else root.mkdir(parents=True, exist_ok=True)
        all_flags = [*compiler_flags(compiler.ptx or arch), *flags]
        builds = compile_all(wanted, arch, compiler, all_flags, root, jobs or usable_cores())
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
