"""`reproduce` for a fused folder: each part as any module is checked, and then the whole function."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from rich.console import Console

from gemmsmith.artifact.fusion import Fusion
from gemmsmith.artifact.measurement import Agreement, Contest
from gemmsmith.reports.console import say
from gemmsmith.reports.fusion import contest_table
from gemmsmith.reports.module_reproduce import ModuleReproduction
from gemmsmith.reports.reproduction import ExitStatus, Reproduction
from gemmsmith.tuning import tasks
from gemmsmith.tuning.fusing import contest_of
from gemmsmith.tuning.rejection import Rejection
from gemmsmith.tuning.worker import Worker

WHOLE = "the whole function"


class FusionReproduction(Reproduction[Fusion]):
    def __init__(self, folder: Path, record: Fusion, tolerance: float, watch: Callable[[str], None]) -> None:
        super().__init__(folder, record, tolerance, watch)
        self.manifests = record.manifests(folder)
        self.parts: dict[str, ModuleReproduction] = {}  # as far as it came
        self.agreements: tuple[Agreement, ...] = ()
        self.contest: Contest | None = None

    def tell(self, name: str, text: str) -> None:
        self.watch(f"{name}: {text}")

    def rerun(self, worker: Worker, scratch: Path) -> None:
        for name, manifest in self.manifests.items():
            part = ModuleReproduction(self.folder / name, manifest, self.tolerance, partial(self.tell, name))
            self.parts[name], part.device, part.differences = part, self.device, self.differences
            part.rerun(worker, scratch)
            self.findings += [replace(finding, text=f"{name}/{finding.text}") for finding in part.findings]
            self.warnings += [f"{name}: {warning}" for warning in part.warnings]
        if self.status in (ExitStatus.REPRODUCED, ExitStatus.SLOWER):
            try:
                self.rerun_whole(worker, self.folder.absolute(), partial(self.tell, "whole"))
            except Rejection as rejection:
                self.find_failure(WHOLE, rejection.cause, rejection)

    def rerun_whole(self, worker: Worker, folder: Path, watch: Callable[[str], None]) -> None:
        watch("checking against torch")
        self.agreements, _ = worker.call(tasks.check_whole, folder)
        for wrong in (one for one in self.agreements if not one.passed):
            self.find(ExitStatus.WRONG, WHOLE, wrong)
        if self.status == ExitStatus.WRONG:
            return
        watch("timing")
        contest = contest_of(worker, folder, watch)
        first = [contest.eager]
        best, _ = self.best_timing(
            WHOLE,
            self.record.contest.eager.ratio if self.record.contest else None,
            lambda: first.pop() if first else worker.call(tasks.beside_eager, folder),
            lambda speed: speed.ratio,
        )
        self.contest = replace(contest, eager=best)

    def show_figures(self, console: Console) -> None:
        for name, part in self.parts.items():
            say(console, f"{name}: {part.record.problem}", "bold")
            part.show_figures(console)
        if self.contest:
            recorded = {", recorded": self.record.contest} if self.record.contest else {}
            console.print(contest_table(recorded | {", measured": self.contest}))
            if not self.contest.compiled:
                say(console, f"torch.compile failed, so it has no figure: {self.contest.compile_error}", "yellow")

    def figures_json(self) -> dict[str, object]:
        def side(contest: Contest | None, agreements: tuple[Agreement, ...]) -> dict[str, object]:
            return {"speed": contest.figures() if contest else None, "agreements": list(map(asdict, agreements))}

        return {
            "parts": {name: part.as_json() for name, part in self.parts.items()},
            "recorded": side(self.record.contest, self.record.agreements),
            "measured": side(self.contest, self.agreements),
        }

    def claims(self) -> Iterator[str]:
        yield "the whole function agrees with torch"
        if self.judges_speed:
            yield f"no ratio to eager torch in bursts fell by more than {100 * self.tolerance:g}%"
