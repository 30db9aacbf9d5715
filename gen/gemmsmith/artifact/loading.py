"""Imports a tuned folder from anywhere."""

import importlib.util
import os
import shlex
import sys
import threading
import warnings
from pathlib import Path
from types import ModuleType

from gemmsmith.artifact.manifest import FORMAT, Manifest, read_manifest, read_source, source_hash

_importing = threading.RLock()
_advised: set[Path] = set()


def upgrade_advice(manifests: dict[Path, Manifest]) -> str | None:
    """One line for all the folders that would gain from `upgrade`, and once a process for each."""
    older = {folder.resolve() for folder, manifest in manifests.items() if manifest.format < FORMAT} - _advised
    if not older:
        return None
    _advised.update(older)
    root = os.path.commonpath(older)
    which = f"{root} was" if len(older) == 1 else f"{len(older)} folders in {root} were"
    mending = f"`gemmsmith upgrade {shlex.quote(root)}` mends its known faults without tuning again"
    return f"{which} made by an earlier gemmsmith: {mending}"


def load(folder: str | os.PathLike[str]) -> ModuleType:
    """The folder's module. Its name follows its sources, so that a folder tuned again is imported again."""
    if advice := upgrade_advice({Path(folder): read_manifest(Path(folder))}):
        warnings.warn(f"gemmsmith: {advice}", stacklevel=2)
    return import_folder(Path(folder))


def import_folder(folder: Path) -> ModuleType:
    folder = folder.absolute()
    texts = {name: read_source(folder / name) for name in read_manifest(folder).sources}
    name = f"gemmsmith_tuned_{source_hash(repr(texts))[:16]}"
    with _importing:
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
            assert spec
            module = importlib.util.module_from_spec(spec)
            before, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # the folder stays as it is
            try:
                exec(compile(texts["__init__.py"], folder / "__init__.py", "exec"), vars(module))
            finally:
                sys.dont_write_bytecode = before
            sys.modules[name] = module
    return sys.modules[name]
