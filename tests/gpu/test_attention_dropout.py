"""Attention's dropout is torch's own."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from attention_support import SIZE, emit_attention, leaves, step


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    return emit_attention(tmp_path_factory.mktemp("attention"), "sm_90a")


def seeded_step(attend, tensors):
    torch.manual_seed(7)
    torch.rand(5, device="cuda")
    return *step(attend, *tensors, dropout_p=0.3), torch.rand(5, device="cuda")


@pytest.mark.parametrize("queries, keys", [(128, 256), (77, 203)])
def test_it_draws_torchs_mask_and_leaves_the_generator_as_torch_does(module, queries, keys):
    tensors = leaves("cuda", *[(3, 3, length, SIZE) for length in (queries, keys, keys)])
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        torchs = seeded_step(scaled_dot_product_attention, tensors)
    torch.testing.assert_close(seeded_step(module.attention, tensors), torchs, rtol=1e-5, atol=1e-5)


def test_checkpointing_draws_the_same_mask_again(module):
    tensors = leaves("cuda", *[(2, 2, 100, SIZE)] * 3)
    again = seeded_step(lambda *x, **options: checkpoint(module.attention, *x, use_reentrant=False, **options), tensors)
    torch.testing.assert_close(again, seeded_step(module.attention, tensors), rtol=0, atol=0)


def test_each_replay_of_a_graph_draws_torchs_next_mask_which_its_backward_pass_shares(module):
    q, k, v = leaves("cuda", *[(2, 2, 100, SIZE)] * 3)

    def both():
        out = module.attention(q, k, v, dropout_p=0.3)
        return out.detach(), torch.autograd.grad(out.sum(), v)[0]

    both()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, grad_v = both()
    outs = []
    for _ in range(2):
        graph.replay()
        torch.testing.assert_close(out.sum((2, 3)), (grad_v * v).sum((2, 3)), rtol=0, atol=1e-3)  # it is linear in V
        outs.append(out.clone())
    assert not torch.equal(*outs)

    torch.manual_seed(3)
    graph.replay()
    torch.manual_seed(3)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        torch.testing.assert_close(out, scaled_dot_product_attention(q, k, v, dropout_p=0.3), rtol=1e-5, atol=1e-5)
