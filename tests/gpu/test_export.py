"""An exported file on a GPU, run as KernelBench's evaluator runs it."""

import os
import re

import ninja
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from gemmsmith.artifact.export import export
from gemmsmith.fusing.problem_file import read_problem_file
from gemmsmith.tuning import tuner
from gemmsmith.tuning.request import Request
from support import arch_of

REFERENCE = """\
import torch

M, K, N = 1024, 1536, 1280

class Model(torch.nn.Module):
    def forward(self, A, B):
        return torch.matmul(A, B.T)

def get_inputs():
    return [torch.rand(M, K), torch.rand(N, K)]

def get_init_inputs():
    return []
"""


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    out = tmp_path_factory.mktemp("export")
    (out / "problem.py").write_text(REFERENCE)
    problem, model = read_problem_file(out / "problem.py")
    export(tuner.emit(Request(problem, "product", out, model=model), arch_of("cuda")), out / "solution.py")
    return (out / "solution.py").read_text()


@pytest.fixture(scope="module")
def evaluated(text, tmp_path_factory):
    """The globals that the reference and the solution share."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path_factory.mktemp("extensions")))
        patch.setenv("PATH", ninja.BIN_DIR, prepend=os.pathsep)
        names = {}
        exec(REFERENCE, names)
        exec(text, names)
        yield names


@pytest.fixture
def names(evaluated):
    evaluated["launches"].clear()
    return evaluated


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_matches_the_reference(names):
    inputs = [x.cuda() for x in names["get_inputs"]()]
    assert_close(names["ModelNew"](*names["get_init_inputs"]()).cuda()(*inputs), names["Model"]()(*inputs))
    assert names["launches"] == {"forward": 1}


def test_gradients(names):
    inputs = [x.cuda().requires_grad_() for x in names["get_inputs"]()]
    grad = torch.rand(names["M"], names["N"], device="cuda")
    assert_close(*(torch.autograd.grad(names[model]()(*inputs), inputs, grad) for model in ("ModelNew", "Model")))
    assert names["launches"] == {"forward": 1, "grad_a": 1, "grad_b": 1}


def test_another_size(names):
    a, b = torch.rand(301, 77, device="cuda"), torch.rand(129, 77, device="cuda")
    with pytest.warns(UserWarning, match="general kernel"):
        assert_close(names["ModelNew"]()(a, b), names["Model"]()(a, b))
    assert names["launches"] == {"general": 1}


def test_cpu_inputs(names):
    inputs = names["get_inputs"]()
    assert_close(names["ModelNew"]()(*inputs), names["Model"]()(*inputs).cuda())
    assert names["launches"] == {"forward": 1}


def test_only_its_own_kernels_run(names):
    inputs = [x.cuda().requires_grad_() for x in names["get_inputs"]()]
    grad = torch.rand(names["M"], names["N"], device="cuda")

    def step():
        torch.autograd.grad(names["ModelNew"]()(*inputs), inputs, grad)
        torch.cuda.synchronize()

    step()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        step()
    events = profiler.events()
    kernels = {event.name for event in events if event.device_type == torch.autograd.DeviceType.CUDA}
    assert kernels, "the profiler saw no kernel at all"
    assert [name for name in kernels if re.search("cublas|cutlass|xmma|nvjet|sgemm|splitKreduce", name)] == []
    assert not {event.name for event in events} & {"aten::mm", "aten::bmm", "aten::addmm", "aten::matmul"}


def test_rejected_words_are_absent(text):
    assert re.findall(r"\b(?:try|except|pass|threading)\b", text) == []
    assert "__global__" in text and "load_inline" in text
