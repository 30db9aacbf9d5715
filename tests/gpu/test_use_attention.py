"""What only a GPU has of attention under `use`: dropout, CUDA graphs and grouped heads on the math path.

tests/host/test_use_attention.py runs on a GPU too.
"""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gemmsmith
from attention_serving_support import SIZE, assert_near, attend, plant_attention, roles_served, seeded_step, split_step
from attention_support import in_float64, leaves, step
from serving_support import either_hook  # noqa: F401

pytestmark = pytest.mark.usefixtures("either_hook")
BOTH = ["forward", "gradients"]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return plant_attention(tmp_path_factory.mktemp("attention") / "library", "cuda")


@pytest.fixture
def tensors():
    return leaves("cuda", *[(3, 3, length, SIZE) for length in (77, 203, 203)])


def test_dropout_draws_torchs_mask_and_leaves_the_generator_as_torch_does(library, tensors):
    with gemmsmith.use(library) as stats:
        ours = [seeded_step(tensors, dropout_p=0.3) for _ in range(2)]
    assert (roles_served(stats), stats.misses) == (sorted(BOTH * 2), 0)
    for results in ours:
        assert_near(results, seeded_step(tensors, dropout_p=0.3))


@pytest.mark.parametrize("inside", BOTH)
def test_a_pass_of_ours_shares_its_mask_with_one_of_torchs(library, tensors, inside):
    torch.manual_seed(1)
    expected = step(attend, *tensors, dropout_p=0.3)
    torch.manual_seed(1)
    results, stats = split_step(lambda *x: attend(*x, dropout_p=0.3), tensors, gemmsmith.use(library), inside)
    assert roles_served(stats) == [inside]
    assert_near(results, expected)


def test_checkpointing_draws_the_same_mask_again(library, tensors):
    def again(*given, **options):
        return checkpoint(attend, *given, use_reentrant=False, **options)

    with gemmsmith.use(library) as stats:
        ours = seeded_step(tensors, again, dropout_p=0.3)
    assert roles_served(stats) == ["forward", *BOTH]
    assert_near(ours, seeded_step(tensors, dropout_p=0.3))


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_a_graphs_replays_draw_what_torchs_do(library, tensors, dropout):
    grad = torch.randn_like(tensors[0])

    def both():
        before = torch.rand(9, device="cuda")  # so that the call's offset within the graph is not 0
        out = attend(*tensors, dropout_p=dropout)
        assert out.grad_fn._saved_philox_seed.is_cuda == torch.cuda.is_current_stream_capturing()
        return before, out.detach(), *torch.autograd.grad(out, tensors, grad), torch.rand(9, device="cuda")

    def replays():
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            both()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            results = both()
        torch.manual_seed(3)
        found = []
        for _ in range(2):
            graph.replay()
            found += [x.clone() for x in results]
        return [*found, *both()]

    with gemmsmith.use(library) as stats:
        ours = replays()
    assert (roles_served(stats), stats.misses) == (sorted(BOTH * 3), 0)
    assert_near(ours, replays())


def test_the_fused_operators_results_are_torchs_in_all_but_their_bits(library, tensors):
    (bias,) = leaves("cuda", (1, 3, 77, 208))
    bias, aten = bias.detach()[..., :203].expand(3, 3, 77, 203), torch.ops.aten

    def both():
        given = [x.detach() for x in tensors]
        forward = aten._scaled_dot_product_efficient_attention(*given, bias, True)
        backward = aten._scaled_dot_product_efficient_attention_backward
        return *forward, *backward(given[0], *given, bias, *forward, 0.0, [False, True, True, True])

    with gemmsmith.use(library) as stats:
        ours = both()
    assert roles_served(stats) == BOTH
    assert [(x.shape, x.stride(), x.dtype, x.device) for x in ours] == [
        (x.shape, x.stride(), x.dtype, x.device) for x in both()
    ]
    torch.testing.assert_close(ours[1], both()[1], rtol=0, atol=2e-5)
    assert_near(ours[4:], both()[4:])


def test_grouped_heads_take_memory_that_is_linear_in_the_length(library):
    tensors = leaves("cuda", (1, 8, 4096, SIZE), *[(1, 2, 4096, SIZE)] * 2)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with gemmsmith.use(library) as stats:
        ours = step(attend, *tensors, is_causal=True, enable_gqa=True)
    assert roles_served(stats) == BOTH and torch.cuda.max_memory_allocated() - before < 10 * tensors[0].nbytes
    assert_near(ours, step(in_float64, *tensors, is_causal=True, enable_gqa=True))


@pytest.mark.parametrize("size", [10, 30, 1000])
def test_a_key_with_all_of_a_rows_weight_gets_that_rows_gradient(library, size):
    """The scores run from thousands to millions, so a pass that rounded one otherwise would give it another weight."""
    k, v, grad = (x.detach() for x in leaves("cuda", *[(2, 3, 200, SIZE)] * 3))
    k = size * SIZE**0.5 * torch.nn.functional.normalize(k, dim=3)
    q = (k + size * 0.1 * torch.randn_like(k)).flip(2)
    with gemmsmith.use(library) as stats:
        attend(q, k, v.requires_grad_(), scale=0.125).backward(grad)
    assert roles_served(stats) == BOTH
    assert (v.grad - grad.flip(2)).norm() <= 1e-6 * grad.norm()
