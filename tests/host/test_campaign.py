"""Workloads and tables, really tuned on the CPU."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import gemmsmith
from gemmsmith.artifact.manifest import read_manifest
from gemmsmith.campaigns import campaign, planning
from gemmsmith.campaigns.campaign import JobSummary, allot
from gemmsmith.campaigns.jobs import Job
from gemmsmith.campaigns.pools import Pool, local_pool, one_model
from gemmsmith.campaigns.summary import Summary
from gemmsmith.ops.matmul.problem import Problem
from gemmsmith.targets.device import NOMINAL
from gemmsmith.tuning.request import Request
from support import in_process


def test_the_budget_follows_each_products_share():
    assert allot([6, 3, 1], 130, 1, 10) == [70, 40, 20]
    assert allot([6, 3, 1], 29, 1, 10) == [16, 13]
    assert allot([6, 3, 1], 1, 1, 10) == [1]
    assert allot([1, 1, 1, 1], 60, 2, 10) == [30] * 4
    assert allot([0, 0], 60, 1, 10) == [30, 30]


def test_time_that_is_left_goes_to_the_next_products(tmp_path, monkeypatch):
    clock, shares = SimpleNamespace(monotonic=lambda: 10 * len(shares)), []
    monkeypatch.setattr(campaign, "time", clock)

    def tune(requests):
        for request in requests:
            shares.append(request.seconds)
            yield request, None

    jobs = [Job(str(rows), Problem((rows, 4), (4, 4))) for rows in range(1, 6)]
    pool = Pool(NOMINAL["sm_80"], 1, tune)
    campaign.run(jobs, lambda job: Request(job.problem, out=tmp_path, backward=False, seconds=34), pool, print)
    assert shares == [17, 12, 14]  # of 34 s for two, of the 24 s left for two, and the last 14 s
    assert [job.outcome for job in jobs] == ["tuned"] * 3 + ["no time left"] * 2


@pytest.mark.parametrize(("devices", "asked", "given"), [("cpu", None, 18), ("cpu,cpu", None, 10), ("cpu", 3, 3)])
def test_devices_share_the_cores_for_compiling(monkeypatch, devices, asked, given):
    seen = []
    monkeypatch.setattr("gemmsmith.tuning.request.usable_cores", lambda: 16)
    monkeypatch.setattr("gemmsmith.tuning.tuner.tune_on", lambda worker, request, *rest: seen.append(request.jobs))
    with local_pool(devices) as pool:
        list(pool.tune([Request(Problem((4, 4), (4, 4)), jobs=asked)]))
    assert seen == [given]


def test_two_rows_never_share_a_folder(tmp_path):
    device, first, second = NOMINAL["sm_80"], Problem((4, 4), (4, 4)), Problem((8, 8), (8, 8))
    jobs = [Job("first", first), Job("second", second, first.default_name(device.arch))]
    waiting = planning.pending(jobs, lambda job: Request(job.problem, job.name, tmp_path, force=True), device)
    assert list(waiting.values()) == jobs[:1]
    assert jobs[1].failed and "is taken by first" in jobs[1].outcome


def test_a_long_summary_is_cut_on_the_console_but_shows_every_failure(tmp_path, capsys):
    lines = [JobSummary(f"product {place}.", None, 1, 5.0, 5.0, "", "", failed=place == 900) for place in range(1000)]
    summary = Summary("w.json", "a card", True, lines)
    summary.show(tmp_path / "w.html")
    summary.write(tmp_path / "w.html")
    shown = capsys.readouterr().out
    assert "product 900." in shown and "and 959 more" in shown and "all stay with torch" in shown
    assert "product 999." in (tmp_path / "w.html").read_text()


def test_a_row_beside_a_workload_adds_nothing_to_the_recorded_time():
    line = JobSummary("product", None, 1, 6.0, 2.0, "", "", False)
    assert Summary("w.json, t.csv", "a card", True, [line, replace(line, recorded=False)]).totals_us == (6, 2)


def test_models_of_gpu_are_not_mixed():
    with pytest.raises(gemmsmith.InputError, match="sm_80, sm_90a"):
        one_model([NOMINAL["sm_90a"], NOMINAL["sm_80"]])


def test_a_workload_is_tuned_in_order_of_cost_and_resumed(tmp_path):
    layer = torch.nn.Linear(64, 96, bias=False).requires_grad_(False)
    with gemmsmith.record(tmp_path / "<w>.json"):
        for rows in [30] + [200] * 300:
            layer(torch.randn(rows, 64))
        torch.ones(4, 4) @ torch.ones(4, 4)
        torch.ones(2, 2).double() @ torch.ones(2, 2).double()

    def outcomes():
        result = in_process("tune", tmp_path / "<w>.json", "--out", tmp_path, "--trials", 1, "--seconds", 12, "--json")
        assert result.returncode == 0, result.stderr
        return {line["product"]: line for line in json.loads(result.stdout)["lines"]}

    large, small, double = "200x64 @ (96x64).T in float32, at 2 sizes", "4x4 @ 4x4 in float32", "2x2 @ 2x2 in float64"
    first, second = outcomes(), outcomes()
    assert [first[name]["outcome"] for name in (large, small)] == ["tuned", "no time left"]
    assert first[double]["outcome"] == "not tuned: there are no kernels for float64 on cpu"
    assert [second[name]["outcome"] for name in (large, small)] == ["tuned before", "tuned"]
    assert second[large]["calls"] == 301
    assert second[double]["before_us"] == second[double]["after_us"]
    assert second[double]["with_torch"] == "no kernels for this dtype or precision"
    manifest = read_manifest(tmp_path / second[large]["folder"])
    assert manifest.problem.dynamic == "m" and list(manifest.kernels) == ["forward"]
    page = (tmp_path / "<w>.html").read_text()
    assert "&lt;w&gt;.json" in page and "<w>" not in page and large in page


def recorded(path, *dtypes, moved=0):
    """The first `moved` products are said to have run on a GPU."""
    with gemmsmith.record(path):
        for size, dtype in enumerate(dtypes, 2):
            torch.ones(size, 4, dtype=dtype) @ torch.ones(4, 4, dtype=dtype)
    content = json.loads(path.read_text())
    for usage in content["products"]:
        usage["product"]["device"] = "cuda" if usage["product"]["m"] < 2 + moved else "cpu"
    path.write_text(json.dumps(content))
    return path


def test_a_plan_says_why_a_product_is_not_tuned(tmp_path):
    path = recorded(tmp_path / "w.json", torch.complex64, torch.float32, torch.float64, moved=1)
    result = in_process("tune", path, "--dry-run", "--json", "--device", "cpu", cwd=tmp_path)
    assert {line["outcome"] for line in json.loads(result.stdout)["lines"]} == {
        "not tuned: it ran on cuda, and this run tunes on cpu",
        "not tuned: there are no kernels for float64 on cpu",
        "to tune",
    }


@pytest.mark.parametrize(
    ("dtypes", "moved", "cause"),
    [
        ([torch.bfloat16], 0, "2x4 @ 4x4 in bfloat16: there are no kernels for bfloat16 on cpu"),
        ([], 0, "No product ran while the program was recorded"),
        ([torch.float32], 1, "the products of w.json ran mostly on cuda, and there is no cuda"),
    ],
)
def test_a_workload_with_nothing_to_tune_says_why(tmp_path, monkeypatch, dtypes, moved, cause):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = in_process("tune", recorded(tmp_path / "w.json", *dtypes, moved=moved), cwd=tmp_path)
    assert result.returncode == 2 and cause in result.stderr


def test_a_table_goes_on_past_failed_rows_on_two_devices(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").write_text("keep")
    rows = ["name;a;b;dtype", "halves;8x8;8x8;float16", "mine;8x8;8x8;", "one;8x8;8x9;", "two;8x7;7x9;"]
    (tmp_path / "shapes.csv").write_text("\n".join(rows))
    result = in_process(
        "tune", tmp_path / "shapes.csv", "--out", tmp_path, "--trials", 1, "--no-backward", "--device", "cpu,cpu"
    )
    assert result.returncode == 1, result.stderr
    assert "on 2 x " in result.stderr
    assert "float32 at full precision only" in result.stdout and "did not make it" in result.stdout
    assert [read_manifest(tmp_path / name).problem.a for name in ("one", "two")] == [(8, 8), (8, 7)]
    assert (tmp_path / "mine" / "notes.txt").read_text() == "keep"
    assert (tmp_path / "one" / "report.html").is_file()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.json"], "there is no file"),
        (["shapes.csv", "missing.csv"], "there is no file missing.csv"),
        (["shapes.csv", "4x4"], "a file comes alone or with other files"),
        (["."], ". is a folder: name the files in it"),
        (["shapes.csv", "--name", "x"], "--name does not go with"),
        (["shapes.csv", "--dtype", "float16"], "--dtype does not go with"),
        (["shapes.csv", "--device", "cuda:0,cuda"], "each GPU once"),
        (["shapes.csv", "--device", "cuda:0,cuda:1", "--scheduler", "never://used"], "one worker a GPU"),
        (["4x4", "4x4", "--scheduler", "never://used"], "--scheduler needs a workload"),
        (["4x4", "4x4", "--dynamic", "m,rows"], "choose from batch, m, n, k"),
        (["2x4x4", "4x4", "--dynamic", "batch"], "count as rows"),
    ],
)
def test_bad_input(tmp_path, arguments, message):
    (tmp_path / "shapes.csv").write_text("a,b\n4x4,4x4")
    result = in_process("tune", *arguments, cwd=tmp_path)
    assert result.returncode == 2
    assert message in result.stderr and len(result.stderr.splitlines()) == 1
    assert not (tmp_path / "tuned").exists()
