"""The Python of a folder of attention, and its export."""

from gemmsmith.artifact.manifest import Manifest
from gemmsmith.artifact.model import Model
from gemmsmith.artifact.sources import BaseWriter, Exported
from gemmsmith.codegen.render import render
from gemmsmith.ops.attention.spec import AttentionProblem
from gemmsmith.targets.device import Device

SPLIT_NOTE = """\
Attention runs only on a Hopper GPU. Its FP16 conversions are no drop to half precision: each float32 value is scaled
and split into two halves, tensor cores multiply hi*hi + hi*lo + lo*hi, and the sums are kept in float32. Any result
that the split could have harmed is worked out again without it."""


class AttentionWriter(BaseWriter):
    def files(
        self, problem: AttentionProblem, device: Device, roles: list[str], command: str, model: Model | None
    ) -> dict[str, str]:
        values = {"problem": problem, "device": device, "roles": roles, "command": command}
        return {
            "__init__.py": render("attention/module/init.py.j2", **values),
            "runtime/__init__.py": render("attention/module/runtime.py.j2"),
        }

    def exported(self, manifest: Manifest, as_part: bool) -> Exported:
        values = {"problem": manifest.problem, "device": manifest.device, "roles": list(manifest.kernels)}
        code = render("attention/module/export.py.j2", as_part=as_part, **values)
        names = ["attention"] if as_part else ["ModelNew", "attention", "launches"]
        return Exported(["attention_function"], code, names, [SPLIT_NOTE] * (manifest.device.kind == "cuda"))
