"""The launch plans of attention, for tensors of (batch, heads, length, size) whose sizes are multiples of 4.

A mask has up to four dimensions, each of its full size or of 1. Dropout's seed and offset are two tensors.
"""

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith.ops.attention.runtime.attention_call import TENSORS, AttentionCall, Variant, round_up, slot_of
from gemmsmith.runtime.draws import Draw
from gemmsmith.runtime.entry_points import EntryPoints
from gemmsmith.runtime.plan import Input, LaunchPlan, Layout, Output, is_readable

# A plan's inputs, of which those at the end may be left out. A forward pass that is given no seed draws one.
INPUTS = ("q", "k", "v", "mask", "seed_from", "offset_from", "out", "logsumexp", "grad_out", "logsumexp_rest")
SEEDS = ("seed_to", "offset_to")
GRADIENTS = "gradients"  # a result of (batch, length, values) that holds all three


class Options(NamedTuple):
    dropout: float
    causal: bool
    scale: float
    mask_gradient: bool = False
    for_backward: bool = True  # a forward pass also writes what the backward pass needs


def mask_kind(mask: Tensor | None, has_gradient: bool) -> str:
    if mask is None:
        return "none"
    one_row = not any(steps_of(mask.shape, mask.stride())[-3:-1])
    return "padding" if one_row and not has_gradient else "bias"


def variant_of(inputs: Sequence[Any], options: Options) -> Variant:
    q, _, v, mask, *_ = inputs
    return Variant.of(q.shape[3], v.shape[3], mask_kind(mask, options.mask_gradient), options.dropout)


def heads_together(batch: int, heads: int, length: int, size: int) -> Layout:
    """As torch's own kernels lay out their results."""
    return Layout((batch, heads, length, size), torch.float32, (length * heads * size, size, heads * size, 1))


def results_of(role: str, inputs: Sequence[Any], options: Options) -> dict[str, Layout]:
    """By their names in call.h."""
    q, k, v, mask, *_ = inputs
    batch, heads, queries, _ = q.shape
    if role == "forward":
        results = {"out": heads_together(batch, heads, queries, v.shape[3])}
        if not options.for_backward:
            return results
        results["logsumexp"] = sums = Layout((batch, heads, round_up(queries, 32)), torch.float32)
        results |= dict.fromkeys(SEEDS, Layout((), torch.int64)) if options.dropout else {}
        return results if mask is None else results | {"logsumexp_rest": sums}
    results = {name: heads_together(*x.shape) for name, x in (("grad_q", q), ("grad_k", k), ("grad_v", v))}
    if options.mask_gradient:
        pitch = round_up(k.shape[2], 16)
        strides = (heads * queries * pitch, queries * pitch, pitch, 1)
        results["grad_mask"] = Layout((batch, heads, queries, pitch), torch.float32, strides)
    return results


def in_backward(saved: Sequence[Any], grad: Tensor) -> tuple[Any, ...]:
    """The inputs of the gradients. `saved` holds Q, K, V, the mask and the results of the forward pass."""
    q, k, v, mask, out, logsumexp, *others = saved
    rest = None if mask is None else others.pop()
    return q, k, v, mask, *(others or (None, None)), out, logsumexp, grad, rest


def steps_of(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    return [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]


def has_readable_rows(x: Tensor) -> bool:
    *steps, row_step, column_step = steps_of(x.shape, x.stride())
    aligned = x.is_cpu or not any(step % 4 for step in (*steps, row_step))
    return is_readable(x) and column_step == 1 and aligned and row_step < 1 << 32


def describe(call: AttentionCall, name: str, layout: Layout, is_input: bool) -> None:
    """Fills in what the kernel must know of a tensor beside its address."""
    if name in TENSORS:
        strides = layout.strides or [math.prod(layout.shape[axis + 1 :]) for axis in range(len(layout.shape))]
        steps = steps_of(layout.shape, strides) if is_input else strides
        steps = [0] * (4 - len(steps)) + list(steps) if name == "mask" else steps
        getattr(call, name).steps[:] = steps[:3]
        if name == "mask":
            call.mask_key_step = steps[3]
        if name == "logsumexp":
            call.logsumexp_rows = layout.shape[2]
    elif name == GRADIENTS:
        _, length, width = layout.shape
        for part, size in ((call.grad_q, call.size), (call.grad_k, call.size), (call.grad_v, call.value_size)):
            part.steps[:] = length * width, size, width
    elif name in ("seed_from", "seed_to"):
        call.random.on_host = layout.on_host


def read(call: AttentionCall, name: str, x: Tensor) -> Input:
    """Of a copy, if the kernel cannot read the tensor where it lies."""
    if name in ("q", "k", "v", "out", "grad_out"):
        in_place = has_readable_rows(x)
    else:  # logsumexp and its rest share their steps
        in_place = not (x.is_neg() or x._is_zerotensor())
    layout = Layout(x.shape, x.dtype, x.stride() if in_place else (), on_host=not x.ndim and x.is_cpu)
    describe(call, name, layout, is_input=True)
    return Input(slot_of(name)) if in_place else Input(slot_of(name), layout, x.stride())


def plan_for(
    kernel: EntryPoints, role: str, inputs: Sequence[Any], options: Options, results: Mapping[str, Layout] | None = None
) -> LaunchPlan:
    """The outputs are `results`, which are by default those of `results_of`."""
    q, k, v, *_ = inputs
    sizes: Mapping[str, int] = dict(zip(("batch", "heads", "queries", "size"), q.shape, strict=True))
    call = AttentionCall(**sizes, key_heads=k.shape[1], keys=k.shape[2], value_size=v.shape[3])
    call.dropout, call.causal, call.scale = options[:3]
    call.device, call.threads = q.get_device(), torch.get_num_threads()
    reads = [None if x is None else read(call, name, x) for name, x in zip(INPUTS, inputs, strict=False)]
    writes = []
    for name, layout in (results or results_of(role, inputs, options)).items():
        describe(call, name, layout, is_input=False)
        writes.append(Output(slot_of("grad_q" if name == GRADIENTS else name), layout))
    draw = None
    if options.dropout and not any(reads[4:5]):
        numbers = round_up(q.shape[:3].numel() * k.shape[2], 4)
        draw = Draw(slot_of("seed"), numbers, torch.cuda.default_generators[q.get_device()])
    workspace = slot_of("workspace"), kernel.workspace_bytes(ctypes.byref(call))
    return LaunchPlan(kernel.launch, q.device, bytes(call), reads, writes, slot_of("stream"), *workspace, draw=draw)
