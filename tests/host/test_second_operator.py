"""An operator that gemmsmith's source has never heard of goes through tune, folders, reports, record and use."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import gemmsmith
from gemmsmith.artifact.library import Area, read_library
from gemmsmith.artifact.manifest import MANIFEST, read_manifest
from gemmsmith.artifact.trials import TRIALS, read_trials
from gemmsmith.library import request as library_request
from gemmsmith.library import search
from gemmsmith.library.folder import refit
from gemmsmith.protocol.operator import REGISTERED
from gemmsmith.reports.page import write_report
from gemmsmith.serving.server import Server
from gemmsmith.serving.workload import read_workload
from gemmsmith.tuning import making
from gemmsmith.tuning.request import Request
from serving_support import either_hook, plant  # noqa: F401
from softmax_operator import OPERATOR, ROLES, Call, Softmax
from support import ROOT, emit, in_process

PROBLEM = Softmax(96, 24)
del REGISTERED["softmax"]  # other tests of this process must not meet it


@pytest.fixture(scope="module", autouse=True)
def registered():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(REGISTERED, "softmax", OPERATOR)
        yield


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    return making.tune(Request(PROBLEM, out=tmp_path_factory.mktemp("tuned"), device="cpu"), lambda _: 0, write_report)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    request = library_request.LibraryRequest(
        device="cpu", seconds=2, out=tmp_path_factory.mktemp("library"), op="softmax"
    )
    return search.tune(request, lambda *_: None, write_report)


@pytest.fixture
def winners(tuned, tmp_path):
    return plant(shutil.copytree(tuned, tmp_path / "tuned" / tuned.name), "cpu")


def step(softmax, rows=96, width=24):
    x, grad = torch.randn(2, rows, width, generator=torch.Generator().manual_seed(0))
    y = softmax(x.requires_grad_())
    return y, *torch.autograd.grad(y, x, grad)


def torchs(x):
    return x.softmax(1)


def test_the_search_rejects_flaws_and_the_folder_holds_a_winner_for_each_role(tuned):
    manifest, trials = read_manifest(tuned), read_trials(tuned / TRIALS)
    assert (manifest.problem, tuple(manifest.kernels), tuned.name) == (PROBLEM, ROLES, "softmax_96x24_cpu")
    assert {trial.knobs["flaw"]: trial.cause for trial in trials} == {0: None, 1: "wrong", 2: "overrun"}
    assert [verdict.name for verdict in manifest.kernels["delta"].accuracy.verdicts] == ["normal", "peaked"]
    page = (tuned / "report.html").read_text()
    assert all(text in page for text in ("softmax of 96x24", "grad_x", "peaked", "gemmsmith tune --softmax 96x24"))


def test_its_module_has_gradients_and_names_no_gemmsmith(tuned):
    module = gemmsmith.load(tuned)
    module.launches.clear()
    torch.testing.assert_close(step(module.softmax), step(torchs))
    assert module.launches == dict.fromkeys(ROLES, 1)
    assert not [path for path in tuned.rglob("*.py") if "from gemmsmith" in path.read_text()]


def test_the_commands_that_read_folders_know_it(tuned):
    assert "softmax of 96x24 in float32" in in_process("list", tuned).stdout
    assert "up to date" in in_process("upgrade", tuned).stdout
    assert "cannot be exported" in in_process("export", tuned, cwd=tuned.parent).stderr
    reproduced = json.loads(in_process("reproduce", tuned, "--tolerance", 0.99, "--json").stdout)
    assert (reproduced["status"], [one["same_bits"] for one in reproduced["kernels"].values()]) == (0, [True] * 3)


def test_a_folder_of_an_unknown_operator_says_so(winners):
    (winners / MANIFEST).write_text((winners / MANIFEST).read_text().replace('"softmax"', '"convolution"'))
    with pytest.raises(gemmsmith.InputError, match="no operator 'convolution': upgrade gemmsmith"):
        read_manifest(winners)


def test_a_workload_holds_both_operators_and_a_campaign_plans_for_both(tuned, tmp_path):
    with gemmsmith.record(workload := tmp_path / "workload.json"):
        step(torchs)
        step(torchs, rows=8)
        torch.ones(8, 8) @ torch.ones(8, 8)
    calls = {usage.product for usage in read_workload(workload).products}
    assert {Call("cpu", rows, 24, backward) for rows in (96, 8) for backward in (False, True)} < calls
    assert sorted(call.op for call in calls) == ["matmul", *["softmax"] * 4]

    (table := tmp_path / "rows.csv").write_text("softmax_rows,width\n5,7\n")
    plan = json.loads(in_process("tune", workload, table, "--out", tuned.parent, "--dry-run", "--json").stdout)
    assert {Path(line["folder"]).name: line["kernels"] for line in plan["lines"]} == {
        "softmax_96x24_cpu": 0,
        "softmax_8x24_cpu": 3,
        "softmax_5x7_cpu": 3,
        "mm_8x8_8x8_float32_cpu": 1,
    }


def test_use_serves_it_beside_products_and_counts_what_it_leaves(winners, either_hook):  # noqa: F811
    plant(emit(winners.parent, "96x24", "24x8"), "cpu")
    with gemmsmith.use(winners.parent) as stats:
        served = [step(torchs) for _ in range(2)]
        served[0][0].detach() @ torch.ones(24, 8)
        left = step(torchs, rows=7)
        torch.ones(3, 100).softmax(1)
    torch.testing.assert_close([*served, left], [step(torchs), step(torchs), step(torchs, rows=7)])
    assert (stats.hits, stats.served[Call("cpu", 96, 24, True)]) == (5, 2)
    assert stats.reasons == {"not tuned": 2, "its rows are too wide": 1}
    assert "gemmsmith tune --softmax 7x24 --device cpu" in str(stats)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_composite_site_is_taken_whole_or_else_decomposed(winners, either_hook, mode):  # noqa: F811
    x, wide = torch.randn(96, 24, requires_grad=True), torch.randn(3, 100, requires_grad=True)
    with gemmsmith.use(winners) as stats, mode(), torch.profiler.profile() as profile:
        results = [torch.special.softmax(one, 1) for one in (x, wide)]
    torch.testing.assert_close(results, [torchs(x), torchs(wide)])
    assert [y.requires_grad for y in results] == [mode is torch.enable_grad] * 2
    assert (stats.hits, stats.reasons) == (1, {"its rows are too wide": 1})
    assert [event.name for event in profile.events()].count("aten::_softmax") == 1


def test_the_native_hook_asks_once_about_a_call_that_stays_with_torch(winners, monkeypatch):
    asked, decide = [], Server.decide
    monkeypatch.setattr(Server, "decide", lambda *given: asked.append(1) or decide(*given))
    monkeypatch.setattr(Server, "serve", lambda *given: pytest.fail("it reached Python"))
    with gemmsmith.use(winners) as stats:
        for _ in range(3):
            torch.ones(7, 24).softmax(1)
    assert (len(asked), stats.misses) == (1, 3)


def test_a_library_has_kernels_for_each_spec_and_is_refitted_and_reproduced(library):
    record = read_library(library)
    assert (library.name, {member.spec.role for member in record.entries}) == (
        "any_shape_softmax_float32_cpu",
        {*ROLES},
    )
    assert [one.shape for one in refit(library, trials=2).held_out] == [one.shape for one in record.held_out]
    assert (library / "report.html").read_text().count("candidates were timed") == 3
    assert in_process("reproduce", library, "--tolerance", 0.99).returncode == 0


def test_use_builds_a_librarys_variants_when_they_are_first_needed(library, tmp_path, whole_run):
    record, folder = read_library(library), shutil.copytree(library, tmp_path / "library")
    replace(record, entries=[replace(one, regions=[Area({}, speedup=2.0)]) for one in record.entries]).write(folder)
    with gemmsmith.use(folder) as stats:
        before = set(whole_run.glob("cache/*/*/*.so"))
        results = step(torchs, rows=5, width=11)
    torch.testing.assert_close(results, step(torchs, rows=5, width=11))
    assert (stats.hits, stats.misses) == (2, 0)
    assert len(set(whole_run.glob("cache/*/*/*.so")) - before) >= 3


def test_the_import_contract_fails_if_a_layer_names_an_operator(tmp_path):
    shutil.copytree(
        ROOT / "gen" / "gemmsmith", tmp_path / "gemmsmith", ignore=shutil.ignore_patterns("shipped", "*.pyc")
    )
    layers = ("tuning", "library", "serving", "artifact", "reports", "campaigns")
    for layer in layers:
        (tmp_path / "gemmsmith" / layer / "planted.py").write_text("def f():\n    import gemmsmith.ops.matmul.spec\n")
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache", "--config", ROOT / "pyproject.toml"]
    if not command[0].exists():
        pytest.skip("needs import-linter")
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "no operator by name BROKEN" in result.stdout) == (1, True)
    assert all(f"gemmsmith.{layer} is not allowed to import gemmsmith.ops" in result.stdout for layer in layers)
