"""The Python of a product's folder, the kernels that it has beside its winners, and its export."""

from typing import cast

from gemmsmith.artifact.manifest import Manifest
from gemmsmith.artifact.model import INTERFACE, Model
from gemmsmith.artifact.sources import BaseWriter, Exported
from gemmsmith.codegen.render import readable_source, render
from gemmsmith.ops.matmul.families import TENSOR_FAMILIES
from gemmsmith.ops.matmul.library.other_sizes import other_sizes
from gemmsmith.ops.matmul.problem import Problem
from gemmsmith.ops.matmul.runtime.any_shape import REGIONS
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.runtime.code import LOCAL_INCLUDE
from gemmsmith.targets.device import Device

SPLIT_NOTES = {
    "full": """\
The FP16 conversions in the kernels are no drop to half precision. Each float32 value x is scaled and split into two
halves, hi = half(x) and lo = half((x - hi) * 2^11). Tensor cores multiply hi*hi + hi*lo + lo*hi, the sums are kept
in float32, and any output that the split could have harmed is summed again without it.""",
    "tf32": """\
TF32's precision was asked for: each float32 value is scaled and rounded to an FP16 value, with the same 11 bits.""",
}


class Writer(BaseWriter):
    def files(
        self, problem: Problem, device: Device, roles: list[str], command: str, model: Model | None
    ) -> dict[str, str]:
        forward, files = problem.spec("forward"), {}
        if problem.chain:
            files[f"backward{device.suffix}"] = backward_source(forward, device, command)
        carried = {one.name + device.suffix: one for one in other_sizes(device, forward)}
        for file, one in carried.items():  # their headers lie one folder up
            source = readable_source(one.spec, one.config, device, command)
            files[f"any_shape/{file}"] = LOCAL_INCLUDE.sub(lambda line: line[0].replace('"', '"../', 1), source)
        if carried:
            files[REGIONS] = render("matmul/module/regions.json.j2", device=device, carried=carried)
        values = {"problem": problem, "device": device, "roles": roles, "command": command, "model": model}
        for file, template in (("__init__.py", "init"), ("runtime/__init__.py", "runtime")):
            files[file] = render(f"matmul/module/{template}.py.j2", any_shape=bool(carried), **values)
        return files

    def exported(self, manifest: Manifest, as_part: bool) -> Exported:
        problem, model, any_shape = cast(Problem, manifest.problem), manifest.model, REGIONS in manifest.sources
        runtime = ["product", *["any_shape"] * any_shape, *["layer"] * problem.has_layer, *["guards"] * bool(model)]
        runtime += ["derivative"] * bool(problem.chain) + ["gated"] * problem.epilogue.paired
        if as_part:
            names = ["matmul", *["layer"] * problem.has_layer, *["gated"] * problem.epilogue.paired]
        else:
            offered = [name for name in INTERFACE if problem.fused or name.lower() != "linear"]
            offered += ["layer"] if problem.chain or problem.triangle else []
            names = ["ModelNew", *(name for name in offered if not (model and name in model.taken_names))]
        code = render(
            f"matmul/module/{'wiring' if as_part else 'interface'}.py.j2",
            problem=problem,
            device=manifest.device,
            roles=list(manifest.kernels),
            model=model,
            any_shape=any_shape,
            runtime_name="",
            builder="build_inline",
        )
        return Exported(runtime, code, names, [SPLIT_NOTES[problem.precision]] if splits(manifest) else [])


def backward_source(spec: KernelSpec, device: Device, command: str) -> str:
    """The derivative of the spec's chain, as it is saved."""
    return render("matmul/common/backward.j2", epilogue=spec.epilogue, dtype=spec.dtype, device=device, command=command)


def splits(manifest: Manifest) -> bool:
    """Whether any of its kernels takes float32 values to the tensor cores."""
    carried = (name.split("_")[-2] for name in manifest.sources if name.startswith("any_shape/any_"))
    families = [*carried, *(winner.family for winner in manifest.kernels.values())]
    return cast(Problem, manifest.problem).spec("forward").scaled and not TENSOR_FAMILIES.isdisjoint(families)
