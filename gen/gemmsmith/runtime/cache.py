"""Builds kernel sources into the user's cache.

An entry is hash(source, flags, architecture)/compiler/DIGEST.so. A library is named after its own digest and
arrives by a rename, so damage shows, and there is no lock for a killed build to leave behind.
"""

import functools
import hashlib
import os
import stat
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gemmsmith.runtime.toolchain import Compiler, compiler_flags, find_compiler, instruction_set, missing_compiler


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


def cache_entry(source: str, arch: str) -> Path:
    key = [source, compiler_flags(arch), instruction_set() if arch == "cpu" else arch]
    return private_folder(private_folder(cache_root()) / digest(repr(key).encode()))


def compiler_key(compiler: Compiler, arch: str) -> str:
    """nvcc takes further flags from the environment. They belong to the installation, so they count as compiler."""
    names = () if arch == "cpu" else ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
    return digest(repr([compiler.version, *(os.environ.get(name, "") for name in names)]).encode())


def store_library(source: str, arch: str, compiler: Compiler, binary: bytes) -> Path:
    folder = private_folder(cache_entry(source, arch) / compiler_key(compiler, arch))
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        unfinished = Path(scratch, "library")
        unfinished.write_bytes(binary)
        unfinished.chmod(0o600)
        return unfinished.replace(folder / f"{digest(binary)}.so")


def cached_library(source: str, arch: str) -> Path:
    """The compiled `source`, built now if need be. With no compiler, the newest intact build serves."""
    compiler = find_compiler(arch)
    built = cache_entry(source, arch).glob(f"{compiler_key(compiler, arch) if compiler else '*'}/*.so")
    for library in sorted(built, key=lambda path: path.stat().st_mtime, reverse=True):
        if digest(library.read_bytes()) == library.stem:
            return library
    if compiler is None:
        raise RuntimeError(missing_compiler(arch))

    with tempfile.TemporaryDirectory() as scratch:
        name = "kernel.cpp" if arch == "cpu" else "kernel.cu"
        Path(scratch, name).write_text(source, encoding="utf-8")
        command = [*compiler.command, *compiler_flags(arch), name, "-o", "kernel.so"]
        environment = os.environ | {"TMPDIR": "."}  # the compiler's own files go away with the folder
        result = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise RuntimeError(f"{compiler.version} could not build a kernel for {arch}:\n{result.stderr}")
        return store_library(source, arch, compiler, Path(scratch, "kernel.so").read_bytes())


@functools.cache
def build_once(sources: tuple[str, ...], arch: str) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda source: cached_library(source, arch), sources))


def build_together(source: str, companions: tuple[str, ...], arch: str) -> Path:
    """Builds all of a module's sources when the first is needed, so that no later call stops to compile."""
    build_once(companions, arch)
    return cached_library(source, arch)  # looked up afresh: the cache may have been emptied since
