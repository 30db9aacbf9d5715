"""What repair leaves: the same bits whatever else is marked, and Inf and NaN where the exact product has them."""

import os
from unittest import mock

import pytest
import torch

from cases import AS_H800, Case, build_cases, described, wgmma_case
from gemmsmith.ops.matmul.checks import inputs
from gemmsmith.ops.matmul.families.packing import PackingPlan
from gemmsmith.ops.matmul.families.repair import Repair
from gemmsmith.ops.matmul.runtime.kernel import Launcher
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.operator import ranked_configs
from gemmsmith.targets.device import NOMINAL

M, N, K = 200, 260, 20_000  # so few patches that repair adds its slices in two rounds
SPEC = KernelSpec.of(M, N, K, dynamic="m")
KNOBS = {"packed": {}, "registers": {"register_split": 1}, "stages": {"stage_split": 1, "stages": 5}, "mma": None}
KNOBS["as_h800"] = {}  # the kernel that was made for this GPU, which finds that it is slow in float64


@pytest.fixture(scope="module", params=KNOBS)
def multiply(request, tmp_path_factory):
    knobs = KNOBS[request.param]
    _, device = described("cuda", "mma" if knobs is None else "wgmma")
    if knobs is None:
        case = Case(SPEC, next(iter(ranked_configs(SPEC, device, "mma"))), device)
    else:
        case = wgmma_case(SPEC, device, **knobs)
    # On Hopper too, mma stands for the GPUs that repair in float32.
    repair = Repair.of(SPEC, NOMINAL["sm_80"] if knobs is None else device, (0, 0))
    flags = {"NVCC_APPEND_FLAGS": AS_H800} if request.param == "as_h800" else {}
    with mock.patch.object(PackingPlan, "repair", property(lambda _: repair)), mock.patch.dict(os.environ, flags):
        launcher = Launcher(SPEC.kernel(""), build_cases([case], tmp_path_factory.mktemp("repair"))[0])

    def multiply(a, b):
        c = a.new_empty(len(a), N)
        launcher(a, b, c)
        return c

    multiply.in_float64 = repair.in_float64 and not flags
    return multiply


def drawn(name):
    kind = next(one for one in inputs.INPUT_KINDS if one.name == name)
    a, b, generator = torch.empty(1, M, K).cuda(), torch.empty(1, K, N).cuda(), torch.Generator("cuda").manual_seed(0)
    inputs.fill(a, kind.a, generator), inputs.fill(b.mT, kind.b, generator)
    return a[0], b[0]


def test_an_output_keeps_its_bits_whether_few_or_all_around_it_are_marked(multiply):
    a, b = drawn("scaled inner")
    whole, few = multiply(a, b), b.clone()
    torch.testing.assert_close(whole.double(), a.double() @ b.double(), rtol=1e-5, atol=0)
    few[:, 3:] = 0
    assert torch.equal(multiply(a[7:9], few)[:, :3], whole[7:9, :3])
    assert torch.equal(multiply(a.repeat(3, 1), b), whole.repeat(3, 1))


def test_repair_sums_in_float64_just_where_that_is_fast(multiply):
    a, b = (x.zero_() for x in drawn("normal"))
    a[:, :4], b[:4] = a.new_tensor([1e15, 2.0**30, 1, -(2.0**30)]), b.new_tensor([[0], [1], [1], [1]])
    assert (multiply(a, b) == multiply.in_float64).all()


def test_each_listed_output_gets_its_own_sum(multiply):
    """From one mark in a patch to just past the most that are summed from a list."""
    a, b = drawn("scaled inner")
    whole = multiply(a, b)
    for rows, columns in [(1, 1), (1, 8), (3, 3), (5, 5), (31, 1), (4, 8), (3, 11)]:
        few = b.clone()
        few[:, columns:] = 0
        assert torch.equal(multiply(a[:rows], few)[:, :columns], whole[:rows, :columns]), (rows, columns)


def test_few_and_many_marks_are_summed_in_one_order(multiply):
    """Huge terms cancel in pairs, so even in float64 the result is whatever rounding made of the terms between."""
    a, b = drawn("normal")
    a[:, 1::8], b[1::8] = 2.0**60, 1.0
    a[:, 6::8], b[6::8] = -(2.0**60), 1.0
    a[:, 3::8] *= 100
    whole, few = multiply(a, b), b.clone()
    few[:, 3:] = 0
    assert whole.count_nonzero() == whole.numel()
    assert torch.equal(multiply(a[7:9], few)[:, :3], whole[7:9, :3])


@pytest.mark.parametrize("partner", [1.0, -1.0, 0.0, 1e-30, -1e-44, torch.inf, torch.nan])
def test_masks_give_the_exact_products_inf_and_nan(multiply, partner):
    """The tiny partners are zeros as halves, and the rows' scales have to shrink after the Inf."""
    a, b = drawn("uniform")
    a[::2, 5], a[::3, K - 1], a[4, :5], a[4, 6:100], a[4, 100] = -torch.inf, torch.inf, 0, 0, 1e30
    b[5, ::2] = partner
    exact = a.double() @ b.double()
    torch.testing.assert_close(multiply(a, b).double(), exact, rtol=1e-5, atol=0, equal_nan=True)
