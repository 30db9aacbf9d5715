"""The forms of a grouped product, on sizes alone.

Kernels know two. Groups of rows each have a B of their own: (m, k) @ (groups, k, n). Groups of terms each have a C of
their own: (m, k) @ (k, n) gives (groups, m, n). Groups of columns are groups of rows, turned: C.T = B.T @ A.T.
"""

from collections.abc import Sequence
from typing import NamedTuple

Sizes = tuple[int, ...]


def flipped(sizes: Sequence[int]) -> Sizes:
    return *sizes[:-2], sizes[-1], sizes[-2]


class GroupedShape(NamedTuple):
    """As a kernel sees it. Its fields and properties are the measures that bound a region."""

    groups: int
    m: int
    n: int
    k: int
    along_k: bool = False  # the groups are of terms
    transpose_a: bool = False
    transpose_b: bool = False
    turned: bool = False

    @classmethod
    def of(cls, a: Sequence[int], b: Sequence[int], transposed: Sequence[bool], groups: int) -> "GroupedShape":
        """From torch's operands, of which at least one is a matrix."""
        if len(a) == 3:
            return cls(groups, b[1], a[1], a[2], False, not transposed[1], not transposed[0], True)
        return cls(groups, a[0], b[-1], min(a[1], b[-2]), len(b) == 2, transposed[0], transposed[1])

    @property
    def operands(self) -> tuple[Sizes, Sizes, tuple[bool, bool]]:
        """Undoes `of`."""
        a, b = (self.m, self.k), (*[self.groups] * (not self.along_k), self.k, self.n)
        if self.turned:
            return flipped(b), flipped(a), (not self.transpose_b, not self.transpose_a)
        return a, b, (self.transpose_a, self.transpose_b)

    @property
    def result(self) -> Sizes:
        """As torch gives it."""
        return (self.n, self.m) if self.turned else (*[self.groups] * self.along_k, self.m, self.n)

    @property
    def gradients(self) -> tuple["GroupedShape", "GroupedShape"]:
        """Of torch's two operands. Each gradient is laid out as its operand is."""
        (a, b, (transpose_a, transpose_b)), c = self.operands, self.result
        of_a = (b, flipped(c), (transpose_b, True)) if transpose_a else (c, flipped(b), (False, not transpose_b))
        of_b = (flipped(c), a, (True, transpose_a)) if transpose_b else (flipped(a), c, (not transpose_a, False))
        return self.of(*of_a, self.groups), self.of(*of_b, self.groups)

    @property
    def rows(self) -> int:
        """What the offsets divide. In a weight's gradient, the layer's rows have become terms."""
        return self.k if self.along_k else self.m

    def with_rows(self, rows: int) -> "GroupedShape":
        return self._replace(k=rows) if self.along_k else self._replace(m=rows)

    @property
    def group_rows(self) -> int:
        """On average."""
        return -(-self.rows // self.groups)

    @property
    def weight_side(self) -> int:
        """The side of a group's own matrix that is not n."""
        return self.m if self.along_k else self.k

    @property
    def work(self) -> int:
        return self.m * self.n * self.k

    @property
    def elements(self) -> int:
        return self.rows * (self.weight_side + self.n) + self.groups * self.weight_side * self.n

    @property
    def intensity(self) -> int:
        return 16 * self.work // max(self.elements, 1)

    @property
    def least_size(self) -> int:
        return min(self.group_rows, self.weight_side, self.n)

    @property
    def reads_transposed(self) -> tuple[bool, bool]:
        """The layouts of A and B that a kernel takes. In them, no offset cuts a stored row."""
        return self.along_k, self.transpose_b and not self.along_k

    @property
    def staged(self) -> bool:
        """Whether C has gaps or is turned, so that a GPU's kernel writes it elsewhere first."""
        return self.turned or self.n % 4 > 0

    @property
    def copied(self) -> bool:
        """Whether an operand or the result takes a pass of its own."""
        return self.staged or self.reads_transposed != (self.transpose_a, self.transpose_b)


def build_for(source: str, transpose_b: bool) -> str:
    """Each layout of B has a build of its own."""
    return f"#define TRANSPOSE_B {transpose_b:d}\n{source}"
