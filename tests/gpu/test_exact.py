"""What float32 computes exactly stays exact, however the operands are split, and whichever block takes a tile."""

import pytest
import torch

from cases import Case, build_cases, described, direct_case, wgmma_case
from gemmsmith.ops.matmul.epilogue import Epilogue
from gemmsmith.ops.matmul.runtime.kernel import Launcher
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.operator import ranked_configs

ANY_SHAPE = KernelSpec.for_any_shape("float32", "full", Epilogue(bias=True))
# The knobs, and whether A and B are transposed.
WAYS = {
    "packed": ({}, False, False),
    "packed, in bulk": ({"stages": 5, "stream_k": 1}, True, True),
    "registers": ({"register_split": 1, "stages": 5, "cluster": 1}, False, True),
    "registers, swapped": ({"register_split": 1, "swap_ab": 1, "stream_k": 1}, False, False),
    "stages": ({"stage_split": 1, "stages": 5}, True, False),
    "stages, swapped": ({"stage_split": 1, "swap_ab": 1, "block_n": 64, "cluster": 1}, False, True),
    "direct": ({}, False, True),
    "direct, narrow": ({"block_m": 64, "block_n": 32}, True, False),
    "mma": (None, False, True),
}
SIZES = [(300, 264, 40), (2100, 1101, 1203), (132, 260, 70_000)]  # the last is cut along k, and surveyed


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    _, device = described("cuda", "wgmma")
    cases = []
    for way, (knobs, *layouts) in WAYS.items():
        spec = ANY_SHAPE.at(Shape(1, 1024, 1024, 1024, *layouts))
        if knobs is None:
            cases.append(Case(spec, next(iter(ranked_configs(spec, device, "mma"))), device))
        elif way.startswith("direct"):
            cases.append(direct_case(spec, device, **knobs))
        else:
            cases.append(wgmma_case(spec, device, split_k=0, promote_every=4, **knobs))
    libraries = build_cases(cases, tmp_path_factory.mktemp("exact"))
    return {way: Launcher(case.spec.kernel(""), path) for way, case, path in zip(WAYS, cases, libraries, strict=True)}


@pytest.fixture(params=WAYS)
def multiply(request, kernels):
    def multiply(a, b):
        c = a.new_full((len(a), b.shape[1]), torch.nan)
        kernels[request.param](a, b, c)
        return c

    torch.manual_seed(0)
    return multiply


def one_hot(lines, k):
    return torch.zeros(lines, k, device="cuda").scatter_(1, torch.randint(k, (lines, 1), device="cuda"), 1.0)


def integers(most, rows, columns, share=1.0):
    drawn = torch.randint(-most, most + 1, (rows, columns), device="cuda")
    return drawn * (torch.rand(rows, columns, device="cuda") < share).float()


@pytest.mark.parametrize(("m", "n", "k"), SIZES)
def test_one_hot_lines_move_every_bit(multiply, m, n, k):
    a, b = torch.randn(m, k, device="cuda"), torch.randn(k, n, device="cuda")
    for left, right in [(one_hot(m, k), b), (a, -0.25 * one_hot(n, k).T), (a, torch.eye(k, n, device="cuda"))]:
        assert torch.equal(multiply(left, right), left @ right)
    a[5] = one_hot(1, k)
    assert torch.equal(multiply(a, b)[5], a[5] @ b)


@pytest.mark.parametrize(("m", "n", "k"), SIZES)
@pytest.mark.parametrize(("most_a", "most_b"), [(4095, 4095), (1 << 24, 1), (3, 1 << 22), (2048, 2048), (30, 30)])
def test_integers_are_exact_below_two_to_the_24(multiply, m, n, k, most_a, most_b):
    a, b = integers(most_a, m, k, (2 << 24) / (most_a * most_b * k)), integers(most_b, k, n)
    fits = a.double().abs() @ b.double().abs() < 1 << 24
    assert fits.float().mean() > 0.3
    assert torch.equal(multiply(a, b)[fits].double(), (a.double() @ b.double())[fits])


def test_the_bits_stay_while_other_kernels_hold_multiprocessors(multiply):
    a, b = torch.randn(3000, 2000, device="cuda"), torch.randn(2000, 2900, device="cuda")
    alone = multiply(a, b)
    torch.cuda.synchronize()
    for _ in range(7):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
    assert torch.equal(multiply(a, b), alone)
