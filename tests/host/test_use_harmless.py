"""`use` starts no CUDA, and outlasts a shortage of memory and a refused launch."""

import os
import subprocess
import time

import pytest
import torch

import gemmsmith
from gemmsmith.serving import using
from gemmsmith.serving.stats import SHORT_OF_MEMORY
from serving_support import either_hook, plant_library  # noqa: F401

# ruff: noqa: F811

DRIVER = r"""
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <unistd.h>
extern "C" {
int cuInit(int) { FILE* log = fopen(getenv("STARTED_IN"), "a"); fprintf(log, "%d\n", getpid()); return fclose(log); }
int cuDeviceGetCount(int* count) { *count = strlen(getenv("CUDA_VISIBLE_DEVICES")); return 0; }
int cuDeviceGet(int* device, int index) { *device = getenv("CUDA_VISIBLE_DEVICES")[index]; return 0; }
int cuDeviceGetName(char* name, int, int device) { sprintf(name, "Card %c", device); return 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { *bytes = 40ull << 30; return 0; }
int cuDeviceGetAttribute(int* value, int which, int) { *value = which == 75 ? 8 : which == 76 ? 6 : 82; return 0; }
}
"""


def test_entering_learns_of_the_gpus_without_starting_cuda(tmp_path, monkeypatch):
    subprocess.run(["g++", "-xc++", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", "-"], input=DRIVER.encode())
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("STARTED_IN", str(tmp_path / "pids"))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    for name in ("_lazy_init", "is_available", "device_count", "get_device_properties"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: pytest.fail(f"torch.cuda.{name} may start CUDA"))
    for selection in "xy":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", selection)
        with pytest.warns(UserWarning, match=f"measured for Card {selection}"), gemmsmith.use():
            pass
    assert str(os.getpid()) not in (tmp_path / "pids").read_text().split()


def troubled(code):
    """With 8 rows, the kernel wants a petabyte. With 9, it writes NaN to a CPU's result, and is refused. With 10, it
    fails after it has written the addend."""
    code = code.replace("gemmsmith_workspace_bytes(", "usual_bytes(").replace("gemmsmith_launch(", "usual_launch(")
    return f"""{code}
    extern "C" int64_t gemmsmith_workspace_bytes(const Call* call) {{
      return call->m == 8 ? 1ll << 50 : usual_bytes(call);
    }}
    extern "C" const char* gemmsmith_launch(const Call* call) {{
      if (call->m == 10) return usual_launch(call), kOverwritten;
      if (call->m != 9) return usual_launch(call);
      if (call->c != call->addend && {int("cuda_runtime" not in code)}) __builtin_memset(call->c, 255, 4 * call->n);
      return "no such cluster fits";
    }}
    """


@pytest.fixture(scope="module")
def library(device, tmp_path_factory):
    return plant_library(tmp_path_factory.mktemp("troubled") / "any", device, troubled)


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setattr(torch, "use_deterministic_algorithms", torch._C._set_deterministic_algorithms)  # no Inductor
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


def test_a_workspace_that_does_not_fit_is_not_tried_on_every_call(library, device, either_hook):
    x, start = torch.randn(16, 16, device=device), time.monotonic()
    with (
        gemmsmith.use(library) as stats,
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as run,
    ):
        results = [x[:8] @ x for _ in range(100)]
        x @ x
    tries = sum(event.name.startswith("gemmsmith::") for event in run.events()) - 1
    assert 0.05 * 4 ** (tries - 2) <= time.monotonic() - start  # each pause is four times the last
    assert torch.equal(results[-1], x[:8] @ x)
    assert (stats.hits, stats.reasons) == (1, {SHORT_OF_MEMORY: 100}) and stats.workspace_bytes < 1 << 30


def test_a_gpu_is_tried_again_only_when_it_has_room(monkeypatch):
    from gemmsmith.serving import shortage

    clock, free = [100.0], [60]
    monkeypatch.setattr(shortage.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(shortage, "free_bytes", lambda device: free[0])
    gpu, need = shortage.Shortage(torch.device("cuda")), shortage.MemoryNeed(result_bytes=50, extra_bytes=100)
    assert gpu.wait_s(need) == 0
    gpu.note_failure(need)
    clock[0] += 3600
    assert gpu.wait_s(need) > 0 == gpu.wait_s(need._replace(extra_bytes=5))
    free[0] = 160
    assert gpu.wait_s(need) == 0


def test_serving_goes_on_once_the_workspace_fits(library, device, either_hook, monkeypatch):
    from gemmsmith.ops.matmul.runtime.kernel import Launcher

    x, plan = torch.randn(16, 16, device=device), Launcher.plan
    with gemmsmith.use(library) as stats:
        with monkeypatch.context() as patch:
            patch.setattr(Launcher, "plan", lambda *given: plan(*given)._replace(workspace_bytes=1 << 50))
            x @ x
        time.sleep(0.06)
        x @ x
    assert (stats.hits, stats.misses) == (1, 1)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_deterministic_bits_never_fall_back_to_torchs(library, device, either_hook, deterministic):
    x = torch.randn(16, 16)
    with gemmsmith.use(library) as stats:
        x[:8] @ x
        deterministic(True)
        x @ x
        with pytest.raises(torch.OutOfMemoryError, match="use_deterministic_algorithms"):
            x[:8] @ x
    assert (stats.hits, stats.misses) == (1, 1)


def test_deterministic_calls_that_need_a_copy_always_stay_with_torch(library, device, either_hook, deterministic):
    side = 2048 if device == "cuda" else 512
    x = torch.ones(side, side, device=device)
    with gemmsmith.use(library) as stats:
        for setting in (False, True):
            deterministic(setting)
            x.clone().addmm_(x, x.T)  # which is mirrored before it is added
            x.clone().addmm_(x, x)
    assert stats.hits == 3 and ["deterministic" in reason for reason in stats.reasons] == [True]


def test_a_refused_launch_goes_to_torch_and_spoils_no_addend(library, device, either_hook, monkeypatch):
    monkeypatch.setattr("gemmsmith.ops.matmul.call.SURE", 0)
    monkeypatch.setattr(using, "_said", {using.SLOWER + "planted"})
    a, b, c = (torch.randn(shape, device=device) for shape in ((9, 1024), (1024, 512), (9, 512)))
    calls = [
        lambda: a @ b,
        lambda: torch.mm(a, b, out=torch.empty_like(c)),
        lambda: torch.addmm(c[0], a, b),
        lambda: c.clone().addmm_(a, b, alpha=2),
        lambda: c.clone().addmm_(a, b, beta=0),
        lambda: torch.addmm(c, a, b, out=torch.empty_like(c)),
    ]
    with pytest.warns(UserWarning, match="no such cluster fits"), gemmsmith.use(library) as stats:
        results = [call() for call in calls * 2]
    assert all(torch.equal(result, call()) for result, call in zip(results, calls * 2, strict=True))
    assert (stats.hits, stats.reasons) == (0, {"the launch was refused: no such cluster fits": 12})


def test_a_launch_that_fails_halfway_in_place_is_not_added_again(library, device, either_hook):
    a, b, c = (torch.ones(shape, device=device) for shape in ((10, 8), (8, 12), (10, 12)))
    with gemmsmith.use(library):
        a[:7] @ b
        with pytest.raises(RuntimeError, match="partly overwritten"):
            c.addmm_(a, b)
    assert (c == 9).all()


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_gpus_workspace_moves_to_the_host_with_a_warning(library, device, deterministic, monkeypatch):
    from gemmsmith.ops.matmul.serving.launching import Operands
    from gemmsmith.ops.matmul.serving.sites import SITES

    server, x = using.Service(library, False).server, Operands(*torch.ones(2, 16, 16))
    product = SITES[0].describe(x, "cpu")
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    deterministic(True)
    assert not server.decide(SITES[0], product, x, None, False).launch.workspace_on_host
    with pytest.warns(UserWarning, match="host's memory"):
        decision = server.decide(SITES[0], product, x, None, True)
    assert decision.launch.workspace_on_host and decision.until_ns
