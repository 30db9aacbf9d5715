"""The operators by which torch computes attention, as far as they can be in float32."""

from gemmsmith.ops.attention.serving.fast_path import FastPath
from gemmsmith.ops.attention.serving.fused import CpuBackward, CpuForward, EfficientBackward, EfficientForward
from gemmsmith.ops.attention.serving.math_path import MathPath

SITES = (EfficientForward(), EfficientBackward(), CpuForward(), CpuBackward(), MathPath(), FastPath())
