"""The source files of a folder, from its winners."""

from gemmsmith.artifact.model import Model
from gemmsmith.codegen.render import general_source, kernel_source, render
from gemmsmith.families.base import Config
from gemmsmith.spec.problem import Problem
from gemmsmith.targets.device import Device


def folder_sources(
    problem: Problem, device: Device, configs: dict[str, Config], command: str, model: Model | None
) -> dict[str, str]:
    """Text by file name."""
    sources = {
        role + device.suffix: kernel_source(problem.spec(role), config, device, command)
        for role, config in configs.items()
    }
    sources["general" + device.suffix] = general_source(problem.spec("forward"), device, command)
    module = render(
        "module/init.py.j2", problem=problem, device=device, roles=list(configs), command=command, model=model
    )
    return {"__init__.py": module, **sources}
