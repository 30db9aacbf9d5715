"""Batched products whose sizes vary: which problems they pose, and the modules and winners of those."""

import itertools
import json
import shlex
from dataclasses import replace

import pytest
import torch
from module_support import EACH_ONCE, assert_product, check_with_gradients, normal, warnings_of

import gemmsmith
from gemmsmith.artifact.manifest import read_manifest
from gemmsmith.campaigns.jobs import workload_jobs
from gemmsmith.campaigns.planning import distance
from gemmsmith.codegen.build import build_all
from gemmsmith.codegen.render import kernel_source
from gemmsmith.ops.matmul.checks import coverage
from gemmsmith.ops.matmul.checks import tuning as product_tuning
from gemmsmith.ops.matmul.problem import Problem
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.operator import ranked_configs
from gemmsmith.reports import console
from gemmsmith.reports.page import write_report
from gemmsmith.runtime.compiling import usable_cores
from gemmsmith.serving.workload import read_workload
from gemmsmith.targets import probe
from gemmsmith.targets.device import NOMINAL
from serving_support import plant
from support import arch_of, emit, in_process

CPU, of = torch.device("cpu"), KernelSpec.of


def attend(batch, queries, keys, device="cpu", backward=False):
    q, k, v = (torch.randn(batch, size, 16, device=device, requires_grad=backward) for size in (queries, keys, keys))
    result = (q @ k.mT).softmax(-1) @ v
    if backward:
        result.square().sum().backward()


def jobs_of(tmp_path, calls, **options):
    with gemmsmith.record(tmp_path / "w.json"):
        for call in calls:
            attend(*call, **options)
    return workload_jobs(read_workload(tmp_path / "w.json"))


LENGTHS = (9, 16, 23, 40, 57)
SERIES = {
    "a prompt and its cache": ([(8, 20, 20), *((8, 1, keys) for keys in range(21, 60))], ["", "", "k", "n"]),
    "lengths": ([(8, length, length) for length in LENGTHS], ["m,k", "m,n"]),
    "a short last batch": ([(6, 30, 30), *((8, length, length) for length in LENGTHS)], ["batch,m,k", "batch,m,n"]),
    "batches": ([(batch, 24, 24) for batch in (2, 4, 6)], ["batch", "batch"]),
    "batches of caches": (list(itertools.product(range(2, 12), [1], range(1, 20))), ["batch,k", "batch,n"]),
    "everything": ([(2 + i % 5, 3 + i, 40 - i) for i in range(30)], ["batch,m,k", "batch,m,n"]),
    "fixed sizes": ([(8, 20, 20), (8, 30, 30), (8, 30, 20)], [""] * 6),
}


@pytest.mark.parametrize("name", SERIES)
def test_a_series_poses_one_problem_that_computes_all_its_calls(tmp_path, name):
    calls, expected = SERIES[name]
    jobs = jobs_of(tmp_path, calls)
    assert sorted(job.problem.dynamic or "" for job in jobs) == expected
    assert sum(usage.calls for job in jobs for usage in job.usages) == 2 * len(calls)
    for job in jobs:
        assert all(job.problem.spec("forward").computes(usage.product, usage.product.shape) for usage in job.usages)


def test_the_products_of_a_backward_pass_form_series_too(tmp_path):
    jobs = jobs_of(tmp_path, [(8, length, length) for length in LENGTHS], backward=True)
    assert sorted(job.problem.dynamic for job in jobs) == ["m,k", "m,k", "m,n", "n,k"]


def test_a_series_is_tuned_in_the_middle_of_its_work(tmp_path):
    jobs = jobs_of(tmp_path, [(8, 1, keys) for keys in [*range(1, 101), *[5] * 30]])  # the most work is at 5
    assert {job.problem.b for job in jobs} == {(8, 70, 16)}


def test_a_symmetric_series_keeps_its_structure_only_while_it_stays_square(tmp_path):
    for shapes, result in (([(4, rows, 8) for rows in LENGTHS], "full"), ([(4, 8, k) for k in LENGTHS], "symmetric")):
        with gemmsmith.record(tmp_path / "w.json"):
            for x in map(torch.ones, shapes):
                x @ x.mT
        assert [job.problem.result for job in workload_jobs(read_workload(tmp_path / "w.json"))] == [result]


def test_the_command_and_the_name_say_which_sizes_vary(tmp_path):
    words = ["emit", "4x9x8", "4x7x8", "--transpose-b", "--arch", "cpu", "--json"]
    first = json.loads(in_process(*words, "--dynamic", "n,batch", "--dynamic-rows", cwd=tmp_path).stdout)
    assert first["name"] == "mm_4x9x8_4x7x8t_float32_any_batch_m_n_cpu" and "--dynamic batch,m,n" in first["command"]
    again = in_process(*shlex.split(first["command"])[1:], "--json", cwd=tmp_path)
    assert json.loads(again.stdout)["sources"] == first["sources"]


@pytest.mark.parametrize(("switch", "dynamic"), [("dynamic_rows", "m"), ("dynamic_inner", "k")])
def test_an_older_manifest_names_its_size_by_a_switch(format2, switch, dynamic):
    path = format2 / "tuned" / "plain" / "manifest.json"
    content = json.loads(path.read_text())
    content["problem"] |= {switch: True}
    path.write_text(json.dumps(content))
    assert read_manifest(path.parent).problem.dynamic == dynamic


@pytest.mark.parametrize(
    ("a", "dynamic", "calls"),
    [
        ("6x40x24", "batch,m,n,k", [(2, 1, 1, 1), (9, 131, 70, 33), (3, 5, 259, 64)]),
        ("40x24", "batch,n", [(2, 40, 1, 24), (11, 40, 77, 24)]),  # one A for the whole batch
    ],
    ids=["stacks", "shared"],
)
def test_a_module_runs_its_winners_over_the_ranges(make_module, device, a, dynamic, calls):
    module = make_module(device, a, "6x1x24", transpose_b=True, dynamic=dynamic)
    for batch, m, n, k in calls:
        module.launches.clear()
        x, y = normal(device, (batch, m, k)[-len(a.split("x")) :], (batch, n, k))
        with warnings_of(module) as said:
            check_with_gradients(module.matmul, x, y.mT)
        assert (module.launches, said) == (EACH_ONCE, [])


def test_a_kernel_for_any_batch_is_not_misled_by_an_expanded_operand(make_module, device):
    module = make_module(device, "6x40x24", "6x24x30", dynamic="batch", backward=False)
    a, b = normal(device, (5, 40, 24), (5, 24, 30))
    for x, y in ((a[:1].expand_as(a), b), (a, b[:1].expand_as(b)), (a[0], b[0])):
        assert_product(module.matmul(x, y), x, y)
    assert module.launches == {"forward": 3}


SPECS = {
    "scores": of(70, 70, 64, batch=6, transpose_b=True, dynamic="batch,m,n"),
    "values": of(70, 64, 70, batch=6, dynamic="m,k"),
    "gradient": of(24, 72, 72, batch=3, transpose_a=True, dynamic="batch,m,n,k", bias=True),
    "cache": of(1, 40, 64, batch=8, transpose_b=True, dynamic="n"),
    "halves": of(128, 128, 64, batch=4, transpose_b=True, dtype="bfloat16", dynamic="batch,n"),
}


@pytest.mark.parametrize(
    ("device", "name"), [("cpu", "gradient"), *(("cuda", name) for name in SPECS)], scope="session"
)
def test_each_way_of_multiplying_is_right_at_other_sizes(device, name, tmp_path):
    spec, where = SPECS[name], probe.resolve(device)
    target, best = probe.describe(where), {}
    for config in ranked_configs(spec, target):
        best.setdefault((config.family, getattr(config, "unpacked", None)), config)
    sources = [kernel_source(spec, config, target, "") for config in best.values()]
    for build in build_all(sources, target.arch, tmp_path, usable_cores()):
        assert build.library, build.error
        coverage.check_range(spec, build.library, 0, where)


def test_rows_of_any_length_are_not_stored_by_tma():
    def overlaps(dynamic):
        spec = of(4096, 4096, 64, batch=4, transpose_b=True, dtype="bfloat16", dynamic=dynamic)
        return any(config.overlap for config in ranked_configs(spec, NOMINAL["sm_90a"], "wgmma"))

    assert overlaps("batch,m") and not overlaps("batch,n")


def test_sizes_are_checked_alone_and_together():
    calls = {call[:4] for call in coverage.other_calls(SPECS["scores"], CPU)}
    assert {(24, 70, 70, 64), (6, 69, 70, 64), (6, 70, 1, 64), (1, 1, 1, 64), (11, 107, 107, 64)} < calls


@pytest.mark.parametrize(
    ("wins", "least", "greatest"),
    [
        (lambda shape: True, [1, 1], [256, 128]),
        (lambda shape: shape.m * shape.n >= 512, [32, 16], [256, 128]),  # either alone could be smaller
        (lambda shape: shape.m <= 2 * shape.n, [1, 32], [64, 128]),
        (lambda shape: False, [64, 32], [64, 32]),
    ],
)
def test_a_range_ends_where_any_corner_loses(wins, least, greatest):
    found = coverage.faster_calls(of(64, 32, 8, batch=2, dynamic="m,n"), CPU, lambda spec: wins(spec.shape))
    assert (found[0], found[-1]) == (least, greatest)


def test_use_takes_a_winner_only_where_it_was_faster_and_the_reports_say_where(device, tmp_path, monkeypatch, capsys):
    folder = emit(tmp_path, "4x16x8", "4x8x12", arch_of(device), backward=False, dynamic="batch,n")
    module, problem, timed = gemmsmith.load(folder), read_manifest(folder).problem, []

    def time_us(rival, where, seconds):
        """Ours wins from 2 matrices and 6 columns on."""
        timed.append(result := rival())
        return 1 if rival.func is not product_tuning.torch_layer and result.ndim == 3 and result.shape[2] >= 6 else 2

    monkeypatch.setattr(product_tuning.timing, "back_to_back_us", time_us)
    sizes = product_tuning.ProductHarness.faster_sizes(module, problem, "forward", probe.resolve(device))
    assert module.launches == {"forward": len(timed) // 2}
    plant(folder, device, faster_sizes=sizes)
    with gemmsmith.use(tmp_path) as counts:
        for batch, n in ((2, 48), (16, 6), (7, 31), (17, 12), (4, 5), (4, 49)):
            a, b = normal(device, (batch, 16, 8), (batch, 8, n))
            assert_product(a @ b, a, b)
    assert {(call.batch, call.n) for call in counts.served} == {(2, 48), (16, 6), (7, 31)}
    assert counts.reasons["not measured to be faster at this size"] == 3

    write_report(folder)
    console.print_summary(manifest := read_manifest(folder), folder)
    for text in (capsys.readouterr().out, (folder / "report.html").read_text()):
        assert "beat torch with batch from 2 to 16 and n from 6 to 48" in text
    wanted = [Problem((batch, 16, 8), (batch, 8, n)) for batch, n in ((8, 6), (32, 3))]
    assert [distance(manifest, one.spec("forward")) for one in wanted] == [4, float("inf")]
    assert distance(manifest, replace(problem, dynamic="batch,m,n").spec("forward")) == float("inf")
