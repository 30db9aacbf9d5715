"""From a request to a published library: compile, time, fit and check, each within its share of the time."""

import contextlib
import functools
import itertools
import shutil
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from gemmsmith.artifact.library import Library, read_library, stored
from gemmsmith.artifact.manifest import kind_of, source_hash
from gemmsmith.artifact.sources import library_sources
from gemmsmith.artifact.trials import TRIALS
from gemmsmith.codegen.build import Build, build_all, require_compiler
from gemmsmith.codegen.render import kernel_recipe, kernel_source
from gemmsmith.errors import GemmsmithError
from gemmsmith.library import fitting
from gemmsmith.library.candidates import choose_candidates
from gemmsmith.library.fitting import Leaf, Settings, Timings
from gemmsmith.library.folder import members
from gemmsmith.library.log import Candidate, Fault, Log, Sample, Start
from gemmsmith.library.probes import probes
from gemmsmith.library.request import Request
from gemmsmith.library.session import Builds, Session
from gemmsmith.library.shapes import LAYOUTS, most_elements, timed_shapes
from gemmsmith.library.tasks import TORCH, Track
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.protocol.config import Config
from gemmsmith.runtime.cache import build_into, store_library
from gemmsmith.runtime.cache_location import writable_cache
from gemmsmith.tuning import tasks
from gemmsmith.tuning.rejection import Rejection
from gemmsmith.tuning.request import default_jobs
from gemmsmith.tuning.worker import Worker

Watch = Callable[[str, str], None]  # the step, and how far it has come

# Shares of the time. Timing gets what compiling leaves.
COMPILING, FITTING, CHECKING, CLOSING = 0.34, 0.06, 0.12, 0.025
TIMING = 1 - COMPILING - FITTING - CHECKING - CLOSING
START_AND_END_S = 4.0
LONGEST_US_PER_S = {"cuda": 200, "cpu": 100}  # torch's time on the slowest shape, for each second of the budget
ESTIMATES_PER_S = 300
LEAST_SAMPLES, LEAST_CANDIDATES = 48, 2
MOST_TRIALS = 60
HOPELESS, CHEAP_US = 3.0, 40  # a candidate is timed unless its estimate exceeds the best by this factor and this much
MOST_FAULTS = 5  # after which a candidate that gives wrong results is not even timed


class OutOfTime(Exception):
    """Holds how many builds were not finished."""


def tune(request: Request, watch: Watch, finish: Callable[[Path], object]) -> Path:
    """`finish` is given the staged folder, before that is published."""
    end = time.monotonic() + request.seconds - START_AND_END_S
    with Worker(request.device) as worker:
        search = Search(request, worker, watch, end)
        with search.destination.claim():
            search.run(finish)
    return search.destination.folder


class Search:
    def __init__(self, request: Request, worker: Worker, watch: Watch, end: float) -> None:
        """Refuses what cannot work, and writes nothing."""
        self.request, self.worker, self.watch, self.end = request, worker, watch, end
        self.device, self.environment = worker.require(tasks.describe)
        self.destination, self.compiler = request.destination(self.device), require_compiler(self.device.arch)
        self.spec, self.command = request.spec, request.command(self.device)
        self.longest_us = LONGEST_US_PER_S[self.device.kind] * min(max(request.seconds, 2), 1000)
        self.code = functools.cache(self.render)
        self.builds: dict[int, Builds] = {}
        elements = most_elements(self.spec, self.device, self.longest_us)
        track = Track(self.spec, elements, request.seed, self.destination.partial.absolute() / "running")
        self.session = Session(worker, track, self.builds)

    def before(self, *shares: float) -> float:
        """The time by which a step must end, to leave these shares to those after it."""
        return self.end - sum(shares) * self.request.seconds

    def run(self, finish: Callable[[Path], object]) -> None:
        writable_cache()  # better to hear of a bad cache now than after the search
        load_percent = self.worker.require(tasks.foreign_load_percent)
        self.log = self.open_log()
        self.compile()
        self.time_shapes()
        timings = Timings(self.log.samples)
        self.watch("choosing", f"kernels and regions for {len(timings.shapes)} shapes")
        seconds = max(0.0, min(self.before(CHECKING, CLOSING) - time.monotonic(), FITTING * self.request.seconds))
        kernels = fitting.KERNELS[self.device.kind]
        settings = fitting.search(timings, self.sound(), kernels, self.request.seed, MOST_TRIALS, seconds)
        leaves = self.check(timings, settings)

        self.watch("saving", "the sources and the report")
        busy = [f"other work kept the GPU {load_percent}% busy, so the timings are in doubt"] * bool(load_percent)
        self.stage(timings, leaves, busy)
        finish(self.destination.staged)
        self.request.destination(self.device)  # the search took a while
        self.destination.publish()
        self.log.path.unlink()

    def open_log(self) -> Log:
        """An interrupted run's, or else that of a folder which the same command made, or else a new one."""
        facts = (self.spec, self.device, self.environment, self.request.seed, kernel_recipe(self.device.kind))
        self.context, path = source_hash(repr(facts))[:16], self.destination.partial / TRIALS
        folder = self.destination.folder
        kept = not self.request.force and kind_of(folder) == Library.kind
        again = kept and read_library(folder).command == self.command
        for earlier in [path, folder / TRIALS] if again else [path]:
            if Log.read(earlier).context == self.context:
                if earlier != path:
                    shutil.copyfile(earlier, path)
                return Log.read(path)
        path.unlink(missing_ok=True)
        log = Log(path)
        log.add(Start(self.context, []))  # from now on, an interruption keeps what has been compiled
        return log

    def render(self, config: Config) -> list[str]:
        """What is compiled, for each layout."""
        kernel = self.spec.kernel(kernel_source(self.spec, config, self.device, self.command))
        return [kernel.laid_out(*layout).source for layout in LAYOUTS]

    def compile(self) -> None:
        folder, jobs = self.destination.partial / "build", self.request.jobs or default_jobs()
        if not self.log.candidates:
            self.watch("planning", "which kernels to try")
            spread = timed_shapes(self.spec, self.device, self.request.seed, self.longest_us)
            shapes = [shape for _, shape in itertools.islice(spread, 1000)]
            configs = choose_candidates(self.spec, self.device, shapes, int(ESTIMATES_PER_S * self.request.seconds))
            configs = configs[: max(LEAST_CANDIDATES, self.compile_some(configs, folder, jobs))]
            self.log.add(Start(self.context, [Candidate(config.family, config.knobs) for config in configs]))

        self.configs = [candidate.config for candidate in self.log.candidates]
        sources = [source for config in self.configs for source in self.code(config)]
        built: dict[str, Build] = dict(zip(sources, build_all(sources, self.device.arch, folder, jobs), strict=True))
        for number, config in enumerate(self.configs):
            builds = dict(zip(LAYOUTS, (built[source] for source in self.code(config)), strict=True))
            if errors := [build.error for build in builds.values() if not build.library]:
                if number in self.log.sound:
                    self.blame(Fault(number, "compile", Rejection("compile", errors[0]).detail))
            else:
                self.builds[number] = {layout: build.library for layout, build in builds.items() if build.library}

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
        share_s = (COMPILING + TIMING) * self.request.seconds - sum(sample.spent_s for sample in samples)
        deadline, done = min(self.before(FITTING, CHECKING, CLOSING), now + share_s), {one.place for one in samples}
        for place, shape in timed_shapes(self.spec, self.device, self.request.seed, self.longest_us):
            if (now := time.monotonic()) > deadline and len(samples) >= LEAST_SAMPLES:
                return
            if place not in done and (timed := self.time_shape(shape)):
                self.log.add(Sample(place, stored(shape), round(time.monotonic() - now, 3), *timed))
                self.watch("timing", f"{len(samples)} shapes, {max(deadline - now, 0):.0f} s to go")

    def time_shape(self, shape: Shape) -> tuple[tuple[float, ...], list[tuple[float, ...]]] | None:
        """Torch's times and the candidates'. Wrong ones run on for a while, so that the log shows where they fail."""
        at, faults = self.spec.at(shape), Counter(fault.candidate for fault in self.log.faults)
        lost = {fault.candidate for fault in self.log.faults if fault.cause not in ("wrong", "launch")}
        estimates_us = [config.estimate_us(at, self.device) for config in self.configs]
        best_us = min(estimates_us[number] for number in self.sound())
        if best_us > 4 * self.longest_us and len(self.log.samples) >= LEAST_SAMPLES:
            return None
        hopeful = [
            number
            for number in sorted(self.builds.keys() - lost, key=lambda number: (faults[number], estimates_us[number]))
            if faults[number] < MOST_FAULTS and estimates_us[number] <= max(HOPELESS * best_us, best_us + CHEAP_US)
        ]
        times, found = self.session.race(shape, hopeful)
        for fault in found:
            self.blame(fault)
        if len(times) < 2:
            return None
        rounded = {number: (round(device, 1) or 0.1, round(host, 1)) for number, (device, host) in times.items()}
        torch_us, fastest_us = rounded.pop(TORCH), min(times[number][0] for number in times if number != TORCH)
        guesses = [(round(fastest_us * max(estimate_us / best_us, HOPELESS)) + 1,) for estimate_us in estimates_us]
        return torch_us, [rounded.get(number, guess) for number, guess in enumerate(guesses)]

    def check(self, timings: Timings, settings: Settings) -> list[Leaf]:
        """Regions whose kernels have all passed. One that fails is replaced, and the regions are fitted again."""
        chosen: list[int] = []
        while True:
            allowed = self.sound()
            if time.monotonic() > self.before(CLOSING):  # too late for newcomers
                allowed = [one.candidate for one in self.log.checks if one.checksum and one.candidate in allowed]
            allowed = sorted(set(allowed)) or self.sound()
            chosen = timings.choose(allowed, settings, [number for number in chosen if number in allowed])
            leaves = timings.fit(chosen, settings, timings.known)
            if self.passes(timings, leaves):
                return leaves

    def passes(self, timings: Timings, leaves: list[Leaf]) -> bool:
        needed, others = probes(timings, leaves, self.device.kind)
        passed = {(check.candidate, check.shape, bool(check.checksum)) for check in self.log.checks}
        for count, probe in enumerate([*needed, *others]):
            if count >= len(needed) and time.monotonic() > self.before(CLOSING):
                break
            self.watch("checking", f"{count} of {len(needed) + len(others)} calls")
            if (probe.candidate, stored(probe.shape), probe.whole) not in passed:
                if isinstance(result := self.session.check(probe), Fault):
                    self.blame(result)
                    return False
                self.log.add(result)
        return True

    def stage(self, timings: Timings, leaves: list[Leaf], warnings: list[str]) -> None:
        entries = members(self.log, leaves, self.spec, self.device)
        sources = library_sources(list(entries.values()), self.device, self.command)
        self.destination.stage(sources)
        if failed := len(self.log.candidates) - len(self.log.sound):
            warnings.append(f"{failed} of {len(self.log.candidates)} candidates failed: the report gives the causes")
        facts = (self.destination.folder.name, self.command, self.device, self.environment, self.request.seed)
        hashes = {name: source_hash(text) for name, text in sources.items()}
        library = Library(*facts, list(entries.values()), hashes, timings.outcomes(leaves), tuple(warnings))
        library.write(self.destination.staged)
        shutil.copyfile(self.log.path, self.destination.staged / TRIALS)

        # `use` then runs the very binaries that were checked, and compiles nothing.
        for number, entry in zip(entries, library.selector_entries(self.destination.staged), strict=True):
            for layout, code in zip(LAYOUTS, self.code(self.configs[number]), strict=True):
                if entry.kernel.laid_out(*layout).source != code:
                    raise GemmsmithError("the templates changed during the search: run the same command again")
                with contextlib.suppress(OSError):
                    store_library(code, self.device.arch, self.compiler, self.builds[number][layout].read_bytes())
