"""From a request to a published folder."""

import functools
import importlib
import math
import platform
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gemmsmith.artifact.destination import Destination
from gemmsmith.artifact.manifest import Environment, Manifest, Winner, source_hash
from gemmsmith.artifact.sources import folder_sources
from gemmsmith.artifact.trials import TRIALS, append_trials, read_trials
from gemmsmith.codegen.build import Build, build_all, require_compiler
from gemmsmith.codegen.render import general_source, kernel_recipe, kernel_source
from gemmsmith.errors import GemmsmithError
from gemmsmith.interrupts import uninterrupted
from gemmsmith.protocol.config import Config
from gemmsmith.protocol.operator import BaseSpec
from gemmsmith.runtime.cache_location import writable_cache
from gemmsmith.runtime.code import code_of
from gemmsmith.targets.device import Device, nominal_device, tf32_overrides
from gemmsmith.tuning import tasks
from gemmsmith.tuning.kernel_tuner import KernelTuner, Status
from gemmsmith.tuning.neighbours import hints, read_neighbours
from gemmsmith.tuning.request import Request, default_jobs
from gemmsmith.tuning.saved import build_saved, untuned_faults
from gemmsmith.tuning.worker import Worker
from gemmsmith.version import VERSION

CLOSING_S = 4.0  # about what a kernel's final, contract and measurement take

Finish = Callable[[Path], object]  # adds to a staged folder, before it is published: a report, for instance


def emit(request: Request, arch: str, finish: Finish | None = None) -> Path:
    """Writes a folder from the cost model's picks. Needs no device and no compiler."""
    device = nominal_device(arch)
    configs = {role: next(iter(estimates)) for role, estimates in request.candidates(device).items()}
    with request.destination(device).replacing(request.problem, device, False, request.force) as destination:
        environment = Environment(VERSION, platform.python_version())
        stage(request, "emit", device, environment, configs, destination, {}).write(destination.staged)
        if finish:
            finish(destination.staged)
    return destination.folder


def stage(
    request: Request,
    verb: str,
    device: Device,
    environment: Environment,
    configs: dict[str, Config],
    to: Destination,
    checked: dict[str, str],
) -> Manifest:
    """Writes the sources, and returns their manifest, so far unmeasured. `checked` ones are kept to the letter."""
    problem, command = request.problem, request.command(verb, device)
    sources = folder_sources(problem, device, configs, command, request.model)
    sources |= {name: code for name, code in checked.items() if code != code_of(name, sources.__getitem__)}
    to.stage(sources)
    winners = {
        role: Winner(config.family, config.knobs, config.workspace_bytes(spec, device), config.smem_bytes(spec))
        for role, config in configs.items()
        for spec in [problem.spec(role).real]
    }
    hashes = {name: source_hash(text) for name, text in sources.items()}
    return Manifest(
        to.folder.name, command, problem, device, environment, request.seed, False, winners, hashes, request.model
    )


def tune_on(worker: Worker, request: Request, watch: Callable[[Status], None], finish: Finish | None = None) -> Path:
    """One worker can serve problem after problem, which saves its start each time."""
    deadline = time.monotonic() + (request.seconds or math.inf)
    tuner = Tuner(request, worker, watch)
    with tuner.destination.replacing(request.problem, tuner.device, True, request.force):
        tuner.run(deadline, finish)
    return tuner.destination.folder


class Tuner:
    def __init__(self, request: Request, worker: Worker, watch: Callable[[Status], None]) -> None:
        """Refuses what cannot work, and writes nothing."""
        self.request, self.worker, self.watch = request, worker, watch
        facts: list[tuple[Device, Environment]] = []
        worker.post(tasks.describe, then=facts.append)
        with uninterrupted():
            importlib.import_module("gemmsmith.tuning.search")  # slow, so done while the worker starts
        worker.settle()
        self.device, self.environment = facts[0]
        self.loads_percent: list[int] = []
        worker.post(tasks.foreign_load_percent, then=self.loads_percent.append)
        self.candidates = request.candidates(self.device)
        self.compiler = require_compiler(self.device.arch)
        self.destination = request.destination(self.device)
        self.command = request.command("tune", self.device)
        self.jobs = request.jobs or default_jobs()
        self.log = self.destination.partial / TRIALS
        self.general = general_source(request.problem.spec("forward"), self.device, self.command)
        self.source = functools.cache(self.render)  # once each: a template may be edited while this runs

    def run(self, deadline: float, finish: Finish | None = None) -> None:
        writable_cache()  # better to hear of a bad cache now than after the search
        kernels = self.kernel_tuners()
        decisions = {}
        for done, kernel in enumerate(kernels):
            now = time.monotonic()
            spare_s = deadline - now - CLOSING_S * len(kernels)
            kernel.search(max(self.jobs, 4), now + spare_s / (len(kernels) - done))
            decisions[kernel.role] = kernel.decide()
            kernel.report("chosen")

        configs = {role: config for role, (config, _, _) in decisions.items()}
        sources = {role: self.source(role, config) for role, config in configs.items()}
        sources |= {"general": self.general} if self.general else {}
        checked = {name + self.device.suffix: source for name, source in sources.items()}
        manifest = stage(self.request, "tune", self.device, self.environment, configs, self.destination, checked)
        manifest.write(self.destination.staged)
        kernels[-1].report("checking the kernels for other shapes")
        self.check_untuned(manifest)

        winners = {}
        for kernel in kernels:
            kernel.report("measuring")
            role, (_, build, accuracy) = kernel.role, decisions[kernel.role]
            saved = (self.destination.staged.absolute(), manifest.problem, role)
            speed = self.worker.require(tasks.measure, *saved, manifest.seed)
            winners[role] = replace(manifest.kernels[role], registers=build.registers, accuracy=accuracy, speed=speed)
            if kernel.spec.ranges and not speed.objection:
                winners[role] = replace(winners[role], faster_sizes=self.worker.require(tasks.faster_sizes, *saved))
            kernel.report("done")
        manifest = replace(manifest, measured=True, kernels=winners, ceilings=self.worker.require(tasks.ceilings))
        replace(manifest, warnings=self.warnings(winners)).write(self.destination.staged)
        append_trials(self.destination.staged / TRIALS, [trial for kernel in kernels for trial in kernel.trials])
        if finish:
            finish(self.destination.staged)

    def kernel_tuners(self) -> list[KernelTuner]:
        """One a role, holding what an interrupted run, or else the folder that is being replaced, had tried."""
        request = self.request
        logs = [read_trials(path) for path in (self.log, self.destination.folder / TRIALS)]
        recipe = kernel_recipe(request.problem.op, self.device.kind)
        neighbours = read_neighbours(self.destination.folder, self.device)
        kernels = []
        for role, estimates in self.candidates.items():
            spec = request.problem.spec(role)
            setting = (spec, self.device, self.environment.compiler, self.environment.flags, request.seed)
            context = source_hash(repr((role, setting, recipe)))[:16]
            earlier, saved = ([trial for trial in log if trial.context == context] for log in logs)
            if not earlier and not request.force:
                earlier = [trial for trial in saved if trial.stage == "search" or trial.cause]
                append_trials(self.log, earlier)

            def build(configs: list[Config], role: str = role, spec: BaseSpec = spec) -> list[Build]:
                variant = spec.variant(spec.shape)
                return self.build([spec.build(self.source(role, config), variant) for config in configs])

            limit = request.trial_limit(self.device)
            facts = (role, spec, estimates, request.seed, limit, context, self.log, earlier)
            promising = hints(spec, estimates, neighbours)
            kernels.append(KernelTuner(*facts, self.worker, build, self.watch, self.loads_percent, promising))
        return kernels

    def render(self, role: str, config: Config) -> str:
        return kernel_source(self.request.problem.spec(role), config, self.device, self.command)

    def build(self, sources: list[str]) -> list[Build]:
        """The general kernel is built beside them. If that fails, the compiler is at fault and no candidate."""
        spec = self.request.problem.untuned_spec("general")
        general = [spec.build(self.general, spec.variants[0])] if self.general else []
        builds = build_all([*sources, *general], self.device.arch, self.destination.partial / "build", self.jobs)
        if general and builds[-1].library is None:
            raise GemmsmithError(f"{self.compiler.version} cannot build for {self.device.arch}: {builds[-1].error}")
        return builds[: len(sources)]

    def check_untuned(self, manifest: Manifest) -> None:
        libraries = build_saved(self.destination.staged, manifest, self.destination.partial / "build", self.jobs)
        for name, rejection in untuned_faults(self.worker, manifest, libraries):
            raise GemmsmithError(
                f"{name}{self.device.suffix}, which serves other shapes, failed its check ({rejection}) when built by"
                f" {self.compiler.version}, so nothing was saved. The trials are kept in {self.log}"
            )

    def warnings(self, winners: dict[str, Winner]) -> tuple[str, ...]:
        load_percent = max(self.loads_percent)
        found = [f"other work kept the GPU {load_percent}% busy, so the timings are in doubt"] if load_percent else []
        if unsteady := [role for role, winner in winners.items() if winner.speed and winner.speed.unsteady]:
            found.append(
                f"timings of {', '.join(unsteady)} were still unsteady when taken again, so they prove nothing:"
                " tune again with --force when the device is idle"
            )
        found += tf32_overrides() if self.device.kind == "cuda" else []
        for role, winner in winners.items():
            if self.request.family not in (None, winner.family):
                found.append(f"the {self.request.family} family cannot run {role}, so all families competed for it")
        return tuple(found)
