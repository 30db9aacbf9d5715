"""`doctor`: whether this machine can tune, found out by building and running a kernel."""

import json
import tempfile
from pathlib import Path

import typer

from gemmsmith.cli.make import Json
from gemmsmith.codegen.build import build_all
from gemmsmith.codegen.render import kernel_source
from gemmsmith.errors import GemmsmithError
from gemmsmith.families import FAMILIES, ranked_configs
from gemmsmith.runtime.cache import cache_root, private_folder
from gemmsmith.runtime.toolchain import find_compiler, missing_compiler
from gemmsmith.spec.kernel import KernelSpec
from gemmsmith.targets.device import GIB, Device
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
    with tempfile.TemporaryDirectory() as folder:
        sources = [kernel_source(PROBE, config, device, "gemmsmith doctor") for config in configs]
        for name, build in zip(names, build_all(sources, device.arch, Path(folder), len(names)), strict=True):
            try:
                worker.require(tasks.prepare, PROBE, 0)
                worker.call(tasks.trial, library_of(build), limit_s=60)
                outcomes[name] = "ok"
            except Rejection as rejection:
                outcomes[name] = str(rejection)
    return outcomes


def doctor(
    device_name: str | None = typer.Option(
        None, "--device", help="cuda, cuda:N or cpu. By default a GPU, if there is one."
    ),
    as_json: Json = False,
) -> None:
    """Check the device, the compilers and the cache, by building and running a small kernel of each family."""
    problems, families = [], {}
    with Worker(device_name) as worker:
        device, environment = worker.require(tasks.describe)
        try:
            private_folder(cache_root())
            families = try_families(worker, device)
        except (GemmsmithError, OSError) as error:
            problems.append(str(error))
    problems += [f"{name} does not work ({outcome})" for name, outcome in families.items() if outcome != "ok"]
    host, nvcc = find_compiler("cpu"), find_compiler("sm_75" if device.kind == "cpu" else device.arch)
    units = "threads" if device.kind == "cpu" else "multiprocessors"
    facts = {
        "gemmsmith": environment.gemmsmith,
        "python": environment.python,
        "torch": environment.torch,
        "device": f"{device.name} ({device.arch}, {device.units} {units}, {device.memory_bytes / GIB:.0f} GiB)",
        "driver": environment.driver or "none",
        "c++": f"{host.version} at {host.command[0]}" if host else missing_compiler("cpu"),
        "nvcc": f"{nvcc.version.split(',')[0]} at {nvcc.command[0]}" if nvcc else missing_compiler("a GPU"),
        "cache": str(cache_root()),
        "families": ", ".join(name for name, outcome in families.items() if outcome == "ok") or "none",
    }
    if as_json:
        print(json.dumps({**facts, "problems": problems}))
    else:
        print("\n".join(f"{name:10} {value}" for name, value in facts.items()))
        print("\n".join(f"problem: {problem}" for problem in problems) or f"Ready to tune for {device.arch}.")
    raise typer.Exit(1 if problems else 0)
