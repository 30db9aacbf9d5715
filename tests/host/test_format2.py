"""What the second release stored opens whole and runs, as it is and after `upgrade`."""

import json
import runpy
from dataclasses import asdict, replace

import pytest
import torch
from fused_support import assert_like, step, tensors
from module_support import check_with_gradients, expects_general, normal

import gemmsmith
from gemmsmith.artifact.kinds import records_in
from gemmsmith.artifact.library import Area, read_library
from gemmsmith.artifact.trials import TRIALS, read_trials
from gemmsmith.artifact.upgrade import upgrade
from gemmsmith.campaigns.prebuilding import native_needs
from gemmsmith.errors import InputError
from gemmsmith.library.log import Log
from gemmsmith.reports.page import render_report
from gemmsmith.serving.workload import read_workload
from gemmsmith.targets import probe
from serving_support import plant
from support import in_process

pytestmark = [expects_general, pytest.mark.filterwarnings("ignore:.*made by an earlier gemmsmith")]

MODULES = ("plain", "model", "hopper", "layer", "function", "block")


@pytest.fixture(params=["before", "after"])
def folder(request, format2):
    def named(name):
        if request.param == "after":
            assert not upgrade(format2 / "tuned" / name).kept
        return format2 / "tuned" / name

    return named


def values(content):
    """Every number and string in some JSON, wherever a later format keeps it."""
    if isinstance(content, dict | list | tuple):
        return {
            value for part in (content.values() if isinstance(content, dict) else content) for value in values(part)
        }
    return {content}


@pytest.mark.parametrize("name", [*MODULES, "library"])
def test_no_value_of_a_manifest_is_lost(format2, name):
    for home, record in records_in(format2 / "tuned" / name).items():
        stored = json.loads((home / "manifest.json").read_text())
        del stored["format"]
        stored.get("program", {}).pop("code", None)  # which is mended as it is read
        if model := stored.pop("model", None):
            assert all(text in record.model.code for text in (*model["setup"], *model["operands"]))
        assert values(stored) <= values(record.as_json())
        assert record.edited_sources(home) == []


def test_every_trial_is_read(format2):
    for name in ("plain", "layer/product_1", "function/product_1"):
        path = format2 / "tuned" / name / TRIALS
        stored = [json.loads(line) for line in path.read_text().splitlines()]
        assert [(one.knobs, one.time_us) for one in read_trials(path)] == [(x["knobs"], x["time_us"]) for x in stored]
    log = Log.read(format2 / "tuned" / "library" / TRIALS)
    assert (len(log.candidates), len(log.samples), len(log.checks)) == (8, 892, 28)


def test_every_folder_is_listed_and_reported(format2):
    listed = in_process("list", "--json", cwd=format2)
    assert (listed.returncode, listed.stderr) == (0, "")
    assert all(name in listed.stdout for name in (*MODULES, "library"))
    for name, text in (
        ("plain", "96x80 @ 80x112"),
        ("layer", "softmax"),
        ("block", "LayerNorm"),
        ("library", "any_cpu"),
    ):
        assert text in render_report(format2 / "tuned" / name).decode()


def test_a_module_runs_by_itself_and_under_use(folder):
    a, b = normal("cpu", (96, 80), (80, 112), grad=True)
    module = gemmsmith.load(plain := folder("plain"))
    module.launches.clear()
    check_with_gradients(module.matmul, a, b)
    assert module.launches == {"forward": 1, "grad_a": 1, "grad_b": 1}
    with gemmsmith.use(plant(plain, "cpu")) as stats:
        check_with_gradients(torch.mm, a, b)
    assert stats.hits == 3


@pytest.mark.parametrize(("name", "file"), [("model", "single.py"), ("block", "problem.py")])
def test_a_problem_files_folder_computes_its_model(format2, folder, name, file):
    problem, module = runpy.run_path(format2 / file), gemmsmith.load(folder(name))
    original, new = (kind(*problem["get_init_inputs"]()) for kind in (problem["Model"], module.ModelNew))
    new.load_state_dict(original.state_dict())
    inputs = [x.requires_grad_() for x in problem["get_inputs"]()]
    module.launches.clear()
    assert_like(step(new, inputs), inputs, original.double())
    assert module.launches["forward"]


def test_a_fused_layer_is_bound_and_runs(format2, folder):
    layer, module = runpy.run_path(format2 / "fuse.py")["Layer"](), gemmsmith.load(folder("layer"))
    module.bind(layer)
    results = step(module.fused, inputs := tensors("cpu", [(20, 32)]))
    assert_like(results, inputs, layer.double())
    assert module.launches["forward"]


def test_upgrade_mends_bind(format2):
    upgrade(home := format2 / "tuned" / "layer")
    module, x = gemmsmith.load(home), torch.randn(20, 32)
    layers = [runpy.run_path(format2 / "fuse.py")["Layer"]() for _ in range(2)]
    wanted = [layer(x) for layer in layers]
    for layer in layers:
        module.bind(layer)
        layer.forward = module.fused
    torch.testing.assert_close([layer(x) for layer in layers], wanted)

    upgrade(home := format2 / "tuned" / "block")
    module = gemmsmith.load(home)
    layer = module.ModelNew(*runpy.run_path(format2 / "problem.py")["get_init_inputs"]())
    layer.gate.bias = torch.nn.Parameter(torch.ones(len(layer.gate.weight)))
    with pytest.raises(ValueError, match=r"gate\.bias=None"):
        module.bind(layer)


def test_the_same_file_still_replaces_its_folder(format2):
    assert in_process("emit", "problem.py", "--arch", "cpu", "--name", "block", cwd=format2).returncode == 0


def test_a_fused_function_runs(format2, folder):
    module, inputs = gemmsmith.load(folder("function")), tensors("cpu", [(24, 16), (40, 16), (40, 16)])
    assert_like(step(module.fused, inputs), inputs, runpy.run_path(format2 / "fuse.py")["swiglu"])
    assert module.launches["forward"]


def test_a_folder_for_a_gpu_upgrades_with_its_winners(format2):
    def winners():
        (record,) = records_in(format2 / "tuned" / "hopper").values()
        return record.kernels

    before = winners()
    assert not upgrade(format2 / "tuned" / "hopper").kept and winners() == before


def test_upgrade_mends_weights_that_stay_packed(format2):
    upgrade(plain := format2 / "tuned" / "plain")
    module, (a, b) = gemmsmith.load(plain), normal("cpu", (96, 80), (80, 112))
    module.keep_packed(b)
    before = module.matmul(a, b)
    b.data.neg_()
    assert torch.equal(module.matmul(a, b), -before)


def test_upgrade_renders_a_library_again_unless_it_was_edited(format2):
    old = read_library(home := format2 / "tuned" / "library")
    (home / "report.html").unlink(missing_ok=True)
    (home / old.entries[0].source).write_text("// mine")
    with pytest.raises(InputError, match="it was edited"):
        upgrade(home)
    assert upgrade(home, force=True).changed and not upgrade(home).changed
    new = read_library(home)
    assert (new.entries, new.held_out, new.upgraded, new.edited_sources(home)) == (old.entries, old.held_out, True, [])
    assert new.sources != old.sources and len(Log.read(home / TRIALS).samples) == 892


def test_build_makes_the_native_path_that_an_old_module_looks_for(format2):
    module = gemmsmith.load(plain := format2 / "tuned" / "plain")
    assert [tuple(need.build) for need in native_needs(plain)] == [module._native.build.recipe]


def test_a_library_serves(format2):
    """It was measured on another machine. Here the record says that it was on this one, and won everywhere."""
    library = read_library(home := format2 / "tuned" / "library")
    entries = [replace(library.entries[0], regions=[Area({}, speedup=4.0)])]
    replace(library, entries=entries, device=probe.describe(torch.device("cpu"))).write(home)
    with gemmsmith.use(home) as stats:
        check_with_gradients(torch.mm, *normal("cpu", (70, 33), (33, 45), grad=True))
    assert stats.hits == 3


def test_a_workload_is_read_and_planned(format2):
    stored = json.loads((format2 / "workload.json").read_text())["products"]
    for usage, line in zip(read_workload(format2 / "workload.json").products, stored, strict=True):
        assert (usage.calls, usage.time_us) == (line["calls"], line["time_us"])
        assert line["product"].items() <= asdict(usage.product).items()
    result = in_process("tune", "workload.json", "--dry-run", "--json", cwd=format2)
    plan = {line["product"]: line["outcome"] for line in json.loads(result.stdout)["lines"]}
    assert (len(plan), plan["40x48 @ (56x48).T + bias in float32, at 2 sizes"]) == (8, "to tune")
