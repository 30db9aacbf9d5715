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
from gemmsmith.runtime.toolchain import Compiler, compiler_flags, find_compiler, instruction_set, missing_compiler
from gemmsmith.tether import TIMED_OUT, limited, tethered

COMPILE_LIMIT_S = 300.0
NEARLY_FULL_BYTES = 32 << 20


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
    """Builds in `folder`, where a source that was built before costs nothing. One failure stops no other build.

    Only a whole library is reused, so whatever a stopped or failed build left there is harmless.
    """
    compiler = require_compiler(arch)
    command = [*compiler.command, *compiler_flags(arch)]
    setting = repr((compiler.version, command, instruction_set() if arch == "cpu" else arch))
    stems = [folder / digest((setting + source).encode()) for source in sources]
    wanted = {stem: source for stem, source in zip(stems, sources, strict=True) if not is_built(stem)}
    if wanted:
        run_ninja(wanted, ".cpp" if arch == "cpu" else ".cu", command, folder, jobs)
    statuses = {stem: conclude(stem) for stem in wanted}
    return [read_build(stem, statuses.get(stem, 0)) for stem in stems]


def run_ninja(sources: dict[Path, str], suffix: str, command: list[str], folder: Path, jobs: int) -> None:
    """Leaves, for each stem, the compiler's words in .log and its exit status in .status."""
    (folder / "tmp").mkdir(parents=True, exist_ok=True)
    compiler = ninja.escape(shlex.join(limited(command, COMPILE_LIMIT_S)))
    # With the trap, a shell that ninja stops still waits until its compiler is gone.
    lines = ["rule compile", f"  command = trap : TERM; {compiler} $in -o $stem.so >$stem.log 2>&1; echo $$? >$out"]
    for stem, source in sources.items():
        for stale in folder.glob(f"{stem.name}.*"):
            stale.unlink()
        stem.with_suffix(suffix).write_text(source, encoding="utf-8")
        lines += [f"build {stem.name}.status: compile {stem.name}{suffix}", f"  stem = {stem.name}"]
    (folder / "build.ninja").write_text("\n".join([*lines, ""]), encoding="utf-8")

    # A stopped compiler's litter goes away with the folder, and its messages are the ones that are searched for.
    environment = os.environ | {"TMPDIR": "tmp", "LC_ALL": "C"}
    with (folder / "ninja.log").open("wb") as output:  # a broken pipe would kill ninja before it stops its compilers
        options = {"cwd": folder, "env": environment, "stdout": output, "stderr": subprocess.STDOUT}
        with tethered([ninja_program(), "-k0", f"-j{jobs}"], **options) as process:
            status = process.wait()
    if status:
        words = (folder / "ninja.log").read_text(errors="replace")
        blame_full_disk(folder, words)
        raise GemmsmithError(f"ninja failed with status {status}: {' '.join(words.splitlines()[-2:])}")


def blame_full_disk(folder: Path, words: str) -> None:
    """Raises OSError if a failure was for want of room, which may also have kept it from saying so."""
    codes = [code for code in (errno.ENOSPC, errno.EDQUOT) if os.strerror(code) in words]
    if codes or shutil.disk_usage(folder).free < NEARLY_FULL_BYTES:
        code = codes[0] if codes else errno.ENOSPC
        raise OSError(code, os.strerror(code), str(folder))


def fingerprint(stem: Path) -> bytes:
    return digest(stem.with_suffix(".so").read_bytes() + stem.with_suffix(".log").read_bytes()).encode()


def is_built(stem: Path) -> bool:
    present = all(stem.with_suffix(suffix).exists() for suffix in (".so", ".log", ".seal"))
    return present and stem.with_suffix(".seal").read_bytes() == fingerprint(stem)


def conclude(stem: Path) -> int:
    """Seals a library that has just been built. Returns its compiler's exit status."""
    if status := int(stem.with_suffix(".status").read_text()):
        blame_full_disk(stem.parent, stem.with_suffix(".log").read_text(errors="replace"))
    else:
        stem.with_suffix(".seal").write_bytes(fingerprint(stem))
    return status


def read_build(stem: Path, status: int) -> Build:
    log = stem.with_suffix(".log").read_text(errors="replace")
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
