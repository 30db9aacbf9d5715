"""The headline problems as problem files: tuned, exported, and executed in an empty dict."""

import re
import runpy
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.problems import HEADLINE
from benchmarks.studies import GPU, times_us
from benchmarks.table import print_head, print_row
from gemmsmith.artifact.loading import load
from gemmsmith.reports.figures import duration

EXAMPLES = Path("docs/examples")


def make_solution(problem: Path, name: str, out: Path, trials: int | None) -> None:
    """Writes a folder, forward only, and its export beside it. Without `trials`, from the cost model's picks."""
    make = ["tune", f"--trials={trials}"] if trials else ["emit", "--arch=sm_90a"]
    make += [str(problem), f"--out={out}", f"--name={name}", "--no-backward"]
    for arguments in (make, ["export", str(out / name), f"--output={out / name}.py"]):
        subprocess.run([sys.executable, "-m", "gemmsmith", *arguments], check=True, stdout=subprocess.DEVNULL)


def check_solution(name: str, scratch: Path, tuned: Path) -> None:
    reference, solution = runpy.run_path(str(EXAMPLES / f"{name}.py")), dict[str, Any]()
    exec((scratch / f"{name}.py").read_text(encoding="utf-8"), solution)
    theirs, ours = (maker(*reference["get_init_inputs"]()) for maker in (reference["Model"], solution["ModelNew"]))
    on_host = reference["get_inputs"]()
    given, smaller = [x.to(GPU) for x in on_host], [x[..., :64, :64].to(GPU) for x in on_host]

    def agree(inputs: list[Tensor], gradients: bool = False) -> bool:
        leaves = [x.to(GPU).detach().requires_grad_(gradients) for x in inputs]
        results = [ours(*(leaves if gradients else inputs)), theirs(*leaves)]
        grad = torch.rand_like(results[1])
        compared = [torch.autograd.grad(result, leaves, grad) if gradients else [result] for result in results]
        return all(torch.allclose(x, y, rtol=1e-4, atol=1e-4) for x, y in zip(*compared, strict=True))

    with warnings.catch_warnings(action="ignore"):  # about the general kernel
        checks = (agree(given), agree(given, gradients=True), agree(smaller), agree(on_host))
    with torch.profiler.profile() as profiler:
        ours(*given)
        torch.cuda.synchronize()
    kernels = {event.name for event in profiler.events() if event.device_type.name == "CUDA"}
    foreign = sum(not re.search("pack_|_multiply|repair|add_slices", kernel) for kernel in kernels)
    folders = (load(scratch / name), load(tuned / name))
    own_us, *others_us = times_us(partial(ours, *given), *(partial(folder.ModelNew(), *given) for folder in folders))
    speeds = (f"{own_us / other_us:.3f}" for other_us in others_us)
    print_row(name, *checks, f"{len(kernels) - foreign} of {len(kernels)}", duration(own_us), *speeds)


def exported(tuned: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        with ThreadPoolExecutor() as pool:  # one trial makes a measured folder, and lets the four be made at once
            list(pool.map(lambda name: make_solution(EXAMPLES / f"{name}.py", name, Path(scratch), 1), HEADLINE))
        checks = ("allclose", "gradients", "another size", "CPU inputs", "own kernels")
        print_head(torch.cuda.get_device_name(), ("name", *checks, "time", "to its folder's", "to tuned/'s"))
        for name in HEADLINE:
            check_solution(name, Path(scratch), tuned)
