"""What the search asks of its Worker. As in tuning/tasks.py, torch is imported only there."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gemmsmith.artifact.library import stored
from gemmsmith.library.log import Check, Fault
from gemmsmith.protocol.operator import BaseSpec, Shape
from gemmsmith.tuning.rejection import Rejection

if TYPE_CHECKING:
    from gemmsmith.tuning.bench import Bench

Times = tuple[float, float]  # a call's microseconds: the device's, and the host's

TORCH = -1  # in a candidate's place


class Track(NamedTuple):
    """What all timings share."""

    dtype: str
    precision: str
    elements: int  # the most that a shape has
    seed: int
    marker: Path  # holds the number of the candidate that is running


class Probe(NamedTuple):
    """One check of one build."""

    candidate: int
    shape: Shape
    whole: bool = False  # the whole contract, and not only a few kinds of input
    padding: int = 0  # elements between stored rows, for an operator that takes strides


def set_up(bench: "Bench", track: Track) -> None:
    from gemmsmith.library.stopwatch import stopwatch

    stopwatch(track, bench.cleared(track.precision))


def race(
    bench: "Bench", track: Track, spec: BaseSpec, libraries: dict[int, Path]
) -> tuple[dict[int, Times], list[Fault]]:
    from gemmsmith.library.stopwatch import stopwatch

    return stopwatch(track, bench.where).race(bench.harness_for(spec).quick_case, spec, libraries)


def check(bench: "Bench", spec: BaseSpec, probe: Probe, library: Path, seed: int) -> Check | Fault:
    """A wrong result is an answer, so it does not cost the process."""
    from gemmsmith.library.stopwatch import stopwatch

    if stopwatch.cache_info().currsize:
        stopwatch.cache_clear()
        bench.cleared(spec.precision)
    at, harness = spec.at(probe.shape), bench.harness_for(spec)
    try:
        bits = harness.probe(at, library, seed, bench.where, probe.whole, probe.padding)
        return Check(probe.candidate, stored(probe.shape), bits if probe.whole else "")
    except Rejection as rejection:
        return Fault(probe.candidate, rejection.cause, f"at {spec.spell(probe.shape)}: {rejection.detail}")
