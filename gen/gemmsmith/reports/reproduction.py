"""What `reproduce` found, and the exit status that follows from it."""

import enum
from dataclasses import asdict, dataclass, field

from gemmsmith.artifact.manifest import Manifest
from gemmsmith.artifact.measurement import Accuracy, Speed
from gemmsmith.errors import InputError
from gemmsmith.targets.device import Device


class Outcome(enum.IntEnum):
    """Exit statuses. Where several apply, the first in this order stands."""

    EDITED = 3
    CANNOT_RUN = 6
    WRONG = 4
    SLOWER = 5
    REPRODUCED = 0


@dataclass(frozen=True)
class Finding:
    outcome: Outcome
    text: str


def outcome_of(findings: list[Finding]) -> Outcome:
    found = {finding.outcome for finding in findings}
    return next((outcome for outcome in Outcome if outcome in found), Outcome.REPRODUCED)


@dataclass(frozen=True)
class Difference:
    name: str
    recorded: str
    here: str


@dataclass
class Rerun:
    """One kernel's new measurements, as far as they came."""

    accuracy: Accuracy | None = None
    same_bits: bool | None = None  # None where they were not compared
    speed: Speed | None = None  # the best of `timings`
    timings: int = 0


@dataclass
class Reproduction:
    manifest: Manifest
    tolerance: float
    template_changes: list[str]
    device: Device | None = None  # None until it has been looked at
    differences: list[Difference] = field(default_factory=list)
    reruns: dict[str, Rerun] = field(default_factory=dict)  # by role
    findings: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def outcome(self) -> Outcome:
        return outcome_of(self.findings)

    def differs(self, *names: str) -> bool:
        return any(difference.name in names for difference in self.differences)

    @property
    def judges_speed(self) -> bool:
        """Only on the recorded model, with as many threads or multiprocessors."""
        same = not self.differs("device", "architecture", "threads", "multiprocessors")
        return self.manifest.measured and self.device is not None and same

    @property
    def compares_bits(self) -> bool:
        return self.judges_speed and not self.differs("compiler", "flags")

    def as_json(self) -> dict[str, object]:
        kernels = {
            role: {
                "recorded": figures_json(winner.speed, winner.accuracy),
                "measured": figures_json(rerun.speed, rerun.accuracy),
                "same_bits": rerun.same_bits,
                "timings": rerun.timings,
            }
            for role, winner in self.manifest.kernels.items()
            for rerun in [self.reruns.get(role, Rerun())]
        }
        return {
            "name": self.manifest.name,
            "status": int(self.outcome),
            "outcome": self.outcome.name.lower(),
            "findings": [{"status": int(finding.outcome), "text": finding.text} for finding in self.findings],
            "tolerance": self.tolerance,
            "speed_judged": self.judges_speed and any(rerun.speed for rerun in self.reruns.values()),
            "kernels": kernels,
            "differences": [asdict(difference) for difference in self.differences],
            "same_templates": not self.template_changes,
            "template_changes": self.template_changes,
            "warnings": self.warnings,
        }


def check_tolerance(tolerance: float) -> None:
    if not 0 <= tolerance < 1:
        raise InputError(f"--tolerance must be a fraction from 0 to below 1, such as 0.1, not {tolerance:g}")


def figures_json(speed: Speed | None, accuracy: Accuracy | None) -> dict[str, object]:
    return {"speed": speed.figures() if speed else None, "accuracy": asdict(accuracy) if accuracy else None}
