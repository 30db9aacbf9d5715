"""Weights that stay packed, on other streams and in CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from module_support import PATHS, K, M, N, normal, on_path, ragged, same_bits


@pytest.fixture(params=PATHS)
def module(request, make_module):
    module = ragged(make_module, "cuda", transpose_b=True, bias=True, activation="gelu", dynamic_rows=True)
    module.keep_packed()
    with on_path(request.param, module):
        yield module


def test_a_stream_does_not_read_what_another_has_yet_to_pack(module):
    (x, weight), late, early = normal("cuda", (M, K), (N, K), seed=3), torch.cuda.Stream(), torch.cuda.Stream()
    want, results = module.linear(x, weight), []
    module.keep_packed(weight)
    torch.cuda.synchronize()
    for stream, cycles in ((late, 200_000_000), (early, 1)):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(cycles)
            results.append(module.linear(x, weight))
    torch.cuda.synchronize()
    assert all(same_bits(got, want) for got in results)


def test_a_graph_sees_a_weight_that_changes_after_its_capture(module):
    (x, weight), graph, stream = normal("cuda", (M, K), (N, K)), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    module.keep_packed(weight)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        module.linear(x, weight)
    with torch.cuda.graph(graph, stream=stream):
        y = module.linear(x, weight)
    weight.neg_()
    graph.replay()
    assert same_bits(y, module.linear(x, weight.clone()))


def test_a_write_in_a_graphs_replay_is_seen_without_waiting(module):
    (x, weight), graph = normal("cuda", (M, K), (N, K)), torch.cuda.CUDAGraph()
    module.keep_packed(weight)
    with torch.cuda.graph(graph):
        weight.neg_()
    want = module.linear(x, -weight)
    module.linear(x, weight)
    torch.cuda._sleep(500_000_000)
    graph.replay()
    got = module.linear(x, weight)
    assert not torch.cuda.current_stream().query()
    assert same_bits(got, want)


def test_threads_on_one_stream_all_see_a_write(module):
    x, weight = normal("cuda", (M, K), (N, K))
    module.keep_packed(weight)
    with ThreadPoolExecutor(4) as pool:
        for _ in range(50):
            want = module.linear(x, weight.data.neg_().clone())
            assert all(same_bits(got, want) for got in list(pool.map(module.linear, [x] * 4, [weight] * 4)))
