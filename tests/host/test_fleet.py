"""One tree of winners for several models of GPU. Choosing needs none of them to be there."""

import shutil
from dataclasses import asdict, replace

import pytest

from gemmsmith.artifact.kinds import read_record
from gemmsmith.artifact.library import shipped_libraries
from gemmsmith.artifact.upgrade import upgrade
from gemmsmith.ops.matmul.call import Signature
from gemmsmith.ops.matmul.serving import sites
from gemmsmith.serving import builds
from gemmsmith.serving.catalogue import Catalogue
from gemmsmith.serving.providers import choose
from gemmsmith.targets.device import NOMINAL
from serving_support import plant, plant_library
from support import emit

H200 = replace(NOMINAL["sm_90a"], name="NVIDIA H200")
H100, H100_PCIE = replace(H200, name="NVIDIA H100"), replace(H200, name="NVIDIA H100 PCIe", units=114)
H20, H800 = replace(H200, name="NVIDIA H20", units=78), replace(H200, name="NVIDIA H800")
L40S, RTX_4090 = (replace(NOMINAL["sm_89"], name=name) for name in ("NVIDIA L40S", "NVIDIA GeForce RTX 4090"))
ELSEWHERE = "tuned on another device"


def measured(out, device, ratio, **kind):
    folder = emit(out / device.name, "40x48", "48x56", device.arch, backward=False, family="simt", **kind)
    plant(folder, "cpu", 20 / ratio, 20 / ratio, **asdict(device))


def served_from(root, device, rows=40):
    kernels = Catalogue([root], shipped=False).kernels_for(device)
    call = Signature("mm", "cuda", "float32", "full", 1, rows, 56, 48, False, False)
    pick = choose(kernels.providers_for(call), call, device)
    return pick if isinstance(pick, str) else pick.provider.device.name


@pytest.mark.parametrize(
    ("there", "ratio", "here", "serves"),
    [
        (H200, 1.3, H100, True),
        (H200, 1.1, H100, False),
        (H200, 1.3, H100_PCIE, False),
        (H200, 2, H100_PCIE, True),
        (H200, 4, H20, False),
        (H200, 4, L40S, False),
        (L40S, 1.5, RTX_4090, False),
        (RTX_4090, 1.5, L40S, True),
    ],
)
def test_a_win_carries_over_to_a_like_gpu_by_its_margin(tmp_path, there, ratio, here, serves):
    measured(tmp_path, there, ratio)
    assert served_from(tmp_path, here) == (there.name if serves else ELSEWHERE)


def test_the_shipped_library_goes_by_the_cards_tensor_cores():
    def serves(device):
        return not Catalogue([], shipped=True).kernels_for(device).libraries[0].objection

    assert list(map(serves, (H100, H800, H20, replace(H20, units=132)))) == [True, True, False, False]


def test_kernels_that_always_repair_in_float64_serve_no_h800_until_they_are_upgraded(tmp_path):
    folder = emit(tmp_path, "40x48", "48x56", H200.arch, backward=False, family="wgmma")
    library = shutil.copytree(next(iter(shipped_libraries())), tmp_path / "any", ignore=lambda *_: ["report.html"])
    for home in (plant(folder, "cpu", 5, 5, **asdict(H200)), library):
        replace(read_record(home), format=2).write(home)

    def objections(device):
        return [provider.objection for provider in Catalogue([tmp_path], shipped=False).kernels_for(device).providers]

    assert objections(H100) == [None, None]
    assert ["float64" in (text or "") and "upgrade" in text for text in objections(H800)] == [True, True]
    assert upgrade(folder).changed and upgrade(library).changed
    assert objections(H800) == [None, None]


def test_each_model_takes_its_own_verdict(tmp_path):
    for device, ratio in ((H200, 4), (H100, 2), (H100_PCIE, 0.9)):
        measured(tmp_path, device, ratio)
    found = [served_from(tmp_path, device) for device in (H200, H100, H100_PCIE)]
    assert found == [H200.name, H100.name, "torch is as fast or faster"]


def test_fewer_rows_than_were_tuned_do_not_carry_over(tmp_path):
    measured(tmp_path, H200, 4, dynamic_rows=True)
    found = [served_from(tmp_path, device, rows) for device, rows in ((H200, 20), (H100, 20), (H100, 80))]
    assert found == [H200.name, "not measured to be faster at this size", H200.name]


def test_the_builds_for_a_fleet_are_listed_without_its_devices(tmp_path, monkeypatch):
    monkeypatch.setattr("gemmsmith.artifact.library.SHIPPED", tmp_path / "none")
    measured(tmp_path, H200, 2)
    measured(tmp_path, L40S, 0.5)
    plant_library(tmp_path / "any", "cpu")
    assert [build.arch for build in builds.all_builds([tmp_path])] == ["host", "sm_90a", "cpu"]


@pytest.mark.parametrize(("value", "precision"), [("0", "full"), ("1", "tf32")])
def test_cublass_own_switch_overrules_torchs_precision(monkeypatch, value, precision):
    monkeypatch.setattr("torch._C._get_fp32_precision_getter", lambda *_: "ieee" if value == "1" else "tf32")
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", value)
    assert (sites.torch_precision("cuda"), sites.torch_precision("cpu")) == (precision, "full")
