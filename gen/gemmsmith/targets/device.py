"""What legality rules and cost estimates know about a device."""

import os
import re
from dataclasses import dataclass

from gemmsmith.errors import InputError
from gemmsmith.spec.problem import Problem, arithmetic_name

KIB, GIB = 1 << 10, 1 << 30
USABLE_MEMORY = 0.9  # the share that operands and result may take


@dataclass(frozen=True)
class Device:
    name: str
    arch: str  # "cpu", or such as "sm_90a"
    units: int  # multiprocessors, or threads
    smem_bytes: int  # the most that one block can have
    memory_bytes: int

    @property
    def kind(self) -> str:
        return "cpu" if self.arch == "cpu" else "cuda"

    @property
    def capability(self) -> int:
        """90 for sm_90a, and 0 for a CPU."""
        return int(re.sub(r"\D", "", self.arch) or 0)

    @property
    def suffix(self) -> str:
        return ".cpp" if self.arch == "cpu" else ".cu"

    # Rough rates a microsecond. They only order the first trials of a search.

    @property
    def bytes_per_us(self) -> float:
        return self.units * {80: 20e3, 90: 26e3, 100: 26e3, 103: 26e3}.get(self.capability, 8e3)

    @property
    def ffma_flops_per_unit_us(self) -> float:
        return 200e3 if self.capability <= 80 else 440e3

    @property
    def tensor_flops_per_unit_us(self) -> float:
        return {80: 2.6e6, 90: 6.2e6, 100: 6.2e6, 103: 6.2e6}.get(self.capability, 1.1e6)

    def check_serves(self, problem: Problem) -> None:
        if self.kind == "cpu" and (problem.dtype, problem.precision) != ("float32", "full"):
            asked = arithmetic_name(problem.dtype, problem.precision)
            raise InputError(f"the CPU target does float32 at full precision only, not {asked}")
        if self.kind == "cuda" and self.capability < 75:
            raise InputError(f"{self.name} is {self.arch}, and the kernels need sm_75 or later")


# Typical cards, for `emit`. Kernels ask the real device for its multiprocessor count.
NOMINAL = {
    device.arch: device
    for device in (
        Device("sm_75", "sm_75", 40, 64 * KIB, 16 * GIB),
        Device("sm_80", "sm_80", 108, 163 * KIB, 80 * GIB),
        Device("sm_86", "sm_86", 82, 99 * KIB, 48 * GIB),
        Device("sm_89", "sm_89", 128, 99 * KIB, 48 * GIB),
        Device("sm_90a", "sm_90a", 132, 227 * KIB, 141 * GIB),
        Device("sm_100", "sm_100", 148, 227 * KIB, 192 * GIB),
        Device("sm_120", "sm_120", 170, 99 * KIB, 96 * GIB),
    )
}


def parse_device_name(name: str) -> int | None:
    """The GPU's index, or None for the CPU. Whether that GPU is there is for probe.resolve to find out."""
    if not (match := re.fullmatch(r"cpu|cuda(?::([0-9]{1,3}))?", name)):
        raise InputError(f"unknown device {name[:80]!r}: choose cuda, cuda:N or cpu")
    return None if name == "cpu" else int(match[1] or 0)


def host_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def nominal_device(arch: str) -> Device:
    if arch == "cpu":
        return Device("cpu", "cpu", 8, 0, host_memory_bytes())
    if device := NOMINAL.get("sm_90a" if arch == "sm_90" else arch):
        return device
    raise InputError(f"unknown architecture {arch!r}: choose from cpu, {', '.join(NOMINAL)}")
