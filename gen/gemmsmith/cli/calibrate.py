"""`calibrate` and `install`: the commands that put a library where `use` finds it with no argument."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gemmsmith.artifact import installed
from gemmsmith.artifact.finding import required_folders
from gemmsmith.artifact.library import Library, shipped_libraries
from gemmsmith.artifact.manifest import kind_of
from gemmsmith.cli.make import Json
from gemmsmith.errors import GemmsmithError, InputError
from gemmsmith.reports.console import printable
from gemmsmith.targets.device import parse_device_name
from gemmsmith.tuning.request import check_options


def calibrate(
    device_name: Annotated[
        str | None, Option("--device", help="cuda, cuda:N or cpu. By default a GPU, if any.")
    ] = None,
    seconds: Annotated[float | None, Option(help="How long to aim for, if not as long as `use` does.")] = None,
    force: Annotated[bool, Option("--force", help="Even if a library serves this device already.")] = False,
    as_json: Json = False,
) -> None:
    """Make the float32 library that `use` and `run` need for this model of device, and keep it in the cache."""
    check_options(None, 0, seconds=seconds)
    index = parse_device_name(device_name) if device_name is not None and device_name != "cuda" else None

    from gemmsmith.serving import calibration  # these import torch
    from gemmsmith.serving.saying import say
    from gemmsmith.targets import probe

    device = probe.describe(probe.resolve(device_name))

    def serving() -> Path | None:
        libraries = installed.installed_libraries()[0] | shipped_libraries()
        return next((folder for folder, library in libraries.items() if calibration.covers(library, device)), None)

    if made := force or not serving():
        calibration.calibrated_spec(device).check_device(device)
        if advice := calibration.calibrate(calibration.Order(device, True, force, seconds, index), say):
            raise GemmsmithError(f"no library was made for {device.name}. {advice}")
    if as_json:
        print(json.dumps({"folder": str(serving()), "device": device.name, "calibrated": made}))
    else:
        print(printable(f"{serving()} serves {device.name}" + " already. --force makes another" * (not made)))


def install(
    folders: Annotated[
        list[Path], Argument(metavar="FOLDER...", help="Libraries from `tune --any-shape`, or directories of them.")
    ],
    as_json: Json = False,
) -> None:
    """Copy libraries into the cache, where `use` and `run` find them with no argument. Needs no GPU."""
    found = required_folders(folders)
    libraries = [folder for folder in found if folder in folders or kind_of(folder) == Library.kind]
    if not libraries:
        raise InputError(f"there is no library from `tune --any-shape` under {folders[0]}")
    places: dict[str, Path] = {}
    for folder in libraries:  # so that one mistake installs nothing
        library = installed.installable(folder)
        if (other := places.setdefault(installed.installed_name(library.spec, library.device), folder)) != folder:
            raise InputError(f"{other} and {folder} are the same kind of library for one device: choose one")
    rows = [{"folder": str(folder), "installed": str(installed.install(folder))} for folder in libraries]
    lines = (printable(f"Installed {row['folder']} as {row['installed']}") for row in rows)
    print(json.dumps(rows) if as_json else "\n".join(lines))
