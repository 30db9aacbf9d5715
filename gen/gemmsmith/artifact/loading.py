"""Imports a tuned folder from anywhere."""

import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from gemmsmith.artifact.manifest import read_manifest, read_source, source_hash


def load(folder: str | os.PathLike[str]) -> ModuleType:
    """The folder's module. Its name follows its sources, so that a folder tuned again is imported again."""
    folder = Path(folder).absolute()
    texts = {name: read_source(folder / name) for name in read_manifest(folder).sources}
    name = f"gemmsmith_tuned_{source_hash(repr(texts))[:16]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
        assert spec
        module = importlib.util.module_from_spec(spec)
        exec(compile(texts["__init__.py"], folder / "__init__.py", "exec"), vars(module))  # writes no __pycache__
        sys.modules[name] = module
    return sys.modules[name]
