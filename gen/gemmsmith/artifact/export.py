"""A folder as one Python file that needs neither the folder nor gemmsmith."""

import functools
import os
import re
import tempfile
from pathlib import Path

from gemmsmith.artifact.fusion import Fusion, contents_of
from gemmsmith.artifact.kinds import own_paths
from gemmsmith.artifact.loading import read_module
from gemmsmith.artifact.manifest import Manifest, read_manifest, read_source
from gemmsmith.artifact.sources import Exported
from gemmsmith.codegen.paste import RUNTIME, part_path, paste, with_imports
from gemmsmith.codegen.render import render
from gemmsmith.errors import InputError
from gemmsmith.protocol.operator import operator_named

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
    module = python_of(manifest, as_part=False)
    values = shared_values(manifest, [module], kernel_sources(folder, manifest))
    title = f"{manifest.problem} in {manifest.problem.arithmetic}"
    return render("module/export.py.j2", **values, title=title, module=module, public=module.names)


def exported_program(folder: Path, fusion: Fusion) -> str:
    """A file that is the same in all the parts that have it is written once, without a part's name."""
    manifests = fusion.manifests(folder)
    parts = {part: kernel_sources(folder / part, manifest) for part, manifest in manifests.items()}
    sources = {}
    for part, texts in parts.items():
        for name, text in texts.items():
            alike = all(others.get(name, text) == text for others in parts.values())
            sources[name if alike else f"{part}/{name}"] = text
    modules = {part: python_of(manifest, as_part=True) for part, manifest in manifests.items()}
    values = shared_values(fusion, [*modules.values()], sources, "guards")
    title, program = f"A function around {contents_of(fusion.program)}", fusion.program
    return render(
        "module/export_program.py.j2", **values, title=title, modules=modules, program=program, public=["ModelNew"]
    )


def python_of(manifest: Manifest, as_part: bool) -> Exported:
    exported: Exported = operator_named(manifest.problem.op).part("writer")().exported(manifest, as_part)
    return exported


def shared_values(
    record: Manifest | Fusion, modules: list[Exported], sources: dict[str, str], *needed: str
) -> dict[str, object]:
    """load_inline takes the place of the build cache. `runtime` is by operator, and what they share is under ""."""
    files = with_imports(["inline", "code", *needed, *(file for one in modules for file in one.runtime)], ["cache"])
    homes: dict[str, list[str]] = {}
    for file in files:
        home = part_path(file).parent
        homes.setdefault("" if home == RUNTIME else home.parent.name, []).append(file)
    pasted = functools.partial(paste, excerpted=("toolchain",))
    return {
        "device": record.device,
        "command": record.command,
        "notes": dict.fromkeys(note for module in modules for note in module.notes),
        "literals": {name: literal(text) for name, text in sources.items()},
        "imports": pasted(*files).imports,
        "runtime": {home: without_pass(pasted(*own).code) for home, own in homes.items()},
    }


def kernel_sources(folder: Path, manifest: Manifest) -> dict[str, str]:
    names = (name for name in manifest.sources if not (name.endswith(".py") or name.startswith("runtime/")))
    return {without_pass(name): without_pass(read_source(folder / name)) for name in names}


def without_pass(text: str) -> str:
    """KernelBench takes the word for Python's empty statement. In kernels and the runtime it is a name, or prose."""
    return re.sub(r"\bpass\b", "pass_", text)


def literal(source: str) -> str:
    """A Python string that equals `source`, and reads like it."""
    if '"""' not in source and source.endswith("\n") and "\0" not in source:
        return f'r"""{source}"""'
    return '"""' + source.replace("\\", "\\\\").replace('"', '\\"').replace("\0", "\\x00") + '"""'
