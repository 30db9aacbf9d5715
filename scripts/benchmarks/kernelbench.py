"""Problem files of KernelBench's form: exported, then checked and timed as its evaluator does."""

import runpy
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.studies import GPU, times_us
from benchmarks.table import print_head, print_row
from gemmsmith.errors import InputError
from gemmsmith.reports.figures import duration

DRAWS, TOLERANCE = 5, 1e-4
HEADINGS = ("problem", "time", "eager", "speed-up", "passes", "share of the tolerance", "the same for float64")


def solution_of(problem: Path, out: Path, trials: int | None) -> Path:
    """An export, forward only. Without `trials`, of the cost model's picks. One that `out` holds already is kept."""
    name = f"problem_{problem.stem}"
    if not (solution := out / f"{name}.py").exists():
        make = ["tune", f"--trials={trials}"] if trials else ["emit", "--arch=sm_90a"]
        make += [str(problem), f"--out={out}", f"--name={name}", "--no-backward"]
        for arguments in (make, ["export", str(out / name), f"--output={solution}"]):
            subprocess.run([sys.executable, "-m", "gemmsmith", *arguments], check=True, stdout=subprocess.DEVNULL)
    return solution


def share(got: Tensor, wanted: Tensor) -> float:
    """Of what torch.allclose allows, at the worst entry."""
    return float(((got - wanted).abs() / (TOLERANCE + TOLERANCE * wanted.abs())).nan_to_num(torch.inf).max())


@torch.no_grad()
def evaluate(problem: Path, solution: Path) -> float:
    """The float64 model is judged too: where it fails, only a copy of torch's own rounding could pass."""
    names: dict[str, Any] = runpy.run_path(str(problem))
    exec(solution.read_text(encoding="utf-8"), names)
    models, shares = [], []
    with GPU:
        for kind in ("Model", "ModelNew", "Model"):
            torch.manual_seed(0)
            models.append(names[kind](*names["get_init_inputs"]()))
        draws = [names["get_inputs"]() for _ in range(DRAWS)]
    theirs, ours, exact = models[0], models[1], models[2].double()
    for given in draws:
        wanted = theirs(*given)
        shares.append((share(ours(*given), wanted), share(exact(*(x.double() for x in given)), wanted)))
    own, floor = map(max, zip(*shares, strict=True))
    own_us, torch_us = times_us(partial(ours, *given), partial(theirs, *given), rounds=6)
    speeds = (duration(own_us), duration(torch_us), f"{torch_us / own_us:.2f}x")
    print_row(problem.stem, *speeds, "yes" if own <= 1 else "no", f"{own:.2g}", f"{floor:.2g}")
    return torch_us / own_us


def kernelbench(problems: Path, out: Path, trials: int | None) -> None:
    solutions = {problem: solution_of(problem, out, trials) for problem in sorted(problems.glob("*.py"))}
    if not solutions:
        raise InputError(f"{problems} holds no problem file: give --problems")
    print_head(torch.cuda.get_device_name(), HEADINGS)
    ratios = [evaluate(*pair) for pair in solutions.items()]
    print_row("geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}x", "", "", "")
