"""What the tuner asks of a Worker. Any module may add a task: a top-level function of a Bench and picklable arguments.

The process that asks has no need of torch, which takes seconds to import. So a task imports what does in its body.
"""

from collections.abc import Hashable
from pathlib import Path
from typing import TYPE_CHECKING

from gemmsmith.artifact.manifest import Environment
from gemmsmith.artifact.measurement import Accuracy, Ceilings, Speed
from gemmsmith.protocol.operator import BaseProblem, BaseSpec
from gemmsmith.targets.device import Device

if TYPE_CHECKING:
    from gemmsmith.tuning.bench import Bench

FINAL_ROUNDS = 8  # or fewer, if torch takes over 6 ms
TRIAL_RACE = (0.05, 1, 3)  # seconds, and the least and most rounds


def describe(bench: "Bench") -> tuple[Device, Environment]:
    from gemmsmith.tuning import measuring

    return measuring.describe(bench.where)


def foreign_load_percent(bench: "Bench") -> int:
    from gemmsmith.targets import probe

    return probe.foreign_load_percent(bench.where)


def prepare(bench: "Bench", spec: BaseSpec, seed: int) -> float:
    """Sets up the operands for trials, races and judging, unless they are there. Returns about how long torch takes."""
    return bench.prepare(spec, seed)


def trial(bench: "Bench", library: Path) -> float:
    bench.harness.check(library)
    return bench.race([library], *TRIAL_RACE)[0]


def race(bench: "Bench", libraries: list[Path]) -> list[float]:
    return bench.race(libraries, 1.0, 3, FINAL_ROUNDS)


def judge(bench: "Bench", library: Path) -> Accuracy:
    """The whole contract. If that holds, a run-time size is also checked at other values, which may raise Rejection."""
    spec, seed, accuracy = bench.harness.spec, bench.harness.seed, bench.harness.judge(library)
    if spec.ranges and not spec.any_shape and not accuracy.failures:
        check_elsewhere(bench, spec, "winner", {spec.variant(spec.shape): library}, seed)
    return accuracy


def check_elsewhere(bench: "Bench", spec: BaseSpec, name: str, builds: dict[Hashable, Path], seed: int) -> None:
    bench.harness_for(spec).check_elsewhere(spec, name, builds, seed, bench.cleared(spec.precision))


def measure(bench: "Bench", folder: Path, problem: BaseProblem, role: str, seed: int) -> Speed:
    from gemmsmith.tuning import measuring

    return measuring.measure(bench.cleared(problem.precision), folder, problem, role, seed)


def faster_sizes(bench: "Bench", folder: Path, problem: BaseProblem, role: str) -> tuple[int, ...]:
    from gemmsmith.tuning import measuring

    where = bench.cleared(problem.precision)
    return bench.harness_for(problem).faster_sizes(measuring.import_for_timing(folder), problem, role, where)


def ceilings(bench: "Bench") -> Ceilings:
    from gemmsmith.tuning import measuring

    return measuring.ceilings(bench.cleared("full"))
