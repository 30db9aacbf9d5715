"""Devices, drivers and settings that this machine does not have."""

from dataclasses import replace

import pytest
import torch

import planted
from gemmsmith.campaigns.pools import worker_here
from gemmsmith.cli.doctor import driver_problems
from gemmsmith.errors import InputError
from gemmsmith.ops.matmul.families import FAMILIES
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.operator import ranked_configs
from gemmsmith.runtime.architecture import architecture
from gemmsmith.runtime.toolchain import Compiler
from gemmsmith.targets import probe
from gemmsmith.targets.device import NOMINAL, nominal_device


@pytest.mark.parametrize(
    ("arch", "smem_kib"), [("sm_87", 163), ("sm_103", 227), ("sm_110", 227), ("sm_121", 99), ("sm_120a", 99)]
)
def test_emit_knows_the_newer_and_the_embedded_architectures(arch, smem_kib):
    device = nominal_device(arch)
    assert (device.arch, device.smem_bytes) == (arch.rstrip("a"), smem_kib << 10)
    assert ranked_configs(KernelSpec.of(512, 512, 512), device, "mma")


@pytest.mark.parametrize(
    ("name", "tensor_to_ffma", "family"),
    [("NVIDIA L40S", 4, "mma"), ("NVIDIA GeForce RTX 4090", 2, "simt"), ("NVIDIA L20", 2, "simt")],
)
def test_three_passes_lose_where_tensor_cores_run_at_half_rate(name, tensor_to_ffma, family):
    device = replace(NOMINAL["sm_89"], name=name)
    assert device.tensor_flops_per_unit_us / device.ffma_flops_per_unit_us == tensor_to_ffma
    assert next(iter(ranked_configs(KernelSpec.of(8192, 8192, 8192), device))).family == family
    assert ("cannot win" in device.outlook) == (family == "simt")


@pytest.mark.parametrize(
    ("name", "units", "in_float64", "outlook"),
    [
        ("NVIDIA H100 80GB HBM3", 132, True, "measured to beat torch"),
        ("NVIDIA H200 NVL", 132, True, "measured to beat torch"),
        ("NVIDIA GH200 480GB", 132, True, "measured to beat torch"),
        ("NVIDIA H800", 132, False, "None was measured"),
        ("NVIDIA H20", 78, False, "at most 1.1x by peak rates: expect float32 to tie"),
        ("NVIDIA H20-3e", 78, False, "at most 1.1x by peak rates: expect float32 to tie"),
    ],
)
def test_hoppers_differ_in_their_rates(name, units, in_float64, outlook):
    device, spec = replace(NOMINAL["sm_90a"], name=name, units=units), KernelSpec.of(4096, 4096, 4096)
    assert FAMILIES["wgmma"]().packing(spec, device).repair.in_float64 == in_float64
    assert outlook in device.outlook


def test_a_rocm_torch_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(InputError, match="built for ROCm"):
        probe.resolve(None)
    with pytest.raises(RuntimeError, match="built for ROCm"):
        architecture.__wrapped__(0)
    assert probe.resolve("cpu").type == "cpu"


@pytest.mark.parametrize(("driver", "fits"), [((12, 9), False), ((13, 0), True), ((14, 0), True), (None, True)])
def test_doctor_compares_nvcc_with_the_driver(driver, fits):
    problems = driver_problems(Compiler(("nvcc",), "nvcc 13.2.86, g++ 12.2.0"), driver)
    assert ["13.2, but the driver supports only 12.9" in problem for problem in problems] == [True] * (not fits)


def test_a_dask_worker_times_torch_as_a_program_would_run_it(monkeypatch):
    pytest.importorskip("distributed")
    settings = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "2", "NVIDIA_TF32_OVERRIDE": "1"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with worker_here("cpu") as worker:
        seen = worker.require(planted.environment)
    assert {name: seen.get(name) for name in settings} == dict.fromkeys(settings) | {"MKL_NUM_THREADS": "2"}
