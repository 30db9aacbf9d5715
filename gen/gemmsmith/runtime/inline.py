"""Builds kernel sources through load_inline, one library a source, each when it is first needed.

Every build has a fresh folder, and its library leaves it by a rename. So a killed build leaves neither a lock to
wait on nor half a library.
"""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import torch
from torch.utils import cpp_extension

from gemmsmith.runtime.toolchain import compiler_flags, instruction_set

# By name, the files that stand in for what load_inline adds to every build.
STAND_INS = {
    # The kernels need no torch header, and these take a minute to compile. torch 2.7 has no way to leave them out.
    "torch/extension.h": "",
    "torch/types.h": "",
    # A linker script: the static runtime always matches the compiler, whichever CUDA release torch was built for.
    "libcudart.so": "INPUT(-lcudart_static -ldl -lrt -lpthread)",
}
HALF_SWITCHES = ("HALF_OPERATORS", "HALF_CONVERSIONS", "HALF2_OPERATORS", "BFLOAT16_CONVERSIONS")


def build_inline(source: str, companions: tuple[str, ...], arch: str) -> Path:
    target = instruction_set() if arch == "cpu" else cpp_extension.CUDA_HOME
    key = repr([source, compiler_flags(arch), target, torch.__version__])
    name = f"gemmsmith_{hashlib.sha256(key.encode()).hexdigest()[:24]}"
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or cpp_extension.get_default_build_root()).absolute()
    library = root / f"{name}.so"
    if not library.exists():
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f"{name}.", dir=root) as folder:
            Path(folder, "torch").mkdir()
            for file, text in STAND_INS.items():
                Path(folder, file).write_text(text)
            built = build_cpp(name, source, folder) if arch == "cpu" else build_cuda(name, source, folder, arch)
            Path(built).replace(library)
    return library


def build_cpp(name: str, source: str, folder: str) -> str:
    flags = compiler_flags("cpu")
    library: str = cpp_extension.load_inline(
        name,
        cpp_sources=source,
        extra_cflags=["-I.", *flags],
        extra_ldflags=flags,
        build_directory=folder,
        is_python_module=False,
    )
    return library


def build_cuda(name: str, source: str, folder: str, arch: str) -> str:
    home, digits = cpp_extension.CUDA_HOME, arch.removeprefix("sm_").removesuffix("a")
    toolkits = [f"{home}/lib64", f"{home}/lib", "/usr/local/cuda/lib64"]  # torch misplaces an nvcc that is wrapped
    with contextlib.ExitStack() as restore:
        # torch 2.7 adds this list's architectures to those in the flags, and plain sm_90 rejects wgmma.
        variable = "TORCH_CUDA_ARCH_LIST"
        if variable in os.environ:
            restore.callback(os.environ.update, {variable: os.environ[variable]})
        restore.callback(os.environ.pop, variable)
        os.environ[variable] = f"{digits[:-1]}.{digits[-1]}{'a' * arch.endswith('a')}"
        library: str = cpp_extension.load_inline(
            name,
            cpp_sources="",
            cuda_sources=source,
            extra_cflags=["-I."],
            extra_cuda_cflags=["-I.", *compiler_flags(arch), *(f"-U__CUDA_NO_{switch}__" for switch in HALF_SWITCHES)],
            extra_ldflags=[f"-L{path}" for path in (".", *toolkits)],
            build_directory=folder,
            is_python_module=False,
        )
    return library
