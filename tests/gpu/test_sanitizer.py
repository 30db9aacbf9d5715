"""compute-sanitizer finds nothing in any family, on ragged sizes."""

import json
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from cases import build_cases, random_case, wgmma_case
from gemmsmith.families import FAMILIES
from gemmsmith.runtime.kernel import CALL
from gemmsmith.spec.kernel import KernelSpec
from gemmsmith.targets import probe

pytestmark = pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    device = probe.describe(probe.resolve("cuda"))
    families = [name for name, kind in FAMILIES.items() if kind.suits(KernelSpec.of(1, 1, 1), device)]
    cases = [random_case(family, seed, device, 200, (100, 700)) for family in families for seed in (0, 1, 2, 4)]
    if "wgmma" in families:
        cases += [
            wgmma_case(
                KernelSpec.of(261, 133, 1101), device, promote_every=4
            ),  # clusters in packing and in multiplying
            wgmma_case(KernelSpec.of(261, 133, 1101), device, overlap=1),
            wgmma_case(
                KernelSpec.of(131, 37, 333, transpose_a=True, transpose_b=True, dynamic="k"), device, block_n=64
            ),
            wgmma_case(KernelSpec.of(261, 133, 300), device, direct=1),
            wgmma_case(KernelSpec.of(261, 132, 301), device, direct=2),
            wgmma_case(KernelSpec.of(261, 136, 200, dtype="bfloat16", bias=True), device, overlap=1),
        ]
    libraries = build_cases(cases, tmp_path_factory.mktemp("sanitized"))
    return [(str(path), asdict(case.spec)) for case, path in zip(cases, libraries, strict=True)]


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_clean(jobs, tool):
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=9", "--print-limit=5"]
    given = json.dumps([CALL.format, jobs])
    script = [sys.executable, Path(__file__).with_name("sanitized.py")]
    result = subprocess.run([*command, *script], input=given, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"launched {len(jobs)}" in result.stdout
    assert "0 errors" in result.stdout
