"""What one kernel computes. Families, templates, checks and dispatch all read this, and nothing else."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from gemmsmith.runtime.selector import Kernel, Shape, Strides
from gemmsmith.runtime.shapes import MAX_SIZE, spell
from gemmsmith.spec.epilogue import Epilogue

ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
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
    ) -> "KernelSpec":
        """A spec for dense operands of one format. The size that `dynamic` names is a range."""
        given = zip(AXES, (batch, m, n, k), strict=True)
        sizes = {axis: Range(typical=size) if axis == dynamic else Fixed(size) for axis, size in given}
        a, b = Operand(dtype, transpose_a, shared_a), Operand(dtype, transpose_b, shared_b)
        return cls(
            a=a, b=b, result=Result(dtype, structure), precision=precision, epilogue=Epilogue(bias, activation), **sizes
        )

    @classmethod
    def for_any_shape(cls, dtype: str, precision: str, epilogue: Epilogue) -> "KernelSpec":
        """Tensor cores read 16-bit operands where they lie, which takes aligned rows."""
        operand, size = Operand(dtype, None, strides="any" if dtype == "float32" else "aligned"), Range(typical=1024)
        return cls(Range(typical=1), size, size, size, operand, operand, Result(dtype), precision, epilogue)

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
        return self.a.format

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.dtype]

    @property
    def scaled(self) -> bool:
        """Whether values must be scaled into FP16's range before tensor cores can take them."""
        return self.dtype == "float32"

    @property
    def passes(self) -> int:
        """Tensor-core products a term. Full float32 is split in two halves: hi*hi + hi*lo + lo*hi."""
        return 3 if self.scaled and self.precision == "full" else 1

    @property
    def flops(self) -> int:
        return 2 * self.tiles(1, 1) * self.shape.k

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

    @property
    def traffic_bytes(self) -> int:
        """Each input read once and each output written once."""
        return (self.shape.a_elements + self.shape.b_elements + self.shape.outputs) * self.element_bytes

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
        return Kernel(code, self.dtype, batch, m, n, k, a.transposed, b.transposed, shared_a, shared_b, a.strides)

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


def transpose(operand: Operand) -> Operand:
    return operand if operand.transposed is None else replace(operand, transposed=not operand.transposed)
