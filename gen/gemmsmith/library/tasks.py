"""What the search asks of its Worker. As in tuning/tasks.py, torch is imported only there."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gemmsmith.artifact.library import stored
from gemmsmith.library.log import Check, Fault
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.tuning.rejection import Rejection

if TYPE_CHECKING:
    from gemmsmith.library.stopwatch import Stopwatch
    from gemmsmith.tuning.bench import Bench

Times = tuple[float, float]  # a call's microseconds: the device's, and the host's

TORCH = -1  # in a candidate's place


class Track(NamedTuple):
    """What all timings share."""

    spec: KernelSpec
    elements: int  # the most that a shape has
    seed: int
    marker: Path  # holds the number of the candidate that is running


class Probe(NamedTuple):
    """One check of one build."""

    candidate: int
    shape: Shape
    whole: bool = False  # the whole contract, and not only normal and drifting inputs
    padding: int = 0


def stopwatch_for(bench: "Bench", track: Track) -> "Stopwatch":
    from gemmsmith.library.stopwatch import stopwatch

    return stopwatch(track.spec, bench.where, track.elements, track.seed, track.marker)


def set_up(bench: "Bench", track: Track) -> None:
    bench.cleared(track.spec.precision)
    stopwatch_for(bench, track)


def race(
    bench: "Bench", track: Track, shape: Shape, libraries: dict[int, Path]
) -> tuple[dict[int, Times], list[Fault]]:
    return stopwatch_for(bench, track).race(shape, libraries)


def check(bench: "Bench", spec: KernelSpec, probe: Probe, library: Path, seed: int) -> Check | Fault:
    """A wrong result is an answer, so it does not cost the process."""
    from gemmsmith.library.stopwatch import stopwatch
    from gemmsmith.ops.matmul.checks import coverage
    from gemmsmith.ops.matmul.checks.harness import Harness

    if stopwatch.cache_info().currsize:
        stopwatch.cache_clear()
        bench.cleared(spec.precision)
    try:
        if not probe.whole:
            coverage.check_at(spec, probe.shape, library, seed, bench.where, probe.padding)
            return Check(probe.candidate, stored(probe.shape))
        accuracy = Harness(spec.at(probe.shape), seed, bench.where, probe.padding, coverage.SAMPLED).judge(library)
        if accuracy.failures:
            raise Rejection("wrong", str(accuracy.failures[0]))
        return Check(probe.candidate, stored(probe.shape), accuracy.checksum)
    except Rejection as rejection:
        place = f"at {spell(probe.shape)}: " * probe.whole
        return Fault(probe.candidate, rejection.cause, place + rejection.detail)


def spell(shape: Shape) -> str:
    batch, m, n, k, transpose_a, transpose_b, shared_a, shared_b = shape
    return str(KernelSpec.of(m, n, k, batch, transpose_a, transpose_b, shared_a, shared_b))
