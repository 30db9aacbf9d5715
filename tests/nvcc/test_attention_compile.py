"""Attention's Hopper kernels build, and agree with Python on their memory."""

import ctypes
from functools import partial

import pytest

from attention_support import splitting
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
PADDED = AttentionProblem((16, 12, 512, 64), (16, 12, 512, 64), mask="padding").spec("forward")


def cost_models_pick():
    config = next(iter(ranked_configs(PADDED, HOPPER)))
    return PADDED, config, kernel_source(PADDED, config, HOPPER, "")


KERNELS = {
    "pick": cost_models_pick,
    "meanwhile": partial(splitting, "meanwhile", "gradients"),
    "in stages": partial(splitting, "in stages", "gradients"),
    "deep": partial(splitting, "in stages, deep", "forward"),
}


@pytest.mark.parametrize("name", KERNELS)
def test_it_builds_and_asks_for_the_stated_workspace(name, tmp_path):
    spec, config, source = KERNELS[name]()
    (build,) = build_all([source], HOPPER.arch, tmp_path, 1)
    assert build.library, build.error
    call = AttentionCall(**dict(zip(spec.shape._fields[:8], spec.shape, strict=False)))
    assert EntryPoints(build.library).workspace_bytes(ctypes.byref(call)) == config.workspace_bytes(spec, HOPPER)
