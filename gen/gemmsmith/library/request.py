"""What the user asked `tune --any-shape` for, checked as far as it can be without a device."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from gemmsmith.artifact.destination import Destination
from gemmsmith.protocol.operator import DEFAULT_OPERATOR, BaseSpec, operator_named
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

    def __post_init__(self) -> None:
        self.specs("cuda")  # raises for a dtype that has no kernels
        check_options(self.name, self.seed, seconds=self.seconds, jobs=self.jobs)

    def specs(self, device_kind: str) -> Sequence[BaseSpec]:
        return cast(Sequence[BaseSpec], operator_named(self.op).part("space").specs(self.dtype, device_kind))

    def command(self, device: Device) -> str:
        options = {"dtype": self.dtype, "name": self.name, "device": device.kind, "seconds": f"{self.seconds:g}"}
        words = (word for flag, value in options.items() if value for word in (f"--{flag}", value))
        operator = [f"--{self.op}"] * (self.op != DEFAULT_OPERATOR)
        return shlex.join(["gemmsmith", "tune", "--any-shape", *operator, *words, "--seed", str(self.seed)])

    def destination(self, device: Device) -> Destination:
        """Raises InputError if the device cannot serve, or if something would be lost."""
        self.specs(device.kind)[0].check_device(device)
        operator = f"{self.op}_" * (self.op != DEFAULT_OPERATOR)
        destination = Destination(self.out, self.name or f"any_shape_{operator}{self.dtype}_{device.arch}")
        destination.check_replaceable((self.op, self.dtype), device, True, self.force)
        return destination
