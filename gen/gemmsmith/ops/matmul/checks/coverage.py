"""Checks a kernel with run-time sizes at other calls than the one that it was tuned for."""

from collections.abc import Mapping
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
FARTHEST = {"m": (1 << 21) + 1, "k": (1 << 16) + 1}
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


def resized(spec: KernelSpec, size: int) -> KernelSpec:
    """With its one run-time size, m or k, at `size`."""
    return spec.at(spec.shape._replace(m=size) if spec.ranges == ("m",) else spec.shape._replace(k=size))


def timed_sizes(spec: KernelSpec, where: torch.device) -> tuple[list[int], list[int]]:
    """The sizes at which a kernel with one run-time size is timed: down from the tuned one, and up from it."""
    size, room_bytes = getattr(spec, spec.ranges[0]), probe.describe(where).memory_bytes / 8

    def possible(sizes: list[int]) -> list[int]:
        return [one for one in sizes if size.lo <= one <= size.hi and resized(spec, one).traffic_bytes <= room_bytes]

    halves = [size.typical >> step for step in range(1, size.typical.bit_length())]
    return possible(halves), possible([2 * size.typical, 4 * size.typical])


def other_sizes(spec: KernelSpec, where: torch.device) -> list[int]:
    """Those that are timed, ragged ones between them, its least size, and the greatest that is cheap."""
    (axis,), (most_bytes, most_work) = spec.ranges, CHEAP[where.type]
    size, (smaller, larger) = getattr(spec, axis), timed_sizes(spec, where)
    far = min(size.hi, FARTHEST[axis])
    while far > size.typical and ((at := resized(spec, far)).traffic_bytes > most_bytes or at.shape.work > most_work):
        far = far // 2 | 1
    ragged = [size.typical - 1, *(one * 3 // 2 | 1 for one in [*larger[:-1], *smaller[::2]])]
    sizes = {size.lo, *smaller, *larger, *ragged, max(far, size.typical)} - {size.typical}
    return sorted(one for one in sizes if size.lo <= one <= size.hi)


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
    """For a kernel with one run-time size."""
    for size in other_sizes(spec, where):
        check_at(spec, resized(spec, size).shape, library, seed, where, drift=not spec.k.fixed)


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
