"""Reads a list of products: a table with the columns a and b, or one that another tool wrote."""

import re

from gemmsmith.artifact.destination import check_name
from gemmsmith.campaigns.sheet import Lines, Table, lines_from, whole_brackets
from gemmsmith.errors import InputError
from gemmsmith.ops.matmul.problem import Problem, parse_shape
from gemmsmith.ops.matmul.tables import blas, formats
from gemmsmith.ops.matmul.tables.columns import Columns, is_header, keywords

MOST_ROWS = 100_000

COLUMNS = ("a", "b", "result", *formats.COMMON_COLUMNS)


def read_products(text: str, dtype: str | None, precision: str) -> Table | str:
    lines, table = lines_from(text, lambda cells: blas.is_tunableop(cells) or is_header(cells)), Table()
    if not lines:
        return "no row names the columns a and b, or M, N and K, and none is a row of TunableOp's"
    for part in by_header(lines):
        read_part(table, part, dtype, precision)
    table.rows = dict(sorted(table.rows.items(), key=lambda item: item[1]))
    table.notes = list(dict.fromkeys(table.notes))
    return table


def by_header(lines: Lines) -> list[Lines]:
    """Files that were joined have several headers, which may differ. Each part is a header and all rows under it."""
    part = lines[:1]
    parts = {tuple(lines[0][1]): part}
    for line in lines[1:]:
        cells, first = line[1], part[0][1]
        headless = blas.is_tunableop(cells) and not blas.is_tunableop(first)
        if headless or cells == first or (not any(cell[:1].isdigit() for cell in cells) and is_header(cells)):
            part = parts.setdefault(tuple(cells), [line])
        else:
            part.append(line)
    return list(parts.values())


def read_part(table: Table, lines: Lines, dtype: str | None, precision: str) -> None:
    if blas.is_tunableop(lines[0][1]):
        blas.read_tunableop(table, lines)
    elif formats.is_cutlass(lines):
        formats.read_cutlass(table, lines)
    elif blas.is_bench(lines):
        return blas.read_bench(table, lines, dtype, precision)
    elif Columns(lines, ("a", "b")).has("a", "b"):
        read_operands(table, lines)
    else:
        return formats.read_sizes(table, lines, dtype, precision)
    if dtype or precision != "full":
        raise InputError(f"{'--dtype' if dtype else '--precision'} does not go with a file that describes each problem")


def read_operands(table: Table, lines: Lines) -> None:
    """Our own table. It was written for us, so a row that cannot be read is a mistake to hear of before tuning."""
    if len(lines) > MOST_ROWS:
        raise InputError(f"it is larger than the limit of {MOST_ROWS:,} rows")
    columns, named = Columns(lines, COLUMNS), dict[str, tuple[Problem, int]]()
    table.notes += columns.notes()
    for number, cells in columns.body:
        try:
            row = columns.row(whole_shapes(columns, cells))
            if empty := [column for column in "ab" if not row[column]]:
                raise InputError(f"the column {empty[0]} is empty")
            a, b = (parse_shape(re.sub(r"^torch\.Size\((.*)\)$", r"\1", row[column])) for column in "ab")
            problem = Problem(a, b, **keywords(row), result=row["result"].lower() or "full")
            if name := row["name"]:
                check_name(name)
                if named.setdefault(name, (problem, number))[0] != problem:
                    raise InputError(f"the name {name} is taken by row {named[name][1]}")
        except InputError as error:
            raise InputError(f"row {number}: {error}") from None
        table.add(number, problem, name or None)


def whole_shapes(columns: Columns, cells: list[str]) -> list[str]:
    """Puts together again the shapes that were written with commas and without quotation marks."""
    cells = whole_brackets(cells, lambda place: columns.names[place : place + 1] in (["a"], ["b"]))
    row = columns.row(cells)
    strays = [cell for column, cell in zip(columns.names, cells, strict=False) if not column and cell.isdigit()]
    if strays and (bare := [column for column in "ab" if row[column].isdigit()]):
        size = row[bare[0]][:40]
        raise InputError(f"{bare[0]} is {size}, maybe cut at a comma: write shapes with x, and a vector as ({size})")
    return cells
