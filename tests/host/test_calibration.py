"""Calibration, and libraries that are installed in the cache."""

import errno
import json
import os
import subprocess
import sys
import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import gemmsmith
from gemmsmith.artifact.installed import installed_libraries
from gemmsmith.artifact.library import read_library
from gemmsmith.library import search
from gemmsmith.runtime import toolchain
from gemmsmith.serving import calibration, calibration_search, program, using
from gemmsmith.serving.catalogue import Catalogue
from gemmsmith.serving.turns import TURNS
from gemmsmith.targets import probe
from gemmsmith.targets.device import NOMINAL
from serving_support import plant_library
from support import in_process, seed_native

A100 = replace(NOMINAL["sm_80"], name="NVIDIA A100-SXM4-80GB")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Of this test alone, on a machine with no GPU."""
    (cache := tmp_path / "cache").mkdir(mode=0o700)
    seed_native(cache)
    monkeypatch.setenv("GEMMSMITH_CACHE", str(cache))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(probe, "visible_gpus", list)
    monkeypatch.setattr(using, "_said", set())
    return cache


@pytest.fixture
def searches(tmp_path, monkeypatch):
    """Gives the search's process other code, and lists the orders that it gets."""

    def plant(code):
        (tmp_path / "path").mkdir(exist_ok=True)
        note = f"import sys; print(sys.argv[1], file=open({str(tmp_path / 'orders')!r}, 'a'), flush=True)\n"
        (tmp_path / "path" / "planted_search.py").write_text(note + code)
        (tmp_path / "orders").write_text("")
        monkeypatch.syspath_prepend(tmp_path / "path")
        monkeypatch.setattr(calibration, "SEARCH", "planted_search")
        return lambda: [json.loads(line) for line in (tmp_path / "orders").read_text().splitlines()]

    return plant


def ending(step, detail):
    return f"print({json.dumps([step, detail])!r})"


def with_gpu(monkeypatch, gpu=A100):
    monkeypatch.setattr(probe, "visible_gpus", lambda: [gpu, gpu])
    monkeypatch.setattr(calibration, "find_compiler", lambda arch: toolchain.find_compiler("cpu"))


def told(**options):
    """What two blocks say. torch must run in them."""
    with warnings.catch_warnings(record=True, action="always") as warned:
        for _ in range(2):
            with gemmsmith.use(**options):
                assert (torch.ones(8, 8) @ torch.ones(8, 8)).sum() == 512
    return [str(one.message) for one in warned]


def as_a_new_process():
    calibration._outcomes.clear(), using._said.clear()


RANK = """
import hashlib, json, os, random, sys, torch, gemmsmith
from gemmsmith.serving import calibration
calibration.SECONDS["cpu"] = 1
torch.manual_seed(0), random.seed(0)
with gemmsmith.use(calibrate=True) as stats:
    a, b = torch.randn(2, 300, 300)
    bits = hashlib.sha256((a @ b).numpy()).hexdigest()
facts = [bits, stats.hits, random.random(), a[0, 0].item(), "optuna" in sys.modules]
json.dump(facts, open(f"rank{os.environ['RANK']}.json", "w"))
"""


@pytest.mark.filterwarnings("ignore:gemmsmith. torch runs untouched")
def test_one_rank_calibrates_for_all_and_later_runs_get_the_same_bits(tmp_path, cache, capsys):
    (tmp_path / "train.py").write_text(RANK)
    (tmp_path / "optuna.py").write_text("raise SystemExit('this is a module of the program')")
    torchrun = [sys.executable, "-P", "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    result = subprocess.run([*torchrun, *rendezvous, "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    steps = ("calibrating for", "compiling:", "timing:", "checking:", "calibrated.")
    assert result.stderr.count(steps[0]) == 1 and all(step in result.stderr for step in steps), result.stderr
    ((folder, library),) = installed_libraries()[0].items()
    assert folder.parent == cache / "libraries" and all(member.checksum for member in library.entries)

    ranks, stamp = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)], folder.stat()
    names = {}
    exec(RANK.replace('calibration.SECONDS["cpu"] = 1', "").replace("calibrate=True", "").split("json.dump")[0], names)
    assert ranks[0] == ranks[1] == [*names["facts"][:4], False]
    first = torch.randn(2, 300, 300, generator=torch.Generator().manual_seed(0))[0, 0, 0]
    assert ranks[0][2:4] == [names["random"].Random(0).random(), first.item()]
    assert folder.stat() == stamp and "calibrat" not in capsys.readouterr().err
    assert "already" in in_process("calibrate", "--device", "cpu").stdout


def test_a_search_that_meets_other_work_keeps_nothing(cache, monkeypatch):
    steps, choose = [], search.choose_candidates
    monkeypatch.setattr(search, "choose_candidates", lambda *arguments: choose(*arguments)[:2])
    monkeypatch.setattr(calibration_search, "LOOK_EVERY_S", 0)
    monkeypatch.setattr(probe, "foreign_load_percent", lambda where: 80 * (steps.count("timing") == 3))
    with pytest.raises(calibration_search.Busy, match="80% busy"):
        calibration_search.calibrate(probe.describe(torch.device("cpu")), None, lambda: 1, lambda x, _: steps.append(x))
    assert steps.count("timing") == 3 and list((cache / "libraries").iterdir()) == []


@pytest.mark.parametrize("error", [gemmsmith.GemmsmithError, gemmsmith.InputError, KeyboardInterrupt])
def test_a_failed_search_is_not_resumed_into_the_same_failure(cache, monkeypatch, error):
    def tune(request, *_):
        (partial := request.out / f".{request.name}.partial").mkdir()
        (partial / "trials.jsonl").write_text("every candidate has failed")
        raise error("planted")

    monkeypatch.setattr(calibration_search, "tune", tune)
    with pytest.raises(error):
        calibration_search.calibrate(probe.describe(torch.device("cpu")), None, lambda: 1, print)
    assert len(list(cache.rglob("trials.jsonl"))) == (error is not gemmsmith.GemmsmithError)


def test_what_the_program_has_set_up_neither_stops_the_search_nor_reaches_it(monkeypatch, searches, tmp_path):
    seen = "' '.join(sorted({'CUDA_LAUNCH_BLOCKING', 'CUDA_VISIBLE_DEVICES'} & {*os.environ}))"
    searches(f"import json, os; print(json.dumps(['timing', 'shapes'])); print(json.dumps(['busy', {seen}]))")
    with_gpu(monkeypatch)
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path / "lib"])
    monkeypatch.setattr(sys, "stderr", SimpleNamespace(write=(log := []).append))
    (notice,) = told()
    assert "not calibrated, as CUDA_VISIBLE_DEVICES." in notice and "timing: shapes" in "".join(log)


def test_the_search_gets_all_cores_though_openmp_has_bound_the_program():
    code = "import torch; from gemmsmith.serving.calibration import program_cores; print(program_cores())"
    result = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"OMP_PROC_BIND": "true"}, capture_output=True
    )
    assert json.loads(result.stdout) == sorted(os.sched_getaffinity(0)), result.stderr


def test_it_takes_an_idle_gpu_with_room_and_this_ranks_first(monkeypatch):
    loads, free = [90, 0, 0, 0, 0], ["80000", "80000", "100", "80000", "[N/A]"]
    monkeypatch.setattr(probe, "visible_gpus", lambda: [A100, NOMINAL["sm_86"], A100, A100, A100])
    monkeypatch.setattr(probe, "foreign_load_percent", lambda where: loads[where.index])
    monkeypatch.setattr(probe, "ask_driver", lambda where, field: free[where.index] if "free" in field else "81000")
    assert calibration_search.idle_one(A100, None).index == 3
    monkeypatch.setenv("LOCAL_RANK", "4")
    assert calibration_search.idle_one(A100, None).index == 4
    with pytest.raises(calibration_search.Busy, match="only 100 of its 81,000 MiB"):
        calibration_search.idle_one(A100, 2)


@pytest.mark.parametrize(
    ("name", "arch", "units", "calibrates"),
    [
        ("NVIDIA A100-SXM4-80GB", "sm_80", 108, True),
        ("NVIDIA H100 PCIe", "sm_90a", 114, True),
        ("NVIDIA L40S", "sm_89", 142, True),
        ("NVIDIA H20", "sm_90a", 78, False),
        ("NVIDIA GeForce RTX 4090", "sm_89", 128, False),
        ("Tesla T4", "sm_75", 40, False),
    ],
)
def test_only_a_gpu_that_can_gain_is_calibrated_unasked(monkeypatch, searches, name, arch, units, calibrates):
    orders = searches(ending("busy", "other work kept it 97% busy"))
    with_gpu(monkeypatch, replace(NOMINAL[arch], name=name, units=units))
    (notice,) = told()
    assert [order["device"]["name"] for order in orders()] == [name] * calibrates
    assert ("97% busy" if calibrates else "expect float32 to tie") in notice and "gemmsmith calibrate" in notice


def test_a_cpu_is_calibrated_only_when_asked(searches, tmp_path, monkeypatch):
    orders = searches(ending("busy", "planted"))
    monkeypatch.setattr(program, "become", lambda *_: None)
    (tmp_path / "train.py").touch()
    assert "only when asked" in in_process("run", "train.py", cwd=tmp_path).stderr and not orders()
    assert "calibrating for" in in_process("run", "--calibrate", "train.py", cwd=tmp_path).stderr and orders()
    with_gpu(monkeypatch)
    assert "turned off" in in_process("run", "--no-calibrate", "train.py", cwd=tmp_path).stderr and len(orders()) == 1


@pytest.mark.parametrize("obstacle", ["turned off", "set GEMMSMITH_CACHE to a writable", "install g++", "a folder"])
def test_where_it_cannot_it_says_once_what_to_do(monkeypatch, searches, cache, tmp_path, obstacle):
    orders, options = searches(""), {"calibrate": False} if obstacle == "turned off" else {}
    with_gpu(monkeypatch)
    if "CACHE" in obstacle:
        cache.chmod(0o500)
    if "g++" in obstacle:
        for module in (calibration, toolchain):
            monkeypatch.setattr(module, "find_compiler", lambda arch: None)
        monkeypatch.delenv("CXX", raising=False)
    if obstacle == "a folder":  # only that is asked for
        options, obstacle = {"folder": tmp_path / "path"}, "torch runs untouched"
    (notice,) = told(**options)
    cache.chmod(0o700)
    assert obstacle in notice and not orders()


def test_a_cache_with_no_locks_says_what_to_do(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(calibration.fcntl, "flock", flock)
    with_gpu(monkeypatch)
    (notice,) = told()
    assert "No locks available): set GEMMSMITH_CACHE to another folder" in notice


def test_under_run_a_block_does_not_give_the_advice_again(monkeypatch, searches):
    orders = searches("")
    with_gpu(monkeypatch)
    monkeypatch.setattr(TURNS, "command", "run")
    assert told() == ["gemmsmith: torch runs untouched"] and not orders()


def test_a_busy_gpu_is_tried_again_by_the_next_run_but_not_by_this_job(monkeypatch, searches):
    orders = searches(ending("busy", "planted"))
    with_gpu(monkeypatch)
    for job, attempts in (("", 1), ("", 2), ("first", 3), ("first", 3), ("second", 4)):
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", job), as_a_new_process()
        assert "The next run tries again" in told()[0] and len(orders()) == attempts
    monkeypatch.setenv("LOCAL_RANK", "1"), as_a_new_process()
    assert told() == []


@pytest.mark.parametrize("code", [ending("failed", "planted cause"), "print(3); raise SystemExit('planted cause')"])
def test_a_failure_does_not_cost_every_run_its_time(monkeypatch, searches, code):
    orders = searches(code)
    with_gpu(monkeypatch)
    for _ in range(2):
        as_a_new_process()
        assert "planted cause" in told()[0] and len(orders()) == 1
    told(calibrate=True)
    assert len(orders()) == 2
    monkeypatch.setattr(calibration, "FAILURE_LASTS_S", 0), as_a_new_process()
    assert told() and len(orders()) == 3


def test_an_installed_library_serves_with_no_argument(tmp_path, cache, searches):
    orders, folder = searches(""), plant_library(tmp_path / "tuned" / "any", "cpu")
    before = os.umask(0)
    try:
        for _ in range(2):
            (row,) = json.loads(in_process("install", tmp_path / "tuned", "--json").stdout)
    finally:
        os.umask(before)
    folder.rename(tmp_path / "gone")
    with gemmsmith.use(calibrate=True) as stats:
        torch.ones(8, 8) @ torch.ones(8, 8)
    assert (stats.hits, orders(), list(map(str, (cache / "libraries").iterdir()))) == (1, [], [row["installed"]])


@pytest.mark.parametrize("damage", ["cut short", "later format", "open to all", "open folder", "source cut short"])
def test_a_library_that_cannot_be_used_stops_no_program_and_can_be_replaced(tmp_path, monkeypatch, searches, damage):
    orders, folder = searches(""), plant_library(tmp_path / "any", "cpu")
    replace(read_library(folder), device=A100).write(folder)
    in_process("install", folder)
    (manifest,) = (one / "manifest.json" for one in installed_libraries()[0])
    later = json.dumps(json.loads(manifest.read_text()) | {"format": 99})
    path = {"open folder": manifest.parent, "source cut short": manifest.with_name("only.cpp")}.get(damage, manifest)
    path.chmod(0o777) if "open" in damage else path.write_text(later if "later" in damage else later[:9])
    with_gpu(monkeypatch)
    (notice,) = told()
    assert str(path) in notice and "`gemmsmith calibrate` makes it again" in notice and not orders()
    assert in_process("install", folder).returncode == 0 and installed_libraries()[1] == {}


def test_a_model_keeps_its_own_library_when_a_like_one_is_installed(tmp_path):
    like = replace(A100, name="NVIDIA A100-SXM4-40GB")

    def serving(device):
        return [one.device.name for one in Catalogue([], True).kernels_for(device).libraries if not one.objection]

    for device in (A100, like):
        folder = plant_library(tmp_path / device.name, "cpu")
        replace(read_library(folder), device=device).write(folder)
        in_process("install", folder)
        assert (serving(A100), serving(like)) == ([A100.name], [device.name])


def test_install_refuses_what_use_would_not_take(tmp_path, tuned_folder, cache):
    edited, *_ = (plant_library(tmp_path / place / name, "cpu") for place, name in ("xa", "yb", "yc"))
    (edited / "only.cpp").write_text("")
    cases = {
        tuned_folder: "and not a library",
        tuned_folder.parent: "there is no library",
        edited: "not as it was measured",
        tmp_path / "y": "choose one",
        tmp_path / "missing": "there is no folder",
    }
    for folder, message in cases.items():
        result = in_process("install", folder)
        assert result.returncode == 2 and message in result.stderr
    assert not (cache / "libraries").exists()
