"""The name by which a device's kernels are built."""

import functools

import torch


@functools.cache
def architecture(device_index: int) -> str:
    if device_index < 0:
        return "cpu"
    if torch.version.hip:  # whose capabilities look like NVIDIA's
        raise RuntimeError("this torch is built for ROCm, and the kernels need an NVIDIA GPU")
    return arch_name(*torch.cuda.get_device_capability(device_index))


def arch_name(major: int, minor: int) -> str:
    return "sm_90a" if (major, minor) == (9, 0) else f"sm_{major}{minor}"
