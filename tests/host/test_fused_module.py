"""A fused folder's module and its export, and the check that the whole must keep."""

import os
import re
import shutil
from functools import partial

import ninja
import pytest
import torch
from fused_support import SHAPES, assert_like, block, emit_fused, step, tensors
from module_support import import_anew

import gemmsmith
from gemmsmith.artifact.export import export
from gemmsmith.tuning import tasks, whole
from gemmsmith.tuning.bench import Bench
from gemmsmith.tuning.rejection import Rejection

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
ONE_STEP = {"forward": 2, "backward": 1, "grad_a": 2, "grad_b": 2}
REJECTED = r"\b(try|except|pass|threading|multiprocessing|__file__|__future__)\b"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, device):
    return emit_fused(tmp_path_factory.mktemp("fused"), device, dynamic_rows=True)


@pytest.fixture
def module(folder):
    module = gemmsmith.load(folder)
    module.launches.clear()
    return module


@pytest.fixture
def bench(device):
    with torch.enable_grad():  # which it turns off
        yield Bench(device)


@pytest.mark.parametrize("rows", [24, 1, 77])
def test_any_rows_run_the_winners_and_have_gradients(module, device, rows):
    inputs = tensors(device, [(rows, 16), *SHAPES[1:]])
    assert_like(step(module.fused, inputs), inputs)
    assert module.launches == ONE_STEP
    assert torch.equal(module.ModelNew()(*inputs), module.fused(*inputs))


def test_it_compiles_as_one_graph(module, device):
    torch.compiler.reset()
    compiled = torch.compile(module.fused, fullgraph=True, backend="aot_eager", dynamic=True)
    for rows in (24, 31):
        inputs = tensors(device, [(rows, 16), *SHAPES[1:]])
        assert_like(step(compiled, inputs), inputs)
    assert module.launches["forward"] == 4 and "general" not in module.launches


def test_a_renamed_copy_is_a_package_with_launches_of_its_own(folder, module, device, tmp_path, monkeypatch):
    shutil.copytree(folder, tmp_path / "renamed_block")
    monkeypatch.syspath_prepend(tmp_path)
    inputs = tensors(device)
    for copy in (__import__("renamed_block"), import_anew(tmp_path / "renamed_block")):
        assert_like(step(copy.fused, inputs), inputs)
        assert (copy.launches, module.launches) == (ONE_STEP, {})


def test_an_export_holds_each_thing_once_and_leaves_the_references_globals_alone(folder, device, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "built"))
    monkeypatch.setenv("PATH", ninja.BIN_DIR, prepend=os.pathsep)
    export(folder, tmp_path / "solution.py")
    text, names = (tmp_path / "solution.py").read_text(), {"fused": "theirs", "Kernel": "theirs", "product_1": "theirs"}
    assert not re.search(REJECTED, text)
    assert (text.count("class KernelSet"), text.count('include/product.h"] ='), text.count("class ModelNew")) == (
        1,
    ) * 3
    exec(text, names)
    inputs = tensors(device)
    assert_like(step(names["ModelNew"](), inputs), inputs)
    assert names["launches"] == ONE_STEP and {names["fused"], names["Kernel"], names["product_1"]} == {"theirs"}


def test_the_check_covers_both_modes_and_every_gradient(device, bench, tmp_path):
    shapes = [(2048, 16), *SHAPES[1:]]  # a softmax's error comes from its near ties, and on few rows is mostly luck
    agreements, untuned = tasks.check_whole(bench, emit_fused(tmp_path, device, dynamic_rows=True, shapes=shapes))
    gradients = [f"gradient of input {place}" for place in range(1, 5)]
    assert [one.name for one in agreements] == ["result", "result in training", *gradients] and not untuned
    assert all(one.passed and 0 < one.error < 2 * one.torch_error for one in agreements), agreements


@pytest.mark.parametrize(
    ("fault", "failing"),
    [
        ("right(x, up, gate, down)", "result"),
        ("right(x, gate, up, down) * 1.001", "result"),
        ("right(x, gate, up, down).double()", "result"),
        ("right(x, gate, up, down)[None]", "result"),
        ("right(x, gate, up, down).index_fill(0, x.new_zeros(1).long(), torch.nan)", "result"),
        ("right(x, gate, up.detach(), down)", "gradient of input 3"),
    ],
)
def test_the_check_finds_wrong_wiring(folder, module, bench, monkeypatch, fault, failing):
    wrong = eval(f"lambda x, gate, up, down: {fault}", {"right": module.fused, "torch": torch})
    monkeypatch.setattr(module.ModelNew, "forward", staticmethod(wrong))
    assert next(one.name for one in tasks.check_whole(bench, folder)[0] if not one.passed) == failing


def test_with_dropout_the_check_takes_torch_under_the_same_seed(folder, bench, tmp_path):
    def dropped(x, gate, up, down):
        return torch.nn.functional.dropout(block(x, gate, up, down))

    agreements, _ = tasks.check_whole(
        bench, emit_fused(tmp_path, bench.where.type, function=dropped, dynamic_rows=True)
    )
    assert len(agreements) == 6 and all(one.passed and one.torch_error is None for one in agreements)


def test_eager_torch_is_never_passed_off_as_compiled(folder, bench, monkeypatch):
    rivals = whole.Rivals(bench, folder)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    assert torch.equal(rivals.on_inputs(rivals.compiled())(), rivals.on_inputs(block)())
    monkeypatch.setattr(torch, "compile", lambda model: model)
    with pytest.raises(Rejection, match="compiled nothing"):
        rivals.compiled()
