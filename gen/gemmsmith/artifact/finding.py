"""Finds the tuned folders under a directory."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from gemmsmith.artifact.manifest import MANIFEST
from gemmsmith.errors import InputError


def tuned_folders(*roots: Path) -> list[Path]:
    """Each root that is a tuned folder, and those at any depth under the others: once each, in order of name.

    Hidden directories, where unfinished folders lie, are passed over. A damaged folder is found like any other.
    """
    seen: set[Path] = set()
    for root in roots:
        if not root.is_dir():
            raise InputError(f"{root} is a file, not a folder" if root.exists() else f"there is no folder {root}")
    return [folder for root in roots for folder in walk(root, seen)]


def required_folders(roots: Iterable[Path]) -> list[Path]:
    """The same for a command, to which a root with nothing under it is a mistake."""
    roots = list(roots)
    for root in roots:
        if not tuned_folders(root):
            raise InputError(f"{root} is not a tuned folder: it has no {MANIFEST}, and no tuned folder is under it")
    return tuned_folders(*roots)


def walk(root: Path, seen: set[Path]) -> Iterator[Path]:
    for parent, names, files in os.walk(root, followlinks=True):
        folder, inner = Path(parent), sorted(name for name in names if not name.startswith("."))
        inner.sort(key=lambda name: (folder / name).is_symlink())  # a folder's own name goes before a link to it
        names.clear()
        if (real := folder.resolve()) in seen:  # a second link to it, or a loop
            continue
        seen.add(real)
        if MANIFEST in files and is_ours(folder):
            yield folder
        else:
            names += inner


def is_ours(folder: Path) -> bool:
    """Other programs write a manifest.json too. One that cannot be read counts, so that its reader says why."""
    try:
        files = (folder / name for name in (MANIFEST, "__init__.py"))
        return any(file.is_file() and b"gemmsmith" in file.read_bytes() for file in files)
    except OSError:
        return True
