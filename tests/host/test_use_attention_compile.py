"""Attention under `use` in programs that torch.compile has compiled."""

# ruff: noqa: F811
import pytest
import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters

import gemmsmith
from attention_serving_support import LEAST_KEYS, NOT_FUSED, SIZE, assert_near, attend, library, roles_served  # noqa: F401
from attention_support import emit_attention, in_float64, leaves, step
from serving_support import either_hook  # noqa: F401
from support import arch_of

BOTH = ["forward", "gradients"]


@pytest.fixture(autouse=True)
def nothing_is_compiled_yet():
    torch.compiler.reset()


def grouped(device, keys=40):
    """torch takes its math path for these: on a GPU by their heads, and on a CPU by their dimensions."""
    outer = (2,) if device == "cuda" and torch.__version__ < "2.14" else NOT_FUSED
    return leaves(device, (*outer, 4, keys, SIZE), *[(*outer, 2, keys, SIZE)] * 2)


def layer(q, k, v):
    return attend(q, k, v, is_causal=True, enable_gqa=True)


def exact(*tensors):
    return step(in_float64, *tensors, is_causal=True, enable_gqa=True)


def tracer(graphs):
    def keep(graph, _):
        graphs.append([str(node.target) for node in graph.graph.nodes if node.op == "call_function"])
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    return aot_autograd(fw_compiler=keep)


@pytest.mark.usefixtures("either_hook")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_call_that_we_take_is_traced_as_torchs_fused_operator_at_any_length(library, device, mode):
    compiled = torch.compile(layer, backend=tracer(graphs := []), fullgraph=True, dynamic=True)
    for keys in (40, 57):
        tensors = grouped(device, keys)
        expected = exact(*tensors)
        with gemmsmith.use(library) as stats, mode():
            ours = step(compiled, *tensors) if mode is torch.enable_grad else [compiled(*tensors)]
        assert (roles_served(stats), stats.misses) == (BOTH[: 1 + (len(ours) > 1)], 0) and ours[0].is_contiguous()
        assert_near(ours, expected[: len(ours)])
    assert len(graphs) == 1 + (mode is torch.enable_grad)
    assert not any("bmm" in name or "gemmsmith" in name for graph in graphs for name in graph)
    if mode is torch.enable_grad:
        assert_near(step(compiled, *tensors), expected)


def test_any_other_call_keeps_its_math_path_and_its_place_in_torchs_caches(library, device):
    compiled = torch.compile(layer, backend=tracer(graphs := []), fullgraph=True)
    with gemmsmith.use(library):
        compiled(*grouped(device, LEAST_KEYS - 1))
        assert torch.compiler.config.cache_key_tag == ""
        exported = torch.export.export(Module(), tuple(grouped(device))).run_decompositions({})
    assert (
        any("bmm" in name for name in graphs[0]) and "aten.scaled_dot_product_attention" in exported.graph_module.code
    )


def test_compiled_autograd_runs_the_nodes_of_an_eager_forward_pass(library, device, tmp_path):
    module, tensors = emit_attention(tmp_path, arch_of(device)), grouped(device)
    for function in (attend, *[module.attention] * (device == "cpu")):
        with gemmsmith.use(library) as stats, compiled_autograd._enable(torch.compile(backend="eager")):
            ours = step(function, *tensors, is_causal=True, enable_gqa=True)
        assert roles_served(stats) == BOTH * (function is attend)
        assert_near(ours, exact(*tensors))


def test_record_sees_the_call_that_use_will(device, tmp_path):
    with gemmsmith.record(tmp_path / "workload.json") as calls:
        step(torch.compile(layer, backend="aot_eager"), *grouped(device))
    assert [(call.op, call.role, call.key_heads) for call in calls] == [("attention", role, 4) for role in BOTH]


class Module(torch.nn.Module):
    forward = staticmethod(layer)


def test_inductor_is_served_and_its_disk_cache_keeps_both_graphs_apart(library, device, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    tensors, found = grouped(device), []
    for compiled_inside in (False, True, False, True):
        torch.compiler.reset()
        counters.clear()
        compiled = torch.compile(layer, fullgraph=True)
        if not compiled_inside:
            step(compiled, *tensors)
        with gemmsmith.use(library) as stats:
            assert_near(step(compiled, *tensors), exact(*tensors))
        found.append((roles_served(stats), counters["aot_autograd"]["autograd_cache_hit"]))
    assert found == [([], 0), (BOTH, 0), ([], 1), (BOTH, 1)]
