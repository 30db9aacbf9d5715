"""What the user asked `tune --any-shape` for, checked as far as it can be without a device."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gemmsmith.artifact.destination import Destination
from gemmsmith.errors import InputError
from gemmsmith.protocol.operator import DEFAULT_OPERATOR, BaseSpec, arithmetic_name, operator_named
from gemmsmith.targets.device import Device
from gemmsmith.tuning.request import check_options

DEFAULT_SECONDS = 330.0


@dataclass(frozen=True)
class LibraryRequest:
    dtype: str = "float32"
    device: str | None = None
    seconds: float = DEFAULT_SECONDS
    out: Path = Path("tuned")
    name: str | None = None
    seed: int = 0
    jobs: int | None = None
    force: bool = False
    op: str = DEFAULT_OPERATOR
    precision: str = "full"

    def __post_init__(self) -> None:
        self.specs("cuda")  # raises for a dtype that has no kernels
        check_options(self.name, self.seed, seconds=self.seconds, jobs=self.jobs)

    @property
    def subject(self) -> object:
        """As the library will say it."""
        return self.op, self.dtype, self.precision

    def specs(self, device_kind: str) -> Sequence[BaseSpec]:
        space = operator_named(self.op).part("space")
        specs: Sequence[BaseSpec] = space.specs(self.dtype, device_kind)
        if self.precision == "full":
            return specs
        if self.precision not in (choices := space.precisions if self.dtype == "float32" else ("full",)):
            what = f"a library of {self.op} in {self.dtype}: choose {' or '.join(choices)}"
            raise InputError(f"--precision {self.precision[:40]} does not go with {what}")
        return [replace(spec, precision=self.precision) for spec in specs]

    def command(self, device: Device) -> str:
        options = {"dtype": self.dtype, "precision": self.precision * (self.precision != "full"), "name": self.name}
        options |= {"device": device.kind, "seconds": f"{self.seconds:g}"}
        words = (word for flag, value in options.items() if value for word in (f"--{flag}", value))
        operator = [f"--{self.op}"] * (self.op != DEFAULT_OPERATOR)
        return shlex.join(["gemmsmith", "tune", "--any-shape", *operator, *words, "--seed", str(self.seed)])

    def destination(self, device: Device) -> Destination:
        """Raises InputError if the device cannot serve, or if something would be lost."""
        self.specs(device.kind)[0].check_device(device)
        operator = f"{self.op}_" * (self.op != DEFAULT_OPERATOR)
        arithmetic = arithmetic_name(self.dtype, self.precision)
        destination = Destination(self.out, self.name or f"any_shape_{operator}{arithmetic}_{device.arch}")
        destination.check_replaceable(self.subject, device, True, self.force)
        return destination
