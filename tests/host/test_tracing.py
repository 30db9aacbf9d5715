"""Functions and modules as programs: what is fused, and that the code is the same function."""

import copy
import functools
import math
import os
import random
import re
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from traced import OnTorch, assert_same, loaded, reference_of

from gemmsmith.errors import InputError
from gemmsmith.fusing.functions import read_function
from gemmsmith.fusing.graph_pass import GraphPass
from gemmsmith.fusing.nodes import call_part
from gemmsmith.ops.matmul.graph import EpilogueInput


def function_of(body, count=3, **others):
    *statements, result = body.split("; ")
    lines = "".join(f"\n    {line}" for line in (*statements, f"return {result}"))
    names = {"torch": torch, "F": F, "math": math, "np": np, **others}
    exec(f"def function({', '.join('abcd'[:count])}):{lines}", names)
    return names["function"]


def tensors(shapes, m=5):
    generator = torch.Generator().manual_seed(m)
    sizes = ([m if size == "m" else int(size) for size in shape.split("x") if size != "-"] for shape in shapes.split())
    return [torch.randn(shape, generator=generator) for shape in sizes]


def checked(body, shapes, rows=(5, 1, 8)):
    """Traced with the first of `rows`, and compared with the others too."""
    function, examples = function_of(body, len(shapes.split())), tensors(shapes, rows[0])
    program = read_function(function, examples)
    names = loaded(program, strict=True)
    assert_same(names["fused"], function, examples)
    assert [names[part.name].calls for part in program.parts] == [part.calls for part in program.parts]
    assert_same(reference_of(program)["Model"](), function_as_module(function), examples)
    for m in rows[1:]:
        assert_same(loaded(program)["fused"], function, tensors(shapes, m))
    return program


def function_as_module(function):
    return type("Model", (nn.Module,), {"forward": staticmethod(function)})()


def summary(program):
    parts = (" ".join(("pair",) * bool(x.problem.chain and x.problem.chain.paired) + x.fused) for x in program.parts)
    return f"{' | '.join(parts).replace('matmul', '@')} / {' '.join(program.left)}".removesuffix(" / ")


@pytest.mark.parametrize(
    ("body", "shapes", "expected"),
    [
        ("F.linear(a, weight=b, bias=c).tanh()", "2xmx7 3x7 3", "@ add tanh"),
        ("F.linear(a, b) * 2", "mx7 7", "@ mul"),
        ("torch.addmm(c, a, b, beta=2, alpha=0.5)", "mx7 7x3 mx3", "@ mul add"),
        ("torch.baddbmm(c.detach() / 0 * 0, a, b, beta=0) + c", "2xmx7 2x7x3 3", "@ add / div mul"),
        ("torch.addbmm(c, a, b).exp()", "2xmx7 2x7x3 3", "@ add exp"),
        ("c.addmv(a, b).abs()", "mx7 7 m", "@ add abs"),
        ("a.dot(b).sin() + torch.outer(a, b).cos()", "m m", "@ sin | @ cos add"),
        ("torch.einsum('bqd,bkd->bqk', a, b) / 3", "2xmx7 2x4x7", "@ div"),
        ("torch.einsum('...hd,hdn->...n', [a, b]).relu()", "mx2x7 2x7x3", "@ relu"),
        ("torch.einsum('mk,kr,nr->mn', a, b, c).relu()", "mx7 7x2 3x2", "@ | @ relu"),
        ("torch.tensordot(a, b, ([0], [1])).relu()", "7xm 3x7", "@ relu"),
        ("torch.ops.aten.mm.default(a, b) + torch.inner(a, b.T)", "mx7 7x3", "pair @ @ add"),
        ("c.clone().addmm_(a, b) + a @ b", "mx7 7x3 mx3", "@ add / clone addmm"),
        # What a chain takes
        ("y = a @ b; 2 - y * y.sigmoid() ** 2 / (1 + y.abs())", "mx7 7x3", "@ sigmoid pow mul abs add div sub"),
        ("y = a @ b; y += c; y *= 2; F.relu(y, inplace=True)", "mx7 7x3 3", "@ add mul relu"),
        ("y = a @ b; y.clone().detach() * y.contiguous()", "mx7 7x3", "@ clone detach contiguous mul"),
        ("y = a @ b; torch.where(y > c, y, torch.zeros_like(y))", "mx7 7x3 mx1", "@ gt zeros_like where"),
        ("(a @ b).masked_fill(c > 0, -math.inf).softmax(-1)", "mx7 7x30 30", "@ masked_fill / gt softmax"),
        ("torch.min(a @ b, torch.tensor(0.5, device=a.device))", "mx7 7x3", "@ min / tensor"),
        ("a + a @ b * c.exp()", "mx7 7x7 7", "@ mul add / exp"),
        ("y = c.exp() * 2; y += a @ b; y.relu()", "mx7 7x3 mx3", "@ add relu / exp mul"),
        ("(a @ b).to(a.device) / np.sqrt(a.shape[1])", "mx7 7x3", "@ to div"),
        ("(a @ b).half().float() * 2", "mx7 7x3", "@ half float mul"),
        ("a @ a.T * a.shape[0] ** -0.5", "mx7", "@ mul"),
        ("(a.view(-1, 7) @ b + c).view(*a.shape[:2], 3).tanh() * d", "mx2x7 7x3 3 mx2x3", "@ add tanh mul"),
        ("y = a @ b; rows = len(y); y.relu().view(rows, y.size(-1), 1)", "mx7 7x3", "@ relu"),
        ("a @ b / math.sqrt(len(a)) + a.numel()", "mx7 7x3", "@ div add"),
        ("y = a @ b; (y * torch.finfo(y.dtype).eps).to(y.device) + 1", "mx7 7x3", "@ mul to add"),
        ("torch.einsum('nk,mk->mn', a, b).relu().view(-1)", "3x7 mx7", "@ relu"),
        ("(a @ b).masked_fill(torch.ones(3, dtype=bool), 1)", "mx7 7x3", "@ masked_fill / ones"),
        ("(a @ b).relu().matmul(b).relu().matmul(b)", "mx7 7x7", "@ relu | @"),
        # Where it ends
        ("y = (a @ b).relu(); y.exp() * 2, y", "mx7 7x3", "@ relu / exp mul"),
        ("y = (a @ b) * 2; (y - y.mean(1, keepdim=True)).relu()", "mx7 7x3", "@ mul / mean sub relu"),
        ("(a @ b).relu() * c", "mx7 7x3 2x1x1", "@ relu / mul"),
        ("(a @ b).relu().half()", "mx7 7x3", "@ relu / half"),
        ("(a @ b).relu().detach(), a", "mx7 7x3", "@ relu"),
        ("y = (a @ b).exp().clone().contiguous(); y[0] = 2; y", "mx7 7x3", "@ exp / clone setitem"),
        ("c += a @ b; c.relu()", "mx7 7x3 mx3", "@ / add relu"),
        ("y = a @ b; z = y.T; y.mul_(2); z", "mx7 7x3", "@ / mul"),
        ("y = a @ b + c; c.mul_(2); y.relu()", "mx7 7x3 mx3", "@ / add mul relu"),
        ("y = a @ b; y[:, 0] = 1; y.relu()", "mx7 7x3", "@ / setitem relu"),
        ("y = a @ b; y + torch.randn_like(y) + F.dropout(y)", "mx7 7x3", "@ / randn_like add dropout"),
        ("y = a @ b; with torch.no_grad(): z = y.exp(); y * z", "mx7 7x3", "@ / exp mul"),
        ("sum((c * i for i in range(9)), a @ b)", "mx7 7x3 mx3", "@" + " add" * 8 + " / mul add"),
        # Gated pairs
        ("F.silu(a @ b.T) * (a @ c.T)", "mx7 3x7 3x7", "pair @ @ silu mul"),
        ("(a @ b) * F.gelu(a @ c + d)", "2xmx7 7x3 7x3 3", "pair @ @ add gelu mul"),
        (
            "x, u = F.linear(a, b, c).chunk(2, dim=-1); F.silu(u) * x + d",
            "mx7 6x7 6 mx3",
            "pair @ add chunk silu mul add",
        ),
        ("x, u = (a @ b).split(3, 2); x * u", "2xmx7 2x7x6", "pair @ split mul"),
        ("y = a @ b; h = y.shape[1] // 2; y[:, h:] * y[..., :h]", "mx7 7x6", "pair @ getitem getitem mul"),
        ("F.glu(F.linear(a, b, c))", "mx7 6x7 6", "pair @ add chunk sigmoid mul"),
        ("(a @ b).relu() * (a @ c.T)", "mx7 7x3 3x7", "@ | @ relu mul"),
        ("x, u = (a @ b).chunk(2, -1); x * u, u", "mx7 7x6", "@ / mul"),
        ("y = a @ b; y[:, ::2] * y[:, 1::2]", "mx7 7x6", "@ / mul"),
    ],
)
def test_what_is_fused(body, shapes, expected):
    assert summary(checked(body, shapes)) == expected


STATEMENTS = [
    *("{} = {} " + sign + " {}" for sign in "+*-"),
    *("{} = {}." + call for call in ("tanh()", "detach()", "clone()", "flip(1)", "view(-1, 4)", "contiguous()")),
    *("{} = {} @ " + weight for weight in ("b", "b", "b.T")),
    "{} = {} + c",
    "{} = {}.softmax(1)",
    "{} += {}",
    "{}.mul_(0.5)",
    "{}[:, 0] = 2",
]


@settings(max_examples=25)
@given(st.randoms(use_true_random=True))
def test_random_functions_with_aliases_and_changes_in_place(generator):
    lines = [generator.choice(STATEMENTS).format(*generator.choices("axxyyz", k=3)) for _ in range(6)]
    body = "; ".join(["x = a @ b", "y = x * 2", "z = a @ b", *lines, generator.choice(["x", "x + y + z", "y, z"])])
    function = function_of(body)
    fused = loaded(read_function(function, tensors("mx4 4x4 4")))["fused"]
    with torch.no_grad():
        assert_same(fused, function, tensors("mx4 4x4 4", 3))
    try:
        assert_same(function, function, tensors("mx4 4x4 4"))
    except RuntimeError as error:  # torch itself has no gradient for it
        assert "inplace" in str(error)
    else:
        assert_same(fused, function, tensors("mx4 4x4 4"))


def test_the_pass_takes_a_graph_of_aten_operators_too():
    function = function_of("a + F.linear(F.silu(F.linear(a, b, d)) * F.linear(a, c), c.T)", 4)
    examples = tensors("2x5x7 3x7 3x7 3")
    traced = make_fx(function, tracing_mode="fake")(*examples)
    (graph_pass := GraphPass())(traced.graph)
    parts = {part.name: OnTorch(part, strict=True) for part in graph_pass.parts.values()}
    for node in traced.graph.find_nodes(op="call_function", target=call_part):
        name, _, method = node.args[0].partition(".")
        node.target, node.args = functools.partial(getattr(parts[name], method)), node.args[1:]
    torch.testing.assert_close(torch.fx.Interpreter(traced).run(*examples), function(*examples))
    assert [part.fused[-1] for part in graph_pass.parts.values()][-2:] == ["mul", "add"]


def test_operands_say_along_which_axes_they_vary():
    body = "(a @ b) * c * c[0] * c[0, 0] * c[:, :, :1] * c[0, 0, 0] * (c[:, :1, :1] > 0)"
    stacked, folded = (checked(body, f"2xmx7 {b} 2xmx3", (5,)).parts[0].problem for b in ("2x7x3", "7x3"))
    assert [x.axes for x in stacked.chain.operands] == ["bmn", "mn", "n", "bm", "", "b"]
    assert [x.axes for x in folded.chain.operands[:5]] == ["mn", "mn", "n", "m", ""]
    assert folded.chain.operands[5] == EpilogueInput("m", "bool")


def test_what_has_no_gradient_is_given_detached():
    assert "layer(a.detach(), b.detach(), None, c)" in checked("(a @ b > 0) * c", "mx7 7x3 3").code


def test_an_example_of_one_row_fixes_nothing():
    program = checked("(a.view(a.size(0), -1) @ b + c).reshape(c.shape[0] * 3)", "mx1x7 7x3 mx3", (1, 4))
    assert program.parts[0].problem.chain.operands == (EpilogueInput("mn"),)


@pytest.mark.parametrize(
    ("body", "condition"),
    [
        ("(a @ b).relu() if a.shape[0] > 4 else a @ b", "a.size(0) > 4"),
        ("sum(row for row in a @ b)", "a.size(0) == 5"),
        ("(a @ b).split(2)[-1]", "len(split(...)) == 3"),
        ("a @ b * a.nbytes", "a.nbytes == 140"),
        ("a @ b * a.size(0).bit_length()", "a.size(0).bit_length() == 3"),
        ("a @ b * torch.broadcast_shapes(a.shape, (1, 1))[0]", "torch.broadcast_shapes((a.size(0), a.size(1))"),
        ("a @ b * round(a.size(0) * 0.7)", "((a.size(0) * 0.7).__round__()) == 4"),
        ("a @ b * torch.numel(a)", "torch.numel(a) == 35"),
        ("a @ b * {5: 2, 2: 3}[a.size(0)]", "a.size(0) == 5"),
    ],
)
def test_a_choice_by_size_is_checked_at_the_call(body, condition):
    fused = loaded(checked(body, "mx7 7x3", (5,)))["fused"]
    with pytest.raises(ValueError, match=re.escape(f"made for {condition}")):
        fused(*tensors("2x7 7x3"))


def test_ranks_halves_and_other_arguments_are_checked_too():
    for body, other in {
        "(a @ b).view(a.shape[-2], -1)": "2x5x7 7x6",
        "torch.mul(*(a @ b).split(3, -1))": "5x7 7x4",
    }.items():
        with pytest.raises(ValueError, match="made for"):
            loaded(checked(body, "mx7 7x6"))["fused"](*tensors(other))
    a, b = tensors("5x7 7x3")
    fused = loaded(read_function(lambda xs, torch, note: xs[0] @ xs[1] * torch, [[a, b], 2, '"""\n{0}']))["fused"]
    torch.testing.assert_close(fused([a, b], 2, ""), a @ b * 2)
    for arguments in (([a, b], 3, ""), ([a, b], 2.0, ""), ([a, None], 2, "")):
        with pytest.raises(ValueError, match="made for"):
            fused(*arguments)


def test_dynamic_rows_and_precision_go_to_the_products_that_can_take_them():
    w = torch.randn(7, 7)
    program = read_function(
        lambda x: (x @ (w @ w), x.T @ x, x.half() @ w.half()), tensors("5x7"), dynamic_rows=True, precision="tf32"
    )
    kinds = [(part.problem.dynamic, part.problem.precision) for part in program.parts]
    assert kinds == [(None, "tf32"), ("m", "tf32"), (None, "tf32"), ("m", "full")]


def test_closures_use_the_very_tensors_and_modules():
    (x, w, shift), norm = tensors("5x7 7x3 3"), nn.BatchNorm1d(3)
    w.requires_grad_()
    function = functools.partial(lambda x, shift, act: norm(act(x @ w) + shift), shift=shift, act=F.mish)
    program = read_function(function, [x])
    assert norm.num_batches_tracked == 0 and norm.training
    names = loaded(program)
    with pytest.raises(RuntimeError, match="bind"):
        names["fused"](x)
    names["bind"](function)
    shift += 1
    gradients = [torch.autograd.grad(one(x).exp().sum(), w) for one in (names["fused"], function)]
    torch.testing.assert_close(*gradients)
    assert norm.num_batches_tracked == 2
    names["ModelNew"]().load_state_dict({"w": w, "shift": shift} | norm.state_dict(prefix="norm."))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 8), nn.Linear(8, 9, bias=False)
        self.head.weight = self.embedding.weight
        self.encoder = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(8, 8), nn.PReLU(), nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)))
        self.mlp[0].requires_grad_(False).register_forward_hook(lambda layer, inputs, y: y * 2)
        self.add_module('odd"\n{name}', nn.BatchNorm1d(4, momentum=None))

    def forward(self, tokens):
        y = self.mlp(getattr(self, 'odd"\n{name}')(self.encoder(self.embedding(tokens))))
        return {"logits": self.head(F.dropout(y, 0.3, self.training))}


def test_a_module_keeps_its_state_dict_and_each_layer_its_own_mode():
    theirs, tokens = Block(), torch.randint(9, (3, 4))
    before = copy.deepcopy(theirs.state_dict())
    program = read_function(theirs, [tokens])
    torch.testing.assert_close(theirs.state_dict(), before)
    assert {"LayerNorm", "dropout"} <= set(program.left)
    reference = reference_of(program)
    assert reference["Model"]()(*reference["get_inputs"]())["logits"].shape == (3, 4, 9)
    ours = loaded(program)["ModelNew"]()
    ours.load_state_dict(before)
    for frozen in ("", "encoder", "encoder.dropout1", 'odd"\n{name}'):
        for model in (ours, theirs):
            model.train().get_submodule(frozen).eval()
        assert_same(ours, theirs, [tokens[:2]])


def test_two_shapes_may_be_compared_whole():
    def function(x, w, y):
        return x @ w + (y if x.shape == y.shape else 0)

    inputs = tensors("5x7 7x7 5x7")
    assert_same(loaded(read_function(function, inputs))["fused"], function, inputs)


class Noisy(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training)


def test_both_modes_are_kept_and_so_is_the_mixture_that_was_traced():
    theirs, examples = nn.Sequential(nn.Linear(7, 9), Noisy(), Noisy()), tensors("5x7")
    theirs[1].eval()
    ours = loaded(read_function(theirs, examples))["ModelNew"]()
    ours.load_state_dict(theirs.state_dict())
    assert_same(ours, theirs, examples)
    for mode in (True, False):
        assert_same(ours.train(mode), theirs.train(mode), examples)
    ours.get_submodule("1").train()
    with pytest.raises(ValueError, match="training all alike"):
        ours(*examples)


def test_the_code_compiles_whole():
    layer = nn.Sequential(nn.Linear(7, 6), nn.GLU(), nn.BatchNorm1d(3))
    function = function_of("layer(a.view(a.shape[0], -1))", 1, layer=layer)
    names = loaded(read_function(function, tensors("5x1x7")))
    names["bind"](function)
    compiled = torch.compile(names["fused"], fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(compiled, lambda x: layer(x.flatten(1)), tensors("4x1x7"))


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)


class Counting(nn.Linear):
    def forward(self, a, b):
        self.last = a @ b
        return self.last


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda a, b: a.softmax(0) * 2, "holds no matrix product to generate: it runs softmax, mul"),
        (lambda a, b: a.double() @ b.double(), "multiplies float64 matrices"),
        (lambda a, b: a.half() @ b, "multiplies float16 and float32"),
        (lambda a, b: a @ b if a.sum() > 0 else a, "chooses by a tensor's value"),
        (lambda a, b: a @ b * a.max().item(), "uses item"),
        (lambda a, b: a @ b * float(a.max()), "a tensor's values"),
        (lambda a, b: (a @ b)[a[:, 0] > 0], "uses getitem, whose result cannot be told without its data"),
        (lambda a, b: a @ b * random.random(), "random numbers"),
        (lambda a, b: a @ b if random.random() < 0.9 else a, "random numbers"),
        (lambda a, b: a @ b * np.random.rand(), "NumPy"),
        (lambda a, b: Doubled.apply(a @ b), "autograd.Function"),
        (lambda a, b: (a @ b).register_hook(print), "uses register_hook"),
        (lambda a, b: a @ b * a.requires_grad, "uses requires_grad"),
        (lambda a, b: torch.vmap(torch.sum)(a @ b), "torch.func"),
        (lambda a, b: checkpoint(torch.relu, a @ b, use_reentrant=False), "checkpointing"),
        (lambda a, b: torch.autocast("cpu")(torch.mm)(a, b), "autocast"),
        (lambda a, b: (a @ b, types.SimpleNamespace()), "returns a SimpleNamespace"),
        (lambda a, b: nn.Linear(7, 30)(a), "Move that out"),
        (lambda a, b: (print(a), a @ b), "print"),
        (lambda a, b: a @ b * len(os.environ.get("HOME", "")), "reads the environment"),
        (lambda a, b: a @ b * isinstance(b, nn.Parameter), "is a Parameter"),
        (lambda a, b: a @ b * isinstance(b, torch.HalfTensor), "is a HalfTensor"),
        (lambda a, b: a @ b * (type(b) is torch.Tensor), "is a Tensor"),
        (lambda a, b: a @ b * (id(a) == id(b)), "uses id"),
        (lambda a, b: a @ a, "fails on its examples: RuntimeError"),
        (lambda a: a, "does not fit its examples"),
        (lambda a, b, kept=[]: kept.append(a @ b), "changes a Python object"),
        (Counting(1, 1), "self.last = a @ b"),
    ],
)
def test_refusals_name_the_cause_and_the_line(function, cause):
    with pytest.raises(InputError, match=re.escape(cause)) as refusal:
        read_function(function, tensors("5x7 7x3"))
    assert f"{__file__}, line " in str(refusal.value) and "\n" not in str(refusal.value)
    assert not hasattr(function, "last")
