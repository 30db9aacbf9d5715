"""What repair costs, in modules and under `gemmsmith.use()`."""

from functools import partial
from pathlib import Path

import torch

from benchmarks.any_shape import under_use
from benchmarks.problems import SHAPES
from benchmarks.studies import GPU, emitted, error, operands, times_us
from benchmarks.table import print_head, print_row
from gemmsmith.artifact.loading import load
from gemmsmith.ops.matmul.checks import inputs
from gemmsmith.ops.matmul.problem import Problem
from gemmsmith.reports.figures import duration

DEEP = Problem((256, 65536), (65536, 384))  # few outputs, each a long sum
MASKS = {"finfo.min": torch.finfo(torch.float32).min, "-inf": -torch.inf}


def masked(value: float) -> inputs.Recipe:
    return lambda draw: draw.normal().masked_fill(draw.term > draw.line, value)


def hard_inputs(tuned: Path) -> None:
    """The speed-up on each kind of input in the contract, and on causal masks: a module's, and in brackets `use`'s."""
    problems = [SHAPES[name].problem for name in ("square", "medium", "few_rows")] + [DEEP]
    modules = [load(tuned / "square"), *(emitted(problem, "wgmma") for problem in problems[1:])]
    pairs = [[x.detach() for x in operands(problem)] for problem in problems]
    masks = [inputs.InputKind(f"mask of {name}", masked(value)) for name, value in MASKS.items()]
    print_head(torch.cuda.get_device_name(), ("inputs", *map(str, problems)))
    generator = torch.Generator(GPU).manual_seed(0)
    for kind in (*inputs.INPUT_KINDS, *masks):
        cells = []
        for module, (a, b) in zip(modules, pairs, strict=True):
            inputs.fill(a[None], kind.a, generator)
            inputs.fill(b.mT[None], kind.b, generator)
            torch_us, own_us = times_us(partial(torch.matmul, a, b), partial(module.matmul, a, b), rounds=4)
            (served_us,) = under_use(partial(times_us, partial(torch.matmul, a, b), rounds=1))
            cells.append(f"{torch_us / own_us:.2f}x ({torch_us / served_us:.2f}x)")
        print_row(kind.name, *cells)


def repair(tuned: Path) -> None:
    """Few and all outputs repaired. Where nvcc is told to include tests/data/as_h800.h, as an H800 repairs them."""
    module, (a, b) = load(tuned / "square"), (x.detach() for x in operands(SHAPES["square"].problem))
    print_head(torch.cuda.get_device_name(), ("inputs", "time", "speed-up", "error", "torch's error"))
    generator = torch.Generator(GPU).manual_seed(0)
    for kind in (one for one in inputs.INPUT_KINDS if one.name in ("normal", "softmax", "scaled inner")):
        inputs.fill(a[None], kind.a, generator)
        inputs.fill(b.mT[None], kind.b, generator)
        rivals, exact = [partial(multiply, a, b) for multiply in (module.matmul, torch.matmul)], a.double() @ b.double()
        errors = [f"{error(rival(), exact):.1e}" for rival in rivals]
        own_us, torch_us = times_us(*rivals, rounds=4)
        print_row(kind.name, duration(own_us), f"{torch_us / own_us:.2f}x", *errors)
