"""Finds the winner for one kernel: a search, a final among the best, then the accuracy contract."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from gemmsmith.artifact.measurement import Accuracy
from gemmsmith.artifact.trials import Trial, append_trials
from gemmsmith.codegen.build import Build
from gemmsmith.errors import GemmsmithError
from gemmsmith.protocol.config import Config
from gemmsmith.protocol.operator import BaseSpec
from gemmsmith.tuning import tasks
from gemmsmith.tuning.rejection import Rejection, kept
from gemmsmith.tuning.worker import Answer, Worker

if TYPE_CHECKING:
    from gemmsmith.tuning.bench import Bench

FINALISTS = 5
HANG_LIMIT_S = 20.0  # for a trial, plus HANG_FACTOR times torch's time
HANG_FACTOR = 1000
CONTRACT_PATIENCE = 10  # the whole contract may take as long as this many trials
MOST_FAILURES = 32  # past the deadline, with nothing that works

Subject = TypeVar("Subject")


@dataclass(frozen=True)
class Status:
    """How far one kernel has come."""

    role: str
    activity: str
    tried: int
    limit: int | None
    failed: int
    best_us: float | None


@dataclass
class KernelTuner:
    role: str
    spec: BaseSpec
    estimates: dict[Config, float]
    seed: int
    limit: int | None
    context: str
    log: Path
    trials: list[Trial]  # of this kernel so far, from an earlier run too
    worker: Worker
    build: Callable[[list[Config]], list[Build]]
    watch: Callable[[Status], None]
    loads_percent: list[int] = field(default_factory=list)  # other work on the device, seen while compiling
    hints: list[Config] = field(default_factory=list)  # from the winners of similar products

    def __post_init__(self) -> None:
        by_knobs = {(config.family, *config.knobs.items()): config for config in self.estimates}
        self.times_us: dict[Config, float | None] = {}  # None for a config that failed at any stage
        for trial in self.trials:
            config = by_knobs.get((trial.family, *trial.knobs.items()))
            if config and trial.cause == "memory":  # whatever held the memory may be gone
                self.times_us.pop(config, None)
            elif config and (trial.stage == "search" or trial.cause):
                self.times_us[config] = trial.time_us

    def search(self, batch: int, deadline: float) -> None:
        """Goes on until the limit or the deadline, but past the deadline while nothing has worked."""
        from gemmsmith.tuning.search import Search  # Optuna is slow to import

        limit = min(self.limit or math.inf, len(self.estimates))
        search = Search(self.estimates, self.limit or 32, self.seed, self.hints)
        for config, time_us in self.times_us.items():
            search.tell(config, time_us)

        def out_of_time(ahead_s: float = 0.0) -> bool:
            return time.monotonic() + ahead_s > deadline and bool(self.ranking() or len(self.times_us) >= MOST_FAILURES)

        build_s = 0.0
        while len(self.times_us) < limit and not out_of_time(build_s):
            configs, started = search.ask(int(min(batch, limit - len(self.times_us)))), time.monotonic()
            self.report("compiling")
            self.worker.post(tasks.foreign_load_percent, then=self.loads_percent.append)
            self.worker.post(tasks.prepare, self.spec, self.seed)
            builds = self.build(configs)
            self.worker.settle()
            build_s = time.monotonic() - started
            for config, build in zip(configs, builds, strict=True):
                if out_of_time(-build_s):  # what is compiled is worth a little overtime
                    break
                self.report("timing")
                self.times_us[config] = None
                try:
                    self.times_us[config] = self.call(tasks.trial, library_of(build))
                    self.record(config, "search", self.times_us[config])
                except Rejection as rejection:
                    self.record(config, "search", None, rejection)
                search.tell(config, self.times_us[config])

    def decide(self) -> tuple[Config, Build, Accuracy]:
        """A single timing may be lucky, so the best few race each other before one is asked to keep the contract."""
        while finalists := self.ranking()[:FINALISTS]:
            self.report("timing finalists")
            builds = dict(zip(finalists, self.build(finalists), strict=True))
            times_us = self.race(builds)
            for config in sorted(times_us, key=times_us.__getitem__):
                self.report("checking accuracy")
                try:
                    accuracy = self.call(tasks.judge, library_of(builds[config]), patience=CONTRACT_PATIENCE)
                    return config, builds[config], kept(accuracy)
                except Rejection as rejection:
                    self.disqualify(config, rejection)
        failures = [trial for trial in self.trials if trial.cause]
        causes = ", ".join(f"{count} {cause}" for cause, count in Counter(trial.cause for trial in failures).items())
        example = " ".join(failures[-1].detail.split())
        raise GemmsmithError(
            f"no {self.role} kernel passed ({causes}), such as: {example}. All are in {self.log}:"
            " raise --trials to try others, or delete that file to try these again"
        )

    def race(self, builds: dict[Config, Build]) -> dict[Config, float]:
        try:
            times_us = self.call(tasks.race, [library_of(build) for build in builds.values()], patience=FINALISTS)
        except Rejection as rejection:
            if len(builds) == 1:
                self.disqualify(next(iter(builds)), rejection)
                return {}
            # One of them fails only now and then. Alone, each answers for itself.
            return {config: time_us for one in builds for config, time_us in self.race({one: builds[one]}).items()}
        for config, time_us in zip(builds, times_us, strict=True):
            self.record(config, "final", time_us)
        return dict(zip(builds, times_us, strict=True))

    def ranking(self) -> list[Config]:
        """The configs that have not failed, the fastest first."""
        timed = {config: time_us for config, time_us in self.times_us.items() if time_us is not None}
        return sorted(timed, key=timed.__getitem__)

    def call(self, task: Callable[["Bench", Subject], Answer], subject: Subject, patience: int = 1) -> Answer:
        torch_us = self.worker.require(tasks.prepare, self.spec, self.seed)
        return self.worker.call(task, subject, limit_s=patience * hang_limit_s(torch_us))

    def disqualify(self, config: Config, rejection: Rejection) -> None:
        self.times_us[config] = None
        self.record(config, "final", None, rejection)

    def record(self, config: Config, stage: str, time_us: float | None, rejection: Rejection | None = None) -> None:
        failure = (rejection.cause, rejection.detail) if rejection else (None, "")
        estimate_us = round(self.estimates[config], 1)
        trial = Trial(self.context, self.role, stage, config.family, config.knobs, estimate_us, time_us, *failure)
        append_trials(self.log, [trial])
        self.trials.append(trial)

    def report(self, activity: str) -> None:
        ranking, tried = self.ranking(), len(self.times_us)
        best_us = self.times_us[ranking[0]] if ranking else None
        self.watch(Status(self.role, activity, tried, self.limit, tried - len(ranking), best_us))


def hang_limit_s(torch_us: float) -> float:
    return HANG_LIMIT_S + HANG_FACTOR * torch_us / 1e6


def library_of(build: Build) -> Path:
    if build.library is None:
        raise Rejection("compile", build.error)
    return build.library.absolute()
