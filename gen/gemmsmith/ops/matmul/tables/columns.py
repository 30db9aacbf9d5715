"""What a table's headings mean, and the cells that all kinds of table have in common."""

import re
from typing import Any

from gemmsmith.campaigns.sheet import Lines, dtype_name, truth
from gemmsmith.errors import InputError
from gemmsmith.ops.matmul.problem import SHORTHANDS, without_shorthands

SYNONYMS = {
    **{
        spelling.format(side): f"transpose_{side}"
        for spelling in ("trans{}", "transposed{}", "t{}", "op{}", "{}trans", "{}transpose", "{}transposed")
        for side in "ab"
    },
    **dict.fromkeys(("hasbias", "usebias", "withbias", "biasvector"), "bias"),
    **dict.fromkeys(("act", "actfn", "activationfn", "activationfunction", "activationtype"), "activation"),
    **dict.fromkeys(("batchcount", "batchsize", "batches", "numbatches"), "batch"),
    **dict.fromkeys(("datatype", "indtype"), "dtype"),
    **{spelling.format(side): f"dtype_{side}" for spelling in ("{}dtype", "{}type") for side in "ab"},
    **dict.fromkeys(("outputdtype", "resultdtype", "dtypeout", "dtypec", "cdtype", "ctype"), "out_dtype"),
}
ACTIVATION_SYNONYMS = {"": None, "none": None, "identity": None, "swish": "silu"}
SWITCHES = ("transpose_a", "transpose_b", "bias", *SHORTHANDS)


def heading(cell: str) -> str:
    return re.sub(r"^\[[0-9]+\]:?|[\s_.-]", "", cell.lower())  # hipblaslt-bench numbers its headers, as in [0]:transA


def is_header(cells: list[str]) -> bool:
    """With lda, it may be that of another BLAS function than gemm, whose rows must not be taken for a gemm's."""
    headings = set(map(heading, cells))
    return any(wanted <= headings for wanted in ({"a", "b"}, {"m", "n", "k"}, {"lda"}))


class Columns:
    def __init__(self, lines: Lines, known: tuple[str, ...]) -> None:
        (number, self.titles), self.body, self.known = lines[0], lines[1:], known
        meanings = {heading(name): name for name in known}
        meanings = {word: name for word, name in SYNONYMS.items() if name in known} | meanings
        self.names = [meanings.get(heading(title)) for title in self.titles]  # None where it is not understood
        if twice := [name for name in known if self.names.count(name) > 1]:
            raise InputError(f"row {number}: there are two columns {twice[0]}")

    def has(self, *names: str) -> bool:
        return set(names) <= set(self.names)

    def row(self, cells: list[str]) -> dict[str, str]:
        if any(cells[len(self.names) :]):
            raise InputError("it has more cells than the header: quote shapes that hold commas, or write them with x")
        given = {name: cell for name, cell in zip(self.names, cells, strict=False) if name}
        return dict.fromkeys(self.known, "") | given

    def whole_row(self, cells: list[str]) -> dict[str, str]:
        """A program writes every cell, so a short row was cut off and may have lost its types."""
        if any(self.names[len(cells) :]) or any(cells[len(self.names) :]):
            raise InputError(f"it has {len(cells)} cells, and its header has {len(self.names)}")
        return self.row(cells)

    def notes(self, but: re.Pattern[str] | None = None) -> list[str]:
        """`but` finds the headings that are known to say nothing of the product."""
        ignored = [
            repr(title[:40]) if title else f"number {place + 1}"
            for place, (title, name) in enumerate(zip(self.titles, self.names, strict=True))
            if not name and (title or any(any(cells[place : place + 1]) for _, cells in self.body))
            if not (but and but.search(heading(title)))
        ]
        return [f"columns that were not understood, and are ignored: {', '.join(ignored)}"] if ignored else []


def keywords(row: dict[str, str], dtype: str | None = None, precision: str = "full") -> dict[str, Any]:
    """Problem's, but for the shapes. The arguments stand in for empty cells."""
    a, b = (row[column] or row["dtype"] or dtype or "float32" for column in ("dtype_a", "dtype_b"))
    switches: dict[str, Any] = {column: truth(column, row[column]) for column in SWITCHES}
    return {
        **without_shorthands(switches | {"dynamic": row["dynamic"].lower()}),
        **arithmetic(a, b, row["out_dtype"], row["precision"].lower() or precision),
        "activation": activation_name(row["activation"]),
    }


def activation_name(cell: str) -> str | None:
    name = re.sub("[_ ]", "-", cell.lower())
    return ACTIVATION_SYNONYMS.get(name, name)


def arithmetic(a: str, b: str = "", result: str = "", precision: str = "full") -> dict[str, Any]:
    """From cells, of which all but A's may be empty. Other tools count tf32 as a type."""
    names = {"dtype": dtype_name(a), "dtype_b": dtype_name(b or a), "out_dtype": dtype_name(result) if result else None}
    precision = "tf32" if "tf32" in (names["dtype"], names["dtype_b"]) else precision
    return {field: "float32" if name == "tf32" else name for field, name in names.items()} | {"precision": precision}
