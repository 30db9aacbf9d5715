"""Stopping a tune loses no trial, harms no winner and leaves no process."""

import contextlib
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import uuid
from dataclasses import replace
from pathlib import Path

import pytest

from gemmsmith.artifact.manifest import read_manifest
from gemmsmith.artifact.trials import TRIALS, Trial, append_trials, read_trials
from gemmsmith.codegen import render
from gemmsmith.errors import GemmsmithError
from gemmsmith.ops.matmul.problem import Problem
from gemmsmith.tuning import kernel_tuner, tasks, tuner
from gemmsmith.tuning.request import Request
from gemmsmith.tuning.worker import Worker
from planted import wait_until
from support import PROGRAM, emit, in_process

PROBLEM = Problem((96, 128), (128, 160))


def arguments(out, trials=6):
    options = ["--device", "cpu", "--no-backward", "--trials", trials, "--out", out, "--name", "demo"]
    return ["tune", *PROBLEM.arguments(), *map(str, options)]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def winner(tmp_path):
    return emit(tmp_path, *PROBLEM.arguments(), name="demo")


class Running:
    """A tune in a process group of its own, as a shell would start it."""

    def __init__(self, out):
        self.mark, self.errors = uuid.uuid4().hex, out / "errors"
        with self.errors.open("w") as errors:
            self.process = subprocess.Popen(
                [*PROGRAM, *arguments(out)],
                env=os.environ | {"TEST_MARK": self.mark, "PYTHONPROFILEIMPORTTIME": "1"},
                stderr=errors,
                process_group=0,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def commands(self):
        """Of every process that descends from it."""
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if self.mark.encode() in (folder / "environ").read_bytes():
                    found.append((folder / "cmdline").read_text())
        return found

    def stop(self, when, order):
        try:
            wait_until(lambda: when() or self.process.poll() is not None)
            assert self.process.poll() is None, self.errors.read_text()
            os.killpg(self.process.pid, order)
            return self.process.wait(120)
        finally:
            self.process.kill()


def test_the_same_command_resumes_after_kill_9_and_a_torn_line(tmp_path, winner):
    before, log, run = contents(winner), tmp_path / ".demo.partial" / TRIALS, Running(tmp_path)
    assert run.stop(lambda: len(read_trials(log)) >= 2, signal.SIGKILL) == -signal.SIGKILL
    wait_until(lambda: not run.commands(), 60)
    assert contents(winner) == before
    finished = read_trials(log)
    log.write_bytes(log.read_bytes() + log.read_bytes()[:70])

    result = in_process(*arguments(tmp_path))
    assert result.returncode == 0, result.stderr
    trials = read_trials(winner / TRIALS)
    assert trials[: len(finished)] == finished
    searched = [str(trial.knobs) for trial in trials if trial.stage == "search"]
    assert len(searched) == len(set(searched)) == 6
    assert read_manifest(winner).measured
    assert not log.parent.exists()


MOMENTS = {
    "importing": lambda run: " typer" in run.errors.read_text(),
    "starting the worker": lambda run: len(run.commands()) > 1,
    "compiling": lambda run: any("-shared" in command for command in run.commands()),
    "measuring": lambda run: ": measuring" in run.errors.read_text(),
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_ctrl_c(tmp_path, winner, moment):
    before, run = contents(winner), Running(tmp_path)
    assert run.stop(lambda: MOMENTS[moment](run), signal.SIGINT) == 130
    assert run.commands() == []
    assert "run the same command again to resume" in run.errors.read_text()
    assert "Traceback" not in run.errors.read_text()
    assert contents(winner) == before
    if moment == "measuring":
        assert [trial.stage for trial in read_trials(tmp_path / ".demo.partial" / TRIALS)].count("search") == 6


def test_a_worker_starts_though_the_program_has_put_a_path_object_on_sys_path(monkeypatch, tmp_path):
    monkeypatch.setattr("sys.path", [*sys.path, tmp_path])
    with Worker("cpu") as worker:
        assert worker.call(tasks.describe)[0].arch == "cpu"


@pytest.fixture(scope="module")
def worker():
    with Worker("cpu") as worker:
        yield worker


@pytest.fixture
def start(worker, tmp_path):
    """start(**options): a Tuner as the next run would make it."""

    def start(**options):
        started = tuner.Tuner(Request(PROBLEM, "demo", tmp_path, False, **options), worker, lambda status: None)
        started.log.parent.mkdir(exist_ok=True)
        return started

    return start


def log_one(started, rejection=None, stage="search"):
    (forward,) = started.kernel_tuners()
    config = next(iter(forward.estimates))
    forward.record(config, stage, None if rejection else 5.0, rejection)
    return config


def test_only_trials_of_the_same_setting_are_resumed(start):
    config = log_one(start())
    assert start(trials=50, jobs=1).kernel_tuners()[0].times_us == {config: 5.0}
    other_device, other_compiler = start(), start()
    other_device.device = replace(other_device.device, name="another")
    other_compiler.environment = replace(other_compiler.environment, compiler="another")
    for other in (other_device, other_compiler, start(seed=1)):
        assert other.kernel_tuners()[0].trials == []


def test_a_new_shape_starts_from_a_neighbours_winner_and_still_resumes(start, tmp_path):
    started = start()
    config, promising = log_one(started), list(started.candidates["forward"])[-1]
    path = emit(tmp_path, "128x128", "128x160", name="neighbour", backward=False) / "manifest.json"
    manifest = json.loads(path.read_text()) | {"measured": True}
    manifest["device"]["name"], manifest["kernels"]["forward"]["knobs"] = started.device.name, promising.knobs
    path.write_text(json.dumps(manifest))
    (forward,) = started.kernel_tuners()
    assert (forward.times_us, forward.hints) == ({config: 5.0}, [promising])


@pytest.mark.parametrize("name", ["matmul/cpu/gemm.cpp.j2", "matmul/include/product.h", "include/queue.cuh"])
def test_trials_of_an_edited_template_are_not_mixed_in(start, tmp_path, monkeypatch, name):
    monkeypatch.setattr(render, "TEMPLATES", shutil.copytree(render.TEMPLATES, tmp_path / "templates"))
    config = log_one(start())
    assert start().kernel_tuners()[0].times_us == {config: 5.0}
    with (render.TEMPLATES / name).open("a") as template:
        template.write("// edited\n")
    assert start().kernel_tuners()[0].trials == []


def test_a_rejected_finalist_stays_out_until_force(start, winner):
    started = start()
    log_one(started)
    config = log_one(started, kernel_tuner.Rejection("unstable", "now and then"), "final")
    started.log.rename(winner / TRIALS)
    assert start(force=True).kernel_tuners()[0].times_us == {}
    assert start().kernel_tuners()[0].times_us == {config: None}


def test_a_trial_that_ran_out_of_memory_is_tried_again(start):
    log_one(start(), kernel_tuner.Rejection("memory", "out of memory"))
    assert start().kernel_tuners()[0].times_us == {}


def test_when_nothing_passes_the_error_says_what_to_do(start):
    log_one(start(), kernel_tuner.Rejection("wrong", "far off"))
    with pytest.raises(GemmsmithError, match=r"no forward kernel passed \(1 wrong\).*far off.*raise --trials"):
        start().kernel_tuners()[0].decide()


def test_a_disk_that_fills_at_the_end_keeps_the_winner_and_the_trials(start, winner, monkeypatch):
    before, started = contents(winner), start(trials=1)

    def append(path, trials):
        append_trials(Path("/dev/full") if path.parent == started.destination.staged else path, trials)

    monkeypatch.setattr(tuner, "append_trials", append)
    with pytest.raises(OSError) as caught, started.destination.claim():
        started.run(float("inf"))
    assert caught.value.errno == errno.ENOSPC
    assert contents(winner) == before
    assert [trial.stage for trial in read_trials(started.log)] == ["search", "final"]


def test_a_log_cut_anywhere_gives_its_whole_lines_and_can_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    log, trial = tmp_path / TRIALS, Trial("context", "forward", "search", "cpu", {"unroll": 2}, 1.0, 2.0)
    append_trials(log, [trial])
    line = log.read_bytes()
    for tail in [line[:cut] for cut in range(len(line) - 1)] + [b"\0" * 99, b"\xff\xfe{", b"[]", b"null"]:
        log.write_bytes(line + tail)
        append_trials(log, [replace(trial, time_us=3.0)])
        assert [one.time_us for one in read_trials(log)] == [2.0, 3.0]
    log.write_text(json.dumps(json.loads(line) | {"format": 3}))
    assert read_trials(log) == []
