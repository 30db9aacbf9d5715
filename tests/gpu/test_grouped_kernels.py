"""Grouped products on Hopper: the contract, compute-sanitizer, and the shipped library under `use`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gemmsmith
from gemmsmith.ops.grouped.harness import GroupedHarness
from gemmsmith.ops.grouped.runtime.grouped_shape import GroupedShape
from gemmsmith.ops.grouped.spec import GroupedSpec
from gemmsmith.runtime.cache import cached_libraries
from gemmsmith.targets import probe
from grouped_support import WAYS, assert_exact, exactly, on_hopper, with_gradients

LAYER = GroupedShape(32, 4096, 512, 256, transpose_b=True)
SANITIZED = ("normal", "wide entries", "offsets out of order")  # the second needs repair


def harnesses(way, more_tiles=False):
    """Each with its build. More tiles than blocks are dealt out as the blocks become free."""
    spec, _, sources = on_hopper(way)
    libraries = dict(zip(sources, cached_libraries(list(sources.values()), "sm_90a"), strict=True))
    shapes = spec.ragged_shapes + [spec.ragged_shapes[0]._replace(groups=150).with_rows(20_001)] * more_tiles
    return [(GroupedHarness(spec.at(x), 0, probe.resolve("cuda")), libraries[spec.variant(x)]) for x in shapes]


@pytest.mark.parametrize("way", WAYS)
def test_it_keeps_the_contract(way):
    for harness, library in harnesses(way, more_tiles=True):
        assert [str(one) for one in harness.judge(library).verdicts if not one.passed] == [], harness.spec.shape


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("way", ["packed rows", "few rows", "terms"])
def test_clean(way, tool):
    launches = len(harnesses(way)) * len(SANITIZED)
    command = ["compute-sanitizer", f"--tool={tool}", "--kernel-name", "kns=gemmsmith", "--error-exitcode=9"]
    paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ["PYTHONPATH"]])
    settings = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": paths}
    script = ["--print-limit=5", sys.executable, __file__, way]
    result = subprocess.run([*command, *script], env=settings, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("finite True") == launches and "0 errors" in result.stdout


def test_use_serves_a_layers_step_without_waiting_for_the_device():
    call = GroupedHarness(GroupedSpec(LAYER), 0, probe.resolve("cuda")).typical.inputs
    leaves = [x.detach().requires_grad_() for x in call[:2]]
    with gemmsmith.use() as stats:
        results = with_gradients(torch._grouped_mm, *call)
        torch.cuda.set_sync_debug_mode("error")
        try:
            torch.autograd.grad(torch._grouped_mm(*leaves, call[2]), leaves, results[0])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert (stats.hits, stats.misses) == (6, 0), stats
    assert_exact(results, *call)


def test_a_graph_follows_offsets_that_change():
    harness = GroupedHarness(GroupedSpec(LAYER), 0, probe.resolve("cuda"))
    (a, b, offsets), graph = harness.typical.inputs, torch.cuda.CUDAGraph()
    with gemmsmith.use():
        grad = with_gradients(torch._grouped_mm, a, b, offsets)[0].normal_()
        with torch.cuda.graph(graph):
            calls = [(a, b), (grad, b.mT), (grad.mT, a)]
            results = [torch._grouped_mm(x, y, offsets) for x, y in calls]
        for kind in ("uniform", "one full group"):
            offsets.copy_(harness.case(kind).inputs[2])
            graph.replay()
            for (x, y), result in zip(calls, results, strict=True):
                exact = exactly(x, y, offsets)
                assert (result - exact).norm() < 1e-6 * exact.norm()


if __name__ == "__main__":
    for harness, library in harnesses(sys.argv[1]):
        for case in map(harness.case, SANITIZED):
            print("finite", bool(case.plan(library).run(case.inputs)[0].isfinite().all()))
