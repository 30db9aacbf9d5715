"""workload.json: the products that a program ran, and the problems that they pose."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from gemmsmith.artifact.records import read_versioned
from gemmsmith.errors import InputError
from gemmsmith.ops.matmul.problem import Problem, arithmetic_name, as_used, check_choice
from gemmsmith.ops.matmul.runtime.selector import Formats, Shape
from gemmsmith.ops.matmul.spec import KernelSpec, spell_formats

FORMAT = 3
MOST_BYTES = 64 << 20
OPERATORS = ("mm", "addmm", "bmm")
SCALED_OR_ADDED = "addmm with a scale or a whole matrix to add"
NO_KERNELS = "no kernels for this dtype or precision"


@dataclass(frozen=True)
class Signature:
    """A product as torch's kernel receives it."""

    operator: str  # what a kernel has to be: mm, bmm, or addmm where it adds a bias row
    device: str  # cuda or cpu
    dtype: str
    precision: str
    batch: int
    m: int
    n: int
    k: int
    transpose_a: bool
    transpose_b: bool
    obstacle: str | None = None  # why no winner could take it
    addend: bool = False  # something other than a bias row is added
    scaled: bool = False  # alpha is not 1
    padded: bool = False  # an operand has gaps between its rows or matrices, or one matrix for the whole batch
    via: str = ""  # the operator that was called, if it is none of the three
    out_dtype: str | None = None  # if it is not the operands'
    symmetric: bool = False  # B is the transpose of A's own memory, and a kernel can make use of that
    unaligned: tuple[str, ...] = ()  # those of "a", "b" and "bias" that start where no kernel can read them

    @property
    def formats(self) -> Formats:
        return self.dtype, self.dtype, self.out_dtype or self.dtype

    @property
    def bias(self) -> bool:
        return self.operator == "addmm"

    @property
    def flops(self) -> int:
        return (8 if self.dtype.startswith("complex") else 2) * self.batch * self.m * self.n * self.k

    @property
    def shape(self) -> Shape:
        return Shape(self.batch, self.m, self.n, self.k, self.transpose_a, self.transpose_b)

    def problem(self, dynamic: str | None = None) -> Problem:
        stack = (self.batch,) * (self.batch != 1)
        return Problem(
            a=as_used((*stack, self.m, self.k), self.transpose_a),
            b=as_used((*stack, self.k, self.n), self.transpose_b),
            transpose_a=self.transpose_a,
            transpose_b=self.transpose_b,
            dtype=self.dtype,
            precision=self.precision,
            dynamic_rows=dynamic == "m",
            dynamic_inner=dynamic == "k",
            bias=self.bias,
            result="symmetric" if self.symmetric else "full",
            out_dtype=self.out_dtype,
        )

    def __str__(self) -> str:
        spec = KernelSpec.of(self.m, self.n, self.k, self.batch, self.transpose_a, self.transpose_b)
        kind = arithmetic_name(spell_formats(*self.formats), self.precision)
        text = f"{'alpha * ' * self.scaled}{spec}{' + bias' * self.bias}{' + addend' * self.addend} in {kind}"
        text += ", symmetric" * self.symmetric + ", padded" * self.padded + ", unaligned" * bool(self.unaligned)
        return text + f", by {self.via}" * bool(self.via)


@dataclass(frozen=True)
class Usage:
    product: Signature
    calls: int
    time_us: float  # of all calls together

    def __post_init__(self) -> None:
        if self.calls < 1 or self.time_us < 0:
            raise ValueError("calls must be positive, and time_us not negative")
        try:
            check_choice("operator", self.product.operator, OPERATORS)
            check_choice("device", self.product.device, ("cuda", "cpu"))
            if not self.product.obstacle:
                self.product.problem()
        except InputError as error:
            raise ValueError(f"{self.product}: {error}") from None


@dataclass(frozen=True)
class Workload:
    products: list[Usage]

    def __add__(self, other: "Workload") -> "Workload":
        """The costliest product first."""
        calls: Counter[Signature] = Counter()
        times_us: dict[Signature, float] = defaultdict(float)
        for usage in self.products + other.products:
            calls[usage.product] += usage.calls
            times_us[usage.product] += usage.time_us
        usages = (Usage(product, count, round(times_us[product], 1)) for product, count in calls.items())
        return Workload(sorted(usages, key=lambda usage: -usage.time_us))


def read_workload(path: Path) -> Workload:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB")
    return read_versioned(path, Workload, FORMAT, "not a workload that `gemmsmith record` wrote")


def grouped(usages: list[Usage]) -> list[tuple[str | None, list[Usage]]]:
    """Products that one problem serves, the one with the most work first, and the size that it takes at run time.

    Those that differ only in their rows belong together. So do weight gradients, in which the rows have become k.
    """
    groups: dict[tuple[str | None, Signature], list[Usage]] = defaultdict(list)
    for usage in sorted(usages, key=lambda usage: -usage.calls * usage.product.m * usage.product.k):
        product = replace(usage.product, addend=False, scaled=False, padded=False, via="", unaligned=())  # same kernel
        if product.batch > 1 or product.obstacle:
            groups[None, product].append(usage)
            continue
        if product.operator == "bmm":  # of one matrix
            product = replace(product, operator="mm")
        groups[("k", replace(product, k=0)) if product.transpose_a else ("m", replace(product, m=0))].append(usage)
    return [(axis if sizes_in(members) > 1 else None, members) for (axis, _), members in groups.items()]


def sizes_in(usages: list[Usage]) -> int:
    return len({(usage.product.m, usage.product.k) for usage in usages})
