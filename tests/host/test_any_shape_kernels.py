"""Kernels that take their sizes and strides at run time are right on both sides of each choice that they make."""

import pytest
import torch

from cases import Case, build_cases
from gemmsmith.ops.matmul.checks import coverage
from gemmsmith.ops.matmul.checks.harness import Harness
from gemmsmith.ops.matmul.epilogue import Epilogue
from gemmsmith.ops.matmul.families import FAMILIES
from gemmsmith.ops.matmul.runtime.kernel import Launcher
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.targets import probe

# By name: the dtype, the family and its knobs, and whether A and B are transposed.
KERNELS = {
    "cpu": ("float32", "cpu", {}, False, True),
    "packed": ("float32", "wgmma", {}, False, False),
    "packed_overlapped": ("float32", "wgmma", {"overlap": 1, "cluster": 1}, True, True),
    "split_a": ("float32", "wgmma", {"register_split": 1}, False, True),
    "split_a_across": ("float32", "wgmma", {"register_split": 1, "block_m": 64, "block_n": 32}, True, False),
    "split_b": ("float32", "wgmma", {"register_split": 1, "swap_ab": 1, "block_m": 64, "block_n": 64}, True, True),
    "split_b_across": ("float32", "wgmma", {"register_split": 1, "swap_ab": 1, "cluster": 1}, False, False),
    "in_bulk": ("float32", "wgmma", {"register_split": 1, "stages": 5, "stream_k": 1}, False, True),
    "unpacked": ("float32", "wgmma", {"stage_split": 1, "stages": 5}, True, False),
    "unpacked_swapped": ("float32", "wgmma", {"stage_split": 1, "swap_ab": 1, "block_n": 96}, False, True),
    "streamed": ("float32", "wgmma", {"stream_k": 1}, False, True),
    "streamed_split": ("float32", "wgmma", {"stream_k": 1, "register_split": 1, "cluster": 1}, False, False),
    "direct": ("float32", "direct", {"cluster": 0}, False, True),
    "direct_across": ("float32", "direct", {"cluster": 0, "block_n": 96}, True, False),
    "direct_small": ("float32", "direct", {"cluster": 0, "block_m": 64, "block_n": 64, "stages": 3}, False, False),
    "wgmma_bfloat16": ("bfloat16", "wgmma", {"promote_every": 0}, True, True),
    "mma": ("float32", "mma", {"promote_steps": 1}, True, False),
    "mma_float16": ("float16", "mma", {}, False, False),
    "simt": ("float32", "simt", {"thread_m": 4, "thread_n": 4, "block_n": 64}, True, False),
    "few_dots": ("float32", "dots", {}, False, True),
    "few_dots_across": ("float32", "dots", {}, True, False),
    "few_dots_bfloat16": ("bfloat16", "dots", {}, False, False),
    "few_rows": ("float32", "gemv", {"few": 4}, False, False),
    "few_columns": ("float32", "gemv", {"few": 2, "thread_lines": 2, "swap_ab": 1}, False, True),
}
TARGETS = [("cpu" if name == "cpu" else "cuda", name) for name in KERNELS]
# Promotion changes at 384 and 1536. Near 1900 and 16384 a single chain's drift on constant inputs cancels by chance.
INNER_SIZES = (136, 383, 384, 1535, 1536, 1900, 16384)
# A slice of each length for which packing has another kernel, with so many tiles that k is not split.
LONG_SLICES = (4100, 8200, 32800)
THIN = (Shape(3001, 3, 1, 84), Shape(1, 1, 16, 300_001), Shape(137, 1, 13, 640), Shape(1, 5003, 2, 777))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    def build(target):
        where, cases = probe.resolve(target), {}
        device = probe.describe(where)
        for name, (dtype, family, knobs, *layouts) in KERNELS.items():
            spec = KernelSpec.for_any_shape(dtype, "full", Epilogue(bias=True)).at(Shape(1, 1, 1, 1, *layouts))
            if FAMILIES[family].suits(spec, device):
                config = FAMILIES[family](**knobs, **({} if family == "cpu" else {"split_k": 0}))
                assert list(config.violations(spec, device)) == []
                cases[name] = Case(spec, config, device)
        libraries = build_cases(list(cases.values()), tmp_path_factory.mktemp("any_shape"))
        return {
            name: (case.spec, library, where) for (name, case), library in zip(cases.items(), libraries, strict=True)
        }

    known = {}

    def kernel(target, name):
        known[target] = known.get(target) or build(target)
        return known[target].get(name) or pytest.skip(f"{name} does not run here")

    return kernel


def laid_out(spec, shape):
    return shape._replace(transpose_a=spec.a.transposed, transpose_b=spec.b.transposed)


@pytest.mark.parametrize(("target", "name"), TARGETS)
def test_ragged_batched_and_padded_calls(built, target, name):
    spec, library, where = built(target, name)
    calls = [*coverage.ANY_SHAPES, *((Shape(1, 70, 44, k), 0) for k in INNER_SIZES)]
    calls += [(shape, 0) for shape in THIN] if target == "cuda" else []
    if target == "cuda" and not name.startswith("few"):
        calls += [(Shape(1, 2048, 2047 + k % 3, k), 0) for k in LONG_SLICES]
    for shape, padding in calls:
        coverage.check_at(spec, laid_out(spec, shape), library, 0, where, padding)


@pytest.mark.parametrize(("target", "name"), TARGETS)
def test_the_whole_contract(built, target, name):
    spec, library, where = built(target, name)
    assert Harness(spec.at(laid_out(spec, Shape(1, 301, 259, 1101))), 0, where).judge(library).failures == []


@pytest.mark.parametrize(("target", "name"), TARGETS)
@pytest.mark.parametrize("size", [(1, 1), (77, 300), (3, 130, 64), (515, 1030)])
def test_a_matrix_times_its_own_transpose_is_exactly_symmetric(built, target, name, size):
    spec, library, where = built(target, name)
    x = torch.randn(size, generator=torch.Generator().manual_seed(0)).to(where, getattr(torch, spec.dtype))
    c = x.new_full((*size[:-1], size[-2]), torch.nan)
    Launcher(spec.kernel(""), library)(x, x.mT, c)
    assert torch.equal(c, c.mT)
    exact, scale = x.double() @ x.double().mT, x.double().abs() @ x.double().abs().mT
    assert ((c - exact).abs() <= max(32 * 2.0**-24, torch.finfo(c.dtype).eps) * scale).all()


@pytest.mark.parametrize(("target", "name"), [pair for pair in TARGETS if pair[1] in ("cpu", "packed", "split_a")])
def test_shifted_views_of_one_buffer_are_not_mirrored(built, target, name):
    spec, library, where = built(target, name)
    rows = torch.randn(65, 64, generator=torch.Generator().manual_seed(0)).to(where)
    for a, b in ((rows[:64], rows[1:].T), (rows[:64], rows[:64])):
        c = torch.empty_like(a)
        Launcher(spec.kernel(""), library)(a, b, c)
        torch.testing.assert_close(c, (a.double() @ b.double()).float(), atol=1e-4, rtol=0)
