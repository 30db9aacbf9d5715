"""A generated module under torch.compile, torch.export and the other tracers."""

import io
import shutil

import pytest
import torch
from module_support import (
    EACH_ONCE,
    K,
    M,
    N,
    assert_close,
    assert_product,
    check_with_gradients,
    exact,
    expects_general,
    folder_of,
    import_anew,
    normal,
    operands,
    ragged,
)
from torch import func

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture
def module(make_module, device):
    """With B transposed, grad_b has other strides than the rest, which the tracers must be told."""
    torch.compiler.reset()
    return ragged(make_module, device, transpose_b=True)


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_compile_forward_and_backward(module, device, backend, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model = compiled(module.ModelNew(), backend)
    a, b = normal(device, (M, K), (N, K))
    check_with_gradients(lambda a, b: model(a, b.T), a, b.T)
    assert module.launches == EACH_ONCE


def test_compile_computes_only_needed_gradients(module, device):
    a, b = operands(device)
    compiled(module.matmul)(a, b.requires_grad_()).sum().backward()
    assert_product(b.grad, a.T, a.new_ones(M, N))
    assert module.launches == {"forward": 1, "grad_b": 1}


def test_compile_in_inference_mode(module, device):
    with torch.inference_mode():
        a, b = operands(device)
        assert_product(compiled(module.matmul)(a, b), a, b)
    assert module.launches == {"forward": 1}


@expects_general
def test_one_dynamic_graph_serves_both_kernels(module, device):
    matmul = compiled(module.matmul, dynamic=True)
    check_with_gradients(matmul, *normal(device, (7, 29, K), (K, N)))
    with torch.compiler.set_stance("fail_on_recompile"):
        check_with_gradients(matmul, *normal(device, (3, 5, 11), (11, 13)))
    assert module.launches == EACH_ONCE | {"general": 3}


@expects_general
@pytest.mark.parametrize("shapes", [((2, 1, 5, 7), (3, 7, 4)), ((7,), (3, 7, 4)), ((7,), (7,)), ((5, 0), (0, 4))])
def test_compile_any_rank(module, device, shapes):
    check_with_gradients(compiled(module.matmul), *normal(device, *shapes))
    assert set(module.launches) == {"general"}


@pytest.mark.filterwarnings("ignore:autocast asks")
def test_compile_under_autocast(module, device):
    a, b = operands(device, grad=True)
    with torch.autocast(device, torch.bfloat16):
        c = compiled(module.matmul)(a, b)
    c.sum().backward()
    assert c.dtype is torch.bfloat16
    assert_product(c, a.bfloat16(), b.bfloat16())
    assert_product(a.grad, torch.ones_like(c), b.bfloat16().T, torch.bfloat16)
    assert module.launches == EACH_ONCE


TRANSFORMS = {
    "jvp": lambda f, a, b: func.jvp(f, (a, b), (a.flip(0), b.flip(0)))[1],
    "grad": lambda f, a, b: func.grad(lambda a: f(a, b).square().sum())(a),
    "vmap": lambda f, a, b: func.vmap(f, (0, None))(a, b),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_inside_compile(module, device, name):
    transform, (a, b) = TRANSFORMS[name], operands(device)
    assert_close([compiled(transform)(module.matmul, a, b)], [transform(torch.matmul, *exact(a, b))])
    assert module.launches
    assert "general" not in module.launches


@pytest.mark.parametrize(("role", "m", "n", "k"), [("forward", M, N, K), ("grad_a", M, K, N), ("grad_b", K, N, M)])
def test_opcheck(module, device, role, m, n, k):
    a, b = normal(device, (m, k), (k, n), grad=True)
    assert set(torch.library.opcheck(module._product.operator, (a, b, role)).values()) == {"SUCCESS"}
    assert set(module.launches) == set(EACH_ONCE)


def test_opcheck_of_the_recorded_operator(module, device):
    results = torch.library.opcheck(module._product.entry, (*operands(device, grad=True), "forward"))
    assert set(results.values()) == {"SUCCESS"}
    assert set(module.launches) == set(EACH_ONCE)


@pytest.mark.parametrize("name", ["operator", "entry"])
def test_operators_check_their_own_operands(module, device, name):
    operator, (a, b) = getattr(module._product, name), operands(device)
    for x, y in [(a, b[1:]), (a, b[:, 0]), (a[None], b), (a, b.half()), (a.double(), b.double())]:
        with pytest.raises((TypeError, ValueError), match="expected"):
            operator(x, y, "forward")
    assert not module.launches


@expects_general
@pytest.mark.parametrize("strict", [False, True])
def test_export_save_and_load(module, device, strict):
    a, b = normal(device, (M, K), (N, K))
    program = torch.export.export(
        module.ModelNew(), (a, b), dynamic_shapes=({0: torch.export.Dim("m")}, None), strict=strict
    )
    assert not module.launches
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    model = torch.export.load(file).module()
    check_with_gradients(lambda a, b: model(a, b.T), a, b.T)
    assert_product(model(a[:9], b), a[:9], b.T)
    assert module.launches == EACH_ONCE | {"general": 1}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_computes_afresh(module, device):
    traced = torch.jit.trace(module.matmul, tuple(operands(device)), check_trace=False)
    a, b = operands(device, seed=1)
    assert_product(traced(a, b), a, b)
    assert module.launches == {"forward": 2}


def test_copies_work_side_by_side_in_one_graph(module, device, tmp_path):
    first, second = (import_anew(shutil.copytree(folder_of(module), tmp_path / name)) for name in ("first", "second"))
    one, other = first.matmul, second.matmul

    def mean(a, b):
        return (one(a, b) + other(a, b)) / 2

    check_with_gradients(mean, *operands(device))
    check_with_gradients(compiled(mean), *operands(device))
    assert first.launches == second.launches == dict.fromkeys(EACH_ONCE, 2)
    assert not module.launches
