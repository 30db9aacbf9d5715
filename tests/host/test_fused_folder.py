"""Making fused folders, and the commands that read them."""

import contextlib
import json
import shlex
import shutil
from dataclasses import replace

import pytest
import torch
from fused_support import SHAPES, assert_like, block, emit_fused, request_for, step, tensors
from module_support import run_python
from report_support import amend, snapshot, steady

import gemmsmith
from gemmsmith.artifact.fusion import read_fusion
from gemmsmith.artifact.measurement import Agreement, Contest
from gemmsmith.artifact.trials import TRIALS, read_trials
from gemmsmith.campaigns import planning, pools, prebuilding
from gemmsmith.campaigns.jobs import Job
from gemmsmith.ops.matmul.call import Signature
from gemmsmith.ops.matmul.problem import Problem
from gemmsmith.reports.page import render_report
from gemmsmith.reports.views import print_made, summary_of
from gemmsmith.serving.catalogue import Catalogue
from gemmsmith.serving.providers import choose
from gemmsmith.targets import probe
from gemmsmith.tuning import fusing, making
from gemmsmith.tuning.program_request import default_name
from gemmsmith.tuning.worker import Worker
from problem_files import write
from serving_support import plant
from support import in_process

NEGATED = "\n_forward = Model.forward\nModel.forward = lambda *arguments: -_forward(*arguments)\n"
CPU = probe.describe(torch.device("cpu"))


@pytest.fixture(scope="module")
def emitted(tmp_path_factory):
    return emit_fused(tmp_path_factory.mktemp("emitted"))


@pytest.fixture
def folder(emitted, tmp_path):
    return shutil.copytree(emitted, tmp_path / "tuned" / "block")


def planted(folder, contest=None):
    """No figure here was measured."""
    fusion = read_fusion(folder)
    for part in fusion.parts:
        plant(folder / part, "cpu")
    agreements = (Agreement("result", True, 1e-7, 2e-7),)
    replace(fusion, device=CPU, agreements=agreements, contest=contest or Contest(steady(2), steady(1.5))).write(folder)
    return folder


def test_a_tune_that_fails_its_check_loses_nothing_and_fuse_goes_on(device, tmp_path, monkeypatch, capsys):
    def residual(x, weight):
        return (x + x @ weight.T).sum(-1)

    def tried():
        return [[one for one in read_trials(log) if one.stage == "search"] for log in tmp_path.rglob(TRIALS)]

    if device == "cpu":  # where inductor takes half a minute
        monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
        monkeypatch.setenv("OMP_NUM_THREADS", "1")  # steadier timings are taken again less often
    shapes, options = ((24, 16), (16, 16)), {"trials": 1, "backward": False, "name": "own", "device": device}
    request = request_for(tmp_path, residual, shapes, **options)
    wrong = replace(request, program=replace(request.program, reference=request.program.reference + NEGATED))
    with Worker(device) as worker:
        with pytest.raises(gemmsmith.GemmsmithError, match=r"failed its check.*the result is off by"):
            making.tune_on(worker, wrong, lambda status: None)
        kept = tried()
        assert len(kept[0]) == 1 and not (tmp_path / "own").exists()
        monkeypatch.setattr(making, "Worker", lambda device: contextlib.nullcontext(worker))
        inputs = tensors(device, shapes)
        module = gemmsmith.fuse(residual, *inputs, out=tmp_path, **options)
    assert tried() == kept and [path.name for path in tmp_path.iterdir()] == ["own"]
    with pytest.warns(UserWarning, match="gradients run .* general kernel"):
        assert_like(step(module.fused, inputs), inputs, residual)

    summary, contest = capsys.readouterr().out, read_fusion(tmp_path / "own").contest
    assert "left on torch: sum" in summary and f"{contest.eager.sustained_ratio:.2f}x" in summary
    assert bool(contest.compiled) == (device == "cuda") == ("torch.compile failed" not in summary)

    before = snapshot(tmp_path)
    result = in_process("reproduce", tmp_path / "own", "--json", "--tolerance", 0.99)
    answer = json.loads(result.stdout)
    assert (result.returncode, answer["speed_judged"], snapshot(tmp_path)) == (0, True, before), result.stdout
    assert answer["parts"]["product_1"]["kernels"]["forward"]["same_bits"]
    assert answer["measured"]["agreements"] == answer["recorded"]["agreements"]


@pytest.mark.parametrize(
    "keyword",
    [
        {"bias": True},
        {"bias": torch.ones(4)},
        {"activation": "relu"},
        {"activation": "full"},
        {"result": "upper"},
        {"transpose_b": True},
        {"dtype": "int8"},
    ],
)
def test_keywords_that_make_no_sense_are_refused_by_name(keyword, tmp_path):
    with pytest.raises(gemmsmith.InputError, match=next(iter(keyword))):
        gemmsmith.fuse(block, *tensors("cpu"), out=tmp_path, **keyword)
    assert not list(tmp_path.iterdir())


def test_two_layers_of_one_size_keep_their_own_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(making, "tune", lambda request, watch, finish: making.emit(request, "cpu"))
    layers, x = [torch.nn.Sequential(torch.nn.Linear(16, 8), torch.nn.Tanh()) for _ in range(2)], torch.randn(24, 16)
    modules = [gemmsmith.fuse(layer, x, out=tmp_path, backward=False, quiet=True) for layer in layers]
    torch.testing.assert_close([module.fused(x) for module in modules], [layer(x) for layer in layers])
    assert len(list(tmp_path.iterdir())) == 1


LAYER = """
import torch
GAIN = 2.0
class Layer(torch.nn.Module):
    def __init__(self, temperature=0.5):
        super().__init__()
        self.fc, self.temperature = torch.nn.Linear(16, 8), temperature
    def forward(self, x, bias=None):
        return (self.fc(x) / self.temperature * GAIN + bias).tanh()
"""
ELSEWHERE = """
import sys
sys.modules["gemmsmith"] = None
import mlp, pytest
x, bias, layer = torch.randn(24, 16), torch.randn(8), Layer()
assert torch.allclose(mlp.bind(layer)(x, bias=bias), layer(x, bias), atol=1e-5)
with pytest.raises(ValueError, match="self.temperature=0.5, and it is now 0.1"):
    mlp.bind(Layer(0.1))
GAIN = 3.0
with pytest.raises(ValueError, match="GAIN=2.0"):
    mlp.fused(x, bias)
"""


def test_a_folder_is_bound_in_another_process_without_gemmsmith(tmp_path, monkeypatch):
    monkeypatch.setattr(making, "tune", lambda request, watch, finish: making.emit(request, "cpu"))
    exec(LAYER, names := {})
    options = {"name": "mlp", "out": tmp_path, "backward": False, "quiet": True}
    gemmsmith.fuse(names["Layer"](), torch.randn(24, 16), bias=torch.randn(8), **options)
    run_python(LAYER + ELSEWHERE, tmp_path)


def test_default_names_tell_functions_and_sizes_apart(tmp_path):
    def name(function, n=8):
        return default_name(request_for(tmp_path, function, ((4, 6), (6, n))).program, "cpu")

    names = [name(lambda a, b: a @ b * 2), name(lambda a, b: a @ b * 3), name(lambda a, b: a @ b * 2, 9)]
    assert len(set(names)) == 3 and all(map(str.isidentifier, names)) and name(lambda a, b: a @ b * 2) == names[0]


def test_seconds_are_shared_evenly_and_by_work(tmp_path):
    first, second = fusing.weights_of(request_for(tmp_path).program)
    assert (first, second) == pytest.approx((1 / 2 + 2 / 3, 1 / 2 + 1 / 3))


@pytest.mark.parametrize(
    ("contest", "verdict", "words"),
    [
        (Contest(steady(2), steady(1.5)), "faster", "faster than eager torch and torch.compile"),
        (Contest(steady(2), steady(0.8)), "slower", "slower than torch.compile."),
        (Contest(steady(1), steady(1.5)), "tie", "a tie with eager torch."),
        (Contest(steady(2), None, "no <b>compiler"), "faster", "faster than eager torch."),
    ],
)
def test_all_give_the_worse_of_the_two_verdicts(folder, capsys, contest, verdict, words):
    print_made(planted(folder, contest))
    summary, page = capsys.readouterr().out, render_report(folder).decode()
    (line,) = json.loads(in_process("list", folder.parent, "--json").stdout)
    assert line["verdict"] == summary_of(folder)["results"]["verdict"] == verdict
    for text in (summary, page):
        assert words in text and all(word in text for word in ("silu", "softmax", "product_2/grad_b"))
        assert all(f"{speed.sustained_ratio:.2f}" in text for speed in contest.speeds.values())
        assert ("torch.compile failed" in text) == (contest.compiled is None)
    assert "<b>compiler" not in page


def test_report_makes_every_page_again(folder, emitted):
    pages = [path.relative_to(folder) for path in folder.rglob("report.html")]
    for page in pages:
        (folder / page).unlink()
    assert (in_process("report", folder).returncode, len(pages)) == (0, 3)
    assert all((folder / page).read_bytes() == (emitted / page).read_bytes() for page in pages)


@pytest.mark.parametrize("name", ["__init__.py", "reference.py", "product_2/forward.cpp"])
def test_edits_are_noticed_and_kept(folder, name):
    with (folder / name).open("a") as file:
        file.write("\n")
    before = snapshot(folder)
    with pytest.raises(gemmsmith.InputError, match=f"holds edits to {name}"):
        emit_fused(folder.parent)
    for command, status in (("reproduce", 3), ("export", 2), ("list", 0), ("upgrade", 0)):
        result = in_process(command, folder, cwd=folder.parent)
        assert (result.returncode, name in result.stdout + result.stderr) == (status, True)
    assert snapshot(folder) == before


def test_upgrade_and_replacing_keep_the_users_files(folder, emitted):
    own = [folder / "notes.txt", folder / "product_2" / "notes.txt"]
    for path in own:
        path.write_text("mine")
    for name in ("reference.py", "product_1/backward.cpp"):
        (folder / name).unlink()
    assert "Upgraded" in in_process("upgrade", folder.parent).stdout
    assert {path.relative_to(folder) for path in folder.rglob("*") if path not in own} == {
        path.relative_to(emitted) for path in emitted.rglob("*")
    }
    other = {"function": lambda a, b: (a @ b).sum(), "shapes": ((4, 6), (6, 8))}
    with pytest.raises(gemmsmith.InputError, match=r"another problem \(block: 2 products"):
        emit_fused(folder.parent, **other)
    emit_fused(folder.parent, force=True, **other)
    assert [path.read_text() for path in own] == ["mine"] * 2 and list((folder / "product_2").iterdir()) == own[1:]
    assert not (folder / "product_1" / "backward.cpp").exists()


@pytest.mark.parametrize(
    "harm",
    [
        lambda folder: shutil.rmtree(folder / "product_2"),
        lambda folder: shutil.copytree(folder / "product_1", folder / "product_2", dirs_exist_ok=True),
        lambda folder: amend(folder, {"program.parts.0.name": "../block"}),
        lambda folder: amend(folder, {"command": "two\nlines"}),
        lambda folder: amend(folder, {"format": 99}),
        lambda folder: amend(folder, {"kind": "newer"}),
    ],
)
def test_a_damaged_folder_is_refused_in_one_line(folder, harm):
    harm(folder)
    for command in ("report", "reproduce", "export", "upgrade"):
        result = in_process(command, folder, cwd=folder.parent)
        assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), command
    assert "damaged" in in_process("list", folder).stdout
    with pytest.raises(gemmsmith.InputError):
        gemmsmith.load(folder)


def test_a_part_is_a_folder_by_itself(folder):
    part = folder / "product_2"
    for command in ("list", "report", "upgrade", "export"):
        assert in_process(command, part, cwd=folder.parent).returncode == 0
    exec((folder.parent / "solution.py").read_text(), exported := {})
    assert callable(exported["layer"]) and callable(gemmsmith.load(part).layer)
    assert not read_fusion(folder).edited_sources(folder)


def test_build_needs_every_parts_sources(folder):
    origins = {need.origin for need in prebuilding.folder_needs(folder, [])[1]}
    assert origins == set(map(str, folder.rglob("*.cpp")))


@pytest.mark.parametrize("within", ["..", "product_2"])
def test_use_never_takes_a_kernel_that_applies_a_chain(folder, within):
    providers = Catalogue([planted(folder) / within], shipped=False).providers
    products = {provider: Signature("mm", "cpu", "float32", "full", *provider.spec.shape[:6]) for provider in providers}
    served = [
        provider.source.stem
        for provider in providers
        if not isinstance(choose([provider], products[provider], CPU), str)
    ]
    assert set(served) == {"grad_a", "grad_b"}


def test_planning_knows_a_program_that_was_tuned_before(folder):
    def outcome(**options):
        job, request = Job("block", Problem((1,), (1,))), request_for(folder.parent, name="block", **options)
        return len(planning.pending([job], lambda job: request, CPU)), job.outcome

    planted(folder)
    assert [outcome(), outcome(trials=5)] == [(0, "tuned before"), (1, "tuned before")]
    assert "another problem" in outcome(shapes=((25, 16), *SHAPES[1:]))[1]


def test_a_cluster_hands_over_the_whole_folder(folder, tmp_path):
    files = {str(path.relative_to(folder)): path.read_bytes() for path in planted(folder).rglob("*.*")}
    pools.receive(request_for(tmp_path, name="received"), CPU, files | {"../stray": b""})
    received = tmp_path / "received"
    assert {str(path.relative_to(received)): path.read_bytes() for path in received.rglob("*.*")} == files


def test_a_problem_file_takes_the_flags_and_its_command_makes_the_same_folder(tmp_path):
    write(tmp_path, "torch.softmax(torch.tanh(self.fc(A)) * 2, 1)", "64x32", setup="self.fc = nn.Linear(32, 48)")
    flags = ["--dtype", "bfloat16", "--dynamic-rows", "--no-backward", "--family", "mma", "--name", "whole"]
    first = json.loads(in_process("emit", "problem.py", *flags, "--out", "first", "--json", cwd=tmp_path).stdout)
    (part,) = first["parts"].values()
    assert (part["problem"]["dtype"], part["problem"]["dynamic"]) == ("bfloat16", "m")
    assert {role: winner["family"] for role, winner in part["kernels"].items()} == {"forward": "mma"}
    assert first["program"]["left"] == ["softmax"] and "tanh" in first["program"]["parts"][0]["fused"]
    assert in_process(*shlex.split(first["command"])[1:], cwd=tmp_path).returncode == 0
    assert read_fusion(tmp_path / "tuned" / "whole") == read_fusion(tmp_path / "first" / "whole")
    refused = in_process("emit", "problem.py", "--bias", cwd=tmp_path)
    assert (refused.returncode, "--bias does not go with" in refused.stderr) == (2, True)


def test_of_several_files_one_that_is_refused_stops_no_other(tmp_path):
    bodies = ["A @ B", "(A @ B).exp() @ B.T", "A + 1"]
    files = [write(tmp_path, body, name=f"{at}.py") for at, body in enumerate(bodies)]
    result = in_process("tune", *files, "--device", "cpu", "--dry-run", "--json", cwd=tmp_path)
    assert [line["kernels"] for line in json.loads(result.stdout)["lines"]] == [3, 6, 0]
    assert result.returncode == 1 and not (tmp_path / "tuned").exists()

    result = in_process("emit", *files, "--arch", "cpu", "--dynamic-rows", "--json", cwd=tmp_path)
    plain, whole, refused = json.loads(result.stdout)
    assert result.returncode == 1 and "product" in refused["error"] and len(list((tmp_path / "tuned").iterdir())) == 2
    assert all(one["problem"]["dynamic"] == "m" for one in (plain, *whole["parts"].values()))
