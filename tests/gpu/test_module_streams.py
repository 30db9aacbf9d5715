"""A generated module on streams, on threads and in CUDA graphs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from module_support import (
    EACH_ONCE,
    PATHS,
    K,
    M,
    N,
    assert_product,
    expects_general,
    folder_of,
    forcing_repair,
    normal,
    on_path,
    ragged,
    run_python,
    same_bits,
)

from gemmsmith.artifact.manifest import read_manifest
from support import fresh

pytestmark = expects_general

DELAY_CYCLES = 1_000_000_000  # about half a second
KERNELS = {"tuned": (M, EACH_ONCE), "general": (M + 1, {"general": 3})}  # rows, and the launches of a step
both_kernels = pytest.mark.parametrize(("rows", "launches"), KERNELS.values(), ids=KERNELS)


@pytest.fixture(params=PATHS)
def module(request, make_module):
    """With every kernel loaded already: the driver waits for the device when it loads one."""
    module = ragged(make_module, "cuda")
    for rows, _ in KERNELS.values():
        step(module, *inputs(rows))
    torch.cuda.synchronize()
    with on_path(request.param, fresh(module)):
        yield module


def inputs(rows=M, seed=0):
    return normal("cuda", (rows, K), (K, N), (rows, N), seed=seed)


def step(module, a, b, grad):
    a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
    c = module.matmul(a, b)
    return c.detach(), *torch.autograd.grad(c, (a, b), grad)


def assert_step(results, a, b, grad):
    for got, factors in zip(results, [(a, b), (grad, b.T), (a.T, grad)], strict=True):
        assert_product(got, *factors)


def times(launches, count):
    return {name: each * count for name, each in launches.items()}


@both_kernels
def test_work_joins_the_current_stream_and_nothing_waits_for_it(module, rows, launches):
    values, stream = inputs(rows), torch.cuda.Stream()
    late = [torch.zeros_like(x) for x in values]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(module, *late)  # the allocator now holds memory for this stream
        torch.cuda._sleep(DELAY_CYCLES)
        for x, value in zip(late, values, strict=True):
            x.copy_(value)  # a kernel on any other stream reads zeros
        results = step(module, *late)
    assert not stream.query()
    torch.cuda.synchronize()
    assert_step(results, *values)
    assert module.launches == times(launches, 2)


def test_two_streams_at_once(module):
    streams, sets = [torch.cuda.Stream(), torch.cuda.Stream()], [inputs(seed=1), inputs(seed=2)]
    wants, results = [step(module, *values) for values in sets], []
    torch.cuda._sleep(DELAY_CYCLES // 4)
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())  # both queues fill up, then start together
    for _ in range(20):
        for stream, values, want in zip(streams, sets, wants, strict=True):
            with torch.cuda.stream(stream):
                results.append((step(module, *values), want))
    torch.cuda.synchronize()
    assert all(all(map(same_bits, got, want)) for got, want in results)
    assert module.launches == times(EACH_ONCE, 42)


@pytest.mark.parametrize("own_streams", [True, False])
def test_threads_at_once(module, own_streams):
    sets = [inputs(seed=seed) for seed in range(4)]
    wants, together = [step(module, *values) for values in sets], threading.Barrier(4, timeout=60)
    torch.cuda.synchronize()

    def work(values):
        together.wait()
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            return [step(module, *values) for _ in range(25)]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, sets))
    torch.cuda.synchronize()
    assert all(all(map(same_bits, got, want)) for gots, want in zip(results, wants, strict=True) for got in gots)
    assert module.launches == times(EACH_ONCE, 104)


@both_kernels
def test_a_graph_replays_with_changed_inputs(module, rows, launches):
    static, graph, stream = inputs(rows), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(module, *static)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(module, *static)
    assert module.launches == times(launches, 2)

    a, b, grad = inputs(rows, seed=1)
    hard_a, hard_b = forcing_repair(a, b)
    for values in [
        (a, b, grad),
        (hard_a, hard_b, grad),
        (torch.cat([hard_a[:1], a[1:]]), hard_b, grad),
        inputs(rows, 2),
    ]:
        for x, value in zip(static, values, strict=True):
            x.copy_(value)
        graph.replay()
        assert_step(captured, *values)
        assert all(map(same_bits, captured, step(module, *values)))
    assert module.launches == times(launches, 6)


def test_workspace_comes_from_torch_and_goes_back(module):
    a, b, _ = inputs()
    workspace_bytes = read_manifest(folder_of(module)).kernels["forward"].workspace_bytes

    def requested_bytes(kind):
        return torch.cuda.memory_stats()[f"requested_bytes.all.{kind}"]

    allocated, freed = requested_bytes("allocated"), requested_bytes("freed")
    c = module.matmul(a, b)
    assert requested_bytes("allocated") - allocated == workspace_bytes + c.nbytes
    assert requested_bytes("freed") - freed >= workspace_bytes
    assert not any("cudaMalloc" in source.read_text() for source in folder_of(module).glob("*.cu"))
    assert module.launches == {"forward": 1}


FIRST_WORK = f"""
import threading, torch
from product import launches, matmul
a, b = torch.ones({M}, {K}, device="cuda", requires_grad=True), torch.ones({K}, {N}, device="cuda", requires_grad=True)
grad, results = torch.ones({M}, {N}, device="cuda"), []
spare = [torch.empty(2**19, dtype=torch.uint8, device="cuda") for _ in range(16)], torch.empty(2**24, device="cuda")
del spare  # the new threads find cached memory, so not even an allocation binds their context
thread = threading.Thread(target=lambda: results.append(matmul(a, b)))
thread.start()
thread.join()
results += torch.autograd.grad(results[0], (a, b), grad)
print(*(x.detach().cpu().unique().item() for x in results), *sorted(launches))
"""


def test_first_cuda_work_on_a_new_thread_and_on_autograds(module):
    output = run_python(FIRST_WORK, folder_of(module).parent)
    assert output.split() == [f"{K}.0", f"{N}.0", f"{M}.0", "forward", "grad_a", "grad_b"]
