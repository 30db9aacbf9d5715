"""The command line: bad input, `tune`, `emit` and `doctor`."""

import json
import os
import sys

import pytest

from gemmsmith.artifact.manifest import read_manifest
from gemmsmith.artifact.trials import TRIALS, read_trials
from gemmsmith.cli import main
from gemmsmith.reports.console import print_summary
from gemmsmith.reports.figures import duration
from gemmsmith.version import VERSION
from support import cli, in_process

BAD_INPUT = [
    ("8x16 17x4", "inner sizes"),
    ("8x16 16x4 --transpose-b", "inner sizes"),
    ("2x8x16 3x16x4", "batch sizes differ"),
    ("0x16 16x4", "must be positive"),
    ("-8x16 16x4", "must be positive"),
    ("8x16 16x-4", "must be positive"),
    ("8.5x16 16x4", "not a shape"),
    ("8x16", "two shapes"),
    ("8x16 16x4 --fast", "no such option: --fast"),
    ("8x16 16x4 --name my-kernel", "not a Python identifier"),
    ("8x16 16x4 --name class", "not a Python identifier"),
    ("8x16 16x4 --name ../up", "is a path"),
    ("8x16 16x4 --dtype int8", "unknown dtype"),
    ("8x16 16x4 --family magic", "unknown family"),
    ("99999999999x16 16x4", "too large"),
]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the program in this process, in an empty folder. Returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GEMMSMITH_CACHE", str(tmp_path / "cache"))

    def run(words):
        monkeypatch.setattr(sys, "argv", ["gemmsmith", *words.split()])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)


@pytest.fixture
def refused(run, tmp_path):
    def refused(words, cause):
        status, output, errors = run(words)
        assert (status, output, len(errors.splitlines())) == (2, "", 1), errors
        assert cause in errors
        assert list(tmp_path.iterdir()) == []

    return refused


@pytest.mark.parametrize("verb", ["tune", "emit"])
@pytest.mark.parametrize(("words", "cause"), BAD_INPUT)
def test_bad_input_gets_one_line_and_writes_nothing(refused, verb, words, cause):
    refused(f"{verb} {words}", cause)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("tune 8x8 8x8 --trials 0", "--trials must be"),
        ("tune 8x8 8x8 --seconds nan", "--seconds must be"),
        ("tune 8x8 8x8 --jobs -1", "--jobs must be"),
        ("tune 8x8 8x8 --seed -1", "--seed must be"),
        ("tune 8x8 8x8 --device cuda:999", "there is no cuda:999"),
        ("tune 4000000x4000000 4000000x4000000 --device cpu", "too large for"),
        ("emit 8x8 8x8 --arch sm_13", "unknown architecture"),
        ("emit 8x8 8x8 --arch cpu --dtype float16", "float32 at full precision only"),
        ("emit 8x8 8x8 --arch sm_75 --family wgmma", "no wgmma kernel"),
        ("emit 8x8 8x8 --arch cpu --out /dev/null/tuned", "not a folder"),
    ],
)
def test_what_cannot_be_done_is_refused_alike(refused, words, cause):
    refused(words, cause)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("tune tuned/plain", "tuned/plain is a tuned folder, not a problem"),
        ("tune tuned/plain/manifest.json", "it was made by: gemmsmith tune "),
        ("emit tuned/plain/__init__.py", "is part of a tuned folder"),
        ("tune tuned", "tuned is a folder of winners"),
        ("emit workload.json", "workload.json is no problem file"),
        ("emit problem.py workload.json", "workload.json is no problem file"),
        ("tune shapes.xlsx", "there is no file shapes.xlsx"),
        ("tune workload.json --dtype float16", "--dtype does not go with workload.json"),
    ],
)
def test_a_file_or_folder_in_the_wrong_place_is_called_what_it_is(run, format1, monkeypatch, words, cause):
    monkeypatch.chdir(format1)
    status, output, errors = run(words)
    assert (status, output, len(errors.splitlines())) == (2, "", 1) and cause in errors, errors


def test_without_a_compiler_tune_says_what_to_install(refused, no_compiler):
    refused("tune 8x8 8x8 --device cpu", "install g++")


@pytest.mark.parametrize("shape", ["8x16", "8X16", "8×16", "8,16"])
def test_shapes_may_be_typed_in_several_ways(run, shape):
    status, output, _ = run(f"emit {shape} 16x4 --arch cpu --json")
    assert (status, json.loads(output)["problem"]["a"]) == (0, [8, 16])


def test_emit_needs_no_gpu_and_no_compiler(run, no_compiler, tmp_path):
    status, output, _ = run("emit 512x384 384x640 --arch sm_90a")
    folder = tmp_path / "tuned" / "mm_512x384_384x640_float32_sm_90a"
    assert (status, "unmeasured" in output, read_manifest(folder).measured) == (0, True, False)
    assert {path.name for path in folder.glob("*.cu")} == {"forward.cu", "grad_a.cu", "grad_b.cu", "general.cu"}


def test_force_replaces_another_problem(run, tmp_path):
    assert run("emit 8x16 16x4 --arch cpu --name demo")[0] == 0
    status, _, errors = run("emit 9x16 16x4 --arch cpu --name demo")
    assert (status, "--force" in errors) == (2, True)
    assert run("emit 9x16 16x4 --arch cpu --name demo --force")[0] == 0
    assert read_manifest(tmp_path / "tuned" / "demo").problem.a == (9, 16)


def test_json_is_all_that_is_printed_and_seconds_end_the_search(tmp_path):
    options = ["--device", "cpu", "--no-backward", "--jobs", 1, "--seconds", 0.1, "--trials", 500, "--json"]
    result = cli("tune", "96x128", "128x160", *options, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    assert summary["folder"] == "tuned/mm_96x128_128x160_float32_cpu"
    figures = summary["results"]["forward"]
    assert figures["ratio"] == pytest.approx(figures["torch_us"] / figures["time_us"])
    assert [trial.stage for trial in read_trials(tmp_path / summary["folder"] / TRIALS)] == ["search", "final"]
    assert "forward: 0/500 trials: compiling" in result.stderr


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        ([], "from tuned.demo import matmul"),
        (["--bias", "--out", "my kernels"], "linear = gemmsmith.load('my kernels/demo').linear"),
    ],
)
def test_the_last_lines_say_how_to_use_the_folder_and_where_its_report_is(tmp_path, flags, line):
    result = in_process("emit", "8x8", "8x8", "--arch", "cpu", "--name", "demo", *flags, cwd=tmp_path)
    usage, report = result.stdout.splitlines()[-2:]
    assert usage == f"Use it: {line}" and (tmp_path / report.removeprefix("Report: ")).is_file()


def test_the_table_sets_each_winner_beside_torch(tuned_folder, capsys):
    manifest = read_manifest(tuned_folder)
    print_summary(manifest, tuned_folder)
    output = capsys.readouterr().out
    assert list(manifest.kernels) == ["forward", "grad_a", "grad_b"]
    for role, winner in manifest.kernels.items():
        (row,) = [line.split() for line in output.splitlines() if line.split()[:2] == [role, "cpu"]]
        errors = winner.accuracy.verdicts[0]
        assert row[2:4] == [f"{winner.speed.sustained_ratio:.2f}x", winner.speed.label]
        assert " ".join(row[6:8]) == duration(winner.speed.torch_sustained_us)
        assert row[-3:] == [f"{winner.speed.ratio:.2f}x", f"{errors.ours.norm:.1e}", f"{errors.torch.norm:.1e}"]
    assert ("torch is faster" in output) == any(one.speed.label == "slower" for one in manifest.kernels.values())


def test_doctor_runs_a_kernel_of_each_family(run, device, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    status, output, _ = run(f"doctor --device {device} --json")
    facts = json.loads(output)
    assert (status, facts["problems"]) == (0, [])
    assert facts["notes"][0].startswith("NVIDIA_TF32_OVERRIDE=0 is set")
    assert ("for CUDA 1" in facts["driver"]) == (device == "cuda")
    assert ("cpu" if device == "cpu" else "simt") in facts["families"].split(", ")


def test_doctor_says_what_to_install(run, no_compiler):
    status, output, _ = run("doctor --device cpu")
    assert (status, "problem: no C++ compiler found: install g++" in output) == (1, True)


def test_the_program_starts_without_its_slow_imports():
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = cli("--version", env=environment)
    assert result.stdout == f"gemmsmith {VERSION}\n"
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "optuna", "matplotlib"}
