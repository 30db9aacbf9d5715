"""A module's other sizes run the kernels for any shape that its folder carries."""

import itertools
import os

import ninja
import pytest
from module_support import (
    K,
    M,
    N,
    assert_product,
    check_with_gradients,
    expects_general,
    import_anew,
    normal,
    operands,
)

from gemmsmith.artifact.export import export
from gemmsmith.artifact.manifest import read_manifest
from gemmsmith.codegen.render import kernel_source
from gemmsmith.ops.matmul.families import FAMILIES, TENSOR_FAMILIES
from gemmsmith.ops.matmul.library.other_sizes import OtherSizesKernel, other_sizes
from gemmsmith.ops.matmul.library.spread import spread
from gemmsmith.ops.matmul.runtime.selector import Shape, select
from gemmsmith.ops.matmul.spec import KernelSpec, general_spec
from gemmsmith.runtime.regions import Region
from support import emit

pytestmark = expects_general
FEW_ROWS, DEEP = Region((("m", 1, 4),)), Region((("m", 5, 1 << 62), ("k", 100, 1 << 62)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A CPU's folder carries none by itself. These two leave some shapes to the portable kernel."""
    spec = general_spec(KernelSpec.of(1, 1, 1))
    carried = [
        OtherSizesKernel(f"any_cpu_{unroll}", spec, FAMILIES["cpu"](block_k=64, unroll=unroll), (region,))
        for unroll, region in [(1, FEW_ROWS), (2, DEEP)]
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gemmsmith.ops.matmul.writer.other_sizes", lambda *_: carried)
        return emit(tmp_path_factory.mktemp("carrying"), f"{M}x{K}", f"{K}x{N}", backward=False)


def loaded(kernels):
    """The names of the kernels that a module has built or found."""
    names = {entry.kernel.source: entry.name for entry in kernels.others}
    return [names.get(kernel.source, "winner") for kernel, _ in kernels.launchers]


def test_each_region_runs_its_kernel_and_builds_no_other(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CACHE", str(tmp_path))
    module, names = import_anew(folder), ["any_cpu_1.cpp", "any_cpu_2.cpp", "general"]
    for count, (m, k) in enumerate([(4, 100), (5, 100), (5, 99)], 1):
        a, b = normal("cpu", (m, k), (k, 7))
        assert_product(module.matmul(a, b), a, b)
        assert (module.which(a, b), module.launches) == ("general", {"general": count})
        assert (loaded(module._kernels), len(list(tmp_path.glob("*/*/*.so")))) == (names[:count], count)


@pytest.mark.parametrize(("k", "kernel"), [(100, "a general kernel for any shape"), (99, "the slower general kernel")])
def test_the_warning_calls_only_the_portable_kernel_slower(folder, k, kernel):
    with pytest.warns(UserWarning, match=f"so {kernel} runs. To tune it: gemmsmith tune 5x{k} {k}x7"):
        import_anew(folder).matmul(*normal("cpu", (5, k), (k, 7)))


def test_untuned_gradients_run_them_and_empty_sums_do_not(folder):
    module = import_anew(folder)
    check_with_gradients(module.matmul, *operands("cpu"))
    assert module.launches == {"forward": 1, "general": 2}
    assert loaded(module._kernels) == ["winner", "any_cpu_2.cpp"]
    assert module.matmul(*normal("cpu", (2, 0), (0, 3))).tolist() == [[0] * 3] * 2
    assert loaded(module._kernels)[-1] == "general"


def test_an_export_carries_them(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", ninja.BIN_DIR, prepend=os.pathsep)
    export(folder, tmp_path / "solution.py")
    exec((tmp_path / "solution.py").read_text(), names := {})
    a, b = normal("cpu", (3, 9), (9, 7))
    assert_product(names["matmul"](a, b), a, b)
    assert loaded(names["matmul"].__closure__[0].cell_contents.kernels) == ["any_cpu_1.cpp"]


@pytest.mark.parametrize(("arch", "dtype"), [("sm_90a", "float32"), ("sm_90a", "bfloat16"), ("sm_80", "float32")])
def test_a_gpus_folder_holds_the_code_and_regions_that_were_chosen(tmp_path, arch, dtype):
    folder = emit(tmp_path, "512x512", "512x512", arch, backward=False, dtype=dtype)
    manifest, entries = read_manifest(folder), import_anew(folder)._kernels.others
    carried = other_sizes(manifest.device, manifest.problem.spec("forward"))
    assert [(entry.kernel, entry.regions) for entry in entries[:-1]] == [
        (x.spec.kernel(kernel_source(x.spec, x.config, manifest.device, manifest.command)), x.regions) for x in carried
    ]
    for shape in itertools.islice(spread(1), 200):
        assert select(entries, shape, dtype, arch).entry.name != "general"
        assert select(entries, shape, dtype, "sm_75").entry.name == "general"
    assert select(entries, Shape(1, 4093, 4096, 4096), dtype, arch).entry.name.split("_")[1] in TENSOR_FAMILIES
