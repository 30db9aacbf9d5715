"""Checks a kernel with run-time sizes at other calls than the one that it was tuned for."""

import itertools
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from gemmsmith.ops.matmul.checks import elementwise, inputs
from gemmsmith.ops.matmul.checks.harness import Harness
from gemmsmith.ops.matmul.evaluation import dtypes_of
from gemmsmith.ops.matmul.runtime.convention import Library
from gemmsmith.ops.matmul.runtime.kernel import Launcher
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.targets import probe
from gemmsmith.tuning.rejection import Rejection

SAMPLED = 2048  # outputs a call: there are many calls
FARTHEST = {"batch": (1 << 16) + 1, "m": (1 << 21) + 1, "n": (1 << 21) + 1, "k": (1 << 16) + 1}
CHEAP = {"cuda": (128 << 20, 1 << 35), "cpu": (8 << 20, 1 << 28)}  # bytes, and multiply-adds

# For a kernel of any shape, each with its padding: one term, whole tiles, ragged ones, and every kind of batch.
ANY_SHAPES = (
    (Shape(1, 1, 1, 1), 0),
    (Shape(1, 256, 256, 64), 0),
    (Shape(1, 197, 263, 531), 0),
    (Shape(2, 67, 36, 20), 3),
    (Shape(3, 5, 130, 19, shared_b=True), 4),
    (Shape(2, 132, 3, 45, shared_a=True), 0),
)


def resized(spec: KernelSpec, sizes: Mapping[str, int]) -> KernelSpec:
    return spec.at(spec.shape._replace(**sizes))  # type: ignore[arg-type]


def fits(spec: KernelSpec, where: torch.device) -> bool:
    return spec.traffic_bytes <= probe.describe(where).memory_bytes / 8


def timed_sizes(spec: KernelSpec, axis: str, where: torch.device) -> tuple[list[int], list[int]]:
    """The values at which a run-time size is timed: down from the tuned one, and up from it."""
    size = getattr(spec, axis)

    def possible(sizes: list[int]) -> list[int]:
        return [one for one in sizes if size.lo <= one <= size.hi and fits(resized(spec, {axis: one}), where)]

    halves = [size.typical >> step for step in range(1, size.typical.bit_length())]
    return possible(halves), possible([2 * size.typical, 4 * size.typical])


def faster_calls(spec: KernelSpec, where: torch.device, is_faster: Callable[[KernelSpec], bool]) -> list[list[int]]:
    """Widens a box of run-time sizes around the tuned call, a side at a time, while it is faster at all corners.

    Returns its least and its greatest corner, as they were at each step.
    """
    tuned = {axis: getattr(spec.shape, axis) for axis in spec.ranges}
    ends, found = (dict(tuned), dict(tuned)), [list(tuned.values())]
    sides = deque((axis, end, timed_sizes(spec, axis, where)[end]) for end in (1, 0) for axis in spec.ranges)
    while sides:
        axis, end, sizes = sides.popleft()
        if not sizes:
            continue
        face = [sizes[:1] if one == axis else sorted({ends[0][one], ends[1][one]}) for one in spec.ranges]
        corners = (resized(spec, dict(zip(spec.ranges, corner, strict=True))) for corner in itertools.product(*face))
        if all(fits(corner, where) and is_faster(corner) for corner in corners):
            ends[end][axis] = sizes[0]
            found.append(list(ends[end].values()))
            sides.append((axis, end, sizes[1:]))
    return sorted(found)


def other_sizes(spec: KernelSpec, axis: str, where: torch.device) -> list[int]:
    """Those that are timed, ragged ones between them, its least size, and the greatest that is cheap."""
    size, (smaller, larger) = getattr(spec, axis), timed_sizes(spec, axis, where)
    far, (most_bytes, most_work) = min(size.hi, FARTHEST[axis]), CHEAP[where.type]
    while far > size.typical and (
        (at := resized(spec, {axis: far})).traffic_bytes > most_bytes or at.shape.work > most_work
    ):
        far = far // 2 | 1
    ragged = [size.typical - 1, *(one * 3 // 2 | 1 for one in [*larger[:-1], *smaller[::2]])]
    sizes = {size.lo, *smaller, *larger, *ragged, max(far, size.typical)} - {size.typical}
    return sorted(one for one in sizes if size.lo <= one <= size.hi)


def other_calls(spec: KernelSpec, where: torch.device) -> list[Shape]:
    """Each run-time size changes alone. Then several change together, each to its least or to a ragged larger value."""
    alone = [{axis: size} for axis in spec.ranges for size in other_sizes(spec, axis, where)]
    sizes = {axis: getattr(spec, axis) for axis in spec.ranges if len(spec.ranges) > 1}
    ends = ((size.lo, min(size.hi, size.typical * 3 // 2 + 1 | 1)) for size in sizes.values())
    together = [dict(zip(sizes, corner, strict=True)) for corner in itertools.product(*ends) if corner]
    calls = (resized(spec, one) for one in alone + together)
    return [call.shape for call in calls if fits(call, where) or call.shape.work < spec.shape.work]


def check_at(
    spec: KernelSpec, shape: Shape, library: Path, seed: int, where: torch.device, padding: int = 0, drift: bool = True
) -> None:
    """Raises Rejection unless the kernel is right on this call: with `drift`, on inputs that punish long sums too."""
    shape = shape._replace(n=shape.n + shape.n % 2 * spec.epilogue.paired)
    call, kinds = spec.at(shape), inputs.DRIFTING if drift else ()
    try:
        Harness(call, seed, where, padding, SAMPLED).check(library, kinds)
    except Rejection as rejection:
        sizes = f"{shape.batch} x " * (shape.batch > 1) + f"m={shape.m}, n={shape.n}, k={shape.k}"
        notes = {"A transposed": shape.transpose_a, "B transposed": shape.transpose_b, "padded rows": padding}
        place = ", ".join([sizes, *filter(notes.get, notes)])
        raise Rejection(rejection.cause, f"at {place}: {rejection.detail}") from None


def check_range(spec: KernelSpec, library: Path, seed: int, where: torch.device) -> None:
    """For a winner with run-time sizes."""
    for shape in other_calls(spec, where):
        check_at(spec, shape, library, seed, where, drift=shape.k != spec.shape.k)


def check_any_shape(spec: KernelSpec, builds: Mapping[tuple[bool, bool], Path], seed: int, where: torch.device) -> None:
    """`builds` holds a library for each pair of transpose_a and transpose_b that is to be checked."""
    for (transpose_a, transpose_b), library in builds.items():
        takes_strides = Library(str(library)).takes_strides
        for shape, padding in ANY_SHAPES:
            shape = shape._replace(transpose_a=transpose_a, transpose_b=transpose_b)
            check_at(spec, shape, library, seed, where, padding * takes_strides, drift=shape.k > 256)


def check_general(spec: KernelSpec, builds: Mapping[tuple[bool, bool], Path], seed: int, where: torch.device) -> None:
    """The portable kernel alone takes sums of no terms."""
    check_any_shape(spec, builds, seed, where)
    for layout, library in builds.items():
        check_empty_sum(spec.at(Shape(1, 1, 1, 1, *layout)), library, where)


def check_empty_sum(spec: KernelSpec, library: Path, where: torch.device) -> None:
    shapes = ((5, 0), (0, 6), (1, 5, 6), (1, 5, 6 >> spec.epilogue.paired))
    a, b, sums, c = (torch.full(shape, torch.nan, dtype=dtypes_of(spec)[2], device=where) for shape in shapes)
    bias = torch.linspace(-1, 1, 6, device=where) * spec.epilogue.bias * (1 + 2j if c.is_complex() else 1)
    operands = elementwise.draw_operands(spec, c.shape, torch.Generator(where).manual_seed(0))
    Launcher(spec.kernel(""), library)(a, b, c, bias if spec.epilogue.bias else None, True, None, operands)
    sums.copy_(bias)
    if c.is_complex():
        c, sums = (torch.view_as_real(x).flatten(2) for x in (c, sums))
    try:
        elementwise.check_results(spec, c, sums, operands)
    except Rejection:
        raise Rejection("wrong", "at k=0: a sum of no terms is not zero") from None
