"""Each way of splitting attention's tiles keeps the contract, and compute-sanitizer finds no fault in it."""

import os
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from attention_support import WAYS, splitting
from gemmsmith.codegen.render import kernel_source
from gemmsmith.ops.attention.harness import AttentionHarness
from gemmsmith.ops.attention.spec import ROLES, AttentionProblem
from gemmsmith.protocol.operator import ranked_configs
from gemmsmith.runtime.cache import cached_libraries, cached_library
from gemmsmith.targets import probe
from gemmsmith.targets.device import NOMINAL


def harness_and_library(way, role):
    spec, _, source = splitting(way, role)
    return AttentionHarness(spec, 0, probe.resolve("cuda")), cached_library(source, "sm_90a")


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("way", WAYS)
def test_it_keeps_the_contract(way, role):
    harness, library = harness_and_library(way, role)
    assert [str(verdict) for verdict in harness.judge(library).verdicts if not verdict.passed] == []


@pytest.mark.parametrize("kind", ["peaked", "scaled values"])
def test_single_queries_keep_the_contract_where_one_key_has_most_of_the_weight(kind):
    spec, where = AttentionProblem((1, 512, 1, 64), (1, 512, 700, 64)).spec("gradients"), probe.resolve("cuda")
    source = kernel_source(spec, next(iter(ranked_configs(spec, NOMINAL["sm_90a"]))), NOMINAL["sm_90a"], "")
    case = AttentionHarness(spec, 0, where).case(kind)
    wide = [x.detach().double().requires_grad_() for x in case.inputs[:3]]
    exact = torch.autograd.grad(scaled_dot_product_attention(*wide), wide, case.inputs[-1].double())
    ours = case.plan(cached_library(source, "sm_90a")).run(case.inputs)
    for *sides, wanted in zip(ours, case.by_torch(), exact, strict=True):  # in the worst of all heads
        own, torchs = (((x - wanted).norm(dim=(2, 3)) / wanted.norm(dim=(2, 3))).max() for x in sides)
        assert own <= 2 * torchs


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("way", WAYS)
def test_clean(way, tool):
    cached_libraries([splitting(way, role)[2] for role in ROLES], "sm_90a")
    command = ["compute-sanitizer", f"--tool={tool}", "--kernel-name", "kns=attention_", "--error-exitcode=9"]
    paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ["PYTHONPATH"]])
    settings = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": paths}
    script = ["--print-limit=5", sys.executable, __file__, way]
    result = subprocess.run([*command, *script], env=settings, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("finite True") == 4 and "0 errors" in result.stdout


if __name__ == "__main__":
    for role, kind in product(ROLES, ("normal", "scaled values")):  # the second needs some repair
        harness, library = harness_and_library(sys.argv[1], role)
        case = harness.case(kind)
        print("finite", bool(case.plan(library).run(case.inputs)[0].isfinite().all()))
