"""Compiles a batch of sources in parallel, with ninja."""

import errno
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import ninja

from gemmsmith.errors import GemmsmithError, InputError
from gemmsmith.runtime.cache import digest
from gemmsmith.runtime.toolchain import Compiler, compiler_flags, find_compiler, missing_compiler
from gemmsmith.tether import TIMED_OUT, limited, tethered

COMPILE_LIMIT_S = 300.0


@dataclass(frozen=True)
class Build:
    library: Path | None
    error: str = ""  # why there is no library
    registers: int | None = None  # a thread's, in the hungriest kernel
    spill_bytes: int = 0


def require_compiler(arch: str) -> Compiler:
    if compiler := find_compiler(arch):
        return compiler
    raise InputError(missing_compiler(arch))


def ninja_program() -> str:
    return shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"


def build_all(sources: Sequence[str], arch: str, folder: Path, jobs: int) -> list[Build]:
    """Builds in `folder`, where a source that was built before costs nothing. One failure stops no other build."""
    suffix = ".cpp" if arch == "cpu" else ".cu"
    compiler = require_compiler(arch)
    command = limited([*compiler.command, *compiler_flags(arch)], COMPILE_LIMIT_S)
    stems = [folder / digest((compiler.version + source).encode()) for source in sources]
    (folder / "tmp").mkdir(parents=True, exist_ok=True)
    recipe = (
        f"{ninja.escape(shlex.join(command))} $in -o $stem.so >$stem.log 2>&1; echo $$? >$stem.tmp; mv $stem.tmp $out"
    )
    lines = ["rule compile", f"  command = {recipe}"]
    for stem, source in dict(zip(stems, sources, strict=True)).items():
        if not stem.with_suffix(".status").exists():
            stem.with_suffix(suffix).write_text(source, encoding="utf-8")
            lines += [f"build {stem.name}.status: compile {stem.name}{suffix}", f"  stem = {stem.name}"]
    (folder / "build.ninja").write_text("\n".join([*lines, ""]), encoding="utf-8")

    environment = os.environ | {"TMPDIR": "tmp"}  # a stopped compiler's litter goes away with the folder
    options = {"cwd": folder, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with tethered([ninja_program(), "-k0", f"-j{jobs}"], **options) as process:
        assert process.stdout
        with process.stdout:
            output = process.stdout.read().decode(errors="replace")
        if process.wait():
            raise GemmsmithError(f"ninja failed: {' '.join(output.splitlines()[-2:])}")
    return [read_build(stem) for stem in stems]


def read_build(stem: Path) -> Build:
    log = stem.with_suffix(".log").read_text(errors="replace")
    status = int(stem.with_suffix(".status").read_text())
    if status and os.strerror(errno.ENOSPC) in log:  # no fault of this source
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(stem.parent))
    if status == TIMED_OUT:
        return Build(None, f"the compiler was still running after {COMPILE_LIMIT_S:g} s")
    if status:
        lines = [line for line in log.splitlines() if re.search("error|fatal", line)] or log.splitlines()
        return Build(None, "\n".join(lines[:3]) or f"the compiler exited with status {status}")
    # ptxas only remarks on it when it serialises wgmma or ignores setmaxnreg.
    if remark := re.search(r"\(C75(?!19)\d\d\).*", log):
        return Build(None, remark[0])
    return Build(
        stem.with_suffix(".so"),
        registers=max(map(int, re.findall(r"Used (\d+) registers", log)), default=None),
        spill_bytes=sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
    )
