"""Exported files, run as KernelBench's evaluator runs them. The CPU target builds them for real."""

import ast
import contextlib
import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import ninja
import pytest
import torch
from torch.utils import cpp_extension

from gemmsmith.artifact.export import export, literal
from gemmsmith.artifact.manifest import read_manifest
from gemmsmith.errors import InputError
from gemmsmith.fusing.problem_file import read_problem_file
from gemmsmith.runtime import inline
from gemmsmith.runtime.code import read_code
from gemmsmith.runtime.toolchain import find_compiler
from gemmsmith.tuning import tuner
from gemmsmith.tuning.request import Request
from support import REJECTED, ROOT, emit, in_process, needs_nvcc

REFERENCE = """\
import torch
from torch.nn import Linear

M, K, N = 24, 40, 56
lower, Path, Kernel = -1, "a", "b"

class Model(torch.nn.Module):
    def __init__(self, k, n):
        super().__init__()
        self.fc = Linear(k, n)

    def forward(self, x):
        return torch.nn.functional.gelu(self.fc(x))

def get_inputs():
    return [torch.rand(M, K) + lower]

def get_init_inputs():
    return [K, N]
"""


def test_no_kernel_template_holds_a_rejected_word():
    """Whichever config wins, its comments are exported too."""
    folders = ("include", "matmul/common", "matmul/cpu", "matmul/cuda", "matmul/include")
    templates = [path for folder in folders for path in (ROOT / "templates" / folder).rglob("*.*")]
    assert templates and [path.name for path in templates if re.search(REJECTED, path.read_text())] == []


@pytest.fixture(scope="module", autouse=True)
def builds(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path_factory.mktemp("built extensions")))
        patch.setenv("PATH", ninja.BIN_DIR, prepend=os.pathsep)
        yield


def exported(folder):
    export(folder, folder.parent / "solution.py")
    return (folder.parent / "solution.py").read_text()


def from_file(path, out, arch):
    problem, model = read_problem_file(path)
    return tuner.emit(Request(problem, "product", out, model=model), arch)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return emit(tmp_path_factory.mktemp("plain"), "33x20", "47x20", transpose_b=True)


@pytest.fixture(scope="module")
def solution(plain):
    names = {}
    exec(exported(plain), names)
    return names


def test_the_tuned_problem_and_its_gradients_in_an_empty_dict(solution):
    a, b = torch.rand(33, 20, requires_grad=True), torch.rand(47, 20, requires_grad=True)
    solution["launches"].clear()
    ours, theirs = solution["ModelNew"]()(a, b), a @ b.T
    torch.testing.assert_close(ours, theirs)
    grad = torch.randn(33, 47)
    torch.testing.assert_close(torch.autograd.grad(ours, (a, b), grad), torch.autograd.grad(theirs, (a, b), grad))
    assert solution["launches"] == {"forward": 1, "grad_a": 1, "grad_b": 1}


def test_another_size_builds_only_the_general_kernel(plain, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    names = {}
    exec(exported(plain), names)
    a, b = torch.rand(2, 5, 9), torch.rand(4, 9)
    with pytest.warns(UserWarning, match="general kernel"):
        torch.testing.assert_close(names["ModelNew"]()(a, b), a @ b.T)
    assert [path.suffix for path in tmp_path.iterdir()] == [".so"]


def test_a_built_kernel_needs_no_compiler(plain, solution, monkeypatch):
    a, b = torch.rand(33, 20), torch.rand(20, 47)
    expected, names = solution["matmul"](a, b), {}
    monkeypatch.setenv("PATH", "")
    exec(exported(plain), names)
    assert torch.equal(names["matmul"](a, b), expected)


def test_torch_compile_sees_through_it(solution):
    a, b = torch.rand(33, 20), torch.rand(47, 20)
    model = torch.compile(solution["ModelNew"](), backend="eager", fullgraph=True)
    torch.testing.assert_close(model(a, b), a @ b.T)


def test_after_the_reference_in_one_dict(tmp_path):
    (tmp_path / "problem.py").write_text(REFERENCE)
    names = {}
    exec(REFERENCE, names)
    before = dict(names)
    exec("import os\n" + exported(from_file(tmp_path / "problem.py", tmp_path, "cpu")), names)
    assert all(names[name] is value for name, value in before.items())

    results = []
    (x,) = names["get_inputs"]()
    for model in (names["Model"], names["ModelNew"]):
        torch.manual_seed(42)
        model = model(*names["get_init_inputs"]())
        y = model(x)
        y.square().sum().backward()
        results.append({"y": y, **{key: weight.grad for key, weight in model.named_parameters()}})
    torch.testing.assert_close(*results)
    assert names["launches"] == {"forward": 1, "grad_b": 1}


def test_a_killed_build_does_not_hang_the_next(plain, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    text = exported(plain)
    script = "exec(open('solution.py').read()); import torch; ModelNew()(torch.rand(33, 20), torch.rand(47, 20))"
    with subprocess.Popen([sys.executable, "-c", script], cwd=plain.parent, start_new_session=True) as child:
        while child.poll() is None and not list(tmp_path.glob("*/build.ninja")):
            time.sleep(0.005)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    assert child.returncode == -signal.SIGKILL and not list(tmp_path.glob("*.so"))

    names = {}
    exec(text, names)
    a, b = torch.rand(33, 20), torch.rand(47, 20)
    torch.testing.assert_close(names["ModelNew"]()(a, b), a @ b.T)


@pytest.mark.parametrize("example", ["square", "irregular", "transposed", "folded", "linear_gelu"])
def test_what_the_static_check_wants(tmp_path, example):
    folder = from_file(ROOT / "docs" / "examples" / f"{example}.py", tmp_path, "sm_90a")
    text = exported(folder)
    assert re.findall(REJECTED, text) == []
    assert "__global__" in text and "load_inline(" in text and str(tmp_path) not in text
    tree = ast.parse(text)
    assert "lo = half(" in ast.get_docstring(tree)
    modules = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    assert {module.partition(".")[0] for module in modules} - sys.stdlib_module_names == {"torch"}

    names = {}
    exec(text, names)  # needs no GPU and no compiler
    kernels = (name for name in read_manifest(folder).sources if not name.startswith(("runtime/", "__init__.py")))
    assert names["_GEMMSMITH_SOURCES"] == {name: (folder / name).read_text() for name in kernels}


@needs_nvcc
def test_a_cuda_source_builds_through_load_inline(tmp_path, monkeypatch):
    """A CPU-only torch has no CUDA libraries to link, so empty ones stand in. The kernels call nothing in them."""
    for name in ("c10_cuda", "torch_cuda"):
        (tmp_path / f"lib{name}.so").write_text("INPUT(-lm)")
    monkeypatch.setenv("LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5")
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(Path(find_compiler("sm_90a").command[0]).parents[1]))
    source = read_code(emit(tmp_path, "512x512", "512x512", "sm_90a", family="wgmma") / "forward.cu")
    library = inline.build_inline(source, (), "sm_90a")
    assert ctypes.CDLL(str(library)).gemmsmith_launch
    assert b"libcudart.so" not in library.read_bytes()
    assert os.environ["TORCH_CUDA_ARCH_LIST"] == "7.5"


@pytest.mark.parametrize("source", ['asm("a\\n");\n', '// """ \\\n', 'ends in "', "ends in \\", "\0\n"])
def test_any_source_stays_text(source):
    assert ast.literal_eval(literal(source)) == source


def test_only_an_earlier_export_is_replaced(plain, tmp_path):
    mine = tmp_path / "mine.py"
    mine.write_text("x = 1\n")
    refused = in_process("export", plain, "-o", mine)
    assert (refused.returncode, len(refused.stderr.splitlines()), mine.read_text()) == (2, 1, "x = 1\n")
    assert in_process("export", plain, "-o", mine, "--force").returncode == 0
    export(plain, mine)
    assert mine.read_text() == exported(plain) and list(tmp_path.iterdir()) == [mine]


def test_bad_folders_and_targets(plain, tmp_path):
    folder, file = shutil.copytree(plain, tmp_path / "copy"), tmp_path / "solution.py"
    for arguments, cause in [
        ((tmp_path, file), "not a tuned folder"),
        ((folder, tmp_path), "not a regular file"),
        ((folder, folder / "forward.cpp" / "x.py"), "not a folder"),
        ((folder, folder / "__init__.py"), "part of the folder"),
    ]:
        with pytest.raises(InputError, match=cause):
            export(*arguments, force=True)

    with (folder / "forward.cpp").open("a") as source:
        source.write("// my edit\n")
    with pytest.raises(InputError, match=r"edits to forward\.cpp"):
        export(folder, file)
    assert not file.exists()
    export(folder, file, force=True)
    assert "// my edit" in file.read_text()

    (folder / "general.cpp").unlink()
    with pytest.raises(InputError, match=r"lacks general\.cpp"):
        export(folder, file, force=True)
