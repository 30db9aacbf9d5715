"""Whole programs under torch.compile(backend="gemmsmith"), beside plain torch.compile.

Compiling takes far longer than timing. So each side of each program has a process of its own, several compile at once,
and then they take turns on the GPU. All start with empty caches of Inductor's, and ours with nothing built.
A baseline under `use` first runs one step eagerly, which builds its kernels, so that its compile is Inductor's alone.
"""

import contextlib
import multiprocessing
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import torch

import gemmsmith
from benchmarks.any_shape import service
from benchmarks.models import seeded
from benchmarks.programs import PROGRAMS
from benchmarks.studies import GPU, error
from benchmarks.table import cause, print_head, print_row
from gemmsmith.artifact.installed import installed_libraries, writable_home
from gemmsmith.fusing.backend.entry import backend
from gemmsmith.fusing.backend.service import services
from gemmsmith.targets import timing

AT_ONCE, ROUNDS, STEPS, SAMPLE = 3, 4, 6, 1 << 16
GOALS, LEAST = {"vit": 1.08, "llama_bf16": 1.03, "llama_bf16_weights": 1.03}, 0.98
MOST_COMPILE_RATIO = 1.5
UNDER_USE = {name for name in PROGRAMS if "llama_bf16" not in name}  # `use` serves nothing of those
HEADINGS = (
    *("program", "baseline", "torch.compile", "our backend", "gain", "FLOPs taken", "products with a chain"),
    *("cold compile: Inductor, ours", "difference: result, gradients"),
)


def with_nothing_built(cache: str) -> None:
    """Installed libraries are in the build cache too, and both sides must have the same."""
    installed, _ = installed_libraries()
    os.environ["GEMMSMITH_CACHE"] = cache
    for library in installed:
        shutil.copytree(library, writable_home() / library.name)


def work(name: str, ours: bool, folder: str, pipe: Connection) -> None:
    """Sends its compile's seconds and samples of its results, and then a step's microseconds whenever it is asked."""
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor", "TRITON_CACHE_DIR": f"{folder}/triton"}
    try:
        if ours:
            with_nothing_built(f"{folder}/gemmsmith")
        torch.set_float32_matmul_precision(PROGRAMS[name].precision)
        torch.manual_seed(0)
        with GPU:
            step = PROGRAMS[name].make()
        dtype = PROGRAMS[name].autocast
        autocast = torch.autocast("cuda", dtype, enabled=bool(dtype))
        eager, step = (
            replace(step, forward=autocast(one))
            for one in (step.forward, torch.compile(step.forward, backend=backend if ours else "inductor"))
        )
        with contextlib.ExitStack() as stack:
            if name in UNDER_USE and not ours:
                stack.enter_context(gemmsmith.use())
                eager()
                torch.cuda.empty_cache()
            compile_s = timing.wall_us(step, GPU, 1) / 1e6
            for one in services.values():
                one.settle()
            samples = [x.flatten()[:: 1 + x.numel() // SAMPLE].double().cpu().numpy() for x in seeded(step)]
            torch.cuda.empty_cache()
            pipe.send((compile_s, samples, gemmsmith.explain()))
            while pipe.recv():
                step()
                pipe.send(timing.wall_us(step, GPU, STEPS) / STEPS)
    except Exception as failure:
        pipe.send(RuntimeError(cause(failure)))


@contextlib.contextmanager
def started(name: str, ours: bool) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (process := context.Process(target=work, args=(name, ours, folder, theirs))).start()
        theirs.close()
        try:
            yield pipe
        finally:
            with contextlib.suppress(OSError):
                pipe.send(False)
            process.join(10)
            process.kill()


def answer(pipe: Connection) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        return RuntimeError("its process has died")


def row(name: str, pipes: Sequence[Connection], compiles: Sequence[Any]) -> list[str]:
    """Each side's best loop by the wall clock. The baseline is first."""
    times_us: list[list[Any]] = [[], []]
    for turn in range(2 * ROUNDS):
        if failures := [x for x in (*compiles, *times_us[0], *times_us[1]) if isinstance(x, Exception)]:
            return [f"failed: {failures[0]}", *[""] * (len(HEADINGS) - 2)]
        pipes[turn % 2].send(True)
        times_us[turn % 2].append(answer(pipes[turn % 2]))
    (torch_s, expected, _), (own_s, results, explanation), (torch_us, own_us) = *compiles, map(min, times_us)
    print(f"{name}: {explanation}", file=sys.stderr)
    gain, goal = torch_us / own_us, GOALS.get(name, LEAST)
    chains = sum(one.places for one in explanation.taken if one.operators)
    return [
        *("under use" if name in UNDER_USE else "alone", f"{torch_us / 1e3:.2f}", f"{own_us / 1e3:.2f}"),
        f"{gain:.3f}x" + f", below {goal}" * (gain < goal),
        *(f"{explanation.flops_share:.1%}", str(chains)),
        f"{torch_s:.0f} s, {own_s:.0f} s"
        + f", over {MOST_COMPILE_RATIO} times" * (own_s > MOST_COMPILE_RATIO * torch_s),
        ", ".join(f"{error(torch.tensor(x), torch.tensor(y)):.1e}" for x, y in zip(results, expected, strict=True)),
    ]


def compiled(names: Sequence[str]) -> None:
    """Each program's explanation goes to stderr."""
    service()  # builds the hook of `use`, which is no part of the baseline's compile
    print_head(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, milliseconds a step", HEADINGS)
    for first in range(0, len(names), AT_ONCE):
        with contextlib.ExitStack() as stack:
            wave = names[first : first + AT_ONCE]
            pipes = {name: [stack.enter_context(started(name, ours)) for ours in (False, True)] for name in wave}
            compiles = {name: [answer(pipe) for pipe in pipes[name]] for name in wave}
            for name in wave:
                print_row(name, *row(name, pipes[name], compiles[name]))
