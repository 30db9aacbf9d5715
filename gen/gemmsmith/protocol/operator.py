"""An operator, and the three values by which the rest of gemmsmith handles its work.

A problem is what a user asks to tune. It poses a spec for each of its kernels. A call is what torch was asked to do.
Each is a frozen dataclass of plain values, since it is hashed, pickled and stored as JSON. None imports torch.
"""

import functools
import importlib
import math
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeAlias, TypeVar, cast

from gemmsmith.errors import InputError, check_choice
from gemmsmith.protocol.config import Config
from gemmsmith.targets.device import Device

DEFAULT_OPERATOR = "matmul"  # of a stored record that names none

# One call of one kernel: a NamedTuple of ints and bools. Its fields and properties are the measures that a library's
# regions divide. It must have `work` (multiply-adds), `elements` (read or written), `intensity` (work for sixteen
# elements) and `least_size` (the shortest side that limits a tile).
Shape: TypeAlias = Any
Value = TypeVar("Value")


@dataclass(frozen=True)
class Operator:
    """Each folder in ops/ registers one, in its operator.py."""

    name: str
    problem: type["BaseProblem"]
    spec: type["BaseSpec"]
    families: Mapping[str, type[Config]]
    # The other parts import torch or numpy. They are given as "module:name", and imported when they are needed.
    harness: str  # a tuning.harness.BaseHarness, which checks and times kernels
    writer: str  # an artifact.sources.BaseWriter, which writes a folder's module
    # Folders need no more than that. The next two are for `record` and `use`, and the third for `tune --any-shape`.
    call: type["BaseCall"] | None = None
    sites: str | None = None  # a sequence of serving.sites.BaseSite, the operators of torch's that it takes
    space: str | None = None  # a library.space.BaseSpace, the shapes that a library is made for
    table: str | None = None  # reads a CSV file of problems: see campaigns/table.py
    builds_on: tuple[str, ...] = ()  # the operators whose templates and families its own make use of
    migrate_knobs: Callable[[str, dict[str, Any]], dict[str, Any]] = lambda family, knobs: knobs  # see records.py
    migrate_problem: Callable[[dict[str, Any]], dict[str, Any]] = dict

    def part(self, name: str) -> Any:
        if (path := getattr(self, name)) is None:
            raise InputError(f"this gemmsmith has no {name} for {self.name}")
        return pkgutil.resolve_name(path)


REGISTERED: dict[str, Operator] = {}


def register(operator: Operator) -> None:
    REGISTERED[operator.name] = operator


@functools.cache
def operators() -> Mapping[str, Operator]:
    for folder in pkgutil.iter_modules(importlib.import_module("gemmsmith.ops").__path__):
        importlib.import_module(f"gemmsmith.ops.{folder.name}.operator")
    return REGISTERED


def operator_named(name: str) -> Operator:
    if name not in operators():
        raise InputError(f"this gemmsmith has no operator {name[:40]!r}: upgrade gemmsmith")
    return operators()[name]


def arithmetic_name(arithmetic: str, precision: str) -> str:
    """At a lower precision, float32 operands go by its name."""
    operands, to, result = arithmetic.partition(" to ")
    return arithmetic if precision == "full" else operands.replace("float32", precision) + to + result


def axes_in(dynamic: str | None) -> list[str]:
    """The sizes that a text such as "batch,n" names."""
    return [axis.strip() for axis in dynamic.split(",")] if dynamic else []


def derived(method: Callable[[Any], Value]) -> Value:
    """A cached_property that mypy lets stand for an attribute."""
    return cast(Value, functools.cached_property(method))


class Work:
    """A subclass gives each bare name here and below as a field, a class attribute or a `derived` method."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    op: str  # the operator's name. It must be a field, so that it is stored, unless that is DEFAULT_OPERATOR
    dtype: str
    precision: str  # "full" or "tf32": what torch is set to when it is timed

    @property
    def arithmetic(self) -> str:
        """All of its dtypes, in words."""
        return self.dtype

    def check_device(self, device: Device) -> None:
        if device.kind == "cpu" and (self.arithmetic not in ("float32", "complex64") or self.precision != "full"):
            asked = arithmetic_name(self.arithmetic, self.precision)
            raise InputError(f"the CPU target does float32 at full precision only, real or complex, not {asked}")
        if device.kind == "cuda" and device.capability < 75:
            raise InputError(f"{device.name} is {device.arch}, and the kernels need sm_75 or later")


class BaseSpec(Work, ABC):
    """What one kernel computes. Families and templates read this, and nothing else."""

    shape: Shape  # its typical call, at which it is timed
    flops: int  # of that call
    traffic_bytes: int  # each input read once and each output written once
    any_shape: bool = False  # it is a library's
    ranges: tuple[str, ...] = ()  # the measures along which a winner is also timed, and then used
    passes: int = 1  # tensor-core products a term
    element_bytes: int = 4
    obstacle: str | None = None  # why `use` can never run it
    group: int | None = None  # `use` offers it only to calls of this group. None is for all
    variants: Sequence[Hashable] = (None,)  # the builds of its source that a library times and `gemmsmith build` makes
    built_ahead: bool = True  # `use` makes a winner's when it starts, and not each when it is first needed

    @abstractmethod
    def at(self, shape: Shape) -> Self:
        """The same kernel, with `shape` as its typical call."""

    def takes(self, shape: Shape) -> bool:
        return self.any_shape or bool(shape == self.shape)

    def computes(self, call: Any, shape: Shape) -> bool:
        """Whether it is the kernel that this call of the same operator needs for one of its shapes."""
        return call.dtype == self.dtype and self.takes(shape)

    def variant(self, shape: Shape) -> Hashable:
        """Which build of its source this shape needs."""
        return None

    def build(self, code: str, variant: Any) -> str:
        """What is compiled for a variant: usually `code` behind a few #defines."""
        return code

    @property
    def title(self) -> str:
        """What tells it from the other kernels of its folder."""
        return str(self)

    @property
    def real(self) -> Self:
        """The spec that families and templates get, if the kernel computes this one by way of another."""
        return self

    def template_values(self, config: Config, device: Device) -> dict[str, object]:
        """For a family's template, beside `spec`, `config`, `device` and `command`."""
        return {}

    def general(self, device: Device) -> "tuple[BaseSpec, Config] | None":
        """The untuned kernel that a folder with this forward kernel saves as `general`, for all other calls."""
        return None

    def stands_for(self, other: Any) -> bool:
        """Whether tuning `other` would repeat this, but for the sizes in `ranges`."""
        return bool(self == other)

    def distance(self, other: Any) -> float:
        """In doublings of a size. The winners of near specs are the first guesses of a search."""
        return 0.0 if self == other else math.inf

    def spell(self, shape: Shape) -> str:
        return str(shape)

    def config(self, family: str, knobs: Mapping[str, int]) -> Config:
        return operator_named(self.op).families[family](**knobs)


class BaseProblem(Work, ABC):
    """What a user asks to tune, and a folder holds."""

    roles: ClassVar[tuple[str, ...]]  # its kernels: "forward", and then those of the backward pass
    function: str  # what its module exports
    untuned: tuple[str, ...] = ()  # the other kernels at the top of its folder, such as "general"
    dynamic: str | None = None  # the sizes that its kernels take at run time, such as "m" or "batch,n"
    remarks: str = ""  # follow its dtype in the report

    @abstractmethod
    def spec(self, role: str) -> BaseSpec: ...

    @abstractmethod
    def arguments(self) -> list[str]:
        """The words after `gemmsmith tune` that name it."""

    @abstractmethod
    def default_name(self, arch: str) -> str: ...

    def arguments_beside_file(self) -> list[str]:
        """Those that a problem file leaves open."""
        return []

    def tuned_roles(self, backward: bool) -> tuple[str, ...]:
        return self.roles if backward else self.roles[:1]

    def untuned_spec(self, name: str) -> BaseSpec:
        """Of a kernel in its folder that is no winner, by its path without the suffix."""
        return self.spec("forward")


class BaseCall(Work, ABC):
    """A call of one of torch's operators, as it is counted under `use` and stored in a workload."""

    device: str  # cuda or cpu
    obstacle: str | None  # why no kernel could take it
    flops: int
    shapes: tuple[Shape, ...]  # one for each kernel that it takes, in order
    group: int | None = None  # see BaseSpec
    backward: bool = False  # it takes a problem's kernels for the backward pass
    decomposed: bool = False  # torch computes it by other calls, which are counted too
    plural: ClassVar[str] = "products"  # what such calls are to a user
    exact: ClassVar[tuple[str, ...]] = ()  # the sizes that stats may not round

    @abstractmethod
    def problem(self, dynamic: str | None = None) -> BaseProblem:
        """The one that would serve it. `dynamic` is from `tuned_with`."""

    @property
    def tuning_obstacle(self) -> str | None:
        """Why no winner could take it, though a library may."""
        return self.obstacle

    @property
    def forward(self) -> "BaseCall":
        """The call whose backward pass it is, if the two should count as one size of a job."""
        return self

    def tuned_with(self) -> tuple[str | None, Hashable]:
        """Recorded calls with the same answer may share a folder, which takes that size at run time if it differs.

        Where it names several, the batch first, serving/workload.py divides the calls by those that differ.
        """
        return None, self if self.obstacle else self.problem()

    def check(self) -> None:
        """Raises InputError for a stored one that `record` could not have written."""
        check_choice("device", self.device, ("cuda", "cpu"))
        if not self.obstacle:
            self.problem()

    def extra_cost(self, spec: BaseSpec, device: Device, ratio: float) -> float | str:
        """Microseconds of other work around kernels that are `ratio` times as fast as torch, or why it is too much."""
        return 0.0


def ranked_configs(spec: BaseSpec, device: Device, family: str | None = None) -> dict[Config, float]:
    """Every legal config with its estimate, the cost model's best first."""
    families = operator_named(spec.op).families
    if family is not None:
        check_choice("family", family, families)
    estimates = {
        config: config.estimate_us(spec.real, device)
        for name, member in families.items()
        if family in (None, name)
        for config in member.legal(spec.real, device)
    }
    if not estimates:
        kind = arithmetic_name(spec.arithmetic, spec.precision)
        raise InputError(f"no {family or device.kind} kernel can run {spec} in {kind} on {device.name}")
    return dict(sorted(estimates.items(), key=lambda item: (item[1], item[0].off_defaults)))


def on_tensor_cores(spec: BaseSpec, family: str) -> bool:
    """Of a family that may be gone by now."""
    return getattr(operator_named(spec.op).families.get(family), "tensor_cores", False)
