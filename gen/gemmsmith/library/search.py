"""From a request to a published library: compile, time, fit and check, each within its share of the time."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from gemmsmith.artifact.destination import Destination
from gemmsmith.artifact.library import Library, read_library, stored
from gemmsmith.artifact.manifest import Environment, kind_of, source_hash
from gemmsmith.artifact.sources import library_sources
from gemmsmith.artifact.trials import TRIALS
from gemmsmith.codegen.build import build_all, require_compiler
from gemmsmith.codegen.render import kernel_recipe, kernel_source
from gemmsmith.errors import GemmsmithError
from gemmsmith.library import fitting
from gemmsmith.library.candidates import choose_candidates
from gemmsmith.library.earlier import Earlier
from gemmsmith.library.fitting import FittedRegion, Settings, Timings
from gemmsmith.library.folder import members
from gemmsmith.library.log import Fault, Log, Start
from gemmsmith.library.request import LibraryRequest
from gemmsmith.library.sampler import Sampler
from gemmsmith.library.session import Builds, Session
from gemmsmith.library.shapes import is_cheap, most_elements, timed_shapes
from gemmsmith.library.space import space_of
from gemmsmith.library.tasks import Probe, Track
from gemmsmith.protocol.config import Config
from gemmsmith.protocol.operator import BaseSpec
from gemmsmith.runtime.cache import build_into, store_library
from gemmsmith.runtime.cache_location import writable_cache
from gemmsmith.runtime.code import read_code
from gemmsmith.targets.device import Device
from gemmsmith.tuning import tasks
from gemmsmith.tuning.neighbours import SavedConfig
from gemmsmith.tuning.rejection import Rejection
from gemmsmith.tuning.request import default_jobs
from gemmsmith.tuning.worker import Worker

Watch = Callable[[str, str], None]  # the step, and how far it has come

# Shares of the time. Timing gets what compiling leaves.
COMPILING, FITTING, CHECKING, CLOSING = 0.36, 0.04, 0.13, 0.025
TIMING = 1 - COMPILING - FITTING - CHECKING - CLOSING
START_AND_END_S = 4.0
LONGEST_US_PER_S = {"cuda": 200, "cpu": 100}  # torch's time on the slowest shape, for each second of the budget
ESTIMATES_PER_S = 300
LEAST_SAMPLES, LEAST_CANDIDATES = 48, 2
MOST_TRIALS = 60


class OutOfTime(Exception):
    """Holds how many builds were not finished."""


def tune(request: LibraryRequest, watch: Watch, finish: Callable[[Path], object]) -> Path:
    """`finish` is given the staged folder, before that is published."""
    end = time.monotonic() + request.seconds - START_AND_END_S
    with Worker(request.device) as worker:
        device, environment = worker.require(tasks.describe)
        destination, specs = request.destination(device), request.specs(device.kind)
        require_compiler(device.arch)
        with destination.replacing(request.subject, device, True, request.force):
            writable_cache()  # better to hear of a bad cache now than after the search
            load_percent, searches = worker.require(tasks.foreign_load_percent), []
            shares = [space_of(spec).share for spec in specs]
            for done, spec in enumerate(specs):
                own_end = end - (end - time.monotonic()) * (1 - shares[done] / sum(shares[done:]))
                home = destination.partial / (str(done) if done else "")
                searches.append(LibrarySearch(request, spec, worker, device, environment, watch, own_end, home))
                searches[-1].run("any" if len(specs) == 1 else f"any{done + 1}")
            watch("saving", "the sources and the report")
            stage(searches, destination, load_percent)
            finish(destination.staged)
    return destination.folder


def stage(searches: list["LibrarySearch"], destination: Destination, load_percent: int) -> None:
    first, logs = searches[0], [search.log for search in searches]
    entries = [member for search in searches for member in search.members.values()]
    sources = library_sources(entries, first.device, first.command)
    destination.stage(sources)
    warnings = [f"other work kept the GPU {load_percent}% busy, so the timings are in doubt"] * bool(load_percent)
    count = sum(len(log.candidates) for log in logs)
    if failed := count - sum(len(log.sound) for log in logs):
        warnings.append(f"{failed} of {count} candidates failed: the report gives the causes")
    facts = (destination.folder.name, first.command, first.device, first.environment, first.request.seed)
    hashes = {name: source_hash(text) for name, text in sources.items()}
    held_out = tuple(replace(shape, spec=at) for at, search in enumerate(searches) for shape in search.held_out)
    Library(*facts, entries, hashes, held_out, tuple(warnings)).write(destination.staged)
    (destination.staged / TRIALS).write_bytes(b"".join(log.path.read_bytes() for log in logs))
    for search in searches:
        search.keep_builds(destination.staged)


class LibrarySearch:
    """For one spec. Its log lies in `home`."""

    def __init__(
        self,
        request: LibraryRequest,
        spec: BaseSpec,
        worker: Worker,
        device: Device,
        environment: Environment,
        watch: Watch,
        end: float,
        home: Path,
    ) -> None:
        self.request, self.spec, self.device, self.environment = request, spec, device, environment
        share = space_of(spec).share / sum(space_of(one).share for one in request.specs(device.kind))
        self.watch, self.end, self.seconds = watch, end, request.seconds * share
        self.destination, self.command = request.destination(device), request.command(device)
        self.longest_us = LONGEST_US_PER_S[device.kind] * min(max(request.seconds, 2), 1000)
        self.space, self.code = space_of(spec), functools.cache(self.render)
        self.earlier = Earlier(self.destination.folder, spec, device)
        self.builds: dict[int, Builds] = {}
        elements = most_elements(spec, device, self.longest_us)
        marker = self.destination.partial.absolute() / "running"
        track = Track(spec.dtype, spec.precision, elements, request.seed, marker)
        self.session, self.log = Session(worker, track, self.builds), self.open_log(home / TRIALS)

    def before(self, *shares: float) -> float:
        """The time by which a step must end, to leave these shares to those after it."""
        return self.end - sum(shares) * self.seconds

    def run(self, prefix: str) -> None:
        """Leaves `members` and `held_out`. `prefix` starts the kernels' names."""
        self.compile()
        self.time_shapes()
        timings, kernels = Timings(self.space, self.log.samples), self.space.kernels[self.device.kind]
        self.watch("choosing", f"kernels and regions for {len(timings.shapes)} shapes")
        seconds = max(0.0, min(self.before(CHECKING, CLOSING) - time.monotonic(), FITTING * self.seconds))
        settings = fitting.search(timings, self.sound(), kernels, self.request.seed, MOST_TRIALS, seconds)
        leaves = self.check(timings, settings)
        self.members = members(self.log, leaves, self.spec, self.device, prefix)
        self.held_out = timings.outcomes(leaves)

    def open_log(self, path: Path) -> Log:
        """An interrupted run's, or else that of a folder which the same command made, or else a new one."""
        recipe, folder = kernel_recipe(self.spec.op, self.device.kind), self.destination.folder
        context = source_hash(repr((self.spec, self.device, self.environment, self.request.seed, recipe)))[:16]
        if (log := Log.read(path)).context == context:
            return log
        again = (
            not self.request.force and kind_of(folder) == Library.kind and read_library(folder).command == self.command
        )
        earlier = (Log.sections(folder / TRIALS) if again else {}).get(context, Log(path))
        path.parent.mkdir(exist_ok=True)
        path.unlink(missing_ok=True)
        log = Log(path)  # from now on, an interruption keeps what has been compiled
        log.add(Start(context, earlier.candidates), *earlier.samples, *earlier.faults, *earlier.checks)
        return log

    def render(self, config: Config) -> list[str]:
        """What is compiled, for each variant."""
        code = kernel_source(self.spec, config, self.device, self.command)
        return [self.spec.build(code, variant) for variant in self.space.variants]

    def compile(self) -> None:
        folder, jobs = self.destination.partial / "build", self.request.jobs or default_jobs()
        if not self.log.candidates:
            self.watch("planning", "which kernels to try")
            spread = timed_shapes(self.spec, self.device, self.request.seed, self.longest_us)
            shapes = [shape for _, shape in itertools.islice(spread, 1000)]
            earlier = list(self.earlier.configs.values())
            configs = choose_candidates(self.spec, self.device, shapes, int(ESTIMATES_PER_S * self.seconds), earlier)
            configs = configs[: max(LEAST_CANDIDATES, len(earlier), self.compile_some(configs, folder, jobs))]
            self.log.add(Start(self.log.context, [SavedConfig(config.family, config.knobs) for config in configs]))

        self.configs = [self.spec.config(candidate.family, candidate.knobs) for candidate in self.log.candidates]
        sources = [source for config in self.configs for source in self.code(config)]
        built = iter(build_all(sources, self.device.arch, folder, jobs))
        for number in range(len(self.configs)):
            builds = {variant: next(built) for variant in self.space.variants}
            if errors := [build.error for build in builds.values() if not build.library]:
                if number in self.log.sound:
                    self.blame(Fault(number, "compile", Rejection("compile", errors[0]).detail))
            else:
                self.builds[number] = {variant: build.library for variant, build in builds.items() if build.library}

    def compile_some(self, configs: Sequence[Config], folder: Path, jobs: int) -> int:
        """Stops when the time for it is up. Returns about how many are built, counting from the first."""
        deadline = self.before(TIMING, FITTING, CHECKING, CLOSING)

        def progress(done: int, total: int) -> None:
            self.watch("compiling", f"{done} of {total} builds")
            if time.monotonic() > deadline:
                raise OutOfTime(total - done)

        sources = list(dict.fromkeys(source for config in configs for source in self.code(config)))
        try:
            build_into(folder, sources, self.device.arch, (), jobs, progress)
        except OutOfTime as stop:
            return int(len(configs) * (len(sources) - stop.args[0]) // len(sources))
        return len(configs)

    def blame(self, fault: Fault) -> None:
        self.log.add(fault)
        self.watch("rejected", f"{self.log.candidates[fault.candidate]}: {fault.cause}: {fault.detail}")

    def sound(self) -> list[int]:
        if not self.log.sound:
            last = self.log.faults[-1]
            raise GemmsmithError(f"every candidate failed, the last with {last.cause}: {last.detail}")
        return self.log.sound

    def time_shapes(self) -> None:
        """What an earlier run has timed counts towards the time for it."""
        samples, now = self.log.samples, time.monotonic()
        share_s = (COMPILING + TIMING) * self.seconds - sum(sample.spent_s for sample in samples)
        deadline, done = min(self.before(FITTING, CHECKING, CLOSING), now + share_s), {one.place for one in samples}
        sampler = Sampler(self.spec, self.device, self.configs, self.log, self.session, self.earlier)
        for place, shape in timed_shapes(self.spec, self.device, self.request.seed, self.longest_us):
            if (now := time.monotonic()) > deadline and len(samples) >= LEAST_SAMPLES:
                return
            if place not in done:
                longest_us = 4 * self.longest_us if len(samples) >= LEAST_SAMPLES else math.inf
                sample, faults = sampler.time(place, shape, self.sound(), longest_us)
                for fault in faults:
                    self.blame(fault)
                if sample:
                    self.log.add(sample)
                    self.watch("timing", f"{len(samples)} shapes, {max(deadline - now, 0):.0f} s to go")

    def check(self, timings: Timings, settings: Settings) -> list[FittedRegion]:
        """Regions whose kernels have all passed. One that fails is replaced, and the regions are fitted again."""
        chosen: list[int] = []
        while True:
            allowed = self.sound()
            if time.monotonic() > self.before(CLOSING):  # too late for newcomers
                allowed = [one.candidate for one in self.log.checks if one.checksum and one.candidate in allowed]
            allowed = sorted(set(allowed)) or self.sound()
            chosen = timings.choose(allowed, settings, [number for number in chosen if number in allowed])
            leaves = timings.final_fit(chosen, settings)
            if self.passes(timings, leaves):
                return leaves

    def passes(self, timings: Timings, leaves: list[FittedRegion]) -> bool:
        needed, others = self.probes(timings, leaves)
        passed = {(check.candidate, check.shape, bool(check.checksum)) for check in self.log.checks}
        for count, probe in enumerate([*needed, *others]):
            if count >= len(needed) and time.monotonic() > self.before(CLOSING):
                break
            self.watch("checking", f"{count} of {len(needed) + len(others)} calls")
            if (probe.candidate, stored(probe.shape), probe.whole) not in passed:
                if isinstance(result := self.session.check(self.spec, probe), Fault):
                    self.blame(result)
                    return False
                self.log.add(result)
        return True

    def probes(self, timings: Timings, leaves: list[FittedRegion]) -> tuple[list[Probe], list[Probe]]:
        """Those that every kernel must pass whatever the time, and the others, the most needed first."""
        (picks, _), plans = timings.apply(leaves, np.arange(len(timings.shapes))), []
        for number in sorted({leaf.candidate for leaf in leaves}):
            shapes = list(itertools.compress(timings.shapes, picks == number)) or timings.shapes  # if all are predicted
            smallest = min(shapes, key=lambda one: one.elements)
            cheap = [shape for shape in shapes if is_cheap(shape, self.device.kind)] or [smallest]
            regions = [leaf.area.whole for leaf in leaves if leaf.candidate == number]
            plans.append(self.space.probes(number, cheap, regions, self.device.kind))
        turns = itertools.zip_longest(*(others for _, others in plans))
        return [probe for needed, _ in plans for probe in needed], [probe for turn in turns for probe in turn if probe]

    def keep_builds(self, staged: Path) -> None:
        """`use` then runs the very binaries that were checked, and compiles nothing."""
        for number, member in self.members.items():
            saved, compiler = read_code(staged / member.source), require_compiler(self.device.arch)
            for variant, code in zip(self.space.variants, self.code(self.configs[number]), strict=True):
                if self.spec.build(saved, variant) != code:
                    raise GemmsmithError("the templates changed during the search: run the same command again")
                with contextlib.suppress(OSError):
                    store_library(code, self.device.arch, compiler, self.builds[number][variant].read_bytes())
