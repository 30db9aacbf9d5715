"""What `compare=True` must get right on a GPU alone. They use the shipped libraries, so little is compiled."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

import gemmsmith
from attention_support import leaves, step
from gemmsmith.artifact.library import shipped_libraries
from gemmsmith.serving.comparing import CAPTURED
from gemmsmith.targets import probe, timing

GPU = torch.device("cuda", 0)


@pytest.fixture
def operands():
    if not any(library.fits(probe.describe(GPU)) for library in shipped_libraries().values()):
        pytest.skip("no shipped library fits this GPU")
    a, b = torch.randn(2, 4096, 4096, device=GPU)
    a @ b, a.double()[:8] @ b.double()  # cuBLAS takes its memory now
    return a, b


def test_times_are_the_devices_on_any_stream_and_no_memory_is_kept(operands):
    (a, b), stream = operands, torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda.synchronize()
        torch_us = timing.back_to_back_us(lambda: a @ b, GPU, 0.05)
        before = torch.cuda.memory_allocated()
        with gemmsmith.use(compare=True) as stats:
            for _ in range(50):
                a @ b
        assert stream.query() and torch.cuda.memory_allocated() == before
    (row,) = stats.compared
    assert (row["calls"], row["calls_compared"], row["within_contract"]) == (50, 3, True), stats
    assert torch_us / 3 < row["torch_us"] < 3 * torch_us and row["time_s"] < 1.5 * stats.comparison["run_s"], stats


def test_nothing_is_compared_inside_a_capture(operands):
    (a, b), graph = operands, torch.cuda.CUDAGraph()
    with gemmsmith.use():
        expected = a @ b
    with gemmsmith.use(compare=True) as stats:
        with torch.cuda.graph(graph):
            c = a @ b
        assert [row["not_compared"] for row in stats.compared] == [CAPTURED]
        graph.replay()
        a @ b
    assert torch.equal(c, expected) and [row["calls_compared"] for row in stats.compared] == [1]
    assert "replays of CUDA graphs are not counted" in str(stats)


def test_dropout_is_judged_and_draws_as_without_it(operands):
    tensors, outcomes = leaves("cuda", *[(8, 12, 1001, 64)] * 3), []
    for compare in (False, True):
        torch.manual_seed(2**63 + 5)
        with gemmsmith.use(compare=compare) as stats:
            outcomes.append([*step(attend, *tensors, dropout_p=0.1, is_causal=True), torch.rand(4, device=GPU)])
    assert all(map(torch.equal, *outcomes))
    assert [(row["within_contract"], row["error"] < 5e-6) for row in stats.compared] == [(True, True)] * 2, stats


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_other_precisions_are_timed_and_raise_no_false_alarm(operands, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", dtype is torch.float32)
    x, w = (torch.randn(rows, 768, device=GPU).to(dtype) for rows in (2048, 10001))
    with gemmsmith.use(compare=True) as stats:
        x @ w.T
    (row,) = stats.compared
    assert row["torch_us"] > 10 and row["within_contract"] is (True if row["served"] else None), stats
    assert row["served"] or row["gain_at_most"] >= 1
