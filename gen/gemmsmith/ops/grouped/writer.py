"""The Python of a folder of grouped products."""

from gemmsmith.artifact.model import Model
from gemmsmith.artifact.sources import BaseWriter
from gemmsmith.codegen.render import render
from gemmsmith.ops.grouped.spec import GroupedProblem
from gemmsmith.targets.device import Device


class GroupedWriter(BaseWriter):
    def files(
        self, problem: GroupedProblem, device: Device, roles: list[str], command: str, model: Model | None
    ) -> dict[str, str]:
        specs = {role: problem.spec(role) for role in roles} | {"general": problem.untuned_spec("general")}
        shapes = {name: tuple(spec.shape) for name, spec in specs.items()}
        values = {"problem": problem, "device": device, "shapes": shapes, "command": command}
        return {
            "__init__.py": render("grouped/module/init.py.j2", **values),
            "runtime/__init__.py": render("grouped/module/runtime.py.j2"),
        }
