"""Libraries for TF32, 16 bits and complex64: how they are asked for, searched, found and built."""

import itertools
import json
import shutil
from dataclasses import replace

import pytest
import torch

import gemmsmith
from gemmsmith.artifact import library as libraries
from gemmsmith.artifact.library import Area, read_library
from gemmsmith.library import search
from gemmsmith.library.candidates import choose_candidates
from gemmsmith.library.folder import refit
from gemmsmith.library.request import LibraryRequest
from gemmsmith.library.shapes import timed_shapes
from gemmsmith.library.space import space_of
from gemmsmith.ops.matmul.checks.contract import to_tf32
from gemmsmith.ops.matmul.checks.tuning import ProductHarness
from gemmsmith.ops.matmul.library import space
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.ops.matmul.serving import sites
from gemmsmith.ops.matmul.serving.launching import copied_when_timed
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.reports.library import points_of
from gemmsmith.reports.reproduction import ExitStatus
from gemmsmith.serving import builds
from gemmsmith.serving.providers import LIBRARY_LOSES
from gemmsmith.targets.device import nominal_device
from serving_support import plant_library
from support import in_process

HOPPER = nominal_device("sm_90a")


def kernels_run(work):
    with torch.profiler.profile() as profile:
        result = work()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return result, [event.name.removeprefix("gemmsmith::") for event in events if event.name.startswith("gemmsmith::")]


def searched(tmp_path, monkeypatch, dtype):
    """Really, on the CPU. Every kernel then serves everywhere, whatever was timed."""
    monkeypatch.setitem(space.Space.candidates, "cpu", 1)
    monkeypatch.setitem(space.SymmetricSpace.candidates, "cpu", 1)
    monkeypatch.setattr(search, "LEAST_SAMPLES", 16)
    made = in_process("tune", "--any-shape", "--dtype", dtype, "--device", "cpu", "--seconds", 1, "--out", tmp_path)
    assert made.returncode == 0, made.stderr
    library = read_library(folder := tmp_path / f"any_shape_{dtype}_cpu")
    assert not library.warnings
    replace(library, entries=[replace(one, regions=[Area({}, 2.0)]) for one in library.entries]).write(folder)
    return folder


def test_a_complex_library_is_searched_and_serves(tmp_path, monkeypatch):
    folder, (a, b) = searched(tmp_path, monkeypatch, "complex64"), torch.randn(2, 70, 70, dtype=torch.complex64)
    with gemmsmith.use(folder) as stats:
        results = [a @ b, a.mH @ b, a.real.clone() @ b.real.clone()]
    assert (stats.hits, stats.misses) == (2, 1)
    torch.testing.assert_close(results[:2], [a @ b, a.mH @ b], atol=1e-4, rtol=0)


def test_a_product_with_its_own_transpose_has_kernels_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(space, "SIXTEEN_BITS", ("float32",))
    library = read_library(folder := searched(tmp_path, monkeypatch, "float32"))
    assert [spec.result.structure for spec in library.specs] == ["full", "symmetric"]
    for one in (library, refit(folder, 1)):
        grams = [point.shape for point in points_of(one, one.held_out) if point.kernel == "any2_cpu_1"]
        assert 0 < len(grams) < len(one.held_out) and all(shape.m == shape.n for shape in grams)
    again = in_process("reproduce", folder, "--json", "--tolerance", 0.99)
    assert again.returncode in (ExitStatus.REPRODUCED, ExitStatus.SLOWER), again.stdout
    assert json.loads(again.stdout)["measured"]["any time"]["shapes"] == len(library.held_out)

    x, y = torch.randn(2, 300, 70)

    def products():
        return [x @ x.T, x.T @ x, x @ y.T, torch.addmm(x[:, 0].clone(), x, x.T)]

    with gemmsmith.use(folder):
        results, names = kernels_run(products)
    assert [name.partition("/")[2] for name in names] == ["any2_cpu_1"] * 2 + ["any1_cpu_1"] * 2
    torch.testing.assert_close(results, products(), atol=1e-3, rtol=0)


def test_the_precision_is_part_of_a_librarys_name_command_and_identity(tmp_path):
    request = LibraryRequest(out=tmp_path, precision="tf32")
    assert request.destination(HOPPER).folder.name == "any_shape_tf32_sm_90a"
    assert "--precision tf32" in request.command(HOPPER) and "--precision" not in LibraryRequest().command(HOPPER)
    assert [spec.precision for spec in request.specs("cuda")] == ["tf32"]
    folder = shutil.copytree(libraries.SHIPPED / "any_shape_float32_sm_90a", tmp_path / "any")
    device = read_library(folder).device
    assert LibraryRequest(out=tmp_path, name="any").destination(device).folder == folder
    with pytest.raises(gemmsmith.InputError, match="holds another problem"):
        replace(request, name="any").destination(device)


def test_use_reads_and_builds_only_the_kinds_that_a_program_runs(tmp_path, monkeypatch):
    plant_library(tmp_path / "any_shape_float32_cpu", "cpu")
    tf32 = read_library(folder := plant_library(tmp_path / "any_shape_tf32_cpu", "cpu"))
    (member,) = tf32.entries
    replace(tf32, entries=[replace(member, spec=replace(member.spec, precision="tf32"))]).write(folder)
    read, built, x = [], [], torch.ones(8, 8)
    monkeypatch.setattr(libraries, "SHIPPED", tmp_path)
    monkeypatch.setattr(libraries, "read_once", lambda folder, _: read.append(folder.name) or read_library(folder))
    monkeypatch.setattr(builds, "build", lambda kernels, hook: built.extend(kernels))
    with gemmsmith.use() as stats:
        assert not built
        assert kernels_run(lambda: x @ x)[1] == ["any_shape_float32_cpu/only"]
        assert set(read) == {"any_shape_float32_cpu"}
    monkeypatch.setattr(sites, "torch_precision", lambda _: "tf32")  # as on a GPU that allows it
    with gemmsmith.use() as stats:
        assert kernels_run(lambda: [x @ x, x[:, :2].clone() @ x[:2]])[1] == ["any_shape_tf32_cpu/only"]
    assert stats.reasons == {LIBRARY_LOSES: 1}
    read.clear()
    builds.all_builds([])
    assert len(set(read)) == 2


def test_the_copy_of_unaligned_rows_is_not_charged_to_a_library_twice():
    library, winner = LibraryRequest("bfloat16").specs("cuda")[0], KernelSpec.of(5, 7, 9, dtype="bfloat16")
    x = torch.ones(5, 9, dtype=torch.bfloat16)
    assert copied_when_timed(library, x) and copied_when_timed(library, x.T)
    assert not any(copied_when_timed(*case) for case in [(winner, x), (library, x[:, :7]), (library, x._neg_view())])


@pytest.mark.parametrize("k", [1, 3, 30_000])
def test_rounding_alone_is_never_plainly_wrong(k):
    side, noise = 2000 if k < 9 else 32, torch.randn(1 << 22, generator=torch.Generator().manual_seed(0))
    shape = Shape(1, side, side, k, False, True)
    case = ProductHarness.quick_case(LibraryRequest(precision="tf32").specs("cuda")[0].at(shape), noise)
    a, b, _ = case.inputs
    truncated = [(x.view(torch.int32) & ~0x1FFF).view(torch.float32) for x in (a, b)]
    assert (to_tf32(a) @ to_tf32(b) - torch.mm(*truncated)).abs().max() < case.tolerance / 3

    case = ProductHarness.quick_case(LibraryRequest("bfloat16").specs("cuda")[1].at(shape), noise.bfloat16())
    assert case.by_torch().float().abs().max() * torch.finfo(torch.bfloat16).eps < case.tolerance


@pytest.mark.parametrize("options", [{"precision": "tf32"}, {"dtype": "bfloat16"}, {"dtype": "complex64"}], ids=str)
def test_each_kind_has_candidates_and_shapes_for_a_gpu(options):
    for spec in LibraryRequest(**options).specs("cuda"):
        shapes = [shape for _, shape in itertools.islice(timed_shapes(spec, HOPPER, 0, 2e4), 40)]
        assert {spec.variant(shape) for shape in shapes} == set(space_of(spec).variants)
        assert choose_candidates(spec, HOPPER, shapes, 0)[0].family == "wgmma"
