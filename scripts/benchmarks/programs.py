"""Whole models with random weights, each as one step. They need transformers and timm, which are imported on demand.

Their tensors go to torch's default device. A training step is a forward and a backward pass, with no optimizer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Step:
    forward: Callable[[], Tensor]
    parameters: Sequence[Tensor] = ()  # none in inference

    def __call__(self) -> list[Tensor]:
        """The result or the loss, and then any gradients."""
        with torch.set_grad_enabled(bool(self.parameters)):
            value = self.forward()
        return [value.detach(), *(torch.autograd.grad(value, self.parameters) if self.parameters else ())]


def inference(model: nn.Module, result: Callable[[], Tensor]) -> Step:
    model.eval()
    return Step(result)


def training(model: nn.Module, loss: Callable[[], Tensor]) -> Step:
    return Step(loss, list(model.train().parameters()))


def language_training(model: Any, batch: int, length: int, **others: Tensor) -> Step:
    tokens = torch.randint(model.config.vocab_size, (batch, length))
    return training(model, lambda: model(tokens, labels=tokens, **others).loss)


def vit(batch: int = 64) -> Step:
    import timm

    model = timm.create_model("vit_base_patch16_224")
    images, labels = torch.randn(batch, 3, 224, 224), torch.randint(model.num_classes, (batch,))
    return training(model, lambda: nn.functional.cross_entropy(model(images), labels))


def whisper(batch: int = 16) -> Step:
    """Whisper-small's encoder."""
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    config = WhisperConfig(d_model=768, encoder_layers=12, encoder_attention_heads=12, encoder_ffn_dim=3072)
    model, features = WhisperEncoder(config), torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
    return inference(model, lambda: model(features).last_hidden_state)


def llama(batch: int = 2, length: int = 4096, dtype: torch.dtype = torch.float32) -> Step:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        num_hidden_layers=4,
        hidden_size=2048,
        intermediate_size=5632,
        num_attention_heads=16,
        num_key_value_heads=4,
        vocab_size=32000,
        max_position_embeddings=length,
        use_cache=False,
    )
    return language_training(LlamaForCausalLM(config).to(dtype), batch, length)


def encoder(batch: int = 16, length: int = 512) -> Step:
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True), 6)
    return inference(model, partial(model, torch.randn(batch, length, 1024)))


def qwen3_moe(batch: int = 8, length: int = 512) -> Step:
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    config = Qwen3MoeConfig(
        num_hidden_layers=2,
        hidden_size=1024,
        num_attention_heads=16,
        num_key_value_heads=16,
        num_experts=64,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        vocab_size=8192,
        use_cache=False,
    )
    return language_training(Qwen3MoeForCausalLM(config), batch, length)


def bert(batch: int = 16, length: int = 512) -> Step:
    """BERT-base with its masked-language head and dropout. Up to half of each sequence is padding."""
    from transformers import BertConfig, BertForMaskedLM

    mask = torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1))
    return language_training(BertForMaskedLM(BertConfig()), batch, length, attention_mask=mask.long())


def gpt2(batch: int = 8, length: int = 1024) -> Step:
    """GPT-2 small, with dropout."""
    from transformers import GPT2Config, GPT2LMHeadModel

    return language_training(GPT2LMHeadModel(GPT2Config(use_cache=False)), batch, length)


class Program(NamedTuple):
    make: Callable[[], Step]
    precision: str = "highest"  # for torch.set_float32_matmul_precision
    autocast: torch.dtype | None = None


PROGRAMS = {
    "vit": Program(vit),
    "whisper": Program(whisper),
    "llama": Program(llama),
    "encoder": Program(encoder),
    "qwen3_moe": Program(qwen3_moe),
    "bert": Program(bert),
    "bert_tf32": Program(bert, "high"),
    "gpt2": Program(gpt2),
    "gpt2_bf16": Program(partial(gpt2, 16), autocast=torch.bfloat16),
    "llama_bf16": Program(llama, autocast=torch.bfloat16),
    "llama_bf16_weights": Program(partial(llama, dtype=torch.bfloat16)),
}
