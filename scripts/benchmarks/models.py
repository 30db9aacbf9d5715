"""What whole programs gain under `gemmsmith.use()`, and where their time then goes."""

import gc
import math
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import gemmsmith
from benchmarks.any_shape import loop_us, under_use
from benchmarks.attention import SERVED, outcomes, remark, why_not_served
from benchmarks.programs import PROGRAMS, Step
from benchmarks.studies import GPU, error
from benchmarks.table import cause, print_head, print_row
from gemmsmith.targets import timing

STEPS, TOP_KERNELS = 3, 4
MOST_OFF = 0.15  # of a prediction
REST = "the rest"
# A kernel belongs to the first that its name matches. cuDNN's convolutions have "gemm" in theirs, and are of the rest.
PARTS = {
    "attention": "gemmsmith::.*attention|fmha|flash",
    "our products": "gemmsmith::",
    "cuBLAS": "^(?!.*(cudnn|fprop|dgrad|wgrad|convolve)).*(gemm|gemv|nvjet|cublas|splitKreduce)",
    REST: "",
}


def tabulate(names: Sequence[str], headings: Sequence[str], measure: Callable[[Step], Iterable[str]]) -> None:
    print_head(f"{torch.cuda.get_device_name()}, milliseconds a step", ("program", *headings))
    before = torch.get_float32_matmul_precision()
    for name in names:
        try:
            torch.set_float32_matmul_precision(PROGRAMS[name].precision)
            torch.manual_seed(0)
            with GPU:
                step = PROGRAMS[name].make()
            if dtype := PROGRAMS[name].autocast:
                step = torch.autocast("cuda", dtype)(step)
            print_row(name, *measure(step))
            del step
        except Exception as failure:
            print_row(name, f"failed: {cause(failure)}", *[""] * (len(headings) - 1))
        finally:
            torch.set_float32_matmul_precision(before)
        gc.collect()


def seeded(step: Step) -> list[Tensor]:
    """The result, and all gradients as one vector. Both sides draw the same dropout."""
    torch.manual_seed(1)
    result, *gradients = step()
    return [result, torch.cat([one.flatten() for one in gradients])] if gradients else [result]


def gain(step: Step) -> list[str]:
    """Each side's better loop by the wall clock, of two. torch's are before and after ours."""
    torchs, torch_us = seeded(step), loop_us(step, STEPS)
    with gemmsmith.use() as stats:
        ours = seeded(step)
        share, counts = stats.flops_share, outcomes(stats)
        own_us = min(loop_us(step, STEPS) for _ in range(2))
    torch_us = min(torch_us, loop_us(step, STEPS))
    return [
        *(f"{torch_us / 1e3:.1f}", f"{own_us / 1e3:.1f}", f"{torch_us / own_us:.2f}x", f"{share:.1%}"),
        f"{counts[SERVED]} calls{remark(why_not_served(counts))}",
        ", ".join(f"{difference:.1e}" for difference in map(error, ours, torchs)),
    ]


def models(names: Sequence[str]) -> None:
    headings = ("torch", "under use", "gain", "FLOPs served", "attention served", "difference: result, gradients")
    tabulate(names, headings, gain)


def prediction(step: Step) -> list[str]:
    """The time that `compare` says is saved over some steps, beside what the wall clock says."""
    torch_us = loop_us(step, STEPS)
    with gemmsmith.use():
        own_us = min(loop_us(step, STEPS) for _ in range(2))
    saved_us = min(torch_us, loop_us(step, STEPS)) - own_us
    with gemmsmith.use(compare=True) as stats:
        for _ in range(STEPS):
            step()
    print(stats, file=sys.stderr)
    whole = stats.comparison or {}
    predicted_us, operators = whole["saved_s"] * 1e6 / STEPS, whole["operators"]
    off = predicted_us / saved_us - 1
    return [
        *(f"{time_us / 1e3:.1f}" for time_us in (own_us, saved_us, predicted_us)),
        f"{off:+.1%}: {'met' if abs(off) <= MOST_OFF else 'MISSED'}",
        ", ".join(f"{op} {one['share']:.0%}" for op, one in operators.items()),
        ", ".join(f"{x['error']:.1e} ({x['torch_error']:.1e})" for x in operators.values() if x["error"] is not None),
        *("held" if whole["within_contract"] else "BROKEN", f"{whole['comparing_s']:.1f} s"),
    ]


def compare(names: Sequence[str]) -> None:
    headings = (
        "under use",
        "saved",
        "predicted",
        "off by",
        "shares",
        "worst errors (torch's)",
        "contract",
        "comparing",
    )
    tabulate(names, headings, prediction)


def kernel_times_us(step: Step) -> dict[str, float]:
    """By name, over one step. Ours start before the one ahead has ended, and wait: that overlap is counted once."""
    step()
    timing.wait(GPU)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        step()
        timing.wait(GPU)
    kernels = [one for one in profiler.events() if one.device_type.name == "CUDA" and not one.is_user_annotation]
    times_us, busy_until = defaultdict[str, float](float), -math.inf
    for kernel in sorted(kernels, key=lambda one: one.time_range.end):
        times_us[kernel.name] += kernel.time_range.end - max(kernel.time_range.start, busy_until)
        busy_until = kernel.time_range.end
    return times_us


def part_of(kernel: str) -> str:
    return next(part for part, pattern in PARTS.items() if re.search(pattern, kernel))


def shortened(kernel: str) -> str:
    return re.sub(r"void |(\w+|\(anonymous namespace\))::|\w*elementwise_kernel<[\d, ]*|gpu_kernel\w*<", "", kernel)[
        :60
    ]


def split(step: Step) -> list[str]:
    times_us = under_use(lambda: kernel_times_us(step))
    parts = {part: [kernel for kernel in times_us if part_of(kernel) == part] for part in PARTS}
    top = sorted(parts[REST], key=times_us.__getitem__, reverse=True)[:TOP_KERNELS]
    sums = (f"{sum(times_us[kernel] for kernel in kernels) / 1e3:.1f}" for kernels in (times_us, *parts.values()))
    return [*sums, "; ".join(f"{times_us[kernel] / 1e3:.1f} `{shortened(kernel)}`" for kernel in top)]


def model_profiles(names: Sequence[str]) -> None:
    """Under `use()`. The GPU is idle for whatever a step takes beyond all its kernels."""
    tabulate(names, ("all kernels", *PARTS, "the largest of the rest"), split)
