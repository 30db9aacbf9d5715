"""torch.compile(model, backend="gemmsmith") as a whole, with Inductor's own kernels."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import gemmsmith
from backend_support import (  # noqa: F401
    FORCE,
    afresh,
    assert_alike,
    assert_matches_eager,
    compiled,
    counted,
    inputs_for,
    small_model,
    with_gradients,
    with_lora,
)
from support import seed_native

MODELS = ("llama", "gpt2", "bert", "t5", "vit", "experts")
SIZES = ((2, 9), (3, 14))
thorough = pytest.mark.thorough

PROGRAM = """
import json, sys, torch
from torch._dynamo.utils import counters

torch.manual_seed(0)
model, x = torch.nn.Sequential(torch.nn.Linear(24, 40), torch.nn.Tanh(), torch.nn.Linear(40, 8)), torch.randn(3, 7, 24)
assert "gemmsmith" not in sys.modules
results = []
for one in (model, torch.compile(model, backend="gemmsmith", options={"force": True})):
    results.append(torch.autograd.grad(one(x).square().sum(), list(model.parameters())))
torch.testing.assert_close(*results)
import gemmsmith
print(json.dumps([gemmsmith.explain().as_json(), counters["aot_autograd"]["autograd_cache_hit"]]))
"""


def test_llama_by_the_backends_name():
    model = small_model("llama")
    ours = torch.compile(model, backend="gemmsmith", options=FORCE, fullgraph=True)
    assert_matches_eager(model, ours, "llama", SIZES[:1])
    explanation = gemmsmith.explain()
    assert not explanation.left and sum("attention" in one.call for one in explanation.taken) == 2
    assert ("model.layers.*.mlp.gate_proj", ("silu", "mul")) in [
        (one.layer, one.operators) for one in explanation.taken
    ]


@thorough
@pytest.mark.parametrize("lora", [False, True], ids=["plain", "lora"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_eager_at_two_sizes(name, lora):
    model = with_lora(small_model(name)) if lora else small_model(name)
    assert_matches_eager(model, compiled(model), name, SIZES)
    assert any(one.operators for one in gemmsmith.explain().taken)


@thorough
@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "experts"])
def test_generate_gives_the_same_tokens(name):
    model, prompt = small_model(name), inputs_for(name, 2, 6)["input_ids"]
    for weight in (x for x in model.parameters() if x.ndim > 1):
        nn.init.normal_(weight, std=0.3)  # with the usual small ones it would repeat one token
    expected = model.generate(prompt, max_new_tokens=8, do_sample=False)
    model.forward = compiled(model.forward)
    with counted() as calls:
        assert torch.equal(model.generate(prompt, max_new_tokens=8, do_sample=False), expected)
    assert set(calls) == {"served"} and len(expected[:, -8:].unique()) > 2


class Block(nn.Module):
    def __init__(self, between=lambda x: x):
        super().__init__()
        self.qkv, self.up, self.down, self.between = nn.Linear(32, 96), nn.Linear(32, 48), nn.Linear(48, 32), between

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        x = self.between(x + nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(x)))


def broken(x):
    torch._dynamo.graph_break()
    return x


def assert_block_matches(model, ours, run=lambda one, x: one(x), within=2e-5):
    x = torch.randn(3, 9, 32, requires_grad=True)
    with counted() as calls:
        results = with_gradients(run, [x, *model.parameters()], ours, x)
    assert_alike(results, with_gradients(run, [x, *model.parameters()], model, x), within)
    return calls


@thorough
@pytest.mark.parametrize("option", ["cpp_wrapper", "fallback_random", "triton.cudagraphs"])
def test_inductors_options_work(option):
    model = Block()
    assert assert_block_matches(model, compiled(model, FORCE | {option: True})) == {"served": 11}


@thorough
@pytest.mark.filterwarnings("ignore:gemmsmith. no library")
def test_a_mode_reaches_inductor():
    seen = []
    with torch._inductor.config.patch(
        post_grad_custom_post_pass=lambda _: seen.append(torch._inductor.config.triton.cudagraphs)
    ):
        compiled(torch.matmul, None, mode="reduce-overhead")(torch.randn(5, 8), torch.randn(8, 6))
    assert seen == [True]


@thorough
def test_a_graph_break_works():
    model = Block(broken)
    assert assert_block_matches(model, compiled(model)) == {"served": 11}


@thorough
def test_checkpointing_works():
    def function(x):
        return torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)

    model = Block()
    assert assert_block_matches(model, compiled(function)) == {"served": 14}


@thorough
def test_autocast_works_and_a_cpu_leaves_its_16_bits_to_inductor():
    def run(one, x):
        with torch.autocast("cpu"):
            return one(x)

    model = Block()
    assert assert_block_matches(model, compiled(model), run, within=3e-2) == {}
    assert sum(one.places for one in gemmsmith.explain().left if "bfloat16" in one.call) == 11


@thorough
def test_a_patch_embeddings_result_may_be_changed_in_place_beside_a_view_of_it():
    def function(x):
        return (y := layer(x)), y.flatten(2)

    def run(one):
        y, flat = one(x)
        return y.relu_().sum() + flat.square().sum()

    layer = nn.Conv2d(3, 8, 4, 4, bias=False).to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, 16, 16).contiguous(memory_format=torch.channels_last)
    assert_alike(*(with_gradients(run, [layer.weight], one) for one in (compiled(function), function)))
    assert len(gemmsmith.explain().taken) == 2


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(600, 600) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x


@thorough
def test_ddp_works_with_its_graph_split_by_buckets(tmp_path):
    torch._dynamo.utils.counters.clear()
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    try:
        model, x = Wide(), torch.randn(9, 600)
        expected = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
        with counted() as calls:
            compiled(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))(x).square().sum().backward()
        assert_alike([one.grad for one in model.parameters()], expected)
        assert calls == {"served": 8} and torch._dynamo.utils.counters["aot_autograd"]["total"] >= 3
    finally:
        torch.distributed.destroy_process_group()


@thorough
def test_a_second_start_compiles_nothing_and_explains_the_same(tmp_path, monkeypatch):
    (cache := tmp_path / "cache").mkdir(mode=0o700)
    seed_native(cache)
    monkeypatch.setenv("GEMMSMITH_CACHE", str(cache))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    first, second = (subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True) for _ in range(2))
    assert first.returncode == 0 == second.returncode, first.stderr + second.stderr
    (explanation, first_hits), (again, second_hits) = json.loads(first.stdout), json.loads(second.stdout)
    assert (first_hits, second_hits) == (0, 1) and "compiling" in first.stderr and "compiling" not in second.stderr
    assert again == explanation and len(explanation["taken"]) == 5
