"""Folders of the first release work as they are, and `upgrade` mends them."""

import errno
import json
import os
import warnings
from dataclasses import replace

import ninja
import pytest
import torch
from module_support import check_with_gradients, expects_general, normal
from report_support import amend, snapshot

import gemmsmith
from gemmsmith.artifact.export import export
from gemmsmith.artifact.manifest import FORMAT, read_manifest
from gemmsmith.artifact.trials import TRIALS, read_trials
from gemmsmith.artifact.upgrade import restore_interrupted, upgrade
from gemmsmith.errors import InputError
from gemmsmith.reports.module_reproduce import template_changes
from gemmsmith.reports.page import render_report, write_report
from gemmsmith.reports.views import reproduce
from serving_support import plant
from support import cli

pytestmark = [expects_general, pytest.mark.filterwarnings("ignore:.*made by an earlier gemmsmith")]


@pytest.fixture
def plain(format1):
    return format1 / "tuned" / "plain"


@pytest.fixture(params=["before", "after"])
def tuned(request, format1):
    for folder in (format1 / "tuned" / name for name in ("plain", "fused", "model") if request.param == "after"):
        assert upgrade(folder).changed
    return format1 / "tuned"


def contents(folder):
    return {path: content for path, (_, content) in snapshot(folder).items()}


def test_it_imports_and_reports(tuned):
    module = gemmsmith.load(tuned / "plain")
    check_with_gradients(module.matmul, *normal("cpu", (96, 80), (80, 112)))
    assert module.launches == {"forward": 1, "grad_a": 1, "grad_b": 1}
    layer, (x,) = gemmsmith.load(tuned / "fused").Linear(), normal("cpu", (5, 64))
    torch.testing.assert_close(layer(x), torch.nn.functional.gelu(x @ layer.weight.T + layer.bias))
    model = gemmsmith.load(tuned / "model").ModelNew(40, 56).to("cpu")
    x = normal("cpu", (4, 6, 40))[0]
    torch.testing.assert_close(model(x), torch.nn.functional.silu(model.fc(x)))
    assert b"96x80 @ 80x112" in render_report(tuned / "plain")


def test_it_serves_under_use(tuned):
    """Its winners lost to torch, and on another machine. Here the record says that they won."""
    plant(tuned / "plain", "cpu")
    a, b = normal("cpu", (96, 80), (80, 112), grad=True)
    with gemmsmith.use(tuned / "plain") as stats:
        check_with_gradients(torch.mm, a, b)
    assert stats.hits == 3


def test_it_exports(tuned, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "built"))
    monkeypatch.setenv("PATH", ninja.BIN_DIR, prepend=os.pathsep)
    export(tuned / "plain", tmp_path / "solution.py")
    exec((tmp_path / "solution.py").read_text(), names := {})
    a, b = normal("cpu", (96, 90), (80, 112))
    for rows in (96, 7):  # with gaps between the rows, which kernels of format 1 know nothing of
        torch.testing.assert_close(names["matmul"](a[:rows, :80], b), a[:rows, :80] @ b)
    assert names["launches"] == {"forward": 1, "general": 1}


def test_it_reproduces(tuned):
    result = reproduce(tuned / "plain", tolerance=0.99)
    assert (result.findings, list(result.reruns)) == ([], ["forward", "grad_a", "grad_b"])


def test_the_faults_are_mended_and_the_record_stays(plain):
    def shape():
        return gemmsmith.load(plain).matmul(*normal("cpu", (8,), (2, 3, 8, 5))).shape

    (plain / "include").mkdir()
    (plain / "include" / "notes.txt").write_text("mine")
    old, trials = read_manifest(plain), (plain / TRIALS).read_bytes()
    assert (old.format, shape()) == (1, (6, 1, 5))
    renamed = plain.rename(plain.with_name("my folder-2"))
    plain.symlink_to(renamed)
    upgrade(plain, finish=write_report)
    new = read_manifest(plain)
    assert (new.format, shape(), plain.is_symlink()) == (FORMAT, (2, 3, 5), True)
    assert replace(new, format=1, quirks=old.quirks, sources=old.sources, upgraded=False) == old
    assert (new.upgraded, new.edited_sources(plain), template_changes(new)) == (True, [], [])
    assert (plain / TRIALS).read_bytes() == trials and len(read_trials(plain / TRIALS)) == len(trials.splitlines())
    assert (plain / "include" / "notes.txt").read_text() == "mine"
    assert new.sources["runtime/product.py"] in (plain / "report.html").read_text()
    before = snapshot(plain.parent)
    assert not upgrade(plain).changed and snapshot(plain.parent) == before


def test_knobs_of_format_1_open_under_their_new_names(tmp_path):
    stored = {"format": 1, "context": "", "role": "forward", "stage": "search", "family": "wgmma", "estimate_us": 1.0}
    lines = [json.dumps(stored | {"knobs": {"stages": 3, "direct": direct}}) for direct in range(3)]
    (tmp_path / TRIALS).write_text("\n".join(lines))
    assert [trial.knobs for trial in read_trials(tmp_path / TRIALS)] == [
        {"stages": 3, "register_split": split, "swap_ab": swap, "stage_split": 0, "pack_meanwhile": 0, "stream_k": 0}
        for split, swap in [(0, 0), (1, 0), (1, 1)]
    ]


def test_load_and_use_advise_once(format1, plain):
    def said(action):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            action()
            action()
        return [str(warning.message) for warning in caught if "upgrade" in str(warning.message)]

    def use():
        with gemmsmith.use(plain.parent):
            pass

    upgrade(plain.with_name("model"))
    assert said(lambda: gemmsmith.load(plain.with_name("model"))) == []
    assert [f"`gemmsmith upgrade {plain}`" in line for line in said(lambda: gemmsmith.load(plain))] == [True]
    assert [f"2 folders in {plain.parent} were" in line for line in said(use)] == [True]


def test_an_edited_kernel_is_spared_unless_forced(plain):
    edit = (plain / "forward.cpp").read_bytes().replace(b"\n", b"\r\n") + b"// mine\r\n"
    (plain / "forward.cpp").write_bytes(edit)
    (plain / "grad_a.cpp").unlink()
    assert list(upgrade(plain).kept) == read_manifest(plain).edited_sources(plain) == ["forward.cpp"]
    assert ((plain / "forward.cpp").read_bytes(), read_manifest(plain).format) == (edit, FORMAT)
    check_with_gradients(gemmsmith.load(plain).matmul, *normal("cpu", (96, 80), (80, 112)))
    assert not upgrade(plain).changed
    assert upgrade(plain, force=True).changed and read_manifest(plain).edited_sources(plain) == []


def test_a_winner_that_cannot_be_rendered_stays(plain):
    amend(plain, {"kernels.grad_a.knobs.unroll": 77})
    source = (plain / "grad_a.cpp").read_text()
    assert "no longer offers unroll=77" in upgrade(plain, force=True).kept["grad_a.cpp"]
    assert (plain / "grad_a.cpp").read_text() == source and "grad_a.cpp" in read_manifest(plain).warnings[-1]
    module = gemmsmith.load(plain)
    check_with_gradients(module.matmul, *normal("cpu", (96, 80), (80, 112)))
    assert "general" not in module.launches


def test_a_failure_leaves_the_folder_as_it_was(plain):
    def full(folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(plain.parent)
    with pytest.raises(OSError, match="No space"):
        upgrade(plain, finish=full)
    assert contents(plain.parent) == before
    amend(plain, {"command": "gemmsmith\nimport os"})
    with pytest.raises(InputError, match="not one line"):
        upgrade(plain)


@pytest.mark.parametrize("given", ["tuned", "tuned/plain"])
def test_a_swap_that_was_killed_is_undone(format1, plain, given):
    before, partial = contents(plain.parent), plain.with_name(".plain.partial")
    (partial / "staged").mkdir(parents=True)
    plain.rename(partial / "previous")
    restore_interrupted([format1 / given])
    assert contents(plain.parent) == before


def test_the_command_takes_a_directory_and_needs_no_compiler(format1):
    with (format1 / "tuned" / "fused" / "__init__.py").open("a") as module:
        module.write("# mine\n")
    (format1 / "tuned" / "plain" / "report.html").unlink()  # drawing it takes seconds
    before = contents(format1 / "tuned" / "fused")
    result = cli("upgrade", "tuned", "--json", cwd=format1, env=os.environ | {"PATH": "", "CXX": ""})
    done = {row["folder"]: row["upgraded"] for row in json.loads(result.stdout)}
    assert done == {"tuned/fused": False, "tuned/hopper": True, "tuned/model": True, "tuned/plain": True}
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and "__init__.py: it was edited" in result.stderr
    assert contents(format1 / "tuned" / "fused") == before
    assert template_changes(read_manifest(format1 / "tuned" / "hopper")) == []
