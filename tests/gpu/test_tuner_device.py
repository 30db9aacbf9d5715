"""What the tuner must notice about a GPU: other work on it, and how much memory it has."""

import subprocess
import sys

import pytest
import torch

from gemmsmith.artifact.manifest import read_manifest
from gemmsmith.codegen.build import build_all
from gemmsmith.codegen.render import kernel_source
from gemmsmith.ops.matmul.checks.harness import Harness
from gemmsmith.ops.matmul.problem import Problem
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.operator import ranked_configs
from gemmsmith.targets import probe
from gemmsmith.tuning import making
from gemmsmith.tuning.request import Request

OTHER_WORK = """
import select, sys, torch
x = torch.ones(4096, 4096, device="cuda")
(x @ x).sum().item()
print(flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:
    (x @ x).sum().item()
"""


def test_a_gpu_that_is_busy_with_another_process_is_flagged(tmp_path):
    request = Request(Problem((96, 128), (128, 160)), "busy", tmp_path, False, "simt", device="cuda", trials=1)
    with subprocess.Popen([sys.executable, "-c", OTHER_WORK], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline()

        def watch(status):
            if status.activity == "timing":
                other.stdin.close()

        folder = making.tune(request, watch)
    assert any("other work kept the GPU" in warning for warning in read_manifest(folder).warnings)


@pytest.mark.parametrize(
    "spec", [KernelSpec.of(16384, 16384, 64), KernelSpec.of(16384, 128, 16384)], ids=["large C", "large A"]
)
def test_checking_needs_at_most_twice_the_memory_of_torch_matmul(tmp_path, spec):
    where = torch.device("cuda", 0)
    device = probe.describe(where)
    source = kernel_source(spec, next(iter(ranked_configs(spec, device, "simt"))), device, "")
    (build,) = build_all([source], device.arch, tmp_path, 1)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    assert Harness(spec, 0, where).judge(build.library).failures == []
    assert torch.cuda.max_memory_allocated() - before <= 2 * spec.traffic_bytes
