"""The headline modules beside the other ways to a fast float32 product: TunableOp, torch.compile, Triton, flashlib."""

import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.cuda import tunable

from benchmarks.problems import HEADLINE, SHAPES
from benchmarks.studies import GPU, error, operands, times_us
from benchmarks.table import cause, print_head, print_row
from gemmsmith.errors import GemmsmithError
from gemmsmith.reports.figures import duration
from gemmsmith.targets import timing
from gemmsmith.tuning.tasks import import_for_timing

Call = Callable[[], Tensor]
Maker = Callable[[Tensor, Tensor], Call]
Candidate = TypeVar("Candidate", bound=timing.Rival)

BASELINE = "torch.matmul"
PRECISIONS = ("tf32x3", "bf16x6")
COMPILE_MODE = "max-autotune-no-cudagraphs"  # a CUDA graph would add a copy of both operands to every call
SUSTAINED_SECONDS = 0.5


def note(text: str) -> None:
    print(text, file=sys.stderr)


def plain(a: Tensor, b: Tensor) -> Call:
    return partial(torch.matmul, a, b)


def from_folder(folder: Path, a: Tensor, b: Tensor) -> Call:
    return partial(import_for_timing(folder).matmul, a, b)


def with_tunable_op(scratch: Path, a: Tensor, b: Tensor) -> Call:
    def call() -> Tensor:
        tunable.enable(True)
        try:
            return torch.matmul(a, b)
        finally:
            tunable.enable(False)

    tunable.set_filename(str(scratch / "tunable_op.csv"))
    tunable.set_max_tuning_duration(30)  # ms a candidate
    tunable.set_max_tuning_iterations(10)
    tunable.tuning_enable(True)
    call()
    sizes = f"_{b.shape[1]}_{a.shape[:-1].numel()}_{b.shape[0]}_"  # in cuBLAS's order
    results: Any = tunable.get_results()  # rows of four, whatever torch's annotation says
    choices = [choice for _, signature, choice, _ in results if sizes in signature]
    if not choices:
        raise GemmsmithError("TunableOp did not tune this product")
    note(f"TunableOp chose {choices[0]}")
    return call


def with_compile(a: Tensor, b: Tensor) -> Call:
    return partial(torch.compile(lambda x, y: x @ y, mode=COMPILE_MODE, dynamic=False, fullgraph=True), a, b)


def fastest(rival: str, by_config: Mapping[Any, Candidate]) -> Candidate:
    """Of those that run, by the timer that judges the rivals."""
    calls, failures = {}, []
    for config, call in by_config.items():
        try:
            call()
            calls[config] = call
        except Exception as failure:
            note(f"{rival} cannot run {config}: {cause(failure)}")
            failures.append(failure)
    if not calls:
        raise failures[0]
    times = dict(zip(calls, times_us(*calls.values(), rounds=2), strict=True))
    best = min(times, key=times.__getitem__)
    note(f"{rival} chose {best}, of {', '.join(f'{time_us:.0f}' for time_us in times.values())} µs")
    return calls[best]


def with_triton(precision: str, a: Tensor, b: Tensor) -> Call:
    from benchmarks.triton_matmul import CONFIGS, matmul

    return fastest(f"Triton {precision}", {config: partial(matmul, a, b, precision, config) for config in CONFIGS})


def with_flashlib(a: Tensor, b: Tensor) -> Call:
    """It takes matrices only."""
    import flashlib

    return lambda: flashlib.gemm_fp16_x3_kahan(a.flatten(0, -2), b).unflatten(0, a.shape[:-1])


def compare(name: str, makers: dict[str, Maker], a: Tensor, b: Tensor) -> None:
    exact = a.double() @ b.double()
    calls, errors, failures = {}, {}, {}
    for rival, make in makers.items():
        try:
            call = make(a, b)
            errors[rival], calls[rival] = error(call(), exact), call
        except Exception as failure:
            if rival == BASELINE:
                raise
            failures[rival] = cause(failure)
    burst_us = dict(zip(calls, times_us(*calls.values()), strict=True))
    sustained_us = {}
    for rival in makers:
        if rival in failures:
            print_row(name, rival, f"failed: {failures[rival]}", "", "", "")
            continue
        sustained_us[rival] = timing.back_to_back_us(calls[rival], GPU, SUSTAINED_SECONDS)
        ratios = (f"{times[BASELINE] / times[rival]:.2f}x" for times in (burst_us, sustained_us))
        print_row(name, rival, duration(burst_us[rival]), *ratios, f"{errors[rival]:.1e}")


def rivals(tuned: Path) -> None:
    """Forward only, all rivals in one race. What each of them chose goes to stderr."""
    print_head(torch.cuda.get_device_name(), ("name", "rival", "time", "speed-up", "sustained", "error"))
    with tempfile.TemporaryDirectory() as scratch:
        for name in HEADLINE:
            makers: dict[str, Maker] = {
                BASELINE: plain,
                "TunableOp": partial(with_tunable_op, Path(scratch)),
                "torch.compile": with_compile,
                **{f"Triton {precision}": partial(with_triton, precision) for precision in PRECISIONS},
                "flashlib fp16_x3_kahan": with_flashlib,
                "gemmsmith": partial(from_folder, tuned / name),
            }
            compare(name, makers, *(x.detach() for x in operands(SHAPES[name].problem)))
