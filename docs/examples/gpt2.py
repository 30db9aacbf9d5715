"""Speeds up a training step of transformers' GPT-2 small, without changing the model: untuned, and then tuned.

    python docs/examples/gpt2.py [--no-tuning] [--out FOLDER] [--float32 SECONDS] [--bfloat16 SECONDS]

Needs a GPU with 40 GB, gemmsmith and transformers. The weights are random, so nothing is downloaded.
"""

import argparse
import contextlib
import itertools
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import gemmsmith

BATCH, LENGTH = 8, 1024
Step = Callable[[], torch.Tensor]


def training(kind: str, lengths: Iterator[int] | None = None, **changes: float) -> Step:
    lengths = lengths or itertools.repeat(LENGTH)
    torch.manual_seed(0)
    config = GPT2Config(use_cache=False, **changes)
    with torch.device("cuda"):
        model = GPT2LMHeadModel(config).to(torch.float64 if kind == "float64" else torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    draw = torch.Generator("cuda").manual_seed(1)

    def step() -> torch.Tensor:
        # Low token numbers are the common ones, which gives the model something to learn.
        uniform = torch.rand(BATCH, next(lengths) + 1, device="cuda", generator=draw)
        tokens = (uniform**4 * (config.vocab_size - 1)).long()
        with torch.autocast("cuda", torch.bfloat16, enabled=kind == "bfloat16"):
            logits = model(tokens[:, :-1]).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def measure(step: Step) -> tuple[float, int]:
    """Milliseconds a step by the wall clock, and peak memory."""
    step()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    for _ in range(4):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / 4, torch.cuda.max_memory_allocated()


def compare(label: str, step: Step, folder: Path) -> None:
    before, after = [], []
    for _ in range(3):
        before.append(measure(step))
        with gemmsmith.use(folder) as stats:
            after.append(measure(step))
    torch_ms, own_ms = (statistics.median(time_ms for time_ms, _ in side) for side in (before, after))
    growth = max(peak for _, peak in after) - max(peak for _, peak in before)
    print(
        f"{label}: {torch_ms:.1f} ms a step, {own_ms:.1f} ms under use: {torch_ms / own_ms:.2f}x."
        f" {stats.hits} hits, {stats.misses} misses. Peak memory {growth / 2**20:+.0f} MiB,"
        f" largest workspace {stats.workspace_bytes / 2**20:.0f} MiB.",
        flush=True,
    )


def new_lengths() -> Iterator[int]:
    return iter(random.Random(0).sample(range(LENGTH // 2, LENGTH), LENGTH // 2))


def compare_untuned(steps: int = 24) -> None:
    """Every step has a length that has not been seen. Both sides train the same model on the same batches."""
    times_ms = []
    for context in (contextlib.nullcontext(), gemmsmith.use()):
        step = training("float32", itertools.chain([LENGTH] * 2, new_lengths()))
        with context as stats:
            step(), step()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(steps):
                step()
            torch.cuda.synchronize()
        times_ms.append((time.perf_counter() - start) * 1e3 / steps)
    print(
        f"float32 with a new length on every step and no tuning: {times_ms[0]:.1f} ms a step,"
        f" {times_ms[1]:.1f} ms under use: {times_ms[0] / times_ms[1]:.2f}x.\n{stats}",
        flush=True,
    )


def compare_losses(folder: Path | None) -> None:
    """Two layers have the same products as twelve."""

    def losses(kind: str, context: contextlib.AbstractContextManager[object]) -> torch.Tensor:
        step = training(kind, None if folder else new_lengths(), n_layer=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
        with context:
            return torch.stack([step() for _ in range(50)]).double()

    exact = losses("float64", contextlib.nullcontext())
    for label, context in (("torch", contextlib.nullcontext()), ("under use", gemmsmith.use(folder))):
        miss = (losses("float32", context) - exact).abs()
        print(f"50 losses from {exact[0]:.2f} to {exact[-1]:.2f} against float64, {label}:", end=" ")
        print(f"{miss.square().mean().sqrt():.1e} root mean square, {miss.max():.1e} at most", flush=True)


def main(folder: Path, tuning_s: dict[str, float]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for kind, seconds in tuning_s.items():
        step, workload = training(kind), folder / f"{kind}.json"
        with gemmsmith.record(workload):
            for _ in range(3):
                step()
        torch.cuda.empty_cache()
        start = time.perf_counter()
        tune = [sys.executable, "-m", "gemmsmith", "tune", str(workload), f"--out={folder}", f"--seconds={seconds}"]
        subprocess.run(tune, check=True)
        print(f"Tuning took {time.perf_counter() - start:.0f} s.")
        compare(kind, step, folder)
    compare_losses(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("tuned_gpt2"))
    parser.add_argument("--float32", type=float, default=240, help="seconds for tuning")
    parser.add_argument("--bfloat16", type=float, default=60, help="likewise; only the output layer gains much")
    parser.add_argument("--no-tuning", action="store_true", help="stop after the shipped library's figures")
    options = parser.parse_args()
    print(torch.cuda.get_device_name())
    compare_untuned()
    compare_losses(None)
    if not options.no_tuning:
        main(options.out, {"float32": options.float32, "bfloat16": options.bfloat16})
