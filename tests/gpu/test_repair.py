"""What repair leaves: the same bits whatever else is marked, and Inf and NaN where the exact product has them."""

import pytest
import torch

from cases import Case, build_cases, described, wgmma_case
from gemmsmith.families import ranked_configs
from gemmsmith.runtime.kernel import Launcher
from gemmsmith.spec.kernel import KernelSpec
from gemmsmith.tuning import inputs

M, N, K = 200, 260, 20_000  # so few patches that repair adds its slices in two rounds
SPEC = KernelSpec.of(M, N, K, dynamic="m")
KNOBS = {"packed": {}, "registers": {"register_split": 1}, "stages": {"stage_split": 1, "stages": 5}, "mma": None}


@pytest.fixture(scope="module", params=KNOBS)
def multiply(request, tmp_path_factory):
    knobs = KNOBS[request.param]
    _, device = described("cuda", "mma" if knobs is None else "wgmma")
    if knobs is None:
        case = Case(SPEC, next(iter(ranked_configs(SPEC, device, "mma"))), device)
    else:
        case = wgmma_case(SPEC, device, **knobs)
    launcher = Launcher(SPEC.kernel(""), build_cases([case], tmp_path_factory.mktemp("repair"))[0])

    def multiply(a, b):
        c = a.new_empty(len(a), N)
        launcher(a, b, c)
        return c

    return multiply


def drawn(name):
    family = next(one for one in inputs.FAMILIES if one.name == name)
    a, b, generator = torch.empty(1, M, K).cuda(), torch.empty(1, K, N).cuda(), torch.Generator("cuda").manual_seed(0)
    inputs.fill(a, family.a, generator), inputs.fill(b.mT, family.b, generator)
    return a[0], b[0]


def test_an_output_keeps_its_bits_whether_few_or_all_around_it_are_marked(multiply):
    a, b = drawn("scaled inner")
    whole, few = multiply(a, b), b.clone()
    torch.testing.assert_close(whole.double(), a.double() @ b.double(), rtol=1e-5, atol=0)
    few[:, 3:] = 0
    assert torch.equal(multiply(a[7:9], few)[:, :3], whole[7:9, :3])
    assert torch.equal(multiply(a.repeat(3, 1), b), whole.repeat(3, 1))


@pytest.mark.parametrize("partner", [1.0, -1.0, 0.0, 1e-30, -1e-44, torch.inf, torch.nan])
def test_masks_give_the_exact_products_inf_and_nan(multiply, partner):
    """The tiny partners are zeros as halves, and the rows' scales have to shrink after the Inf."""
    a, b = drawn("uniform")
    a[::2, 5], a[::3, K - 1], a[4, :5], a[4, 6:100], a[4, 100] = -torch.inf, torch.inf, 0, 0, 1e30
    b[5, ::2] = partner
    exact = a.double() @ b.double()
    torch.testing.assert_close(multiply(a, b).double(), exact, rtol=1e-5, atol=0, equal_nan=True)
