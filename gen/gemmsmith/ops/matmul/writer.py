"""The Python of a product's folder, the kernels that it has beside its winners, and its export."""

from collections.abc import Collection
from pathlib import Path
from typing import cast

from gemmsmith.artifact.export import kernel_sources, literal
from gemmsmith.artifact.fusion import Fusion
from gemmsmith.artifact.manifest import Manifest
from gemmsmith.artifact.model import INTERFACE, Model
from gemmsmith.artifact.sources import BaseWriter
from gemmsmith.codegen.render import readable_source, render
from gemmsmith.ops.matmul.families import TENSOR_FAMILIES
from gemmsmith.ops.matmul.library.other_sizes import other_sizes
from gemmsmith.ops.matmul.problem import Problem
from gemmsmith.ops.matmul.runtime.any_shape import REGIONS
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.runtime.code import LOCAL_INCLUDE
from gemmsmith.targets.device import Device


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

    def exported(self, folder: Path, record: Manifest | Fusion) -> str:
        return exported_program(folder, record) if isinstance(record, Fusion) else exported_module(folder, record)


def backward_source(spec: KernelSpec, device: Device, command: str) -> str:
    """The derivative of the spec's chain, as it is saved."""
    return render("matmul/common/backward.j2", epilogue=spec.epilogue, dtype=spec.dtype, device=device, command=command)


def exported_module(folder: Path, manifest: Manifest) -> str:
    problem, model = cast(Problem, manifest.problem), manifest.model
    offered = [name for name in INTERFACE if problem.fused or name.lower() != "linear"]
    offered += ["layer"] if problem.chain or problem.triangle else []
    public = ["ModelNew", *(name for name in offered if not (model and name in model.taken_names))]
    values = shared_values([manifest], kernel_sources(folder, manifest)) | wiring_values(manifest)
    return render("matmul/module/export.py.j2", **values, model=model, command=manifest.command, public=public)


def exported_program(folder: Path, fusion: Fusion) -> str:
    """A file that is the same in all the parts that have it is written once, without a part's name."""
    manifests = fusion.manifests(folder)
    parts = {part: kernel_sources(folder / part, manifest) for part, manifest in manifests.items()}
    sources = {}
    for part, texts in parts.items():
        for name, text in texts.items():
            alike = all(others.get(name, text) == text for others in parts.values())
            sources[name if alike else f"{part}/{name}"] = text
    return render(
        "matmul/module/export_program.py.j2",
        **shared_values(manifests.values(), sources),
        products={part: wiring_values(manifest) for part, manifest in manifests.items()},
        program=fusion.program,
        command=fusion.command,
        public=["ModelNew"],
    )


def wiring_values(manifest: Manifest) -> dict[str, object]:
    return {"problem": manifest.problem, "roles": list(manifest.kernels), "any_shape": REGIONS in manifest.sources}


def shared_values(manifests: Collection[Manifest], sources: dict[str, str]) -> dict[str, object]:
    return {
        "device": next(iter(manifests)).device,
        "problems": [manifest.problem for manifest in manifests],
        "any_shape": any(REGIONS in manifest.sources for manifest in manifests),
        "literals": {name: literal(text) for name, text in sources.items()},
        "splits": {manifest.problem.precision for manifest in manifests if splits(manifest)},
    }


def splits(manifest: Manifest) -> bool:
    """Whether any of its kernels takes float32 values to the tensor cores."""
    carried = (name.split("_")[-2] for name in manifest.sources if name.startswith("any_shape/any_"))
    families = [*carried, *(winner.family for winner in manifest.kernels.values())]
    return cast(Problem, manifest.problem).spec("forward").scaled and not TENSOR_FAMILIES.isdisjoint(families)
