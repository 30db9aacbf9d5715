"""A product as torch's kernel receives it, and what the work around one of ours would cost."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gemmsmith.errors import check_choice
from gemmsmith.ops.matmul.problem import Problem, as_used, stays_square
from gemmsmith.ops.matmul.runtime.selector import Formats, Shape
from gemmsmith.ops.matmul.spec import AXES, ELEMENT_BYTES, is_scaled, spell_formats, spell_product
from gemmsmith.protocol.operator import BaseCall, arithmetic_name, derived
from gemmsmith.targets.device import Device

OPERATORS = ("mm", "addmm", "bmm")

SCALED_OR_ADDED = "addmm with a scale or a whole matrix to add"
ACTIVATED = "addmm with an activation, which would take a further pass"
STRIDED, UNALIGNED = "an operand is strided or broadcast", "an operand is not aligned to 16 bytes"

LAZY_SIGN = "an operand is lazily negated or conjugated"

PASS_US = 6.0  # what a further operator of torch's costs the host

SURE = 1.5  # a gain is sure if it is this many times the estimated cost


class Copy(NamedTuple):
    """Of an operand that torch reads in place, and a kernel cannot."""

    elements: int
    cause: str


@dataclass(frozen=True)
class Signature(BaseCall):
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

    op = "matmul"

    @property
    def formats(self) -> Formats:
        return self.dtype, self.dtype, self.out_dtype or self.dtype

    @property
    def bias(self) -> bool:
        return self.operator == "addmm"

    @property
    def activated(self) -> bool:
        """Whether ReLU or GELU follows. They cost the same, and the kernel is the same."""
        return self.via == "_addmm_activation"

    @derived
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
            dynamic=dynamic,
            bias=self.bias,
            result="symmetric" if self.symmetric and stays_square(dynamic) else "full",
            out_dtype=self.out_dtype,
        )

    @derived
    def shapes(self) -> tuple[Shape]:
        return (self.shape,)

    @derived
    def group(self) -> int:
        return self.n

    def tuned_with(self) -> tuple[str | None, "Signature"]:
        """Products that differ only in their rows belong together. So do weight gradients, where rows have become k.

        Batched ones mostly multiply two activations, of which any size may vary.
        """
        product = replace(self, addend=False, scaled=False, padded=False, via="", unaligned=())  # the same kernel
        if product.obstacle:
            return None, product
        if product.batch > 1:
            return ",".join(AXES), replace(product, batch=0, m=0, n=0, k=0)
        if product.operator == "bmm":  # of one matrix
            product = replace(product, operator="mm")
        return ("k", replace(product, k=0)) if product.transpose_a else ("m", replace(product, m=0))

    def check(self) -> None:
        check_choice("operator", self.operator, OPERATORS)
        super().check()

    def extra_cost(self, device: Device, ratio: float, copies: Sequence[Copy] | None = None) -> float | str:
        """Of copies before the kernel, and of the passes after it. They must leave a sure gain."""
        if copies is None:  # a recording does not say which operand is padded, so both count
            elements = {"a": self.shape.a_elements, "b": self.shape.b_elements, "bias": self.n}
            causes = dict.fromkeys(("a", "b") * self.padded, STRIDED) | dict.fromkeys(self.unaligned, UNALIGNED)
            copies = [Copy(count, causes[name]) for name, count in elements.items() if name in causes]
        in_place = self.scaled + self.activated
        moved = 2 * sum(copy.elements for copy in copies) + (2 * in_place + 3 * self.addend) * self.shape.outputs
        cost_us = (len(copies) + in_place + self.addend) * PASS_US
        cost_us += moved * ELEMENT_BYTES[self.dtype] / device.bytes_per_us
        on_tensor_cores = not is_scaled(self.dtype) or self.precision != "full"
        peak = device.tensor_flops_per_unit_us if on_tensor_cores else device.ffma_flops_per_unit_us
        gain_us = self.flops / (device.units * peak) * (1 - 1 / ratio)  # at least: torch is never that quick
        if not cost_us or gain_us > SURE * cost_us:
            return cost_us
        return max(copies).cause if copies else ACTIVATED if self.activated else SCALED_OR_ADDED

    def __str__(self) -> str:
        kind = arithmetic_name(spell_formats(*self.formats), self.precision)
        text = "alpha * " * self.scaled + spell_product(self.shape) + " + bias" * self.bias + " + addend" * self.addend
        text += f" in {kind}"
        text += ", symmetric" * self.symmetric + ", padded" * self.padded + ", unaligned" * bool(self.unaligned)
        return text + f", by {self.via}" * bool(self.via)
