"""Imports a tuned folder from anywhere."""

import importlib.util
import os
import sys
import threading
from pathlib import Path
from types import ModuleType

from gemmsmith.artifact.manifest import read_manifest, read_source, source_hash

_importing = threading.RLock()


def load(folder: str | os.PathLike[str]) -> ModuleType:
    """The folder's module. Its name follows its sources, so that a folder tuned again is imported again."""
    folder = Path(folder).absolute()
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
