"""Records landscapes: builds every config of a space, and times them all."""

import hashlib
import math
import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from benchmarks.landscape import DATA, PROBLEMS, RACE_ROUNDS, Landscape, Point
from benchmarks.problems import ENTRIES
from benchmarks.table import print_head, print_row
from gemmsmith.codegen.build import build_all
from gemmsmith.codegen.render import kernel_source
from gemmsmith.errors import GemmsmithError
from gemmsmith.ops.matmul.checks.harness import GuardedLauncher, Harness
from gemmsmith.protocol.config import Config
from gemmsmith.protocol.operator import ranked_configs
from gemmsmith.reports.figures import duration
from gemmsmith.runtime.compiling import usable_cores
from gemmsmith.targets.device import Device
from gemmsmith.tuning import tasks
from gemmsmith.tuning.bench import Bench
from gemmsmith.tuning.kernel_tuner import Subject, hang_limit_s
from gemmsmith.tuning.rejection import Rejection
from gemmsmith.tuning.search import best_of_each_family
from gemmsmith.tuning.worker import Answer, Worker

SIZE = 300
MOST_LAG = 2.0
SECONDS = 24.0  # of timing, a problem
GROUP = 10  # configs a race, besides the reference
FASTEST_SHARE = 0.2
MOST_FAILURES = 4  # each costs a new worker, and more would mean that a kernel is broken
BUILDS = Path("build/landscapes")  # what was built there before costs nothing

Race = dict[int, float]  # microseconds by place in the landscape


def space(estimates: dict[Config, float], size: int = SIZE) -> dict[Config, float]:
    """The configs of a landscape, chosen without any timing.

    Each family's best by the cost model is in. Outlines estimated within MOST_LAG of the best share the rest, the
    r-th best in proportion to 1/r. Each gives its best estimate first, and then its other configs in a fixed random
    order.
    """
    outlines = defaultdict(list)
    for config in estimates:
        outlines[config.outline].append(config)
    turns, least_us = dict[Config, int](), min(estimates.values())
    for rank, (first, *others) in enumerate(outlines.values(), 1):
        if estimates[first] <= MOST_LAG * least_us:
            others.sort(key=lambda config: hashlib.sha256(str(config).encode()).digest())
            turns |= {config: rank * number for number, config in enumerate([first, *others], 1)}
    turns |= dict.fromkeys(best_of_each_family(estimates), 0)
    chosen = set(sorted(turns, key=turns.__getitem__)[:size])
    return {config: estimate_us for config, estimate_us in estimates.items() if config in chosen}


def build(name: str, device: Device) -> tuple[Landscape, dict[int, Path]]:
    """A landscape with no times yet, and the libraries by their place in it."""
    spec = ENTRIES[name].problem.spec("forward")
    estimates = space(ranked_configs(spec, device, ENTRIES[name].family))
    sources = [kernel_source(spec, config, device, "scripts/benchmark landscapes") for config in estimates]
    builds = build_all(sources, device.arch, BUILDS.absolute(), usable_cores())
    for config, built in zip(estimates, builds, strict=True):
        if not built.library:
            print(f"{config}: {built.error}", file=sys.stderr)
    points = [Point(config.family, config.knobs, round(estimate_us, 3)) for config, estimate_us in estimates.items()]
    return Landscape(device, spec, points), {place: one.library for place, one in enumerate(builds) if one.library}


def fit(races: list[Race]) -> tuple[Race, dict[int, list[float]]]:
    """Each config's time, and how far each of its races strayed from that, as logarithms.

    Clocks drift, so a timing is taken as its config's time, times a factor that its whole race shares.
    """
    numbers, places = np.array([(number, place) for number, race in enumerate(races) for place in race]).T
    logs = np.log([time_us for race in races for time_us in race.values()])
    drifts = np.zeros(len(races))
    for _ in range(500):  # least squares, by turns
        means = np.bincount(places, logs - drifts[numbers]) / np.maximum(np.bincount(places), 1)
        drifts = np.bincount(numbers, logs - means[places]) / np.bincount(numbers)
    steadied = {int(place): (logs - drifts[numbers] + drifts.mean())[places == place] for place in np.unique(places)}
    times_us = {place: math.exp(np.median(own)) for place, own in steadied.items()}
    return times_us, {place: (own - own.mean()).tolist() for place, own in steadied.items()}


def quick_trial(bench: Bench, library: Path) -> float:
    """A trial's timing after a cheaper check, since this kernel will not be saved."""
    harness = cast(Harness, bench.harness)
    harness.screen(GuardedLauncher(harness.kernel, library))
    return bench.race([library], *tasks.TRIAL_RACE)[0]


def short_race(bench: Bench, libraries: list[Path]) -> list[float]:
    return bench.race(libraries, 0, RACE_ROUNDS, RACE_ROUNDS)


def measure(worker: Worker, plan: Landscape, libraries: dict[int, Path], seconds: float = SECONDS) -> Landscape:
    """Times the points that have a library, by their place in the plan.

    Each has one trial. Then all race in groups that are drawn anew for each pass and share one reference, and last the
    fastest do so alone. The first passes of either kind are made even if `seconds` is too short.
    """
    device, shuffler, started = plan.device, random.Random(0), time.monotonic()
    trials_us: Race = {}
    races: list[Race] = []
    failures: list[Rejection] = []

    def call(task: Callable[[Bench, Subject], Answer], subject: Subject) -> Answer:
        torch_us = worker.require(tasks.prepare, plan.spec, 0)
        return worker.call(task, subject, limit_s=hang_limit_s(torch_us))

    def note(failure: Rejection, subject: object) -> None:
        print(f"{subject}: {failure}", file=sys.stderr)
        failures.append(failure)
        if len(failures) > MOST_FAILURES:
            raise GemmsmithError(f"more than {MOST_FAILURES} failures on {plan.spec}, so it was not recorded")

    def race(places: list[int], least_passes: int, until_s: float) -> None:
        passes, pass_s = 0, 0.0
        while passes < least_passes or time.monotonic() + pass_s < started + until_s:
            order, began = shuffler.sample(places, len(places)), time.monotonic()
            for first in range(0, len(order), GROUP):
                group = list(dict.fromkeys([*order[first : first + GROUP], reference]))
                shuffler.shuffle(group)
                try:
                    timings_us = call(short_race, [libraries[place] for place in group])
                    races.append(dict(zip(group, timings_us, strict=True)))
                except Rejection as rejection:
                    note(rejection, f"the race of {group}")
            passes, pass_s = passes + 1, time.monotonic() - began

    for place in shuffler.sample(list(libraries), len(libraries)):
        try:
            trials_us[place] = call(quick_trial, libraries[place])
        except Rejection as rejection:
            note(rejection, plan.points[place].config)
    if not trials_us:
        raise GemmsmithError(f"no config for {plan.spec} works on {device.name}")
    reference = min(trials_us, key=trials_us.__getitem__)
    race(list(trials_us), 2, 0.7 * seconds)
    times_us = fit(races)[0]
    fastest = sorted(times_us, key=times_us.__getitem__)[: math.ceil(FASTEST_SHARE * len(times_us))]
    race(fastest, 6, seconds)

    times_us, strays = fit(races)
    race_error = statistics.median(statistics.stdev(strays[place]) for place in fastest)
    time_error = 1.25 * race_error / statistics.median(len(strays[place]) for place in fastest) ** 0.5  # of a median
    points = [
        replace(point, trial_us=trials_us[place], time_us=round(times_us[place], 3)) if place in times_us else point
        for place, point in enumerate(plan.points)
    ]
    return Landscape(device, plan.spec, points, round(race_error, 5), round(time_error, 5))


def landscapes(tuned: Path) -> None:
    """Builds and times the test data anew, on this machine's GPU."""
    print_head("Landscapes", ("name", "device", "configs", "failed", "best", "standard error"))
    for name in PROBLEMS:
        with Worker("cuda") as worker:  # a library is never unloaded, so each problem has its own
            found = measure(worker, *build(name, worker.require(tasks.describe)[0]))
        found.write(DATA / f"{name}.json")
        times_us = [point.time_us for point in found.points if point.time_us]
        counts = (len(found.points), len(found.points) - len(times_us))
        print_row(name, found.device.name, *counts, duration(min(times_us)), f"{found.time_error:.2%}")
