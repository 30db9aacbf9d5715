"""torch's fused operators, below autograd.

Their results are torch's in shape, strides and device. So a forward pass of ours pairs with a backward pass of torch's
and the reverse, and Inductor's assertions hold. Each hit is one plan, which the hook in C++ runs by itself.
"""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gemmsmith.artifact.measurement import Verdict
from gemmsmith.ops.attention.call import Attention
from gemmsmith.ops.attention.runtime.attention_arguments import broadcasts_to, scale_for, wants_gradients
from gemmsmith.ops.attention.runtime.attention_call import round_up
from gemmsmith.ops.attention.runtime.attention_plans import (
    INPUTS,
    SEEDS,
    Options,
    mask_kind,
    plan_for,
    results_of,
    steps_of,
)
from gemmsmith.ops.attention.serving import rerunning
from gemmsmith.ops.attention.serving.calls import are_alike, described
from gemmsmith.protocol.operator import Shape
from gemmsmith.runtime.entry_points import EntryPoints
from gemmsmith.runtime.plan import Layout, is_readable
from gemmsmith.serving.providers import Pick
from gemmsmith.serving.shortage import need_of
from gemmsmith.serving.sites import BaseSite, Launch, Rerun, Result

# Our names for the arguments of torch's schemas.
NAMES = {"query": "q", "key": "k", "value": "v", "attn_bias": "mask", "attn_mask": "mask", "grad_out_": "grad_out"}
NAMES |= {"philox_seed": "seed_from", "philox_offset": "offset_from"}
# Beyond it, torch's efficient kernel works in parts, lays out gradients otherwise and has no dropout.
LARGEST_BATCH = 65535

Named = Mapping[str, Any]


def is_capturing(x: Tensor) -> bool:
    with torch.cuda.device(x.get_device()):
        return x.is_cuda and torch.cuda.is_current_stream_capturing()


class Fused(BaseSite):
    role: str
    device: str  # on any other, torch has no kernel

    @cached_property
    def names(self) -> list[str]:
        return [NAMES.get(argument.name, argument.name) for argument in self.aten._schema.arguments]

    def named(self, x: Sequence[Any]) -> Named:
        return dict(zip(self.names, x, strict=True))

    def describe(self, x: Sequence[Any], device: str, no_tf32: bool = False) -> Attention | None:
        given = self.named(x)
        q, k, v, mask = (given[name] for name in INPUTS[:4])
        if device != self.device or not self.is_valid(given):
            return None
        of_mask = mask is not None and (mask.requires_grad or self.wants_mask_gradient(given))
        kind = {"causal": given["is_causal"], "mask": mask_kind(mask, of_mask), "dropout": given["dropout_p"]}
        backward = self.role == "gradients" or given.get("compute_log_sumexp", wants_gradients((q, k, v)))
        return described(self.role, q, k, v, self.obstacle(given), **kind, backward=backward)

    def is_valid(self, given: Named) -> bool:
        """If not, torch has an error for the call, or its own idea of what it means."""
        q, k, v, mask = (given[name] for name in INPUTS[:4])
        if any(given.get(name, q) is None for name in ("q", "k", "v", "out", "logsumexp", "grad_out")):
            return False
        if not are_alike(q, k, v) or q.ndim != 4 or q.shape[0] != k.shape[0] or q.shape[1] % (k.shape[1] or 1):
            return False
        if mask is not None and (mask.device != q.device or mask.dtype not in (q.dtype, torch.float32)):
            return False
        if self.role == "forward":
            return True
        out, sums = (*q.shape[:3], v.shape[3]), (*q.shape[:2], self.logsumexp_rows(q))
        wanted = {"out": (out, q.dtype), "grad_out": (out, q.dtype), "logsumexp": (sums, self.logsumexp_dtype(q))}
        return all((given[x].shape, given[x].dtype, given[x].device) == (*wanted[x], q.device) for x in wanted)

    def logsumexp_dtype(self, q: Tensor) -> torch.dtype:
        return torch.promote_types(q.dtype, torch.float32)

    def logsumexp_rows(self, q: Tensor) -> int:
        raise NotImplementedError

    def obstacle(self, given: Named) -> str | None:
        raise NotImplementedError

    def wants_mask_gradient(self, given: Named) -> bool:
        return "grad_input_mask" in given and bool(given["grad_input_mask"][3])

    def layouts(self, given: Named, usual: dict[str, Layout]) -> dict[str, Layout]:
        """Of the plan's outputs, in the order of the operator's results. `usual` are those of a module."""
        return usual

    def later_shapes(self, call: Attention) -> Sequence[Shape]:
        return call.gradients.shapes if call.backward else ()

    def prepare(
        self, call: Attention, x: Sequence[Any], picks: Sequence[Pick], loaded: Sequence[EntryPoints]
    ) -> Launch:
        given = self.named(x)
        # Without dropout the seeds mean nothing, and may lie anywhere.
        read = [name if name in given and (call.dropout or "_from" not in name) else None for name in INPUTS]
        inputs = [name and given[name] for name in read]
        scale = scale_for(call.size, given["scale"])
        options = Options(call.dropout, call.causal, scale, self.wants_mask_gradient(given))
        layouts = self.layouts(given, results_of(self.role, inputs, options))
        plan = plan_for(loaded[0], self.role, inputs, options, layouts)
        results = [Result(place, call.keys if name == "grad_mask" else -1) for place, name in enumerate(layouts)]
        results += [Result()] * (len(self.aten._schema.returns) - len(results))
        arguments = [self.names.index(name) if name else -1 for name in read]
        return Launch(picks[0].kernel.label, [plan], need_of(plan), arguments, results)

    def rerun(self, call: Attention, x: Sequence[Any], launch: Launch | None) -> Rerun | None:
        given, forward = self.named(x), self.role == "forward"

        def judge(ours: Sequence[Tensor], torchs: Sequence[Tensor]) -> Verdict:
            tensors, count = [given[name] for name in (*INPUTS[:4], "grad_out") if name in given], 1 if forward else 3
            seeds = () if not call.dropout else torchs[2:] if forward else (given["seed_from"], given["offset_from"])
            return rerunning.judge(call, tensors, given["scale"], ours[:count], torchs[:count], list(map(int, seeds)))

        rerun = super().rerun(call, x, launch)
        return rerun and rerun._replace(judge=judge, draws=forward and call.dropout > 0)


class Efficient(Fused):
    device = "cuda"

    def is_valid(self, given: Named) -> bool:
        if not super().is_valid(given) or not 0 <= given["dropout_p"] <= 1:
            return False
        if self.role == "gradients" and given["dropout_p"]:
            seed, offset = given["seed_from"], given["offset_from"]
            if any(x is None or (x.shape, x.dtype) != ((), torch.int64) for x in (seed, offset)):
                return False
            if seed.device != offset.device or not (seed.is_cpu or seed.device == given["q"].device):
                return False
        if (mask := given["mask"]) is None:
            return not self.wants_mask_gradient(given)
        return bool(mask.shape == (*given["q"].shape[:3], given["k"].shape[2]))

    def logsumexp_rows(self, q: Tensor) -> int:
        return round_up(q.shape[2], 32)

    def obstacle(self, given: Named) -> str | None:
        tensors = [given[name] for name in INPUTS[:4] if given[name] is not None]
        steps = [step for x in tensors for step in steps_of(x.shape[:3], x.stride()[:3])]
        sizes = (given["q"].shape[3], given["v"].shape[3])
        if any(x % 4 for x in (*steps, *sizes)) or not all(is_readable(x) and x.stride(3) == 1 for x in tensors):
            return "an operand's rows are not aligned to 16 bytes"  # torch refuses those
        batch, scores = len(given["q"]), given["q"].shape[1:3].numel() * given["k"].shape[2]
        if batch > LARGEST_BATCH:
            return "the call is too large"
        if given["dropout_p"] and (scores >= 1 << 31 or batch * scores > 1 << 32):  # torch counts them in 32 bits
            return "with so many scores torch draws another mask for dropout"
        return "dropout drops everything" if given["dropout_p"] == 1 else None


class EfficientForward(Efficient):
    overload, role = "_scaled_dot_product_efficient_attention", "forward"

    def key(self, x: Sequence[Any]) -> Hashable:
        return super().key(x), is_capturing(x[0])

    def layouts(self, given: Named, usual: dict[str, Layout]) -> dict[str, Layout]:
        """An empty tensor's address is null, so the kernel writes no logsumexp that is not asked for."""
        sums = usual["logsumexp"] if given["compute_log_sumexp"] else Layout((*given["q"].shape[:2], 0), torch.float32)
        seed = Layout((), torch.int64, on_host=not is_capturing(given["q"]))
        return {"out": usual["out"], "logsumexp": sums} | dict.fromkeys(SEEDS, seed)


class EfficientBackward(Efficient):
    """As torch's does, it gives the gradients of Q, K and V whichever of them are asked for."""

    overload, role = "_scaled_dot_product_efficient_attention_backward", "gradients"


class Cpu(Fused):
    """The CPU's kernels take heads of any size, so these need no padding."""

    device = "cpu"

    def is_valid(self, given: Named) -> bool:
        if not super().is_valid(given) or given["dropout_p"] or given["q"].shape[3] != given["v"].shape[3]:
            return False
        mask, scores = given["mask"], (*given["q"].shape[:3], given["k"].shape[2])
        return mask is None or (mask.ndim in (2, 4) and broadcasts_to(mask.shape, scores))

    def logsumexp_rows(self, q: Tensor) -> int:
        return q.shape[2]

    def obstacle(self, given: Named) -> str | None:
        in_rows = all(given[name].stride(3) == 1 for name in INPUTS[:3])
        return None if in_rows else "an operand is strided or broadcast"


class CpuForward(Cpu):
    overload, role = "_scaled_dot_product_flash_attention_for_cpu", "forward"

    def layouts(self, given: Named, usual: dict[str, Layout]) -> dict[str, Layout]:
        batch, heads, queries, _ = (q := given["q"]).shape
        out = Layout(q.shape, q.dtype, torch.empty_like(q, device="meta").stride())
        return {"out": out, "logsumexp": Layout((batch, heads, queries), q.dtype, (queries * heads, 1, heads))}


class CpuBackward(Cpu):
    overload, role = "_scaled_dot_product_flash_attention_for_cpu_backward", "gradients"
