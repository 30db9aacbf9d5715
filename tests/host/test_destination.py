"""A folder is replaced whole or not at all, and only when it may be."""

import errno
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gemmsmith.artifact.destination import Destination
from gemmsmith.artifact.manifest import read_manifest
from gemmsmith.artifact.trials import TRIALS
from gemmsmith.errors import InputError
from gemmsmith.ops.matmul.problem import Problem
from gemmsmith.reports.page import write_report
from gemmsmith.tuning import tuner
from gemmsmith.tuning.request import Request
from support import cli, in_process


def emit(out, a=(8, 16), b=(16, 24), arch="cpu", force=False):
    return tuner.emit(Request(Problem(a, b), "demo", out, False, force=force), arch, write_report)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def winner(tmp_path):
    return emit(tmp_path)


@pytest.mark.parametrize("files", [["notes.txt"], ["__init__.py"], ["__init__.py", "manifest.json"]])
def test_a_foreign_folder_is_never_overwritten(tmp_path, files):
    (tmp_path / "demo").mkdir()
    for name in files:
        (tmp_path / "demo" / name).write_text("{}")
    with pytest.raises(InputError, match="did not make it"):
        emit(tmp_path, force=True)
    assert contents(tmp_path) == {f"demo/{name}": b"{}" for name in files}


def test_tune_refuses_a_foreign_folder_before_it_writes(tmp_path):
    (tmp_path / "demo").mkdir()
    (tmp_path / "demo" / "notes").write_text("mine")
    result = in_process("tune", "8x8", "8x8", "--device", "cpu", "--out", tmp_path, "--name", "demo", "--force")
    assert (result.returncode, "did not make it" in result.stderr) == (2, True)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["demo", "notes"]


@pytest.mark.parametrize("name", ["demo", ".demo.partial"])
@pytest.mark.parametrize("kind", ["file", "link"])
def test_a_file_or_link_in_the_way_is_left_alone(tmp_path, name, kind):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes").write_text("mine")
    (tmp_path / name).touch() if kind == "file" else (tmp_path / name).symlink_to("mine")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"did not make it|symbolic link"):
        emit(tmp_path, force=True)
    assert contents(tmp_path) == before


def test_the_same_problem_is_replaced_and_the_users_files_come_along(tmp_path, winner):
    (winner / "notes").mkdir()
    (winner / "notes" / "manifest.json").write_text("mine")
    (winner / "grad_a.cpp").write_text("stale")
    emit(tmp_path)
    assert (winner / "notes" / "manifest.json").read_text() == "mine"
    assert not (winner / "grad_a.cpp").exists()
    assert list(tmp_path.iterdir()) == [winner]


def test_the_users_files_among_ours_come_along_and_are_never_overwritten(tmp_path, winner):
    (winner / "runtime" / "mine.py").write_text("mine")
    emit(tmp_path)
    assert (winner / "runtime" / "mine.py").read_text() == "mine"

    (winner / "include" / "elementwise.h").write_text("mine too")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"elementwise\.h is not gemmsmith's"):
        tuner.emit(Request(Problem((8, 16), (16, 24), activation="relu"), "demo", tmp_path, force=True), "cpu")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "damaged", "reason"),
    [
        ({"a": (9, 16)}, None, "another problem"),
        ({"arch": "sm_80"}, None, "another device"),
        ({}, "forward.cpp", "edits to forward.cpp"),
        ({}, "manifest.json", "damaged"),
    ],
)
def test_a_loss_needs_force(tmp_path, winner, change, damaged, reason):
    if damaged:
        (winner / damaged).write_text("edited")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=f"{reason}.*--force"):
        emit(tmp_path, **change)
    assert contents(tmp_path) == before
    emit(tmp_path, **change, force=True)
    assert contents(tmp_path) != before
    assert read_manifest(winner).edited_sources(winner) == []


def test_measured_winners_yield_only_to_a_tune_on_their_device(tuned_folder):
    old, destination = read_manifest(tuned_folder), Destination(tuned_folder.parent, "demo")
    destination.check_replaceable(old.problem, old.device, True, False)
    with pytest.raises(InputError, match="holds measured winners"):
        emit(tuned_folder.parent, old.problem.a, old.problem.b)
    with pytest.raises(InputError, match="another device"):
        destination.check_replaceable(old.problem, replace(old.device, name="another"), True, False)


def test_a_folder_that_cannot_be_swapped_is_refused_at_the_start(tmp_path, winner, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InputError, match="holds the current folder"):
        patch.chdir(winner)
        emit(Path(".."))
    monkeypatch.setattr(os, "access", lambda path, mode: path != winner)  # modes do not bind root
    with pytest.raises(InputError, match="read-only"):
        emit(tmp_path)


def test_a_second_writer_is_turned_away(tmp_path, winner):
    before, first = contents(winner), Destination(tmp_path, "demo")
    with first.claim():
        first.stage({"forward.cpp": "half done"})
        result = cli("tune", "8x16", "16x24", "--device", "cpu", "--out", tmp_path, "--name", "demo", "--force")
        assert (result.returncode, "another gemmsmith is writing" in result.stderr) == (2, True)
        assert contents(first.staged) == {"forward.cpp": b"half done"}
    assert contents(winner) == before


def test_emit_keeps_the_trials_of_an_interrupted_tune(tmp_path):
    log = tmp_path / ".demo.partial" / TRIALS
    log.parent.mkdir()
    log.write_text("a trial\n")
    emit(tmp_path)
    assert log.read_text() == "a trial\n"


@pytest.mark.parametrize(
    ("owner", "step", "calls"),
    [(Path, "write_text", 0), (Path, "write_text", 3), (os, "fsync", 1), (Path, "rename", 0), (Path, "rename", 1)],
)
def test_a_full_disk_at_any_step_leaves_the_winner(tmp_path, winner, monkeypatch, owner, step, calls):
    before, real, count = contents(tmp_path), getattr(owner, step), iter(range(1000))

    def failing(*arguments, **options):
        if next(count) == calls:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*arguments, **options)

    monkeypatch.setattr(owner, step, failing)
    with pytest.raises(OSError, match="No space"):
        emit(tmp_path, (9, 16), force=True)
    assert contents(tmp_path) == before


SWAP = """
import os, pathlib, signal, sys
from gemmsmith.artifact.destination import Destination
signal.signal(signal.SIGINT, signal.default_int_handler)
destination, rename = Destination(pathlib.Path(sys.argv[1]), "demo"), pathlib.Path.rename

def stopping(path, target):
    rename(path, target)
    if path.name == sys.argv[2]:
        os.kill(os.getpid(), int(sys.argv[3]))

pathlib.Path.rename = stopping
with destination.claim():
    destination.stage({"forward.cpp": "new"})
    destination.publish()
"""


@pytest.mark.parametrize(
    ("after", "order", "survivor"),
    [("demo", signal.SIGKILL, "old"), ("staged", signal.SIGKILL, "new"), ("demo", signal.SIGINT, "new")],
)
def test_a_signal_within_the_swap_leaves_one_whole_folder(tmp_path, winner, after, order, survivor):
    folders = {"old": contents(winner), "new": {"forward.cpp": b"new"}}
    command = [sys.executable, "-c", SWAP, tmp_path, after, str(int(order))]
    assert subprocess.run(command, capture_output=True).returncode == -order
    with Destination(tmp_path, "demo").claim():
        assert contents(winner) == folders[survivor]
    assert list(tmp_path.iterdir()) == [winner]
