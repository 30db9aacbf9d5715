"""A folder as one Python file that needs neither the folder nor gemmsmith."""

import os
import tempfile
from pathlib import Path

from gemmsmith.artifact.fusion import Fusion
from gemmsmith.artifact.kinds import own_paths
from gemmsmith.artifact.loading import read_module
from gemmsmith.artifact.manifest import Manifest, read_manifest, read_source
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
    problem = record.program.parts[0].problem if isinstance(record, Fusion) else read_manifest(folder).problem
    text = operator_named(problem.op).part("writer")().exported(folder, record)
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


def kernel_sources(folder: Path, manifest: Manifest) -> dict[str, str]:
    names = (name for name in manifest.sources if not (name.endswith(".py") or name.startswith("runtime/")))
    return {name: read_source(folder / name) for name in names}


def literal(source: str) -> str:
    """A Python string that equals `source`, and reads like it."""
    if '"""' not in source and source.endswith("\n") and "\0" not in source:
        return f'r"""{source}"""'
    return '"""' + source.replace("\\", "\\\\").replace('"', '\\"').replace("\0", "\\x00") + '"""'
