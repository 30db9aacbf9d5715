"""`use` with the shipped library, on a GPU that the program has not started, has nearly filled, or has divided."""

import os
import subprocess
import sys
import time

import pytest
import torch

import gemmsmith
from gemmsmith.artifact.library import shipped_libraries
from gemmsmith.targets import probe
from serving_support import either_hook  # noqa: F401

# ruff: noqa: F811

TRAIN = """
import contextlib, multiprocessing, os, sys, torch, gemmsmith

def multiply():
    x = torch.ones(2048, 2048, device="cuda")
    assert (x @ x)[0, 0].item() == 2048

way = sys.argv[1]
block = {"use": gemmsmith.use, "record": lambda: gemmsmith.record("w.json"), "run": contextlib.nullcontext}[way]
with block() as stats:
    assert not torch.cuda.is_initialized()
    worker = multiprocessing.get_context("fork").Process(target=multiply)
    worker.start(), worker.join()
    assert worker.exitcode == 0
    if not os.fork():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os._exit(torch.cuda.is_available())
    assert os.wait()[1] == 0
    multiply()
assert way != "use" or stats.hits == 1
"""


@pytest.fixture(autouse=True)
def _needs_the_shipped_library():
    if not any(library.fits(probe.describe(probe.resolve("cuda"))) for library in shipped_libraries().values()):
        pytest.skip("no shipped library fits this GPU")


@pytest.mark.parametrize("way", ["use", "run", "record"])
def test_the_program_can_still_fork_and_hide_gpus(way, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    command = [sys.executable, *["-m", "gemmsmith", "run"] * (way == "run"), "train.py", way]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_child_process_describes_the_gpus_as_torch_does():
    torch.cuda.init()
    assert probe.gpus_seen_by_a_child(os.environ.get("CUDA_VISIBLE_DEVICES")) == probe.visible_gpus()


@pytest.fixture
def allow():
    """allow(size_bytes) lets this process allocate only that much more. Other tests share the GPU."""

    def limit(size_bytes):
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, (torch.cuda.memory_reserved() + size_bytes) / total))

    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)
    torch.use_deterministic_algorithms(False)


def test_one_allocation_fails_and_serving_goes_on_when_there_is_room(either_hook, allow):
    a, b = torch.randn(2, 4096, 4096, device="cuda")
    expected, failures = (a @ b).cpu(), torch.cuda.memory_stats()["num_ooms"]
    with gemmsmith.use() as stats:
        allow(a.nbytes + (8 << 20))
        for _ in range(20):
            assert torch.equal((a @ b).cpu(), expected)
        assert (stats.hits, torch.cuda.memory_stats()["num_ooms"]) == (0, failures + 1)
        allow(1 << 40)
        deadline = time.monotonic() + 10
        while not stats.hits and time.monotonic() < deadline:
            (a @ b)[0, 0].item()
    assert stats.hits == 1


@pytest.mark.parametrize("masked", [False, True])
def test_deterministic_bits_do_not_depend_on_free_memory(either_hook, allow, masked):
    a, b = torch.randn(2, 4096, 4096, device="cuda")
    if masked:  # so that some outputs are repaired
        a[::7, 0], b[0] = 1e30, 0
    torch.use_deterministic_algorithms(True)
    with gemmsmith.use() as stats:
        roomy = (a @ b).cpu()
        allow(a.nbytes + (8 << 20))
        with pytest.warns(UserWarning, match="host's memory"):
            tight = [(a @ b).cpu() for _ in range(2)]
    assert all(torch.equal(one, roomy) for one in tight)
    assert stats.hits == 3


GREEN = """
import torch, gemmsmith
from torch.cuda.green_contexts import GreenContext
shapes = [(2048, 2048, 2048), (4096, 4096, 4096), (1024, 1024, 16384), (512, 4096, 65536)]
pairs = [(torch.randn(k, m, device="cuda").T, torch.randn(k, n, device="cuda")) for m, n, k in shapes]
exact = [a[:64].double() @ b.double() for a, b in pairs]
torch.cuda.synchronize()
context = GreenContext.create(num_sms=8, device_id=0)
with gemmsmith.use() as stats:
    context.set_context()
    results = [(a @ b, torch.ones(len(a), b.shape[1], device="cuda").addmm_(a, b) - 1) for a, b in pairs]
    torch.cuda.synchronize()
    context.pop_context()
    hits = stats.hits
    pairs[1][0] @ pairs[1][1]
for both, want in zip(results, exact):
    assert all((c[:64] - want).norm() < 1e-5 * want.norm() for c in both)
assert (stats.hits, stats.hits + stats.misses) == (hits + 1, 9)
print(stats)
"""


def test_a_small_green_context_gets_right_results():
    pytest.importorskip("torch.cuda.green_contexts")
    result = subprocess.run([sys.executable, "-c", GREEN], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    print(result.stdout)
