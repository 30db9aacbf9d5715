"""Float32 attention through a folder's module, beside torch's. The kernels are the cost model's picks, not tuned."""

import tempfile
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.studies import GPU, times_us
from benchmarks.table import print_head, print_row
from gemmsmith.artifact.loading import load
from gemmsmith.ops.attention.harness import whole_call
from gemmsmith.ops.attention.inputs import sample
from gemmsmith.ops.attention.spec import ROLES, AttentionProblem
from gemmsmith.reports.figures import duration
from gemmsmith.tuning import making
from gemmsmith.tuning.request import Request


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


def speedups(module: ModuleType, problem: AttentionProblem, role: str) -> tuple[str, str, str]:
    """Our time and speed-up, and the speed-up where all of the result needs repair."""
    spec, times = problem.spec(role), []
    for kind in ("normal", "scaled channels"):
        x = sample(spec, kind, 0, GPU)
        rivals = (whole_call(attend, spec, x) for attend in (module.attention, scaled_dot_product_attention))
        times.append(times_us(*rivals, rounds=4 if kind == "normal" else 1))
    return duration(times[0][0]), f"{times[0][1] / times[0][0]:.2f}x", f"{times[1][1] / times[1][0]:.2f}x"


def attention(tuned: Path) -> None:
    columns = (heading for role in ROLES for heading in (role, "speed-up", "all repaired"))
    print_head(torch.cuda.get_device_name(), ("name", "problem", *columns))
    with tempfile.TemporaryDirectory() as out:
        for name, problem in PROBLEMS.items():
            module = load(making.emit(Request(problem, name, Path(out)), "sm_90a", lambda _: None))
            print_row(name, problem, *(cell for role in ROLES for cell in speedups(module, problem, role)))
