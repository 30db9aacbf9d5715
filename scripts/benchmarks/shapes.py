"""Tunes benchmark problems, forward only, and tabulates what `tune` measured through their modules."""

import sys
import time
from pathlib import Path

from benchmarks.problems import ENTRIES
from benchmarks.table import print_head, print_row
from gemmsmith.artifact.manifest import MANIFEST, read_manifest
from gemmsmith.errors import GemmsmithError
from gemmsmith.reports.figures import duration
from gemmsmith.reports.page import write_report
from gemmsmith.tuning import tasks, tuner
from gemmsmith.tuning.request import Request
from gemmsmith.tuning.worker import Worker

HEADINGS = ("name", "product", "family", "time", "torch", "speed-up", "goal", "sustained", "error", "torch's error")


def run(names: list[str], out: Path, trials: int | None) -> bool:
    """Skips the problems that `out` holds already. Returns whether every one was tuned and reached its goal."""
    outcomes = []
    for kind in dict.fromkeys(ENTRIES[name].device for name in names):
        with Worker(kind) as worker:
            device = worker.require(tasks.describe)[0]
            print_head(device.name, HEADINGS)
            for name in (name for name in names if ENTRIES[name].device == kind):
                entry, folder, started = ENTRIES[name], out / name, time.monotonic()
                request = Request(entry.problem, name, out, False, entry.family, device=kind, trials=trials)
                try:
                    if not (folder / MANIFEST).exists() or read_manifest(folder).device != device:
                        tuner.tune_on(worker, request, lambda status: None, write_report)
                        print(f"{name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
                    outcomes.append(show(name, folder))
                except GemmsmithError as error:
                    print(f"{name} failed: {error}", file=sys.stderr)
                    outcomes.append(False)
    return all(outcomes)


def show(name: str, folder: Path) -> bool:
    manifest, goal = read_manifest(folder), ENTRIES[name].goal
    winner = manifest.kernels["forward"]
    assert winner.speed and winner.accuracy
    speed, normal = winner.speed, winner.accuracy.verdicts[0]
    reached = speed.ratio >= (goal or 0)
    print_row(
        *(name, manifest.problem, winner.family, duration(speed.time_us), duration(speed.torch_us)),
        *(f"{speed.ratio:.2f}x" + ("" if reached else " (short)"), f"{goal}x" if goal else ""),
        *(f"{speed.sustained_ratio:.2f}x", f"{normal.ours.norm:.1e}", f"{normal.torch.norm:.1e}"),
    )
    for warning in manifest.warnings:
        print(f"{name}: {warning}", file=sys.stderr)
    return reached
