"""What the tuner asks of a Worker. Any module may add a task: a top-level function of a Bench and picklable arguments.

The process that asks has no need of torch, which takes seconds to import. So a task imports what does in its body.
"""

import platform
import shlex
from collections.abc import Hashable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from gemmsmith.artifact.loading import import_folder
from gemmsmith.artifact.manifest import Environment
from gemmsmith.artifact.measurement import Accuracy, Agreement, Ceilings, Speed
from gemmsmith.protocol.operator import BaseProblem, BaseSpec
from gemmsmith.runtime.toolchain import compiler_flags, find_compiler
from gemmsmith.targets.device import Device
from gemmsmith.version import VERSION

if TYPE_CHECKING:
    from gemmsmith.tuning.bench import Bench

FINAL_ROUNDS = 8  # or fewer, if torch takes over 6 ms
TRIAL_RACE = (0.05, 1, 3)  # seconds, and the least and most rounds


def describe(bench: "Bench") -> tuple[Device, Environment]:
    import torch

    from gemmsmith.targets import probe

    device = probe.describe(bench.where)
    compiler = find_compiler(device.arch)
    return device, Environment(
        gemmsmith=VERSION,
        python=platform.python_version(),
        torch=str(torch.__version__),
        driver=probe.ask_driver(bench.where, "driver_version"),
        compiler=compiler.version if compiler else "",
        flags=shlex.join(compiler_flags(device.arch)),
    )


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
    """The whole contract. If that holds, run-time sizes are also checked at other values, which may raise Rejection."""
    spec, seed, accuracy = bench.harness.spec, bench.harness.seed, bench.harness.judge(library)
    if spec.ranges and not spec.any_shape and not accuracy.failures:
        check_elsewhere(bench, spec, "winner", {spec.variant(spec.shape): library}, seed)
    return accuracy


def check_elsewhere(bench: "Bench", spec: BaseSpec, name: str, builds: dict[Hashable, Path], seed: int) -> None:
    bench.harness_for(spec).check_elsewhere(spec, name, builds, seed, bench.cleared(spec.precision))


def import_for_timing(folder: Path) -> ModuleType:
    module = import_folder(folder)
    if hasattr(module, "go_native"):  # not every module has a native path
        module.go_native()
    return module


def measure(bench: "Bench", folder: Path, problem: BaseProblem, role: str, seed: int) -> Speed:
    """Whole calls through the folder's module, beside torch's."""
    import torch

    from gemmsmith.tuning.speed import speed_of

    where, module = bench.cleared(problem.precision), import_for_timing(folder)
    torch.manual_seed(seed)
    rivals = bench.harness_for(problem).module_rivals(module, problem, role, where)
    module.launches.clear()
    speed = speed_of(*rivals, where)
    assert set(module.launches) == {role}, f"the module ran {set(module.launches)} for {role}"
    return speed


def faster_sizes(bench: "Bench", folder: Path, problem: BaseProblem, role: str) -> tuple[int, ...]:
    where = bench.cleared(problem.precision)
    return bench.harness_for(problem).faster_sizes(import_for_timing(folder), problem, role, where)


def ceilings(bench: "Bench") -> Ceilings:
    import torch

    from gemmsmith.targets import timing

    where = bench.cleared("full")
    on_gpu = where.type == "cuda"

    def best_us(rival: timing.Rival) -> float:
        return min(min(burst) for burst in timing.race([rival], where, 1)[0])

    def tflops(size: int, dtype: torch.dtype) -> float:
        a, b = torch.randn(2, size, size, dtype=dtype, device=where)
        return round(2 * size**3 / best_us(partial(torch.matmul, a, b)) / 1e6, 4)

    source, copy = torch.ones(2, (1 << 27) if on_gpu else (1 << 24), device=where)
    bandwidth = round(2 * source.nbytes / best_us(partial(copy.copy_, source)) / 1e3, 1)
    if not on_gpu:
        return Ceilings(bandwidth, tflops(1024, torch.float32), None)
    return Ceilings(bandwidth, tflops(4096, torch.float32), tflops(8192, torch.float16))


def check_whole(bench: "Bench", folder: Path) -> tuple[tuple[Agreement, ...], int]:
    """A fused folder against its reference. Also how many products miss their winner at the tuned sizes."""
    from gemmsmith.tuning import agreement, whole

    with whole.opened(bench, folder) as rivals:
        return agreement.check(rivals), rivals.untuned_calls()


def beside_eager(bench: "Bench", folder: Path) -> Speed:
    from gemmsmith.tuning import whole

    with whole.opened(bench, folder) as rivals:
        return rivals.beside(rivals.reference)


def beside_compiled(bench: "Bench", folder: Path) -> Speed:
    from gemmsmith.tuning import whole

    with whole.opened(bench, folder) as rivals:
        return rivals.beside(rivals.compiled())
