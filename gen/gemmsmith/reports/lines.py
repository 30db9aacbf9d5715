"""What a listing says of each kind of folder."""

from dataclasses import dataclass, field
from pathlib import Path

from gemmsmith.artifact.fusion import read_fusion
from gemmsmith.artifact.kinds import Record
from gemmsmith.artifact.library import read_library
from gemmsmith.artifact.manifest import read_manifest
from gemmsmith.artifact.records import OUTDATED
from gemmsmith.protocol.operator import arithmetic_name
from gemmsmith.reports.console import printable
from gemmsmith.reports.library import band_of, points_of


@dataclass(frozen=True)
class Line:
    folder: str
    state: str  # damaged, edited, outdated, unmeasured or measured: the first that applies
    detail: str = ""
    problem: str | None = None
    device: str | None = None
    arch: str | None = None
    verdict: str | None = None  # the forward kernel's or the whole function's, in a loop
    speedup: float | None = None
    gradients: dict[str, dict[str, object]] = field(default_factory=dict)  # by role, the same two

    @property
    def cells(self) -> list[str]:
        gradients = ", ".join(verdict_cell(one["verdict"], one["speedup"]) for one in self.gradients.values())
        device = self.device if self.device == self.arch else f"{self.device} ({self.arch})"
        cells = (self.folder, self.problem, device, verdict_cell(self.verdict, self.speedup), gradients)
        return [printable(cell or "") for cell in (*cells, ": ".join(filter(None, [self.state, self.detail])))]


def verdict_cell(verdict: object, speedup: object) -> str:
    """An unsteady timing proves nothing, so it shows no figure."""
    shown = isinstance(speedup, float) and verdict != "unsteady"
    return f"{speedup:.2f}x {verdict}" if shown else str(verdict or "")


def state_of(record: Record, edited: list[str]) -> tuple[str, str]:
    """And its detail."""
    if edited:
        return "edited", ", ".join(edited)
    if OUTDATED in record.quirks:
        return "outdated", "`gemmsmith upgrade` mends it"
    return "measured" if record.measured else "unmeasured", ""


def module_line(folder: Path) -> Line:
    manifest = read_manifest(folder)
    problem, device, edited = manifest.problem, manifest.device, manifest.edited_sources(folder)
    state, detail = state_of(manifest, edited)
    arithmetic = arithmetic_name(problem.arithmetic, problem.precision)
    name = f"{problem} in {arithmetic}" + f", any {problem.dynamic}" * bool(problem.dynamic)
    speeds = {role: winner.speed for role, winner in manifest.kernels.items() if winner.speed}
    forward = speeds.pop("forward", None)
    verdict, speedup = (forward.label, forward.sustained_ratio) if forward else ("never measured", None)
    gradients = {role: {"verdict": speed.label, "speedup": speed.sustained_ratio} for role, speed in speeds.items()}
    return Line(str(folder), state, detail, name, device.name, device.arch, verdict, speedup, gradients)


def library_line(folder: Path) -> Line:
    library = read_library(folder)
    edited, points = library.edited_sources(folder), points_of(library, library.held_out)
    band = band_of(points) if points else None
    verdict = (f"on average, serving {band.served} of {band.shapes} shapes", band.use) if band else (None, None)
    facts = (library.title, library.device.name, library.device.arch)
    return Line(str(folder), *state_of(library, edited), *facts, *verdict)


def fusion_line(folder: Path) -> Line:
    fusion = read_fusion(folder)
    fusion.manifests(folder)  # a damaged part is heard of as such
    edited, contest = fusion.edited_sources(folder), fusion.contest
    verdict = (contest.speed.label, contest.speed.sustained_ratio) if contest else ("never measured", None)
    return Line(str(folder), *state_of(fusion, edited), fusion.title, fusion.device.name, fusion.device.arch, *verdict)
