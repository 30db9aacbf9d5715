"""Puts a function of two tensors through the harness in a kernel's place, on the CPU."""

import pytest
import torch

from gemmsmith.ops.matmul.checks import harness


def judged(spec, product):
    """The whole contract's verdicts. It raises Rejection as for a kernel."""

    class StandIn:
        keeps_symmetry, workspace = True, None

        def __init__(self, kernel, library):
            pass

        def __call__(self, a, b, c, *others):
            c.copy_(product(a, b))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(harness, "GuardedLauncher", StandIn)
        patch.setattr("gemmsmith.tuning.harness.GUARD_BYTES", 64)
        return harness.Harness(spec, 0, torch.device("cpu")).judge(None)
