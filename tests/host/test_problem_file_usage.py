"""Problem files: what is refused, and how the command line takes them."""

import contextlib
import functools
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer
from typer.testing import CliRunner

import gemmsmith
from gemmsmith.artifact.manifest import read_manifest
from gemmsmith.artifact.program import Program
from gemmsmith.cli import make
from gemmsmith.errors import InputError
from gemmsmith.fusing.problem_file import read_problem_file
from gemmsmith.ops.matmul.problem import Problem
from problem_files import assert_alike, write
from support import cli, in_process


@pytest.mark.parametrize(
    ("body", "parts", "cause"),
    [
        ("A @ B if A.sum() > 0 else A", {}, "chooses by a tensor's value"),
        ("torch.mm(A, B, out=C)", {"shapes": "5x7 7x3 5x3"}, "holds no matrix product"),
        ("torch.einsum('ij,jk->k', A, B)", {}, "it runs einsum"),
        ("torch.einsum('ii,ik->k', A, B)", {"shapes": "7x7 7x3"}, "it runs einsum"),
        ("A @ KEPT", {"prelude": "KEPT = torch.rand(7, 3)"}, "no input, parameter or buffer"),
        ("with torch.autocast('cpu'): A = A @ B; A", {}, "uses autocast"),
        ("self.last = A @ B; A", {}, "(line 12, in `self.last = A @ B`)"),
        ("A @ B", {"inputs": "torch.rand(5, 7).double(), torch.rand(7, 3).double()"}, "multiplies float64"),
        ("A @ B", {"inputs": "torch.rand(5, 7).half(), torch.rand(7, 3)"}, "float16"),
        ("A @ B", {"inputs": "torch.rand(0, 7), torch.rand(7, 3)"}, "no matrix product"),
        ("A @ B", {"inputs": "torch.rand(5, 7)"}, "get_inputs() does not fit"),
        ("A @ B", {"shapes": "5x7 6x3"}, "fails on its examples: RuntimeError"),
        ("A @ B", {"prelude": "import no_such_module"}, "line 5: ModuleNotFoundError"),
        ("A @ B", {"prelude": "raise SystemExit(0)"}, "line 5: SystemExit"),
        ("A @ B", {"prelude": "def ("}, "SyntaxError"),
    ],
)
def test_refusals_name_the_cause(tmp_path, body, parts, cause):
    with pytest.raises(InputError, match=re.escape(cause)) as refusal:
        read_problem_file(write(tmp_path, body, **parts))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    "body",
    [
        "A @ B * 2",
        "A.relu() @ B",
        "torch.triu(A @ B)",
        "F.gelu((A @ B).relu())",
        "A @ B @ B.T",
        "(A @ B).relu() + B[0]",
        "A @ B if self.training else (A @ B).relu()",
        "A @ B, A",
    ],
)
def test_more_than_a_layer_is_a_program(tmp_path, body):
    assert isinstance(read_problem_file(write(tmp_path, body))[1], Program)


def test_files_that_are_no_problem_files(tmp_path):
    (tmp_path / "empty.py").write_text("")
    write(tmp_path, "A @ B", name="two\nlines.py")
    for name, cause in {"absent.py": "no such", "empty.py": "no Model", "two\nlines.py": "cannot be printed"}.items():
        with pytest.raises(InputError, match=cause):
            read_problem_file(tmp_path / name)


def test_the_file_finds_its_neighbours_and_leaves_no_settings_behind(tmp_path):
    (tmp_path / "neighbouring_sizes.py").write_text("K = 7")
    prelude = "import os, neighbouring_sizes; os.chdir('/'); torch.set_default_dtype(torch.bfloat16)"
    prelude += "; torch.set_default_device('cuda'); KEPT = torch.rand(2)"
    before = Path.cwd(), list(sys.path), torch.get_default_dtype()
    assert read_problem_file(write(tmp_path, "A @ B", prelude=prelude))[0].dtype == "bfloat16"
    assert (Path.cwd(), sys.path, torch.get_default_dtype()) == before
    assert torch.empty(1).is_cpu


def test_flags_may_repeat_the_file_but_not_contradict_it(tmp_path):
    file = str(write(tmp_path, "A @ B.T", "5x7 3x7"))
    plain = {"transpose_a": False, "transpose_b": True, "dtype": "float32", "bias": False, "activation": None}
    plain |= {"precision": "tf32"}
    assert make.problem_of([file], plain | {"dynamic_rows": True})[0] == Problem((5, 7), (3, 7), dynamic="m", **plain)
    for flag in ({"transpose_a": True}, {"bias": True}, {"activation": "relu"}):
        with pytest.raises(InputError, match="contradicts"):
            make.problem_of([file], plain | flag)
    with pytest.raises(InputError, match="comes alone"):
        make.problem_of([file, "5x7"], plain)


def test_a_file_in_float32_takes_a_narrower_dtype_and_no_other_does(tmp_path):
    result = in_process("emit", write(tmp_path, "A @ B"), "--dtype", "bfloat16", "--out", tmp_path, "--name", "cast")
    manifest = read_manifest(tmp_path / "cast")
    assert (result.returncode, manifest.problem.dtype) == (0, "bfloat16")
    assert ".py --dtype bfloat16 " in manifest.command
    half = write(tmp_path, "A @ B", prelude="torch.set_default_dtype(torch.float16)")
    with pytest.raises(InputError, match="--dtype bfloat16 contradicts"):
        make.problem_of([str(half)], {"dtype": "bfloat16"})


def test_a_refusal_is_one_line_and_writes_nothing(tmp_path):
    result = cli("tune", write(tmp_path, "torch.tanh(A)"), "--out", tmp_path / "out")
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert "product" in result.stderr and not (tmp_path / "out").exists()


def commands():
    app = typer.Typer()
    for command in (make.tune, make.emit):
        app.command()(command)
    return app


def test_the_recorded_command_makes_the_same_folder(tmp_path):
    path = write(tmp_path, "A @ B", name='it\'s """ \\.py', prelude="print('noise')")
    run = functools.partial(CliRunner().invoke, commands(), catch_exceptions=False)
    first = run(
        ["emit", str(path), "--precision", "tf32", "--name", "same", "--out", str(tmp_path / "first"), "--json"]
    )
    assert json.loads(first.stdout) and "noise" in first.stderr
    command = read_manifest(tmp_path / "first" / "same").command
    assert str(tmp_path) not in command
    with contextlib.chdir(tmp_path):
        assert run(shlex.split(command)[1:]).exit_code == 0
    assert read_manifest(tmp_path / "tuned" / "same") == read_manifest(tmp_path / "first" / "same")


def test_tune_gives_a_model_new_that_runs_the_winner(tmp_path):
    parts = {"setup": "self.fc = nn.Linear(k, n)", "constructor": "self, k, n", "settings": "48, 40"}
    path = write(tmp_path, "F.gelu(self.fc(A))", "2x12x48", prelude="import os; os.system('echo noise')", **parts)
    result = cli(
        "tune", path, "--device", "cpu", "--trials", 1, "--no-backward", "--name", "layer", "--json", cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)
    module, reference = gemmsmith.load(tmp_path / "tuned" / "layer"), {}
    exec(path.read_text(), reference)
    assert_alike(reference, module.ModelNew)
    assert module.launches == {"forward": 1}


def test_help_says_that_the_file_is_executed():
    assert "file is executed" in " ".join(in_process("tune", "--help").stdout.split())


def test_two_shapes_do_not_import_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "gemmsmith", "emit", "8x8", "8x8", "--arch", "cpu"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "gemmsmith.cli.make" in imported and "torch" not in imported
