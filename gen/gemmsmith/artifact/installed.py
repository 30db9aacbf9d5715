"""The libraries in the build cache, which `use` finds with no argument. Calibration and `install` put them there."""

import re
import shutil
from pathlib import Path

from gemmsmith.artifact.destination import Destination, remove_tree
from gemmsmith.artifact.library import Library, read_library, read_once
from gemmsmith.artifact.manifest import MANIFEST, REPORT, kind_of
from gemmsmith.artifact.trials import TRIALS
from gemmsmith.errors import InputError
from gemmsmith.protocol.operator import BaseSpec
from gemmsmith.runtime.cache_location import readable_cache, trusted, writable_cache
from gemmsmith.targets.device import Device

FOLDER = "libraries"


def installed_name(spec: BaseSpec, device: Device) -> str:
    """There is one place for each kind of library on each model. The slices of a GPU may share its name."""
    words = [spec.op, spec.dtype, spec.precision, device.name[:80], device.arch]
    words += [str(device.units)] * (device.kind == "cuda")
    return re.sub("[^a-z0-9]+", "_", " ".join(words).lower())


def writable_home() -> Path:
    """Raises PermissionError if nothing can be installed."""
    (home := writable_cache() / FOLDER).mkdir(mode=0o755, exist_ok=True)
    trusted(home)
    return home


def installed_libraries() -> tuple[dict[Path, Library], dict[Path, str]]:
    """By folder. Also why the others there cannot be used, since a cache must not stop a program."""
    found, unusable = {}, {}
    try:
        manifests = sorted(root.glob(f"{FOLDER}/[!.]*/{MANIFEST}")) if (root := readable_cache()) else []
    except OSError:  # whatever needs a build says what is wrong with the cache
        manifests = []
    for manifest in manifests:
        try:
            for path in (manifest.parents[1], manifest.parent, manifest):  # which holds the sources' hashes
                trusted(path)
            if kind_of(manifest.parent) != Library.kind:
                raise InputError(f"{manifest} is damaged")
            library = read_once(manifest.parent, manifest.read_bytes())
            if edited := library.edited_sources(manifest.parent):
                raise InputError(f"{manifest.parent / edited[0]} is not as it was measured")
            found[manifest.parent] = library
        except (InputError, OSError) as error:
            unusable[manifest.parent] = str(error)
    return found, unusable


def seal(staged: Path) -> None:
    """Whatever the umask, others may read it if they can enter the cache, and nobody else may write."""
    for path in (staged, *staged.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)


def installable(folder: Path) -> Library:
    library = read_library(folder)
    if edited := library.edited_sources(folder):
        raise InputError(f"{folder / edited[0]} is not as it was measured, so `use` would not take this library")
    return library


def install(folder: Path) -> Path:
    """A copy takes the place of the cache's library of the same kind for the same model."""
    library = installable(folder)
    destination = place_for(library.spec, library.device)
    with destination.replacing(library.subject, library.device, True, force=True):
        destination.stage({})
        for name in (MANIFEST, *library.sources, *(name for name in (TRIALS, REPORT) if (folder / name).is_file())):
            (destination.staged / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(folder / name, destination.staged / name)
        seal(destination.staged)
    return destination.folder


def place_for(spec: BaseSpec, device: Device) -> Destination:
    """To be written. Outside the cache, a folder too damaged to be known as ours is never replaced. Here it is."""
    destination = Destination(writable_home(), installed_name(spec, device))
    if kind_of(destination.folder) != Library.kind:
        remove_tree(destination.folder)
    elif not destination.folder.is_symlink():
        destination.folder.chmod(0o755)  # the new folder gets this one's mode, which may be what made it unusable
    return destination
