"""What the shipped libraries for TF32, 16 bits and complex64 gain under `gemmsmith.use()`, by the wall clock."""

import itertools
import statistics
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.any_shape import bursts_us, drawn, loop_us, loops_us, service, spelled, under_use, unseen_shapes
from benchmarks.studies import error
from benchmarks.table import print_head, print_row
from gemmsmith.ops.matmul.runtime.selector import Shape

UNSEEN, MOST_ELEMENTS, MOST_WORK = 100, 1 << 30, 1 << 40
LOOPS, LOOP_US, LONG_LOOP_US = 7, 4000, 50_000
IRREGULAR, GRAM = Shape(1, 8205, 5921, 2949), Shape(1, 4096, 4096, 8192, transpose_b=True)
SIXTEEN_BITS = {
    "vocabulary": Shape(1, 4096, 50257, 768, transpose_b=True),
    "its input gradient": Shape(1, 4096, 768, 50257),
    "its weight gradient": Shape(1, 50257, 768, 4096, transpose_a=True),
    "irregular": IRREGULAR,
    "few rows": Shape(1, 16, 14336, 4096, transpose_b=True),
    "square": Shape(1, 4096, 4096, 4096),
    "x @ x.T": GRAM,
}


class Arithmetic(NamedTuple):
    dtype: torch.dtype
    shapes: dict[str, Shape]
    unit: float  # what one rounding of an operand or a result may change it by
    precision: str = "highest"


ARITHMETICS = {
    "tf32": Arithmetic(torch.float32, {"irregular": IRREGULAR, "square": Shape(1, 8192, 8192, 8192)}, 2**-11, "high"),
    "bfloat16": Arithmetic(torch.bfloat16, SIXTEEN_BITS, 2**-8),
    "float16": Arithmetic(torch.float16, SIXTEEN_BITS, 2**-11),
    "complex64": Arithmetic(torch.complex64, {"square": Shape(1, 4096, 4096, 4096)}, 2**-24),
}


def in_a_loop(a: Tensor, b: Tensor, arithmetic: Arithmetic, span_us: float) -> tuple[float, bool]:
    """The speed-up, and whether the call was served. If so, its first outputs are compared with float64."""
    call, hits = partial(torch.mm, a, b), service().stats.hits
    torch_us, own_us = map(min, loops_us([call], call, LOOPS, max(1, int(span_us / loop_us(call, 1)))))
    if served := service().stats.hits > hits:
        wide = torch.promote_types(a.dtype, torch.float64)
        exact = a[:16].to(wide) @ b[:, :64].to(wide)
        torchs, ours = (error(c[:16, :64], exact) for c in (call(), under_use(call)))
        assert ours <= max(2 * torchs, 8 * arithmetic.unit, len(b) ** 0.5 * 2**-25), (a.shape, b.shape, torchs, ours)
    return torch_us / own_us, served


def measure(name: str, arithmetic: Arithmetic) -> None:
    print_head(f"{torch.cuda.get_device_name()}, {name}", ("name", "shape", "served", "in bursts", "in a loop"))
    for label, shape in arithmetic.shapes.items():
        a, b = drawn(shape, arithmetic.dtype)
        call = partial(torch.mm, a, b := a.T if shape is GRAM else b)
        torch_us, own_us = bursts_us([call], call, 4)
        ratio, served = in_a_loop(a, b, arithmetic, LONG_LOOP_US)
        print_row(label, spelled(shape), "yes" if served else "no", f"{torch_us / own_us:.2f}x", f"{ratio:.2f}x")

    fitting = (shape for shape in unseen_shapes() if shape.elements <= MOST_ELEMENTS and shape.work <= MOST_WORK)
    shapes = itertools.islice(fitting, UNSEEN)
    rows = sorted((*in_a_loop(*drawn(shape, arithmetic.dtype), arithmetic, LOOP_US), shape) for shape in shapes)
    ratios = [ratio for ratio, _, _ in rows]
    print_head("Unseen shapes, in a loop", ("shapes", "served", "geometric mean", "below 0.95x", "lowest"))
    lowest = ", ".join(f"{ratio:.2f}x ({spelled(shape)}{', served' * served})" for ratio, served, shape in rows[:3])
    mean, losses = statistics.geometric_mean(ratios), sum(ratio < 0.95 for ratio in ratios)
    print_row(len(rows), sum(served for _, served, _ in rows), f"{mean:.2f}x", losses, lowest)


def study(name: str, tuned: Path) -> None:
    before = torch.get_float32_matmul_precision()
    try:
        torch.set_float32_matmul_precision(ARITHMETICS[name].precision)
        measure(name, ARITHMETICS[name])
    finally:
        torch.set_float32_matmul_precision(before)


STUDIES = {f"untuned_{name}": partial(study, name) for name in ARITHMETICS}
