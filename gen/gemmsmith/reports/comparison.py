"""Prints a reproduction: recorded beside measured, then the conclusion."""

from collections.abc import Iterator

from rich import box
from rich.table import Table

from gemmsmith.artifact.measurement import Accuracy, Speed
from gemmsmith.reports import figures
from gemmsmith.reports.console import plain_console
from gemmsmith.reports.reproduction import Outcome, Reproduction

HEADINGS = {
    Outcome.EDITED: "Sources edited",
    Outcome.CANNOT_RUN: "Cannot run on this machine",
    Outcome.WRONG: "Wrong results",
    Outcome.SLOWER: "Slower",
}


def printable(text: str) -> str:
    """One line, in which a stranger's manifest or a compiler cannot send the terminal an order."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in " ".join(text.splitlines()))


def cells(speed: Speed | None, accuracy: Accuracy | None) -> dict[str, str]:
    found: dict[str, str] = {}
    if speed:
        found |= {
            "vs torch, back to back": f"{figures.ratio(speed.sustained_ratio)} {speed.label}",
            "in bursts": figures.ratio(speed.ratio),
            "95% interval": figures.interval(speed),
            "time in bursts": figures.duration(speed.time_us),
            "torch's": figures.duration(speed.torch_us),
        }
    if accuracy:
        normal, count = accuracy.verdicts[0], len(accuracy.verdicts)
        found |= {
            "error (torch's)": f"{figures.error(normal.ours.norm)} ({figures.error(normal.torch.norm)})",
            "input families": f"{count - len(accuracy.failures)} of {count} pass",
            "output bits": printable(accuracy.checksum),
        }
    return found


def side_by_side(result: Reproduction) -> Table:
    table = Table("kernel", "", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("recorded", "measured"):
        table.add_column(heading, justify="right")
    for role, rerun in result.reruns.items():
        winner = result.manifest.kernels[role]
        recorded, measured = cells(winner.speed, winner.accuracy), cells(rerun.speed, rerun.accuracy)
        for row, name in enumerate(recorded | measured):
            table.add_row("" if row else role, name, recorded.get(name, "-"), measured.get(name, "-"))
        table.add_section()
    return table


def remarks(result: Reproduction) -> Iterator[str]:
    if result.outcome != Outcome.EDITED:
        yield f"Sources: all {len(result.manifest.sources)} match their hashes."
    if result.template_changes:
        yield f"Templates: today's would not render the recorded sources: {'; '.join(result.template_changes)}."
    else:
        yield "Templates: today's would render the recorded sources."
    if result.device and result.manifest.measured and not result.differences:
        yield "Environment: as recorded."
    for one in result.differences:
        yield f"Environment: {one.name} was {one.recorded or 'unknown'}, and is {one.here or 'unknown'} here."
    if not result.reruns:
        return
    if not result.manifest.measured:
        yield "This folder is unmeasured: it records no speed and no bits to compare with."
    elif not result.judges_speed:
        yield "This is not the recorded device: speed is shown but not judged, and bits are not compared."
    elif not result.compares_bits:
        yield "This is not the recorded compiler, or not its flags: bits are not compared."
    for role, rerun in result.reruns.items():
        if rerun.timings > 1:
            yield f"{role} fell short at first, so it was timed {rerun.timings} times. The best is shown."


def conclusion(result: Reproduction) -> str:
    """What a status of 0 vouches for, and no more."""
    claims = ["the accuracy contract holds"]
    if all(rerun.same_bits for rerun in result.reruns.values()):
        claims.append("the bits are the same")
    if result.judges_speed:
        claims.append(f"no ratio to torch in bursts fell by more than {100 * result.tolerance:g}%")
    return f"{'Reproduced' if result.manifest.measured else 'Checked'}: {', '.join(claims)}."


def print_comparison(result: Reproduction) -> None:
    console, manifest = plain_console(), result.manifest

    def say(text: str, style: str | None = None) -> None:
        console.print(printable(text), style=style, soft_wrap=True)

    origin = f"recorded on {manifest.device.name}" if manifest.measured else f"emitted for {manifest.device.arch}"
    say(f"{manifest.name}: {manifest.problem}, {manifest.problem.arithmetic}, {origin}", "bold")
    if result.reruns:
        console.print(side_by_side(result))
    for remark in remarks(result):
        say(remark)
    for warning in result.warnings:
        say(f"warning: {warning}", "yellow")
    for outcome, heading in HEADINGS.items():
        for finding in result.findings:
            if finding.outcome == outcome:
                say(f"{heading}: {finding.text}", "bold red")
    if not result.findings:
        say(conclusion(result), "bold green")
