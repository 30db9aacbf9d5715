"""The launch plans of attention, for tensors of (batch, heads, length, size) whose sizes are multiples of 4.

A mask has four dimensions too, each of its full size or of 1. Dropout's seed and offset are two tensors.
"""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith.ops.attention.runtime.attention_call import AttentionCall, Variant, round_up, slot_of
from gemmsmith.runtime.entry_points import EntryPoints
from gemmsmith.runtime.plan import Input, LaunchPlan, Layout, Output, is_readable

INPUTS = {
    "forward": ("q", "k", "v", "mask", "seed_from", "offset_from"),
    "gradients": ("q", "k", "v", "mask", "seed_from", "offset_from", "out", "logsumexp", "grad_out"),
}


class Options(NamedTuple):
    dropout: float
    causal: bool
    scale: float
    mask_gradient: bool = False


def variant_of(inputs: Sequence[Any], options: Options) -> Variant:
    q, _, v, mask, *_ = inputs
    if mask is None:
        kind = "none"
    else:
        one_row = all(mask.shape[axis] == 1 or mask.stride(axis) == 0 for axis in (1, 2))
        kind = "padding" if one_row and not options.mask_gradient else "bias"
    return Variant.of(q.shape[3], v.shape[3], kind, options.dropout)


def heads_together(batch: int, heads: int, length: int, size: int) -> Layout:
    """As torch's own kernels lay out their results."""
    return Layout((batch, heads, length, size), torch.float32, (length * heads * size, size, heads * size, 1))


def results_of(role: str, inputs: Sequence[Any], options: Options) -> dict[str, Layout]:
    q, k, v, *_ = inputs
    batch, heads, queries, _ = q.shape
    if role == "forward":
        return {
            "out": heads_together(batch, heads, queries, v.shape[3]),
            "logsumexp": Layout((batch, heads, round_up(queries, 32)), torch.float32),
        } | (dict.fromkeys(("seed_to", "offset_to"), Layout((), torch.int64)) if options.dropout else {})
    results = {name: heads_together(*x.shape) for name, x in (("grad_q", q), ("grad_k", k), ("grad_v", v))}
    if options.mask_gradient:
        pitch = round_up(k.shape[2], 16)
        strides = (heads * queries * pitch, queries * pitch, pitch, 1)
        results["grad_mask"] = Layout((batch, heads, queries, pitch), torch.float32, strides)
    return results


def steps_of(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    return [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]


def has_readable_rows(x: Tensor) -> bool:
    *steps, row_step, column_step = steps_of(x.shape, x.stride())
    aligned = x.is_cpu or not any(step % 4 for step in (*steps, row_step))
    return is_readable(x) and column_step == 1 and aligned and row_step < 1 << 32


def read(call: AttentionCall, name: str, x: Tensor | None) -> Input | None:
    """Fills in the tensor's steps, or those of its copy if the kernel cannot read it where it lies."""
    if x is None or name in ("seed_from", "offset_from", "logsumexp"):
        return Input.dense(slot_of(name), x)
    if not (x.is_neg() or x._is_zerotensor()) if name == "mask" else has_readable_rows(x):
        reading, strides = Input(slot_of(name)), x.stride()
    else:
        strides = torch.empty(x.shape, device="meta").stride()
        reading = Input(slot_of(name), Layout(x.shape, x.dtype), x.stride())
    *steps, column_step = steps_of(x.shape, strides)
    getattr(call, name).steps[:] = steps
    if name == "mask":
        call.mask_key_step = column_step
    return reading


def plan_for(kernel: EntryPoints, role: str, inputs: Sequence[Any], options: Options) -> LaunchPlan:
    """`inputs` are those that INPUTS names. The outputs are those of `results_of`."""
    q, k, v, *_ = inputs
    sizes: Mapping[str, int] = dict(zip(("batch", "heads", "queries", "size"), q.shape, strict=True))
    call = AttentionCall(**sizes, key_heads=k.shape[1], keys=k.shape[2], value_size=v.shape[3])
    call.dropout, call.causal, call.scale = options[:3]
    call.device, call.threads = q.get_device(), torch.get_num_threads()
    call.logsumexp_rows = rows = round_up(q.shape[2], 32)
    call.logsumexp.steps[:] = q.shape[1] * rows, rows, 1
    reads = [read(call, name, x) for name, x in zip(INPUTS[role], inputs, strict=True)]
    results = results_of(role, inputs, options)
    for name, layout in results.items():
        if layout.strides:
            getattr(call, name).steps[:] = layout.strides[:3]
    writes = [Output(slot_of(name), layout) for name, layout in results.items()]
    workspace = slot_of("workspace"), kernel.workspace_bytes(ctypes.byref(call))
    return LaunchPlan(kernel.launch, q.device, bytes(call), reads, writes, slot_of("stream"), *workspace)


def seeded(plan: LaunchPlan, seed: int, offset: int) -> LaunchPlan:
    call = AttentionCall.from_buffer_copy(plan.parameters)
    call.random.seed, call.random.offset = seed, offset
    return plan._replace(parameters=bytes(call))
