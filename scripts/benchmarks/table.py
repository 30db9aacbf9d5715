"""Markdown tables, a row at a time, so that a run that is stopped still shows what it has."""

from collections.abc import Iterable


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_head(title: str, headings: Iterable[str]) -> None:
    headings = list(headings)
    print(f"\n{title}\n")
    print_row(*headings)
    print_row(*["---"] * len(headings))


def cause(failure: BaseException) -> str:
    """Short enough for a table's cell."""
    return " ".join(f"{type(failure).__name__}: {failure}".replace("|", "/").split())[:300]
