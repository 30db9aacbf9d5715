"""Attention as torch was asked to compute it, or its gradients."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

from gemmsmith.errors import check_choice
from gemmsmith.ops.attention.runtime.attention_call import round_up
from gemmsmith.ops.attention.spec import MASKS, ROLES, AttentionProblem, AttentionShape, spelled
from gemmsmith.protocol.operator import BaseCall, derived


@dataclass(frozen=True)
class Attention(BaseCall):
    role: str  # "forward" or "gradients"
    device: str
    dtype: str
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    size: int
    value_size: int
    causal: bool
    mask: str
    dropout: float
    backward: bool  # it is the backward pass, or one will follow
    decomposed: bool = False  # torch takes its math path
    obstacle: str | None = None
    op: str = "attention"

    precision = "full"  # torch's fused kernels take no notice of the TF32 switch
    plural = "calls of attention"
    exact = ("heads", "key_heads", "size", "value_size")

    @derived
    def shape(self) -> AttentionShape:
        lengths = (self.batch, self.heads, self.key_heads, self.queries, self.keys)
        kind = (self.causal, MASKS.index(self.mask), self.dropout > 0, self.role == "gradients", self.decomposed)
        return AttentionShape(*lengths, round_up(self.size, 4), round_up(self.value_size, 4), *kind)

    @property
    def forward(self) -> "Attention":
        return replace(self, role="forward")

    @derived
    def gradients(self) -> "Attention":
        return replace(self, role="gradients", backward=True)

    @derived
    def shapes(self) -> tuple[AttentionShape, ...]:
        """On the math path torch has no backward pass for our forward one, so a call needs both kernels."""
        both = self.decomposed and self.backward and self.role == "forward"
        return (self.shape, self.gradients.shape) if both else (self.shape,)

    @derived
    def flops(self) -> int:
        return self.shape.scores * (self.size + self.value_size) * (2 if self.role == "forward" else 5)

    def problem(self, dynamic: str | None = None) -> AttentionProblem:
        size, value_size = self.shape.size, self.shape.value_size
        q, k = (self.batch, self.heads, self.queries, size), (self.batch, self.key_heads, self.keys, size)
        return AttentionProblem(q, k, self.causal, self.mask, self.dropout, value_size * (value_size != size))

    def tuned_with(self) -> tuple[str | None, Hashable]:
        if self.obstacle:
            return None, self.gradients
        return "scores", (self.op, self.device, self.forward.shape.kind)

    def check(self) -> None:
        check_choice("role", self.role, ROLES)
        check_choice("mask", self.mask, MASKS)
        super().check()

    def __str__(self) -> str:
        q, k = (self.batch, self.heads, self.queries, self.size), (self.batch, self.key_heads, self.keys, self.size)
        text = f"{'causal ' * self.causal}attention of {spelled(q)}" + f" on {spelled(k)}" * (k != q)
        text += f" in {self.dtype}" + f", values of {self.value_size}" * (self.value_size != self.size)
        text += f", {self.mask} mask" * (self.mask != "none") + f", dropout {self.dropout:g}" * (self.dropout > 0)
        return text + ", backward" * (self.role == "gradients")
