"""The Python of a folder of attention."""

from gemmsmith.artifact.model import Model
from gemmsmith.artifact.sources import BaseWriter
from gemmsmith.codegen.render import render
from gemmsmith.ops.attention.spec import AttentionProblem
from gemmsmith.targets.device import Device


class AttentionWriter(BaseWriter):
    def files(
        self, problem: AttentionProblem, device: Device, roles: list[str], command: str, model: Model | None
    ) -> dict[str, str]:
        values = {"problem": problem, "device": device, "roles": roles, "command": command}
        return {
            "__init__.py": render("attention/module/init.py.j2", **values),
            "runtime/__init__.py": render("attention/module/runtime.py.j2"),
        }
