"""A cache that was built with no GPU in sight serves where no compiler can be found."""

import json
import os
import subprocess
import sys

import pytest

from support import ROOT, arch_of, cli

JOB = """
import sys, warnings, torch, gemmsmith
warnings.simplefilter("error")
warnings.filterwarnings("ignore", ".* (was not tuned|were measured against torch)")
module = gemmsmith.load(sys.argv[1])
a, b = torch.randn(2, 4096, 4096, device="cuda")
def check(c, x, y):
    exact = x.double() @ y.double()
    assert (c - exact).norm() < 1e-6 * exact.norm()
for x, y in [(a, b), (a[:1000], b.T), (a.T[:3], b), (a[:70, :50].T, b[:90, :70].T)]:
    check(module.matmul(x, y), x, y)
for folders in ([], [sys.argv[1]]):
    with gemmsmith.use(*folders) as stats:
        c = a @ b
    check(c, a, b)
    print(stats.hits)
"""


def test_square_and_use_need_no_compiler(tmp_path):
    if arch_of("cuda") != "sm_90a":
        pytest.skip("tuned/square is for sm_90a")
    folder, environment = ROOT / "tuned" / "square", os.environ | {"GEMMSMITH_CACHE": str(tmp_path)}
    built = cli("build", folder, "--json", env=environment | {"CUDA_VISIBLE_DEVICES": ""})
    assert (built.returncode, json.loads(built.stdout)["warnings"]) == (0, []), built.stderr
    bare = environment | {"PATH": "", "CXX": ""}
    result = subprocess.run([sys.executable, "-c", JOB, folder], env=bare, capture_output=True, text=True, timeout=600)
    assert result.stdout.split() == ["1", "1"], result.stderr
