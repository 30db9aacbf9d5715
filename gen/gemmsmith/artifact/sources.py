"""The source files of a folder, from its winners."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gemmsmith.artifact.library import Member
from gemmsmith.artifact.manifest import Manifest
from gemmsmith.artifact.model import Model
from gemmsmith.artifact.records import OLD_NATIVE_FLAGS, OWN_NATIVE_FLAGS
from gemmsmith.codegen.paste import copied, native_files
from gemmsmith.codegen.render import headers, readable_source
from gemmsmith.errors import InputError
from gemmsmith.protocol.config import Config
from gemmsmith.protocol.operator import BaseProblem, BaseSpec, operator_named
from gemmsmith.runtime.code import code_of, reader
from gemmsmith.targets.device import Device


class Exported(NamedTuple):
    """A module's Python, for an export."""

    runtime: list[str]  # the files of runtime/ or ops/*/runtime/ that `code` needs, without their suffix
    code: str  # defines `_kernels` and `names`. It may use `_read`, which gives a kernel's text, and `build_inline`
    names: list[str]
    notes: list[str]  # paragraphs for the file's docstring


class BaseWriter(ABC):
    """Writes the Python of an operator's folders."""

    @abstractmethod
    def files(
        self, problem: Any, device: Device, roles: list[str], command: str, model: Model | None
    ) -> dict[str, str]:
        """Text by path: __init__.py, runtime/__init__.py, and any kernels but the winners and the general one.

        __init__.py holds destination.MARK, and defines `launches`, a Counter of its kernels' runs by role. What
        runtime/__init__.py imports with `from .NAME import` is copied beside it, from runtime/ or ops/*/runtime/.
        """

    def exported(self, manifest: Manifest, as_part: bool) -> Exported:
        """A part offers what a fused function calls. A module by itself offers ModelNew too."""
        raise InputError(f"{manifest.name} is of an operator that cannot be exported")


def folder_sources(
    problem: BaseProblem, device: Device, configs: Mapping[str, Config | None], command: str, model: Model | None
) -> dict[str, str]:
    """Text by path within the folder. The caller supplies the source of a role that has no config."""
    chosen = {role: (problem.spec(role), config) for role, config in configs.items() if config}
    if general := problem.spec("forward").general(device):
        chosen["general"] = general
    files = {name + device.suffix: readable_source(*kernel, device, command) for name, kernel in chosen.items()}
    files |= operator_named(problem.op).part("writer")().files(problem, device, list(configs), command, model)
    files |= headers({name: text for name, text in files.items() if name.endswith(device.suffix)}, problem.op)
    runtime = copied(files["runtime/__init__.py"])
    runtime |= native_files() if "native_build.py" in runtime else {}
    return (
        {"__init__.py": files["__init__.py"]}
        | files
        | {f"runtime/{file}": text for file, text in sorted(runtime.items())}
    )


def library_sources(entries: Sequence[Member], device: Device, command: str) -> dict[str, str]:
    """Text by path within the folder."""
    kernels = {
        member.source: readable_source(member.spec, member.spec.config(member.family, member.knobs), device, command)
        for member in entries
    }
    return kernels | headers(kernels, entries[0].spec.op)


def native_build() -> tuple[str, str, tuple[str, ...]]:
    """For the build cache: the native path of the folders that are written today."""
    from gemmsmith.runtime.native_build import NATIVE_SOURCE, native_recipe  # it imports torch

    files = {f"runtime/{file}": text for file, text in native_files().items()}
    return native_recipe(code_of(NATIVE_SOURCE, files.__getitem__))


def native_build_of(folder: Path, quirks: Collection[str]) -> tuple[str, str, tuple[str, ...]]:
    """The one that this folder's own runtime will look for."""
    from gemmsmith.runtime.native_build import NATIVE_SOURCE, native_recipe  # it imports torch

    code, arch, flags = native_recipe(code_of(NATIVE_SOURCE, reader(folder)))
    if OWN_NATIVE_FLAGS not in quirks:
        return code, arch, flags
    of_this_machine = (flag for flag in flags if flag.startswith(("-DBUILT_FOR", "-I", "-L", "-l")))
    return code, arch, (*OLD_NATIVE_FLAGS.split(), *of_this_machine)


def recorded_config(spec: BaseSpec, name: str, knobs: dict[str, int], device: Device, role: str = "it") -> Config | str:
    """Or why today's families cannot express it."""
    if (family := operator_named(spec.op).families.get(name)) is None:
        return f"there is no {name} family any more"
    if gone := [f"{knob}={value}" for knob, value in knobs.items() if value not in family.choices().get(knob, ())]:
        return f"the {name} family no longer offers {', '.join(gone)}"
    return family(**knobs) if family.suits(spec.real, device) else f"the {name} family no longer serves {role}"


def recorded_configs(manifest: Manifest) -> tuple[dict[str, Config], dict[str, str]]:
    """By role: the winners that today's families can still express, and why they cannot express the others."""
    found = {
        role: recorded_config(manifest.problem.spec(role), winner.family, winner.knobs, manifest.device, role)
        for role, winner in manifest.kernels.items()
    }
    configs = {role: one for role, one in found.items() if isinstance(one, Config)}
    return configs, {role: one for role, one in found.items() if isinstance(one, str)}
