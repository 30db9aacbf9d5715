"""A folder as one Python file that needs neither the folder nor gemmsmith."""

import os
import tempfile
from collections.abc import Collection
from pathlib import Path

from gemmsmith.artifact.fusion import Fusion
from gemmsmith.artifact.kinds import own_paths
from gemmsmith.artifact.loading import read_module
from gemmsmith.artifact.manifest import Manifest, read_manifest, read_source
from gemmsmith.artifact.model import INTERFACE
from gemmsmith.codegen.render import render
from gemmsmith.errors import InputError
from gemmsmith.ops.matmul.families import TENSOR_FAMILIES
from gemmsmith.ops.matmul.runtime.any_shape import REGIONS

MARK = "# Exported by gemmsmith"


def export(folder: Path, file: Path, force: bool = False) -> None:
    """Writes `file` whole or not at all. Without `force`, it replaces only an earlier export."""
    record = read_module(folder)
    edited = record.edited_sources(folder)
    if missing := [name for name in edited if not (folder / name).is_file()]:
        raise InputError(f"{folder} lacks {', '.join(missing)}")
    if edited and not force:
        raise InputError(
            f"{folder} holds edits to {', '.join(edited)}, which nothing has checked. "
            "With --force, edited kernels are exported as they are, and edits to Python files are left out"
        )
    if not record.command.isprintable():
        raise InputError(f"{folder} has a damaged manifest: its command is not one line of text")
    check_replaceable(folder, file, force)
    text = exported_program(folder, record) if isinstance(record, Fusion) else exported_module(folder)
    file = file.resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".export.") as scratch:
        Path(scratch, file.name).write_text(text, encoding="utf-8")
        Path(scratch, file.name).replace(file)


def check_replaceable(folder: Path, file: Path, force: bool) -> None:
    if not (parent := next(path for path in file.resolve().parents or [file] if path.exists())).is_dir():
        raise InputError(f"cannot write {file}: {parent} is not a folder")
    if file.exists() and not file.is_file():
        raise InputError(f"{file} is not a regular file: name one, such as solution.py")
    if not os.access(parent, os.W_OK):
        raise InputError(f"cannot write {file}: permission denied")
    if file.resolve() in {(folder / name).resolve() for name in own_paths(folder)}:
        raise InputError(f"{file} is part of the folder that is being exported: choose another -o")
    if file.exists() and not force and f"\n{MARK}" not in read_source(file):
        raise InputError(
            f"{file} exists and is no export of gemmsmith's: choose another -o, or replace it with --force"
        )


def exported_module(folder: Path) -> str:
    manifest = read_manifest(folder)
    model = manifest.model
    offered = [name for name in INTERFACE if manifest.problem.fused or name.lower() != "linear"]
    offered += ["layer"] if manifest.problem.chain or manifest.problem.triangle else []
    public = ["ModelNew", *(name for name in offered if not (model and name in model.taken_names))]
    values = shared_values([manifest], kernel_sources(folder, manifest)) | wiring_values(manifest)
    return render("module/export.py.j2", **values, model=model, command=manifest.command, public=public)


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
        "module/export_program.py.j2",
        **shared_values(manifests.values(), sources),
        products={part: wiring_values(manifest) for part, manifest in manifests.items()},
        program=fusion.program,
        command=fusion.command,
        public=["ModelNew"],
    )


def kernel_sources(folder: Path, manifest: Manifest) -> dict[str, str]:
    names = (name for name in manifest.sources if not (name.endswith(".py") or name.startswith("runtime/")))
    return {name: read_source(folder / name) for name in names}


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
    return manifest.problem.spec("forward").scaled and not TENSOR_FAMILIES.isdisjoint(families)


def literal(source: str) -> str:
    """A Python string that equals `source`, and reads like it."""
    if '"""' not in source and source.endswith("\n") and "\0" not in source:
        return f'r"""{source}"""'
    return '"""' + source.replace("\\", "\\\\").replace('"', '\\"').replace("\0", "\\x00") + '"""'
