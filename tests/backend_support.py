"""Small models, and ways to compile them with our backend."""

import contextlib
import functools
from collections import Counter

import pytest
import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import config
from torch._inductor.fx_passes.post_grad import view_to_reshape

from gemmsmith.fusing.backend import entry
from gemmsmith.fusing.backend.service import Service, services

FORCE = {"force": True}
WIDTHS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
WORDS = {"vocab_size": 50, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}


def compiled(function, options=FORCE, **others):
    return torch.compile(function, backend=entry.backend, options=options, **others)


@pytest.fixture(autouse=True)
def afresh():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def graphs(monkeypatch):
    """Each graph as our pass leaves it. It then runs as it is, since Inductor's own kernels are slow to compile."""
    seen = []

    def only_our_pass(module, inputs, **_):
        view_to_reshape(module)
        config.post_grad_custom_pre_pass(module.graph)
        module.graph.lint()
        module.recompile()
        seen.append(module.graph)
        return make_boxed_func(module)

    monkeypatch.setattr(entry, "compile_fx", functools.partial(entry.compile_fx, inner_compile=only_our_pass))
    with config.patch(pattern_matcher=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield seen


@pytest.fixture
def no_kernels(monkeypatch):
    """torch stands in for them, so nothing is built."""
    monkeypatch.setattr(Service, "build_aside", lambda *_: None)
    monkeypatch.setattr(Service, "hook_if_built", lambda _: None)
    monkeypatch.setattr(Service, "choose", lambda *_: "left to torch")


@contextlib.contextmanager
def counted():
    """The calls of our operators in the block: under "served", or why they were left."""

    def so_far():
        return sum((one.stats.reasons + Counter(served=one.stats.hits) for one in services.values()), Counter())

    before, calls = so_far(), Counter()
    yield calls
    calls.update(so_far() - before)


def with_gradients(function, leaves, *arguments, **options):
    torch.manual_seed(1)
    result = function(*arguments, **options)
    weights = torch.linspace(-1, 2, result.numel(), device=result.device).view(result.shape)
    return [result, *torch.autograd.grad((result * weights).sum(), leaves, allow_unused=True, materialize_grads=True)]


def assert_alike(ours, torchs, within=2e-5):
    """In norm. A gradient that is zero but for rounding, such as that of K's bias, is held to the others' size."""
    floor = 1e-2 * max(x.norm() for x in torchs)
    for one, other in zip(ours, torchs, strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        assert (one - other).norm() <= within * max(other.norm(), floor)


def check(function, *tensors, ours=None, **options):
    """Returns what has become of our operators' calls."""
    ours, wanted = ours or compiled(function, **options), [x for x in tensors if x.requires_grad]

    def results(one):
        return with_gradients(one, wanted, *tensors) if wanted and torch.is_grad_enabled() else [one(*tensors)]

    with counted() as calls:
        found = results(ours)
    assert_alike(found, expected := results(function))
    assert found[0].stride() == expected[0].stride()
    return calls


def settle():
    for service in services.values():
        service.settle()


def small_model(name):
    """One layer of a model from transformers, with no dropout."""
    import transformers as hub

    heads = {"num_key_value_heads": 1, "head_dim": 16}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    if name == "llama":
        return hub.LlamaForCausalLM(hub.LlamaConfig(**WIDTHS, **WORDS, **heads)).eval()
    if name == "experts":
        return hub.Qwen3MoeForCausalLM(hub.Qwen3MoeConfig(**WIDTHS, **WORDS, **heads, **experts)).eval()
    if name == "gpt2":
        return hub.GPT2LMHeadModel(hub.GPT2Config(n_embd=32, n_layer=1, n_head=2, **WORDS)).eval()
    if name == "bert":
        return hub.BertForMaskedLM(hub.BertConfig(**WIDTHS, **WORDS)).eval()
    if name == "t5":
        sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
        return hub.T5ForConditionalGeneration(hub.T5Config(**sizes, **WORDS, feed_forward_proj="gated-gelu")).eval()
    return hub.ViTForImageClassification(hub.ViTConfig(**WIDTHS, image_size=16, patch_size=4, num_labels=10)).eval()


def with_lora(model):
    """On every linear layer, and with both factors random, so that it changes the result."""
    import peft

    adapters = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, adapters).eval()


def inputs_for(name, batch, length, device="cpu"):
    if name == "vit":
        return {"pixel_values": torch.randn(batch, 3, 16, 16, device=device)}
    tokens, mask = torch.randint(1, 50, (batch, length), device=device), torch.ones(batch, length, device=device).long()
    mask[0, -2:] = 0
    if name == "bert":
        return {"input_ids": tokens, "attention_mask": mask}
    others = {"attention_mask": mask, "decoder_input_ids": tokens[:, 2:].clone()} if name == "t5" else {}
    return {"input_ids": tokens, "use_cache": False, **others}


def assert_matches_eager(model, ours, name, sizes, device="cpu"):
    """Its logits and gradients, and that our kernels did every call which the backend has taken."""
    leaves = [x for x in model.parameters() if x.requires_grad]
    for size in sizes:
        given = inputs_for(name, *size, device)
        with counted() as calls:
            results = with_gradients(lambda **x: ours(**x).logits, leaves, **given)
        assert_alike(results, with_gradients(lambda **x: model(**x).logits, leaves, **given))
        assert set(calls) == {"served"} and calls["served"] >= 10
