"""Modules in mixed formats and in complex64, against torch in double precision."""

import functools
import itertools

import pytest
import torch
from module_support import EACH_ONCE, PATHS, UNIT, assert_sums, exact, normal, on_path
from torch.utils.flop_counter import FlopCounterMode

from gemmsmith.artifact.loading import import_apart
from gemmsmith.artifact.sources import folder_sources
from gemmsmith.ops.matmul.problem import Problem
from gemmsmith.ops.matmul.runtime.selector import Kernel, Shape
from gemmsmith.targets.device import nominal_device
from support import fresh

M, N, K = 72, 40, 56
F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
MIXED = {"weight": (F32, BF16, F32), "logits": (F16, F16, F32)}

pytestmark = pytest.mark.filterwarnings("ignore:.*general kernel")


@pytest.fixture(scope="module")
def untuned(tmp_path_factory):
    """A CPU has no winners in mixed formats, so these modules hold only the portable kernel."""

    @functools.cache
    def written(**kind):
        folder, problem = tmp_path_factory.mktemp("mixed"), Problem((M, K), (N, K), **kind)
        for name, text in folder_sources(problem, nominal_device("cpu"), {}, "test", None).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
        return import_apart(folder)

    return written


@pytest.fixture(params=PATHS)
def path(request):
    return request.param


@pytest.fixture(params=MIXED.values(), ids=MIXED)
def mixed(request, path, device, make_module, untuned):
    """The module of x @ weight.T + bias, and those three."""
    names = [str(dtype).removeprefix("torch.") for dtype in request.param]
    kind = dict(zip(("dtype", "dtype_b", "out_dtype"), names, strict=True), transpose_b=True, bias=True)
    module = fresh(untuned(**kind)) if device == "cpu" else make_module(device, f"{M}x{K}", f"{N}x{K}", **kind)
    given = zip(normal(device, (M, K), (N, K), (N,)), request.param, strict=True)
    with on_path(path, module):
        yield module, *(x.to(dtype).requires_grad_() for x, dtype in given)


def test_a_kernel_takes_its_own_formats_and_one_in_float32_all_real_ones():
    shape, triple = Shape(1, 8, 8, 8), ("float32", "bfloat16", "float32")
    kernels = Kernel(""), Kernel("", dtype_b="bfloat16", out_dtype="float32"), Kernel("", "complex64")
    asked = "float32", "bfloat16", triple, ("bfloat16", "float32", "float32"), "complex64"
    taken = [[one for one in asked if kernel.computes(shape, one)] for kernel in kernels]
    assert taken == [list(asked[:-1]), [triple], ["complex64"]]


def test_a_mixed_layer_and_its_gradients_are_rounded_once_each_to_its_own_dtype(mixed, device):
    module, *given = mixed
    y = module.linear(*given)
    grad = normal(device, y.shape, seed=1)[0]
    gots = [y, *torch.autograd.grad(y, given, grad)]
    assert [got.dtype for got in gots] == [F32, *(x.dtype for x in given)]
    assert module.launches == (EACH_ONCE if device == "cuda" else {"general": 3})

    def by_torch(grad, *inputs):
        return [y := torch.nn.functional.linear(*inputs), *torch.autograd.grad(y, inputs, grad)]

    wants, sizes = by_torch(*exact(grad, *given)), by_torch(*exact(grad.abs(), *(x.abs() for x in given)))
    for got, want, size in zip(gots, wants, sizes, strict=True):
        assert_sums(got, want, size, M)


def whole_numbers(*tensors):
    """Of -1, 0 and 1, so that even 16-bit sums are exact."""
    return [x.detach().trunc().clamp(-1, 1).requires_grad_() for x in tensors]


def second_order(function, a, b):
    c = function(a, b)
    grad = torch.eye(*c.shape, dtype=c.dtype, device=c.device).roll(3, 1).requires_grad_()
    first = torch.autograd.grad(c, (a, b), grad, create_graph=True)
    return torch.autograd.grad(first, (a, b, grad), (a.detach(), b.detach()))


def test_mixed_formats_hold_in_second_order_and_under_transforms(mixed):
    module, x, weight, _ = mixed
    a, b = whole_numbers(x, weight.T)
    gots, wants = second_order(module.matmul, a, b), second_order(torch.matmul, *exact(a, b))
    assert [got.dtype for got in gots] == [a.dtype, b.dtype, F32]
    assert all(map(torch.equal, (got.double() for got in gots), wants))
    want = a.float() @ b.float()
    torch.testing.assert_close(torch.func.jvp(module.matmul, (a, b), (a, b)), (want, 2 * want), rtol=0, atol=0)
    mapped = torch.vmap(module.matmul, (0, None))(torch.stack([a, -a]), b)
    torch.testing.assert_close(mapped, torch.stack([want, -want]), rtol=0, atol=0)


def test_traced_meta_and_empty_results_have_the_mixed_dtypes(mixed):
    module, x, weight, bias = mixed
    assert module.matmul(x.to("meta"), weight.T.to("meta")).dtype is module.matmul(x[:0], weight.T).dtype is F32
    compiled = torch.compile(module.linear, fullgraph=True, backend="aot_eager")
    results = [(y := f(x, weight, bias), *torch.autograd.grad(y.sum(), (x, weight))) for f in (compiled, module.linear)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_mixed_module_refuses_other_dtypes_unless_autocast_is_on(mixed, device):
    module, x, weight, bias = mixed
    with pytest.raises(TypeError, match=f"expected {x.dtype}, {weight.dtype} in that order, got .*, torch.float32"):
        module.matmul(x, weight.T.float())
    with pytest.raises(TypeError, match="in that order"):
        module._product.operator(x, weight.T.float(), "forward")
    with torch.autocast(device):
        y = module.linear(x.float(), weight.float(), bias)
    torch.testing.assert_close(y, module.linear(x, weight, bias), rtol=0, atol=0)
    assert [one.dtype for one in module.Linear().parameters()] == [weight.dtype, F32]


@pytest.fixture
def complex_module(path, device, make_module):
    with on_path(path, make_module(device, f"{K}x{K}", f"{K}x{K}", dtype="complex64", bias=True)) as module:
        yield module


def complex_normal(device, *shapes):
    return [torch.view_as_complex(x).requires_grad_() for x in normal(device, *((*shape, 2) for shape in shapes))]


def assert_complex(gots, wants):
    """Up to two products in a row, of at most 2 K real terms each."""
    for got, want in zip(gots, wants, strict=True):
        assert (got.dtype, got.shape) == (torch.complex64, want.shape)
        assert (got - want).abs().max() <= 2 * 32 * UNIT * want.abs().max()


def wide(*tensors):
    return [x.detach().to(torch.complex128).requires_grad_() for x in tensors]


def test_lazy_conjugates_and_their_gradients_match_torch(complex_module, device):
    views = [lambda x: x, torch.conj, lambda x: x.mT, lambda x: x.mH]
    given = complex_normal(device, (K, K), (K, K), (K,), (K, K))
    for left, right in itertools.product(views, views):

        def results(layer, a, b, bias, grad, left=left, right=right):
            c = layer(left(a), right(b), left(bias[:, None]).reshape(K))
            return c, *torch.autograd.grad(c, (a, b, bias), right(grad))

        assert_complex(results(complex_module.layer, *given), results(lambda a, b, c: a @ b + c, *wide(*given)))
    assert complex_module.launches == dict.fromkeys(EACH_ONCE, 16)


def test_a_conjugate_is_read_in_place_and_a_complex_gram_matrix_is_not_mirrored(complex_module, device):
    x = complex_normal(device, (K, K))[0].detach()
    assert_complex([complex_module.matmul(x, y) for y in (x.mT, x.mH)], [(z := wide(x)[0]) @ z.mT, z @ z.mH])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        complex_module.matmul(x.conj(), x.conj())
    assert "aten::copy_" not in {event.name for event in profile.events()}


@pytest.mark.parametrize("shapes", [((K, K), (K, K)), ((2, 5, 7), (7, 3))], ids=["tuned", "general"])
def test_complex_derivatives_of_every_kind_match_torch(complex_module, device, shapes):
    def derivatives(function, a, b, s, t):
        first = torch.autograd.grad(c := function(a, b), (a, b), c, create_graph=True)
        second = torch.autograd.grad(first, (a, b), (s, t))
        tangent = torch.func.jvp(function, (a, b.conj()), (s, t))[1]
        return *first, *second, tangent, torch.vmap(function, (0, None))(torch.stack([a, s]).conj(), b)

    given = complex_normal(device, *shapes, *shapes)
    assert_complex(derivatives(complex_module.matmul, *given), derivatives(torch.matmul, *wide(*given)))


def test_complex_products_are_compiled_counted_and_left_alone_by_autocast(complex_module, device):
    a, b, grad = complex_normal(device, (K, K), (K, K), (K, K))
    compiled = torch.compile(lambda a, b: complex_module.matmul(a, b.mH), fullgraph=True, backend="aot_eager")
    x, y, z = wide(a, b, grad)
    assert_complex(torch.autograd.grad(compiled(a, b), (a, b), grad), torch.autograd.grad(x @ y.mH, (x, y), z))
    with torch.autocast(device), FlopCounterMode(display=False) as counter:
        assert_complex([complex_module.matmul(a, b)], [x @ y])
        with pytest.raises(TypeError, match=r"expected torch\.complex64 tensors, got torch\.float32"):
            complex_module.matmul(a, b.real)
    assert counter.get_total_flops() == 2 * 2 * K**3  # ours and torch's
