"""Older toolkits, which scripts/toolkits installs, and newer C libraries."""

import ctypes
import platform

import pytest

from gemmsmith.codegen.build import build_all
from gemmsmith.codegen.render import kernel_source
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.operator import ranked_configs
from gemmsmith.runtime.cache import cached_library
from gemmsmith.runtime.toolchain import find_compiler, numbers_in
from gemmsmith.targets.device import NOMINAL
from support import ROOT, needs_nvcc

KERNEL = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cstdint>
#include <type_traits>
#include <utility>
__global__ void halve(float *x) { *x = erff(*x) / 2; }
extern "C" int architecture() { return __CUDA_ARCH_LIST__; }
"""


@pytest.fixture
def toolkit(request, monkeypatch):
    if not (home := ROOT / "build" / "toolkits" / request.param).exists():
        pytest.skip("needs scripts/toolkits")
    monkeypatch.setenv("CUDA_HOME", str(home))
    assert find_compiler("sm_90a").version.startswith(f"nvcc {request.param}.")


@pytest.mark.parametrize("toolkit", ["12.4", "12.8"], indirect=True)
def test_the_split_wgmma_loop_is_not_serialised(toolkit, tmp_path):
    """`build_all` takes ptxas's C7515 for a failure."""
    spec, device = KernelSpec.of(4096, 4096, 4096, transpose_b=True), NOMINAL["sm_90a"]
    configs = list(ranked_configs(spec, device, "wgmma"))
    packed, unpacked = (next(config for config in configs if config.register_split == way) for way in (0, 1))
    builds = build_all(
        [kernel_source(spec, config, device, "test") for config in (packed, unpacked)], "sm_90a", tmp_path, 2
    )
    assert [(build.error, build.spill_bytes) for build in builds] == [("", 0)] * 2


@pytest.mark.parametrize("toolkit", ["12.4"], indirect=True)
def test_a_gpu_that_nvcc_does_not_know_gets_ptx(toolkit):
    assert ctypes.CDLL(str(cached_library(KERNEL, "sm_120"))).architecture() == 900
    assert find_compiler("sm_120").version.endswith("as PTX for compute_90") and not find_compiler("sm_89").ptx


@needs_nvcc
def test_a_glibc_that_declares_rsqrt_does_not_stop_an_older_nvcc(tmp_path, monkeypatch):
    """The header stands in for glibc 2.42's, which adds the function among its other extensions."""
    if numbers_in(find_compiler("sm_80").version) >= [13, 2] or numbers_in(platform.libc_ver()[1]) >= [2, 41]:
        pytest.skip("needs an nvcc before 13.2 and a glibc before 2.41")
    (tmp_path / "bits").mkdir()
    lines = ["#include_next <bits/mathcalls.h>", "#ifdef __USE_GNU", "__MATHCALL (rsqrt,, (_Mdouble_ __x));", "#endif"]
    (tmp_path / "bits" / "mathcalls.h").write_text("\n".join(lines))
    monkeypatch.setenv("CPATH", str(tmp_path))
    assert "exception specification" in build_all([KERNEL], "sm_80", tmp_path, 1)[0].error
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.42"))
    assert build_all([KERNEL], "sm_80", tmp_path, 1)[0].error == ""
