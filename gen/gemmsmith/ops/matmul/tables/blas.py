"""Lists of BLAS calls: PyTorch's TunableOp, rocblas-bench and hipblaslt-bench.

BLAS is column-major. Its C = A @ B is torch's C.T = B.T @ A.T, so all that a call says of A is of torch's B.
"""

import re
from typing import Any, NamedTuple

from gemmsmith.campaigns.sheet import Lines, Table, dtype_name, truth, whole_brackets, whole_number
from gemmsmith.errors import InputError
from gemmsmith.ops.matmul.tables.columns import Columns, activation_name, arithmetic, heading
from gemmsmith.ops.matmul.tables.formats import NO_DTYPE, check_dtype, check_factors, product, sizes_label, sizes_of

TUNABLE_OPERATOR = re.compile(r"(Gemm|GemmAndBias|GemmStridedBatched)TunableOp_(.+)_([NT][NT])")
TUNABLE_SIZES = re.compile(r"([nt][nt])_#_#_#(?:_B_#)?(?:_ld_#_#_#)?".replace("#", "([0-9]{1,30})"))

UNSUPPORTED = ("grouped_gemm", "scaleA", "scaleB", "scaleC", "scaleD", "amaxD", "swizzle_a", "swizzle_b", "gradient")
UNUSED = ("", "0", "0.0", "false", "none", "void")
BENCH_COLUMNS = (
    *("function", "transpose_a", "transpose_b", "batch", "m", "n", "k", "alpha", "beta", "lda", "ldb", "ldc", "ldd"),
    *("a_type", "b_type", "c_type", "d_type", "compute_type", "precision", "bias", "activation", *UNSUPPORTED),
)
BENCH_RESULTS = re.compile(r"gflops|gb/s|^us$|^cpu|error|tol$|solution|^stride|rotating|flush|timer|^(bias|aux)type")
BENCH_FUNCTIONS = re.compile(r"|matmul|(\w+_)?[sdhcz]?gemm(_strided)?(_batched)?(_ex)?")
BLAS_LETTERS = {"s": "f32", "d": "f64", "h": "f16", "c": "c64", "z": "c128", "x": "tf32"}


class BlasCall(NamedTuple):
    """In BLAS's own terms."""

    batch: int
    m: int
    n: int
    k: int
    transpose_a: bool
    transpose_b: bool
    strides: tuple[int, ...]  # lda, ldb and ldc, each 0 if it is not given

    def add_to(self, table: Table, number: int, kind: dict[str, Any]) -> None:
        """`kind` holds the rest of Problem's keywords."""
        dense = (self.k if self.transpose_a else self.m, self.n if self.transpose_b else self.k, self.m)
        rows = list(zip(("lda", "ldb", "ldc"), ("B", "A", "the result"), self.strides, dense, strict=True))
        for column, _, stride, length in rows:
            if stride and stride < length:
                raise InputError(
                    f"{column} is {stride}, and a column-major call needs {length}."
                    " If the sizes are row-major, remove lda, ldb and ldc"
                )
        layouts = {"transpose_a": self.transpose_b, "transpose_b": self.transpose_a}
        table.add(number, product(self.batch, self.n, self.m, self.k, kind | layouts))
        table.notes += [
            f"row {number}: {name} is a padded view, with a row stride of {stride} for {length}. It is tuned dense"
            for _, name, stride, length in rows
            if stride > length
        ]


def is_tunableop(cells: list[str]) -> bool:
    return bool(cells) and bool(re.fullmatch(r"Validator|[A-Za-z]+TunableOp_[^,;\t]*", cells[0]))


def read_tunableop(table: Table, lines: Lines) -> None:
    table.lists_gradients = True
    for number, cells in lines:
        if cells[0] == "Validator":
            continue
        with table.tolerating(number, ",".join(cells[:2])):
            if cells[0].startswith("ScaledGemm"):
                raise InputError("there are no kernels for scaled FP8 products")
            operator, sizes = TUNABLE_OPERATOR.fullmatch(cells[0]), TUNABLE_SIZES.fullmatch("".join(cells[1:2]))
            if not operator or not sizes or operator[3].lower() != sizes[1]:
                raise InputError("it is not a whole row for mm, addmm or bmm")
            m, n, k, batch = (int(size or 1) for size in sizes.groups()[1:5])
            strides = tuple(int(size or 0) for size in sizes.groups()[5:])
            call = BlasCall(batch, m, n, k, sizes[1][0] == "t", sizes[1][1] == "t", strides)
            call.add_to(table, number, {"bias": operator[1] == "GemmAndBias", **arithmetic(operator[2])})


def is_bench(lines: Lines) -> bool:
    """A table of M, N and K may have transA and transB too, but none of BLAS's other arguments."""
    if any(heading(title).startswith(("rocblas", "hipblas")) for title in lines[0][1]):
        return True
    others = ("lda", "ldb", "ldc", "ldd", "compute_type", "grouped_gemm")
    columns = Columns(lines[:1], ("transpose_a", "transpose_b", *others))
    return columns.has("transpose_a", "transpose_b") and any(map(columns.has, others))


def read_bench(table: Table, lines: Lines, dtype: str | None, precision: str) -> None:
    """The output of rocblas-bench or hipblaslt-bench. What they print between the rows holds no bare number."""
    columns = Columns(lines, BENCH_COLUMNS)
    table.notes.append(
        "rows are read as column-major BLAS calls: torch's M is n, its N is m, and its B is the call's A"
    )
    table.notes += columns.notes(but=BENCH_RESULTS)
    if not (dtype or any(map(columns.has, ("a_type", "b_type", "c_type", "d_type", "precision")))):
        table.notes.append(NO_DTYPE)
    for number, cells in columns.body:
        if not any(re.fullmatch(r"[0-9]+([.,]0+)?", cell) for cell in cells):
            continue
        cells = whole_brackets(cells)  # a complex alpha is printed as (1,0)
        with table.tolerating(number, sizes_label(columns, cells)):
            row = columns.whole_row(cells)
            is_gemm = columns.has("transpose_a", "transpose_b", *"mnk") and BENCH_FUNCTIONS.fullmatch(row["function"])
            if not is_gemm:
                raise InputError("it is no gemm, or lacks one of the columns transA, transB, M, N and K")
            if marks := [name for name in UNSUPPORTED if row[name].lower() not in UNUSED]:
                raise InputError(f"there are no kernels for {marks[0]}={row[marks[0]][:40]}")
            check_factors(row)
            kind = bench_formats(row, dtype or "float32", precision)
            check_dtype(kind["dtype"], dtype)
            activation = activation_name(row["activation"])
            kind["activation"] = "gelu-tanh" if activation == "gelu" else activation  # as hipBLASLt computes it
            kind["bias"] = truth("bias_vector", row["bias"])
            given = {"lda": row["lda"], "ldb": row["ldb"], "ldc": row["ldd"] or row["ldc"]}
            strides = tuple(whole_number(name, cell or "0") for name, cell in given.items())
            layouts = (is_transposed(f"trans{side.upper()}", row[f"transpose_{side}"]) for side in "ab")
            BlasCall(*sizes_of(row), next(layouts), next(layouts), strides).add_to(table, number, kind)


def is_transposed(column: str, cell: str) -> bool:
    """C is the conjugate transpose, which the same kernel reads."""
    return cell.upper() == "C" or truth(column, cell)


def bench_formats(row: dict[str, str], dtype: str, precision: str) -> dict[str, Any]:
    """Older releases give one type for everything."""
    a, b, c, d, compute, given = (
        BLAS_LETTERS.get(row[name].lower(), row[name])
        for name in ("a_type", "b_type", "c_type", "d_type", "compute_type", "precision")
    )
    general, compute = a or b or given or d or c or dtype, dtype_name(compute.lower().removeprefix("c_"))
    kind = arithmetic(b or general, a or general, d or c, precision)
    if "float32" not in (kind["dtype"], kind["dtype_b"]):
        return kind
    if re.search("f32_(fast_)?b?f16", compute):
        raise InputError(f"there are no kernels that round float32 operands to 16 bits ({row['compute_type'][:40]})")
    return kind | {"precision": "tf32"} if compute == "tf32" else kind
