"""What a user asks to tune, what each kernel computes, and what torch was asked to do."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from gemmsmith.errors import InputError
from gemmsmith.ops.grouped.runtime.grouped_shape import GroupedShape, build_for
from gemmsmith.ops.matmul.epilogue import Epilogue
from gemmsmith.ops.matmul.problem import as_used
from gemmsmith.ops.matmul.runtime.shapes import spell
from gemmsmith.ops.matmul.spec import KernelSpec, Operand
from gemmsmith.protocol.config import Config
from gemmsmith.protocol.operator import BaseCall, BaseProblem, BaseSpec, arithmetic_name, derived
from gemmsmith.targets.device import Device

ARCHITECTURES = ("cpu", "sm_90a")
MOST_LINES = 1 << 30  # rows and columns, over all groups
LIBRARY_SHAPES = (GroupedShape(16, 8192, 1024, 1024), GroupedShape(16, 1024, 1024, 8192, True, True))
PRODUCT = replace(
    KernelSpec.for_any_shape("float32", "full", Epilogue()),
    a=Operand(transposed=None, strides="aligned"),
    b=Operand(transposed=None, strides="aligned"),
)


def is_too_large(shape: GroupedShape) -> bool:
    return shape.rows + shape.groups * (shape.weight_side + shape.n) > MOST_LINES


def stored_shapes(shape: GroupedShape) -> list[tuple[int, ...]]:
    a, b, transposed = shape.operands
    return list(map(as_used, (a, b), transposed))


def spell_groups(shape: GroupedShape) -> str:
    stored = zip(map(spell, stored_shapes(shape)), shape.operands[2], strict=True)
    return " @ ".join(f"({x}).T" if transposed else x for x, transposed in stored) + f" in {shape.groups} groups"


@dataclass(frozen=True)
class GroupedProblem(BaseProblem):
    shape: GroupedShape
    op: str = "grouped"

    dtype, precision, function, untuned = "float32", "full", "grouped_mm", ("general",)
    roles = ("forward", "grad_a", "grad_b")

    def __post_init__(self) -> None:
        if min(self.shape[:4]) < 1:
            raise InputError(f"every size must be at least 1, and the product is {self}")
        if is_too_large(self.shape):
            raise InputError(f"{self} has more than {MOST_LINES:,} rows and columns over all its groups")

    def __str__(self) -> str:
        return spell_groups(self.shape)

    def check_device(self, device: Device) -> None:
        self.spec("forward").check_device(device)

    def spec(self, role: str) -> "GroupedSpec":
        return GroupedSpec((self.shape, *self.shape.gradients)[self.roles.index(role)])

    def untuned_spec(self, name: str) -> "GroupedSpec":
        return self.spec("forward").other_form

    def arguments(self) -> list[str]:
        flags = [f"--transpose-{x}" for x, transposed in zip("ab", self.shape.operands[2], strict=True) if transposed]
        groups = ["--groups", str(self.shape.groups)] * self.shape.along_k
        return ["--grouped", *map(spell, stored_shapes(self.shape)), *flags, *groups]

    def default_name(self, arch: str) -> str:
        stored = zip(stored_shapes(self.shape), self.shape.operands[2], strict=True)
        words = [spell(x) + "t" * transposed for x, transposed in stored]
        return "_".join(["grouped", *words, *[str(self.shape.groups)] * self.shape.along_k, arch])


@dataclass(frozen=True)
class GroupedSpec(BaseSpec):
    """Every kernel takes all sizes at run time. `use` gives a winner only its own shape, with any number of rows."""

    shape: GroupedShape
    any_shape: bool = False
    op: str = "grouped"

    dtype, precision, passes = "float32", "full", 3

    flops = derived(lambda self: 2 * self.shape.work)
    traffic_bytes = derived(lambda self: 4 * self.shape.elements)
    ranges = derived(lambda self: () if self.any_shape else ("rows",))
    built_ahead = derived(lambda self: not self.any_shape)
    variants = derived(
        lambda self: (False, True) if self.any_shape and not self.shape.along_k else (self.variant(self.shape),)
    )

    def check_device(self, device: Device) -> None:
        if device.arch not in ARCHITECTURES:
            raise InputError(f"grouped products need Hopper or the CPU, and {device.name} is {device.arch}")

    def at(self, shape: GroupedShape) -> Self:
        return replace(self, shape=shape)

    def takes(self, shape: GroupedShape) -> bool:
        same_form = shape.along_k == self.shape.along_k
        return same_form and (self.any_shape or shape == self.shape.with_rows(shape.rows))

    def stands_for(self, other: Any) -> bool:
        return self.takes(other.shape)

    def distance(self, other: Any) -> float:
        sizes = zip(self.shape[:4], other.shape[:4], strict=True)
        return sum(abs(math.log2(x / y)) for x, y in sizes) if self.shape.along_k == other.shape.along_k else math.inf

    def variant(self, shape: GroupedShape) -> bool:
        return shape.reads_transposed[1]

    def build(self, code: str, variant: bool) -> str:
        return build_for(code, variant)

    @property
    def product(self) -> KernelSpec:
        """The one whose kernel it runs on a GPU."""
        return PRODUCT

    def template_values(self, config: Config, device: Device) -> dict[str, object]:
        return {"constants": PRODUCT.template_values(config, device)}

    @property
    def ragged_shapes(self) -> list[GroupedShape]:
        """Calls at which it is checked, for each of its builds: a few long groups, and many short ones."""
        along_k = self.shape.along_k
        return [
            GroupedShape(groups, side, n, side, along_k, along_k, transpose_b, turned).with_rows(rows)
            for transpose_b in self.variants
            for groups, rows, n, side, turned in ((7, 1203, 140, 164, False), (70, 333, 37, 45, not along_k))
        ]

    @property
    def other_form(self) -> "GroupedSpec":
        """With this kernel, a folder computes every call."""
        return GroupedSpec(LIBRARY_SHAPES[not self.shape.along_k], any_shape=True)

    def general(self, device: Device) -> tuple[BaseSpec, Config]:
        return self.other_form, self.config("grouped_loops" if device.kind == "cpu" else "grouped_wgmma", {})

    def spell(self, shape: GroupedShape) -> str:
        return spell_groups(shape)

    def __str__(self) -> str:
        if self.any_shape:
            return f"A @ B of any shape, in groups of {'terms' if self.shape.along_k else 'rows'}"
        return spell_groups(self.shape)


@dataclass(frozen=True)
class Grouped(BaseCall):
    """A call of torch._grouped_mm. The fields from `groups` to `turned` are a GroupedShape's."""

    device: str
    precision: str
    groups: int
    m: int
    n: int
    k: int
    along_k: bool
    transpose_a: bool
    transpose_b: bool
    turned: bool
    obstacle: str | None = None
    op: str = "grouped"

    dtype, plural, exact = "float32", "grouped products", ("groups",)
    decomposed = True  # in float32, torch loops over mm

    shape = derived(lambda self: GroupedShape(*(getattr(self, name) for name in GroupedShape._fields)))
    shapes = derived(lambda self: (self.shape,))
    flops = derived(lambda self: 2 * self.shape.work)

    def problem(self, dynamic: str | None = None) -> GroupedProblem:
        return GroupedProblem(self.shape)

    def tuned_with(self) -> tuple[str | None, Hashable]:
        return (None, self) if self.obstacle else ("rows", (self.op, self.device, self.shape.with_rows(0)))

    def __str__(self) -> str:
        return f"{spell_groups(self.shape)} of {arithmetic_name(self.dtype, self.precision)}"


def grouped_problem(stored: Sequence[tuple[int, ...]], flags: Sequence[str], groups: int | None) -> GroupedProblem:
    """From the shapes and options of `tune --grouped`. `flags` are those of a product that were given."""
    names = ("transpose_a", "transpose_b")
    if others := [name for name in flags if name not in names]:
        raise InputError(f"--{others[0].replace('_', '-')} does not go with --grouped, which is in float32")
    if sorted(map(len, stored)) not in ([2, 2], [2, 3]):
        raise InputError("--grouped needs two shapes, such as 4096x512 8x512x1024: a matrix, and a stack or a matrix")
    transposed = [name in flags for name in names]
    a, b = map(as_used, stored, transposed)
    if a[-1] != b[-2]:
        raise InputError(f"inner sizes differ in {spell(a)} @ {spell(b)}: expected B to have {a[-1]} rows, got {b[-2]}")
    count = next((x[0] for x in stored if len(x) == 3), groups)
    if count is None:
        raise InputError("two matrices need --groups, the number of groups that their inner size is cut into")
    if groups not in (None, count):
        raise InputError(f"--groups {groups} contradicts the stack of {count} matrices")
    return GroupedProblem(GroupedShape.of(a, b, transposed, count))
