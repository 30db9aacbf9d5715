"""Attention's Hopper kernels build, and agree with Python on their memory."""

import ctypes

import pytest

from gemmsmith.codegen.build import build_all
from gemmsmith.codegen.render import kernel_source
from gemmsmith.ops.attention.runtime.attention_call import AttentionCall
from gemmsmith.ops.attention.spec import AttentionProblem
from gemmsmith.protocol.operator import ranked_configs
from gemmsmith.runtime.entry_points import EntryPoints
from gemmsmith.targets.device import NOMINAL
from support import needs_nvcc

pytestmark = needs_nvcc

HOPPER = NOMINAL["sm_90a"]
SPECS = [
    AttentionProblem((16, 12, 512, 64), (16, 12, 512, 64), mask="padding", dropout=0.1).spec("forward"),
    AttentionProblem((5, 8, 1500, 40), (5, 2, 77, 40), causal=True, mask="bias").spec("gradients"),
]


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.role)
def test_the_cost_models_pick_builds_and_asks_for_the_stated_workspace(spec, tmp_path):
    config = next(iter(ranked_configs(spec, HOPPER)))
    (build,) = build_all([kernel_source(spec, config, HOPPER, "")], HOPPER.arch, tmp_path, 1)
    assert build.library, build.error
    call = AttentionCall(**dict(zip(spec.shape._fields[:8], spec.shape, strict=False)))
    assert EntryPoints(build.library).workspace_bytes(ctypes.byref(call)) == config.workspace_bytes(spec, HOPPER)
