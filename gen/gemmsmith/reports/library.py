"""What a library gains on the shapes that were held out: for its report.html, the console and JSON."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rich.table import Table

from gemmsmith.artifact.library import HeldOutShape, Library, read_library, shape_of
from gemmsmith.artifact.measurement import TIE
from gemmsmith.artifact.trials import TRIALS
from gemmsmith.codegen.render import render
from gemmsmith.library.log import Log
from gemmsmith.library.space import space_of
from gemmsmith.protocol.operator import Shape
from gemmsmith.reports import figures
from gemmsmith.reports.console import plain_console, plain_table, print_ending

BANDS_US = {
    "under 20 µs": (0, 20),
    "20 to 100 µs": (20, 100),
    "100 µs to 1 ms": (100, 1000),
    "1 ms or more": (1000, math.inf),
    "100 µs or more": (100, math.inf),
    "any time": (0, math.inf),
}
HEADINGS = ("torch takes", "shapes", "served", "under use", "lowest", "kernel alone", "lowest")
CHANGE_HEADINGS = ("torch takes", "shapes", "use, before", "now", "alone, before", "now", "faster", "slower")
LISTED = 10
LINE_EVERY_S = 20.0


class ShapePoint(NamedTuple):
    shape: Shape
    kernel: str
    served: bool
    torch_us: float
    use: float  # the speed-up in a loop, which is 1 where torch keeps the product
    module: float  # the kernel's, by the device's clock
    earlier: tuple[float, ...] = ()  # the last two, for the library before


class Band(NamedTuple):
    """Speed-ups are geometric means."""

    shapes: int
    served: int
    use: float
    use_lowest: float
    module: float
    module_lowest: float

    @property
    def cells(self) -> list[str]:
        return [str(self.shapes), str(self.served), *(f"{ratio:.2f}x" for ratio in self[2:])]


class Change(NamedTuple):
    """Beside the library before, on the same timings. Speed-ups over torch are geometric means."""

    shapes: int
    use_before: float
    use: float
    module_before: float
    module: float
    faster: int  # shapes under `use`, by more than a tie
    slower: int

    @property
    def cells(self) -> list[str]:
        return [str(self.shapes), *(f"{ratio:.2f}x" for ratio in self[1:5]), str(self.faster), str(self.slower)]


def points_of(library: Library, outcomes: Sequence[HeldOutShape]) -> list[ShapePoint]:
    points = []
    for outcome in outcomes:
        shape, (device_us, loop_us, torch_device_us, torch_us) = shape_of(outcome.shape, library.spec), outcome.times_us
        if choice := library.choose(shape, None if outcome.spec is None else library.specs[outcome.spec]):
            served = choice[1].speedup is not None
            ratios = (torch_us / loop_us if served else 1.0, torch_device_us / device_us)
            earlier = (torch_us / before[1], torch_device_us / before[0]) if (before := outcome.earlier_us) else ()
            points.append(ShapePoint(shape, choice[0].name, served, torch_us, *ratios, earlier))
    return points


def band_of(points: Sequence[ShapePoint]) -> Band:
    use, module, mean = [one.use for one in points], [one.module for one in points], statistics.geometric_mean
    return Band(len(points), sum(one.served for one in points), mean(use), min(use), mean(module), min(module))


def change_of(points: Sequence[ShapePoint]) -> Change:
    columns = zip(*((one.earlier[0], one.use, one.earlier[1], one.module) for one in points), strict=True)
    use_before, use, module_before, module = map(statistics.geometric_mean, columns)
    faster = sum(one.use > (1 + TIE) * one.earlier[0] for one in points)
    return Change(len(points), use_before, use, module_before, module, faster, len(setbacks(points)))


def setbacks(points: Sequence[ShapePoint]) -> list[ShapePoint]:
    """Those that the library before served better, the worst first."""
    slower = (one for one in points if one.earlier and one.use < (1 - TIE) * one.earlier[0])
    return sorted(slower, key=lambda one: one.use / one.earlier[0])


def by_band(points: Sequence[ShapePoint]) -> dict[str, list[ShapePoint]]:
    groups = {name: [one for one in points if lo <= one.torch_us < hi] for name, (lo, hi) in BANDS_US.items()}
    return {name: group for name, group in groups.items() if group}


def bands_of(points: Sequence[ShapePoint]) -> dict[str, Band]:
    return {name: band_of(group) for name, group in by_band(points).items()}


def changes_of(points: Sequence[ShapePoint]) -> dict[str, Change]:
    return {name: change_of(group) for name, group in by_band([one for one in points if one.earlier]).items()}


def render_page(folder: Path) -> bytes:
    from gemmsmith.reports import maps  # matplotlib is slow to import

    library = read_library(folder)
    points = points_of(library, library.held_out)
    won = {member.name: [one for one in points if one.kernel == member.name] for member in library.entries}
    page = render(
        "report/library.html.j2",
        library=library,
        logs=Log.sections(folder / TRIALS).values(),
        edited=library.edited_sources(folder),
        bands=bands_of(points),
        headings=HEADINGS,
        changes=changes_of(points),
        change_headings=CHANGE_HEADINGS,
        setbacks=setbacks(points)[:LISTED],
        kernels={name: band_of(own) for name, own in won.items() if own},
        losses=sorted((one for one in points if one.use < 1 - TIE), key=lambda one: one.use),
        slowest=sorted(points, key=lambda one: one.module)[:LISTED],
        maps=maps.speedup_maps(
            space_of(library.spec).maps, [(one.shape, one.use, one.served, one.torch_us, one.module) for one in points]
        ),
        figures=figures,
    )
    return page.encode(errors="replace")


def table_of(headings: Sequence[str], rows: Mapping[str, Band | Change]) -> Table:
    table = plain_table(*headings, figures=slice(1, None))
    for name, row in rows.items():
        table.add_row(name, *row.cells)
    return table


def bands_table(points: Sequence[ShapePoint]) -> Table:
    return table_of(HEADINGS, bands_of(points))


def print_library(library: Library, folder: Path) -> None:
    console, regions = plain_console(), sum(len(member.regions) for member in library.entries)
    console.print(f"{library.title.capitalize()}, on {library.device.name}", style="bold")
    console.print(f"Kernels: {len(library.entries)}. Regions: {regions}. Beside torch, on shapes that were held out:")
    console.print(bands_table(points := points_of(library, library.held_out)))
    if changes := changes_of(points):
        console.print("Beside the library before it, on the same timings:")
        console.print(table_of(CHANGE_HEADINGS, changes))
    for member in library.entries:
        console.print(
            f"{member.name}: {member}" + f". {member.spec.title}" * library.has_kinds, style="dim", soft_wrap=True
        )
    print_ending(console, library, folder)


def library_json(library: Library, folder: Path) -> dict[str, object]:
    points = points_of(library, library.held_out)
    results = {name: band._asdict() for name, band in bands_of(points).items()}
    changes = {name: change._asdict() for name, change in changes_of(points).items()}
    return {"folder": str(folder), "results": results, "changes": changes, **library.as_json()}


@contextlib.contextmanager
def library_progress() -> Iterator[Callable[[str, str], None]]:
    """On standard error: a line for each step and each rejection, and in between a spinner or a line now and then."""
    console, start = plain_console(stderr=True), time.monotonic()
    printed: dict[str, float] = {}

    def watch(step: str, detail: str) -> None:
        now = time.monotonic()
        line, due = f"{now - start:3.0f} s  {step}: {detail}", now > printed.get(step, now) + LINE_EVERY_S
        if step not in printed or step == "rejected" or (due and not console.is_terminal):
            printed[step] = now
            console.print(line, soft_wrap=True)
        status.update(console.render_str(line))

    status = console.status("")
    with status if console.is_terminal else contextlib.nullcontext():
        yield watch
