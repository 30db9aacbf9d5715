"""The source files of a folder, from its winners."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from gemmsmith.artifact.library import Member
from gemmsmith.artifact.manifest import Manifest
from gemmsmith.artifact.model import Model
from gemmsmith.codegen.paste import copied, native_files
from gemmsmith.codegen.render import backward_source, general_spec, headers, readable_source, render
from gemmsmith.ops.matmul.families import FAMILIES, general_config
from gemmsmith.ops.matmul.library.other_sizes import other_sizes
from gemmsmith.ops.matmul.problem import Problem
from gemmsmith.ops.matmul.runtime.any_shape import REGIONS
from gemmsmith.protocol.config import Config
from gemmsmith.runtime.code import LOCAL_INCLUDE, code_of, reader
from gemmsmith.targets.device import Device

FORMAT_2_FLAGS = (
    "-std=c++20 -w -O1 -DNDEBUG -fno-plt -fno-semantic-interposition"
    " -DALIGNMENT_BYTES=16 -DMOST_OPERANDS=8 -DMOST_ROUTES=4096 -DCALL_BYTES=240"
)


def folder_sources(
    problem: Problem, device: Device, configs: Mapping[str, Config | None], command: str, model: Model | None
) -> dict[str, str]:
    """Text by path within the folder. The caller supplies the source of a role that has no config."""
    forward = problem.spec("forward")
    carried = other_sizes(device, forward)
    chosen = {role: (problem.spec(role), config) for role, config in configs.items() if config}
    chosen["general"] = (general_spec(forward), general_config(device))
    kernels = {name + device.suffix: readable_source(*kernel, device, command) for name, kernel in chosen.items()}
    if problem.chain:
        kernels[f"backward{device.suffix}"] = backward_source(forward, device, command)
    others = {x.name + device.suffix: readable_source(x.spec, x.config, device, command) for x in carried}
    included = headers([*kernels.values(), *others.values()])
    kernels |= {f"any_shape/{file}": LOCAL_INCLUDE.sub(from_above, source) for file, source in others.items()}
    if carried:
        table = dict(zip(others, carried, strict=True))
        kernels[REGIONS] = render("module/regions.json.j2", device=device, carried=table)

    values = {"problem": problem, "device": device, "roles": list(configs), "command": command, "model": model}
    interface, runtime = (render(f"module/{x}.py.j2", any_shape=bool(carried), **values) for x in ("init", "runtime"))
    files = {"__init__.py": runtime} | copied(runtime) | native_files()
    modules = {f"runtime/{file}": text for file, text in sorted(files.items())}
    return {"__init__.py": interface} | kernels | included | modules


def library_sources(entries: Sequence[Member], device: Device, command: str) -> dict[str, str]:
    """Text by path within the folder."""
    kernels = {
        member.source: readable_source(member.spec, FAMILIES[member.family](**member.knobs), device, command)
        for member in entries
    }
    return kernels | headers(kernels.values())


def native_build() -> tuple[str, str, tuple[str, ...]]:
    """For the build cache: the native path of the folders that are written today."""
    from gemmsmith.runtime.native_build import NATIVE_SOURCE, native_recipe  # it imports torch

    files = {f"runtime/{file}": text for file, text in native_files().items()}
    return native_recipe(code_of(NATIVE_SOURCE, files.__getitem__))


def native_build_of(folder: Path) -> tuple[str, str, tuple[str, ...]]:
    """The one that this folder's own runtime will look for. That of format 2 has flags of its own."""
    from gemmsmith.runtime.native_build import NATIVE_SOURCE, native_recipe  # it imports torch

    code, arch, flags = native_recipe(code_of(NATIVE_SOURCE, reader(folder)))
    if "CALL_BYTES" not in code:
        return code, arch, flags
    of_this_machine = (flag for flag in flags if flag.startswith(("-DBUILT_FOR", "-I", "-L", "-l")))
    return code, arch, (*FORMAT_2_FLAGS.split(), *of_this_machine)


def from_above(line: re.Match[str]) -> str:
    """The same #include, for a source that lies one folder down."""
    return line[0].replace('"', '"../', 1)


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
        elif not family.suits(manifest.problem.spec(role).real, manifest.device):
            obstacles[role] = f"the {winner.family} family no longer serves {role}"
        else:
            configs[role] = family(**winner.knobs)
    return configs, obstacles
