"""An image's two stages, and caches as containers have them: with real processes, mounts and users."""

import json
import os
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import gemmsmith
from gemmsmith.campaigns.prebuilding import folder_needs
from gemmsmith.ops.matmul.runtime.selector import Kernel
from gemmsmith.runtime.cache import cached_library, find_library
from gemmsmith.runtime.code import read_code
from serving_support import plant
from support import PROGRAM, ROOT, cli, emit, needs_nvcc, seed_native

NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
JOB = """
import sys, warnings, torch, gemmsmith
warnings.simplefilter("error")
warnings.filterwarnings("ignore", ".* was not tuned")
module, a, b = gemmsmith.load(sys.argv[1]), torch.randn(40, 24, requires_grad=True), torch.randn(24, 56)
for x in (a, a[:7], a[:24].T):
    torch.testing.assert_close(module.matmul(x, b), x @ b)
with gemmsmith.use(sys.argv[1]) as stats:
    a @ b
print(dict(module.launches), stats.hits, module.go_native())
"""
FIRST_CALL = "import torch, product; product.matmul(torch.ones(40, 24), torch.ones(24, 56))"


def installation(stash):
    """Mounts that show Python and this checkout to other users, where those lie in a home that is closed to them."""
    paths = {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, ROOT)}
    tops = {path: top for path in sorted(paths) for top in path.parents if not top.stat().st_mode & stat.S_IXOTH}
    for number, top in enumerate(sorted(set(tops.values()))):
        yield "--rbind", "-o", "X-mount.mkdir", top, stash / str(number)
        yield "-t", "tmpfs", "-o", "mode=755", "empty", top
        for path in (path for path in tops if tops[path] == top):
            yield "--rbind", "-o", "X-mount.mkdir", stash / str(number) / path.relative_to(top), path


def contained(mounts, command, cwd, **environment):
    """Runs `command` as nobody, after `mounts` that only it sees."""
    with tempfile.TemporaryDirectory() as stash:
        steps = [shlex.join(["mount", *map(str, mount)]) for mount in (*installation(Path(stash)), *mounts)]
        settings = ["env", "-u", "GEMMSMITH_CACHE", *(f"{name}={value}" for name, value in environment.items())]
        script = " && ".join([*steps, 'exec "$@"'])
        whole = ["unshare", "--mount", "--propagation=private", "sh", "-c", script, "sh", *NOBODY, *settings, *command]
        return subprocess.run(list(map(str, whole)), cwd=cwd, capture_output=True, text=True, timeout=600)


@pytest.fixture(scope="module")
def image(environment):
    """The first stage, run by root: a winner, and a copy of the cache that `build` filled."""
    if not shutil.which("unshare") or contained([], [sys.executable, "-c", "import gemmsmith"], "/").returncode:
        pytest.skip("needs root and mount namespaces")
    with tempfile.TemporaryDirectory() as scratch:  # pytest's own folders are closed to other users
        (root := Path(scratch)).chmod(0o755)
        plant(emit(root / "tuned", "40x24", "24x56", backward=False), "cpu")
        seed_native(root / "built")
        result = cli("build", root / "tuned", "--json", env=os.environ | {"GEMMSMITH_CACHE": str(root / "built")})
        assert result.returncode == 0, result.stderr
        shutil.copytree(json.loads(result.stdout)["cache"], root / "kernels")
        yield root


def test_another_user_with_another_cpu_and_no_compiler_runs_from_the_built_cache(image):
    facts = Path("/proc/cpuinfo").read_text()
    (image / "cpuinfo").write_text(facts.replace(" avx512f", "").replace(" fpu", "").replace(" evtstrm", ""))
    mounts = [
        ("--bind", "-o", "ro", image / "kernels", image / "kernels"),
        ("--bind", image / "cpuinfo", "/proc/cpuinfo"),
    ]
    command = [sys.executable, "-c", JOB, "tuned/product"]
    result = contained(mounts, command, image, GEMMSMITH_CACHE=image / "kernels", PATH="", CXX="", HOME="/nonexistent")
    assert (result.stdout, result.stderr) == ("{'forward': 1, 'general': 2} 1 True\n", "")


def test_a_full_read_only_cache_serves_beside_another_compiler(image):
    (other := image / "other++").write_text('#!/bin/sh\n[ "$1" = --version ] && echo other++ 1.0')
    other.chmod(0o755)
    result = contained(
        [], [sys.executable, "-c", FIRST_CALL], image / "tuned", GEMMSMITH_CACHE=image / "kernels", CXX=other
    )
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("options", "compiler", "words"),
    [
        ("ro", "", ("(read-only file system)", "set GEMMSMITH_CACHE")),
        ("noexec", "", ("noexec mount", "set GEMMSMITH_CACHE")),
        ("rw", "g++-99", ("CXX is 'g++-99'", "correct CXX")),
    ],
    ids=["read-only home", "noexec", "missing CXX"],
)
def test_tune_the_module_and_doctor_name_the_cause_in_one_line(image, options, compiler, words):
    (home := image / "home").mkdir(exist_ok=True)
    (out := image / "out").mkdir(exist_ok=True)
    mounts = [("-t", "tmpfs", "-o", f"{options},uid=65534", "home", home), ("-t", "tmpfs", "out", out)]

    def run(*command):
        result = contained(mounts, command, image / "tuned", HOME=home, XDG_CACHE_HOME="", CXX=compiler)
        assert result.returncode
        return result

    (tuning,) = run(*PROGRAM, "tune", "8x8", "8x8", "--device", "cpu", "--out", out).stderr.splitlines()
    (problem,) = json.loads(run(*PROGRAM, "doctor", "--device", "cpu", "--json").stdout)["problems"]
    raised = run(sys.executable, "-c", FIRST_CALL).stderr.splitlines()[-1]
    assert all(word in line for word in words for line in (tuning, problem, raised))


def test_build_goes_on_past_failures_and_serves_a_format_1_module(tmp_path, format1):
    broken = emit(tmp_path / "all", "8x4", "4x6", backward=False)
    (broken / "forward.cpp").write_text("#error unfinished thought")
    old = shutil.move(format1 / "tuned" / "model", tmp_path / "all")
    result = cli("build", tmp_path / "all")
    assert result.returncode == 1 and "forward.cpp does not compile for cpu: " in result.stderr
    script = "import model; print(len({model._kernels.launcher(name, 'cpu') for name in ('forward', 'general')}))"
    bare = os.environ | {"PATH": "", "CXX": ""}
    assert subprocess.check_output([sys.executable, "-c", script], cwd=Path(old).parent, env=bare) == b"2\n"


def test_build_covers_every_kernel_that_a_gpu_module_can_ask_for(tmp_path):
    folder = emit(tmp_path, "64x64", "64x64", "sm_90a", bias=True)
    kernels = gemmsmith.load(folder)._kernels
    choices = [*kernels.kernels.values(), *(entry.kernel for entry in kernels.others)]
    asked = {build.source for kernel in choices for build in kernel.builds()}
    assert {need.build.code for need in folder_needs(folder, [])[1] if need.build.arch == "sm_90a"} == asked
    assert len(asked) == 3 + 4 * len({entry.kernel.source for entry in kernels.others}) > 3


@needs_nvcc
def test_a_gpu_that_nothing_was_built_for_gets_the_general_kernel_as_ptx(tmp_path, monkeypatch):
    folder = emit(tmp_path, "64x64", "64x64", "sm_90a", backward=False)
    layouts = [kernel.source for kernel in Kernel(read_code(folder / "general.cu")).builds()]
    builds = {need.build[:2] for need in folder_needs(folder, ["sm_80"])[1]}
    assert builds == {(code, arch) for code in layouts for arch in ("sm_80", "compute_75")} and len(builds) == 8
    library = cached_library(layouts[0], "compute_75")
    assert find_library(layouts[0], "sm_121") is None
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    assert find_library(layouts[0], "sm_121") == library
