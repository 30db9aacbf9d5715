"""Times and checks compiled kernels in a worker, and finds out which of them caused a failure."""

from collections.abc import Hashable, Mapping
from pathlib import Path

from gemmsmith.errors import GemmsmithError
from gemmsmith.library import tasks
from gemmsmith.library.log import Check, Fault
from gemmsmith.library.tasks import TORCH, Probe, Times, Track
from gemmsmith.protocol.operator import BaseSpec, Shape
from gemmsmith.tuning.rejection import Rejection
from gemmsmith.tuning.worker import Worker

Builds = Mapping[Hashable, Path]  # one kernel's libraries, by variant

HANG_S = {"timing": 15.0, "check": 60.0}
MOST_MISHAPS = 3  # failures in a row that were no candidate's fault


class Session:
    def __init__(self, worker: Worker, track: Track, builds: Mapping[int, Builds]) -> None:
        self.worker, self.track, self.builds = worker, track, builds
        self.ready, self.mishaps = False, 0

    def library(self, spec: BaseSpec, candidate: int, shape: Shape) -> Path:
        return self.builds[candidate][spec.variant(shape)].absolute()

    def race(self, spec: BaseSpec, shape: Shape, candidates: list[int]) -> tuple[dict[int, Times], list[Fault]]:
        """If the worker was lost, there are no times at all."""
        if not self.ready:
            self.worker.require(tasks.set_up, self.track)
            self.ready = True
        libraries = {candidate: self.library(spec, candidate, shape) for candidate in candidates}
        try:
            times, faults = self.worker.call(
                tasks.race, self.track, spec.at(shape), libraries, limit_s=HANG_S["timing"]
            )
            self.mishaps = 0
        except Rejection as rejection:
            self.ready, culprit = False, int(self.track.marker.read_bytes() or TORCH)
            if culprit == TORCH or rejection.cause == "memory":
                self.mishaps += 1
                if self.mishaps > MOST_MISHAPS:
                    raise GemmsmithError(
                        f"the device keeps failing, last on {spec.spell(shape)} ({rejection})"
                    ) from None
                return {}, []
            times, faults = {}, [Fault(culprit, rejection.cause, rejection.detail)]
        return times, [Fault(one.candidate, one.cause, f"at {spec.spell(shape)}: {one.detail}") for one in faults]

    def check(self, spec: BaseSpec, probe: Probe) -> Check | Fault:
        self.ready, library = False, self.library(spec, probe.candidate, probe.shape)
        try:
            return self.worker.call(tasks.check, spec, probe, library, self.track.seed, limit_s=HANG_S["check"])
        except Rejection as rejection:
            return Fault(probe.candidate, rejection.cause, f"at {spec.spell(probe.shape)}: {rejection.detail}")
