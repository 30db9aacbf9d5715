"""The kinds of folder, and what can be asked of one without knowing which it is."""

from collections.abc import Callable
from pathlib import Path

from gemmsmith.artifact.fusion import Fusion, read_fusion
from gemmsmith.artifact.library import Library, read_library
from gemmsmith.artifact.manifest import MANIFEST, REPORT, Manifest, kind_of, read_manifest
from gemmsmith.artifact.trials import TRIALS

# Each has a name, command, device, environment, warnings and sources, and says whether it was `measured`, its `title`,
# the `subject` that it was made for, and its `parts`: sub-folders that each hold a Manifest.
Record = Manifest | Library | Fusion


def read_record(folder: Path) -> Record:
    readers: dict[str, Callable[[Path], Record]] = {Library.kind: read_library, Fusion.kind: read_fusion}
    return readers.get(kind_of(folder), read_manifest)(folder)


def records_in(folder: Path) -> dict[Path, Record]:
    """The folder's own record, then its parts', by folder."""
    record = read_record(folder)
    parts = record.manifests(folder) if isinstance(record, Fusion) else {}
    return {folder: record, **{folder / name: part for name, part in parts.items()}}


def source_paths(folder: Path, *besides: str) -> list[str]:
    """Within the folder, its parts' included. `besides` are further names in each of them."""
    paths = (home / name for home, record in records_in(folder).items() for name in (*besides, *record.sources))
    return [path.relative_to(folder).as_posix() for path in paths]


def own_paths(folder: Path) -> list[str]:
    """All that gemmsmith may have written there."""
    return source_paths(folder, MANIFEST, TRIALS, REPORT)
