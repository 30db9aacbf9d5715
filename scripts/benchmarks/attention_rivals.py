"""Attention under `gemmsmith.use()` beside the other ways to it in float32: torch's, FlexAttention and Triton."""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.any_shape import bursts_us, under_use
from benchmarks.attention import DIRECTIONS, PROBLEMS, Call, on_one_thread, remark, sides
from benchmarks.rivals import fastest
from benchmarks.studies import GPU, error
from benchmarks.table import cause, print_head, print_row
from gemmsmith.ops.attention.harness import whole_call
from gemmsmith.ops.attention.inputs import Sample, sample
from gemmsmith.ops.attention.spec import AttentionProblem
from gemmsmith.reports.figures import duration
from gemmsmith.runtime.compiling import usable_cores

NAMES = ("bert", "gpt2", "whisper", "long", "llama")  # none has a mask or dropout


def inputs(problem: AttentionProblem, direction: str) -> Sample:
    """Those of `sides`."""
    return sample(problem.spec(DIRECTIONS[direction]), "normal", 0, GPU)


def with_flex(problem: AttentionProblem, direction: str) -> Call:
    """Its products are IEEE float32, since torch is not set to allow TF32."""
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.compiler.reset()  # Dynamo compiles a function for only a few shapes
    autograd_config.donated_buffer = False  # or the backward pass could run only once
    inductor_config.compile_threads = 1  # a pool of workers takes longer to start than these few kernels to compile
    compiled, block_mask = torch.compile(flex_attention, dynamic=False, fullgraph=True), None
    if problem.causal:
        block_mask = create_block_mask(lambda b, h, i, j: j <= i, None, None, problem.q[2], problem.k[2], GPU)

    def attend(q: Tensor, k: Tensor, v: Tensor, *_: object, enable_gqa: bool) -> Tensor:
        return compiled(q, k, v, block_mask=block_mask, enable_gqa=enable_gqa)

    return whole_call(attend, problem.spec(DIRECTIONS[direction]), inputs(problem, direction))


def with_triton(problem: AttentionProblem, direction: str) -> Call:
    from benchmarks.triton_attention import CONFIGS, attention

    x = inputs(problem, direction)
    return fastest("Triton", {config: partial(attention, x.q, x.k, x.v, problem.causal, config) for config in CONFIGS})


RIVALS: dict[str, dict[str, Callable[[AttentionProblem, str], Call]]] = {
    "backward": {"FlexAttention": with_flex},
    "forward": {"FlexAttention": with_flex, "Triton tf32x3": with_triton},
}


def compile_one(name: str, direction: str, rival: str) -> str:
    started = time.monotonic()
    try:
        RIVALS[direction][rival](PROBLEMS[name], direction)()
    except Exception as failure:
        return f"failed: {cause(failure)}"
    return f"{time.monotonic() - started:.0f} s"


def compile_attention_rivals(tuned: Path) -> None:
    """Fills Inductor's and Triton's caches for `attention_rivals`, with a process for each core."""
    print_head("Compiling", ("name", "direction", "rival", "took"))
    jobs = [(name, direction, rival) for direction, rivals in RIVALS.items() for rival in rivals for name in NAMES]
    with ProcessPoolExecutor(min(len(jobs), usable_cores()), multiprocessing.get_context("spawn")) as pool:
        futures = {pool.submit(compile_one, *job): job for job in jobs}
        for done in as_completed(futures):
            failure = done.exception()  # of a process that died
            print_row(*futures[done], f"failed: {cause(failure)}" if failure else done.result())


def in_float64(problem: AttentionProblem, direction: str) -> Sequence[Tensor]:
    """For the first sequence's first two heads of K and V, and the heads of Q that use them."""
    x, heads = inputs(problem, direction), 2 * problem.q[1] // problem.k[1]
    q, k, v, grad = (one[:1, :count].double() for one, count in ((x.q, heads), (x.k, 2), (x.v, 2), (x.grad, heads)))
    return whole_call(scaled_dot_product_attention, problem.spec(DIRECTIONS[direction]), Sample(q, k, v, None, grad))()


def compare(name: str, direction: str) -> None:
    problem = PROBLEMS[name]
    exact, (torchs, ours, not_served) = in_float64(problem, direction), sides(problem, direction)

    def errors(results: Sequence[Tensor]) -> str:
        pairs = zip(results, exact, strict=True)
        return ", ".join(f"{error(result[:1, : truth.shape[1]], truth):.1e}" for result, truth in pairs)

    calls, accuracy = [torchs], {"torch": errors(torchs())}
    for rival, make in RIVALS[direction].items():
        try:
            call = make(problem, direction)
            accuracy[rival] = errors(call())
            calls.append(call)
        except Exception as failure:
            print_row(name, direction, rival, f"failed: {cause(failure)}", "", "")
    accuracy[f"gemmsmith{remark(not_served)}"] = errors(under_use(ours))
    times_us = bursts_us(calls, ours, 2)
    for rival, time_us in zip(accuracy, times_us, strict=True):
        print_row(name, direction, rival, duration(time_us), f"{times_us[0] / time_us:.2f}x", accuracy[rival])


@on_one_thread
def attention_rivals(tuned: Path) -> None:
    """In bursts. Errors are of the output, or of dQ, dK and dV. The config that Triton chose goes to stderr."""
    print_head(torch.cuda.get_device_name(), ("name", "direction", "rival", "time", "speed-up", "error"))
    for direction in DIRECTIONS:
        for name in NAMES:
            try:
                compare(name, direction)
            except Exception as failure:
                print_row(name, direction, "", f"failed: {cause(failure)}", "", "")
