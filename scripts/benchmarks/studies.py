"""Measurements of finished modules: training, packed weights and host time."""

import operator
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from benchmarks.problems import HEADLINE, SHAPES
from benchmarks.table import print_head, print_row
from gemmsmith.artifact.loading import load
from gemmsmith.artifact.measurement import median_us
from gemmsmith.ops.matmul.problem import Problem
from gemmsmith.reports.figures import duration
from gemmsmith.targets import probe, timing
from gemmsmith.tuning import tuner
from gemmsmith.tuning.request import Request
from gemmsmith.tuning.tasks import import_for_timing

GPU = torch.device("cuda", 0)
Multiply = Callable[[Tensor, Tensor], Tensor]


def times_us(*rivals: timing.Rival, rounds: int = 12) -> list[float]:
    return [median_us(bursts) for bursts in timing.race(rivals, GPU, rounds)]


def issue_us(call: timing.Rival, calls: int = 40) -> float:
    """Too few calls to fill the device's queue, so the host never waits."""
    torch.cuda.synchronize()
    call()
    return timing.host_us(call, calls) / calls


def operands(problem: Problem, draw: Callable[..., Tensor] = torch.randn) -> tuple[Tensor, Tensor]:
    a, b = (draw(shape, device=GPU, requires_grad=True) for shape in (problem.a, problem.b))
    return a.mT if problem.transpose_a else a, b.mT if problem.transpose_b else b


def step(multiply: Multiply, a: Tensor, b: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    c = multiply(a, b)
    return c.detach(), *torch.autograd.grad(c, (a, b), grad)


def error(result: Tensor, exact: Tensor) -> float:
    return float((result - exact).norm() / exact.norm())


def training(tuned: Path) -> None:
    """The headline folders, forward and with both gradients. Errors are of whole results against float64."""
    headings = ("name", "inputs", "forward", "speed-up", "with backward", "speed-up", "errors: C, dA, dB", "torch's")
    print_head(torch.cuda.get_device_name(), headings)
    ratios = []
    for name in HEADLINE:
        problem, rivals = SHAPES[name].problem, (torch.matmul, import_for_timing(tuned / name).matmul)
        for kind, draw in (("normal", torch.randn), ("uniform", torch.rand)):
            a, b = operands(problem, draw)
            grad = draw(problem.lowered.result, device=GPU)
            exact = step(torch.matmul, a.double(), b.double(), grad.double())
            torchs, ours = (
                ", ".join(f"{e:.1e}" for e in map(error, step(rival, a, b, grad), exact)) for rival in rivals
            )
            forward = times_us(*(partial(rival, a.detach(), b.detach()) for rival in rivals))
            both = times_us(*(partial(step, rival, a, b, grad) for rival in rivals))
            speeds = [text for base, own in (forward, both) for text in (duration(own), f"{base / own:.2f}x")]
            print_row(name, kind, *speeds, ours, torchs)
            ratios += [(forward[0] / forward[1], both[0] / both[1])] * (kind == "normal")
    forward_mean, both_mean = (f"{statistics.geometric_mean(side):.2f}x" for side in zip(*ratios, strict=True))
    print_row("geometric mean", "normal", "", forward_mean, "", both_mean, "", "")


def emitted(problem: Problem, family: str | None = None) -> ModuleType:
    """A module of the cost model's picks, on its native path."""
    with tempfile.TemporaryDirectory() as out:
        return import_for_timing(tuner.emit(Request(problem, out=Path(out), family=family), probe.describe(GPU).arch))


def packed_weights(tuned: Path) -> None:
    """Inference with B packed on every call, and with B given to keep_packed."""
    modules = {SHAPES[name].problem: load(tuned / name) for name in HEADLINE}
    print_head(torch.cuda.get_device_name(), ("product", "packed on every call", "speed-up", "kept packed", "speed-up"))
    for problem, share in [*((problem, 1) for problem in modules), (SHAPES["square"].problem, 0.01)]:
        module, (a, b) = modules[problem], (x.detach() for x in operands(problem))
        b *= torch.rand_like(b) < share  # the kernel checks all of a sparse weight for changes, and not a sample
        module.keep_packed(weight := b.clone())
        assert torch.equal(module.matmul(a, weight), module.matmul(a, b))
        torch_us, *ours_us = times_us(partial(torch.matmul, a, b), *(partial(module.matmul, a, x) for x in (b, weight)))
        name = f"{problem}, B {1 - share:.0%} zeros" if share < 1 else problem
        print_row(name, *(text for own_us in ours_us for text in (duration(own_us), f"{torch_us / own_us:.2f}x")))


def host_time(tuned: Path) -> None:
    """Wall time to issue one call."""
    print_head(torch.cuda.get_device_name(), ("product", "call", "ours", "torch", "difference"))
    for size in (64, 512):
        problem = Problem((size, size), (size, size))
        module, (a, b), grad = emitted(problem), operands(problem), torch.randn(size, size, device=GPU)
        uses: dict[str, tuple[Callable[..., object], tuple[Tensor, ...]]] = {
            "no gradients": (operator.call, (a.detach(), b.detach())),
            "recorded for gradients": (operator.call, (a, b)),
            "forward and backward": (step, (a, b, grad)),
        }
        for name, (use, given) in uses.items():
            rivals = [partial(use, multiply, *given) for multiply in (module.matmul, torch.matmul)]
            rounds = [[issue_us(rival, 50) for rival in rivals] for _ in range(30)]
            own_us, torch_us = map(statistics.median, zip(*rounds, strict=True))
            print_row(problem, name, duration(own_us), duration(torch_us), duration(own_us - torch_us))
