"""Finds a compiler, and says how a kernel source is compiled."""

import functools
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple


class Compiler(NamedTuple):
    command: tuple[str, ...]
    version: str
    ptx: str | None = None  # for a GPU that this nvcc does not know: the newest architecture that it does


PORTABLE_PTX = "compute_75"  # the driver compiles it for any GPU that the kernels support
# CPU kernels for other machines than this one, the fastest first, with the extensions that each needs.
CPU_LEVELS = {"cpu-avx512": ("avx512f", "avx2", "fma"), "cpu-avx2": ("avx2", "fma"), "cpu-baseline": ()}


def is_cuda(arch: str) -> bool:
    return arch.startswith(("sm_", "compute_"))


def compiler_flags(arch: str) -> list[str]:
    """`arch` is a GPU's, "cpu" for this very CPU, one of CPU_LEVELS, or "host" for code that is no kernel."""
    if arch == "host":
        return ["-shared", "-fPIC"]
    if not is_cuda(arch):
        native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
        extensions = [native] if arch == "cpu" else [f"-m{name}" for name in CPU_LEVELS[arch]]
        openmp = [] if sys.platform == "darwin" else ["-fopenmp"]
        return ["-O3", "-std=c++17", "-ffp-contract=fast", *extensions, *openmp, "-shared", "-fPIC"]
    target = f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}"
    return ["-O3", "-std=c++17", target, "-Xptxas=-v", "-cudart=static", "-shared", "-Xcompiler=-fPIC"]


def stand_ins(arch: str) -> list[str]:
    """Where nothing can be built for `arch`, the others whose builds run here, the fastest first."""
    if arch == "cpu":
        return [level for level, needs in CPU_LEVELS.items() if set(needs) <= set(instruction_set().split())]
    return [PORTABLE_PTX] if arch.startswith("sm_") else []


def find_compiler(arch: str) -> Compiler | None:
    """The compiler for `arch`: the one that CXX or CUDA_HOME names, else the first on PATH or in a usual place."""
    chosen = os.environ.get("CXX", "").strip()
    host = first_command([chosen] if chosen else ["g++", "clang++"])
    if host is None:
        return None
    if not is_cuda(arch):
        return Compiler(host, version_of(host))
    homes = [f"{os.environ[name]}/bin/nvcc" for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    wheels = [f"{folder}/nvidia/cu13/bin/nvcc" for folder in sys.path if folder]
    nvcc = first_command([*homes, "nvcc", "/usr/local/cuda/bin/nvcc", *wheels])
    if nvcc is None:
        return None
    program = [found for found in map(shutil.which, host) if found][-1]  # nvcc takes one, so not ccache but its g++
    libraries = Path(nvcc[0]).parents[1] / "lib"  # where the wheels keep the runtime; nvcc looks only in lib64
    command = (*nvcc, "-ccbin", str(Path(program).absolute()), "-L", str(libraries), *glibc_flags(version_of(nvcc)))
    known, wanted = numbers_in(answer_of((*nvcc, "--list-gpu-code"))), numbers_in(arch)[0]
    older = [number for number in known if number < wanted and wanted not in known]
    ptx = f"compute_{max(older)}" if older else None
    return Compiler(command, f"nvcc {version_of(nvcc)}, {version_of(host)}" + f", as PTX for {ptx}" * bool(ptx), ptx)


def glibc_flags(nvcc_version: str) -> list[str]:
    """glibc declares sinpi (from 2.41) and rsqrt (2.42) unlike older CUDA headers, unless told to omit them."""
    glibc, nvcc = numbers_in(platform.libc_ver()[1]), numbers_in(nvcc_version)
    clash = (glibc >= [2, 41] and nvcc < [13]) or (glibc >= [2, 42] and nvcc < [13, 2])
    return ["-U_GNU_SOURCE", "-D_DEFAULT_SOURCE"] * clash


def numbers_in(text: str) -> list[int]:
    return list(map(int, re.findall("[0-9]+", text)))


def missing_compiler(arch: str) -> str:
    if find_compiler("cpu") is None:
        if chosen := os.environ.get("CXX", "").strip():
            return f"CXX is {chosen!r}, which is not a C++ compiler that runs: correct CXX, or unset it"
        return "no C++ compiler found: install g++ (apt install g++), or set CXX"
    return (
        f"no nvcc found to build for {arch}: install the CUDA toolkit, set CUDA_HOME, "
        "or install gemmsmith's nvcc extra (pip install '.[nvcc]' in its checkout)"
    )


def first_command(names: list[str]) -> tuple[str, ...] | None:
    """A name is a path, or words such as "ccache g++". Wrappers and stubs with no compiler behind them do not count."""
    for name in names:
        program, *words = [name] if shutil.which(name) else name.split()
        if (found := shutil.which(program)) and version_of(command := (str(Path(found).absolute()), *words)):
            return command
    return None


@functools.cache
def answer_of(command: tuple[str, ...]) -> str:
    """Empty if the program fails."""
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError:  # such as a script whose interpreter is gone
        return ""
    return "" if result.returncode else result.stdout


def version_of(command: tuple[str, ...]) -> str:
    lines = answer_of((*command, "--version")).splitlines()
    return next((line.rpartition(", V")[2] for line in lines if ", V" in line), "".join(lines[:1]))


@functools.cache
def instruction_set() -> str:
    """What a native build may use on this CPU."""
    if sys.platform != "linux":
        return f"{platform.machine()} {platform.processor()}"
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return f"{platform.machine()} {next((line for line in lines if line.startswith(('flags', 'Features'))), '')}"
