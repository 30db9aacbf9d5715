"""Times and checks compiled kernels in a worker, and lays each failure at the door of the one that caused it."""

from collections.abc import Mapping
from pathlib import Path

from gemmsmith.errors import GemmsmithError
from gemmsmith.library import tasks
from gemmsmith.library.log import Check, Fault
from gemmsmith.library.tasks import TORCH, Probe, Times, Track
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.tuning.rejection import Rejection
from gemmsmith.tuning.worker import Worker

Builds = Mapping[tuple[bool, bool], Path]  # one kernel's libraries, by transpose_a and transpose_b

HANG_S = {"timing": 15.0, "check": 60.0}
MOST_MISHAPS = 3  # failures in a row that were no candidate's fault


class Session:
    def __init__(self, worker: Worker, track: Track, builds: Mapping[int, Builds]) -> None:
        self.worker, self.track, self.builds = worker, track, builds
        self.ready, self.mishaps = False, 0

    def library(self, candidate: int, shape: Shape) -> Path:
        return self.builds[candidate][shape.transpose_a, shape.transpose_b].absolute()

    def race(self, shape: Shape, candidates: list[int]) -> tuple[dict[int, Times], list[Fault]]:
        """If the worker was lost, there are no times at all."""
        if not self.ready:
            self.worker.require(tasks.set_up, self.track)
            self.ready = True
        libraries = {candidate: self.library(candidate, shape) for candidate in candidates}
        try:
            times, faults = self.worker.call(tasks.race, self.track, shape, libraries, limit_s=HANG_S["timing"])
            self.mishaps = 0
        except Rejection as rejection:
            self.ready, culprit = False, int(self.track.marker.read_bytes() or TORCH)
            if culprit == TORCH or rejection.cause == "memory":
                self.mishaps += 1
                if self.mishaps > MOST_MISHAPS:
                    raise GemmsmithError(
                        f"the device keeps failing, last on {tasks.spell(shape)} ({rejection})"
                    ) from None
                return {}, []
            times, faults = {}, [Fault(culprit, rejection.cause, rejection.detail)]
        return times, [Fault(one.candidate, one.cause, f"at {tasks.spell(shape)}: {one.detail}") for one in faults]

    def check(self, probe: Probe) -> Check | Fault:
        self.ready, library = False, self.library(probe.candidate, probe.shape)
        try:
            return self.worker.call(
                tasks.check, self.track.spec, probe, library, self.track.seed, limit_s=HANG_S["check"]
            )
        except Rejection as rejection:
            return Fault(probe.candidate, rejection.cause, f"at {tasks.spell(probe.shape)}: {rejection.detail}")
