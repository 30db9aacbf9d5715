"""Asks torch and the driver about the device that is really there."""

import contextlib
import ctypes
import functools
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch

from gemmsmith.errors import InputError
from gemmsmith.runtime.architecture import arch_name, architecture
from gemmsmith.targets.device import Device, host_memory_bytes, parse_device_name

BUSY_PERCENT = 10
LIST_GPUS = Path(__file__).with_name("list_gpus.py")


def resolve(name: str | None) -> torch.device:
    """The device that --device names; by default the first GPU, or the CPU where there is none."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if (index := parse_device_name(name)) is None:
        return torch.device("cpu")
    if torch.version.hip:
        raise InputError(
            f"torch {torch.__version__} is built for ROCm, and the kernels need an NVIDIA GPU or --device cpu"
        )
    if not torch.cuda.is_available():
        cause = "finds no GPU" if torch.version.cuda else "was built without CUDA"
        raise InputError(f"there is no {name}: torch {torch.__version__} {cause}")
    if index >= torch.cuda.device_count():
        raise InputError(f"there is no {name}: the last GPU is cuda:{torch.cuda.device_count() - 1}")
    return torch.device("cuda", index)


def describe(where: torch.device) -> Device:
    if where.type == "cpu":
        return Device(cpu_name(), "cpu", torch.get_num_threads(), 0, host_memory_bytes())
    gpu = torch.cuda.get_device_properties(where)
    smem_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined, unused-ignore]
    return Device(gpu.name, architecture(where.index), gpu.multi_processor_count, smem_bytes, gpu.total_memory)


def visible_gpus() -> list[Device]:
    """NVIDIA's only. If the program has not started CUDA, this does not start it either."""
    if not torch.version.cuda:
        return []
    if torch.cuda.is_initialized():
        return [describe(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]
    return gpus_seen_by_a_child(os.environ.get("CUDA_VISIBLE_DEVICES"))


@functools.cache
def gpus_seen_by_a_child(selection: str | None) -> list[Device]:
    """The child inherits `selection` with the environment. It prints nothing where there is no driver."""
    child = subprocess.run([sys.executable, "-I", "-S", LIST_GPUS], stdin=subprocess.DEVNULL, capture_output=True)
    listed = json.loads(child.stdout or "[]")
    return [Device(arch=arch_name(gpu.pop("major"), gpu.pop("minor")), **gpu) for gpu in listed]


def cpu_name() -> str:
    facts = Path("/proc/cpuinfo")
    match = re.search(r"^model name\s*: (.+)$", facts.read_text(), re.MULTILINE) if facts.exists() else None
    return match[1] if match else platform.machine()


def ask_driver(where: torch.device, field: str) -> str:
    """One field of nvidia-smi, or "" where there is no answer."""
    if where.type == "cpu" or not shutil.which("nvidia-smi"):
        return ""
    gpu = f"--id=GPU-{torch.cuda.get_device_properties(where).uuid}"
    command = ["nvidia-smi", gpu, f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    result = subprocess.run(command, capture_output=True, text=True)
    return "" if result.returncode else result.stdout.strip()


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports. Unlike nvidia-smi's, this counts a forward compatibility package."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def foreign_load_percent(where: torch.device) -> int:
    """How busy the GPU stays while this process leaves it alone; 0 if it is idle."""
    for wait_s in (0.0, 0.3, 0.9, 0.9):  # the driver reports its last whole period, of up to a second
        time.sleep(wait_s)
        load = ask_driver(where, "utilization.gpu")
        if not load.isdigit() or int(load) < BUSY_PERCENT:
            return 0
    return int(load)
