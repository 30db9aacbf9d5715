"""What one product's kernel computes."""

import math
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

from gemmsmith.ops.matmul.epilogue import Epilogue
from gemmsmith.ops.matmul.runtime.selector import Kernel, Shape, Strides
from gemmsmith.ops.matmul.runtime.shapes import spell
from gemmsmith.protocol.config import Config
from gemmsmith.protocol.operator import BaseSpec, axes_in, derived
from gemmsmith.runtime.regions import MAX_SIZE
from gemmsmith.targets.device import Device

ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "complex64": 8}
PRECISIONS = ("full", "tf32")
STRUCTURES = ("full", "symmetric", "upper", "lower")
AXES = ("batch", "m", "n", "k")
LAYOUTS = ((False, False), (False, True), (True, False), (True, True))  # transpose_a and transpose_b


@dataclass(frozen=True)
class Size:
    """Speed is judged at `typical`. Accuracy must hold from `lo` to `hi`."""

    lo: int
    hi: int
    typical: int

    @property
    def fixed(self) -> bool:
        return self.lo == self.hi


def Fixed(size: int) -> Size:
    return Size(size, size, size)


def Range(lo: int = 1, hi: int = MAX_SIZE, *, typical: int) -> Size:
    return Size(lo, hi, typical)


def tile_count(shape: Shape, rows: int, columns: int) -> int:
    return shape.batch * -(-shape.m // rows) * -(-shape.n // columns)


@dataclass(frozen=True)
class Operand:
    format: str = "float32"  # a key of ELEMENT_BYTES
    transposed: bool | None = False  # A is stored (k, m), or B (n, k). None: either way, with a build for each
    shared: bool = False  # one matrix serves the whole batch
    strides: Strides = "dense"


@dataclass(frozen=True)
class Result:
    format: str = "float32"
    structure: str = "full"  # which of its entries are multiplied: one of STRUCTURES

    @property
    def triangular(self) -> bool:
        return self.structure in ("upper", "lower")


@dataclass(frozen=True)
class KernelSpec(BaseSpec):
    """`batch` products of (m, k) @ (k, n), written densely, row by row."""

    batch: Size
    m: Size
    n: Size
    k: Size
    a: Operand = Operand()
    b: Operand = Operand()
    result: Result = Result()
    precision: str = "full"
    epilogue: Epilogue = field(default_factory=Epilogue)
    embedded: bool = False  # it is a complex product's `real`

    op = "matmul"
    variants = LAYOUTS

    @classmethod
    def of(
        cls,
        m: int,
        n: int,
        k: int,
        batch: int = 1,
        transpose_a: bool = False,
        transpose_b: bool = False,
        shared_a: bool = False,
        shared_b: bool = False,
        dtype: str = "float32",
        precision: str = "full",
        dynamic: str | None = None,
        bias: bool = False,
        activation: str | None = None,
        structure: str = "full",
        dtype_b: str | None = None,
        out_dtype: str | None = None,
    ) -> "KernelSpec":
        """A spec for dense operands. B and C default to A's `dtype`. The sizes that `dynamic` names are ranges."""
        given, ranges = zip(AXES, (batch, m, n, k), strict=True), axes_in(dynamic)
        sizes = {axis: Range(typical=size) if axis in ranges else Fixed(size) for axis, size in given}
        a, b = Operand(dtype, transpose_a, shared_a), Operand(dtype_b or dtype, transpose_b, shared_b)
        result, epilogue = Result(out_dtype or dtype, structure), Epilogue(bias, activation)
        return cls(sizes["batch"], sizes["m"], sizes["n"], sizes["k"], a, b, result, precision, epilogue)

    @classmethod
    def for_any_shape(
        cls, dtype: str, precision: str, epilogue: Epilogue, dtype_b: str | None = None, out_dtype: str | None = None
    ) -> "KernelSpec":
        """Tensor cores read two 16-bit operands where they lie, which takes aligned rows."""
        formats, size = (dtype, dtype_b or dtype), Range(typical=1024)
        a, b = (Operand(one, None, strides="any" if is_scaled(*formats) else "aligned") for one in formats)
        return cls(Range(typical=1), size, size, size, a, b, Result(out_dtype or dtype), precision, epilogue)

    def __hash__(self) -> int:
        return hash(self.shape)  # the cost model asks very often

    @derived
    def shape(self) -> Shape:
        """The typical call."""
        batch, m, n, k = (size.typical for size in (self.batch, self.m, self.n, self.k))
        return Shape(batch, m, n, k, bool(self.a.transposed), bool(self.b.transposed), self.a.shared, self.b.shared)

    @derived
    def ranges(self) -> tuple[str, ...]:
        """The axes whose sizes are given at run time."""
        return tuple(axis for axis in AXES if not getattr(self, axis).fixed)

    @derived
    def any_shape(self) -> bool:
        """A winner may take every size at run time too, but it reads one dense layout."""
        return self.ranges == AXES and self.a.strides != "dense"

    @property
    def takes_extras(self) -> bool:
        """Whether a call may also give alpha, an addend, ReLU or GELU, and strides for C. A library's kernels do."""
        return self.any_shape and self.epilogue == Epilogue(bias=True) and not self.real.embedded

    @derived
    def dtype(self) -> str:
        """A's format, and unless the spec is mixed also B's and C's."""
        return self.a.format

    @property
    def formats(self) -> tuple[str, str, str]:
        return self.a.format, self.b.format, self.result.format

    @property
    def mixed(self) -> bool:
        return len(set(self.formats)) > 1

    @property
    def arithmetic(self) -> str:
        return spell_formats(*self.formats)

    @cached_property
    def real(self) -> "KernelSpec":
        """The product that a kernel multiplies, and so the spec that families take. Only a complex one differs.

        A and C are read as pairs of floats, and each entry x + iy of B as the 2 x 2 matrix [[x, y], [-y, x]].
        """
        if self.dtype != "complex64":
            return self
        n, k = (Size(2 * size.lo, 2 * size.hi, 2 * size.typical) for size in (self.n, self.k))
        a, b = replace(self.a, format="float32"), replace(self.b, format="float32")
        return replace(self, n=n, k=k, a=a, b=b, result=replace(self.result, format="float32"), embedded=True)

    @derived
    def element_bytes(self) -> int:
        """Of the widest format."""
        return max(ELEMENT_BYTES[one] for one in self.formats)

    @cached_property
    def scaled(self) -> bool:
        """Whether values must be scaled into FP16's range before tensor cores can take them."""
        return is_scaled(self.a.format, self.b.format)

    def halves(self, operand: Operand) -> int:
        """How many 16-bit numbers stand for one of its values. Full float32 is split into hi and lo."""
        return 2 if is_scaled(operand.format) and self.precision == "full" else 1

    @derived
    def passes(self) -> int:
        """Tensor-core products a term: hi*hi, and each lo times the other operand's hi."""
        return self.halves(self.a) + self.halves(self.b) - 1

    @derived
    def flops(self) -> int:
        return 2 * self.real.tiles(1, 1) * self.real.shape.k

    def tiles(self, rows: int, columns: int) -> int:
        """How many of this size are multiplied in the typical call."""
        shape = self.shape
        if self.result.structure == "full":
            return tile_count(shape, rows, columns)
        down, across = -(-shape.m // rows), -(-shape.n // columns)
        crossing = range(0, min(shape.m, shape.n), rows)  # the first rows of those that meet the diagonal
        if self.result.structure == "upper":
            return shape.batch * sum(across - top // columns for top in crossing)
        near = sum(min(across, -(-min(top + rows, shape.m) // columns)) for top in crossing)
        return shape.batch * (near + (down - len(crossing)) * across)

    @derived
    def traffic_bytes(self) -> int:
        """Each input read once and each output written once."""
        counts = self.shape.a_elements, self.shape.b_elements >> self.embedded, self.shape.outputs
        return sum(count * ELEMENT_BYTES[one] for count, one in zip(counts, self.formats, strict=True))

    def at(self, shape: Shape) -> "KernelSpec":
        """The same kernel, with `shape` as its typical call."""
        sizes = {axis: replace(getattr(self, axis), typical=getattr(shape, axis)) for axis in self.ranges}
        a = replace(self.a, transposed=shape.transpose_a, shared=shape.shared_a)
        return replace(self, a=a, b=replace(self.b, transposed=shape.transpose_b, shared=shape.shared_b), **sizes)

    def kernel(self, code: str) -> Kernel:
        """What the runtime needs to know of `code`, which computes this."""
        batch, m, n, k = (size.lo if size.fixed else None for size in (self.batch, self.m, self.n, self.k))
        a, b = self.a, self.b
        shared_a, shared_b = (None, None) if self.any_shape else (a.shared, b.shared)
        kernel = Kernel(code, self.dtype, batch, m, n, k, a.transposed, b.transposed, shared_a, shared_b, a.strides)
        return kernel._replace(dtype_b=b.format, out_dtype=self.result.format) if self.mixed else kernel

    def variant(self, shape: Shape) -> tuple[bool, bool]:
        return shape.transpose_a, shape.transpose_b

    def build(self, code: str, variant: tuple[bool, bool]) -> str:
        return Kernel(code).laid_out(*variant).source if self.any_shape else code

    def general(self, device: Device) -> tuple["KernelSpec", Config]:
        """The portable family's defaults."""
        return general_spec(self), self.config("cpu" if device.kind == "cpu" else "simt", {})

    @derived
    def obstacle(self) -> str | None:
        return "torch has no operator in these formats: only its module runs it" if self.mixed and self.scaled else None

    @derived
    def group(self) -> int | None:
        return self.n.lo if self.n.fixed else None

    def computes(self, call: Any, shape: Shape) -> bool:
        if self.result.triangular or (self.result.structure == "symmetric" and not call.symmetric):
            return False
        if self.formats != call.formats or self.epilogue.graph:
            return False
        if self.any_shape:
            return self.epilogue.bias or not call.bias
        return (
            self.kernel("").computes(shape, call.formats)
            # A single line is the same memory in both layouts.
            and (self.a.transposed == call.transpose_a or 1 in (call.m, call.k))
            and (self.b.transposed == call.transpose_b or 1 in (call.k, call.n))
            and self.epilogue.bias == call.bias
        )

    def stands_for(self, other: "KernelSpec") -> bool:
        kinds = {(spec.formats, spec.precision, spec.epilogue, spec.result) for spec in (self, other)}
        resized = other.shape._replace(**{axis: getattr(self.shape, axis) for axis in self.ranges})
        return len(kinds) == 1 and resized == self.shape and {*other.ranges} <= {*self.ranges}

    def distance(self, other: "KernelSpec") -> float:
        """An operand in another layout counts as one doubling."""
        if (self.formats, self.precision) != (other.formats, other.precision):
            return math.inf
        doublings = sum(abs(math.log2(getattr(self.shape, axis) / getattr(other.shape, axis))) for axis in AXES)
        return doublings + (self.a.transposed != other.a.transposed) + (self.b.transposed != other.b.transposed)

    def template_values(self, config: Config, device: Device) -> dict[str, object]:
        """The sizes and strides as C++ constants. kAny stands for one that the call gives."""
        at_run_time, shape, a, b = config.run_time_axes(self.real, device), self.shape, self.a.strides, self.b.strides

        def stride(*axes: str, strides: Strides = "dense") -> int | str:
            known = strides == "dense" and not set(axes) & set(self.ranges)
            return math.prod(getattr(shape, axis) for axis in axes) << self.real.embedded if known else "kAny"

        def step(shared: bool, *axes: str, strides: Strides = "dense") -> int | str:
            several = self.batch.hi > 1 and not shared
            return stride(*axes, strides=strides) if several or self.any_shape else 0

        return {
            "asked": self,
            "sizes": {f"k{x.capitalize()}": "kAny" if x in at_run_time else getattr(self.real.shape, x) for x in AXES},
            "row_strides": {
                "kLda": stride("m" if shape.transpose_a else "k", strides=a),
                "kLdb": stride("k" if shape.transpose_b else "n", strides=b),
                "kLdc": stride("n"),
            },
            "matrix_strides": {
                "kAStep": step(shape.shared_a, "m", "k", strides=a),
                "kBStep": step(shape.shared_b, "k", "n", strides=b),
                "kCStep": step(False, "m", "n"),
            },
        }

    def swapped(self) -> "KernelSpec":
        """B.T @ A.T, from the same memory."""
        return replace(self, m=self.n, n=self.m, a=transpose(self.b), b=transpose(self.a))

    def gradient(self, operand: str) -> "KernelSpec":
        """grad @ B.T for "a", and A.T @ grad for "b"."""
        bare, grad = replace(self, epilogue=Epilogue()), Operand(self.result.format)
        if operand == "a":
            return replace(bare, n=self.k, k=self.n, a=grad, b=transpose(self.b), result=Result(self.a.format))
        return replace(bare, m=self.k, k=self.m, a=transpose(self.a), b=grad, result=Result(self.b.format))

    def spell(self, shape: Shape) -> str:
        return spell_product(shape)

    def __str__(self) -> str:
        return "A @ B of any shape" if self.any_shape else spell_product(self.shape)


def spell_product(shape: Shape) -> str:
    def operand(count: int, rows: int, columns: int, transposed: bool) -> str:
        stored = spell([count] * (count > 1) + ([columns, rows] if transposed else [rows, columns]))
        return f"({stored}).T" if transposed else stored

    a = operand(shape.a_count, shape.m, shape.k, shape.transpose_a)
    return f"{a} @ {operand(shape.b_count, shape.k, shape.n, shape.transpose_b)}"


@cache
def is_scaled(*formats: str) -> bool:
    return any(ELEMENT_BYTES[one] > 2 for one in formats)


def spell_formats(a: str, b: str, result: str) -> str:
    operands = a if a == b else f"{a} x {b}"
    return operands if a == b == result else f"{operands} to {result}"


def transpose(operand: Operand) -> Operand:
    return operand if operand.transposed is None else replace(operand, transposed=not operand.transposed)


def general_spec(forward: KernelSpec) -> KernelSpec:
    """For all other sizes, layouts and GPUs. It works in float32, which holds every real dtype's values."""
    return KernelSpec.for_any_shape(forward.dtype if forward.real.embedded else "float32", "full", forward.epilogue)


def carried_specs(forward: KernelSpec) -> dict[str, KernelSpec]:
    """By the first word of their kernels' names. float32 holds the values of all three roles of a mixed product."""
    a, b, result = forward.formats
    own = KernelSpec.for_any_shape(a, forward.precision, forward.epilogue, b, result)
    if not forward.mixed:
        return {"any": own}
    common = {"any": KernelSpec.for_any_shape("float32", forward.precision, forward.epilogue)}
    return common if forward.scaled else {"mixed": own} | common
