"""What the backend of torch.compile makes of a graph. Inductor's own kernels are left out: see `graphs`."""

# ruff: noqa: F811
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gemmsmith
from backend_support import afresh, assert_alike, check, compiled, counted, graphs, settle, with_gradients  # noqa: F401
from gemmsmith.artifact.library import Area, HeldOutShape, read_library
from gemmsmith.fusing.backend import gains
from gemmsmith.fusing.backend.mirrors import NO_LIBRARY
from gemmsmith.fusing.backend.search import NO_GAIN
from gemmsmith.fusing.backend.service import services
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.serving.providers import LIBRARY_LOSES
from serving_support import LEAST_K, plant_library

pytestmark = [pytest.mark.usefixtures("graphs"), pytest.mark.filterwarnings("ignore:gemmsmith. no library")]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    return {"tuned": plant_library(tmp_path_factory.mktemp("backend") / "library", "cpu")}


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def chains():
    return sorted((one.graph, *one.operators) for one in gemmsmith.explain().taken if one.operators)


def targets(graphs):
    return [str(node.target) for graph in graphs for node in graph.nodes if node.op == "call_function"]


def mlp(x, w1, b1, w2):
    return functional.linear(functional.gelu(functional.linear(x, w1, b1)), w2)


def swiglu(x, gate, up, *biases):
    return functional.silu(functional.linear(x, gate, *biases[:1])) * functional.linear(x, up, *biases[1:])


def test_an_activation_and_its_derivative_are_fused_at_any_size_with_one_build_each(tuned, graphs, capfd):
    ours, weights = compiled(mlp, tuned, dynamic=True, fullgraph=True), leaves((40, 24), (40,), (16, 40))
    assert check(mlp, *leaves((3, 7, 24)), *weights, ours=ours) == {"served": 6}
    settle()
    capfd.readouterr()
    for rows in ((2, 5), (9, 130)):
        assert check(mlp, *leaves((*rows, 24)), *weights, ours=ours) == {"served": 6}
    assert chains() == [("backward", "gelu", "gelu_backward"), ("forward", "gelu")]
    assert len(graphs) == 2 and "compiling" not in capfd.readouterr().err
    assert not {"aten.erf.default", "aten.mm.default", "aten.addmm.default"} & set(targets(graphs))


def test_the_hook_runs_a_call_without_python(tuned, monkeypatch):
    ours, tensors = compiled(mlp, tuned), leaves((3, 7, 24), (40, 24), (40,), (16, 40))
    check(mlp, *tensors, ours=ours)
    settle()
    check(mlp, *tensors, ours=ours)
    for service in services.values():
        monkeypatch.setattr(service, "serve", None)
        monkeypatch.setattr(service, "decide", None)
    with gemmsmith.use(tuned["tuned"]) as stats, counted() as calls:
        with_gradients(ours, tensors, *tensors)
    assert calls == {"served": 6} and stats.hits + stats.misses == 0


def test_what_is_left_stays_as_it_was_and_says_why(tuned, graphs):
    def function(x, narrow, wide, doubles):
        return (x[:, : LEAST_K - 1] @ narrow).sum() + (x @ wide).softmax(1).sum() + (doubles @ doubles).sum()

    tensors = [torch.randn(shape) for shape in ((20, 24), (LEAST_K - 1, 8), (24, 8))]
    assert check(function, *tensors, torch.randn(5, 5).double(), options=tuned) == {"served": 1}
    explanation = gemmsmith.explain()
    assert explanation.left[0].call.startswith("20x3 @ 3x8 in float32") and explanation.left[0].reason == LIBRARY_LOSES
    assert len(explanation.left) == 2 == targets(graphs).count("aten.mm.default")
    assert [(one.call, one.operators, one.remark) for one in explanation.taken] == [("20x24 @ 24x8 in float32", (), "")]
    assert LIBRARY_LOSES in str(explanation) and explanation.as_json()["flops_share"] == 7680 / (7680 + 960 + 250)
    torch.compiler.reset()
    assert gemmsmith.explain().as_json() == {"taken": [], "left": [], "flops_share": 0}


def test_with_no_library_all_is_left(graphs):
    assert check(mlp, *leaves((7, 24), (40, 24), (40,), (16, 40)), options=None) == {}
    assert {one.reason for one in gemmsmith.explain().left} == {NO_LIBRARY}
    assert not any("gemmsmith" in name for name in targets(graphs))


def test_a_chain_that_inductor_fuses_into_a_norm_is_left_to_it(tuned):
    def function(x, w):
        return functional.layer_norm(x + x @ w, (24,))

    check(function, torch.randn(9, 24), torch.randn(24, 24), options=tuned)
    assert [(one.operators, one.remark) for one in gemmsmith.explain().taken] == [((), NO_GAIN)]


def test_a_size_that_varies_goes_to_the_faster_side(tuned):
    def function(a, b):
        return a @ b

    ours = compiled(function, tuned, dynamic=True)
    for k, outcome in ((LEAST_K - 1, LIBRARY_LOSES), (50, "served"), (2, LIBRARY_LOSES)):
        assert check(function, torch.randn(9, k), torch.randn(k, 12), ours=ours) == {outcome: 1}
        settle()


@torch.no_grad()
def test_a_gated_pair_is_one_kernel_unless_its_weights_are_one():
    x, both, biases = torch.randn(2, 9, 24), torch.randn(2, 20, 24), torch.randn(2, 20)
    ours = compiled(swiglu)
    assert check(swiglu, x, *both, *biases, ours=ours) == {"served": 1}
    settle()
    assert check(swiglu, x, both[1], both[0], *biases, ours=ours) == {"served": 1}
    assert check(swiglu, x, both[0], both[0], *biases, ours=ours) == {
        "the two weights cannot be read where they lie": 1
    }

    def halved(x, weight, bias):
        gate, up = functional.linear(x, weight, bias).chunk(2, -1)
        return functional.silu(gate) * up

    assert check(halved, x, both.flatten(0, 1), biases.flatten()) == {"served": 1}
    assert {one.remark for one in gemmsmith.explain().taken} == {"a gated pair"}


def test_products_of_one_operand_pack_it_once(graphs):
    def function(w, *rows):
        return torch.cat([x @ w for x in rows])

    ours = compiled(function)
    for _ in range(3):  # each time with other values, which may well be in the same memory
        assert check(function, torch.randn(24, 20), *(torch.randn(m, 24) for m in (5, 9, 30)), ours=ours) == {
            "served": 3
        }
        settle()
    assert [one.remark for one in gemmsmith.explain().taken] == ["3 products share one packing of B"] * 3
    first, *others = (node.args[5] for node in graphs[0].nodes if "fused" in str(node.target))
    assert first is None and len(others) == 2 and others[0] is others[1] is not None


SUMS = {
    "two gradients of one weight": (lambda x, y, w: torch.cat([x @ w, (y @ w)[1:]]), [(6, 24), (7, 24), (24, 20)]),
    "a scale and an addend": (lambda c, a, b: torch.addmm(c, a, b, beta=1, alpha=1), [(6, 20), (6, 24), (24, 20)]),
    "a stack": (lambda c, a, b: a @ b + c, [(2, 3, 6, 20), (2, 3, 6, 24), (2, 3, 24, 20)]),
    "an operand for some of the rows": (lambda c, a, b: a @ b + c, [(6, 20), (3, 6, 24), (24, 20)]),
    "each product in the other's chain": (
        lambda x, v, w: torch.cat([(a := x @ v) + (b := x @ w), b + a.flip(0), b + a]),
        [(6, 24), (24, 20), (24, 20)],
    ),
}


@pytest.mark.parametrize("name", SUMS)
def test_sums_of_products_are_torchs(name):
    function, shapes = SUMS[name]
    assert set(check(function, *leaves(*shapes))) == {"served"}
    assert bool(chains()) == (name != "an operand for some of the rows")


def test_an_input_that_changes_in_place_is_read_before_that():
    def function(x, w, total):
        y = x @ w
        x.mul_(2)
        return total.add_(y)

    given = [torch.randn(6, 24), torch.randn(24, 20), torch.randn(6, 20)]
    ours, torchs = ([x.clone() for x in given] for _ in range(2))
    assert_alike([compiled(function)(*ours), *ours], [function(*torchs), *torchs])


def test_a_gram_matrix_stays_symmetric():
    y = compiled(lambda x: (x @ x.T).relu())(torch.randn(37, 300))
    assert torch.equal(y, y.T) and not chains() and gemmsmith.explain().taken


def test_attention_is_served_on_the_math_path_and_under_checkpointing():
    def attend(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    assert check(attend, *leaves(*[(1, 2, 2, 9, 16)] * 3)) == {"served": 2}
    again = check(lambda *x: checkpoint(attend, *x, use_reentrant=False), *leaves(*[(2, 2, 9, 16)] * 3))
    assert again == {"served": 3} and not gemmsmith.explain().left


@torch.no_grad()
@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fast_path_of_an_encoder_layer_is_opened(tuned, norm_first):
    layer = nn.TransformerEncoderLayer(32, 2, 40, activation="gelu", batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(3, 9, 32), torch.arange(9) >= torch.tensor([[9], [4], [0]])
    for masks in ({}, {"src_key_padding_mask": padding}, {"src_mask": torch.ones(9, 9).triu(1).bool()})[norm_first::2]:
        with counted() as calls:
            ours = compiled(layer, tuned)(x, **masks)
        torch.testing.assert_close(ours, layer(x, **masks), equal_nan=True)
        assert calls == {"served": 4}
    assert any("erf" in chain for chain in chains())


def test_a_tie_takes_a_chain_only_if_its_timed_neighbours_leave_a_gain(tmp_path):
    library = read_library(plant_library(tmp_path / "library", "cpu"))
    tied = [replace(library.entries[0], regions=[Area({})])]
    for own_us, expected in ((10.0, [("forward", "gelu")]), (1000.0, [])):
        timed = tuple(HeldOutShape((1, m, 40, 24, 0, 1, 0, 0), (own_us, own_us, 10.0, 10.0)) for m in (16, 20, 24))
        (tie := replace(library, entries=tied, held_out=timed)).write(tmp_path / "library")
        assert gains.Ratings(tie, tie.device).nearby(Shape(1, 21, 40, 24)) == pytest.approx(gains.DOUBT * 10 / own_us)
        torch.compiler.reset()
        check(mlp, *(x.detach() for x in leaves((21, 24), (40, 24), (40,), (16, 40))), options={"tuned": tmp_path})
        assert chains() == expected and len(gemmsmith.explain().taken) == len(expected)


def test_a_pass_of_the_programs_own_still_runs(tuned):
    seen = []
    compiled(torch.matmul, tuned | {"post_grad_custom_pre_pass": seen.append})(torch.randn(5, 8), torch.randn(8, 6))
    assert len(seen) == 1 == len(gemmsmith.explain().taken)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"force": "yes"}, "True or False"), ({"tuned": 3}, "a folder"), ({"tuned": "no"}, "no"), ({"forse": 1}, "forse")],
)
def test_a_bad_option_is_named(options, cause):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=f"(InputError|RuntimeError): .*{cause}"):
        compiled(torch.sin, options)(torch.ones(2))
