"""`export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gemmsmith.artifact import export as exporter


def export(
    folder: Annotated[Path, Argument(help="A folder that tune or emit made.")],
    output: Annotated[Path, Option("--output", "-o", help="The file to write.")] = Path("solution.py"),
    force: Annotated[
        bool, Option("--force", help="Replace a file that is no earlier export, and accept edited kernels.")
    ] = False,
) -> None:
    """Write a folder as one self-contained file, built by load_inline, that KernelBench can evaluate."""
    exporter.export(folder, output, force)
    print(f"Wrote {output}")
