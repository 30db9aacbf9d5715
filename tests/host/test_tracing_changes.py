"""A fused call computes what the original would compute now, or raises and names what changed."""

import copy
import enum
import functools
import random
import types
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode
from traced import assert_same, loaded

from gemmsmith.errors import InputError
from gemmsmith.fusing.functions import read_function

SOURCE = """
GAIN, TABLE = 2.0, {{"a": 3}}

def helper(y, k=2):
    return y * k

def closure():
    w, rate = torch.rand(4), 0.5
    def shift(y):
        return y + w * rate
    def rebind(*values):
        nonlocal w, rate
        w, rate = values[0], (*values, rate)[1]
    return shift, rebind

class Layer(nn.Module):
    power = 2

    def __init__(self):
        super().__init__()
        self.fc, self.bare, self.norm = nn.Linear(4, 4), nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4)
        self.stack = nn.ModuleList([nn.Linear(4, 4), nn.LeakyReLU(0.1)])
        self.temperature, self.act, self.gain, self.factors = 1.5, F.gelu, None, [2, 3]
        self.config, self.width = types.SimpleNamespace(flip=False), np.sqrt(5)
        self.shift, self.rebind = closure()
        self.register_buffer("count", torch.zeros(()))

    def extra(self, y):
        return y + 1

    def forward(self, x, other, mask, flag=False):
        y = self.fc(x)
        {}
        return y
"""
# A statement, and changes that it might not survive. `layer` and the arguments are theirs to change.
PARTS = {
    "y = y / self.temperature": ["layer.temperature = 0.1", "layer.temperature = nn.Parameter(torch.tensor(1.5))"],
    "y = self.act(y)": ["layer.act = F.relu", "layer.act = lambda y: y", "layer.act = nn.Tanh()"],
    "y = self.bare(y)": [
        "layer.bare.bias = nn.Parameter(torch.rand(4))",
        "layer.bare.weight = nn.Parameter(torch.rand(4, 4))",
        "layer.bare.register_forward_hook(lambda m, x, y: y * 2)",
        "layer.bare.register_full_backward_hook(lambda m, x, y: (x[0] * 2,))",
        "layer.bare = nn.Sequential(layer.bare, nn.Tanh())",
        "layer.bare.forward = torch.sin",
        "prune.random_unstructured(layer.bare, 'weight', 0.5)",
        "parametrizations.weight_norm(layer.bare)",
    ],
    "y = y if self.gain is None else y * self.gain": ["layer.gain = torch.rand(4)"],
    "y = y * getattr(self, 'late', 1)": ["layer.late = 3"],
    "for f in self.factors: y = y * f": ["layer.factors.append(4)", "layer.factors[0] = 5"],
    "for one in self.stack: y = one(y)": ["layer.stack.append(nn.Tanh())", "layer.stack[1].negative_slope = 0.5"],
    "y = -y if self.config.flip else y": ["layer.config.flip = True"],
    "y = y * self.width": ["layer.width = np.sqrt(7)"],
    "y = y ** self.power": ["Layer.power = 3", "layer.power = 3"],
    "y = self.extra(y)": ["Layer.extra = lambda self, y: y - 1", "layer.extra = torch.cos"],
    "y = self.shift(y)": ["layer.rebind(torch.rand(4))", "layer.rebind(torch.rand(4), 0.7)"],
    "y = helper(y) * GAIN + TABLE['a']": [
        "GAIN = 3.0",
        "TABLE['a'] = 4",
        "helper = torch.abs",
        "helper.__defaults__ = (5,)",
        "helper.__code__ = (lambda y, k=2: y + k).__code__",
    ],
    "y = self.norm(y)": [
        "layer.norm.eval()",
        "layer.norm.eps = 0.5",
        "layer.norm.register_forward_hook(lambda m, x, y: -y)",
    ],
    "y = y.tanh() if self.training else y": ["layer.eval()"],
    "self.count += 1; y = y * self.count": ["layer.count.fill_(5)"],
    "y = y.masked_fill(mask, 0) if mask.dtype == torch.bool else y + mask": ["mask = mask > 0.5"],
    "y = y + mask if mask.is_floating_point() else y": ["mask = mask > 0.5"],
    "y = y if mask is None else y * mask": ["mask = None"],
    "y = y * 2 if other is x else y + other": ["other = x"],
    "y = y * 2 if x.size(0) > 4 else y": ["x, other = x[:3], other[:3]", "x, other = x.repeat(2, 1), x.repeat(2, 1)"],
    "y = y / len(y) * y.numel()": ["x, other = x[:2], other[:2]"],
    "y = y + 1 if mask.dim() == 1 else y": ["mask = mask[None]"],
    "y = y + 1 if other.is_contiguous() else y": ["other = other.T.contiguous().T"],
    "y = y * other.stride(0)": ["other = other.T.contiguous().T"],
    "old = self.count; self.count = y.detach().mean(); y = y + old": ["layer.count.fill_(5)"],
    "y = y + 1 if torch.is_grad_enabled() and y.requires_grad else y": ["layer.fc.bias.requires_grad_()"],
    "y = y + 1 if flag else y": ["flag = True"],
    "other[:, :2] = y[:, :2].detach()": ["other = x"],
}


def outcome(function, layer, names):
    """From the layer's present state, to which it returns."""
    state, same = copy.deepcopy(layer.state_dict()), {}
    for key in ("x", "other", "mask"):
        same[id(names[key])] = None if names[key] is None else names[key].clone()
    given = [same[id(names[key])] for key in ("x", "other", "mask")]
    y = function(*given, names["flag"])
    gradients = torch.autograd.grad(y.sum(), [*layer.parameters()], materialize_grads=True)
    found = y.detach(), given, gradients, copy.deepcopy(layer.state_dict())
    layer.load_state_dict(state)
    return found


def right_or_refused(statements, changes):
    """Gives whether each change was refused. They are made one at a time, each to a new layer."""
    names = {"np": np, "parametrizations": parametrizations, "prune": prune, **globals(), "__name__": "users_module"}
    source, program, refused = SOURCE.format("\n        ".join(statements)), None, []
    for change in ["", *changes]:
        torch.manual_seed(0)
        exec(source, names)
        layer = names["layer"] = names["Layer"]()
        names |= {"x": torch.rand(6, 4), "other": torch.rand(6, 4), "mask": torch.rand(4), "flag": False}
        program = program or read_function(layer, [names[key] for key in ("x", "other", "mask")])
        fused = loaded(program)["bind"](layer)
        exec(change, names)
        try:
            ours = outcome(fused, layer, names)
        except ValueError as error:
            assert change and "this module was made for" in str(error), (statements, change)
            refused.append(change)
        except (RuntimeError, TypeError) as error:  # then the original has no result either
            with pytest.raises(type(error)):
                outcome(layer, layer, names)
        else:
            torch.testing.assert_close(
                ours, outcome(layer, layer, names), rtol=1e-3, atol=1e-3, msg=f"{statements} {change}"
            )
    return refused


@pytest.mark.parametrize("seed", range(2))
def test_after_any_change_a_call_is_right_or_refused(seed):
    order, refused = random.Random(seed).sample(list(PARTS), len(PARTS)), set()
    for start in range(0, len(order), 3):
        statements = order[start : start + 3]
        refused.update(right_or_refused(statements, [change for one in statements for change in PARTS[one]]))
    assert {"layer.temperature = 0.1", "GAIN = 3.0"} <= refused
    assert not refused & {"layer.rebind(torch.rand(4))", "layer.eval()", "layer.norm.eps = 0.5", "layer.count.fill_(5)"}


@pytest.mark.parametrize(
    ("setup", "result", "change"),
    [
        ("", "y * (2 if torch.backends.cudnn.benchmark else 3)", "patch(torch.backends.cudnn, 'benchmark', True)"),
        ("flags = torch.backends.cuda.matmul", "y + flags.allow_tf32", "patch(flags, 'allow_tf32', True)"),
        ("s = 0.0", "y / s", "s = -0.0"),
        ("k = 0.0", "y / k", "k = -0.0"),
        ("k = float('nan')", "y * (k != k)", "k = 1.0"),
        ("k = [1]", "y * isinstance(k, list)", "k = (1,)"),
        ("k = torch.rand(1)", "y * ('cpu' in str(k.device))", "k = k.to('meta')"),
        ("act = torch.Tensor.relu", "act(y)", "act = torch.Tensor.tanh"),
        ("a, b = nn.Tanh(), nn.Tanh()", "y * (a is b)", "a = b"),
        ("E = enum.Enum('E', 'A B'); e = E.A", "y * e.value", "e = E.B"),
        ("class C: f = classmethod(lambda c, y: -y)", "C.f(y)", "C.f = classmethod(lambda c, y: y)"),
        ("def f(y): a = -y; b = y; return a", "f(y)", "def f(y): b = -y; a = y; return a"),
        (
            "def f(y, k=0):\n if k:\n  y = -y\n  y = y + 1\n return y",
            "f(y)",
            "def f(y, k=0):\n if k:\n  y = -y\n y = y + 1\n return y",
        ),
    ],
)
def test_a_slight_change_is_noticed(request, setup, result, change):
    def patch(owner, name, value):
        request.addfinalizer(functools.partial(setattr, owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    names, x = (
        {"torch": torch, "nn": nn, "enum": enum, "patch": patch, "k": None, "__name__": "users"},
        torch.rand(4, 4),
    )
    exec(f"{setup}\ndef function(x, k):\n y = x @ x\n return {result}", names)
    fused = loaded(read_function(names["function"], [x, names["k"]]))["bind"](names["function"])
    torch.testing.assert_close(fused(x, names["k"]), names["function"](x, names["k"]))
    exec(change, names)
    with pytest.raises(ValueError, match="made for"):
        fused(x, names["k"])


def mlp(bias=False):
    return nn.Sequential(nn.Linear(4, 4, bias), nn.Tanh())


@pytest.fixture
def module():
    return loaded(read_function(mlp(), [torch.rand(3, 4)]))


def test_each_bound_function_stays_with_its_layer(module):
    layers, x, early = [mlp() for _ in range(3)], torch.rand(3, 4), module["fused"]
    wanted = [layer(x) for layer in layers]
    for count, layer in enumerate(layers):
        bound = module["bind"](layer)
        layer.forward = module["fused"] if count else bound
        if not count:
            torch.testing.assert_close(early(x), wanted[0])
    torch.testing.assert_close([layer(x) for layer in layers], wanted)
    with pytest.raises(RuntimeError, match="several layers"):
        early(x)
    twin = copy.deepcopy(layers[0])
    nn.init.zeros_(twin[0].weight)
    assert not twin(x).any() and layers[0](x).all()


def test_bind_refuses_a_layer_that_computes_something_else(module):
    class Other(nn.Sequential):
        def forward(self, x):
            return -super().forward(x)

    for layer, cause in {
        mlp(True): r"0'\).bias=None",
        Other(*mlp()): "self.forward",
        mlp()[:1]: "self._modules",
    }.items():
        with pytest.raises(ValueError, match=cause):
            module["bind"](layer)


def test_a_layers_own_hooks_run_if_it_is_called_and_are_never_skipped(module):
    layer, x = mlp(), torch.rand(3, 4)
    fused, wanted = module["bind"](layer), layer(x)
    with FlopCounterMode(display=False):
        fused(x)
    layer.register_forward_hook(lambda layer, inputs, y: -y)
    with pytest.raises(ValueError, match="no hook"):
        fused(x)
    layer.forward = lambda x: fused(x)
    torch.testing.assert_close(layer(x), -wanted)
    with (
        nn.modules.module.register_module_forward_hook(lambda *_: None),
        pytest.raises(ValueError, match="with 1 hook"),
    ):
        layer(x)


def test_a_compiled_call_notices_changes_too():
    scale, w, x = 2.0, torch.rand(4, 4), torch.rand(3, 4)

    def function(x):
        return F.silu(x @ w).sum() * scale

    compiled = torch.compile(loaded(read_function(function, [x]))["bind"](function), fullgraph=True, backend="eager")
    for _ in range(2):
        w = torch.rand(4, 4)
        torch.testing.assert_close(compiled(x), function(x))
    scale = 3.0
    with pytest.raises(torch._dynamo.exc.Unsupported):
        compiled(x)


def test_an_example_that_is_given_twice_is_two_tensors_unless_the_function_asks():
    x, y = torch.rand(4, 4), torch.rand(4, 4)
    assert_same(loaded(read_function(lambda q, k: q @ k + k, [x, x]))["fused"], lambda q, k: q @ k + k, [x, y])
    fused = loaded(read_function(lambda q, k: q @ k * (2 if k is q else 3), [x, x]))["fused"]
    torch.testing.assert_close(fused(y, y), y @ y * 2)
    with pytest.raises(ValueError, match=" is "):
        fused(x, y)


def test_tracing_leaves_the_original_as_it_was():
    @functools.lru_cache
    def mask(size):
        return torch.ones(size, size, dtype=torch.bool).triu(1)

    def function(x):
        return norm((x @ x.T).masked_fill(mask(4), 0)) * steps.add_(1) + x.mul_(2)

    norm, steps, x = nn.BatchNorm1d(4), torch.zeros(()), torch.rand(4, 4)
    before = copy.deepcopy((norm.state_dict(), steps, x, torch.get_rng_state())), random.getstate()
    read_function(function, [x])
    torch.testing.assert_close((norm.state_dict(), steps, x, torch.get_rng_state()), before[0])
    assert norm.training and random.getstate() == before[1] and mask(4).sum() == 6


def test_the_trace_is_compared_with_the_function_itself():
    noise, x = functools.cache(lambda: torch.rand(4)), torch.rand(4, 4)
    noise()
    with pytest.raises(InputError, match="another result than its trace"):
        read_function(lambda x: x @ x + noise(), [x])
    program = read_function(lambda x: x @ x * (2 if torch.compiler.is_compiling() else 3), [x])
    torch.testing.assert_close(loaded(program)["fused"](x), x @ x * 3)


def test_keywords_named_tuples_and_devices():
    result = namedtuple("Result", "y top")

    def function(x, act=F.relu, *, w, scale=2):
        y = act(x @ w) * (scale if x.device.type == "cpu" else 0)
        return result(y, y.max(0))

    x = torch.rand(4, 4)
    fused = loaded(read_function(function, [x], {"w": x.T}))["bind"](function)
    torch.testing.assert_close(fused(x, w=x).top.values, function(x, w=x).top.values)
    with pytest.raises(ValueError, match="type == 'cpu'"):
        fused(x.to("meta"), w=x.to("meta"))
    with pytest.raises(InputError, match=r"SimpleNamespace as w, .*: pass the tensors"):
        read_function(function, [x], {"w": types.SimpleNamespace()})


def test_grouped_products_in_float32_stay_on_torch():
    def experts(x, router, weights, ends):
        return torch._grouped_mm((x @ router).relu(), weights, ends)

    examples = [torch.rand(6, 4), torch.rand(4, 4), torch.rand(2, 4, 4), torch.tensor([2, 6], dtype=torch.int32)]
    program = read_function(experts, examples)
    torch.testing.assert_close(loaded(program)["fused"](*examples), experts(*examples))
