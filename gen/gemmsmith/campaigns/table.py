"""Reads a CSV file of problems.

An operator's `table` takes the text, --dtype and --precision. It returns a Table, or else the header that it missed.
"""

from pathlib import Path

from gemmsmith.campaigns.sheet import Table, read_text
from gemmsmith.errors import InputError
from gemmsmith.protocol.operator import operators


def read_table(path: Path, dtype: str | None = None, precision: str = "full") -> Table:
    """`dtype` and `precision` are the command's flags, for files that do not give the types."""
    text = read_text(path)
    try:
        readings = [one.part("table")(text, dtype, precision) for one in operators().values() if one.table]
        if not (table := next((one for one in readings if isinstance(one, Table)), None)):
            raise InputError("; ".join(readings))
    except InputError as error:
        raise InputError(f"{path}{',' if str(error).startswith('row ') else ':'} {error}") from None
    if not table.rows:
        raise InputError(f"{path} has no rows below its header")
    return table
