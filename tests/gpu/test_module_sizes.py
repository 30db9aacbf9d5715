"""Products that are past 32-bit offsets, or past the limits of a grid's second and third sides."""

import pytest
import torch
from module_support import assert_product, expects_general, family_for, normal

pytestmark = expects_general

MANY_TILES = 65_536 * 256 + 77  # no tile is longer than 256
SLAB_OUTPUTS = 1 << 25


@pytest.fixture(autouse=True)
def room():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 14 << 30:
        pytest.skip("needs 14 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()


def check_every_output(module, m, n, k):
    generator = torch.Generator("cuda").manual_seed(m + n)
    a, b = (torch.randn(shape, generator=generator, device="cuda") for shape in ((m, k), (k, n)))
    c, rows = module.matmul(a, b), max(1, SLAB_OUTPUTS // n)
    for got, part in zip(c.split(rows), a.split(rows), strict=True):
        assert_product(got, part, b)


@pytest.mark.parametrize("tensor_cores", [False, True], ids=["default_family", "wgmma"])
def test_more_outputs_than_32_bits_count(make_module, tensor_cores):
    family = family_for("cuda") if tensor_cores else None
    module = make_module("cuda", "65600x16", "16x32768", backward=False, family=family)
    check_every_output(module, 65600, 32768, 16)
    assert module.launches == {"forward": 1}
    check_every_output(module, 65601, 32767, 16)
    assert module.launches == {"forward": 1, "general": 1}


@pytest.mark.parametrize(("m", "n"), [(MANY_TILES, 16), (16, MANY_TILES)], ids=["tall", "wide"])
def test_more_than_65535_tiles_along_one_side(make_module, m, n):
    module = make_module("cuda", f"{m}x16", f"16x{n}", backward=False, family=family_for("cuda"))
    check_every_output(module, m, n, 16)
    assert module.launches == {"forward": 1}
    check_every_output(module, m + 1, n + 1, 16)
    assert module.launches == {"forward": 1, "general": 1}


def test_more_than_65535_matrices(make_module):
    module = make_module("cuda", "65600x16", "16x32768", backward=False, family=None)
    a, b = normal("cuda", (70_000, 3, 5), (70_000, 5, 2))
    assert_product(module.matmul(a, b), a, b)
    assert module.launches == {"general": 1}
