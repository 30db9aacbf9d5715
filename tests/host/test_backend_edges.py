"""Unusual graphs and circumstances for the backend of torch.compile. Nothing is built here."""

import math
import threading

import pytest
import torch
from torch.nn import functional

import gemmsmith
from backend_support import afresh, assert_alike, compiled, graphs, no_kernels  # noqa: F401
from gemmsmith.fusing.backend import building
from gemmsmith.fusing.backend.fused import Jobs
from gemmsmith.serving import builds

LATER = [f"later {number}" for number in range(6)]
on_torch = pytest.mark.usefixtures("graphs", "no_kernels")


def the_rest(x, w):
    torch._check((count := (x[:, 0] > 0).sum().item()) >= 0)
    torch._check(count <= len(x))
    return x.narrow(0, count, len(x) - count) @ w


# At some of the sizes that the pass guesses, a size would be negative, a quotient by zero, or beyond any memory.
DERIVED_SIZES = {
    "a slice": (lambda x, w: x[5:] @ w, (20, 8)),
    "a quotient": (lambda x, w: x[: 40 // (len(x) // 4)] @ w, (20, 8)),
    "long strides": (lambda x, w: x[:, 0, 0, 0] @ w, (20, 30, 31, 32, 8)),
    "what a count leaves": (the_rest, (20, 8)),
}


@on_torch
@pytest.mark.parametrize("name", DERIVED_SIZES)
@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_a_size_may_be_any_function_of_those_that_vary(name):
    product, (rows, *others) = DERIVED_SIZES[name]
    ours = compiled(lambda x, w: product(x, w).relu(), dynamic=True, fullgraph=True)
    for more in (0, 4):
        x, w = torch.randn(rows + more, *others), torch.randn(8, 6)
        assert_alike([ours(x, w)], [product(x, w).relu()])
    assert gemmsmith.explain().taken and not gemmsmith.explain().left


@on_torch
def test_a_jagged_tensor_takes_a_chain():
    def function(x, w):
        return functional.linear(x, w).relu().values()

    x, w = torch.nested.nested_tensor([torch.randn(3, 8), torch.randn(5, 8)], layout=torch.jagged), torch.randn(6, 8)
    assert_alike([compiled(function)(x, w)], [function(x, w)])
    assert [one.operators for one in gemmsmith.explain().taken] == [("relu",)]


@on_torch
def test_a_product_that_is_scaled_by_zero_spreads_no_nan():
    def function(c, a, b):
        return torch.addmm(c, a, b, alpha=0).tanh()

    tensors = torch.randn(5, 6), torch.full((5, 8), math.nan), torch.randn(8, 6)
    torch.testing.assert_close(compiled(function)(*tensors), function(*tensors), equal_nan=True)


@on_torch
def test_a_backward_pass_under_autocast_keeps_the_dtypes_of_its_graph():
    def function(x, w1, w2):
        return (x @ w1).tanh() @ w2

    tensors = [torch.randn(shape, requires_grad=True) for shape in ((11, 13), (13, 17), (17, 19))]
    loss = compiled(function)(*tensors).square().sum()
    with torch.autocast("cpu"):
        gradients = torch.autograd.grad(loss, tensors)
    assert_alike(gradients, torch.autograd.grad(function(*tensors).square().sum(), tensors))


def test_a_kernel_that_is_needed_waits_for_no_other_and_is_built_once(monkeypatch, tmp_path):
    built, begun, done = [], threading.Event(), threading.Event()

    def build(codes, *_, **__):
        if "forward" in codes:
            begun.set()
            assert done.wait(60)
        built.extend(codes)

    monkeypatch.setenv("GEMMSMITH_CACHE", str(tmp_path / "cache"))
    for module in (building, builds):
        monkeypatch.setattr(module, "cached_libraries", build)
    builders = building.Builders()
    forward, backward, *later = (builds.BuildJob(x, "cpu") for x in ("forward", "backward", *LATER))
    builders.start([Jobs([forward], [forward, *later])])
    assert begun.wait(60)
    builders.start([Jobs([forward, backward], [])])
    builders.wait_for(backward)
    assert built == ["backward"]
    done.set()
    builders.join()
    assert built == ["backward", "forward", *LATER]
