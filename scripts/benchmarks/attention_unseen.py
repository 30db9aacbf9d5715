"""Attention under `gemmsmith.use()`, at seeded shapes like real models' that the search never saw."""

import math
import random
import statistics
from operator import truediv
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from benchmarks.any_shape import bursts_us, loop_us, loops_us, under_use
from benchmarks.attention import DIRECTIONS, Call, on_one_thread, remark, sides
from benchmarks.studies import error
from benchmarks.table import cause, print_head, print_row
from gemmsmith.ops.attention.spec import AttentionProblem
from gemmsmith.reports.figures import duration

SEED, COUNT = 2027, 100
SIZES = {32: 1, 40: 1, 48: 1, 64: 8, 72: 1, 80: 1, 96: 1, 128: 6}  # of a head, and how often
HEADS = (1, 2, 3, 4, 6, 8, 8, 12, 12, 16, 16, 20, 24, 28, 32, 32)
MASKS = {"none": 5, "padding": 3, "bias": 2}
MOST_US, MOST_BYTES = 15_000, 20e9
SLOW_US = 200  # torch's forward pass
# The host's speed drifts, most of all where autograd hands a pass to another thread. Short loops see the same drift.
LOOP_US, LEAST_CALLS = 2000, 4
SIDE_US, LEAST_ROUNDS = 32_000, 2  # a side's timed loops, all together
TORCH_FLOPS_PER_US, BYTES_PER_US = 30e6, 2.5e6  # roughly, on an H100
RATIOS = ("GPU's clock", "wall clock", "control")

Choice = TypeVar("Choice")


def drawn(draw: random.Random) -> AttentionProblem:
    """A causal problem has equal lengths and no mask, since torch documents a mask with `is_causal` as an error."""

    def up_to(most: int, least: int = 1) -> int:
        """Log-uniform. Half are powers of two."""
        power = draw.uniform(math.log2(least), math.log2(most))
        return round(2.0 ** (round(power) if draw.random() < 0.5 else power))

    def length() -> int:
        return up_to(8192, 64) if draw.random() < 0.85 else up_to(64)

    def weighted(weights: dict[Choice, int]) -> Choice:
        return draw.choices(list(weights), list(weights.values()))[0]

    batch, heads, size, keys = up_to(256), draw.choice(HEADS), weighted(SIZES), length()
    form = weighted({"plain": 8, "causal": 6, "cross": 4, "decoding": 2})
    queries = {"cross": length(), "decoding": 1}.get(form, keys)
    groups = [group for group in range(2, 9) if heads % group == 0]
    key_heads = heads // draw.choice(groups) if groups and draw.random() < 0.2 else heads
    return AttentionProblem(
        (batch, heads, queries, size),
        (batch, key_heads, keys, size),
        causal=form == "causal",
        mask="none" if form == "causal" else weighted(MASKS),
        dropout=0.1 if form != "decoding" and draw.random() < 0.2 else 0.0,
    )


def is_affordable(problem: AttentionProblem) -> bool:
    """By estimates of torch's forward time and of both sides' memory, so that every machine has the same shapes."""
    (batch, heads, queries, size), (_, key_heads, keys, _) = problem.q, problem.k
    operand_bytes, bias_bytes = 8 * batch * heads * (queries + keys) * size, 4 * heads * queries * keys
    flops = 4 * batch * heads * math.prod(64 * math.ceil(side / 64) for side in (queries, keys, size))
    stored_bytes = operand_bytes + bias_bytes * (problem.mask == "bias")
    if key_heads < heads:  # torch's math path stores the scores, causal or not, and passes over them many times
        stored_bytes += batch * bias_bytes
        time_us = flops / TORCH_FLOPS_PER_US + 8 * stored_bytes / BYTES_PER_US
    else:
        time_us = flops / TORCH_FLOPS_PER_US / (1 + problem.causal)
    slowed = 1.3 ** ((problem.mask != "none") + (problem.dropout > 0))
    return time_us * slowed <= MOST_US and 8 * stored_bytes <= MOST_BYTES


def unseen_problems() -> list[AttentionProblem]:
    """It needs no GPU."""
    draw, problems = random.Random(SEED), list[AttentionProblem]()
    while len(problems) < COUNT:
        if is_affordable(problem := drawn(draw)):
            problems.append(problem)
    return problems


class Result(NamedTuple):
    torch_us: float  # by the GPU's clock
    by_gpu: float
    by_wall: float
    control: float  # the same for torch against itself, which shows the noise
    not_served: str
    difference: float  # of our results from torch's, in norm. 0 with dropout, where they draw different masks

    @property
    def cells(self) -> tuple[str, ...]:
        return duration(self.torch_us), *(f"{ratio:.2f}x" for ratio in (self.by_gpu, self.by_wall, self.control))


def by_wall_clock(torchs: Call, ours: Call) -> tuple[float, float]:
    """Our speed-up and torch's over itself. Each is the median of the rounds' ratios."""
    call_us = loop_us(torchs, 1)
    if call_us < LOOP_US:  # then the wait for the GPU is much of a single call's time
        call_us = loop_us(torchs, 8)
    calls = max(LEAST_CALLS, round(LOOP_US / call_us))
    rounds = max(LEAST_ROUNDS, round(SIDE_US / (calls * call_us)))
    first, again, own = loops_us([torchs, torchs], ours, rounds, calls)
    return statistics.median(map(truediv, first, own)), statistics.median(map(truediv, first, again))


def measure(problem: AttentionProblem, direction: str) -> Result:
    torchs, ours, not_served = sides(problem, direction)
    torch_us, own_us = bursts_us([torchs], ours, 2)
    by_wall, control = by_wall_clock(torchs, ours)
    results = (torch.cat([one.flatten() for one in side]) for side in (under_use(ours), torchs()))
    difference = 0.0 if problem.dropout else error(*results)
    return Result(torch_us, torch_us / own_us, by_wall, control, not_served, difference)


def summary(results: list[Result]) -> tuple[object, ...]:
    walls, controls = [one.by_wall for one in results], [one.control for one in results]
    means = (statistics.geometric_mean(ratios) for ratios in ([one.by_gpu for one in results], walls))
    difference = torch.tensor([one.difference for one in results]).max()  # unlike Python's, it keeps a NaN
    return (
        *(len(results), f"{statistics.fmean(not one.not_served for one in results):.0%}"),
        *(f"{ratio:.2f}x" for ratio in (*means, min(walls))),
        *(sum(ratio < 0.95 for ratio in walls), f"{min(controls):.2f}x", sum(ratio < 0.95 for ratio in controls)),
        f"{difference:.1e}",
    )


def print_summaries(rows: list[tuple[AttentionProblem, dict[str, Result]]]) -> None:
    slow = [row for _, row in rows if "forward" in row and row["forward"].torch_us >= SLOW_US]
    headings = ["direction", "torch's forward pass", "shapes", "served", "GPU's clock", "wall clock", "lowest by wall"]
    headings += ("below 0.95x", "lowest control", "controls below 0.95x", "largest difference from torch")
    print_head(f"Geometric means over {len(rows)} shapes", headings)
    for label, chosen in (("any", [row for _, row in rows]), (f"{SLOW_US} µs or more", slow)):
        for direction in DIRECTIONS:
            if results := [row[direction] for row in chosen if direction in row]:
                print_row(direction, label, *summary(results))
    print_head("The lowest by the wall clock", ("direction", "problem", "torch", *RATIOS))
    for direction in DIRECTIONS:
        measured = [(problem, row[direction]) for problem, row in rows if direction in row]
        for problem, result in sorted(measured, key=lambda pair: pair[1].by_wall)[:5]:
            print_row(direction, f"{problem}{remark(result.not_served)}", *result.cells)


@on_one_thread
def attention_unseen(tuned: Path) -> None:
    """In bursts by the GPU's clock, and back to back by the wall clock. The control races torch against itself."""
    columns = (heading for direction in DIRECTIONS for heading in (f"torch, {direction}", *RATIOS))
    print_head(f"{torch.cuda.get_device_name()} (* not served)", ("problem", *columns))
    rows = []
    for problem in unseen_problems():
        row, cells = {}, list[str]()
        for direction in DIRECTIONS:
            try:
                row[direction] = result = measure(problem, direction)
                cells += [*result.cells[:2], result.cells[2] + " *" * bool(result.not_served), result.cells[3]]
            except Exception as failure:
                cells += [f"failed: {cause(failure)}", *[""] * len(RATIOS)]
        print_row(problem, *cells)
        rows.append((problem, row))
    print_summaries(rows)
