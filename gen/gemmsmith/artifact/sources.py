"""The source files of a folder, from its winners."""

from gemmsmith.artifact.model import Model
from gemmsmith.codegen.paste import copied
from gemmsmith.codegen.render import general_source, kernel_source, render
from gemmsmith.families.base import Config
from gemmsmith.spec.problem import Problem
from gemmsmith.targets.device import Device


def folder_sources(
    problem: Problem, device: Device, configs: dict[str, Config], command: str, model: Model | None
) -> dict[str, str]:
    """Text by path within the folder."""
    kernels = {
        role + device.suffix: kernel_source(problem.spec(role), config, device, command)
        for role, config in configs.items()
    }
    kernels["general" + device.suffix] = general_source(problem.spec("forward"), device, command)
    return module_sources(problem, device, list(configs), command, model) | kernels


def module_sources(
    problem: Problem, device: Device, roles: list[str], command: str, model: Model | None
) -> dict[str, str]:
    """The interface, and the runtime beside it."""
    values = {"problem": problem, "device": device, "roles": roles, "command": command, "model": model}
    runtime = render("module/runtime.py.j2", **values)
    parts = {"__init__.py": runtime, **copied(runtime)}
    return {"__init__.py": render("module/init.py.j2", **values)} | {f"runtime/{x}": parts[x] for x in sorted(parts)}
