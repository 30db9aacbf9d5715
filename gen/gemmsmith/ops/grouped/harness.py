"""Checks grouped kernels by the product's contract, group by group, and times them beside torch's loop."""

import itertools
import math
import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from gemmsmith.artifact.measurement import Verdict, verdict_of
from gemmsmith.ops.grouped.contract import group_of, hard_groups, judge, spans_of
from gemmsmith.ops.grouped.runtime.grouped_plans import grouped_plan, padded_rows
from gemmsmith.ops.grouped.runtime.grouped_shape import GroupedShape
from gemmsmith.ops.grouped.spec import GroupedProblem, GroupedSpec, stored_shapes
from gemmsmith.ops.matmul.checks import inputs
from gemmsmith.runtime.entry_points import EntryPoints
from gemmsmith.targets.timing import Rival, back_to_back_us
from gemmsmith.tuning.harness import BaseHarness, Case
from gemmsmith.tuning.rejection import Rejection, kept

VALUES = {kind.name: kind for kind in inputs.INPUT_KINDS}
OFFSETS = ("one full group", "offsets out of order")  # kinds of input with normal values
PLAINLY_WRONG = 1e-3  # the distance from torch's result, over a typical output
entry_points = cache(EntryPoints)


def offsets_for(shape: GroupedShape, kind: str, seed: int) -> list[int]:
    """Uneven, as a router makes them. For all kinds but the first, many groups are empty, and rows are left over."""
    draw, usual = random.Random(seed), kind == "normal"
    if kind == "one full group":
        return [shape.rows * (group >= shape.groups // 2) for group in range(shape.groups)]
    if kind == "offsets out of order":
        return [
            draw.randint(-shape.rows // 2, shape.rows * (group + 2) // shape.groups) for group in range(shape.groups)
        ]
    shares = [draw.lognormvariate(0, 0.5) * (draw.random() > (0.03 if usual else 0.3)) for _ in range(shape.groups)]
    shares[shape.groups // 2] += 0.1
    rows = shape.rows if usual else shape.rows - shape.rows // 9
    return [round(rows * share / sum(shares)) for share in itertools.accumulate(shares)]


def case_of(shape: GroupedShape, offsets: list[int], noise: Callable[[int], Tensor]) -> Case:
    """`noise` gives so many normal values."""
    operands = []
    for sizes, transposed in zip(stored_shapes(shape), shape.operands[2], strict=True):
        strides = padded_rows(sizes).strides
        stored = noise(sizes[0] * strides[0]).as_strided(sizes, strides)
        operands.append(stored.mT if transposed else stored)
    a, b = operands
    given = (a, b, torch.tensor(offsets, dtype=torch.int32, device=a.device))
    by_torch, tolerance = partial(torch._grouped_mm, *given), PLAINLY_WRONG * math.sqrt(shape.k)
    return Case(given, lambda path: grouped_plan(entry_points(path), *given), by_torch, tolerance, waits=True)


class GroupedHarness(BaseHarness):
    spec: GroupedSpec
    kinds: Sequence[str] = (*VALUES, *OFFSETS)

    def case(self, kind: str) -> Case:
        """Only the hard groups get the kind's values, so that the others show what leaks from a neighbour."""
        shape, generator = self.spec.shape, torch.Generator(self.device).manual_seed(self.seed)
        offsets = offsets_for(shape, kind, self.seed)
        offsets[-1] = max(offsets[-1], 1)
        case = case_of(shape, offsets, lambda count: torch.randn(count, generator=generator, device=self.device))
        given: Any = case.inputs
        spans, result = spans_of(given[2], shape.rows), torch.empty(shape.result, device="meta")
        for group in hard_groups(spans) if kind in VALUES and kind != "normal" else ():
            x, y, _ = group_of(given[0], given[1], result, group, spans[group])
            inputs.fill(x, VALUES[kind].a, generator)
            inputs.fill(y.mT, VALUES[kind].b, generator)
        return case

    def verdict(self, kind: str, case: Case, outputs: Sequence[Tensor]) -> Verdict:
        given: Any = case.inputs
        (a, b, offsets), (ours,), shape = given, outputs, self.spec.shape
        spans = spans_of(offsets, shape.rows)
        torchs = torch._grouped_mm(a, b, offsets.new_tensor([span.stop for span in spans]))
        if not shape.along_k:
            (torchs.mT if shape.turned else torchs)[spans[-1].stop :] = 0
        miss = (ours - torchs).abs_()
        for group in hard_groups(spans) if kind in VALUES and kind != "normal" else ():
            group_of(a, b, miss, group, spans[group])[2].zero_()
        if not float(miss.max()) <= case.tolerance:
            raise Rejection("wrong", f"on {kind} inputs, an output is {float(miss.max()):.3g} away from torch's")
        return judge(kind, a, b, spans, ours, torchs)

    @classmethod
    def quick_case(cls, spec: GroupedSpec, noise: Tensor) -> Case:
        taken = 0

        def carve(count: int) -> Tensor:
            nonlocal taken
            start, taken = taken, taken + (count + 127) // 128 * 128
            return noise[start : start + count]

        return case_of(spec.shape, offsets_for(spec.shape, "normal", spec.shape.rows), carve)

    @staticmethod
    def module_rivals(
        module: ModuleType, problem: GroupedProblem, role: str, where: torch.device
    ) -> tuple[Rival, Rival]:
        return rivals(module, problem.spec(role), where)

    @staticmethod
    def faster_sizes(module: ModuleType, problem: GroupedProblem, role: str, where: torch.device) -> tuple[int, ...]:
        """In rows, outwards from the tuned number for as long as the module beats torch."""
        spec = problem.spec(role)

        def is_faster(rows: int) -> bool:
            try:
                pair = rivals(module, spec.at(spec.shape.with_rows(rows)), where)
                own_us, torch_us = (min(back_to_back_us(rival, where, 0.005) for _ in range(2)) for rival in pair)
            except torch.OutOfMemoryError:
                return False
            return verdict_of(torch_us / own_us) == "faster"

        sides = ([math.ceil(spec.shape.rows * 4.0**step) for step in steps] for steps in ((-1, -2, -3), (0.5, 1)))
        return tuple(
            sorted({spec.shape.rows, *(rows for side in sides for rows in itertools.takewhile(is_faster, side))})
        )

    @classmethod
    def check_elsewhere(
        cls, spec: GroupedSpec, name: str, builds: Mapping[Hashable, Path], seed: int, where: torch.device
    ) -> None:
        for shape in spec.ragged_shapes:
            cls.probe(spec.at(shape), builds[spec.variant(shape)], seed, where, False, 0)

    @classmethod
    def probe(cls, spec: GroupedSpec, library: Path, seed: int, where: torch.device, whole: bool, padding: int) -> str:
        """At the least, on each kind of offsets and on values that need repair."""
        harness = cls(spec, seed, where)
        if not whole:
            harness.kinds = ("normal", "uniform", *(kind.name for kind in inputs.REPAIRED), *OFFSETS)
        return kept(harness.judge(library)).checksum


def rivals(module: ModuleType, spec: GroupedSpec, where: torch.device) -> tuple[Rival, Rival]:
    case = GroupedHarness(spec, 0, where).typical
    return partial(module.grouped_mm, *case.inputs), case.by_torch
