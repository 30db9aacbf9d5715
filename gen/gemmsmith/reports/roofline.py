"""How near a kernel comes to what its device was measured to do."""

from dataclasses import dataclass

from gemmsmith.artifact.measurement import Ceilings
from gemmsmith.protocol.operator import BaseSpec


@dataclass(frozen=True)
class Roofline:
    spec: BaseSpec
    unit: str  # what does the arithmetic
    peak_tflops: float
    copy_gb_per_s: float

    @property
    def intensity(self) -> float:
        """Operations a byte."""
        return self.spec.flops / self.spec.traffic_bytes

    def tflops_at(self, intensity: float) -> float:
        return min(self.peak_tflops, intensity * self.copy_gb_per_s / 1e3)

    @property
    def roof_tflops(self) -> float:
        return self.tflops_at(self.intensity)

    @property
    def bound(self) -> str:
        return "memory" if self.roof_tflops < self.peak_tflops else self.unit

    def share(self, time_us: float) -> float:
        """Above 1 where the kernel beats what torch reached on the device."""
        return tflops(self.spec, time_us) / self.roof_tflops


def tflops(spec: BaseSpec, time_us: float) -> float:
    return spec.flops / time_us / 1e6


def torch_roofline(spec: BaseSpec, ceilings: Ceilings) -> Roofline:
    """At full precision, torch keeps float32 off the tensor cores."""
    return roofline(spec, spec.passes == 1, ceilings)


def roofline(spec: BaseSpec, on_tensor_cores: bool, ceilings: Ceilings) -> Roofline:
    if not on_tensor_cores or ceilings.tensor_tflops is None:
        unit, peak_tflops = "float32 arithmetic", ceilings.float32_tflops
    elif spec.passes > 1:
        unit, peak_tflops = f"tensor cores, {spec.passes} passes", ceilings.tensor_tflops / spec.passes
    else:
        unit, peak_tflops = "tensor cores", ceilings.tensor_tflops
    return Roofline(spec, unit, peak_tflops, ceilings.copy_gb_per_s)
