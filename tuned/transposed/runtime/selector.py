"""Maps a call to a kernel, for modules, exports and `use` alike. It looks at sizes and strides alone."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from .regions import Region

# What a kernel takes from one stored row or matrix to the next: no gaps, any multiple of 16 bytes, or any stride.
Strides = Literal["dense", "aligned", "any"]
Formats = tuple[str, str, str]  # of A, B and the result


def row_stride(shape: Sequence[int], strides: Sequence[int], transposed: bool) -> int | None:
    """Elements from one stored row to the next, or None if the operand is not stored in such rows."""
    down, across = (-1, -2) if transposed else (-2, -1)
    if shape[across] > 1 and strides[across] != 1:
        return None
    return shape[across] if shape[down] <= 1 else strides[down] if strides[down] >= shape[across] else None


def lies_transposed(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """A vector fits both layouts, and counts as one stored row."""
    return row_stride(shape, strides, True) is not None and (shape[-1] == 1 or not row_stride(shape, strides, False))


class Shape(NamedTuple):
    """`batch` products of (m, k) @ (k, n). Its fields and properties are the measures that bound a region."""

    batch: int
    m: int
    n: int
    k: int
    transpose_a: bool = False
    transpose_b: bool = False
    shared_a: bool = False  # one matrix serves the whole batch
    shared_b: bool = False

    @classmethod
    def of(cls, a: Sequence[int], a_strides: Sequence[int], b: Sequence[int], b_strides: Sequence[int]) -> "Shape":
        """For two matrices, or two equal stacks."""
        batch = a[0] if len(a) == 3 else 1
        shared = (batch > 1 and not a_strides[0], batch > 1 and not b_strides[0])
        return cls(batch, a[-2], b[-1], a[-1], lies_transposed(a, a_strides), lies_transposed(b, b_strides), *shared)

    @property
    def a_count(self) -> int:
        return 1 if self.shared_a else self.batch

    @property
    def b_count(self) -> int:
        return 1 if self.shared_b else self.batch

    @property
    def a_elements(self) -> int:
        return self.a_count * self.m * self.k

    @property
    def b_elements(self) -> int:
        return self.b_count * self.k * self.n

    @property
    def outputs(self) -> int:
        return self.batch * self.m * self.n

    @property
    def work(self) -> int:
        """Multiply-adds."""
        return self.batch * self.m * self.n * self.k

    @property
    def narrow_side(self) -> int:
        return min(self.m, self.n)

    @property
    def wide_side(self) -> int:
        return max(self.m, self.n)

    @property
    def least_size(self) -> int:
        return min(self.m, self.n, self.k)

    @property
    def few_rows(self) -> bool:
        return self.m <= self.n

    @property
    def wide_along_k(self) -> bool:
        """Whether the operand that holds the wide side is stored along k."""
        return self.transpose_b if self.few_rows else not self.transpose_a

    @property
    def elements(self) -> int:
        return self.a_elements + self.b_elements + self.outputs

    @property
    def intensity(self) -> int:
        """Multiply-adds for sixteen elements that are read or written."""
        return 16 * self.work // max(self.elements, 1)

    @property
    def aligned(self) -> bool:
        """Whether all stored rows, C's too, are whole multiples of four elements."""
        return not ((self.m if self.transpose_a else self.k) | (self.k if self.transpose_b else 0) | self.n) % 4

    @property
    def wide_alignment(self) -> int:
        """The greatest of 1, 2, 4 and 8 that divides a stored row of the operand that holds the wide side."""
        return math.gcd(self.k if self.wide_along_k else self.wide_side, 8)

    @property
    def narrow_alignment(self) -> int:
        """The same for the other operand."""
        along_k = not self.transpose_a if self.few_rows else self.transpose_b
        return math.gcd(self.k if along_k else self.narrow_side, 8)

    @property
    def result_alignment(self) -> int:
        return math.gcd(self.n, 8)

    @property
    def alignment(self) -> int:
        """The least of the three, by which cuBLAS chooses its kernel."""
        return min(self.wide_alignment, self.narrow_alignment, self.result_alignment)

    @property
    def tiles(self) -> int:
        """Of 128 x 128 outputs. Their number says how well a GPU is filled."""
        return self.batch * -(-self.m // 128) * -(-self.n // 128)

    @property
    def tile_fill(self) -> int:
        """The percentage of those tiles that lies within C."""
        return 100 * self.outputs // max(128 * 128 * self.tiles, 1)


class Kernel(NamedTuple):
    """A self-contained source, and what it computes. None stands for "as the call says"."""

    source: str
    dtype: str = "float32"
    batch: int | None = None
    m: int | None = None
    n: int | None = None
    k: int | None = None
    transpose_a: bool | None = None
    transpose_b: bool | None = None
    shared_a: bool | None = None
    shared_b: bool | None = None
    strides: Strides = "dense"
    dtype_b: str | None = None  # with `out_dtype`, given only where the three differ; `dtype` is then A's
    out_dtype: str | None = None

    @property
    def formats(self) -> Formats:
        return self.dtype, self.dtype_b or self.dtype, self.out_dtype or self.dtype

    def computes(self, shape: Shape, dtype: str | Formats) -> bool:
        """Whether it can, if need be from copies of the operands in its own layout, or of real ones in float32."""
        asked = (dtype,) * 3 if isinstance(dtype, str) else dtype
        return (
            self.m in (shape.m, None)
            and self.k in (shape.k, None)
            and self.n in (shape.n, None)
            and self.batch in (shape.batch, None)
            and (self.formats == asked or (self.formats == ("float32",) * 3 and "complex64" not in asked))
            and (shape.shared_a or not self.shared_a)
            and (shape.shared_b or not self.shared_b)
        )

    def laid_out(self, transpose_a: bool, transpose_b: bool) -> "Kernel":
        """A source that leaves the layouts to its build gets these. Any other is what it was."""
        if "TRANSPOSE_A" not in self.source or self.transpose_a is not None:
            return self
        source = f"#define TRANSPOSE_A {transpose_a:d}\n#define TRANSPOSE_B {transpose_b:d}\n{self.source}"
        return self._replace(source=source, transpose_a=transpose_a, transpose_b=transpose_b)

    def builds(self) -> list["Kernel"]:
        """All that `laid_out` can give."""
        return list(dict.fromkeys(self.laid_out(a, b) for a in (False, True) for b in (False, True)))


class Entry(NamedTuple):
    name: str
    kernel: Kernel
    arch: str | None  # None for the portable kernel, which alone takes other GPUs and empty sums
    regions: tuple[Region, ...] = (Region(),)


class Choice(NamedTuple):
    entry: Entry
    region: Region
    kernel: Kernel  # the one to build


def select(entries: Iterable[Entry], shape: Shape, dtype: str | Formats, arch: str) -> Choice | None:
    """The first entry that can compute the product, and has it in one of its regions."""
    known: dict[str, int] = {}
    for entry in entries:
        if (entry.arch is None or (entry.arch == arch and shape.k)) and entry.kernel.computes(shape, dtype):
            for region in entry.regions:
                if region.holds(shape, known):
                    return Choice(entry, region, entry.kernel.laid_out(shape.transpose_a, shape.transpose_b))
    return None
