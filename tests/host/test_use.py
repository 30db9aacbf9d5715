"""gemmsmith.use on real kernels. Their timings are planted, so that who wins does not depend on this machine."""

import functools
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gemmsmith
from gemmsmith.runtime.cache import cached_library
from gemmsmith.runtime.tether import tethered
from gemmsmith.serving import native, server, using
from gemmsmith.serving.stats import MOST_LINES
from serving_support import assert_close, either_hook, layer, plant, step  # noqa: F401
from support import arch_of, emit

# ruff: noqa: F811


@pytest.fixture(scope="module")
def winners(device, tmp_path_factory):
    out = tmp_path_factory.mktemp("winners")
    family = "wgmma" if arch_of(device) == "sm_90a" else None
    plant(
        emit(out, "40x48", "56x48", arch_of(device), "layer", family, transpose_b=True, bias=True, dynamic_rows=True),
        device,
    )
    plant(emit(out, "3x8x16", "3x16x24", arch_of(device), "stack", backward=False), device)
    if device == "cuda":
        plant(emit(out, "40x48", "48x56", arch_of(device), "halves", backward=False, dtype="bfloat16"), device)
    return out


def test_an_unchanged_model_runs_on_the_winners_and_compiles_nothing(winners, layer, device, either_hook, monkeypatch):
    x, a, b = (torch.randn(shape, device=device) for shape in ((3, 11, 48), (3, 8, 16), (3, 16, 24)))
    with gemmsmith.use(winners) as stats, monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", None)
        results, stacked = step(layer, x), a @ b
    assert (stats.hits, stats.misses) == (4, 0)
    assert_close(results, layer, x)
    torch.testing.assert_close(stacked, a @ b)


def test_misses_have_reasons_and_torchs_own_bits(winners, layer, device, either_hook):
    x = torch.randn(200, 96, device=device)
    calls = {
        "not tuned": lambda: x @ x.T,
        "not measured to be faster at this size": lambda: layer(x[:, :48].contiguous()),
        "an operand is strided or broadcast": lambda: layer(x[:40, :48]),
        "addmm with a scale or a whole matrix to add": lambda: torch.addmm(
            layer.bias, x[:20].view(40, 48), layer.weight.T, alpha=2
        ),
        "no kernels for this dtype or precision": lambda: x.double() @ x.double().T,
    }
    with gemmsmith.use(winners) as stats:
        results = [call() for call in calls.values()]
    assert (stats.hits, stats.reasons) == (0, dict.fromkeys(calls, 1))
    assert all(torch.equal(result, call()) for result, call in zip(results, calls.values(), strict=True))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"own_us": 19.9}, "torch is as fast or faster"),
        ({"sustained_us": 25.0}, "torch is as fast or faster"),
        ({"name": "another card", "units": 1000}, "tuned on another device"),
        (None, "edited since it was measured"),
    ],
)
def test_only_a_measured_win_takes_a_product(winners, layer, device, tmp_path, change, reason):
    folders = shutil.copytree(winners, tmp_path / "winners")
    if change:
        plant(folders / "layer", device, **change)
    else:
        next((folders / "layer").glob("forward.*")).write_text("// gone")
    with gemmsmith.use(folders) as stats:
        layer(torch.randn(40, 48, device=device))
    assert (stats.hits, stats.reasons) == (0, {reason: 1})


def test_repeated_misses_are_all_counted_and_hide_no_hit(winners, layer, device):
    a, b = torch.randn(3, 8, 16, device=device), torch.randn(3, 16, 24, device=device)
    other = a[:, :7].contiguous()
    expected = other @ b
    with gemmsmith.use(winners) as stats:
        for _ in range(5):
            assert torch.equal(other @ b, expected)
            a @ b
        with pytest.raises(RuntimeError):
            torch.bmm(other, b.double())
    assert stats.hits == 5
    assert stats.reasons == {"not tuned": 5}  # the call that torch refused is no product


def test_a_repeated_call_stays_out_of_python_on_every_thread(winners, device, monkeypatch):
    a, bias, seen = torch.randn(5, 5, device=device), torch.randn(5, device=device), []
    decide = server.Server.decide
    monkeypatch.setattr(server.Server, "decide", lambda *arguments: seen.append(1) or decide(*arguments))
    left, right = torch.ones(3, 8, 16, device=device), torch.ones(3, 16, 24, device=device)
    calls = [
        lambda: left @ right,
        lambda: a @ a,
        lambda: a @ a.T,
        lambda: torch.mm(a, a, out=torch.empty_like(a)),
        lambda: torch.addmm(bias, a, a),
        lambda: torch.addmm(bias, a, a, alpha=2),
    ]
    expected = [call() for call in calls]
    with gemmsmith.use(winners) as stats, ThreadPoolExecutor(4) as pool:
        results = [call() for call in calls] + list(pool.map(lambda call: call(), calls * 50))
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            a @ a[:4]
    assert (len(seen), stats.hits) == (len(calls), 51)
    assert all(map(torch.equal, results, expected * 51))
    assert stats.reasons == {"not tuned": 204, "addmm with a scale or a whole matrix to add": 51}


def test_a_product_may_outlast_the_block(winners, device, either_hook, monkeypatch):
    a, entered, ended = torch.randn(5, 5, device=device), threading.Event(), threading.Event()
    decide = server.Server.decide

    def linger(*arguments):
        result = decide(*arguments)
        entered.set()
        assert ended.wait(60)
        return result

    monkeypatch.setattr(server.Server, "decide", linger)
    with ThreadPoolExecutor(1) as pool:
        with gemmsmith.use(winners):
            product = pool.submit(torch.mm, a, a)
            assert entered.wait(60)
        ended.set()
    assert torch.equal(product.result(), a @ a)


def test_the_cached_hook_serves_without_a_compiler_and_a_missing_one_says_why(tmp_path, monkeypatch):
    built = cached_library(*native.hook_recipe())
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    assert cached_library(*native.hook_recipe()) == built
    monkeypatch.setenv("GEMMSMITH_CACHE", str(tmp_path))
    assert "no C++ compiler" in native.native_hook.__wrapped__()


def test_a_hook_that_cannot_be_built_costs_one_warning(winners, layer, device, monkeypatch):
    monkeypatch.setattr(native, "hook_recipe", lambda: ("#include <moved_header.h>\n", "host", ()))
    monkeypatch.setattr(using, "native_hook", functools.cache(native.native_hook.__wrapped__))
    monkeypatch.setattr(using, "_said", set())
    x = torch.randn(40, 48, device=device)
    with pytest.warns(UserWarning, match="(?s)microseconds longer.*moved_header") as warned:
        for _ in range(2):
            with gemmsmith.use(winners) as stats:
                results, missed = step(layer, x), [x @ x.T for _ in range(4)]
    assert (len(warned), stats.hits, stats.reasons) == (1, 3, {"not tuned": 4})
    assert_close(results, layer, x)
    assert torch.equal(missed[-1], x @ x.T)


def test_with_nothing_to_win_torch_is_not_hooked(winners, layer, device, tmp_path):
    plant(shutil.copytree(winners / "layer", tmp_path / "layer"), device, own_us=30.0)
    with pytest.warns(UserWarning, match="can serve on .*: torch is as fast"), gemmsmith.use(tmp_path) as stats:
        layer(torch.randn(40, 48, device=device))
    assert (stats.hooked, stats.hits, stats.misses) == (False, 0, 0)
    assert list(stats.passed_over.values()) == ["torch is as fast or faster"] * 3
    assert "forward." in str(stats)


def test_torch_is_restored_after_an_exception(winners, layer, device):
    x = torch.randn(40, 48, device=device)
    with pytest.raises(gemmsmith.InputError, match="nested"), gemmsmith.use(winners) as stats:
        layer(x)
        gemmsmith.use(winners).__enter__()
    layer(x)
    with gemmsmith.use(winners) as again:
        layer(x)
    assert (stats.hits, again.hits) == (1, 1)


def test_autocast_and_tf32_keep_their_meaning(winners, layer, device):
    a, b = torch.randn(40, 48, device=device), torch.randn(48, 56, device=device)
    with gemmsmith.use(winners) as stats, torch.autocast(device, torch.bfloat16):
        rounded = a @ b
    assert stats.hits == (device == "cuda")
    torch.testing.assert_close(rounded, a.bfloat16() @ b.bfloat16())
    torch.set_float32_matmul_precision("high")
    try:
        with gemmsmith.use(winners) as stats:
            layer(a)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert stats.reasons == ({"tuned at another precision than torch is set to": 1} if device == "cuda" else {})


# A rank waits to be killed: torch 2.13 can deadlock in freeing a gloo group, whose threads need the GIL to end.
RANK = """
import datetime, signal, sys, torch, gemmsmith
winners, folder, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
layer, inputs = torch.load(f"{folder}/given.pt", weights_only=False)
torch.distributed.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(minutes=3), 2, rank)
model = torch.nn.parallel.DistributedDataParallel(layer)
with gemmsmith.use(winners) as stats:
    model(inputs[rank]).square().sum().backward()
torch.save((stats.hits, stats.misses, layer.weight.grad), f"{folder}/{rank}.pt")
print("saved", flush=True)
signal.pause()
"""


def test_two_ranks_of_distributed_data_parallel_average_the_winners_gradients(
    winners, layer, device, tmp_path, monkeypatch
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    inputs = torch.randn(2, 40, 48, device=device)
    torch.save((layer, inputs), tmp_path / "given.pt")
    command = [sys.executable, "-c", RANK, winners, tmp_path]
    with (
        tethered([*command, "0"], stdout=subprocess.PIPE) as first,
        tethered([*command, "1"], stdout=subprocess.PIPE) as second,
    ):
        assert first.stdout.readline() == second.stdout.readline() == b"saved\n"
    exact = step(layer.double(), inputs.double())[2] / 2
    for rank in range(2):
        hits, misses, gradient = torch.load(tmp_path / f"{rank}.pt")
        assert (hits, misses) == (2, 0)
        assert (gradient - exact).norm() < 1e-6 * exact.norm()


def test_out_is_written_in_place_or_left_to_torch(winners, device, either_hook):
    a, b = torch.randn(3, 8, 16, device=device), torch.randn(3, 16, 24, device=device)
    size, room = 3 * 8 * 24, a.new_empty(2000)
    room[: a.numel()] = a.flatten()
    calls = [
        (a, a.new_empty(3, 8, 24)),
        (room[: a.numel()].view_as(a), room[1024 : 1024 + size].view(3, 8, 24)),
        (a, a.new_empty(0)),
        (a, a.new_empty(3, 24, 8).mT),
        (a, a.new_empty(size + 1)[1:].view(3, 8, 24)),
    ]
    with gemmsmith.use(winners) as stats:
        assert all(torch.bmm(left, b, out=out) is out for left, out in calls)
    assert (stats.hits, stats.misses) == (1, 4)
    for _, out in calls:
        torch.testing.assert_close(out, a @ b)


def test_endless_new_sizes_keep_the_stats_readable(winners, layer, device, either_hook, monkeypatch):
    monkeypatch.setattr("gemmsmith.runtime.plan.MOST_REMEMBERED", 8)
    inputs = [torch.randn(rows, 48, device=device) for rows in range(10, 30)]
    with gemmsmith.use(winners) as stats:
        results = [step(layer, x) for x in inputs]
    assert (stats.hits, stats.misses) == (30, 30)
    assert str(stats).splitlines()[MOST_LINES + 2] == "  and 10 more"
    for result, x in zip(results, inputs, strict=True):
        assert_close(result, layer, x)


def test_a_failed_build_is_reported_on_entry(winners, device, tmp_path, monkeypatch):
    (tmp_path / "cache").write_text("not a folder")
    monkeypatch.setenv("GEMMSMITH_CACHE", str(tmp_path / "cache"))
    with pytest.raises(gemmsmith.GemmsmithError, match="cannot build the winners in"), gemmsmith.use(winners):
        pytest.fail("the block must not run")


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torch_compile(winners, layer, device, backend):
    x, compiled = torch.randn(40, 48, device=device), torch.compile(layer, backend=backend, fullgraph=True)
    with gemmsmith.use(winners) as stats:
        results = step(compiled, x)
    assert (stats.hits, stats.misses) == (3, 0)
    assert_close(results, layer, x)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_cuda_graphs(winners, layer, device, either_hook):
    x, graph = torch.zeros(40, 48, device=device), torch.cuda.CUDAGraph()
    with gemmsmith.use(winners) as stats, torch.no_grad(), torch.cuda.graph(graph):
        y = layer(x)
    x.normal_()
    graph.replay()
    assert stats.hits == 1
    torch.testing.assert_close(y, layer(x))
