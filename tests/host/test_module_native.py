"""A module's native path computes what its ctypes path does, and is built without getting in the way."""

import gc
import itertools
import os
import shutil
import threading
import weakref
from pathlib import Path

import psutil
import pytest
import torch
from fused_support import emit_fused, tensors
from hypothesis import given, settings
from hypothesis import strategies as st
from module_support import (
    EACH_ONCE,
    PATHS,
    K,
    M,
    N,
    assert_close,
    exact,
    expects_general,
    folder_of,
    import_anew,
    normal,
    on_path,
    operands,
    ragged,
    run_python,
)
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from gemmsmith.artifact.sources import native_build
from gemmsmith.ops.matmul.runtime.native import LOOP_CALLS
from gemmsmith.runtime.cache import cached_library

pytestmark = expects_general


def chained(x, weight, bias, scale, residual):
    return residual + functional.silu(functional.linear(x, weight, bias)) * scale


@pytest.fixture
def layer(make_module, device):
    return ragged(make_module, device, transpose_b=True, bias=True, activation="gelu")


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    shapes = (5, 8), (8, 8), (8,), (8,), (5, 8)
    return import_anew(emit_fused(tmp_path_factory.mktemp("chain"), function=chained, shapes=shapes))


LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT if x.ndim > 1 else x,
    "reversed": lambda x: x.permute(order := [*range(x.ndim)][::-1]).contiguous().permute(order),
    "padded": lambda x: functional.pad(x, (0, 4))[..., :-4] if x.ndim else x,
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "expanded": lambda x: x[:1].expand(x.shape) if x.ndim else x,
    "negated": lambda x: x._neg_view(),
}


def layout(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def outcome(function, inputs, grad):
    y = function(*inputs)
    trained = [x for x in inputs if x.requires_grad]
    return [y, *(torch.autograd.grad(y, trained, grad) if trained else ())]


def assert_like_torch_and_alike(module, function, reference, shapes, data):
    def drawn(shape, seed):
        return LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))](normal("cpu", shape, seed=seed)[0]).detach()

    inputs = [drawn(shape, seed).requires_grad_(data.draw(st.booleans())) for seed, shape in enumerate(shapes)]
    grad, found = drawn(reference(*inputs).shape, 9), []
    for path in PATHS:
        module.launches.clear()
        with on_path(path, module):
            found.append((outcome(function, inputs, grad), dict(module.launches)))
    (ours, our_launches), (theirs, their_launches) = found
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert list(map(layout, ours)) == list(map(layout, theirs))
    assert our_launches == their_launches
    # Few terms may cancel, so errors are judged beside values of the inputs' size.
    for got, want in zip(ours, outcome(reference, exact(*inputs), grad.double()), strict=True):
        assert got.shape == want.shape
        assert_close(*([functional.pad(x.flatten(), (0, 1), value=1)] for x in (got, want)))


def shapes_of(rank, *matrix):
    stacks = st.tuples(*(st.sampled_from([size, 1]) for size in (2, 3)[4 - rank :]))
    return stacks.map(lambda stack: (*stack, *matrix))


@pytest.mark.parametrize("name", ["matmul", "layer"])
@settings(max_examples=80)
@given(data=st.data())
def test_products_of_any_rank_and_layout(make_module, name, data):
    module = ragged(make_module, "cpu", transpose_b=True, bias=True, activation="gelu")
    m, n, k = data.draw(st.just((M, N, K)) | st.tuples(*[st.sampled_from([5, 1, 8])] * 3))
    ranks = [data.draw(st.integers(1, 4)) for _ in "ab"]
    shapes = [data.draw(shapes_of(r, *x)) if r > 1 else (k,) for r, x in zip(ranks, [(m, k), (k, n)], strict=True)]
    if name == "layer" and ranks[1] > 1 and data.draw(st.booleans()):
        shapes.append((n,))
    reference = torch.matmul if name == "matmul" else lambda a, b, bias=0: functional.gelu(a @ b + bias)
    assert_like_torch_and_alike(module, getattr(module, name), reference, shapes, data)


@settings(max_examples=40)
@given(data=st.data())
def test_a_chain_on_operands_that_broadcast(chain, data):
    rows = data.draw(st.sampled_from([(5,), (), (1, 5), (2, 3)]))
    scale, residual = (data.draw(st.sampled_from([(8,), (1,), (*rows, 8), (*rows, 1)])) for _ in range(2))
    assert_like_torch_and_alike(chain, chain.fused, chained, [(*rows, 8), (8, 8), (8,), scale, residual], data)


@pytest.mark.parametrize("rows", [24, 9], ids=["tuned", "general"])
@settings(max_examples=10)
@given(data=st.data())
def test_a_triangle(make_module, rows, data):
    module = make_module("cpu", "24x8", "8x24", result="upper")
    assert_like_torch_and_alike(module, module.layer, lambda a, b: (a @ b).triu(), [(rows, 8), (8, 24)], data)


@pytest.fixture(params=["matmul", "linear", "relu", "triangle", "pairs"])
def step(request, make_module, device, layer, tmp_path):
    """A module, one of its functions, and inputs that require gradients."""
    if request.param == "pairs":
        module = import_anew(emit_fused(tmp_path, device))
        return module, module.fused, tensors(device)
    if request.param == "triangle":
        module = make_module(device, "24x8", "8x24", result="upper")
        return module, module.layer, normal(device, (24, 8), (8, 24), grad=True)
    if request.param == "matmul":
        return layer, layer.matmul, operands(device, grad=True)
    module = ragged(make_module, device, bias=True, activation="relu") if request.param == "relu" else layer
    return module, module.linear, normal(device, (7, 29, K), (N, K), (N,), grad=True)


def test_a_known_kind_of_step_runs_none_of_the_runtimes_python(step, monkeypatch):
    module, function, inputs = step

    def counted():
        module.launches.clear()
        return torch.autograd.grad(function(*inputs).square().sum(), inputs), dict(module.launches)

    with on_path("ctypes", module):
        wants, launches = counted()
    assert module.go_native()
    counted()
    for part in getattr(module, "_parts", [module]):
        for owner, name in [(part._kernels, "route"), (part._product, "admit"), (part._product, "gradients")]:
            monkeypatch.delattr(type(owner), name)
    torch.testing.assert_close(counted(), (wants, launches), rtol=0, atol=0)


def test_second_derivatives_and_checkpoints_agree_across_the_paths(step):
    module, function, inputs = step

    def second():
        first = torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), inputs)

    with on_path("ctypes", module):
        wants, recomputed = second(), checkpoint(function, *inputs, use_reentrant=False)
    assert module.go_native()
    assert_close(second(), [want.double() for want in wants])
    grads = (torch.autograd.grad(y.square().sum(), inputs) for y in (recomputed, function(*inputs)))
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_saved_tensors_are_freed_checked_and_hooked_as_torchs(layer, device):
    assert layer.go_native()
    x, weight, bias = normal(device, (M, K), (N, K), (N,), grad=True)
    y = layer.linear(hidden := x * 2, weight, bias)
    memory = weakref.ref(hidden.untyped_storage())
    del hidden
    y.sum().backward(retain_graph=True)
    assert memory()
    y.sum().backward()
    assert not memory()
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        y.sum().backward()

    y = layer.linear(x, weight, bias)
    memory = weakref.ref(y.untyped_storage())
    weight.detach().add_(0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    del y
    gc.collect()
    assert not memory()

    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.mT.contiguous(), lambda x: x.mT):
        y = layer.linear(x, weight, bias)
    assert_close(torch.autograd.grad(y.sum(), x), [by_torch(x, weight, bias)])
    with torch.autograd.graph.saved_tensors_hooks(lambda x: {}["lost"], id), pytest.raises(KeyError, match="lost"):
        layer.linear(x, weight, bias)


def by_torch(*inputs):
    return torch.autograd.grad(functional.gelu(functional.linear(*(wide := exact(*inputs)))).sum(), wide[0])[0]


class Stop(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("function", ["matmul", "layer"])
def test_no_upstream_gradient_gives_none_and_a_resized_operand_is_refused(layer, device, path, function):
    (a, b), multiply = normal(device, (M, K), (K, N), grad=True), getattr(layer, function)
    with on_path(path, layer):
        Stop.apply(multiply(a, b)).sum().backward()
        assert a.grad is None and b.grad is None
        c = multiply(a, b.requires_grad_(False))
        b.data = b.data[:, :8].clone()
        with pytest.raises(ValueError, match="sizes that multiply"):
            torch.autograd.grad(c.sum(), a)


def test_an_epilogues_operand_that_has_other_data_by_backward_is_refused(tmp_path):
    shapes = (5, 8), (8, 8), (5, 8)
    module = import_anew(emit_fused(tmp_path, function=lambda x, weight, gate: x @ weight * gate, shapes=shapes))
    for path, change in itertools.product(PATHS, (lambda x: x[:1].clone(), torch.Tensor.half)):
        x, weight, gate = normal("cpu", *shapes)
        with on_path(path, module):
            y = module.fused(x.requires_grad_(), weight, gate)
            gate.data = change(gate.data)
            with pytest.raises(ValueError, match=r"was saved as torch.float32 \[5, 8\]"):
                y.sum().backward()


def test_the_profiler_sees_a_native_call(make_module):
    module = ragged(make_module, "cpu")
    assert module.go_native()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        module.matmul(*operands("cpu"))
    assert "TunedMatmul" in {event.name for event in profile.events()}


def test_compiled_autograd_takes_the_nodes(layer, device):
    assert layer.go_native()
    inputs = normal(device, (M, K), (N, K), (N,), grad=True)
    loss = layer.linear(*inputs).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert_close([inputs[0].grad], [by_torch(*inputs)])
    assert layer.launches == EACH_ONCE


def test_a_refused_launch_in_backward_is_raised_and_not_counted(make_module, tmp_path):
    source = shutil.copytree(folder_of(ragged(make_module, "cpu")), tmp_path / "edited") / "grad_b.cpp"
    source.write_text(source.read_text().replace("return nullptr;", 'return "out of order";'))
    module = import_anew(source.parent)
    assert module.go_native()
    with pytest.raises(RuntimeError, match="could not be launched: out of order"):
        module.matmul(*operands("cpu", grad=True)).sum().backward()
    assert module.launches == {"forward": 1, "grad_a": 1}


@pytest.fixture
def tiny(make_module):
    return folder_of(make_module("cpu", "4x4", "4x4", backward=False))


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """compiler(command): an empty cache, and a CXX that runs `command` in place of the slow build. Gives its log."""
    real, script, log = cached_library(*native_build()), tmp_path / "c++", tmp_path / "log"

    def install(command):
        slow = f"echo $$ >> {log}; REAL={real}; {command}"
        script.write_text(f'#!/bin/sh\ncase "$*" in *BUILT_FOR*) {slow};; *) exec g++ "$@";; esac\n')
        script.chmod(0o755)
        monkeypatch.setenv("CXX", str(script))
        monkeypatch.setenv("GEMMSMITH_CACHE", str(tmp_path / "cache"))
        return log

    return install


def is_native(module):
    x = torch.ones(4, 4, requires_grad=True)
    return not isinstance(module.matmul(x, x).grad_fn, torch.autograd.function.BackwardCFunction)


@pytest.mark.parametrize(("command", "builds"), [('cp "$REAL" kernel.so', True), ("exit 1", False)])
def test_only_a_tight_loop_waits_for_the_build_and_a_failed_one_is_not_repeated(
    tiny, compiler, monkeypatch, command, builds
):
    log, module, x = compiler(command), import_anew(tiny), torch.ones(4, 4)
    monkeypatch.setitem(type(module._native).meanwhile.__globals__, "LOOP_S", float("inf"))
    for _ in range(LOOP_CALLS - 2):
        module.matmul(x, x)
    assert not (log.exists() or is_native(module))
    for _ in range(3 * LOOP_CALLS):
        assert module.matmul(x, x).sum() == 64
    assert (is_native(module), module.go_native(), is_native(import_anew(tiny))) == (builds,) * 3
    assert len(log.read_text().split()) == 1


def test_slow_loops_go_on_beside_one_build_for_all_modules(tiny, compiler, tmp_path, monkeypatch):
    log = compiler(f'until [ -e {tmp_path}/go ]; do sleep 0.01; done; cp "$REAL" kernel.so')
    modules, x = [import_anew(tiny), import_anew(tiny)], torch.ones(4, 4)
    for module in modules:
        monkeypatch.setitem(type(module._native).meanwhile.__globals__, "LOOP_S", 0)
    for module in modules * LOOP_CALLS:
        module.matmul(x, x)
    (builder,) = (thread for thread in threading.enumerate() if str(tmp_path) in thread.name)
    assert not any(map(is_native, modules))
    (tmp_path / "go").touch()
    builder.join()
    for module in modules * LOOP_CALLS:
        module.matmul(x, x)
    assert all(map(is_native, modules)) and len(log.read_text().split()) == 1


def test_a_fork_during_the_build_costs_neither_side_the_native_path(tiny, compiler, tmp_path):
    log = compiler(f'until [ -e {tmp_path}/go ]; do sleep 0.01; done; cp "$REAL" kernel.so')
    script = f"""
import os, sys, time, product
product._native.build.start()
while not os.path.exists({str(log)!r}): time.sleep(0.01)
time.sleep(0.1)
if not os.fork(): sys.exit()
os.wait()
forked = os.fork()
open("{tmp_path}/go", "w").close()
assert product.go_native() and not (forked and os.wait()[1])
"""
    run_python(script, tiny.parent)


def test_a_program_that_ends_takes_the_build_and_its_files_along(tiny, compiler):
    log = compiler("exec sleep 200")
    script = "import os, time, product; product._native.build.start()\n"
    run_python(
        script + f"while not (os.path.exists({str(log)!r}) and os.path.getsize({str(log)!r})): time.sleep(0.01)",
        tiny.parent,
    )
    assert not psutil.pid_exists(int(log.read_text()))
    assert not list(Path(os.environ["GEMMSMITH_CACHE"]).iterdir())
