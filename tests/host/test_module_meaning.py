"""A generated module can stand wherever torch's own product or layer stood."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from module_support import K, M, N, assert_close, check_with_gradients, exact, expects_general, normal, ragged
from torch import func
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, parametrizations, prune, vector_to_parameters
from torch.utils.flop_counter import FlopCounterMode

import gemmsmith
from gemmsmith.fusing.problem_file import read_problem_file
from gemmsmith.tuning import tuner
from gemmsmith.tuning.request import Request
from support import arch_of

pytestmark = expects_general


@pytest.fixture
def module(make_module, device):
    """Tuned for a weight stored as (K, N), which is not torch's layout."""
    return ragged(make_module, device, transpose_b=False, bias=True, activation="relu")


@pytest.fixture
def smooth(make_module, device):
    return ragged(make_module, device, transpose_b=True, bias=True, activation="gelu")


def gelu_layer(x, weight, bias):
    return functional.gelu(functional.linear(x, weight, bias))


@pytest.mark.parametrize("ranks", list(itertools.product(range(1, 6), repeat=2)), ids=str)
@settings(max_examples=8)
@given(data=st.data())
def test_every_pair_of_ranks(make_module, device, ranks, data):
    m, n, k = (data.draw(st.sampled_from([5, 1, 8])) for _ in range(3))
    shapes = [
        (*(data.draw(st.sampled_from([size, 1])) for size in (2, 3, 4)[5 - rank :]), *matrix) if rank > 1 else (k,)
        for rank, matrix in zip(ranks, [(m, k), (k, n)], strict=True)
    ]
    matmul, (a, b) = ragged(make_module, device).matmul, normal(device, *shapes)
    check_with_gradients(matmul, a, b)
    assert matmul(a, b).is_contiguous() and not matmul(a, b)._is_view()


def along_itself(f):
    return lambda x: func.jvp(f, (x,), (x.flip(0),))[1]


def over_two(f):
    return lambda x: func.vmap(f)(torch.stack([x, -x]))


NESTINGS = {"jacfwd": func.jacfwd, "jacrev": func.jacrev, "jvp": along_itself, "vmap": over_two}
ORDERS = [*itertools.product(NESTINGS, repeat=2), *itertools.product(["jvp", "jacrev"], repeat=3)]


@pytest.mark.parametrize("order", [*ORDERS, ("jvp", "vmap", "jvp"), ("jacfwd",) * 3], ids="_".join)
def test_nested_derivatives(smooth, device, order):
    def derivative(matmul, linear, x):
        def f(x):
            return linear(matmul(x, x.sin())[None], x.cos(), x[0])

        for name in order:
            f = NESTINGS[name](f)
        return f(x)

    (x,) = normal(device, (2, 2))
    assert_close([derivative(smooth.matmul, smooth.linear, x)], [derivative(torch.matmul, gelu_layer, *exact(x))])


def test_forward_mode_through_an_eager_backward(smooth, device):
    def tangents(linear, *tensors):
        y = linear(*tensors)
        with forward_ad.dual_level():
            grads = torch.autograd.grad(y, tensors, forward_ad.make_dual(y.detach(), y.detach().cos()))
            return [forward_ad.unpack_dual(grad).tangent for grad in grads]

    tensors = normal(device, (2, 3, 4), (5, 4), (5,), grad=True)
    assert_close(tangents(smooth.linear, *tensors), tangents(gelu_layer, *exact(*tensors)))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_dual_tensors_inside_compile(smooth, device, backend):
    def tangents(matmul, linear, x):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, x.cos())
            return [forward_ad.unpack_dual(y).tangent for y in (matmul(dual, dual), linear(x, x, dual[0]))]

    torch.compiler.reset()
    (x,) = normal(device, (4, 4))
    gots = torch.compile(tangents, backend=backend, fullgraph=True)(smooth.matmul, smooth.linear, x)
    assert_close(gots, tangents(torch.matmul, gelu_layer, *exact(x)))


@pytest.mark.parametrize("name", ["matmul", "linear"])
def test_a_traced_graph_refuses_forward_mode(smooth, device, name):
    a, b = normal(device, (4, 4), (4, 4))
    graph = make_fx(lambda a, b: getattr(smooth, name)(a, b))(a, b)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        func.jvp(graph, (a, b), (b, a))


@pytest.mark.parametrize("rows", [(), (3,), (2, 3)], ids=str)
@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_vectorized_jacobians_and_hessians(smooth, device, rows, strategy):
    def derivatives(linear, *tensors):
        second = hessian(lambda *xs: linear(*xs).sum(), tensors, vectorize=True, outer_jacobian_strategy=strategy)
        first = jacobian(linear, tensors, strategy == "reverse-mode", vectorize=True, strategy=strategy)
        return [*first, *jacobian(linear, tensors, vectorize=True, strategy=strategy), *itertools.chain(*second)]

    tensors = normal(device, (*rows, 4), (5, 4), (5,))
    assert_close(derivatives(smooth.linear, *tensors), derivatives(gelu_layer, *exact(*tensors)))


@pytest.mark.parametrize("name", ["matmul", "linear"])
@pytest.mark.parametrize("rows", [(), (3,), (2, 3)], ids=str)
def test_the_result_is_no_view(module, device, name, rows):
    product, (x, weight, bias) = getattr(module, name), normal(device, (*rows, 4), (4, 4), (4,), grad=True)
    with torch.no_grad():
        c = product(x, weight)
    want = c + bias
    c += bias
    assert torch.equal(c, want) and c.requires_grad
    assert not product(x, weight).detach_().requires_grad

    class Own(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: product(x, weight))
        backward = staticmethod(lambda ctx, grad: grad)

    Own.apply(x).relu_().sum().backward()
    assert torch.equal(x.grad, (product(x, weight) > 0).float())


@pytest.mark.parametrize("mode", [torch.enable_grad, lambda: FlopCounterMode(display=False)], ids=["eager", "traced"])
def test_a_change_to_relus_result_is_noticed(module, device, mode):
    with mode():
        y = module.linear(*normal(device, (2, 3, 4), (5, 4), grad=True))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.neg_().sum().backward()


@pytest.mark.parametrize("sizes", [(M, N, K), (3, 4, 5)], ids=["tuned", "other"])
@pytest.mark.parametrize("transposes", list(itertools.product([False, True], repeat=2)), ids=str)
def test_gradients_have_their_operands_layouts(module, smooth, device, sizes, transposes):
    m, n, k = sizes
    a, b = (
        x.T.contiguous().T.requires_grad_() if transposed else x.requires_grad_()
        for x, transposed in zip(normal(device, (m, k), (k, n)), transposes, strict=True)
    )
    for product in (module.matmul, smooth.matmul):
        assert [x.stride() for x in torch.autograd.grad(product(a, b).sum(), (a, b))] == [a.stride(), b.stride()]


def test_linear_works_with_torchs_tools_for_parameters(module, device):
    layer, (x,) = module.Linear(device=device), normal(device, (M, K))
    vector_to_parameters(parameters_to_vector(layer.parameters()) / 2, layer.parameters())
    assert parameters_to_vector(torch.autograd.grad(layer(x).sum(), layer.parameters())).shape == (N * K + N,)

    def loss():
        optimizer.zero_grad()
        (value := layer(x).square().mean()).backward()
        return value

    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=3)
    assert optimizer.step(loss) > loss()
    prune.l1_unstructured(layer, "weight", 0.5)
    assert (layer.weight == 0).sum() == N * K // 2
    assert_close([layer(x)], [functional.linear(*exact(x, layer.weight, layer.bias)).relu()])
    assert "general" not in module.launches


def test_only_a_layer_that_is_linear_passes_for_torchs(make_module, module, device):
    """Adapters such as LoRA find their layers by class or by its name, and add to their results."""
    assert isinstance(
        ragged(make_module, device, transpose_b=True, bias=True, activation=None).Linear(), torch.nn.Linear
    )
    assert not isinstance(module.Linear(), torch.nn.Linear)
    assert repr(module.Linear(3, 4, False)) == "LinearRelu(in_features=3, out_features=4, bias=False)"
    layer = torch.nn.utils.skip_init(module.Linear, 16, 4)
    layer.reset_parameters()
    assert 0 < layer.weight.abs().max() <= 1 / 4


class Adapted(torch.nn.Module):
    """Like LoRA's wrapper, it shows the weights of the layer inside."""

    def __init__(self, base):
        super().__init__()
        self.weight, self.bias = base.weight, base.bias


@pytest.mark.parametrize("layer", ["torch.nn.Linear(4, 5)", "torch.nn.Sequential(torch.nn.Linear(4, 5))"])
def test_a_models_layer_is_not_wrapped_in_silence(tmp_path, device, layer):
    (tmp_path / "problem.py").write_text(
        "import torch\nclass Model(torch.nn.Module):\n"
        f"    def __init__(self):\n        super().__init__()\n        self.fc = {layer}\n"
        "    def forward(self, x):\n        return self.fc(x)\n"
        "def get_inputs():\n    return [torch.rand(3, 4)]\ndef get_init_inputs():\n    return []\n"
    )
    problem, model = read_problem_file(tmp_path / "problem.py")
    module = gemmsmith.load(tuner.emit(Request(problem, "product", tmp_path, model=model), arch_of(device)))
    path, x = "fc.0" if "Sequential" in layer else "fc", torch.empty(3, 4, device="meta")
    wrapped, pruned, parametrized = (module.ModelNew() for _ in range(3))
    wrapped.set_submodule(path, Adapted(wrapped.get_submodule(path)))
    prune.identity(pruned.get_submodule(path), "weight")
    parametrizations.weight_norm(parametrized.get_submodule(path))  # which computes the weight when it is read
    assert parametrized.to("meta")(x).shape == (3, 5)
    for changed, cause in [(wrapped, "fc.*=Linear, and it is now Adapted"), (pruned, "fc.* Linear with 1 hook")]:
        with pytest.raises(TypeError, match=cause):
            changed(x)


@pytest.mark.parametrize("meta", [False, True], ids=["real", "meta"])
@pytest.mark.parametrize("rows", [(M,), (2, 3), ()], ids=str)
def test_flops_are_counted_as_torchs(smooth, device, rows, meta):
    tensors = normal("meta" if meta else device, (*rows, K), (N, K), (N,), grad=True)
    for product in (smooth.linear, lambda x, weight, bias: smooth.matmul(x, weight.T) + bias):
        with FlopCounterMode(display=False) as counter:
            product(*tensors).sum().backward()
        assert counter.get_total_flops() == 3 * 2 * math.prod(rows) * N * K


def test_meta_tensors_give_shapes_and_run_nothing(smooth):
    x, weight = normal("meta", (7, 29, K), (N, K), grad=True)
    layer = smooth.Linear(device="meta")
    for y in (smooth.matmul(x, weight.T), layer(x), smooth.ModelNew()(x, weight, layer.bias)):
        assert (y.shape, y.device.type) == ((7, 29, N), "meta")
        assert torch.autograd.grad(y.sum(), x)[0].shape == x.shape
    assert (smooth.which(x, weight.T), smooth.which(x[0], weight.T), smooth.launches) == ("tuned", "general", {})


def test_a_layer_of_two_vectors_gives_a_scalar(smooth, device):
    a, b, bias = normal(device, (4,), (4,), (1,), grad=True)
    with FlopCounterMode(display=False):
        y = smooth._layer.apply(a, b, bias)
        grads = torch.autograd.grad(y, (a, b, bias))
    a, b, bias = exact(a, b, bias)
    want = functional.gelu(a @ b + bias[0])
    assert_close([y, *grads], [want, *torch.autograd.grad(want, (a, b, bias))])
