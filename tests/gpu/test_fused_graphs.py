"""A fused module's step of training in a CUDA graph."""

import torch
from fused_support import assert_like, emit_fused, step, tensors

import gemmsmith


def test_a_graph_replays_with_changed_inputs(tmp_path):
    module = gemmsmith.load(emit_fused(tmp_path, "cuda"))
    static, graph, stream = tensors("cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(module.fused, static)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(module.fused, static)
    assert module.launches["forward"] == 4 and "general" not in module.launches

    for seed in (1, 2):
        values = tensors("cuda", seed=seed)
        for x, value in zip(static, values, strict=True):
            x.detach().copy_(value.detach())
        graph.replay()
        assert_like(captured, values)
        assert all(map(torch.equal, captured, step(module.fused, values)))
