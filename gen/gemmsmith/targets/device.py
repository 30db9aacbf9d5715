"""What legality rules and cost estimates know about a device."""

import os
import re
from dataclasses import dataclass
from functools import cached_property

from gemmsmith.errors import InputError

KIB, GIB = 1 << 10, 1 << 30
USABLE_MEMORY = 0.9  # the share that operands and result may take
HALF_RATE_CARDS = re.compile(r"GeForce|\b(A10G|L20|L40)\b")  # but not the A10 or the L40S
# The H800 and the H20 are sm_90 too, but have about 1 TFLOP/s of float64 where the H100 has 67.
FULL_HOPPERS = re.compile(r"H100|H200|^sm_90")  # the last is the typical card. include/float64.cuh has the same list
H20 = re.compile(r"\bH20\b")  # 148 TFLOP/s of FP16 and 44 of FFMA on 78 multiprocessors, and 4 TB/s
LEAST_GAIN = 1.2  # by peak rates; packing takes up any less
TF32_OVERRIDES = ("NVIDIA_TF32_OVERRIDE",)  # cuBLAS obeys it, whatever torch is set to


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

    @cached_property
    def capability(self) -> int:
        """90 for sm_90a, and 0 for a CPU."""
        return int(re.sub(r"\D", "", self.arch) or 0)

    @property
    def suffix(self) -> str:
        return ".cpp" if self.arch == "cpu" else ".cu"

    # Rough rates a microsecond. They order a search's first trials, and say whether another card's wins hold here.

    @property
    def bytes_per_us(self) -> float:
        if H20.search(self.name):
            return self.units * 40e3
        return self.units * {80: 20e3, 90: 26e3, 100: 26e3, 103: 26e3}.get(self.capability, 8e3)

    @property
    def ffma_flops_per_unit_us(self) -> float:
        if H20.search(self.name):
            return 560e3
        return 200e3 if self.capability <= 80 else {87: 330e3, 89: 640e3, 120: 640e3}.get(self.capability, 440e3)

    @property
    def tensor_flops_per_unit_us(self) -> float:
        """Of FP16 with float32 sums."""
        if H20.search(self.name):
            return 1.9e6
        data_centre = {75: 1.6e6, 80: 2.6e6, 87: 2.6e6, 90: 6.2e6, 100: 6.2e6, 103: 6.2e6}
        return data_centre.get(self.capability, 4 * self.ffma_flops_per_unit_us) / (1 + self.has_halved_tensor_cores)

    def best_flops_per_unit_us(self, passes: int) -> float:
        """Of our kernels, where tensor cores would take that many passes. None of theirs runs before sm_80."""
        return max(self.ffma_flops_per_unit_us, self.tensor_flops_per_unit_us / passes * (self.capability >= 80))

    @property
    def can_gain(self) -> bool:
        """Whether its peak rates let the three passes of float32 beat FFMA."""
        return self.kind == "cuda" and self.best_flops_per_unit_us(3) >= LEAST_GAIN * self.ffma_flops_per_unit_us

    @property
    def has_halved_tensor_cores(self) -> bool:
        return bool(HALF_RATE_CARDS.search(self.name))

    @property
    def has_fast_float64(self) -> bool:
        """Whether it has float64 tensor cores that repair can use, with FFMA's rate."""
        return self.capability == 90 and bool(FULL_HOPPERS.search(self.name))

    def keeps_up_with(self, other: "Device") -> bool:
        """Whether it has `other`'s architecture, and tensor cores that are no slower."""
        return self.arch == other.arch and self.tensor_flops_per_unit_us >= other.tensor_flops_per_unit_us

    @property
    def outlook(self) -> str:
        """What float32 can gain here. A split product takes three FP16 passes where torch takes one of FFMA."""
        if self.kind == "cpu":
            return "torch's CPU library is hard to beat; the gains are on GPUs"
        if self.capability < 80:
            return "no tensor-core kernels run before sm_80, so expect float32 to tie with torch at best"
        if self.has_halved_tensor_cores:
            return (
                "FP16 with float32 sums runs at only twice the FFMA rate on this card, so three passes cannot win:"
                " expect float32 to tie with torch at best"
            )
        if (bound := self.tensor_flops_per_unit_us / self.ffma_flops_per_unit_us / 3) < LEAST_GAIN:
            return (
                f"this card's tensor cores are cut down, so three passes allow at most {bound:.1f}x by peak rates:"
                " expect float32 to tie with torch"
            )
        if FULL_HOPPERS.search(self.name):
            return "large float32 products were measured to beat torch on an H100 and an H200"
        return (
            f"by peak rates, large float32 products can gain at most about {bound:.1f}x. None was measured on its like"
        )


# Typical cards, for `emit`. Kernels ask the real device for its multiprocessor count.
NOMINAL = {
    device.arch: device
    for device in (
        Device("sm_75", "sm_75", 40, 64 * KIB, 16 * GIB),
        Device("sm_80", "sm_80", 108, 163 * KIB, 80 * GIB),
        Device("sm_86", "sm_86", 82, 99 * KIB, 48 * GIB),
        Device("sm_87", "sm_87", 16, 163 * KIB, 64 * GIB),
        Device("sm_89", "sm_89", 128, 99 * KIB, 48 * GIB),
        Device("sm_90a", "sm_90a", 132, 227 * KIB, 141 * GIB),
        Device("sm_100", "sm_100", 148, 227 * KIB, 192 * GIB),
        Device("sm_103", "sm_103", 148, 227 * KIB, 288 * GIB),
        Device("sm_110", "sm_110", 20, 227 * KIB, 128 * GIB),
        Device("sm_120", "sm_120", 170, 99 * KIB, 96 * GIB),
        Device("sm_121", "sm_121", 48, 99 * KIB, 128 * GIB),
    )
}


def parse_device_name(name: str) -> int | None:
    """The GPU's index, or None for the CPU. Whether that GPU is there is for probe.resolve to find out."""
    if not (match := re.fullmatch(r"cpu|cuda(?::([0-9]{1,3}))?", name)):
        raise InputError(f"unknown device {name[:80]!r}: choose cuda, cuda:N or cpu")
    return None if name == "cpu" else int(match[1] or 0)


def tf32_overrides() -> list[str]:
    return [
        f"{name}={os.environ[name]} is set. torch is timed without it, so it may be faster or slower in your program"
        for name in TF32_OVERRIDES
        if os.environ.get(name)
    ]


def host_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def nominal_device(arch: str) -> Device:
    if arch == "cpu":
        return Device("cpu", "cpu", 8, 0, host_memory_bytes())
    plain = arch.rstrip("af")  # only Hopper's kernels use what is specific to one architecture
    if device := NOMINAL.get("sm_90a" if plain == "sm_90" else plain):
        return device
    raise InputError(f"unknown architecture {arch!r}: choose from cpu, {', '.join(NOMINAL)}")
