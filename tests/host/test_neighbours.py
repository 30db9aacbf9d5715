"""A new shape starts from the winners in the folders beside it."""

import json
import os
from dataclasses import asdict, replace

import pytest

from gemmsmith.ops.matmul.families import FAMILIES
from gemmsmith.ops.matmul.problem import Problem
from gemmsmith.protocol.operator import ranked_configs
from gemmsmith.targets.device import nominal_device
from gemmsmith.tuning.neighbours import MOST_HINTS, SavedConfig, hints, read_neighbours, snap
from support import ROOT

DEVICE = nominal_device("cpu")
PROBLEM = Problem((512, 256), (256, 1024))
SPEC = PROBLEM.spec("forward")


@pytest.fixture(scope="module")
def estimates():
    return ranked_configs(SPEC, DEVICE)


def store(folder, config, problem=PROBLEM, device=DEVICE, role="forward", **changes):
    kernels = {role: {"family": config.family, "knobs": config.knobs}}
    content = {"format": 1, "problem": asdict(problem), "device": asdict(device), "measured": True, "kernels": kernels}
    folder.mkdir()
    (folder / "manifest.json").write_text(json.dumps(content | changes))


def test_the_nearest_few_come_first_whatever_their_role(tmp_path, estimates):
    configs = list(estimates)[-4:]
    store(tmp_path / "d", configs[0], Problem((512, 1024), (256, 1024), transpose_b=True), role="grad_a")
    store(tmp_path / "c", configs[1], Problem((600, 256), (256, 1024)))
    store(tmp_path / "b", configs[2], Problem((256, 512), (256, 1024), transpose_a=True))
    store(tmp_path / "a", configs[3], Problem((2048, 256), (256, 1024)))
    assert hints(SPEC, estimates, read_neighbours(tmp_path / "new", DEVICE)) == configs[:MOST_HINTS]


def test_what_is_foreign_far_or_unreadable_is_passed_over(tmp_path, estimates):
    config = next(iter(estimates))
    store(tmp_path / "new", config)
    store(tmp_path / "device", config, device=replace(DEVICE, name="another"))
    store(tmp_path / "dtype", config, replace(PROBLEM, dtype="float16"))
    store(tmp_path / "precision", config, replace(PROBLEM, precision="tf32"))
    store(tmp_path / "far", config, Problem((1, 256), (256, 1024)))
    store(tmp_path / "emitted", config, measured=False)
    store(tmp_path / "newer", config, format=99)
    store(tmp_path / "family", config, kernels={"forward": {"family": "unknown", "knobs": {}}})
    for name in ("torn", "pipe", "empty"):
        (tmp_path / name).mkdir()
    (tmp_path / "torn" / "manifest.json").write_text('{"format": 1, "prob')
    os.mkfifo(tmp_path / "pipe" / "manifest.json")
    (tmp_path / "file").touch()
    assert hints(SPEC, estimates, read_neighbours(tmp_path / "new", DEVICE)) == []
    assert read_neighbours(tmp_path / "missing" / "new", DEVICE) == []


def test_a_winner_is_snapped_to_a_legal_config(estimates):
    default = FAMILIES["cpu"]()
    assert snap(SavedConfig("cpu", {"unroll": 1, "retired": 7}), estimates) == replace(default, unroll=1)
    assert snap(SavedConfig("cpu", {"block_k": 4096}), estimates) == replace(default, block_k=256)
    assert snap(SavedConfig("simt", {}), estimates) is None


def test_released_folders_serve_as_neighbours():
    name = json.loads((ROOT / "tuned/square/manifest.json").read_text())["device"]["name"]
    assert len(read_neighbours(ROOT / "tuned/new", replace(nominal_device("sm_90a"), name=name))) >= 3
