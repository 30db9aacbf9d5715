"""Other tools' lists of shapes: tables of M, N and K, and the CUTLASS profiler's."""

from typing import Any

from gemmsmith.campaigns.sheet import Lines, Table, factor, truth, whole_number
from gemmsmith.errors import InputError
from gemmsmith.ops.matmul.problem import Problem, as_used
from gemmsmith.ops.matmul.spec import ELEMENT_BYTES
from gemmsmith.ops.matmul.tables.columns import SWITCHES, Columns, arithmetic, heading, keywords

FORMATS = ("dtype", "dtype_a", "dtype_b", "out_dtype")
COMMON_COLUMNS = ("name", *FORMATS, "precision", "activation", "dynamic", *SWITCHES)
SIZE_COLUMNS = ("m", "n", "k", "b", "batch", "alpha", "beta", "scaleAB", "bpreshuffle", "q_dtype_w", *COMMON_COLUMNS)
CUTLASS_COLUMNS = ("m", "n", "k", "a", "b", "c", "d", "batch", "alpha", "beta", "OperationKind", "gemm_kind")
CUTLASS_LAYOUTS = {"row": False, "t": False, "column": True, "n": True}  # whether it is transposed, to torch
NO_DTYPE = "there is no dtype column and no --dtype, so float32 is assumed"


def product(batch: int, m: int, n: int, k: int, kind: dict[str, Any]) -> Problem:
    if odd := [name for name in map(kind.get, FORMATS) if name is not None and name not in ELEMENT_BYTES]:
        raise InputError(f"there are no kernels for {odd[0][:40]}")
    stack = (batch,) * (batch != 1)
    return Problem(as_used((*stack, m, k), kind["transpose_a"]), as_used((*stack, k, n), kind["transpose_b"]), **kind)


def sizes_of(row: dict[str, str]) -> tuple[int, int, int, int]:
    m, n, k = (whole_number(column.upper(), row[column]) for column in "mnk")
    return whole_number("the batch", row["batch"] or "1"), m, n, k


def sizes_label(columns: Columns, cells: list[str]) -> str:
    titled = zip(columns.titles, columns.names, cells, strict=False)
    return " ".join(f"{title}={cell}" for title, name, cell in titled if name in ("batch", "a", "b", "m", "n", "k"))


def check_factors(row: dict[str, str]) -> None:
    """Of alpha * A @ B + beta * C."""
    if row["beta"] and factor("beta", row["beta"]) != 0:
        raise InputError(f"beta is {row['beta'][:40]}, which adds a whole matrix")
    if row["alpha"] and factor("alpha", row["alpha"]) != 1:
        raise InputError(f"alpha is {row['alpha'][:40]}, and the kernels do not scale")


def check_dtype(own: str, asked: str | None) -> None:
    if asked and own != arithmetic(asked)["dtype"]:
        raise InputError(f"it is in {own[:40]}, and --dtype asks for {asked}")


def read_sizes(table: Table, lines: Lines, dtype: str | None, precision: str) -> None:
    """M, N and K as F.linear has them, unless columns give the layouts. B is the batch."""
    columns = Columns(lines, SIZE_COLUMNS)
    layout = "B is stored as the transpose_b column says" if columns.has("transpose_b") else "as F.linear, B is N x K"
    table.notes += [f"rows are read as row-major A[M,K] @ B[K,N]; {layout}", *columns.notes()]
    if not (columns.has("dtype") or columns.has("dtype_a", "dtype_b") or dtype):
        table.notes.append(NO_DTYPE)
    for number, cells in columns.body:
        with table.tolerating(number, sizes_label(columns, cells)):
            row = columns.row(cells)
            kind = keywords(row, dtype, precision)
            kind["transpose_b"] |= not columns.has("transpose_b")
            marks = [column for column in ("scaleAB", "bpreshuffle") if truth(column, row[column])]
            marks += ["q_dtype_w"] * (row["q_dtype_w"].lower() not in ("", "none", "nan"))
            if marks:
                raise InputError(f"there are no kernels for quantised or shuffled operands ({marks[0]})")
            check_factors(row)
            check_dtype(arithmetic(row["dtype"] or dtype or "")["dtype"], dtype)
            problem = product(*sizes_of(row | {"batch": row["batch"] or row["b"]}), kind)
            table.add(number, problem, row["name"] or None)


def is_cutlass(lines: Lines) -> bool:
    first = dict(zip(map(heading, lines[0][1]), lines[min(1, len(lines) - 1)][1], strict=False))
    return ({"m", "n", "k", "a", "b"} <= set(first) and ":" in first["a"]) or "operationkind" in first


def read_cutlass(table: Table, lines: Lines) -> None:
    columns = Columns(lines, CUTLASS_COLUMNS)
    table.notes.append("A and B keep the profiler's layouts, and the result is tuned row-major")
    for number, cells in columns.body:
        with table.tolerating(number, sizes_label(columns, cells)):
            row = columns.whole_row(cells)
            if (operation := row["OperationKind"].lower() or "gemm") != "gemm":
                raise InputError(f"it is a {operation[:40]}, not a gemm")
            if row["gemm_kind"].lower() not in ("", "gemm", "universal"):
                raise InputError(f"there are no kernels for gemm_kind {row['gemm_kind'][:40]}")
            (a_type, _, a_layout), (b_type, _, b_layout) = (row[side].lower().partition(":") for side in "ab")
            if not {a_layout, b_layout} <= set(CUTLASS_LAYOUTS):
                raise InputError("A and B must each be type:row or type:column")
            check_factors(row)
            kind = {"transpose_a": CUTLASS_LAYOUTS[a_layout], "transpose_b": CUTLASS_LAYOUTS[b_layout]}
            formats = arithmetic(a_type, b_type, (row["d"] or row["c"]).partition(":")[0])
            table.add(number, product(*sizes_of(row), kind | formats))
