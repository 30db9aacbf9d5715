"""`reproduce` for the module of one product: each kernel's accuracy, bits and speed."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from rich.console import Console

from gemmsmith.artifact.manifest import Manifest, source_hash
from gemmsmith.artifact.measurement import Accuracy, Speed
from gemmsmith.artifact.sources import folder_sources, recorded_configs
from gemmsmith.errors import GemmsmithError
from gemmsmith.reports import figures
from gemmsmith.reports.console import plain_table, printable, say
from gemmsmith.reports.reproduction import CannotRun, ExitStatus, Reproduction
from gemmsmith.runtime.compiling import usable_cores
from gemmsmith.targets.device import USABLE_MEMORY
from gemmsmith.tuning import tasks
from gemmsmith.tuning.kernel_tuner import CONTRACT_PATIENCE, hang_limit_s
from gemmsmith.tuning.rejection import Rejection
from gemmsmith.tuning.saved import Libraries, build_saved, untuned_faults
from gemmsmith.tuning.worker import Worker

TORCH_LAG = 1.5  # if torch is this much slower than recorded, the device is in another state than it was


@dataclass
class Rerun:
    """One kernel's new measurements, as far as they came."""

    accuracy: Accuracy | None = None
    same_bits: bool | None = None  # None where they were not compared
    speed: Speed | None = None  # the best of `timings`
    timings: int = 0


class ModuleReproduction(Reproduction[Manifest]):
    def __init__(self, folder: Path, record: Manifest, tolerance: float, watch: Callable[[str], None]) -> None:
        super().__init__(folder, record, tolerance, watch)
        self.reruns: dict[str, Rerun] = {}  # by role
        self.template_changes = template_changes(record)

    @property
    def title(self) -> str:
        return f"{self.record.problem}, {self.record.problem.arithmetic}"

    def rerun(self, worker: Worker, scratch: Path) -> None:
        assert self.device
        manifest = self.record
        need_bytes = max(manifest.problem.spec(role).traffic_bytes for role in manifest.kernels)
        if need_bytes > USABLE_MEMORY * self.device.memory_bytes:
            room = f"{USABLE_MEMORY:.0%} of {figures.size(self.device.memory_bytes)}"
            raise CannotRun(f"the operands and result need {figures.size(need_bytes)}, and may use {room}")
        self.watch("compiling")
        libraries = self.build(scratch / "build")
        for role in manifest.kernels:
            rerun = self.reruns[role] = Rerun()
            (library,) = libraries[role].values()
            self.watch(f"{role}: checking accuracy")
            try:
                torch_us = worker.call(tasks.prepare, manifest.problem.spec(role), manifest.seed)
            except Rejection as rejection:  # only torch has run, so it is the machine's fault
                raise CannotRun(f"the operands of {role} could not be set up ({rejection})") from None
            limit_s = CONTRACT_PATIENCE * hang_limit_s(torch_us)
            try:
                rerun.accuracy = worker.call(tasks.judge, library, limit_s=limit_s)
                self.judge_results(role, rerun)
                self.watch(f"{role}: timing")
                self.judge_speed(worker, role, rerun, limit_s)
            except Rejection as rejection:
                self.find_failure(role, rejection.cause, rejection)
        self.watch("checking the kernels for other shapes")
        for name, fault in untuned_faults(worker, manifest, libraries):
            self.find_failure(name, fault.cause, fault)

    def build(self, scratch: Path) -> Libraries:
        try:
            return build_saved(self.folder, self.record, scratch, usable_cores())
        except GemmsmithError as error:
            raise CannotRun(str(error)) from None

    def judge_results(self, role: str, rerun: Rerun) -> None:
        assert rerun.accuracy
        if failures := rerun.accuracy.failures:
            others = f" ({len(failures)} kinds of input fail in all)" if len(failures) > 1 else ""
            self.find(ExitStatus.WRONG, role, f"{failures[0]}{others}")
        recorded = self.record.kernels[role].accuracy
        if recorded and self.compares_bits:
            rerun.same_bits = rerun.accuracy.checksum == recorded.checksum
            if not rerun.same_bits and self.differs("torch"):
                self.warnings.append(f"{role} gave other bits, but another torch may draw other inputs")
            elif not rerun.same_bits and self.record.upgraded:
                self.warnings.append(f"{role} gave other bits, but the recorded ones are from before an upgrade")
            elif not rerun.same_bits:
                self.find(ExitStatus.WRONG, role, f"seed {self.record.seed} gave other bits than the recorded ones")

    def judge_speed(self, worker: Worker, role: str, rerun: Rerun, limit_s: float) -> None:
        recorded = self.record.kernels[role].speed
        arguments = (self.folder.absolute(), self.record.problem, role, self.record.seed)
        speed, rerun.timings = self.best_timing(
            role,
            recorded.ratio if recorded else None,
            lambda: worker.call(tasks.measure, *arguments, limit_s=limit_s),
            lambda speed: speed.ratio,
        )
        rerun.speed = speed
        if speed.unsteady:
            self.warnings.append(f"timings of {role} were unsteady: is the device busy with other work?")
        if recorded and self.judges_speed and (lag := speed.torch_us / recorded.torch_us) > TORCH_LAG:
            self.warnings.append(f"torch itself took {lag:.1f} times as long as recorded on {role}")

    def show_figures(self, console: Console) -> None:
        table = plain_table("kernel", "", "recorded", "measured", figures=slice(2, None), collapse_padding=False)
        for role, rerun in self.reruns.items():
            winner = self.record.kernels[role]
            recorded, measured = cells(winner.speed, winner.accuracy), cells(rerun.speed, rerun.accuracy)
            for row, name in enumerate(recorded | measured):
                table.add_row("" if row else role, name, recorded.get(name, "-"), measured.get(name, "-"))
            table.add_section()
        if self.reruns:
            console.print(table)
        for role, rerun in self.reruns.items():
            if rerun.timings > 1:
                say(console, f"{role} fell short at first, so it was timed {rerun.timings} times. The best is shown.")
        if changes := "; ".join(self.template_changes):
            say(console, f"Templates: today's would not render the recorded sources: {changes}.")
        else:
            say(console, "Templates: today's would render the recorded sources.")

    def figures_json(self) -> dict[str, object]:
        def side(speed: Speed | None, accuracy: Accuracy | None) -> dict[str, object]:
            return {"speed": speed.figures() if speed else None, "accuracy": asdict(accuracy) if accuracy else None}

        kernels = {
            role: {
                "recorded": side(winner.speed, winner.accuracy),
                "measured": side(rerun.speed, rerun.accuracy),
                "same_bits": rerun.same_bits,
                "timings": rerun.timings,
            }
            for role, winner in self.record.kernels.items()
            for rerun in [self.reruns.get(role, Rerun())]
        }
        changes = self.template_changes
        return {"kernels": kernels, "same_templates": not changes, "template_changes": changes}

    def claims(self) -> Iterator[str]:
        if all(rerun.same_bits for rerun in self.reruns.values()):
            yield "the bits are the same"
        if self.judges_speed:
            yield f"no ratio to torch in bursts fell by more than {100 * self.tolerance:g}%"


def template_changes(manifest: Manifest) -> list[str]:
    """Why today's templates would not render the recorded sources; nothing if they would."""
    configs, obstacles = recorded_configs(manifest)
    if obstacles:
        return list(dict.fromkeys(obstacles.values()))
    sources = folder_sources(manifest.problem, manifest.device, configs, manifest.command, manifest.model)
    hashes = {name: source_hash(text) for name, text in sources.items()}
    return [f"{name} would differ" for name, recorded in manifest.sources.items() if hashes.get(name) != recorded]


def cells(speed: Speed | None, accuracy: Accuracy | None) -> dict[str, str]:
    found: dict[str, str] = {}
    if speed:
        found |= {
            "vs torch, back to back": f"{figures.ratio(speed.sustained_ratio)} {speed.label}",
            "in bursts": figures.ratio(speed.ratio),
            "its 95% interval": figures.interval(speed),
            "time in bursts": figures.duration(speed.time_us),
            "torch's time in bursts": figures.duration(speed.torch_us),
        }
    if accuracy:
        normal, count = accuracy.verdicts[0], len(accuracy.verdicts)
        found |= {
            "error (torch's)": f"{figures.error(normal.ours.norm)} ({figures.error(normal.torch.norm)})",
            "kinds of input": f"{count - len(accuracy.failures)} of {count} pass",
            "output bits": printable(accuracy.checksum),
        }
    return found
