"""Grouped products: a folder's function and `use` beside torch's own, and the way from a recording to winners."""

import itertools
import json
import random
import shutil
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import grouped_mm

import gemmsmith
from gemmsmith.artifact.library import Area, read_library
from gemmsmith.artifact.manifest import read_manifest
from gemmsmith.campaigns.jobs import workload_jobs
from gemmsmith.codegen.build import build_all
from gemmsmith.codegen.render import kernel_source
from gemmsmith.library import search
from gemmsmith.library.request import LibraryRequest
from gemmsmith.ops.grouped import harness, rerunning
from gemmsmith.ops.grouped.contract import spans_of
from gemmsmith.ops.grouped.harness import GroupedHarness
from gemmsmith.ops.grouped.runtime.grouped_plans import grouped_shape
from gemmsmith.ops.grouped.runtime.grouped_shape import GroupedShape
from gemmsmith.ops.grouped.spec import GroupedProblem, GroupedSpec
from gemmsmith.reports.page import write_report
from gemmsmith.serving.workload import NO_KERNELS, read_workload
from gemmsmith.targets import probe
from gemmsmith.tuning import making
from gemmsmith.tuning.rejection import Rejection
from gemmsmith.tuning.request import Request
from grouped_support import FORMS, assert_exact, exactly, generated, with_gradients
from serving_support import either_hook, plant, plant_library  # noqa: F401
from support import arch_of, in_process

LAYER = GroupedShape(5, 40, 24, 16, transpose_b=True)


@pytest.fixture(scope="module")
def module(device, tmp_path_factory):
    request = Request(GroupedProblem(LAYER), out=tmp_path_factory.mktemp("emitted"))
    return gemmsmith.load(making.emit(request, arch_of(device), write_report))


@pytest.fixture(scope="module")
def cpu_library(tmp_path_factory):
    """Searched, and then planted to win everywhere."""
    request = LibraryRequest(device="cpu", seconds=2, out=tmp_path_factory.mktemp("library"), op="grouped")
    record = read_library(folder := search.tune(request, lambda *_: None, write_report))
    replace(record, entries=[replace(one, regions=[Area({}, speedup=2.0)]) for one in record.entries]).write(folder)
    return folder


@pytest.fixture
def library(device, request):
    return request.getfixturevalue("cpu_library") if device == "cpu" else None


def layer(rows=40, device="cpu"):
    generator = torch.Generator().manual_seed(rows)
    x, weight = (torch.randn(shape, generator=generator).to(device) for shape in ((rows, 16), (5, 24, 16)))
    return x, weight.mT, torch.tensor([3, 3, rows // 2, rows - 1, rows], dtype=torch.int32, device=device)


@pytest.mark.parametrize("form", [*FORMS, "stacks"])
def test_a_folders_function_has_torchs_results_strides_and_gradients(module, device, form):
    for seed in range(25):
        a, b, offsets = generated(seed, device, form)
        results = with_gradients(module.grouped_mm, a, b, offsets)
        assert_exact(results, a, b, offsets)
        assert results[0].stride() == torch._grouped_mm(a, b, offsets).stride() or 1 in results[0].shape


def test_its_three_kernels_take_a_layers_step_at_any_rows(module, device):
    module.launches.clear()
    for rows in (40, 7):
        assert_exact(with_gradients(module.grouped_mm, *layer(rows, device)), *layer(rows, device))
    assert module.launches == {"forward": 2, "grad_a": 2, "grad_b": 2}


def test_it_takes_any_strides_empty_operands_and_second_derivatives_and_compiles(module, device):
    x, weight, offsets = layer(device=device)
    odd = x.repeat(1, 2)[:, 1::2], weight[:1].expand(5, -1, -1), offsets.repeat_interleave(2)[1::2]
    empty = [(x[:0], weight, offsets * 0), (x[:, :0], weight[:, :0], offsets), (x[:0].T, x[:0], offsets * 0)]
    for call in (odd, *empty, (x.T, x.repeat(2, 1), offsets)):
        assert_exact(with_gradients(module.grouped_mm, *call), *call)
    compiled = torch.compile(module.grouped_mm, fullgraph=True, backend="aot_eager")
    assert_exact(with_gradients(compiled, x, weight, offsets), x, weight, offsets)

    def curvature(function, a, b):
        a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
        (slope,) = torch.autograd.grad(function(a, b, offsets).square().sum(), a, create_graph=True)
        return [one.float() for one in torch.autograd.grad(slope.square().sum(), (a, b))]

    for ours, exact in zip(curvature(module.grouped_mm, x, weight), curvature(exactly, x, weight), strict=True):
        assert (ours - exact).norm() < 1e-6 * exact.norm()


@pytest.mark.parametrize("form", FORMS)
def test_offsets_out_of_order_or_range_make_empty_groups(module, device, form):
    for seed in range(8):
        a, b, offsets = generated(seed, device, form)
        rows, draw = grouped_shape(a, b, offsets).rows, random.Random(seed)
        bad = [draw.choice((-(2**31), -1, 2**31 - 1, *(draw.randint(0, rows + 9) for _ in range(9)))) for _ in offsets]
        meant = offsets.new_tensor(bad).cummax(0)[0].clamp(0, rows)
        assert_exact(with_gradients(module.grouped_mm, a, b, offsets.new_tensor(bad)), a, b, meant)


def test_a_groups_nan_stays_in_it(module, device):
    x, weight, offsets = layer(device=device)
    x[3, 0] = x[19, 1] = torch.nan
    c, _, grad_weight = with_gradients(module.grouped_mm, x, weight, offsets)
    assert c.isnan().any(1).nonzero().flatten().tolist() == [3, 19]
    assert grad_weight.isnan().any((1, 2)).tolist() == [False, False, True, False, False] and not grad_weight[1].any()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda a, b, offsets: (a, b), "offs is needed"),
        (lambda a, b, offsets: (a, b, offsets.long()), "int32"),
        (lambda a, b, offsets: (a, b, offsets[1:]), "numbers of groups differ: 5 and 4"),
        (lambda a, b, offsets: (a[:, :8], b, offsets), "inner sizes differ"),
        (lambda a, b, offsets: (a[0], b, offsets), "1 and 3 dimensions"),
        (lambda a, b, offsets: (a, b.double(), offsets), "float32"),
        (lambda a, b, offsets: (a, b, offsets, a), "no bias"),
        (lambda a, b, offsets: (a, b, offsets, None, torch.float16), "gives float32"),
    ],
)
def test_bad_calls_are_refused_by_name_and_under_use_by_torch(module, device, library, change, cause):
    arguments = change(*layer(device=device))
    with pytest.raises(RuntimeError, match=cause):
        module.grouped_mm(*arguments)
    with pytest.raises(RuntimeError) as torchs:
        torch._grouped_mm(*arguments)
    with gemmsmith.use(library), pytest.raises(RuntimeError) as under_use:
        torch._grouped_mm(*arguments)
    assert str(under_use.value).splitlines()[0] == str(torchs.value).splitlines()[0]


def test_use_serves_every_form_with_torchs_strides(cpu_library, either_hook):  # noqa: F811
    calls = [generated(seed, "cpu") for seed in range(40)]
    with gemmsmith.use(cpu_library) as stats:
        served = [with_gradients(torch._grouped_mm, *call) for call in calls]
        grouped_mm(*layer()[:2], offs=layer()[2], out_dtype=torch.float32)
        with pytest.raises(RuntimeError, match="multiple of 16 bytes"):
            torch._grouped_mm(torch.ones(40, 17)[:, :16], *layer()[1:])
    assert (stats.hits, stats.misses) == (3 * len(calls) + 1, 0)
    for call, results in zip(calls, served, strict=True):
        assert_exact(results, *call)
        assert [x.stride() for x in results] == [x.stride() for x in with_gradients(torch._grouped_mm, *call)]


def test_compare_judges_the_programs_own_groups(cpu_library):
    with gemmsmith.use(cpu_library, compare=True) as stats:
        with_gradients(torch._grouped_mm, *layer())
        torch._grouped_mm(*layer(8)[:2], torch.zeros(5, dtype=torch.int32))
    served = [row for row in stats.compared if row["served"]]
    assert len(served) == len(stats.compared) == 4 and all(row["within_contract"] for row in served), stats
    assert sorted(0 < row["error"] < 1e-7 for row in served) == [False, True, True, True]


@pytest.mark.parametrize(
    ("sizes", "place"),
    [
        (((512, 16), (5, 16, 200)), (141, 77)),
        (((5, 200, 16), (16, 512)), (77, 141)),
        (((200, 512), (512, 200)), (2, 141, 77)),
        (((200, 512), (512, 200)), (1, 141, 77)),  # of the empty group
    ],
)
def test_compare_finds_one_wrong_output_in_any_group(sizes, place):
    a, b = (torch.randn(one, generator=torch.Generator().manual_seed(0)) for one in sizes)
    offsets = torch.tensor([120, 120, 220, 300, 400], dtype=torch.int32)
    torchs = torch._grouped_mm(a, b, offsets)
    ours, spans = torchs.clone(), spans_of(offsets, 512)
    if torchs.ndim == 2:
        torchs.narrow(a.ndim - 2, 400, 112).fill_(torch.nan)  # which torch leaves unwritten
    assert rerunning.judge(a, b, spans, ours, torchs).passed
    ours[place] += 0.01
    assert not rerunning.judge(a, b, spans, ours, torchs).passed


def test_a_miss_leaves_torchs_loop_to_the_products_kernels_and_its_flops_count_once(tmp_path, either_hook):  # noqa: F811
    plant(making.emit(Request(GroupedProblem(LAYER), out=tmp_path), "cpu", write_report), "cpu")
    plant_library(tmp_path / "products", "cpu")
    with gemmsmith.use(tmp_path) as stats:
        results = [torch._grouped_mm(*layer(rows)) for rows in (40, 80, 100)]
        torch._grouped_mm(torch.ones(5, 8, 16), layer()[1])
    torch.testing.assert_close(results, [torch._grouped_mm(*layer(rows)) for rows in (40, 80, 100)])
    assert sorted(call.m for call in stats.served if call.op == "grouped") == [40, 80]
    assert stats.flops == stats.flops_served == 2 * 24 * 16 * (40 + 80 + 100 + 40)
    assert "gemmsmith tune --grouped 100x16 5x24x16 --transpose-b --no-backward --device cpu" in str(stats)


def test_use_follows_torchs_precision_within_a_block(cpu_library, either_hook, request):  # noqa: F811
    settings = torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, settings, "fp32_precision", settings.fp32_precision))
    with gemmsmith.use(cpu_library) as stats:
        for precision in ("bf16", "ieee", "bf16"):
            settings.fp32_precision = precision
            torch._grouped_mm(*layer())
    assert (stats.hits, stats.reasons) == (1, {NO_KERNELS: 2})


def test_a_recording_holds_each_call_once_and_its_problems_are_named_by_their_arguments(tmp_path):
    with gemmsmith.record(tmp_path / "workload.json"):
        for rows in (40, 64):
            with_gradients(torch._grouped_mm, *layer(rows))
    workload = read_workload(tmp_path / "workload.json")
    assert {usage.product.shape for usage in workload.products if usage.calls == 1} == {
        shape.with_rows(rows) for shape in (LAYER, *LAYER.gradients) for rows in (40, 64)
    }
    problems = [job.problem for job in workload_jobs(workload)]
    assert len(workload.products) == 6 and len(problems) == 3
    for problem in [*problems, *(GroupedProblem(grouped_shape(*generated(seed, "cpu"))) for seed in range(4))]:
        made = in_process("emit", *problem.arguments(), "--arch", "cpu", "--no-backward", "--out", tmp_path)
        assert read_manifest(tmp_path / problem.default_name("cpu")).problem == problem, made.stderr


def test_the_gradients_that_are_tuned_are_those_that_torch_computes(tmp_path):
    for (along_k, turned), *layouts in itertools.product([(0, 0), (1, 0), (0, 1)], (False, True), (False, True)):
        shape = GroupedShape(3, 8, 12, 16, bool(along_k), *layouts, bool(turned))
        with gemmsmith.record(tmp_path / "workload.json") as calls:
            with_gradients(
                torch._grouped_mm, *GroupedHarness(GroupedSpec(shape), 0, torch.device("cpu")).typical.inputs
            )
        assert {one.shape for one in calls} == {shape, *shape.gradients}


def test_a_winner_is_trusted_over_the_rows_at_which_it_was_faster(monkeypatch):
    def time_us(rival, where, seconds):
        return 2 if rival.func is torch._grouped_mm else 1 if 5 < len(rival.args[0]) < 100 else 3

    monkeypatch.setattr(harness, "back_to_back_us", time_us)
    module = SimpleNamespace(grouped_mm=exactly)
    assert GroupedHarness.faster_sizes(module, GroupedProblem(LAYER), "forward", torch.device("cpu")) == (10, 40, 80)


def test_a_tune_makes_a_folder_that_is_measured_reported_and_reproduced(tmp_path):
    module = gemmsmith.tune(*layer()[:2], grouped=True, trials=1, backward=False, out=tmp_path, name="up", quiet=True)
    assert_exact(with_gradients(module.grouped_mm, *layer()), *layer())
    assert module.launches == {"forward": 2, "general": 1}
    assert read_manifest(tmp_path / "up").kernels["forward"].speed
    assert "offsets out of order" in (tmp_path / "up" / "report.html").read_text()
    copy = shutil.copytree(tmp_path / "up", tmp_path / "copy")
    reproduced = json.loads(in_process("reproduce", copy, "--tolerance", 0.99, "--json").stdout)
    assert reproduced["kernels"]["forward"]["same_bits"]


@pytest.mark.parametrize(
    ("along_k", "right", "wrong"),
    [
        (False, "row < call.m; ++row", "row < first; ++row"),  # the rows that are left over stay unwritten
        (False, "within(call.offsets[group], first,", "within(call.offsets[group], 0,"),
        (True, "k = first; k < end;", "k = first; k < end + (end > first && end < call.k);"),
        (True, "const double x = call.a[", "const double x = 1.00001 * call.a["),
    ],
)
def test_the_checks_reject_a_flawed_kernel(along_k, right, wrong, tmp_path):
    where = probe.resolve("cpu")
    spec = GroupedSpec(GroupedShape(30, 100, 12, 100, along_k, along_k))
    source = kernel_source(spec, spec.config("grouped_loops", {}), probe.describe(where), "")
    assert right in source
    (build,) = build_all([source.replace(right, wrong)], "cpu", tmp_path, 1)
    with pytest.raises(Rejection, match="wrong"):
        GroupedHarness.probe(spec, build.library, 0, where, False, 0)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--grouped 8x4 4x8", "need --groups"),
        ("8x4 4x8 --groups 2", "needs --grouped"),
        ("--grouped 8x4 2x4x8 --groups 3", "contradicts"),
        ("--grouped 8x4 2x5x8", "inner sizes differ"),
        ("--grouped 2x8x4 2x4x8", "a matrix"),
        ("--grouped 8x4 4x8 --groups 0", "at least 1"),
        ("--grouped 8x4 2x4x8 --dtype float16", "--dtype does not go"),
        ("--grouped --attention 2x2x8x4", "--grouped does not go"),
        ("--grouped 8x4 2x4x8 --arch sm_80", "Hopper"),
    ],
)
def test_what_is_not_generated_is_refused_by_name(words, cause, tmp_path):
    result = in_process("emit", "--arch", "cpu", *words.split(), "--out", tmp_path)
    assert result.returncode == 2 and cause in result.stderr and not list(tmp_path.iterdir())
