"""What one kernel computes. Families, templates, checks and dispatch all read this, and nothing else."""

from dataclasses import dataclass, field, replace
from functools import cache, cached_property

from gemmsmith.ops.matmul.epilogue import Epilogue
from gemmsmith.ops.matmul.runtime.selector import Kernel, Shape, Strides
from gemmsmith.ops.matmul.runtime.shapes import MAX_SIZE, spell

ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "complex64": 8}
PRECISIONS = ("full", "tf32")
STRUCTURES = ("full", "symmetric", "upper", "lower")
AXES = ("batch", "m", "n", "k")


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
class KernelSpec:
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
        """A spec for dense operands. B and C default to A's `dtype`. The size that `dynamic` names is a range."""
        given = zip(AXES, (batch, m, n, k), strict=True)
        sizes = {axis: Range(typical=size) if axis == dynamic else Fixed(size) for axis, size in given}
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

    @cached_property
    def shape(self) -> Shape:
        """The typical call."""
        batch, m, n, k = (size.typical for size in (self.batch, self.m, self.n, self.k))
        return Shape(batch, m, n, k, bool(self.a.transposed), bool(self.b.transposed), self.a.shared, self.b.shared)

    @cached_property
    def ranges(self) -> tuple[str, ...]:
        """The axes whose sizes are given at run time."""
        return tuple(axis for axis in AXES if not getattr(self, axis).fixed)

    @cached_property
    def any_shape(self) -> bool:
        return self.ranges == AXES

    @property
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

    @cached_property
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

    @cached_property
    def passes(self) -> int:
        """Tensor-core products a term: hi*hi, and each lo times the other operand's hi."""
        return self.halves(self.a) + self.halves(self.b) - 1

    @property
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

    @cached_property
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
        shared_a, shared_b = (a.shared, b.shared) if self.batch.fixed else (None, None)
        kernel = Kernel(code, self.dtype, batch, m, n, k, a.transposed, b.transposed, shared_a, shared_b, a.strides)
        return kernel._replace(dtype_b=b.format, out_dtype=self.result.format) if self.mixed else kernel

    def swapped(self) -> "KernelSpec":
        """B.T @ A.T, from the same memory."""
        return replace(self, m=self.n, n=self.m, a=transpose(self.b), b=transpose(self.a))

    def gradient(self, operand: str) -> "KernelSpec":
        """grad @ B.T for "a", and A.T @ grad for "b"."""
        bare, grad = replace(self, epilogue=Epilogue()), Operand(self.result.format)
        if operand == "a":
            return replace(bare, n=self.k, k=self.n, a=grad, b=transpose(self.b), result=Result(self.a.format))
        return replace(bare, m=self.k, k=self.m, a=transpose(self.a), b=grad, result=Result(self.b.format))

    def __str__(self) -> str:
        def operand(count: int, rows: int, columns: int, transposed: bool) -> str:
            stored = spell([count] * (count > 1) + ([columns, rows] if transposed else [rows, columns]))
            return f"({stored}).T" if transposed else stored

        if self.any_shape:
            return "A @ B of any shape"
        shape = self.shape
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
