"""Builds candidates outside the user's cache, and reads what the compiler said of them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gemmsmith.errors import InputError
from gemmsmith.runtime.cache import LOG_MARK, build_into
from gemmsmith.runtime.cache_location import is_noexec
from gemmsmith.runtime.toolchain import Compiler, find_compiler, missing_compiler


@dataclass(frozen=True)
class Build:
    library: Path | None
    error: str = ""  # why there is no library
    registers: int | None = None  # a thread's, in the hungriest kernel
    spill_bytes: int = 0  # of local memory, which also holds any array that is indexed at run time


def require_compiler(arch: str) -> Compiler:
    if compiler := find_compiler(arch):
        return compiler
    raise InputError(missing_compiler(arch))


def build_all(sources: Sequence[str], arch: str, folder: Path, jobs: int) -> list[Build]:
    """Builds in `folder`, where a source that was built before costs nothing. One failure stops no other build."""
    require_compiler(arch)
    folder.mkdir(parents=True, exist_ok=True)
    if is_noexec(folder):
        raise InputError(f"no kernel can be loaded from {folder}, which is on a noexec mount: move --out or TMPDIR")
    return list(map(read_build, build_into(folder, sources, arch, (), jobs, None)))


def read_build(result: Path | str) -> Build:
    if isinstance(result, str):
        lines = [line for line in result.splitlines() if re.search("error|fatal", line)] or result.splitlines()
        return Build(None, "\n".join(lines[:3]))
    log = result.read_bytes().partition(LOG_MARK)[2].decode()
    # ptxas only remarks on it when it serialises wgmma or ignores setmaxnreg.
    if remark := re.search(r"\(C75(?!19)\d\d\).*", log):
        return Build(None, remark[0])
    return Build(
        result,
        registers=max(map(int, re.findall(r"Used (\d+) registers", log)), default=None),
        spill_bytes=sum(map(int, re.findall(r"(\d+) bytes stack frame", log))),
    )
