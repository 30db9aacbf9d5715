"""Checks a fused folder against its record: each part as any folder is checked, and then the whole."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

from gemmsmith.artifact.fusion import Fusion, read_fusion
from gemmsmith.artifact.measurement import Agreement, Contest
from gemmsmith.reports.comparison import HEADINGS, printable, remarks, side_by_side
from gemmsmith.reports.console import plain_console
from gemmsmith.reports.fusion import contest_table
from gemmsmith.reports.reproduce import (
    MACHINES_FAULT,
    TIMINGS,
    Reproducer,
    Unfit,
    edits,
    fall,
    scratch_cache,
    template_changes,
)
from gemmsmith.reports.reproduction import Finding, Outcome, Reproduction, check_tolerance, outcome_of
from gemmsmith.tuning import whole_tasks
from gemmsmith.tuning.fusing import contest_of
from gemmsmith.tuning.rejection import Rejection
from gemmsmith.tuning.worker import Worker


@dataclass
class FusionReproduction:
    fusion: Fusion
    tolerance: float
    parts: dict[str, Reproduction] = field(default_factory=dict)  # as far as it came
    agreements: tuple[Agreement, ...] = ()
    contest: Contest | None = None  # beside eager torch, the best of up to TIMINGS
    findings: list[Finding] = field(default_factory=list)  # the parts' too

    @property
    def judges_speed(self) -> bool:
        return self.fusion.measured and all(part.judges_speed for part in self.parts.values())

    def as_json(self) -> dict[str, object]:
        outcome = outcome_of(self.findings)
        return {
            "name": self.fusion.name,
            "status": int(outcome),
            "outcome": outcome.name.lower(),
            "findings": [{"status": int(finding.outcome), "text": finding.text} for finding in self.findings],
            "tolerance": self.tolerance,
            "speed_judged": self.contest is not None and self.judges_speed,
            "parts": {name: part.as_json() for name, part in self.parts.items()},
            "recorded": figures_json(self.fusion.contest, self.fusion.agreements),
            "measured": figures_json(self.contest, self.agreements),
        }


def figures_json(contest: Contest | None, agreements: tuple[Agreement, ...]) -> dict[str, object]:
    return {"speed": contest.figures() if contest else None, "agreements": list(map(asdict, agreements))}


def reproduce_fusion(
    folder: Path, tolerance: float, device: str | None, watch: Callable[[str], None]
) -> FusionReproduction:
    """Reads `folder` and writes nothing there. None of it is built or imported unless all hashes match."""
    check_tolerance(tolerance)
    result = FusionReproduction(read_fusion(folder), tolerance)
    manifests = result.fusion.manifests(folder)
    result.findings += edits(result.fusion, folder)
    if result.findings:
        return result

    def tell(name: str, text: str) -> None:
        watch(f"{name}: {text}")

    with scratch_cache() as scratch, Worker(device or result.fusion.device.kind) as worker:
        try:
            for name, manifest in manifests.items():
                part = result.parts[name] = Reproduction(manifest, tolerance, template_changes(manifest))
                Reproducer(folder / name, part, worker, partial(tell, name)).run(scratch)
                result.findings += [replace(finding, text=f"{name}/{finding.text}") for finding in part.findings]
            if outcome_of(result.findings) in (Outcome.REPRODUCED, Outcome.SLOWER):
                rerun_whole(folder.absolute(), result, worker, partial(tell, "whole"))
        except Unfit as error:
            result.findings.append(Finding(Outcome.CANNOT_RUN, str(error)))
        except Rejection as rejection:
            outcome = Outcome.CANNOT_RUN if rejection.cause in MACHINES_FAULT else Outcome.WRONG
            result.findings.append(Finding(outcome, f"the whole function: {rejection}"))
    return result


def rerun_whole(folder: Path, result: FusionReproduction, worker: Worker, watch: Callable[[str], None]) -> None:
    watch("checking against torch")
    result.agreements, _ = worker.call(whole_tasks.check, folder)
    if wrong := [one for one in result.agreements if not one.passed]:
        result.findings += [Finding(Outcome.WRONG, f"the whole function: {one}") for one in wrong]
        return
    watch("timing")
    result.contest = contest_of(worker, folder, watch)
    if (recorded := result.fusion.contest) and result.judges_speed:
        least, timings = recorded.eager.ratio * (1 - result.tolerance), [result.contest.eager]
        while timings[-1].ratio < least and len(timings) < TIMINGS:
            timings.append(worker.call(whole_tasks.beside_eager, folder))
        best = max(timings, key=lambda speed: speed.ratio)
        result.contest = replace(result.contest, eager=best)
        if best.ratio < least:
            text = f"the whole function: {fall(recorded.eager, best, result.tolerance)}"
            result.findings.append(Finding(Outcome.SLOWER, text))


def print_fusion_reproduction(result: FusionReproduction) -> None:
    console, fusion = plain_console(), result.fusion

    def say(text: str, style: str | None = None) -> None:
        console.print(printable(text), style=style, soft_wrap=True)

    origin = f"recorded on {fusion.device.name}" if fusion.measured else f"emitted for {fusion.device.arch}"
    say(f"{fusion.name}: {fusion.title}, {origin}", "bold")
    for name, part in result.parts.items():
        say(f"{name}: {part.manifest.problem}", "bold")
        if part.reruns:
            console.print(side_by_side(part))
        for remark in [*remarks(part), *(f"warning: {warning}" for warning in part.warnings)]:
            say(remark)
    if result.contest:
        recorded = {", recorded": fusion.contest} if fusion.contest else {}
        console.print(contest_table(recorded | {", measured": result.contest}))
        if not result.contest.compiled:
            say(f"torch.compile failed, so it has no figure: {result.contest.compile_error}", "yellow")
    for finding in result.findings:
        say(f"{HEADINGS[finding.outcome]}: {finding.text}", "bold red")
    if not result.findings:
        claims = ["the accuracy contract holds", "the whole function agrees with torch"]
        if result.judges_speed:
            claims.append(f"no ratio to eager torch in bursts fell by more than {100 * result.tolerance:g}%")
        say(f"{'Reproduced' if fusion.measured else 'Checked'}: {', '.join(claims)}.", "bold green")
