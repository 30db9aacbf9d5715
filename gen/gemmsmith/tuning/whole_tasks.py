"""What is asked of a Worker about a fused folder as a whole. As in tasks.py, torch is imported only there."""

from pathlib import Path
from typing import TYPE_CHECKING

from gemmsmith.artifact.measurement import Agreement, Speed

if TYPE_CHECKING:
    from gemmsmith.tuning.bench import Bench


def check(bench: "Bench", folder: Path) -> tuple[tuple[Agreement, ...], int]:
    """Also how many products miss their winner at the tuned sizes."""
    from gemmsmith.tuning import agreement, whole

    with whole.opened(bench, folder) as rivals:
        return agreement.check(rivals), rivals.untuned_calls()


def beside_eager(bench: "Bench", folder: Path) -> Speed:
    from gemmsmith.tuning import whole

    with whole.opened(bench, folder) as rivals:
        return rivals.beside(rivals.reference)


def beside_compiled(bench: "Bench", folder: Path) -> Speed:
    from gemmsmith.tuning import whole

    with whole.opened(bench, folder) as rivals:
        return rivals.beside(rivals.compiled())
