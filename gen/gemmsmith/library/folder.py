"""A library's entries and files, from its log and its regions."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gemmsmith.artifact.library import HeldOutShape, Library, Member, read_library
from gemmsmith.artifact.trials import TRIALS
from gemmsmith.errors import InputError
from gemmsmith.library import fitting
from gemmsmith.library.fitting import FittedRegion, Timings
from gemmsmith.library.log import Log
from gemmsmith.library.space import space_of
from gemmsmith.protocol.config import Config
from gemmsmith.protocol.operator import BaseSpec
from gemmsmith.targets.device import Device
from gemmsmith.tuning.neighbours import SavedConfig


def members(log: Log, leaves: Sequence[FittedRegion], spec: BaseSpec, device: Device, prefix: str) -> dict[int, Member]:
    """By candidate."""
    numbers, found = sorted({leaf.candidate for leaf in leaves}), {}
    names = kernel_names([spec.config(**vars(log.candidates[number])) for number in numbers], prefix)
    for number, (config, name) in zip(numbers, names.items(), strict=True):
        checks = [check for check in log.checks if check.candidate == number]
        judged = next(check for check in checks if check.checksum)
        areas = [leaf.area for leaf in leaves if leaf.candidate == number]
        record = (len(checks), judged.shape, judged.checksum)
        found[number] = Member(name + device.suffix, spec, config.family, config.knobs, areas, *record)
    return found


def refit(folder: Path, trials: int = 100) -> Library:
    """Fits the regions of a library's kernels again, from its log and with no device. It writes nothing."""
    library, logs = read_library(folder), iter(Log.sections(folder / TRIALS).values())
    entries, held_out = list[Member](), list[HeldOutShape]()
    for spec, group in itertools.groupby(library.entries, lambda member: member.spec):
        own, log = list(group), next(logs, Log(folder))
        kernels = [SavedConfig(member.family, member.knobs) for member in own]
        if not log.samples or any(kernel not in log.candidates for kernel in kernels):
            raise InputError(f"{folder / TRIALS} does not hold the timings of the library's kernels")
        timings, numbers = Timings(space_of(spec), log.samples), list(map(log.candidates.index, kernels))
        settings = fitting.search(timings, numbers, (len(numbers), len(numbers)), library.seed, trials, None)
        leaves = timings.final_fit(numbers, settings)
        for number, member in zip(numbers, own, strict=True):
            entries.append(replace(member, regions=[leaf.area for leaf in leaves if leaf.candidate == number]))
        held_out += (replace(outcome, spec=library.specs.index(spec)) for outcome in timings.outcomes(leaves))
    return replace(library, entries=entries, held_out=tuple(held_out))


def kernel_names(configs: Sequence[Config], prefix: str = "any") -> dict[Config, str]:
    counts = {config.family: itertools.count(1) for config in configs}
    return {config: f"{prefix}_{config.family}_{next(counts[config.family])}" for config in configs}
