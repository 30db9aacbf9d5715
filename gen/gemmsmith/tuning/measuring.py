"""What a manifest records of a device, and of a folder's speed on it."""

import platform
import shlex
from functools import partial
from pathlib import Path
from types import ModuleType

import torch

from gemmsmith.artifact.loading import import_folder
from gemmsmith.artifact.manifest import Environment
from gemmsmith.artifact.measurement import Ceilings, Speed
from gemmsmith.protocol.operator import BaseProblem
from gemmsmith.runtime.toolchain import compiler_flags, find_compiler
from gemmsmith.targets import probe, timing
from gemmsmith.targets.device import Device
from gemmsmith.tuning.bench import Bench
from gemmsmith.tuning.speed import speed_of
from gemmsmith.version import VERSION


def describe(where: torch.device) -> tuple[Device, Environment]:
    device = probe.describe(where)
    compiler = find_compiler(device.arch)
    return device, Environment(
        gemmsmith=VERSION,
        python=platform.python_version(),
        torch=str(torch.__version__),
        driver=probe.ask_driver(where, "driver_version"),
        compiler=compiler.version if compiler else "",
        flags=shlex.join(compiler_flags(device.arch)),
    )


def import_for_timing(folder: Path) -> ModuleType:
    module = import_folder(folder)
    if hasattr(module, "go_native"):  # not every module has a native path
        module.go_native()
    return module


def measure(where: torch.device, folder: Path, problem: BaseProblem, role: str, seed: int) -> Speed:
    """Whole calls through the folder's module, beside torch's."""
    module = import_for_timing(folder)
    torch.manual_seed(seed)
    rivals = Bench.harness_for(problem).module_rivals(module, problem, role, where)
    module.launches.clear()
    speed = speed_of(*rivals, where)
    assert set(module.launches) == {role}, f"the module ran {set(module.launches)} for {role}"
    return speed


def ceilings(where: torch.device) -> Ceilings:
    on_gpu = where.type == "cuda"

    def best_us(rival: timing.Rival) -> float:
        return min(min(burst) for burst in timing.race([rival], where, 1)[0])

    def tflops(size: int, dtype: torch.dtype) -> float:
        a, b = torch.randn(2, size, size, dtype=dtype, device=where)
        return round(2 * size**3 / best_us(partial(torch.matmul, a, b)) / 1e6, 4)

    source, copy = torch.ones(2, (1 << 27) if on_gpu else (1 << 24), device=where)
    bandwidth = round(2 * source.nbytes / best_us(partial(copy.copy_, source)) / 1e3, 1)
    if not on_gpu:
        return Ceilings(bandwidth, tflops(1024, torch.float32), None)
    return Ceilings(bandwidth, tflops(4096, torch.float32), tflops(8192, torch.float16))
