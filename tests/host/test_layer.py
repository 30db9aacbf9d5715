"""Modules tuned with --bias and --activation."""

import copy
import functools
import pickle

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
    forcing_repair,
    normal,
    ragged,
)
from torch import func
from torch.nn import functional

import gemmsmith
from gemmsmith.fusing.problem_file import read_problem_file
from gemmsmith.ops.matmul import epilogue
from problem_files import assert_alike, both, write
from support import emit

ACTIVATIONS = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu-tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}
assert set(ACTIVATIONS) == {None, *epilogue.ACTIVATIONS}, "every activation needs torch's own function here"
# What differs between activations here is Python. Two of them cover the ways through a GPU's epilogue.
CASES = [("cpu", name) for name in ACTIVATIONS] + [("cuda", "gelu"), ("cuda", "relu")]
every_activation = pytest.mark.parametrize(("where", "activation"), CASES)


def layer_module(make_module, device, activation):
    """relu's is tuned for a weight stored as (K, N), and the others for torch's own layout."""
    return ragged(make_module, device, transpose_b=activation != "relu", bias=True, activation=activation)


@pytest.fixture
def module(make_module, device):
    return layer_module(make_module, device, "gelu")


def torch_layer(activation):
    return lambda x, weight, bias=None: ACTIVATIONS[activation](functional.linear(x, weight, bias))


def inputs(device, rows=(M,), grad=True):
    """Sums of about 1, where the activations bend. All are exact in float32, so relu's kink is not in doubt."""
    x, weight, bias = normal(device, (*rows, K), (N, K), (N,))
    return [y.requires_grad_(grad) for y in ((x * 8).round() / 8, (weight * 8).round() / 128, (bias * 8).round() / 8)]


def with_gradients(layer, *tensors):
    y = layer(*tensors)
    grad = normal(y.device, y.shape, seed=3)[0].to(y.dtype)
    return y, *torch.autograd.grad(y, [x for x in tensors if x.requires_grad], grad)


def check(layer, activation, *tensors):
    assert_close(with_gradients(layer, *tensors), with_gradients(torch_layer(activation), *exact(*tensors)))


@every_activation
def test_values_and_gradients(make_module, where, activation):
    module = layer_module(make_module, where, activation)
    x, weight, bias = inputs(where, (7, 29))
    check(module.linear, activation, x, weight, bias)
    check(module.linear, activation, x, weight)
    assert torch.equal(module.linear(x, weight, bias), torch.no_grad()(module.linear)(x, weight, bias))
    assert module.launches == {"forward": 4, "grad_a": 2, "grad_b": 2}


@expects_general
@every_activation
def test_other_sizes_are_fused_too(make_module, where, activation):
    module = layer_module(make_module, where, activation)
    check(module.linear, activation, *inputs(where, (5,)))
    check(module.linear, activation, *inputs(where, ()))
    assert module.launches == {"general": 6}


@every_activation
def test_double_backward(make_module, where, activation):
    def penalty_gradients(layer, *tensors):
        first = torch.autograd.grad(layer(*tensors).square().sum(), tensors, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), tensors)

    module, tensors = layer_module(make_module, where, activation), inputs(where)
    assert_close(
        penalty_gradients(module.linear, *tensors), penalty_gradients(torch_layer(activation), *exact(*tensors))
    )
    assert module.launches == dict.fromkeys(EACH_ONCE, 3)


@every_activation
def test_linear_has_torchs_parameters(make_module, where, activation):
    module = layer_module(make_module, where, activation)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        ours = module.Linear().to(where)
        torch.default_generator.manual_seed(0)
        torch.testing.assert_close(ours.state_dict(), torch.nn.Linear(K, N).to(where).state_dict(), rtol=0, atol=0)
    x, weight, bias = inputs(where, grad=False)
    ours.load_state_dict({"weight": weight, "bias": bias})
    torch.nn.Linear(K, N).load_state_dict(ours.state_dict())
    for layer in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        with torch.autograd.profiler.profile() as profile:
            y = layer(x)
        assert_close([y], [torch_layer(activation)(*exact(x, weight, bias))])
        names = {event.name for event in profile.function_events}
        assert not names & {"aten::add", "aten::gelu"}
        assert ("aten::copy_" in names) == (activation == "relu")  # whose kernels want the weight transposed
    assert module.launches == {"forward": 3}


def test_one_line_of_the_table_makes_an_activation(tmp_path, monkeypatch):
    leaky = epilogue.ActivationSource("leaky_relu", "x > 0.f ? x : 0.25f * x", {"negative_slope": 0.25})
    monkeypatch.setitem(epilogue.ACTIVATIONS, "leaky", leaky)
    monkeypatch.setitem(ACTIVATIONS, "leaky", torch.nn.LeakyReLU(0.25))
    problem, reference, model_new = both(write(tmp_path, "F.leaky_relu(A @ B, 0.25)"))
    assert problem.activation == "leaky"
    assert_alike(reference, model_new)
    other, _ = read_problem_file(write(tmp_path, "F.leaky_relu(A @ B, 0.5)"))
    assert other.activation is None and "0.5" in str(other.chain.written.steps[0])

    module = gemmsmith.load(emit(tmp_path, f"{M}x{K}", f"{K}x{N}", backward=False, bias=True, activation="leaky"))
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="--no-backward"):
        for layer in (module.linear, torch.compile(module.linear, fullgraph=True, backend="aot_eager")):
            check(layer, "leaky", *inputs("cpu", (7, 29)))


def test_model_is_the_layer_and_matmul_is_not(module, device):
    x, weight, bias = inputs(device)
    check(module.ModelNew(), "gelu", x, weight, bias)
    check_with_gradients(module.matmul, x, weight.T)
    assert module.launches == dict.fromkeys(EACH_ONCE, 2)


def test_repaired_sums_are_activated_once(module, device):
    x, weight, bias = inputs(device)
    x, b = forcing_repair(x, weight.T)
    check(module.linear, "gelu", x, b.T, bias)
    assert module.launches == {"forward": 1}


def test_a_bias_in_any_layout(module, device):
    x, weight, bias = inputs(device)
    wide = torch.cat([bias, bias, bias]).detach()
    for view in (wide[1 : N + 1], wide[::3], wide[:1].expand(N)):
        check(module.linear, "gelu", x, weight, view.requires_grad_())
    assert module.launches == dict.fromkeys(EACH_ONCE, 3)


def test_empty_sums_leave_the_bias(module, device):
    x, weight, bias = normal(device, (4, 0), (3, 0), (3,))
    check(module.linear, "gelu", x, weight, bias.requires_grad_())
    assert module.linear(*inputs(device, (0,))).shape == (0, N)
    assert module.launches == {"general": 1}


@pytest.mark.parametrize(("index", "roles"), [(0, ["grad_a"]), (1, ["grad_b"]), (2, [])], ids=["x", "weight", "bias"])
def test_only_what_is_needed_is_saved_and_computed(module, device, index, roles):
    tensors, saved = inputs(device, grad=False), []
    tensors[index].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        got = with_gradients(module.linear, *tensors)
    assert_close(got, with_gradients(torch_layer("gelu"), *exact(*tensors)))
    assert saved == [(K, N)] * (index == 0) + [(M, K)] * (index == 1) + [(M, N)]

    tensors = inputs(device)
    torch.autograd.grad(module.linear(*tensors).sum(), tensors[index])
    assert module.launches == {"forward": 2} | dict.fromkeys(roles, 2)


def test_wrong_operands_are_refused(module, device):
    x, weight, bias = inputs(device)
    for operands, message in [
        ((x, weight, bias[1:]), f"expected a bias of {N}"),
        ((x, weight, bias[None]), f"expected a bias of {N}"),
        ((x, weight, bias.double()), "expected torch.float32 tensors"),
        ((x, weight, 1.0), "expected tensors"),
        ((x, weight[0], bias), "expected a weight of"),
        ((x[:, 1:], weight, bias), "inner sizes differ"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            module.linear(*operands)
    assert not module.launches


@pytest.mark.filterwarnings("ignore:autocast asks")
def test_autocast(make_module, device):
    module = layer_module(make_module, device, "relu")
    x, weight, bias = inputs(device)  # exact in bfloat16 too
    with torch.autocast(device, torch.bfloat16):
        y = module.linear(x, weight, bias)
    y.sum().backward()
    assert y.dtype is torch.bfloat16
    assert torch.equal(y, torch_layer("relu")(*exact(x, weight, bias)).bfloat16())
    assert_product(x.grad, y > 0, weight, torch.bfloat16)
    assert torch.equal(bias.grad, (y > 0).sum(0).bfloat16().float())
    assert module.launches == EACH_ONCE


@pytest.mark.parametrize("count", [2, 3], ids=["no_bias", "bias"])
def test_compile(module, device, count):
    torch.compiler.reset()
    layer = torch.compile(module.linear, fullgraph=True, backend="aot_eager")
    tensors = inputs(device, (7, 29))[:count]
    check(layer, "gelu", *tensors)
    with torch.no_grad():
        assert_close([layer(*tensors)], [torch_layer("gelu")(*exact(*tensors))])
    assert module.launches == EACH_ONCE | {"forward": 2}


@pytest.mark.parametrize("keep", [True, False])
def test_opcheck(module, device, keep):
    x, weight, bias = inputs(device)
    results = torch.library.opcheck(module._layer.operator, (x, weight.T.detach().requires_grad_(), bias, keep, None))
    assert set(results.values()) == {"SUCCESS"}
    assert set(module.launches) == set(EACH_ONCE)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_graph_exported_for_inference_can_be_trained(module, device):
    program = torch.export.export(module.ModelNew(), tuple(inputs(device, grad=False)))
    check(program.module(), "gelu", *inputs(device))
    assert module.launches == EACH_ONCE
    module.launches.clear()
    check(program.run_decompositions().module(), "gelu", *inputs(device))
    assert module.launches == EACH_ONCE | {"forward": 2}  # it kept no sums, so backward works them out again


TRANSFORMS = {
    "grad": lambda f, *tensors: func.grad(lambda *xs: f(*xs).square().sum(), (0, 1, 2))(*tensors),
    "jvp": lambda f, *tensors: func.jvp(f, tensors, tuple(x.flip(0) for x in tensors)),
    "vmap": lambda f, x, weight, bias: [
        func.vmap(f, (0, None, 0))(torch.stack([x, -x]), weight, torch.stack([bias, -bias]))
    ],
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(module, device, name, compiled):
    torch.compiler.reset()
    transform, tensors = TRANSFORMS[name], inputs(device, grad=False)
    ours = torch.compile(transform, fullgraph=True, backend="aot_eager") if compiled else transform
    assert_close(ours(module.linear, *tensors), transform(torch_layer("gelu"), *exact(*tensors)))
    assert module.launches
    assert "general" not in module.launches
