"""compute-sanitizer finds nothing in any family, on ragged sizes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cases import Case, build_cases, call_for, direct_case, in_other_formats, random_case, structured, wgmma_case
from gemmsmith.ops.matmul.epilogue import Epilogue
from gemmsmith.ops.matmul.families import FAMILIES
from gemmsmith.ops.matmul.runtime.convention import Call
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.targets import probe

pytestmark = pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    device = probe.describe(probe.resolve("cuda"))
    families = [name for name, kind in FAMILIES.items() if kind.suits(KernelSpec.of(1, 1, 1), device)]
    cases = [random_case(family, seed, device, 200, (100, 700)) for family in families for seed in (0, 1, 2, 4)]
    cases += [random_case(family, seed, device, 300, (100,), structured) for family in families[:3] for seed in (0, 1)]
    mixing = [family for family in families if family != "direct"]
    cases += [random_case(one, seed, device, 150, (300,), in_other_formats) for one in mixing for seed in (0, 2)]
    of, any_shape = KernelSpec.of, KernelSpec.for_any_shape("float32", "full", Epilogue(bias=True))
    cases += [
        Case(any_shape.at(shape), FAMILIES["dots"](), device) for shape in (Shape(9, 3, 5, 301), Shape(1, 2, 7, 9001))
    ]
    if "wgmma" in families:
        cases += [
            wgmma_case(of(261, 133, 1101), device, promote_every=4),  # clusters in packing and in multiplying
            wgmma_case(of(261, 133, 1101), device, overlap=1),
            wgmma_case(of(131, 37, 333, transpose_a=True, transpose_b=True, dynamic="k"), device, block_n=64),
            wgmma_case(of(261, 133, 300), device, register_split=1),
            wgmma_case(of(261, 132, 301), device, register_split=1, swap_ab=1),
            wgmma_case(of(261, 136, 200, dtype="bfloat16", bias=True), device, overlap=1),
            wgmma_case(of(261, 259, 200, dtype="bfloat16", bias=True), device),  # rows that are shifted as they leave
            wgmma_case(of(261, 132, 300), device, stage_split=1, stages=5),
            wgmma_case(of(17_000, 125, 9), device, pack_meanwhile=1, cluster=1, block_n=32),
            wgmma_case(of(261, 133, 1301), device, stream_k=1),
            wgmma_case(of(131, 133, 1300), device, stream_k=1, register_split=1),
            wgmma_case(of(517, 100, 1300), device, register_split=1),  # tiles start at different k-blocks
            wgmma_case(any_shape.at(Shape(1, 133, 133, 1101)), device, split_k=0, register_split=1),  # without TMA
            wgmma_case(any_shape.at(Shape(1, 133, 133, 101)), device, split_k=0, stage_split=1, stages=5),
            wgmma_case(of(130, 36, 40, 70, bias=True), device, stage_split=1, block_n=64),  # a second part is dealt
            wgmma_case(of(261, 132, 1301), device, stream_k=1, stages=5),  # cut tiles that leave by TMA
            wgmma_case(of(130, 36, 40, 70, bias=True, activation="gelu"), device, block_n=64),  # it keeps its sums
            direct_case(any_shape.at(Shape(1, 133, 132, 1101, transpose_b=True)), device),  # in a cluster, without TMA
            direct_case(any_shape.at(Shape(2, 132, 100, 420, transpose_a=True)), device, block_n=96),
        ]
    libraries = build_cases(cases, tmp_path_factory.mktemp("sanitized"))
    return [(str(path), case.spec.formats, call_for(case.spec)) for case, path in zip(cases, libraries, strict=True)]


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_clean(jobs, tool):
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=9", "--print-limit=5"]
    given = json.dumps([[name for name, _ in Call._fields_], jobs])
    script = [sys.executable, Path(__file__).with_name("sanitized.py")]
    result = subprocess.run([*command, *script], input=given, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"launched {len(jobs)}" in result.stdout
    assert "0 errors" in result.stdout
