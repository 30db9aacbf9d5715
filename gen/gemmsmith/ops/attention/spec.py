"""What a user asks to tune, and what each of its two kernels computes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from gemmsmith.errors import InputError, check_choice
from gemmsmith.ops.attention.runtime.attention_call import LARGEST_SIZE, MASK_KINDS, Variant, round_up, source_for
from gemmsmith.protocol.config import Config
from gemmsmith.protocol.operator import BaseProblem, BaseSpec, derived
from gemmsmith.targets.device import Device

ROLES = ("forward", "gradients")
PASSES = {"forward": ("Forward",), "gradients": ("QueryGrad", "KeyGrad")}  # as include/call.h names them
MASKS = tuple(MASK_KINDS)
MOST_ROWS = 1 << 30  # over all sequences and heads
ARCHITECTURES = ("cpu", "sm_90a")
REACH = 4  # a winner takes lengths within this factor of its own


class AttentionShape(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    size: int
    value_size: int
    causal: bool
    mask: int = 0  # its place in MASKS
    dropout: bool = False
    gradients: bool = False
    decomposed: bool = False  # torch would take its math path

    @property
    def scores(self) -> int:
        """Those that causality leaves."""
        side = min(self.queries, self.keys)
        in_head = side * (side + 1) // 2 + (self.queries - side) * side if self.causal else self.queries * self.keys
        return self.sequences * in_head

    @property
    def work(self) -> int:
        return self.scores * (self.size + self.value_size)

    @property
    def elements(self) -> int:
        return (self.query_rows + self.key_rows) * (self.size + self.value_size)

    @property
    def intensity(self) -> int:
        return 16 * self.work // self.elements

    @property
    def least_size(self) -> int:
        return min(self.queries, self.keys)

    @property
    def sequences(self) -> int:
        """Heads of Q, over the whole batch."""
        return self.batch * self.heads

    @property
    def query_rows(self) -> int:
        return self.sequences * self.queries

    @property
    def key_rows(self) -> int:
        return self.batch * self.key_heads * self.keys

    @property
    def key_fill(self) -> int:
        """The percentage of the widest tiles that the keys fill."""
        return 100 * self.keys // round_up(self.keys, 128)

    @property
    def biased(self) -> bool:
        return MASKS[self.mask] == "bias"

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def kind(self) -> tuple[int, ...]:
        """All about it but how many sequences it has, and how long they are."""
        return self.group, *self[self._fields.index("size") : -1]


@dataclass(frozen=True)
class AttentionProblem(BaseProblem):
    """Shapes are (batch, heads, length, size). V has K's, unless `value_size` is given."""

    q: tuple[int, ...]
    k: tuple[int, ...]
    causal: bool = False
    mask: str = "none"
    dropout: float = 0.0
    value_size: int = 0
    op: str = "attention"

    dtype, precision, function, untuned = "float32", "full", "attention", ("general",)
    roles = ROLES

    def __post_init__(self) -> None:
        for name, shape in (("Q", self.q), ("K", self.k)):
            if len(shape) != 4 or min(shape) < 1:
                raise InputError(f"{name} must be batch x heads x length x size, each at least 1, not {spelled(shape)}")
            if shape[0] * shape[1] * shape[2] > MOST_ROWS:
                raise InputError(f"{name} can have at most {MOST_ROWS:,} rows in all, and {spelled(shape)} has more")
        if (self.q[0], self.q[3]) != (self.k[0], self.k[3]):
            raise InputError(
                f"Q and K need one batch and one size, but they are {spelled(self.q)} and {spelled(self.k)}"
            )
        if self.q[1] % self.k[1]:
            raise InputError(f"K's {self.k[1]} heads must divide Q's {self.q[1]}")
        for size in (self.q[3], self.v[3]):
            if not 0 < size <= LARGEST_SIZE or size % 4:
                raise InputError(f"a head's size must be a multiple of 4, and at most {LARGEST_SIZE}, not {size}")
        check_choice("mask", self.mask, MASK_KINDS)
        if not 0 <= self.dropout < 1:
            raise InputError(f"--dropout must be at least 0 and below 1, not {self.dropout}")

    @property
    def v(self) -> tuple[int, ...]:
        return *self.k[:3], self.value_size or self.k[3]

    @property
    def given(self) -> list[str]:
        """The shapes that name it: Q's, and K's and V's unless they go without saying."""
        count = 3 if self.v != self.k else 2 if self.k != self.q else 1
        return [spelled(shape) for shape in (self.q, self.k, self.v)[:count]]

    def __str__(self) -> str:
        keys = f" on {' and '.join(self.given[1:])}" * (len(self.given) > 1)
        extras = [*[f"a {self.mask} mask"] * (self.mask != "none"), *[f"dropout {self.dropout:g}"] * (self.dropout > 0)]
        return f"{'causal ' * self.causal}attention of {spelled(self.q)}{keys}" + f" with {' and '.join(extras)}" * any(
            extras
        )

    def check_device(self, device: Device) -> None:
        if device.arch not in ARCHITECTURES:
            raise InputError(f"attention has kernels for Hopper and the CPU, and {device.name} is {device.arch}")
        if self.dropout and device.kind == "cpu":
            raise InputError("the CPU's attention kernels have no dropout")

    def spec(self, role: str) -> "AttentionSpec":
        (batch, heads, queries, size), (_, key_heads, keys, _) = self.q, self.k
        kind = (self.causal, MASKS.index(self.mask), self.dropout > 0, role == "gradients")
        shape = AttentionShape(batch, heads, key_heads, queries, keys, size, self.v[3], *kind)
        return AttentionSpec(shape, self.dropout)

    def untuned_spec(self, name: str) -> "AttentionSpec":
        return self.spec("forward").as_general

    def arguments(self) -> list[str]:
        words = ["--attention", *self.given, *["--causal"] * self.causal]
        return (
            words
            + ["--mask", self.mask] * (self.mask != "none")
            + ["--dropout", str(self.dropout)] * (self.dropout > 0)
        )

    def default_name(self, arch: str) -> str:
        words = ["attention", *self.given, "causal" * self.causal]
        words += [self.mask * (self.mask != "none"), "dropout" * (self.dropout > 0), arch]
        return "_".join(filter(None, words))


@dataclass(frozen=True)
class AttentionSpec(BaseSpec):
    """A library's kernel takes one role at any shape whose greater head size is in `sizes`."""

    shape: AttentionShape
    probability: float = 0.0  # of dropout, where the shape has any
    sizes: tuple[int, ...] = ()  # the least and the greatest
    both_roles: bool = False  # it is a folder's general kernel
    op: str = "attention"

    dtype, precision, passes, built_ahead = "float32", "full", 3, False

    role = derived(lambda self: ROLES[self.shape.gradients])
    mask = derived(lambda self: MASKS[self.shape.mask])
    dropout = derived(lambda self: self.probability * self.shape.dropout)
    any_shape = derived(lambda self: bool(self.sizes))
    ranges = derived(lambda self: () if self.sizes else ("scores",))
    # The gradients need five products where the forward pass needs two. The kernels do seven.
    flops = derived(lambda self: self.shape.work * (2 if self.role == "forward" else 5))

    @derived
    def traffic_bytes(self) -> int:
        shape = self.shape
        mask = {"none": 0, "padding": shape.batch, "bias": shape.heads * shape.queries}[self.mask] * shape.keys
        return int(4 * (shape.elements * (1 if self.role == "forward" else 2) + mask))

    @derived
    def typical_shapes(self) -> list[AttentionShape]:
        """One for each build that is checked and timed. Others are built when a call needs them."""
        if self.both_roles:
            return [self.shape._replace(gradients=gradients) for gradients in (False, True)]
        if not self.sizes:
            return [self.shape]
        plain = self.shape._replace(size=self.sizes[1], value_size=self.sizes[1], mask=0, dropout=False)
        kinds = dict.fromkeys(((0, False), (1, self.probability > 0), (2, False), (2, self.probability > 0)))
        return [plain._replace(mask=mask, dropout=dropout) for mask, dropout in kinds]

    variants = derived(lambda self: [self.variant(shape) for shape in self.typical_shapes])

    @property
    def neighbours(self) -> tuple[list[AttentionShape], list[AttentionShape]]:
        """The smaller and the larger shapes at which a winner is timed too, each from the nearest on."""
        own, factors = self.shape, (1 / REACH, 1 / 2, 2, REACH)
        shapes = {own._replace(batch=math.ceil(own.batch * x)) for x in factors}
        shapes |= {own._replace(queries=math.ceil(own.queries * x), keys=math.ceil(own.keys * x)) for x in factors[:3]}
        ordered = sorted(shapes, key=lambda shape: (shape.scores, shape))
        return [x for x in ordered[::-1] if x.scores < own.scores], [x for x in ordered if x.scores > own.scores]

    @property
    def own_variant(self) -> Variant:
        return self.variant(self.shape)[0]

    @property
    def pass_names(self) -> tuple[str, ...]:
        return PASSES["forward"] + PASSES["gradients"] if self.both_roles else PASSES[self.role]

    @property
    def title(self) -> str:
        if self.both_roles:
            return "Float32 attention and its gradients, for any head size"
        results = "output" if self.role == "forward" else "gradients"
        where = f"for heads of up to {self.sizes[1]}" if self.sizes else f"tuned at {self.spell(self.shape)}"
        return f"The {results} of float32 attention, {where}"

    def __str__(self) -> str:
        return f"attention of {'any shape' if self.sizes else self.spell(self.shape)}"

    def spell(self, shape: AttentionShape) -> str:
        """A library's shapes differ in more than their sizes."""
        kinds = {f"{shape.key_heads} key heads": shape.group > 1, "causal": shape.causal}
        kinds |= {f"{MASKS[shape.mask]} mask": shape.mask > 0, "dropout": shape.dropout}
        kinds |= {"math path": shape.decomposed, "backward": shape.gradients}
        sizes = f"{spelled((shape.batch, shape.heads, shape.queries, shape.size))} on {shape.keys} keys"
        return ", ".join([sizes, *(word for word, holds in kinds.items() if holds and self.sizes)])

    def at(self, shape: AttentionShape) -> Self:
        return replace(self, shape=shape)

    def takes(self, shape: AttentionShape) -> bool:
        if not self.sizes:
            lengths = ((shape.queries, self.shape.queries), (shape.keys, self.shape.keys))
            return shape.kind == self.shape.kind and all(max(pair) <= REACH * min(pair) for pair in lengths)
        its_role = self.both_roles or shape.gradients == self.shape.gradients
        return its_role and self.sizes[0] <= max(shape.size, shape.value_size) <= self.sizes[1]

    def stands_for(self, other: Any) -> bool:
        return self.takes(other.shape)

    def variant(self, shape: AttentionShape) -> tuple[Variant, bool]:
        return Variant.of(shape.size, shape.value_size, MASKS[shape.mask], shape.dropout), shape.gradients

    def build(self, code: str, variant: Any) -> str:
        return source_for(code, variant[0], self.both_roles and variant[1])

    @property
    def as_general(self) -> Self:
        return replace(self, sizes=(1, LARGEST_SIZE), both_roles=True)

    def general(self, device: Device) -> tuple[BaseSpec, Config]:
        from gemmsmith.ops.attention.families import general_config  # they import this file

        return self.as_general, general_config(device)


def attention_asked(
    asked: bool,
    shapes: Callable[[], Sequence[tuple[int, ...]]],
    other_flags: Sequence[str],
    causal: bool,
    mask: str | None,
    dropout: float | None,
) -> AttentionProblem | None:
    """From the options of `tune`, or None if they describe a product. `shapes` gives Q's, and perhaps K's and V's."""
    given: dict[str, Any] = {"causal": causal or None, "mask": mask, "dropout": dropout}
    given = {name: value for name, value in given.items() if value is not None}
    if not asked:
        if given:
            raise InputError(f"--{next(iter(given))} needs --attention")
        return None
    if other_flags:
        raise InputError(f"--{other_flags[0].replace('_', '-')} does not go with --attention, which is in float32")
    if len(found := shapes()) not in (1, 2, 3):
        raise InputError("--attention needs Q's shape, such as 8x12x512x64, and K's if that differs")
    q, k, v = found[0], found[:2][-1], found[-1]
    if v[:-1] != k[:-1] or v[-1:] == (0,) != k[-1:]:
        raise InputError(f"V can differ from K only in its size, but they are {spelled(v)} and {spelled(k)}")
    return AttentionProblem(q, k, **given, value_size=v[-1] if v != k else 0)


def spelled(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))[:80]
