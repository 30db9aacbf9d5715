"""What was fused and what that gains: for a fused folder's report.html, the console and JSON."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from rich.table import Table

from gemmsmith.artifact.fusion import Fusion, read_fusion
from gemmsmith.artifact.measurement import Contest
from gemmsmith.codegen.render import render
from gemmsmith.reports import figures
from gemmsmith.reports.console import kernel_table, plain_console, plain_table, print_ending, say, summary_json
from gemmsmith.reports.encoding import any_encoding

WORDS = {
    "faster": "faster than",
    "tie": "a tie with",
    "slower": "slower than",
    "unsteady": "timed unsteadily beside",
}


def counted(operators: Iterable[str]) -> str:
    counts = Counter(operators).items()
    return ", ".join(name + f" ({count} times)" * (count > 1) for name, count in counts) or "nothing"


def conclusion(contest: Contest) -> str:
    alike = [name for name, speed in contest.speeds.items() if speed.label == contest.speed.label]
    return f"The whole function is {WORDS[contest.speed.label]} {' and '.join(alike)}."


def contest_table(contests: dict[str, Contest]) -> Table:
    """Each contest comes under what goes after its rivals' names."""
    table = plain_table("whole function, beside", "back to back", "time", "theirs", "in bursts", figures=slice(1, None))
    for suffix, contest in contests.items():
        for name, speed in contest.speeds.items():
            times = map(figures.duration, (speed.sustained_us, speed.torch_sustained_us))
            table.add_row(name + suffix, f"{speed.sustained_ratio:.2f}x {speed.label}", *times, f"{speed.ratio:.2f}x")
    return table


@any_encoding()
def print_fusion(fusion: Fusion, folder: Path) -> None:
    console = plain_console()
    say(console, f"{fusion.title}, on {fusion.device.name}", "bold")
    for part in fusion.program.parts:
        say(console, f"{part.name}: {part.problem}" + f", called {part.calls} times" * (part.calls > 1))
        say(console, f"  fused: {', '.join(part.fused)}")
    say(console, f"left on torch: {counted(fusion.program.all_left)}")
    if contest := fusion.contest:
        console.print(kernel_table({f"{name}/": manifest for name, manifest in fusion.manifests(folder).items()}))
        console.print(contest_table({"": contest}))
        if not contest.compiled:
            say(console, f"torch.compile failed, so it has no figure: {contest.compile_error}", "yellow")
        say(console, conclusion(contest), "yellow" if contest.speed.label == "slower" else None)
    print_ending(console, fusion, folder)


def fusion_json(fusion: Fusion, folder: Path) -> dict[str, object]:
    """The manifest, with the figures that follow from it, and each part's in place of its name."""
    parts = {name: summary_json(manifest, folder / name) for name, manifest in fusion.manifests(folder).items()}
    results = fusion.contest.figures() if fusion.contest else {}
    return {"folder": str(folder), "results": results, **fusion.as_json(), "measured": fusion.measured, "parts": parts}


def render_page(folder: Path) -> bytes:
    fusion = read_fusion(folder)
    page = render(
        "report/fused.html.j2",
        fusion=fusion,
        manifests=fusion.manifests(folder),
        edited=fusion.edited_sources(folder),
        left=counted(fusion.program.all_left),
        conclusion=fusion.contest and conclusion(fusion.contest),
        figures=figures,
    )
    return page.encode(errors="replace")
