"""Float32 F.scaled_dot_product_attention under `gemmsmith.use()`, beside the same call outside it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.any_shape import bursts_us, service, under_use
from benchmarks.studies import GPU
from benchmarks.table import cause, print_head, print_row
from gemmsmith.ops.attention.harness import whole_call
from gemmsmith.ops.attention.inputs import sample
from gemmsmith.ops.attention.spec import AttentionProblem
from gemmsmith.reports.figures import duration
from gemmsmith.serving.stats import Stats

Call = Callable[[], Sequence[Tensor]]

DIRECTIONS = {"forward": "forward", "backward": "gradients"}  # and their roles
SERVED = "served"


def among_themselves(*shape: int) -> AttentionProblem:
    return AttentionProblem(shape, shape)


PROBLEMS = {
    "bert": among_themselves(16, 12, 512, 64),
    "bert_training": replace(among_themselves(16, 12, 512, 64), mask="padding", dropout=0.1),
    "gpt2": replace(among_themselves(8, 12, 1024, 64), causal=True),
    "vit": among_themselves(64, 12, 197, 64),
    "whisper": among_themselves(16, 12, 1500, 64),
    "long": among_themselves(2, 16, 4096, 128),
    "llama": AttentionProblem((2, 16, 4096, 128), (2, 4, 4096, 128), causal=True),
    "sentences": replace(among_themselves(256, 12, 200, 32), mask="padding"),
    "pair_bias": replace(among_themselves(5, 16, 1536, 48), mask="bias"),
    "cross": AttentionProblem((32, 8, 128, 64), (32, 8, 512, 64), mask="padding"),
}


def outcomes(stats: Stats) -> Counter[str]:
    """Calls of attention: those served, and the others by their reason. The products of torch's math path are not."""
    counts = Counter[str]()
    for (call, reason), calls in (*stats.left.items(), *(((call, SERVED), n) for call, n in stats.served.items())):
        counts[reason] += calls * (call.op == "attention")
    return +counts


def why_not_served(counts: Counter[str]) -> str:
    """Empty if all were."""
    return "; ".join(reason for reason in counts if reason != SERVED) if counts else "no call was counted"


class Sides(NamedTuple):
    torchs: Call
    ours: Call  # to be called under `use()`
    not_served: str


def sides(problem: AttentionProblem, direction: str, kind: str = "normal") -> Sides:
    """On the same inputs. Each side's backward pass is on the graph that its own forward pass made."""
    spec = problem.spec(DIRECTIONS[direction])
    x = sample(spec, kind, 0, GPU)
    if problem.mask == "padding" and x.mask is not None:
        x = replace(x, mask=x.mask.isfinite())
    make = partial(whole_call, scaled_dot_product_attention, spec, x)
    torchs, ours = make(), under_use(make)
    before = outcomes(service().stats)
    under_use(ours)
    return Sides(torchs, ours, why_not_served(outcomes(service().stats) - before))


def on_one_thread(benchmark: Callable[[Path], None]) -> Callable[[Path], None]:
    """Handing a backward pass to autograd's own thread takes the host longer than a short one runs, and varies."""

    @wraps(benchmark)
    def run(tuned: Path) -> None:
        with torch.autograd.set_multithreading_enabled(False):
            benchmark(tuned)

    return run


def remark(not_served: str) -> str:
    return f" (not served: {not_served})" if not_served else ""


def cells(problem: AttentionProblem, direction: str) -> tuple[str, str, str]:
    """Our time and speed-up, and the speed-up where all of the result needs repair."""
    try:
        normal, hard = (sides(problem, direction, kind) for kind in ("normal", "scaled channels"))
        torch_us, own_us = bursts_us([normal.torchs], normal.ours, 8)
        hard_torch_us, hard_own_us = bursts_us([hard.torchs], hard.ours, 1)
    except Exception as failure:
        return f"failed: {cause(failure)}", "", ""
    speedup = f"{torch_us / own_us:.2f}x{remark(normal.not_served)}"
    return duration(own_us), speedup, f"{hard_torch_us / hard_own_us:.2f}x"


@on_one_thread
def attention(tuned: Path) -> None:
    columns = (heading for direction in DIRECTIONS for heading in (direction, "speed-up", "all repaired"))
    print_head(torch.cuda.get_device_name(), ("name", "problem", *columns))
    for name, problem in PROBLEMS.items():
        print_row(name, problem, *(cell for direction in DIRECTIONS for cell in cells(problem, direction)))
