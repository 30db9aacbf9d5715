"""A generated folder stands alone."""

import ast
import importlib.util
import os
import re
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from module_support import check_with_gradients, folder_of, import_anew, operands, ragged, run_python

import gemmsmith
from gemmsmith.codegen.paste import part_text, paste
from support import emit

EXPORTED = ("inline", "code", "shapes", "selector", "convention", "kernel", "kernel_set", "product", "layer")
EXPORTED += ("any_shape", "architecture", "entry_points", "regions")
ALONE = """
import sys
sys.modules.update(dict.fromkeys(["gemmsmith", "optuna", "jinja2", "ninja"]))  # importing any of them fails
import pickle, torch
from models.renamed import ModelNew, launches, which
a, b = torch.ones(203, 270, requires_grad=True), torch.ones(270, 141, requires_grad=True)
c = pickle.loads(pickle.dumps(ModelNew()))(a, b)
c.sum().backward()
print(which(a, b), *(x.unique().item() for x in (c, a.grad, b.grad)), *sorted(launches))
"""


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


@pytest.fixture
def module(make_module):
    return ragged(make_module, "cpu")


def test_renamed_read_only_and_with_neither_gemmsmith_nor_a_compiler(module, tmp_path):
    module.matmul(*operands("cpu"))
    project = tmp_path / "mes données d'été"
    folder = shutil.copytree(folder_of(module), project / "models" / "renamed")
    for path in listing(folder):
        path.chmod(0o555)
    before = listing(folder)
    output = run_python(ALONE, project, env=os.environ | {"PATH": "", "CXX": "", "LC_ALL": "C"})
    assert output.split() == ["tuned", "270.0", "141.0", "203.0", "forward", "grad_a", "grad_b"]
    assert listing(folder) == before  # root may write whatever the mode says


@pytest.mark.parametrize("arch", ["cpu", "sm_90a"])
def test_importing_needs_no_gpu_no_compiler_and_no_cache(arch, tmp_path, monkeypatch):
    folder = emit(tmp_path, "64x32", "32x48", arch)
    monkeypatch.setenv("GEMMSMITH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("subprocess.Popen", lambda command, **options: pytest.fail(f"ran {command}"))
    monkeypatch.setattr("torch.cuda._lazy_init", lambda: pytest.fail("started CUDA"))
    module = import_anew(folder)
    module.ModelNew()
    assert not module.launches
    assert not (tmp_path / "cache").exists()


def test_a_gpu_folder_refuses_cpu_tensors(tmp_path):
    module = import_anew(emit(tmp_path, "64x32", "32x48", "sm_80"))
    with pytest.raises(ValueError, match="expected cuda tensors, got one on cpu"):
        module.matmul(*operands("cpu"))
    assert not module.launches


def test_an_edited_source_is_rebuilt_and_its_failure_is_raised(module, tmp_path):
    check_with_gradients(module.matmul, *operands("cpu"))
    source = shutil.copytree(folder_of(module), tmp_path / "edited") / "forward.cpp"
    source.write_text(source.read_text().replace("return nullptr;", 'return "out of order";'))
    edited = import_anew(source.parent)
    with pytest.raises(RuntimeError, match="could not be launched: out of order"):
        edited.matmul(*operands("cpu"))
    assert not edited.launches


def test_the_exported_part_of_the_runtime_avoids_words_that_evaluators_reject():
    code = paste(*EXPORTED).code
    assert re.findall(r"\b(try|except|threading|pass)\b", code) == []


def test_pasted_parts_define_no_name_twice():
    body = ast.parse(paste("toolchain", *EXPORTED).code).body
    names = [
        ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else getattr(node, "name", 0) for node in body
    ]
    assert {name for name in names if name and names.count(name) > 1} == set()


def test_the_runtime_lies_beside_the_interface(module):
    folder = folder_of(module)
    assert len((folder / "__init__.py").read_text().splitlines()) < 100
    original = part_text("product").replace("gemmsmith.runtime", "").replace("gemmsmith.ops.matmul.runtime", "")
    assert (folder / "runtime" / "product.py").read_text() == original


def test_loading_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    folder = emit(tmp_path, "3x4", "4x7")
    before = listing(folder)
    gemmsmith.load(folder)
    assert (listing(folder), sys.dont_write_bytecode) == (before, False)


@pytest.mark.parametrize(("name", "registered"), [("mine", False), ("mine", True), ("os", False), ("no.parent", False)])
def test_folders_are_imported_by_path_under_any_name(make_module, module, name, registered, monkeypatch):
    for folder in map(folder_of, (module, ragged(make_module, "cpu", transpose_b=False, bias=True, activation="relu"))):
        spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
        anew = importlib.util.module_from_spec(spec)
        if registered:
            monkeypatch.setitem(sys.modules, name, anew)
        spec.loader.exec_module(anew)
        check_with_gradients(anew.matmul, *operands("cpu"))
        assert set(anew.launches) == {"forward", "grad_a", "grad_b"}


def test_threads_make_their_first_calls_at_once(module):
    module, together = import_anew(folder_of(module)), threading.Barrier(4, timeout=60)

    def work(seed):
        together.wait()
        for _ in range(5):
            check_with_gradients(module.matmul, *operands("cpu", seed=seed))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert set(module.launches) == {"forward", "grad_a", "grad_b"}
