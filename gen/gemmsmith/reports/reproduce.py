"""Checks a folder against its record: its sources, their results and their speed."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from gemmsmith.artifact.kinds import Record
from gemmsmith.artifact.manifest import Environment, Manifest, read_manifest, source_hash
from gemmsmith.artifact.measurement import Speed
from gemmsmith.artifact.sources import folder_sources, native_build, recorded_configs
from gemmsmith.errors import GemmsmithError
from gemmsmith.reports import figures
from gemmsmith.reports.reproduction import Difference, Finding, Outcome, Reproduction, Rerun, check_tolerance
from gemmsmith.runtime.cache import find_library
from gemmsmith.runtime.cache_location import writable_cache
from gemmsmith.runtime.compiling import usable_cores
from gemmsmith.targets.device import USABLE_MEMORY, Device
from gemmsmith.tuning import tasks
from gemmsmith.tuning.kernel_tuner import CONTRACT_PATIENCE, hang_limit_s
from gemmsmith.tuning.rejection import Rejection
from gemmsmith.tuning.saved import Libraries, build_saved, untuned_faults
from gemmsmith.tuning.worker import Worker

TOLERANCE = 0.10
TIMINGS = 3  # at most: a kernel is slower only if every one of them says so
TORCH_LAG = 1.5  # past this, the device is hardly in the state in which the record was taken
MACHINES_FAULT = ("memory", "launch")  # the causes of a Rejection that say nothing about the results


class Unfit(GemmsmithError):
    """This machine cannot run the folder."""


def reproduce(
    folder: Path, tolerance: float = TOLERANCE, device: str | None = None, watch: Callable[[str], None] = lambda _: None
) -> Reproduction:
    """Reads `folder` and writes nothing there. None of it is built or imported unless all hashes match."""
    check_tolerance(tolerance)
    manifest = read_manifest(folder)
    result = Reproduction(manifest, tolerance, template_changes(manifest))
    result.findings += edits(manifest, folder)
    if not result.findings:
        with scratch_cache() as scratch, Worker(device or manifest.device.kind) as worker:
            try:
                Reproducer(folder, result, worker, watch).run(scratch)
            except Unfit as error:
                result.findings.append(Finding(Outcome.CANNOT_RUN, str(error)))
    return result


def edits(record: Record, folder: Path) -> list[Finding]:
    return [
        Finding(Outcome.EDITED, f"{name} {'does not match its hash' if (folder / name).exists() else 'is missing'}")
        for name in record.edited_sources(folder)
    ]


def template_changes(manifest: Manifest) -> list[str]:
    """Why today's templates would not render the recorded sources; nothing if they would."""
    configs, obstacles = recorded_configs(manifest)
    if obstacles:
        return list(dict.fromkeys(obstacles.values()))
    sources = folder_sources(manifest.problem, manifest.device, configs, manifest.command, manifest.model)
    hashes = {name: source_hash(text) for name, text in sources.items()}
    return [f"{name} would differ" for name, recorded in manifest.sources.items() if hashes.get(name) != recorded]


def differences(manifest: Record, device: Device, environment: Environment) -> list[Difference]:
    def facts(device: Device, environment: Environment) -> dict[str, str]:
        return {
            "device": device.name,
            "architecture": device.arch,
            "threads" if manifest.device.kind == "cpu" else "multiprocessors": str(device.units),
            "shared memory": figures.size(device.smem_bytes),
            "memory": figures.size(device.memory_bytes),
            **asdict(environment),
        }

    recorded, here = facts(manifest.device, manifest.environment), facts(device, environment)
    known = recorded if manifest.measured else ("architecture", "gemmsmith", "python")
    return [Difference(name, recorded[name], here[name]) for name in known if recorded[name] != here[name]]


@contextlib.contextmanager
def scratch_cache() -> Iterator[Path]:
    """An empty kernel cache for this process and its workers, so that no earlier build stands in for the sources."""
    before, native = os.environ.get("GEMMSMITH_CACHE"), None
    with contextlib.suppress(OSError):
        native = find_library(*native_build())  # it is no kernel, and slow to build
    with tempfile.TemporaryDirectory(prefix="gemmsmith-") as scratch:
        os.environ["GEMMSMITH_CACHE"] = str(Path(scratch, "cache"))
        try:
            if native:
                shutil.copytree(native.parents[1], writable_cache() / native.parents[1].name)
            yield Path(scratch)
        finally:
            if before is None:
                del os.environ["GEMMSMITH_CACHE"]
            else:
                os.environ["GEMMSMITH_CACHE"] = before


def fall(recorded: Speed, measured: Speed, tolerance: float) -> str:
    excess = f"by {1 - measured.ratio / recorded.ratio:.1%} where {tolerance:.1%} is tolerated"
    return f"the ratio to torch fell from {figures.ratio(recorded.ratio)} to {figures.ratio(measured.ratio)}, {excess}"


class Reproducer:
    """The part that needs the device. It fills in `result`."""

    def __init__(self, folder: Path, result: Reproduction, worker: Worker, watch: Callable[[str], None]) -> None:
        self.folder, self.result, self.worker, self.watch = folder, result, worker, watch
        self.manifest = result.manifest

    def run(self, scratch: Path) -> None:
        self.watch("looking at the device")
        self.inspect()
        if load_percent := self.worker.require(tasks.foreign_load_percent):
            self.result.warnings.append(f"other work keeps the GPU {load_percent}% busy, so the timings are in doubt")
        self.watch("compiling")
        libraries = self.build(scratch / "build")
        for role in self.manifest.kernels:
            rerun = self.result.reruns[role] = Rerun()
            (library,) = libraries[role].values()
            self.watch(f"{role}: checking accuracy")
            limit_s = CONTRACT_PATIENCE * hang_limit_s(self.prepare(role))
            try:
                rerun.accuracy = self.worker.call(tasks.judge, library, limit_s=limit_s)
                self.judge_results(role, rerun)
                self.watch(f"{role}: timing")
                self.judge_speed(role, rerun, limit_s)
            except Rejection as rejection:
                self.reject(role, rejection)
        self.watch("checking the kernels for other shapes")
        for name, fault in untuned_faults(self.worker, self.manifest, libraries):
            self.reject(name, fault)

    def inspect(self) -> None:
        manifest, recorded = self.manifest, self.manifest.device
        try:
            device, environment = self.worker.require(tasks.describe)
        except GemmsmithError as error:
            raise Unfit(f"the kernels are for {recorded.arch}, and {error}") from None
        self.result.device, self.result.differences = device, differences(manifest, device, environment)
        if device.arch != recorded.arch:
            raise Unfit(f"the kernels are for {recorded.arch}, and {device.name} is {device.arch}")
        need_bytes = max(manifest.problem.spec(role).traffic_bytes for role in manifest.kernels)
        if need_bytes > USABLE_MEMORY * device.memory_bytes:
            room = f"{USABLE_MEMORY:.0%} of {figures.size(device.memory_bytes)}"
            raise Unfit(f"the operands and result need {figures.size(need_bytes)}, and may use {room}")

    def build(self, scratch: Path) -> Libraries:
        try:
            return build_saved(self.folder, self.manifest, scratch, usable_cores())
        except GemmsmithError as error:
            raise Unfit(str(error)) from None

    def prepare(self, role: str) -> float:
        """Runs only torch, so a failure is the machine's."""
        try:
            return self.worker.call(tasks.prepare, self.manifest.problem.spec(role), self.manifest.seed)
        except Rejection as rejection:
            raise Unfit(f"the operands of {role} could not be set up ({rejection})") from None

    def judge_results(self, role: str, rerun: Rerun) -> None:
        assert rerun.accuracy
        if failures := rerun.accuracy.failures:
            others = f" ({len(failures)} families fail in all)" if len(failures) > 1 else ""
            self.find(Outcome.WRONG, role, f"{failures[0]}{others}")
        recorded = self.manifest.kernels[role].accuracy
        if recorded and self.result.compares_bits:
            rerun.same_bits = rerun.accuracy.checksum == recorded.checksum
            if not rerun.same_bits and self.result.differs("torch"):
                self.result.warnings.append(f"{role} gave other bits, but another torch may draw other inputs")
            elif not rerun.same_bits and self.manifest.upgraded:
                self.result.warnings.append(f"{role} gave other bits, but the recorded ones are from before an upgrade")
            elif not rerun.same_bits:
                self.find(Outcome.WRONG, role, f"seed {self.manifest.seed} gave other bits than the recorded ones")

    def judge_speed(self, role: str, rerun: Rerun, limit_s: float) -> None:
        manifest, recorded = self.manifest, self.manifest.kernels[role].speed
        least = recorded.ratio * (1 - self.result.tolerance) if recorded and self.result.judges_speed else 0.0
        arguments = (self.folder.absolute(), manifest.problem, role, manifest.seed)
        while rerun.speed is None or (rerun.speed.ratio < least and rerun.timings < TIMINGS):
            speed = self.worker.call(tasks.measure, *arguments, limit_s=limit_s)
            rerun.speed = max(speed, rerun.speed or speed, key=lambda timing: timing.ratio)
            rerun.timings += 1
        if rerun.speed.unsteady:
            self.result.warnings.append(f"timings of {role} were unsteady: is the device busy with other work?")
        if recorded and least and (lag := rerun.speed.torch_us / recorded.torch_us) > TORCH_LAG:
            self.result.warnings.append(f"torch itself took {lag:.1f} times as long as recorded on {role}")
        if recorded and rerun.speed.ratio < least:
            self.find(Outcome.SLOWER, role, fall(recorded, rerun.speed, self.result.tolerance))

    def reject(self, name: str, rejection: Rejection) -> None:
        self.find(Outcome.CANNOT_RUN if rejection.cause in MACHINES_FAULT else Outcome.WRONG, name, rejection)

    def find(self, outcome: Outcome, role: str, what: object) -> None:
        self.result.findings.append(Finding(outcome, f"{role}: {what}"))
