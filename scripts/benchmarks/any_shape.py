"""What the shipped library gains with no tuning: under `gemmsmith.use()`, and in a module off its shape."""

import itertools
import math
import random
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

import gemmsmith
from benchmarks.problems import HEADLINE, SHAPES
from benchmarks.studies import GPU, issue_us, operands, times_us
from benchmarks.table import print_head, print_row
from gemmsmith.ops.matmul.checks import contract
from gemmsmith.ops.matmul.checks.harness import stored_operands
from gemmsmith.ops.matmul.problem import Problem
from gemmsmith.ops.matmul.runtime.any_shape import any_shape_entries
from gemmsmith.ops.matmul.runtime.selector import Entry, Shape, select
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.runtime.code import reader
from gemmsmith.serving.using import Service
from gemmsmith.targets import timing
from gemmsmith.tuning import tuner
from gemmsmith.tuning.request import Request

SEED, COUNT = 2027, 200  # the search draws its shapes in another way
MOST_ELEMENTS = 1 << 32
SLOW_US = 100
OFF_SHAPE = [
    (4093, 4096, 4096),
    (7001, 3072, 1536),
    (1024, 1024, 1024),
    (24, 4096, 4096),
    (1, 4096, 4096),
    (192, 320, 70000),
]


Figure = TypeVar("Figure")


@cache
def service() -> Service:
    """What `gemmsmith.use()` enters. It is kept, since the two sides take thousands of turns."""
    return Service(None, True)


def unseen_shapes() -> Iterator[Shape]:
    """Each size is log-uniform from 1 to 65,536."""
    draw, count = random.Random(SEED), 0
    while count < COUNT:
        m, n, k = (round(2 ** draw.uniform(0, 16)) for _ in range(3))
        if (shape := Shape(1, m, n, k, draw.random() < 0.5, draw.random() < 0.5)).elements <= MOST_ELEMENTS:
            count += 1
            yield shape


def drawn(shape: Shape, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    def operand(rows: int, columns: int, transposed: bool) -> Tensor:
        x = torch.randn((columns, rows) if transposed else (rows, columns), dtype=dtype, device=GPU)
        return x.T if transposed else x

    return operand(shape.m, shape.k, shape.transpose_a), operand(shape.k, shape.n, shape.transpose_b)


def spelled(shape: Shape) -> str:
    return f"m={shape.m} n={shape.n} k={shape.k} {'NT'[shape.transpose_a]}{'NT'[shape.transpose_b]}"


def loop_us(call: timing.Rival, calls: int) -> float:
    """The untimed calls make a block's first decision, and warm the caches that its entry or its end has left cold."""
    call()
    timing.host_us(call, calls // 4)
    return timing.wall_us(call, GPU, calls) / calls


def loops_us(others: Sequence[timing.Rival], ours: timing.Rival, rounds: int, calls: int) -> list[list[float]]:
    """A call's time by the wall clock, by side and round. `ours` runs under `use()`, and comes last.

    The sides take turns, in another order in each round.
    """
    loops = [*(partial(loop_us, one, calls) for one in others), partial(under_use, partial(loop_us, ours, calls))]
    sides = [(loop, list[float]()) for loop in loops]
    for order in itertools.islice(itertools.cycle(itertools.permutations(sides)), rounds):
        for loop, times in order:
            times.append(loop())
    return [times for _, times in sides]


def bursts_us(others: Sequence[timing.Rival], ours: timing.Rival, turns: int) -> list[float]:
    """Each one's median by the GPU's clock. `ours` runs under `use()`, and comes last. They take turns."""

    def own_turn() -> list[float]:
        ours()  # a block's first call decides how it is served, which would use up the GPU's head start
        return times_us(ours, rounds=1)

    rounds = [(*times_us(*others, rounds=1), *under_use(own_turn)) for _ in range(turns)]
    return [statistics.median(side) for side in zip(*rounds, strict=True)]


def untuned(tuned: Path) -> None:
    """The headline shapes and the host's time, under `use()`."""
    print_head(torch.cuda.get_device_name(), ("name", "torch", "under use", "speed-up", "back to back"))
    calls = {name: partial(torch.matmul, *(x.detach() for x in operands(SHAPES[name].problem))) for name in HEADLINE}
    # All of these first, since a loop leaves the GPU at a lower clock.
    bursts = {name: bursts_us([call], call, 6) for name, call in calls.items()}
    ratios = []
    for name, call in calls.items():
        torch_us, own_us = bursts[name]
        alone = partial(timing.back_to_back_us, call, GPU, 0.5)
        ratios.append((torch_us / own_us, alone() / under_use(alone)))
        print_row(name, f"{torch_us:.0f} µs", f"{own_us:.0f} µs", *(f"{ratio:.2f}x" for ratio in ratios[-1]))
    print_row(
        "geometric mean", "", "", *(f"{statistics.geometric_mean(side):.2f}x" for side in zip(*ratios, strict=True))
    )

    print_head("The host's time to issue a call", ("product", "served", "torch", "under use"))
    for size in (64, 1024, 2048, 4096):
        call = partial(torch.mm, *drawn(Shape(1, size, size, size)))
        hits = service().stats.hits
        issues = [(issue_us(call), under_use(partial(issue_us, call))) for _ in range(9)]
        medians = (f"{statistics.median(side):.1f} µs" for side in zip(*issues, strict=True))
        print_row(f"{size}^3", "yes" if service().stats.hits > hits else "no", *medians)


def under_use(measure: Callable[[], Figure]) -> Figure:
    with service().running():
        return measure()


def check_corner(a: Tensor, b: Tensor) -> None:
    """Compares the first outputs under `use()` with float64."""
    call, exact = partial(torch.mm, a, b), a[:16].double() @ b[:, :64].double()
    torchs, ours = ((c[:16, :64] - exact).norm() / exact.norm() for c in (call(), under_use(call)))
    assert ours <= max(2 * torchs, max(16, len(b) ** 0.5) * 2**-25), (a.shape, b.shape, torchs, ours)


def unseen(tuned: Path) -> None:
    """200 shapes under `use()`, back to back by the wall clock. A served result is compared with float64."""
    rows = []
    for shape in unseen_shapes():
        a, b = drawn(shape)
        call = partial(torch.mm, a, b)
        hits, calls = service().stats.hits, max(1, int(4000 / loop_us(call, 1)))
        torch_us, own_us = map(min, loops_us([call], call, 9 if calls > 1 else 1, calls))
        if served := service().stats.hits > hits:
            check_corner(a, b)
        rows.append((torch_us / own_us, torch_us, served, shape))
        del a, b, call
    print_head(
        torch.cuda.get_device_name(), ("torch takes", "shapes", "served", "geometric mean", "lowest", "below 0.95x")
    )
    for label, is_slow in ((f"under {SLOW_US} µs", False), (f"{SLOW_US} µs or more", True)):
        ratios = [row[0] for row in rows if (row[1] >= SLOW_US) == is_slow]
        served_count = sum(row[2] for row in rows if (row[1] >= SLOW_US) == is_slow)
        figures = (f"{statistics.geometric_mean(ratios):.2f}x", f"{min(ratios):.2f}x", sum(x < 0.95 for x in ratios))
        print_row(label, len(ratios), served_count, *figures)
    print_head("The lowest", ("shape", "served", "torch", "speed-up"))
    for ratio, torch_us, served, shape in sorted(rows)[:6]:
        print_row(spelled(shape), "yes" if served else "no", f"{torch_us:.1f} µs", f"{ratio:.2f}x")


def boundary_pairs(entries: Sequence[Entry], lines: int) -> list[tuple[Shape, Shape]]:
    """For each two regions of different kernels that touch, the smallest neighbours found on seeded lines of shapes."""
    draw, pairs = random.Random(SEED), dict[object, tuple[Shape, Shape]]()
    bare = [entry._replace(kernel=entry.kernel._replace(source="")) for entry in entries]

    def place(shape: Shape) -> tuple[str, object]:
        choice = select(bare, shape, "float32", "sm_90a")
        assert choice
        return choice.entry.name, choice.region

    for _ in range(lines):
        step, axis = draw.choice((1, 4)), draw.choice("mnk")  # being aligned is a measure too
        m, n, k = (math.ceil(2 ** draw.uniform(0, 16) / step) * step for _ in range(3))
        batch = round(2 ** draw.uniform(0, 10)) if draw.random() < 0.25 else 1
        start = Shape(batch, m, n, k, draw.random() < 0.5, draw.random() < 0.5)
        low, high = start, start._replace(**{axis: getattr(start, axis) * 9})
        if high.elements > 1 << 27 or (first := place(low)) == place(high):
            continue
        stride = 4  # so that alignment stays as it is
        while (gap := (getattr(high, axis) - getattr(low, axis)) // stride) > 1:
            middle = low._replace(**{axis: getattr(low, axis) + gap // 2 * stride})
            low, high = (middle, high) if place(middle) == first else (low, middle)
        key = (first, place(high))
        if key[0][0] != key[1][0] and (key not in pairs or high.work < pairs[key][1].work):
            pairs[key] = low, high
    return list(pairs.values())


def boundaries(tuned: Path) -> None:
    """Accuracy on both sides of the boundaries between the library's kernels, as tuned/square carries them."""
    module, shares = gemmsmith.load(tuned / "square"), []
    pairs = boundary_pairs(any_shape_entries(reader(tuned / "square")), 6000)
    for shape in (shape for pair in pairs for shape in pair):
        a, b = (
            x.uniform_()
            for x in stored_operands(KernelSpec.of(shape.m, shape.n, shape.k, shape.batch, *shape[4:6]), GPU)
        )
        exact = a[-2:, -64:].double() @ b[-2:, :, -64:].double()
        ours, torchs = (((c[-2:, -64:, -64:] - exact) / exact).abs().max().item() for c in (module.matmul(a, b), a @ b))
        shares.append((ours / max(contract.SLACK * torchs, max(16, shape.k**0.5) * contract.UNIT), shape))
    print_head(torch.cuda.get_device_name(), ("boundaries", "shapes past the bound", "the largest share of it"))
    share, shape = max(shares)
    print_row(len(pairs), sum(not x <= 1 for x, _ in shares), f"{share:.2f} ({spelled(shape)})")


def off_shape(tuned: Path) -> None:
    """tuned/square and a bfloat16 module at other sizes than their own, by the GPU's clock."""
    with tempfile.TemporaryDirectory() as out:
        problem = Problem((4096, 4096), (4096, 4096), dtype="bfloat16")
        narrow = gemmsmith.load(tuner.emit(Request(problem, "narrow", Path(out), False), "sm_90a"))
        modules = {torch.float32: gemmsmith.load(tuned / "square"), torch.bfloat16: narrow}

        def speedup(shape: Shape, dtype: torch.dtype, rounds: int) -> float:
            a, b = drawn(shape, dtype)
            rivals = (partial(torch.matmul, a, b), partial(modules[dtype].matmul, a, b))
            rivals[1]()
            torch_us, own_us = times_us(*rivals, rounds=rounds)
            return torch_us / own_us

        print_head(torch.cuda.get_device_name(), ("m x n x k", "float32", "bfloat16"))
        for sizes in OFF_SHAPE:
            print_row("x".join(map(str, sizes)), *(f"{speedup(Shape(1, *sizes), dtype, 6):.2f}x" for dtype in modules))
        rows = sorted((speedup(shape, torch.float32, 2), shape) for shape in unseen_shapes() if shape.work < 1 << 39)
    ratios = [ratio for ratio, _ in rows]
    print_head("float32 on the unseen shapes", ("shapes", "geometric mean", "below 0.8x", "lowest"))
    lowest = ", ".join(f"{ratio:.2f}x ({spelled(shape)})" for ratio, shape in rows[:5])
    print_row(len(rows), f"{statistics.geometric_mean(ratios):.2f}x", sum(ratio < 0.8 for ratio in ratios), lowest)
