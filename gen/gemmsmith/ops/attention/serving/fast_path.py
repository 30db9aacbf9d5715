"""The operator that nn.MultiheadAttention and nn.TransformerEncoderLayer call in inference.

It projects its input, stores the scores, and projects the result. A hit takes the same steps with our kernel in the
middle, so its projections are the products that torch would run, and are served and counted as such.
"""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from gemmsmith.artifact.measurement import Verdict
from gemmsmith.ops.attention.call import Attention
from gemmsmith.ops.attention.runtime.attention_arguments import in_fours
from gemmsmith.ops.attention.runtime.attention_plans import Options, mask_kind, plan_for
from gemmsmith.ops.attention.serving import rerunning
from gemmsmith.ops.attention.serving.calls import described
from gemmsmith.runtime.entry_points import EntryPoints
from gemmsmith.runtime.native_build import hidden_from_dynamo
from gemmsmith.serving.intercept import new_library, outlive_block
from gemmsmith.serving.providers import Pick
from gemmsmith.serving.shortage import need_of
from gemmsmith.serving.sites import BaseSite, Block, Launch, Rerun

# A hit's steps are taken in Python. torch moves 17 bytes for each score, so this many take it 50 us or more.
LEAST_SCORES_ON_GPU = 1 << 23
WEIGHTS, FEW_SCORES = "need_weights=True needs the scores", "too few scores to gain on torch's inference fast path"
NESTED = "attention has no kernels for nested tensors"


class Arguments(NamedTuple):
    query: Tensor  # (batch, length, width), as are the next two
    key: Tensor
    value: Tensor
    width: int
    heads: int
    in_weight: Tensor
    in_bias: Tensor
    out_weight: Tensor
    out_bias: Tensor
    mask: Tensor | None  # whatever its dtype, all but 0 hides a score
    need_weights: bool
    average_weights: bool
    mask_type: int | None


def is_valid(x: Arguments) -> bool:
    """If not, the call is empty, or torch has an error for it or its own idea of what it means."""
    q, width = x.query, x.width
    if q.ndim != 3 or not q.numel() or x.heads < 1 or width % x.heads:
        return False
    batch, length, _ = q.shape
    shapes = [*[(batch, length, width)] * 3, (3 * width, width), (3 * width,), (width, width), (width,)]
    tensors = (q, x.key, x.value, x.in_weight, x.in_bias, x.out_weight, x.out_bias)
    if [(one.shape, one.dtype, one.device) for one in tensors] != [(shape, q.dtype, q.device) for shape in shapes]:
        return False
    if x.mask is None:
        return True
    if q.is_cuda and x.mask_type == 1 and x.heads % 2:
        return False
    by_type = [(0, (length, length)), (1, (batch, length)), (2, (batch, x.heads, length, length))]
    return x.mask.device == q.device and (x.mask_type, x.mask.shape) in by_type


def compact_mask(x: Arguments) -> Tensor | None:
    """A view with the scores' four dimensions, of size 1 wherever it only repeats."""
    if x.mask is None:
        return None
    mask = x.mask if x.mask_type == 2 else x.mask[:, None, None] if x.mask_type == 1 else x.mask[None, None]
    return mask[tuple(slice(None if step else 1) for step in mask.stride())] if 0 in mask.stride() else mask


def projected(x: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    """Q, K and V, each contiguous and by heads. Q is scaled."""
    if x.query is x.key is x.value:
        packed = x.query @ x.in_weight.T
    else:
        weights = x.in_weight.tensor_split([x.width] if x.key is x.value else 3)
        packed = torch.cat([one @ weight.T for one, weight in zip(x[:3], weights, strict=False)], 2)
    return torch._transform_bias_rescale_qkv(packed, x.in_bias, x.heads)


def as_bias(x: Arguments) -> Tensor | None:
    mask = compact_mask(x)
    return mask if mask is None else x.query.new_zeros(mask.shape).masked_fill_(mask.bool(), -math.inf)


def torchs_step(x: Arguments, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Between the projections."""
    scores = q @ k.mT
    if x.mask is None:
        return torch.softmax(scores, 3, out=scores) @ v
    return torch._masked_softmax(scores, x.mask.bool(), 3, x.mask_type) @ v


def merged(x: Arguments, heads: Tensor) -> Tensor:
    return linear(heads.transpose(1, 2).reshape(-1, x.width), x.out_weight, x.out_bias).view(x.query.shape)


def call_of(x: Arguments, batch: int, length: int, obstacle: str | None, mask: str, decomposed: bool) -> Attention:
    q = x.in_bias.as_strided((batch, x.heads, length, x.width // x.heads), (0, 0, 0, 0))  # only to describe it
    return described(
        "forward", q, q, q, obstacle, causal=False, mask=mask, dropout=0.0, backward=False, decomposed=decomposed
    )


class FastPath(BaseSite):
    overload, has_parts, only_dtype = "_native_multi_head_attention", True, torch.float32

    def bind(self, arguments: Sequence[Any], options: Any) -> Arguments:
        return Arguments(*super().bind(arguments, options))

    def key(self, x: Arguments) -> Hashable:
        return None if x.query.is_nested else super().key(x)

    def describe(self, x: Arguments, device: str, no_tf32: bool = False) -> Attention | None:
        # With neither a mask nor weights, a GPU takes torch's fused operator, which has a site of its own.
        if not is_valid(x) or (device == "cuda" and x.mask is None and not x.need_weights):
            return None
        batch, length, _ = x.query.shape
        few = device == "cuda" and batch * x.heads * length**2 < LEAST_SCORES_ON_GPU
        obstacle = WEIGHTS if x.need_weights else FEW_SCORES if few else None
        return call_of(x, batch, length, obstacle, mask_kind(compact_mask(x), False), decomposed=True)

    def prepare(self, call: Attention, x: Arguments, picks: Sequence[Pick], loaded: Sequence[EntryPoints]) -> Launch:
        q, mask = x.query.new_empty(call.batch, call.heads, call.queries, call.shape.size), compact_mask(x)
        inputs = (q, q, q, None if mask is None else q.new_empty(mask.shape))
        plan = plan_for(loaded[0], "forward", inputs, Options(0.0, False, 1.0, for_backward=False))
        return Launch(picks[0].kernel.label, [plan], need_of(plan))

    def run(self, launch: Launch, call: Attention, x: Arguments, workspace: Tensor | None) -> tuple[Tensor, None]:
        bias = as_bias(x)
        with torch._C._DisableAutocast():
            (heads,) = launch.plans[0].run([*map(in_fours, projected(x)), bias], (), workspace)
            out = merged(x, heads[..., : call.size])
        if bias is not None:  # a head that sees no key gives NaN here, and the projection spreads that over the row
            out.masked_fill_(bias.isinf().all(3, keepdim=True).any(1), math.nan)
        return out, None

    def in_parts(self, x: Arguments, note: Callable[[Callable[[], Any]], Any]) -> tuple[Tensor, None]:
        return merged(x, note(functools.partial(torchs_step, x, *projected(x)))), None

    def rerun(self, call: Attention, x: Arguments, launch: Launch | None) -> Rerun | None:
        """The projections are calls of their own."""
        if x.query.is_nested:
            return None
        heads = projected(x)

        def by_us(launch: Launch) -> Tensor:
            return launch.plans[0].run([*map(in_fours, heads), as_bias(x)])[0]

        def judge(ours: Tensor, torchs: Tensor) -> Verdict:
            return rerunning.judge(call, [*heads, as_bias(x)], 1.0, [ours], [torchs])

        return Rerun(
            functools.partial(torchs_step, x, *heads), functools.partial(by_us, launch) if launch else None, judge
        )

    @contextlib.contextmanager
    def during(self, block: Block) -> Iterator[None]:
        """The hooks pass over nested tensors, so these calls are counted in front of torch's kernel for them."""
        library = new_library("IMPL", "aten")
        try:
            for key in (f"NestedTensor{device.upper()}" for device in block.device_types):
                if self.aten.has_kernel_for_dispatch_key(getattr(torch._C.DispatchKey, key)):
                    with warnings.catch_warnings(action="ignore"):  # that a kernel takes another's place
                        library.impl(self.overload, key, self.counting(block, key), True)
                    outlive_block(self, key)
            yield
        finally:
            library.reset()

    def counting(self, block: Block, key: str) -> Callable[..., Any]:
        hand_on = torch.library.get_kernel(self.aten, key).call_boxed

        @hidden_from_dynamo
        def kernel(keys: Any, *arguments: Any, **options: Any) -> Any:
            results, x = hand_on(keys, *arguments, **options), self.bind(arguments, options)
            if not x.query.is_nested or x.query.dtype is not self.only_dtype or not x.query.numel():
                return results
            lengths = [length for length, _ in x.query._nested_tensor_size().tolist()]
            call = call_of(x, len(lengths), max(lengths), NESTED, "padding", x.query.is_cpu or x.need_weights)
            return block.handle(self, call, x, lambda: results)

        return kernel
