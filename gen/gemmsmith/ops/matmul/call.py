"""A product as torch's kernel receives it, and what the work around one of ours would cost."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from gemmsmith.errors import check_choice
from gemmsmith.ops.matmul.problem import Problem, as_used, stays_square
from gemmsmith.ops.matmul.runtime.selector import Formats, Shape
from gemmsmith.ops.matmul.spec import AXES, ELEMENT_BYTES, KernelSpec, is_scaled, spell_formats, spell_product
from gemmsmith.protocol.operator import BaseCall, BaseSpec, arithmetic_name, derived
from gemmsmith.targets.device import Device

OPERATORS = ("mm", "addmm", "bmm")

SCALED_OR_ADDED = "addmm with a scale or a whole matrix to add"
ACTIVATED = "addmm with an activation, which would take a further pass"
PADDED_OUT = "out= is padded or unaligned"
STRIDED, UNALIGNED = "an operand is strided or broadcast", "an operand is not aligned to 16 bytes"

LAZY_SIGN = "an operand is lazily negated or conjugated"

PASS_US = 6.0  # what a further operator of torch's costs the host
LEAST_WORK_FOR_A_PASS = 1 << 22  # multiply-adds. On no device does a smaller product gain what a further pass costs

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
    obstacle: str | None = None  # why no kernel could take it
    addend: bool = False  # something other than a bias row is added
    scaled: bool = False  # alpha is not 1
    padded: bool = False  # an operand has gaps between its rows or matrices, or one matrix for the whole batch
    via: str = ""  # the operator that was called, if it is none of the three
    out_dtype: str | None = None  # if it is not the operands'
    symmetric: bool = False  # B is the transpose of A's own memory, and a kernel can make use of that
    unaligned: tuple[str, ...] = ()  # those of "a", "b" and "bias" that start where no kernel can read them
    padded_out: bool = False  # out= has gaps between its rows or matrices, or does not start on 16 bytes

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

    @property
    def tuning_obstacle(self) -> str | None:
        """A winner writes a dense result, and the rest takes further passes. They would round 16 bits twice."""
        small = self.batch * self.m * self.n * self.k < LEAST_WORK_FOR_A_PASS
        if self.obstacle or self.padded_out:
            return self.obstacle or PADDED_OUT
        if (self.addend or self.scaled) and (small or not is_scaled(self.dtype)):
            return SCALED_OR_ADDED
        return ACTIVATED if self.activated and (small or self.dtype != "float32") else None

    @property
    def suits_extras(self) -> bool:
        """Whether a kernel that takes extras should do them. Only a mirror keeps float32 x @ x.T exactly symmetric,
        and an addend must come after that."""
        return not (self.symmetric and self.addend and is_scaled(self.dtype))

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
        if self.tuning_obstacle:
            return None, replace(product, obstacle=self.tuning_obstacle)
        if product.batch > 1:
            return ",".join(AXES), replace(product, batch=0, m=0, n=0, k=0)
        if product.operator == "bmm":  # of one matrix
            product = replace(product, operator="mm")
        return ("k", replace(product, k=0)) if product.transpose_a else ("m", replace(product, m=0))

    def check(self) -> None:
        check_choice("operator", self.operator, OPERATORS)
        super().check()

    def extra_cost(self, spec: BaseSpec, device: Device, ratio: float) -> float | str:
        """A recording does not say which operand is padded, so both count."""
        elements = {"a": self.shape.a_elements, "b": self.shape.b_elements, "bias": self.n}
        causes = dict.fromkeys(("a", "b") * self.padded, STRIDED) | dict.fromkeys(self.unaligned, UNALIGNED)
        copies = [Copy(count, causes[name]) for name, count in elements.items() if name in causes]
        return self.cost_around(device, ratio, copies, cast(KernelSpec, spec).takes_extras and self.suits_extras)

    def cost_around(self, device: Device, ratio: float, copies: Sequence[Copy], in_kernel: bool) -> float | str:
        """Of copies before the kernel, and of passes after it unless all is done in it. They must leave a sure gain."""
        if not in_kernel and self.tuning_obstacle:
            return self.tuning_obstacle
        in_place, adding = (0, 0) if in_kernel else (self.scaled + self.activated, self.addend)
        moved = 2 * sum(copy.elements for copy in copies) + (2 * in_place + 3 * adding) * self.shape.outputs
        cost_us = (len(copies) + in_place + adding) * PASS_US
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
        return text + ", to a padded out" * self.padded_out + f", by {self.via}" * bool(self.via)
