"""A library's entries and files, from its log and its regions."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gemmsmith.artifact.library import Library, Member, read_library
from gemmsmith.artifact.trials import TRIALS
from gemmsmith.errors import InputError
from gemmsmith.library import fitting
from gemmsmith.library.fitting import Leaf, Timings
from gemmsmith.library.log import Candidate, Log
from gemmsmith.ops.matmul.library.other_sizes import kernel_names
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.targets.device import Device


def members(log: Log, leaves: Sequence[Leaf], spec: KernelSpec, device: Device) -> dict[int, Member]:
    """By candidate."""
    numbers = sorted({leaf.candidate for leaf in leaves})
    names, found = kernel_names([log.candidates[number].config for number in numbers]), {}
    for number, (config, name) in zip(numbers, names.items(), strict=True):
        checks = [check for check in log.checks if check.candidate == number]
        judged = next(check for check in checks if check.checksum)
        areas = [leaf.area for leaf in leaves if leaf.candidate == number]
        record = (len(checks), judged.shape, judged.checksum)
        found[number] = Member(name + device.suffix, spec, config.family, config.knobs, areas, *record)
    return found


def refit(folder: Path, trials: int = 100) -> Library:
    """Fits the regions of a library's kernels again, from its log and with no device. It writes nothing."""
    library, log = read_library(folder), Log.read(folder / TRIALS)
    kernels = [Candidate(member.family, member.knobs) for member in library.entries]
    if not log.samples or any(kernel not in log.candidates for kernel in kernels):
        raise InputError(f"{folder / TRIALS} does not hold the timings of the library's kernels")
    timings, numbers = Timings(log.samples), list(map(log.candidates.index, kernels))
    settings = fitting.search(timings, numbers, (len(numbers), len(numbers)), library.seed, trials, None)
    leaves = timings.fit(numbers, settings, timings.known)
    entries = [
        replace(member, regions=[leaf.area for leaf in leaves if leaf.candidate == number])
        for number, member in zip(numbers, library.entries, strict=True)
    ]
    return replace(library, entries=entries, held_out=timings.outcomes(leaves))
