"""Whole functions, tuned by gemmsmith.fuse, beside eager torch and torch.compile."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import gemmsmith
from benchmarks.table import print_head, print_row
from gemmsmith.artifact.fusion import read_fusion
from gemmsmith.artifact.measurement import Speed
from gemmsmith.reports.figures import duration

HEADINGS = ("name", "family", "time", "eager", "speed-up", "goal", "sustained", "compiled", "speed-up", "sustained")


def swiglu(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(x @ gate.T) * (x @ up.T)


def residual(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return x + functional.linear(x, weight, bias)


class Case(NamedTuple):
    function: Callable[..., Tensor]
    shapes: tuple[tuple[int, ...], ...]
    dtype: torch.dtype
    goal: float  # beside eager torch


GATED = ((8192, 768), (3072, 768), (3072, 768))
CASES = {
    "swiglu": Case(swiglu, GATED, torch.float32, 3.6),
    "swiglu_bf16": Case(swiglu, GATED, torch.bfloat16, 1.3),
    "residual_bf16": Case(residual, ((8192, 1024), (1024, 1024), (1024,)), torch.bfloat16, 1.3),
    "swiglu_token": Case(swiglu, ((1, 4096), (14336, 4096), (14336, 4096)), torch.bfloat16, 1.0),
}


def cells(speed: Speed, goal: float) -> tuple[str, str, str]:
    ratio = f"{speed.ratio:.2f}x" + " (short)" * (speed.ratio < goal)
    return duration(speed.torch_us), ratio, f"{speed.sustained_ratio:.2f}x {speed.label}"


def fused(out: Path, trials: int | None) -> None:
    """A folder that `out` holds already keeps its trials, and is timed again."""
    print_head(torch.cuda.get_device_name(), HEADINGS)
    for name, case in CASES.items():
        examples = [torch.empty(shape, dtype=case.dtype, device="meta") for shape in case.shapes]
        gemmsmith.fuse(
            case.function, *examples, backward=False, device="cuda", trials=trials, out=out, name=name, quiet=True
        )
        fusion = read_fusion(out / name)
        contest, parts = fusion.contest, fusion.manifests(out / name).values()
        assert contest
        eager, speedup, sustained = cells(contest.eager, case.goal)
        compiled = cells(contest.compiled, 1.0) if contest.compiled else (contest.compile_error, "", "")
        families = ", ".join(part.kernels["forward"].family for part in parts)
        print_row(
            name, families, duration(contest.eager.time_us), eager, speedup, f"{case.goal}x", sustained, *compiled
        )
