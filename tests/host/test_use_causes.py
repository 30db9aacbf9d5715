"""What `use` and `record` say is true, and names the cause."""

import json
import sys
import types
import warnings
from dataclasses import replace

import pytest
import torch

import gemmsmith
from gemmsmith.ops.matmul.call import Signature
from gemmsmith.serving import using
from gemmsmith.serving.catalogue import Catalogue
from gemmsmith.serving.providers import choose
from gemmsmith.serving.stats import Stats
from gemmsmith.serving.workload import read_workload
from gemmsmith.targets import probe
from gemmsmith.targets.device import tf32_overrides
from serving_support import assert_close, either_hook, layer, plant, step  # noqa: F401
from support import arch_of, emit

# ruff: noqa: F811


@pytest.fixture(scope="module")
def winners(device, tmp_path_factory):
    out = tmp_path_factory.mktemp("winners")
    return plant(emit(out, "40x48", "56x48", arch_of(device), "layer", transpose_b=True, bias=True), device)


def shifted(x, size_bytes):
    """The same values, that many bytes past a multiple of 16."""
    memory = torch.empty(x.nbytes + size_bytes, dtype=torch.uint8, device=x.device).untyped_storage()
    return x.new_empty(0).set_(memory[size_bytes:], 0, x.shape).copy_(x)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("size_bytes", [4, 8, 12])
def test_a_cpu_serves_weights_as_a_safetensors_file_maps_them(winners, layer, device, either_hook, size_bytes):
    x = shifted(torch.randn(40, 48), size_bytes)
    layer.weight.data, layer.bias.data = (shifted(one.data, size_bytes) for one in (layer.weight, layer.bias))
    with gemmsmith.use(winners) as stats:
        results = step(layer, x)
    assert (stats.hits, stats.misses) == (3, 0)
    assert_close(results, layer, x)


@pytest.mark.parametrize("operand", ["a", "b", "bias"])
def test_the_recording_and_the_run_give_the_same_true_reason(winners, layer, device, either_hook, operand, tmp_path):
    given = {"a": torch.randn(40, 48, device=device), "b": layer.weight.data, "bias": layer.bias.data}
    with gemmsmith.use(winners) as stats:
        torch.nn.functional.linear(*given.values())
        given[operand] = shifted(given[operand], 8 if device == "cuda" else 2)
        torch.nn.functional.linear(*given.values())
    with gemmsmith.record(tmp_path / "w.json"):
        torch.nn.functional.linear(*given.values())
    (usage,), here = read_workload(tmp_path / "w.json").products, probe.describe(probe.resolve(device))
    assert (stats.hits, stats.reasons) == (1, {"an operand is not aligned to 16 bytes": 1})
    assert choose(Catalogue([winners], False).winners, usage.product, here) in stats.reasons


def warnings_of(winners, program, monkeypatch):
    monkeypatch.setattr(using, "_said", set())
    with warnings.catch_warnings(record=True, action="always") as heard:
        for _ in range(2):
            with gemmsmith.use(winners) as stats:
                program()
    assert all(one.filename == __file__ and str(one.message)[11:] in str(stats) for one in heard)
    return [str(one.message) for one in heard]


def test_a_block_that_served_next_to_nothing_says_why_once(winners, layer, device, monkeypatch):
    x, wide = torch.randn(40, 48, device=device), torch.randn(200, 200, device=device)
    assert warnings_of(winners, lambda: layer(x), monkeypatch) == []
    (said,) = warnings_of(winners, lambda: (layer(x), wide.double() @ wide.double(), x @ x.T, x @ x.T), monkeypatch)
    assert said == f"gemmsmith: next to nothing was served: there are no kernels for float64 on {device}"
    (said,) = warnings_of(winners, lambda: x + x, monkeypatch)
    assert f"no matrix product was seen on {device} in this process" in said
    torch.set_float32_matmul_precision("medium")
    try:
        (said,) = warnings_of(winners, lambda: layer(x), monkeypatch)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert "set_float32_matmul_precision" in said and ("TF32 is allowed" in said) == (device == "cuda")


def test_products_that_cpp_wrapper_hides_are_owned_up_to(winners, layer, device, monkeypatch):
    loaded = types.SimpleNamespace(CppWrapperCodeCache=types.SimpleNamespace(cache={"key": None}))
    monkeypatch.setitem(sys.modules, "torch._inductor.codecache", loaded)
    (said,) = warnings_of(winners, lambda: layer(torch.randn(40, 48, device=device)), monkeypatch)
    assert "cpp_wrapper" in said


@pytest.mark.parametrize("reason", ["not tuned", "tuned at another precision than torch is set to"])
def test_the_summary_names_tf32_and_what_allowed_it(reason, monkeypatch):
    stats, product = Stats(hooked=True), Signature("mm", "cuda", "float32", "tf32", 1, 512, 512, 512, False, False)
    stats.tally(product, reason).calls = 1
    stats.tally(replace(product, m=1, dtype="float16", precision="full"), "not tuned").calls = 100
    assert "nothing was served: TF32 is allowed (by torch.set_float32" in str(stats)
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    assert "by default under TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1" in json.dumps(stats.as_json()["notes"])


def test_torchs_default_for_tf32_is_no_override(monkeypatch):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    assert tf32_overrides() == []
