"""The source files of a folder, from its winners."""

from gemmsmith.artifact.manifest import Manifest
from gemmsmith.artifact.model import Model
from gemmsmith.codegen.paste import copied
from gemmsmith.codegen.render import general_spec, headers, readable_source, render
from gemmsmith.families import FAMILIES, general_config
from gemmsmith.families.base import Config
from gemmsmith.spec.problem import Problem
from gemmsmith.targets.device import Device


def folder_sources(
    problem: Problem, device: Device, configs: dict[str, Config], command: str, model: Model | None
) -> dict[str, str]:
    """Text by path within the folder."""
    forward = problem.spec("forward")
    chosen = {role: (problem.spec(role), config) for role, config in configs.items()}
    chosen["general"] = (general_spec(forward.epilogue), general_config(device))
    kernels = {name + device.suffix: readable_source(*kernel, device, command) for name, kernel in chosen.items()}
    return module_sources(problem, device, list(configs), command, model) | kernels | headers(kernels.values())


def module_sources(
    problem: Problem, device: Device, roles: list[str], command: str, model: Model | None
) -> dict[str, str]:
    """The interface, and the runtime beside it."""
    values = {"problem": problem, "device": device, "roles": roles, "command": command, "model": model}
    runtime = render("module/runtime.py.j2", **values)
    parts = {"__init__.py": runtime, **copied(runtime)}
    return {"__init__.py": render("module/init.py.j2", **values)} | {f"runtime/{x}": parts[x] for x in sorted(parts)}


def recorded_configs(manifest: Manifest) -> tuple[dict[str, Config], dict[str, str]]:
    """By role: the winners that today's families can still express, and why they cannot express the others."""
    configs, obstacles = {}, {}
    for role, winner in manifest.kernels.items():
        if (family := FAMILIES.get(winner.family)) is None:
            obstacles[role] = f"there is no {winner.family} family any more"
        elif gone := [
            f"{name}={value}" for name, value in winner.knobs.items() if value not in family.choices().get(name, ())
        ]:
            obstacles[role] = f"the {winner.family} family no longer offers {', '.join(gone)}"
        elif not family.suits(manifest.problem.spec(role), manifest.device):
            obstacles[role] = f"the {winner.family} family no longer serves {role}"
        else:
            configs[role] = family(**winner.knobs)
    return configs, obstacles
