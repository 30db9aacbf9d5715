"""A folder as one Python file that needs neither the folder nor gemmsmith."""

import os
import tempfile
from pathlib import Path

from gemmsmith.artifact.manifest import MANIFEST, REPORT, Manifest, read_manifest, read_source
from gemmsmith.artifact.model import INTERFACE
from gemmsmith.artifact.trials import TRIALS
from gemmsmith.codegen.render import render
from gemmsmith.errors import InputError
from gemmsmith.families import TENSOR_FAMILIES
from gemmsmith.runtime.any_shape import REGIONS

MARK = "# Exported by gemmsmith"


def export(folder: Path, file: Path, force: bool = False) -> None:
    """Writes `file` whole or not at all. Without `force`, it replaces only an earlier export."""
    manifest = read_manifest(folder)
    edited = manifest.edited_sources(folder)
    if missing := [name for name in edited if not (folder / name).is_file()]:
        raise InputError(f"{folder} lacks {', '.join(missing)}")
    if edited and not force:
        raise InputError(
            f"{folder} holds edits to {', '.join(edited)}, which nothing has checked. "
            "With --force, edited kernels are exported as they are, and edits to Python files are left out"
        )
    check_replaceable(folder, manifest, file, force)
    text = exported_source(folder, manifest)
    file = file.resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".export.") as scratch:
        Path(scratch, file.name).write_text(text, encoding="utf-8")
        Path(scratch, file.name).replace(file)


def check_replaceable(folder: Path, manifest: Manifest, file: Path, force: bool) -> None:
    if not (parent := next(path for path in file.resolve().parents or [file] if path.exists())).is_dir():
        raise InputError(f"cannot write {file}: {parent} is not a folder")
    if file.exists() and not file.is_file():
        raise InputError(f"{file} is not a regular file: name one, such as solution.py")
    if not os.access(parent, os.W_OK):
        raise InputError(f"cannot write {file}: permission denied")
    if file.resolve() in {(folder / name).resolve() for name in (*manifest.sources, MANIFEST, TRIALS, REPORT)}:
        raise InputError(f"{file} is part of the folder that is being exported: choose another -o")
    if file.exists() and not force and f"\n{MARK}" not in read_source(file):
        raise InputError(
            f"{file} exists and is no export of gemmsmith's: choose another -o, or replace it with --force"
        )


def exported_source(folder: Path, manifest: Manifest) -> str:
    problem, model, roles = manifest.problem, manifest.model, list(manifest.kernels)
    if not manifest.command.isprintable():
        raise InputError(f"{folder} has a damaged manifest: its command is not one line of text")
    offered = [name for name in INTERFACE if problem.fused or name.lower() != "linear"]
    carried = (name.split("_")[-2] for name in manifest.sources if name.startswith("any_shape/any_"))
    tensor_cores = not TENSOR_FAMILIES.isdisjoint([*carried, *(winner.family for winner in manifest.kernels.values())])
    return render(
        "module/export.py.j2",
        problem=problem,
        device=manifest.device,
        model=model,
        roles=roles,
        any_shape=REGIONS in manifest.sources,
        command=manifest.command,
        literals={name: literal(read_source(folder / name)) for name in manifest.sources if not name.endswith(".py")},
        public=["ModelNew", *(name for name in offered if not (model and name in model.taken_names))],
        split=tensor_cores and problem.dtype == "float32",
    )


def literal(source: str) -> str:
    """A Python string that equals `source`, and reads like it."""
    if '"""' not in source and source.endswith("\n") and "\0" not in source:
        return f'r"""{source}"""'
    return '"""' + source.replace("\\", "\\\\").replace('"', '\\"').replace("\0", "\\x00") + '"""'
