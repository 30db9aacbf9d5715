"""Every CUDA family builds for each of its architectures, within its shared memory and without spills."""

import ctypes
import os
import subprocess
from dataclasses import replace

import pytest

from gemmsmith.codegen.build import build_all
from gemmsmith.codegen.render import general_source, kernel_source
from gemmsmith.families import ranked_configs
from gemmsmith.runtime.kernel import CALL
from gemmsmith.spec.kernel import KernelSpec
from gemmsmith.targets.device import NOMINAL
from support import needs_nvcc

pytestmark = needs_nvcc

SQUARE = KernelSpec.of(4096, 4096, 4096)
RAGGED = KernelSpec.of(2949, 5921, 8205, transpose_a=True, transpose_b=True)
LAYER = KernelSpec.of(1024, 8192, 8192, transpose_b=True, dynamic="m", bias=True, activation="gelu")
CASES = {
    **{f"simt-{arch}": ("simt", arch, SQUARE) for arch in NOMINAL},
    "simt-ragged": ("simt", "sm_75", RAGGED),
    "simt-bfloat16-layer": ("simt", "sm_75", replace(LAYER, dtype="bfloat16", activation="silu")),
    "gemv-rows": ("gemv", "sm_75", KernelSpec.of(4, 4099, 4097, dtype="float16")),
    "gemv-column": ("gemv", "sm_90a", KernelSpec.of(64, 1, 1 << 20, transpose_b=True)),
    **{f"mma-{arch}": ("mma", arch, SQUARE) for arch in NOMINAL if arch != "sm_75"},
    **{f"mma-bfloat16-{arch}": ("mma", arch, replace(SQUARE, dtype="bfloat16")) for arch in NOMINAL if arch != "sm_75"},
    "mma-tf32": ("mma", "sm_80", replace(RAGGED, precision="tf32")),
    "wgmma-square": ("wgmma", "sm_90a", SQUARE),
    "wgmma-ragged": ("wgmma", "sm_90a", RAGGED),
    "wgmma-direct-a": ("wgmma", "sm_90a", KernelSpec.of(16384, 768, 2048)),
    "wgmma-direct-b": ("wgmma", "sm_90a", KernelSpec.of(128, 4096, 4096, transpose_b=True)),
    "wgmma-layer": ("wgmma", "sm_90a", LAYER),
    "wgmma-dynamic-k": ("wgmma", "sm_90a", KernelSpec.of(768, 768, 8192, transpose_a=True, dynamic="k")),
    "wgmma-slabs": ("wgmma", "sm_90a", KernelSpec.of(1024, 2048, 2048, batch=400, shared_a=True)),
    "wgmma-tf32": ("wgmma", "sm_90a", replace(SQUARE, precision="tf32")),
    "wgmma-float16": ("wgmma", "sm_90a", replace(SQUARE, dtype="float16", transpose_a=True)),
    "wgmma-bfloat16-ragged": ("wgmma", "sm_90a", replace(RAGGED, dtype="bfloat16")),
}


def build(source, arch, folder):
    (result,) = build_all([source], arch, folder, 1)
    assert result.library, result.error
    assert result.registers
    assert result.spill_bytes == 0
    return result.library


@pytest.mark.parametrize(("family", "arch", "spec"), CASES.values(), ids=CASES)
def test_the_cost_models_pick_builds(family, arch, spec, tmp_path):
    device = NOMINAL[arch]
    config = next(iter(ranked_configs(spec, device, family)))
    assert config.smem_bytes(spec) <= device.smem_bytes
    library = build(kernel_source(spec, config, device, "test"), arch, tmp_path)

    # Anything else that is exported could be confused with its namesake in another kernel's library.
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", "--format=just-symbols", library], text=True)
    assert set(symbols.split()) == {"gemmsmith_launch", "gemmsmith_workspace_bytes"}

    workspace_bytes = ctypes.CDLL(os.fspath(library)).gemmsmith_workspace_bytes
    workspace_bytes.restype = ctypes.c_int64
    call = CALL.pack(*[0] * 9, spec.shape.batch, spec.shape.m, spec.shape.n, spec.shape.k, *[0] * 5)
    assert workspace_bytes(call) == config.workspace_bytes(spec, device)


@pytest.mark.parametrize(("arch", "forward"), [("sm_75", LAYER), ("sm_90a", SQUARE), ("sm_120", SQUARE)])
def test_the_general_kernel_builds_for_other_gpus_than_its_folders(arch, forward, tmp_path):
    assert build(general_source(forward, NOMINAL["sm_90a"], "test"), arch, tmp_path).exists()
