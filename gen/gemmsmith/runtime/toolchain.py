"""Finds a compiler, and says how a kernel source is compiled."""

import functools
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple


class Compiler(NamedTuple):
    command: tuple[str, ...]
    version: str


def is_cuda(arch: str) -> bool:
    return arch.startswith("sm_")


def compiler_flags(arch: str) -> list[str]:
    """`arch` is a GPU's, "cpu" for kernels on this very CPU, or "host" for code that runs on any of its kind."""
    if arch == "host":
        return ["-shared", "-fPIC"]
    if arch == "cpu":
        native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
        openmp = [] if sys.platform == "darwin" else ["-fopenmp"]
        return ["-O3", "-std=c++17", "-ffp-contract=fast", native, *openmp, "-shared", "-fPIC"]
    target = f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}"
    return ["-O3", "-std=c++17", target, "-Xptxas=-v", "-cudart=static", "-shared", "-Xcompiler=-fPIC"]


def find_compiler(arch: str) -> Compiler | None:
    """The compiler for `arch`: the one that CXX or CUDA_HOME names, else the first on PATH or in a usual place."""
    host = first_program([os.environ.get("CXX", ""), "g++", "clang++"])
    if host is None:
        return None
    if not is_cuda(arch):
        return Compiler((host,), version_of(host))
    homes = [f"{os.environ[name]}/bin/nvcc" for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    wheels = [f"{folder}/nvidia/cu13/bin/nvcc" for folder in sys.path if folder]
    nvcc = first_program([*homes, "nvcc", "/usr/local/cuda/bin/nvcc", *wheels])
    if nvcc is None:
        return None
    libraries = Path(nvcc).parents[1] / "lib"  # where the wheels keep the runtime; nvcc looks only in lib64
    return Compiler((nvcc, "-ccbin", host, "-L", str(libraries)), f"nvcc {version_of(nvcc)}, {version_of(host)}")


def missing_compiler(arch: str) -> str:
    if find_compiler("cpu") is None:
        return "no C++ compiler found: install g++ (apt install g++), or set CXX"
    return (
        f"no nvcc found to build for {arch}: install the CUDA toolkit, set CUDA_HOME, "
        "or install gemmsmith's nvcc extra (pip install '.[nvcc]' in its checkout)"
    )


def first_program(names: list[str]) -> str | None:
    """Wrappers and stubs with no compiler behind them do not count."""
    installed = (str(Path(found).absolute()) for found in map(shutil.which, names) if found)
    return next(filter(version_of, installed), None)


@functools.cache
def version_of(program: str) -> str:
    """Empty if the program does not tell."""
    result = subprocess.run([program, "--version"], capture_output=True, text=True, errors="replace")
    lines = [] if result.returncode else result.stdout.splitlines()
    return next((line.rpartition(", V")[2] for line in lines if ", V" in line), "".join(lines[:1]))


@functools.cache
def instruction_set() -> str:
    """What a native build may use on this CPU."""
    if sys.platform != "linux":
        return f"{platform.machine()} {platform.processor()}"
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return f"{platform.machine()} {next((line for line in lines if line.startswith(('flags', 'Features'))), '')}"
