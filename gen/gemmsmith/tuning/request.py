"""What the user asked `tune` or `emit` for, checked as far as it can be without a device."""

import math
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from gemmsmith.artifact.destination import Destination, check_name
from gemmsmith.artifact.model import Model
from gemmsmith.errors import InputError, check_choice
from gemmsmith.protocol.config import Config
from gemmsmith.protocol.operator import BaseProblem, operator_named, ranked_configs
from gemmsmith.runtime.compiling import usable_cores
from gemmsmith.targets.device import GIB, USABLE_MEMORY, Device

DEFAULT_TRIALS = {"cuda": 32, "cpu": 12}


def default_jobs(tuners: int = 1) -> int:
    """Compilers at once, for each of the tuners that share this machine. Two extra keep the cores busy."""
    return usable_cores() // tuners + 2


def check_options(name: str | None, seed: int, **amounts: float | None) -> None:
    if name is not None:
        check_name(name)
    for flag, value in amounts.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"--{flag} must be a positive number, not {value}")
    if not 0 <= seed < 1 << 32:
        raise InputError(f"--seed must be from 0 to {(1 << 32) - 1}, not {seed}")


@dataclass(frozen=True)
class Request:
    problem: BaseProblem
    name: str | None = None
    out: Path = Path("tuned")
    backward: bool = True
    family: str | None = None
    force: bool = False
    device: str | None = None
    trials: int | None = None  # a kernel
    seconds: float | None = None  # in all
    seed: int = 0
    jobs: int | None = None
    model: Model | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        check_options(self.name, self.seed, trials=self.trials, seconds=self.seconds, jobs=self.jobs)
        if self.family is not None:
            check_choice("family", self.family, operator_named(self.problem.op).families)
        self.problem.tuned_roles(self.backward)

    @property
    def roles(self) -> tuple[str, ...]:
        return self.problem.tuned_roles(self.backward)

    def destination(self, device: Device) -> Destination:
        return Destination(self.out, self.name or self.problem.default_name(device.arch))

    def trial_limit(self, device: Device) -> int | None:
        """With only --seconds, the clock is the limit."""
        return self.trials or (None if self.seconds else DEFAULT_TRIALS[device.kind])

    def candidates(self, device: Device) -> dict[str, dict[Config, float]]:
        """By role, every legal config and its estimate. Raises InputError if the device cannot serve."""
        self.problem.check_device(device)
        candidates = {}
        for role in self.roles:
            spec = self.problem.spec(role)
            if spec.traffic_bytes > USABLE_MEMORY * device.memory_bytes:
                raise InputError(
                    f"{self.problem} is too large for {device.name}: {role} needs {spec.traffic_bytes / GIB:,.1f} GiB"
                    f" for its operands and result, and may use {USABLE_MEMORY:.0%}"
                    f" of {device.memory_bytes / GIB:.1f} GiB"
                )
            # A gradient has another shape, which the family that was asked for may not serve.
            insist = role == "forward" or (
                self.family is not None and spec.config(self.family, {}).suits(spec.real, device)
            )
            candidates[role] = ranked_configs(spec, device, self.family if insist else None)
        return candidates

    def problem_words(self) -> list[str]:
        """The shapes and their flags, or a problem file and the flags that it leaves open."""
        if self.model is None:
            return self.problem.arguments()
        return [self.model.file, *self.problem.arguments_beside_file()]

    def command(self, verb: str, device: Device) -> str:
        """The command that makes the same folder on any machine, so without paths and core counts."""
        options: dict[str, object] = {"name": self.name, "family": self.family}
        if verb == "emit":
            options["arch"] = device.arch
        else:
            options |= {
                "device": device.kind,
                "trials": self.trial_limit(device),
                "seconds": self.seconds,
                "seed": self.seed,
            }
        words = ["gemmsmith", verb, *self.problem_words(), *["--no-backward"] * (not self.backward)]
        for flag, value in options.items():
            words += [] if value is None else [f"--{flag}", str(value)]
        return shlex.join(words)
