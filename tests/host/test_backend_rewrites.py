"""What the backend restates in a graph: masks, patch embeddings, experts, and the gradients of a packed Q, K and V."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn import functional

import gemmsmith
from attention_support import leaves
from backend_support import (  # noqa: F401
    afresh,
    assert_alike,
    check,
    compiled,
    graphs,
    no_kernels,
    settle,
    with_gradients,
)
from gemmsmith.fusing.backend.inductor_pass import JOINED

pytestmark = pytest.mark.usefixtures("graphs")
attend, LENGTH, SIZE = functional.scaled_dot_product_attention, 12, 16
CAUSAL, NOTHING = "its mask was causal, and is dropped", "its mask hid nothing, and is dropped"


def remarks():
    explanation = gemmsmith.explain()
    return [one.remark for one in explanation.taken + explanation.left if "attention" in one.call]


MASKS = {
    "causal": (lambda i, j, given: j <= i, CAUSAL),
    "causal, in floats": (lambda i, j, given: torch.where(j <= i, torch.tensor(0.0), torch.finfo().min), CAUSAL),
    "causal, for each sequence": (lambda i, j, given: (j <= i).expand(2, 1, -1, -1).clone(), CAUSAL),
    "open": (lambda i, j, given: i + j >= 0, NOTHING),
    "a window": (lambda i, j, given: (j <= i) & (j > i - 11), ""),
    "one key more": (lambda i, j, given: j <= i + 1, ""),
    "a slope": (lambda i, j, given: torch.where(j <= i, (j - i) / 4, -math.inf), ""),
    "a mild penalty": (lambda i, j, given: (j > i) * -3.0, ""),
    "causal in one sequence": (lambda i, j, given: torch.stack([j <= i, j >= i])[:, None], ""),
    "causal, but from an input": (lambda i, j, given: j <= i + given, ""),
    "causal, until an input changes it": (lambda i, j, given: (j <= i).logical_or_(given > 0), ""),
    "causal by chance": (lambda i, j, given: (j <= i) | (torch.rand(LENGTH, device=i.device) < 1e-30), ""),
}


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_dropped_only_if_every_call_could_do_without(device, name):
    def function(q, k, v, given):
        places = torch.arange(LENGTH, device=q.device)
        return attend(q, k, v, MASKS[name][0](places[:, None], places, given))

    ours = compiled(function, {"force": True, "fallback_random": True}, fullgraph=True)
    for value in (0, 1):
        check(function, *leaves(device, *[(2, 3, LENGTH, SIZE)] * 3), torch.tensor(value, device=device), ours=ours)
    assert remarks() == [MASKS[name][1]] * 2


@pytest.mark.usefixtures("no_kernels")
def test_a_mask_that_is_causal_only_at_this_length_stays():
    def function(q, k, v):
        places = torch.arange(q.shape[2])
        return attend(q, k, v, (places <= places[:, None]) & (places > places[:, None] - 10))

    ours = compiled(function, dynamic=True)
    for length in (8, 20):
        check(function, *leaves("cpu", *[(2, 3, length, SIZE)] * 3), ours=ours)
    assert len(remarks()) == 2 and "mask" not in str(remarks())


@pytest.mark.usefixtures("no_kernels")
@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(2, 4), min_size=1, max_size=3), st.integers(1, 4), st.data())
def test_a_patch_embedding_is_torchs_convolution(sizes, channels, data):
    torch.compiler.reset()
    layer = getattr(torch.nn, f"Conv{len(sizes)}d")(channels, 8, sizes, sizes, bias=data.draw(st.booleans()))
    x = torch.randn(2, channels, *(data.draw(st.integers(size, 3 * size + 1)) for size in sizes))
    x = (x.movedim(1, -1).contiguous().movedim(-1, 1) if data.draw(st.booleans()) else x).requires_grad_()
    ours = compiled(layer, dynamic=data.draw(st.booleans()))
    results, expected = (with_gradients(one, [x, *layer.parameters()], x) for one in (ours, layer))
    assert_alike(results, expected)
    assert results[0].is_contiguous() == expected[0].is_contiguous()
    assert len(gemmsmith.explain().taken) == 3 and not gemmsmith.explain().left


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize("options", [{"stride": 2}, {"padding": 1}, {"dilation": 2}, {"groups": 2}, {"stride": (4, 2)}])
def test_any_other_convolution_stays(options):
    x, weight = leaves("cpu", (2, 2 * options.get("groups", 1), 16, 16), (8, 2, 4, 4))
    check(lambda x, weight: functional.conv2d(x, weight, **{"stride": 4} | options), x, weight, fullgraph=True)
    assert [one.call for one in gemmsmith.explain().left] == ["convolution", "convolution_backward"]


@pytest.mark.usefixtures("no_kernels")
def test_a_convolution_under_a_transform_stays():
    def function(x, weights):
        return torch.func.vmap(lambda weight: functional.conv2d(x, weight, stride=4))(weights)

    x, weights = torch.randn(2, 3, 8, 8), torch.randn(5, 8, 3, 4, 4)
    torch.testing.assert_close(compiled(function, fullgraph=True)(x, weights), function(x, weights))


@pytest.mark.parametrize("with_kernels", [False, True])
def test_the_experts_of_transformers_are_grouped_products(device, with_kernels, request):
    pytest.importorskip("transformers.integrations.moe")

    def function(x, weights, offsets):
        return torch.ops.transformers.grouped_mm_fallback(x, weights.mT, offs=offsets)

    if not with_kernels:
        request.getfixturevalue("no_kernels")
    ours, tensors = compiled(function, fullgraph=True), leaves(device, (50 + with_kernels, 24), (4, 40, 24))
    for ends in ([7, 7, 30, 50], [0, 9, 10, 41]):  # with an empty group, and with rows in none
        calls = check(function, *tensors, torch.tensor(ends, dtype=torch.int32, device=device), ours=ours)
        assert calls == {"served": 3} if with_kernels else set(calls) == {"left to torch"}
        if with_kernels:
            settle()


def unbound(x):
    return x.unflatten(2, (3, 2, SIZE)).permute(2, 0, 3, 1, 4).unbind()


def cut(x, order=(0, 1, 2)):
    parts = x.chunk(3, 2)
    return [parts[i].unflatten(2, (2, SIZE)).transpose(1, 2) for i in order]


SPLITS = {
    "unbound": (unbound, True),
    "cut": (cut, True),
    "in another order": (lambda x: cut(x, (1, 0, 2)), False),
    "head by head": (lambda x: x.unflatten(2, (2, 3, SIZE)).permute(3, 0, 2, 1, 4).unbind(), False),
    "by another axis": (lambda x: x.unflatten(2, (3, 2, SIZE)).permute(2, 1, 3, 0, 4).unbind(), False),
    "with Q scaled": (lambda x: [one * ((i == 0 and 2) or 1) for i, one in enumerate(cut(x))], False),
}


@pytest.mark.parametrize(("name", "with_kernels"), [*((name, False) for name in SPLITS), ("unbound", True)])
def test_the_gradients_of_one_layers_q_k_and_v_are_written_side_by_side(device, name, with_kernels, request):
    def function(x, weight):
        return attend(*SPLITS[name][0](functional.linear(x, weight)), is_causal=True)

    if not with_kernels:
        request.getfixturevalue("no_kernels")
    ours = compiled(function, dynamic=device == "cpu")
    for rows in ((3, 5), (7, 21) if device == "cpu" else (3, 5)):
        calls = check(function, *leaves(device, (rows[0] + with_kernels, rows[1], 24), (6 * SIZE, 24)), ours=ours)
        assert calls == {"served": 5} if with_kernels else "served" not in calls
        if with_kernels:
            settle()
    assert (JOINED in str(remarks())) == SPLITS[name][1]
