"""The backend of torch.compile on a GPU, with the shipped libraries."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import gemmsmith
from backend_support import FORCE, afresh, assert_alike, compiled, counted, graphs, settle, with_gradients  # noqa: F401

WIDTH, SIZE = 1024, 64
on_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="the libraries are Hopper's"
)


class Block(nn.Module):
    """Its K and V have fewer heads, so torch would take its math path."""

    def __init__(self):
        super().__init__()
        self.q, self.kv = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = (one.unflatten(2, (-1, SIZE)).transpose(1, 2) for one in (self.q(x), *self.kv(x).chunk(2, 2)))
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + heads.transpose(1, 2).flatten(2)
        return x + self.down(functional.gelu(self.up(x)))


def step(function, model, x):
    return [one.clone() for one in with_gradients(function, [x, *model.parameters()], x)]


@on_hopper
@pytest.mark.parametrize("option", ["none", "triton.cudagraphs", "cpp_wrapper"])
def test_a_block_is_as_accurate_as_float32_at_each_call(option, monkeypatch):
    # In torch 2.11, `options` alone does not prepare Inductor's own backward graph for cpp_wrapper.
    monkeypatch.setattr(torch._inductor.config, "cpp_wrapper", option == "cpp_wrapper")
    model = Block().cuda()
    ours, exact = compiled(model, None if option == "none" else FORCE | {option: True}), copy.deepcopy(model).double()
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for turn in range(4):  # in Python, by the hook, and for a CUDA graph two replays
        x = torch.randn(8, 512, WIDTH, device="cuda", requires_grad=True)
        torch.compiler.cudagraph_mark_step_begin()
        with counted() as calls:
            results = step(ours, model, x)
        assert_alike([one.double() for one in results], step(exact, exact, x.detach().double().requires_grad_()), 1e-5)
        assert calls == {"served": 14} or (option == "triton.cudagraphs" and turn > 1 and not calls)
        settle()
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
    fused = {name for one in gemmsmith.explain().taken for name in one.operators}
    assert option == "none" or {"gelu", "gelu_backward"} <= fused


@on_hopper
def test_attention_with_a_ragged_mask_and_dropout_is_inductors_at_two_lengths():
    def attend(q, k, v, bias):
        return functional.scaled_dot_product_attention(q, k, v, bias.tanh(), dropout_p=0.1)

    ours, inductors = compiled(attend, dynamic=True), torch.compile(attend, dynamic=True)
    for length in (197, 301):
        shapes = [*[(4, 6, length, SIZE)] * 3, (1, 6, length, length)]
        tensors = [torch.randn(shape, device="cuda", requires_grad=True) for shape in shapes]
        with counted() as calls:
            results = with_gradients(ours, tensors, *tensors)
        assert_alike(results, with_gradients(inductors, tensors, *tensors))
        assert calls == {"served": 2}


@on_hopper
@torch.no_grad()
@pytest.mark.usefixtures("graphs")
def test_q_k_and_v_share_one_packing_whatever_was_in_its_memory():
    def project(x, *weights):
        return [functional.linear(x, weight) for weight in weights]

    ours, weights = compiled(project, None), torch.randn(3, 4096, 4096, device="cuda").unbind()
    for turn in range(3):
        x = torch.randn(4096, 4096, device="cuda")
        with counted() as calls:
            results = ours(x, *weights)
        assert_alike([one.double() for one in results], project(x.double(), *(one.double() for one in weights)), 1e-6)
        assert calls == {"served": 3}, turn
        settle()
    assert [one.remark for one in gemmsmith.explain().taken] == ["3 products share one packing of A"]


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("dtype", "within"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_a_gate_at_sizes_that_vary(dtype, within, training):
    def gate(x, w1, w2):
        return functional.silu(functional.linear(x, w1)) * functional.linear(x, w2)

    ours = compiled(gate, dynamic=True)
    weights = [nn.Parameter(torch.randn(768, 512, device="cuda", dtype=dtype) / 20, training) for _ in range(2)]
    for rows in (1000, 3, 5000):
        tensors = [torch.randn(2, rows, 512, device="cuda", dtype=dtype), *weights]
        with counted() as calls:
            result = ours(*tensors)
        assert_alike([result.double()], [gate(*(x.double() for x in tensors))], within)
        assert calls == {"served": 1 + training}
    assert ("a gated pair" in {one.remark for one in gemmsmith.explain().taken}) != training


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_causal_mask_is_dropped_from_attention_that_stays_with_torch(dtype):
    def attend(q, k, v):
        places = torch.arange(q.shape[2], device=q.device)
        return functional.scaled_dot_product_attention(q, k, v, places <= places[:, None])

    tensors = [torch.randn(2, 4, 256, SIZE, device="cuda", dtype=dtype, requires_grad=True) for _ in range(3)]
    results, expected = (with_gradients(one, tensors, *tensors) for one in (compiled(attend, None), attend))
    assert_alike([x.float() for x in results], [x.float() for x in expected], 1e-2)
    assert [one.remark for one in gemmsmith.explain().left] == ["its mask was causal, and is dropped"] * 2
