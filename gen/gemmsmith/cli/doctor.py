"""`doctor`: whether this machine can tune, found out by building and running a kernel."""

import json
import tempfile
from pathlib import Path

import typer

from gemmsmith.artifact.installed import installed_libraries
from gemmsmith.artifact.library import shipped_libraries
from gemmsmith.cli.make import Json
from gemmsmith.codegen.build import build_all, require_compiler
from gemmsmith.codegen.render import kernel_source
from gemmsmith.errors import GemmsmithError
from gemmsmith.ops.matmul.families import FAMILIES
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.operator import ranked_configs
from gemmsmith.runtime.cache_location import cache_root, writable_cache
from gemmsmith.runtime.toolchain import Compiler, find_compiler, missing_compiler, numbers_in
from gemmsmith.targets.device import GIB, Device, tf32_overrides
from gemmsmith.tuning import tasks
from gemmsmith.tuning.kernel_tuner import library_of
from gemmsmith.tuning.rejection import Rejection
from gemmsmith.tuning.worker import Worker

PROBE = KernelSpec.of(16, 200, 300)  # small, and a shape that every family serves


def try_families(worker: Worker, device: Device) -> dict[str, str]:
    """By family: "ok", or what went wrong."""
    names = [name for name, family in FAMILIES.items() if family.suits(PROBE, device)]
    configs = [next(iter(ranked_configs(PROBE, device, name))) for name in names]
    outcomes = {}
    require_compiler(device.arch)
    with tempfile.TemporaryDirectory(dir=writable_cache()) as folder:
        sources = [kernel_source(PROBE, config, device, "gemmsmith doctor") for config in configs]
        for name, build in zip(names, build_all(sources, device.arch, Path(folder), len(names)), strict=True):
            try:
                worker.require(tasks.prepare, PROBE, 0)
                worker.call(tasks.trial, library_of(build), limit_s=60)
                outcomes[name] = "ok"
            except Rejection as rejection:
                outcomes[name] = str(rejection)
    return outcomes


def driver_cuda_version(bench: object) -> tuple[int, int] | None:
    """A worker's task."""
    from gemmsmith.targets import probe

    return probe.driver_cuda_version()


def driver_problems(nvcc: Compiler | None, driver: tuple[int, int] | None) -> list[str]:
    """A kernel carries its toolkit's runtime, which runs on any driver of the same major release or a later one."""
    if not nvcc or not driver or (release := numbers_in(nvcc.version))[0] <= driver[0]:
        return []
    return [
        f"nvcc is of CUDA {release[0]}.{release[1]}, but the driver supports only {driver[0]}.{driver[1]}:"
        f" set CUDA_HOME to a CUDA {driver[0]} toolkit, or update the driver"
    ]


def doctor(
    device_name: str | None = typer.Option(
        None, "--device", help="cuda, cuda:N or cpu. By default a GPU, if there is one."
    ),
    as_json: Json = False,
) -> None:
    """Check the device, the compilers and the cache, by building and running a small kernel of each family."""
    problems, families, cache = [], {}, "none"
    with Worker(device_name) as worker:
        device, environment = worker.require(tasks.describe)
        driver = worker.require(driver_cuda_version) if device.kind == "cuda" else None
        try:
            cache = str(cache_root())
            families = try_families(worker, device)
        except (GemmsmithError, OSError) as error:
            problems.append(str(error))
    problems += [f"{name} does not work ({outcome})" for name, outcome in families.items() if outcome != "ok"]
    host, nvcc = find_compiler("cpu"), find_compiler("sm_75" if device.kind == "cpu" else device.arch)
    problems = [*driver_problems(nvcc, driver), *problems]
    installed, unusable = installed_libraries()
    libraries = [str(folder) for folder, one in (installed | shipped_libraries()).items() if one.fits(device)]
    notes = [*tf32_overrides(), *(f"a library in the cache cannot be used: {cause}" for cause in unusable.values())]
    if nvcc and nvcc.ptx:
        notes.append(f"this nvcc does not know {device.arch}, so the driver compiles kernels from {nvcc.ptx} PTX")
    units = "threads" if device.kind == "cpu" else "multiprocessors"
    facts = {
        "gemmsmith": environment.gemmsmith,
        "python": environment.python,
        "torch": environment.torch,
        "device": f"{device.name} ({device.arch}, {device.units} {units}, {device.memory_bytes / GIB:.0f} GiB)",
        "driver": f"{environment.driver}, for CUDA {driver[0]}.{driver[1]}" if driver else environment.driver or "none",
        "c++": f"{host.version} at {' '.join(host.command)}" if host else missing_compiler("cpu"),
        "nvcc": f"{nvcc.version.split(',')[0]} at {nvcc.command[0]}" if nvcc else missing_compiler("a GPU"),
        "cache": cache,
        "families": ", ".join(name for name, outcome in families.items() if outcome == "ok") or "none",
        "libraries": ", ".join(libraries) or "none: `gemmsmith calibrate` makes one",
        "outlook": device.outlook,
    }
    if as_json:
        print(json.dumps({**facts, "notes": notes, "problems": problems}))
    else:
        print(*(f"{name:10} {value}" for name, value in facts.items()), *(f"note: {note}" for note in notes), sep="\n")
        print("\n".join(f"problem: {problem}" for problem in problems) or f"Ready to tune for {device.arch}.")
    raise typer.Exit(1 if problems else 0)
