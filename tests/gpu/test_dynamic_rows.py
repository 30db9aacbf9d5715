"""A row's bits do not depend on the batch around it, whichever way its outputs are repaired."""

import pytest
import torch

from cases import Case, build_cases
from gemmsmith.ops.matmul.families import FAMILIES
from gemmsmith.ops.matmul.runtime.kernel import Launcher
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.operator import ranked_configs
from gemmsmith.targets import probe

N, K = 389, 1100
SPEC = KernelSpec.of(16, N, K, dynamic="m")


@pytest.fixture(scope="module")
def products(tmp_path_factory):
    device = probe.describe(probe.resolve("cuda"))
    cases = {}
    for family in (name for name, kind in FAMILIES.items() if kind.suits(SPEC, device)):
        spec = SPEC if family == "gemv" else SPEC.at(SPEC.shape._replace(m=256))
        for split_k in (1, 2):
            config = next(one for one in ranked_configs(spec, device, family) if one.split_k == split_k)
            cases[family, split_k] = Case(spec, config, device)
    libraries = build_cases(list(cases.values()), tmp_path_factory.mktemp("dynamic"))
    return {key: Launcher(SPEC.kernel(""), path) for key, path in zip(cases, libraries, strict=True)}


@pytest.mark.parametrize("split_k", [1, 2])
@pytest.mark.parametrize("family", ["wgmma", "mma", "simt", "gemv"])
def test_a_row_has_the_same_bits_in_any_batch(products, family, split_k):
    if (family, split_k) not in products:
        pytest.skip(f"{family} does not run on this GPU")

    def multiply(a):
        c = a.new_full((len(a), N), torch.nan)
        products[family, split_k](a, b, c)
        return c

    torch.manual_seed(0)
    ordinary, b = torch.randn(1024, K, device="cuda"), torch.randn(K, N, device="cuda")
    # Row 0 is huge in term 0, which nine columns ignore. Only repair can find those nine outputs.
    ordinary[0, 0], b[0, 5:N:45] = 2.0**60, 0
    # Beside rows whose outputs are all marked, they are repaired with their whole patch.
    crowded = ordinary.clone()
    crowded[1::2, 7] = torch.inf

    alone = multiply(ordinary[:1])
    exact = ordinary[:1].double() @ b.double()
    assert ((alone - exact).abs() <= 40 * 2.0**-24 * (ordinary[:1].abs().double() @ b.abs().double())).all()
    everything = multiply(ordinary)
    for rows in (1, 2, 17, 257, 1024):
        assert torch.equal(multiply(ordinary[:rows]), everything[:rows])
        assert torch.equal(multiply(crowded[:rows])[::2], everything[:rows:2])
        assert torch.equal(multiply(ordinary[:rows].flip(0))[-1:], alone)
