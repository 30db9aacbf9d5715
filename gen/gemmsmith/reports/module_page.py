"""The page of one problem's module."""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path

from gemmsmith.artifact.manifest import Manifest, Winner, read_manifest
from gemmsmith.artifact.measurement import RESAMPLES, TIE, Ceilings
from gemmsmith.artifact.trials import TRIALS, Trial, read_trials
from gemmsmith.codegen.render import render
from gemmsmith.interrupts import uninterrupted
from gemmsmith.protocol.operator import BaseSpec, on_tensor_cores
from gemmsmith.reports import figures
from gemmsmith.reports.history import History, history
from gemmsmith.reports.roofline import Roofline, roofline, tflops, torch_roofline

PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")  # Okabe and Ito's, for colour blindness
ROLE_COLOURS = ("#3b3fa8", "#8f7be8", "#e0559b")


@dataclass(frozen=True)
class KernelSection:
    role: str
    spec: BaseSpec
    winner: Winner
    history: History
    roofline: Roofline | None


@dataclass(frozen=True)
class Scale:
    """A logarithmic strip on the page."""

    low: float
    high: float

    def percent(self, value: float) -> float:
        return round(
            100 * math.log(min(max(value, self.low), self.high) / self.low) / math.log(self.high / self.low), 1
        )


def ratio_scale(kernels: list[KernelSection]) -> Scale:
    """Has torch in the middle, and room for every kernel's ratio."""
    ends = [kernel.winner.speed.sustained_ratio for kernel in kernels if kernel.winner.speed]
    reach = max([1.25, *ends, *(1 / end for end in ends)]) ** 1.1
    return Scale(1 / reach, reach)


def error_scale(kernels: list[KernelSection]) -> Scale:
    """Whole decades around the errors, leaving out those that are zero or that miss the result entirely."""
    verdicts = [verdict for kernel in kernels if kernel.winner.accuracy for verdict in kernel.winner.accuracy.verdicts]
    norms = [side.norm for verdict in verdicts for side in (verdict.ours, verdict.torch)]
    decades = [math.floor(math.log10(norm)) for norm in norms if 1e-12 < norm < 1] or [-8]
    return Scale(10.0 ** min(decades), 10.0 ** (max(decades) + 1))


def kernels_of(manifest: Manifest, trials: list[Trial]) -> list[KernelSection]:
    kernels = []
    for role in manifest.problem.roles:
        if winner := manifest.kernels.get(role):
            spec = manifest.problem.spec(role)
            roof = (
                roofline(spec, on_tensor_cores(spec, winner.family), manifest.ceilings) if manifest.ceilings else None
            )
            kernels.append(KernelSection(role, spec, winner, history(trials, role, winner), roof))
    return kernels


def pictures(kernels: list[KernelSection], ceilings: Ceilings | None, colours: dict[str, str]) -> dict[str, str]:
    """The search of each role that has one to show, and "roofline"."""
    searched = [kernel for kernel in kernels if kernel.history.points]
    roofed = [(k.roofline, k.winner.speed, colours[k.role]) for k in kernels if k.roofline and k.winner.speed]
    if not searched and not roofed:
        return {}
    with uninterrupted():
        from gemmsmith.reports import plots  # matplotlib takes longer to import than `emit` takes to run

    drawn = {}
    if roofed and ceilings:
        drawn["roofline"] = plots.roofline_plot(roofed, torch_roofline(kernels[0].spec, ceilings))
    for kernel in searched:
        speed = kernel.winner.speed
        drawn[kernel.role] = plots.search_plot(kernel.history, speed.torch_us if speed else None, colours)
    return drawn


def count_lines(path: Path) -> int:
    return sum(bool(line.strip()) for line in path.read_bytes().splitlines()) if path.exists() else 0


def render_module_report(folder: Path) -> bytes:
    manifest, trials = read_manifest(folder), read_trials(folder / TRIALS)
    kernels = kernels_of(manifest, trials)
    families = sorted({family for kernel in kernels for family in kernel.history.families}, reverse=True)
    colours = dict(zip(families, itertools.cycle(PALETTE)))
    role_colours = dict(zip(manifest.problem.roles, itertools.cycle(ROLE_COLOURS)))
    page = render(
        "report/page.html.j2",
        manifest=manifest,
        kernels=kernels,
        unread_lines=count_lines(folder / TRIALS) - len(trials),
        edited=manifest.edited_sources(folder),
        pictures=pictures(kernels, manifest.ceilings, colours | role_colours),
        family_colours=colours,
        role_colours=role_colours,
        ratio_scale=ratio_scale(kernels),
        error_scale=error_scale(kernels),
        figures=figures,
        tflops=tflops,
        tie=TIE,
        resamples=RESAMPLES,
    )
    return page.encode(errors="replace")
