"""Folders with made-up records, for tests of what reads them. No figure here was measured."""

import functools
import json
import random
from dataclasses import replace

from gemmsmith.artifact.manifest import Environment, read_manifest
from gemmsmith.artifact.measurement import Accuracy, Ceilings, Errors, Speed, Verdict
from gemmsmith.artifact.trials import TRIALS, Trial, append_trials
from gemmsmith.protocol.operator import ranked_configs
from gemmsmith.reports.page import write_report
from support import emit

RATIOS = {"forward": 3.5, "grad_a": 1.01, "grad_b": 0.8}


def steady(ratio, time_us=100.0, rounds=6, looped=None):
    """`looped` is the ratio back to back, where it is not that in bursts."""
    sustained_us = (time_us * 1.25, time_us * 1.25 * (looped or ratio))
    return Speed([[time_us] * 4] * rounds, [[time_us * ratio] * 4] * rounds, *sustained_us)


def accuracy(checksum="0123456789abcdef", passed=True):
    ours, torchs = Errors(1.1e-7, 2.2e-7, True), Errors(3.3e-7, 4.4e-7, True)
    return Accuracy([Verdict("normal", True, ours, torchs), Verdict("wide entries", passed, ours, torchs)], checksum)


def searched(manifest, role):
    """32 trials of three families, times spread by their estimates, three failures, and a final."""
    estimates = ranked_configs(manifest.problem.spec(role), manifest.device)
    draw, configs = random.Random(role), [next(iter(estimates))]
    for family, count in (("wgmma", 23), ("mma", 4), ("simt", 4)):
        configs += draw.sample([config for config in estimates if config.family == family][1:200], count)
    causes = {5: "compile", 9: "wrong", 20: "compile"}
    trials = []
    for index, config in enumerate(configs):
        outcome = (None, causes[index], f"detail of trial {index}") if index in causes else (estimates[config],)
        trials.append(Trial("context", role, "search", config.family, config.knobs, estimates[config], *outcome))
    return trials + [replace(trial, stage="final") for trial in trials[:3]]


@functools.cache
def gpu_folder(base):
    """Made once and shared: copy it before changing it."""
    folder = emit(base / "recorded", "2048x1024", "1024x4096", "sm_90a", "square")
    manifest = read_manifest(folder)
    kernels = {
        role: replace(winner, registers=168, accuracy=accuracy(), speed=steady(RATIOS[role]))
        for role, winner in manifest.kernels.items()
    }
    replace(
        manifest,
        measured=True,
        kernels=kernels,
        seed=4242,
        device=replace(manifest.device, name="Example H100"),
        environment=Environment("0.0.7", "3.11.1", "2.11.0+cu130", "555.55", "nvcc 13.0.1", "-O3 -lineinfo"),
        ceilings=Ceilings(3000.0, 50.0, 750.0),
    ).write(folder)
    append_trials(folder / TRIALS, [trial for role in kernels for trial in searched(manifest, role)])
    write_report(folder)
    return folder


def amend(folder, changes):
    """Sets fields of manifest.json, named by dotted paths such as "device.name"."""
    path = folder / "manifest.json"
    content = json.loads(path.read_text())
    for field, value in changes.items():
        *parents, last = (int(step) if step.isdigit() else step for step in field.split("."))
        holder = content
        for step in parents:
            holder = holder[step]
        holder[last] = value
    path.write_text(json.dumps(content))


def snapshot(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in [folder, *folder.rglob("*")]
    }
