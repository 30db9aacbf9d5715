"""Reads a CSV file into rows of cells, as spreadsheets and scripts save it."""

import contextlib
import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from gemmsmith.errors import InputError
from gemmsmith.protocol.operator import BaseProblem

MOST_BYTES = 64 << 20
TRUTHS = dict.fromkeys(("", "false", "no", "n"), False) | dict.fromkeys(("true", "yes", "y", "t"), True)
DTYPES = {
    **dict.fromkeys(("float", "fp32", "f32"), "float32"),
    **dict.fromkeys(("half", "fp16", "f16"), "float16"),
    **dict.fromkeys(("double", "fp64", "f64"), "float64"),
    **dict.fromkeys(("cfloat", "cf32", "c64", "c10::complex<float>"), "complex64"),
    **dict.fromkeys(("cdouble", "cf64", "c128", "c10::complex<double>"), "complex128"),
    **dict.fromkeys(("bfloat", "bf16"), "bfloat16"),
    **{"f32_c": "complex64", "f64_c": "complex128", "xf32": "tf32"},
}

Lines = list[tuple[int, list[str]]]  # each with its number, as a spreadsheet counts


@dataclass(frozen=True)
class Row:
    label: str
    problem: BaseProblem | None
    name: str | None = None
    obstacle: str = ""  # why there is no problem


@dataclass
class Table:
    rows: dict[Row, int] = field(default_factory=dict)  # each with its number. One that repeats is left out
    notes: list[str] = field(default_factory=list)  # what was assumed or ignored
    lists_gradients: bool = False

    def add(self, number: int, problem: BaseProblem, name: str | None = None) -> None:
        self.rows.setdefault(Row(f"{name}: {problem}" if name else str(problem), problem, name), number)

    @contextlib.contextmanager
    def tolerating(self, number: int, label: str) -> Iterator[None]:
        """Another tool's list holds what that tool can do, so a row that we cannot tune stops no other."""
        try:
            yield
        except InputError as error:
            self.rows.setdefault(Row(label[:120], None, obstacle=str(error)), number)


def read_text(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB")
    if (content := path.read_bytes()).startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or an archive, not text: save the table as CSV UTF-8")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise InputError(f"{path}, line {line}: this is not UTF-8 text: save the file as CSV UTF-8") from None


def split_rows(text: str, separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    lines, number = io.StringIO(text, newline=""), 0
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t", strict=strict)
    try:
        for number, row in enumerate(reader, 1):
            yield number, [cell.strip().lstrip("\ufeff") for cell in row]
    except csv.Error as error:
        raise InputError(f"row {number + 1} has a stray quotation mark or an overlong cell ({error})") from None


def lines_from(text: str, is_first: Callable[[list[str]], bool]) -> Lines:
    """The rows with content, from the first that some separator makes fit. Rows above that one are titles."""
    for separator in ",;\t":
        for number, cells in split_rows(text, separator, strict=False):
            if is_first(cells):
                # Strictly, or a quotation that is never closed would swallow the rows below it.
                return [line for line in split_rows(text, separator, strict=True) if line[0] >= number and any(line[1])]
    return []


def truth(column: str, cell: str) -> bool:
    with contextlib.suppress(ValueError):
        if float(cell) in (0, 1):  # pandas writes 1.0 in a column that has gaps
            return float(cell) == 1
    if cell.lower() not in TRUTHS:
        raise InputError(f"{column} is {cell[:40]!r}: write 1 or 0, or TRUE or FALSE")
    return TRUTHS[cell.lower()]


def whole_number(column: str, cell: str) -> int:
    if not (match := re.fullmatch(r"(-?[0-9]{1,30})(\.0{1,2})?", cell)):  # 4.000 may be four thousand
        raise InputError(f"{column} is {cell[:40]!r}, which is not a whole number")
    return int(match[1])


def factor(column: str, cell: str) -> complex:
    """A real number, or a complex one in brackets."""
    parts = re.split("[,:]", cell[1:-1]) if cell.startswith("(") else [cell.replace(",", ".")]
    try:
        return complex(*map(float, parts))
    except (ValueError, TypeError):
        raise InputError(f"{column} is {cell[:40]!r}, which is not a number") from None


def whole_brackets(cells: list[str], is_wanted: Callable[[int], bool] = lambda _: True) -> list[str]:
    """Joins again what a comma inside brackets has cut, as in an unquoted (64,32), in the wanted columns."""
    joined: list[str] = []
    for cell in cells:
        if joined and len(joined[-1]) < 400 and is_wanted(len(joined) - 1) and re.search(r"[(\[][^)\]]*$", joined[-1]):
            joined[-1] += f",{cell}"
        else:
            joined.append(cell)
    return joined


def dtype_name(cell: str) -> str:
    """From torch's spelling, a short one, rocBLAS's as in f32_r, or cuBLAS's as in CUDA_R_32F."""
    name = re.sub(r"^(?:cuda|hip)_([rc])_([0-9]+)(b?f)$", r"\3\2_\1", cell.lower().removeprefix("torch."))
    return DTYPES.get(name.removesuffix("_r"), name)
