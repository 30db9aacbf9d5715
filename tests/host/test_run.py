"""`gemmsmith run` on real programs."""

import json
import os
import subprocess
import sys

import pytest

from serving_support import plant_library
from support import cli

TRAIN = """
import multiprocessing, os, sys

def train(device, steps):
    import torch
    assert not torch.cuda.is_initialized()
    x = torch.ones(8, 8, device=device)
    for _ in range(steps):
        assert (x @ x).sum() == 512
    x[:, :2] @ x[:2]

if __name__ == "__main__":
    train(sys.argv[1], 3 + int(os.environ.get("RANK", 0)))
    if "--spawn" in sys.argv:
        child = multiprocessing.get_context("spawn").Process(target=train, args=(sys.argv[1], 5))
        child.start()
        child.join()
        print("trained")
        sys.exit(9)
"""


@pytest.fixture
def project(device, tmp_path):
    plant_library(tmp_path / "tuned" / "any", device)
    (tmp_path / "train.py").write_text(TRAIN)
    return tmp_path


def counts(folder):
    reports = {path.name: json.loads(path.read_text()) for path in folder.glob("stats*.json")}
    return {name: (report["hits"], report["misses"]) for name, report in reports.items()}


def test_a_module_and_its_child_are_served_and_the_status_is_the_programs(project, device):
    result = cli("run", "--tuned", "tuned", "--stats", "stats.json", "-m", "train", device, "--spawn", cwd=project)
    assert (result.returncode, result.stdout) == (9, "trained\n"), result.stderr
    assert "gemmsmith: 3 calls ran on winners, and 1 stayed with torch. The winners did 92.3%" in result.stderr
    found = counts(project)
    assert (found.pop("stats.json"), list(found.values())) == ((3, 1), [(5, 1)])


def test_each_rank_of_torchrun_is_served(project, device):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    run = ["-m", "gemmsmith", "run", "--tuned", "tuned", "--stats", "stats.json", "train.py", device]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        [*torchrun, *rendezvous, *run], cwd=project, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert counts(project) == {"stats.rank0.json": (3, 1), "stats.rank1.json": (4, 1)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "there is no file missing.py"),
        (["--stats", "train.py", "train.py"], "holds no stats"),
        (["--tuned", "missing", "train.py"], "there is no folder missing"),
    ],
)
def test_bad_input_stops_before_the_program_starts(tmp_path, arguments, message):
    (tmp_path / "train.py").write_text("print('started')")
    result = cli("run", *arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "") and message in result.stderr
