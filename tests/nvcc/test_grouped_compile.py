"""The grouped product's Hopper kernels build, and agree with Python on their memory."""

import pytest
import torch

from gemmsmith.codegen.build import build_all
from gemmsmith.ops.grouped.harness import GroupedHarness
from grouped_support import HOPPER, on_hopper
from support import needs_nvcc

pytestmark = needs_nvcc


@pytest.mark.parametrize("way", ["packed rows", "terms"])
def test_it_builds_and_asks_for_the_stated_workspace(way, tmp_path):
    spec, config, sources = on_hopper(way)
    (build,) = build_all([sources[False]], HOPPER.arch, tmp_path, 1)
    assert build.library, build.error
    for at in map(spec.at, spec.ragged_shapes):
        plan = GroupedHarness(at, 0, torch.device("cpu")).typical.plan(build.library)
        assert plan.workspace_bytes == config.workspace_bytes(at, HOPPER)
