"""What the user asked `tune --any-shape` for, checked as far as it can be without a device."""

import math
import shlex
from dataclasses import dataclass
from pathlib import Path

from gemmsmith.artifact.destination import Destination, check_name
from gemmsmith.errors import InputError
from gemmsmith.ops.matmul.epilogue import Epilogue
from gemmsmith.ops.matmul.problem import Problem, check_formats
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.targets.device import Device

DEFAULT_SECONDS = 330.0


@dataclass(frozen=True)
class Request:
    dtype: str = "float32"
    device: str | None = None
    seconds: float = DEFAULT_SECONDS
    out: Path = Path("tuned")
    name: str | None = None
    seed: int = 0
    jobs: int | None = None
    force: bool = False

    def __post_init__(self) -> None:
        if check_formats(self.dtype)[0] == "complex64":
            raise InputError("--dtype complex64 does not go with --any-shape: tune its shapes, or a recorded workload")
        if self.name is not None:
            check_name(self.name)
        for flag, value in (("seconds", self.seconds), ("jobs", self.jobs)):
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"--{flag} must be a positive number, not {value}")
        if not 0 <= self.seed < 1 << 32:
            raise InputError(f"--seed must be from 0 to {(1 << 32) - 1}, not {self.seed}")

    @property
    def spec(self) -> KernelSpec:
        return KernelSpec.for_any_shape(self.dtype, "full", Epilogue(bias=True))

    def command(self, device: Device) -> str:
        options = {"dtype": self.dtype, "name": self.name, "device": device.kind, "seconds": f"{self.seconds:g}"}
        words = (word for flag, value in options.items() if value for word in (f"--{flag}", value))
        return shlex.join(["gemmsmith", "tune", "--any-shape", *words, "--seed", str(self.seed)])

    def destination(self, device: Device) -> Destination:
        """Raises InputError if the device cannot serve, or if something would be lost."""
        device.check_serves(Problem((1, 1), (1, 1), dtype=self.dtype))
        destination = Destination(self.out, self.name or f"any_shape_{self.dtype}_{device.arch}")
        destination.check_replaceable(self.dtype, device, True, self.force)
        return destination
