"""What tests of every kind share."""

import contextlib
import functools
import io
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gemmsmith
from gemmsmith.artifact.sources import native_build
from gemmsmith.cli import main
from gemmsmith.ops.matmul.problem import Problem, parse_shape, without_shorthands
from gemmsmith.reports.page import write_report
from gemmsmith.runtime.architecture import architecture
from gemmsmith.runtime.cache import cached_library
from gemmsmith.runtime.toolchain import find_compiler
from gemmsmith.tuning import tuner
from gemmsmith.tuning.request import Request

ROOT = Path(__file__).parents[1]
SMOKE = tuple(line for line in (ROOT / "tests" / "smoke.txt").read_text().splitlines() if "::" in line)
# What KernelBench's evaluator does not allow in a solution.
REJECTED = r"\b(try|except|pass|threading|multiprocessing|__file__|__future__)\b|concurrent\.futures|PoolExecutor"
PROGRAM = [sys.executable, "-m", "gemmsmith"]

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_nvcc = pytest.mark.skipif(find_compiler("sm_75") is None, reason="needs nvcc")


def arch_of(device):
    return architecture(0 if device == "cuda" else -1)


def emit(out, a, b, arch="cpu", name="product", family=None, backward=True, **kind):
    """A folder from the cost model's picks. `kind` holds Problem's keywords, or their shorthands."""
    problem = Problem(parse_shape(a), parse_shape(b), **without_shorthands(kind))
    return tuner.emit(Request(problem, name, Path(out), backward, family), arch, write_report)


def fresh(module):
    """The module with no launch counted and no warning given yet."""
    module.launches.clear()
    module._kernels.warned.clear()
    module._native.forget()
    return module


def seed_native(cache):
    """Gives another cache the native path of modules, which is slow to compile."""
    entry = cached_library(*native_build()).parents[1]
    shutil.copytree(entry, cache / entry.name)


def module_maker(tmp_path_factory):
    @functools.cache
    def loaded(device, a, b, **options):
        return gemmsmith.load(emit(tmp_path_factory.mktemp("emitted"), a, b, arch_of(device), **options))

    return lambda *arguments, **options: fresh(loaded(*arguments, **options))


def cli(*arguments, **options):
    return subprocess.run([*PROGRAM, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)


def in_process(*arguments, cwd="."):
    """As `cli`, without the seconds that a new process takes for its imports."""
    words, output, errors = ["gemmsmith", *map(str, arguments)], io.StringIO(), io.StringIO()
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(errors),
        pytest.raises(SystemExit) as ending,
    ):
        patch.chdir(cwd)
        patch.setattr(sys, "argv", words)
        main()
    return subprocess.CompletedProcess(words, ending.value.code, output.getvalue(), errors.getvalue())
