"""A new recording takes what is tuned, and `--dry-run` says what is left."""

import json
from dataclasses import replace

import pytest
import torch

import gemmsmith
from gemmsmith.artifact.manifest import read_manifest
from gemmsmith.artifact.trials import TRIALS, read_trials
from gemmsmith.campaigns.jobs import read_jobs
from gemmsmith.campaigns.planning import distance
from gemmsmith.cli.many import problem_file_job
from gemmsmith.ops.matmul.problem import Problem
from problem_files import write
from support import in_process


def record(path, *batches):
    layer = torch.nn.Linear(24, 40, bias=False).requires_grad_(False)
    with gemmsmith.record(path):
        for rows in batches:
            layer(torch.randn(rows, 24))
    return path


def test_other_batch_sizes_reuse_the_folder_and_more_trials_carry_its_search_on(tmp_path):
    out = tmp_path / "tuned"

    def tune(*words):
        result = in_process("tune", *words, "--out", out, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    tune(record(tmp_path / "first.json", 16, 32), "--trials", 1)
    (out / "old").mkdir()
    folder = next(out.glob("mm_*")).rename(out / "old" / "layer")
    (first, _) = read_trials(folder / TRIALS)
    later = (record(tmp_path / "second.json", 20), record(tmp_path / "third.json", 48))
    (tmp_path / "more.csv").write_text("M,N,K,dtype,flipped\n2,4,6,float32,1\n2,4,6,int8,1")

    files = sorted(out.rglob("*"))
    plan = tune(*later, tmp_path / "more.csv", "--dry-run", "--seconds", 50)
    assert [(line["outcome"], line["kernels"]) for line in plan["lines"]] == [
        ("tuned before", 0),
        ("to tune", 3),
        ("not tuned: there are no kernels for int8", 0),
    ]
    assert (plan["seconds"], "'flipped'" in plan["notes"][1], sorted(out.rglob("*"))) == (50, True, files)

    (line,) = tune(*later, "--trials", 2)["lines"]
    assert (line["outcome"], line["folder"], line["calls"]) == ("searched further", "old/layer", 2)
    searched = [trial for trial in read_trials(folder / TRIALS) if trial.stage == "search"]
    assert (len(searched), searched[0], list(out.glob("mm_*"))) == (2, first, [])


@pytest.mark.parametrize(
    ("change", "won", "factor"),
    [
        ({"a": (16, 8)}, False, 4),
        ({"a": (512, 8), "dynamic": None}, False, 8),
        ({"a": (512, 8)}, True, None),  # `use` would not take the winner there
        ({"a": (2, 8)}, False, None),
        ({"b": (8, 13)}, False, None),
        ({"b": (12, 8), "transpose_b": True}, False, None),
        ({"bias": True}, False, None),
        ({"dtype": "float16"}, False, None),
        ({"dynamic": "k"}, False, None),
    ],
)
def test_a_folder_stands_for_the_same_product_at_a_similar_size(format1, change, won, factor):
    tuned, manifest = Problem((64, 8), (8, 12), dynamic="m"), read_manifest(format1 / "tuned" / "plain")
    winners = manifest.kernels | {"forward": replace(manifest.kernels["forward"], faster_sizes=(64,) * won)}
    manifest = replace(manifest, problem=tuned, kernels=winners)
    assert distance(manifest, replace(tuned, **change).spec("forward")) == (factor or float("inf"))


def test_several_problem_files_and_tables_are_read_together(tmp_path):
    good = write(tmp_path, "A @ B.T", "5x7 3x7").rename(tmp_path / "good.py")
    (tmp_path / "bad.py").write_text("1 / 0")
    for name in ("one.csv", "two.csv"):
        (tmp_path / name).write_text("M,N,K\n2,4,6")
    files = {path: problem_file_job(path, {"dtype": "float16"}) for path in (good, tmp_path / "bad.py")}
    jobs, _ = read_jobs([*files, tmp_path / "one.csv", tmp_path / "two.csv"], "float16", "full", files)
    assert [(str(job.problem), bool(job.source), job.failed) for job in jobs] == [
        ("5x7 @ (3x7).T", True, False),
        ("None", False, True),
        ("2x6 @ (4x6).T", False, False),
    ]
    assert "ZeroDivisionError" in jobs[1].obstacle and jobs[0].problem.dtype == "float16"
