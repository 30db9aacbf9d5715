"""Reads a table of shapes, as a spreadsheet saves it."""

import contextlib
import csv
import io
from collections.abc import Iterator
from pathlib import Path

from gemmsmith.artifact.destination import check_name
from gemmsmith.errors import InputError
from gemmsmith.spec.problem import Problem, parse_shape

MOST_BYTES = 1 << 20
COLUMNS = ("a", "b", "name", "transpose_a", "transpose_b", "dtype", "precision")
TRUTHS = {"": False, "false": False, "no": False, "true": True, "yes": True}

Rows = list[tuple[int, list[str]]]  # each with its number, as a spreadsheet counts


def heading(cell: str) -> str:
    return "_".join(cell.lower().replace("-", " ").split())


def split_rows(text: str, separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    lines, number = io.StringIO(text, newline=""), 0
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t", strict=strict)
    try:
        for number, row in enumerate(reader, 1):
            yield number, [cell.strip() for cell in row]
    except csv.Error as error:
        raise ValueError(f"row {number + 1} has a stray quotation mark or an overlong cell ({error})") from None


def rows_from_header(text: str) -> Rows:
    """The separator is the one that gives a row with the cells a and b. Rows above that one are titles."""
    for separator in ",;\t":
        for number, cells in split_rows(text, separator, strict=False):
            if {"a", "b"} <= set(map(heading, cells)):
                # Strictly, or a quotation that is never closed would swallow the rows below it.
                return list(split_rows(text, separator, strict=True))[number - 1 :]
    raise ValueError("no row names the columns a and b")


def truth(column: str, cell: str) -> bool:
    with contextlib.suppress(ValueError):
        if float(cell) in (0, 1):  # pandas writes 1.0 in a column that has gaps
            return float(cell) == 1
    if cell.lower() not in TRUTHS:
        raise InputError(f"{column} is {cell[:40]!r}: write 1 or 0, or TRUE or FALSE")
    return TRUTHS[cell.lower()]


def read_row(header: list[str], cells: list[str]) -> tuple[str | None, Problem]:
    if any(cells[len(header) :]):
        raise InputError("it has more cells than the header: quote shapes that hold commas, or write them with x")
    row = dict.fromkeys(COLUMNS, "") | dict(zip(header, cells, strict=False))
    if empty := [column for column in "ab" if not row[column]]:
        raise InputError(f"the column {empty[0]} is empty")
    if row["name"]:
        check_name(row["name"])
    transposes = (truth(column, row[column]) for column in ("transpose_a", "transpose_b"))
    kind = (row["dtype"].lower().removeprefix("torch.") or "float32", row["precision"].lower() or "full")
    return row["name"] or None, Problem(
        parse_shape(row["a"]), parse_shape(row["b"]), next(transposes), next(transposes), *kind
    )


def read_table(path: Path) -> list[tuple[str | None, Problem]]:
    """Each row's name, if it has one, and problem. A row that repeats an earlier one is left out."""
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB")
    try:
        (header_number, titles), *rows = rows_from_header(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise InputError(f"{path}, line {line}: this is not UTF-8 text: save the file as CSV UTF-8") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    header = [heading(title) for title in titles]
    if twice := [column for column in COLUMNS if header.count(column) > 1]:
        raise InputError(f"{path}, row {header_number}: there are two columns {twice[0]}")

    entries: dict[tuple[str | None, Problem], int] = {}
    named: dict[str, tuple[Problem, int]] = {}
    for number, cells in rows:
        if not any(cells):
            continue
        try:
            name, problem = entry = read_row(header, cells)
            if name and named.setdefault(name, (problem, number))[0] != problem:
                raise InputError(f"the name {name} is taken by row {named[name][1]}")
        except InputError as error:
            raise InputError(f"{path}, row {number}: {error}") from None
        entries.setdefault(entry, number)
    if not entries:
        raise InputError(f"{path} has no rows below its header")
    return list(entries)
