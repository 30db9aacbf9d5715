"""Imports a tuned folder from anywhere."""

import importlib.util
import os
import shlex
import sys
import threading
import uuid
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

from gemmsmith.artifact.kinds import Record, read_record, source_paths
from gemmsmith.artifact.manifest import KINDS, read_source, source_hash
from gemmsmith.artifact.records import OUTDATED
from gemmsmith.errors import InputError

_importing = threading.RLock()
_advised: set[Path] = set()


def upgrade_advice(manifests: Mapping[Path, Record]) -> str | None:
    """One line for all the folders that would gain from `upgrade`, and once a process for each."""
    older = {folder.resolve() for folder, manifest in manifests.items() if OUTDATED in manifest.quirks} - _advised
    if not older:
        return None
    _advised.update(older)
    root = os.path.commonpath(older)
    which = f"{root} was" if len(older) == 1 else f"{len(older)} folders in {root} were"
    mending = f"`gemmsmith upgrade {shlex.quote(root)}` mends its known faults without tuning again"
    return f"{which} made by an earlier gemmsmith: {mending}"


def read_module(folder: Path) -> Record:
    """The record of a folder that can be imported."""
    if "__init__.py" not in (record := read_record(folder)).sources:
        raise InputError(f"{folder} is {KINDS[record.kind]}, and not a module")
    return record


def load(folder: str | os.PathLike[str]) -> ModuleType:
    """The folder's module. Its name follows its sources, so that a folder tuned again is imported again."""
    if advice := upgrade_advice({Path(folder): read_module(Path(folder))}):
        warnings.warn(f"gemmsmith: {advice}", stacklevel=2)
    return import_folder(Path(folder))


def import_folder(folder: Path) -> ModuleType:
    texts = {name: read_source(folder / name) for name in source_paths(folder)}
    return import_file(folder.absolute() / "__init__.py", texts["__init__.py"], source_hash(repr(texts)))


def import_apart(folder: Path) -> ModuleType:
    """A copy of the module that nobody else has."""
    file = folder.absolute() / "__init__.py"
    return import_file(file, read_source(file), uuid.uuid4().hex)


def import_file(file: Path, text: str, digest: str) -> ModuleType:
    """Runs `text` as that file, once for each digest."""
    name = f"gemmsmith_tuned_{digest[:16]}"
    with _importing:
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, file)
            assert spec
            module = importlib.util.module_from_spec(spec)
            before, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # the folder stays as it is
            try:
                exec(compile(text, file, "exec"), vars(module))
            finally:
                sys.dont_write_bytecode = before
            sys.modules[name] = module
    return sys.modules[name]
