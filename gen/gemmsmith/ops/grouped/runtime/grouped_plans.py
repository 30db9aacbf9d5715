"""Plans the launch of a grouped product."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from gemmsmith.ops.grouped.runtime.grouped_shape import GroupedShape
from gemmsmith.ops.matmul.runtime.kernel import Reading
from gemmsmith.runtime.entry_points import EntryPoints
from gemmsmith.runtime.plan import Input, LaunchPlan, Layout, Output

# Those of include/grouped_call.h. Each has 8 bytes.
GROUPED_FIELDS = (
    *("workspace", "stream", "a", "b", "offsets", "c", "device", "threads"),
    *("groups", "m", "n", "k", "lda", "ldb", "b_step", "c_down", "c_across"),
)


def is_column_major(x: Tensor) -> bool:
    """As torch's grouped product decides it."""
    return x.stride(-2) == 1 and x.stride(-1) >= max(1, x.shape[-2])


def grouped_shape(a: Tensor, b: Tensor, offsets: Tensor) -> GroupedShape:
    return GroupedShape.of(a.shape, b.shape, (is_column_major(a), is_column_major(b)), offsets.shape[0])


def padded_rows(sizes: Sequence[int]) -> Layout:
    """As torch lays out the result: each row starts on a 16-byte boundary."""
    pitch = (sizes[-1] + 3) // 4 * 4
    return Layout(sizes, torch.float32, (sizes[-2] * pitch, pitch, 1)[-len(sizes) :])


def grouped_plan(kernel: EntryPoints, a: Tensor, b: Tensor, offsets: Tensor) -> LaunchPlan:
    """Its inputs are these three tensors, of which none is empty."""
    shape, slot = grouped_shape(a, b, offsets), GROUPED_FIELDS.index
    result, order = padded_rows(shape.result), -1 if shape.turned else 1
    operands = (b.mT, a.mT) if shape.turned else (a, b)
    left, right = (
        Reading.of(x, torch.float32, transposed, None, "aligned")
        for x, transposed in zip(operands, shape.reads_transposed, strict=True)
    )
    parameters = (ctypes.c_int64 * len(GROUPED_FIELDS))()
    parameters[slot("device") :] = [
        *(max(a.get_device(), 0), torch.get_num_threads(), shape.groups, shape.m, shape.n, shape.k),
        *(left.ld, right.ld, right.step, *result.strides[-2:][::order]),
    ]
    reads = [left.input(slot("a"), operands[0]), right.input(slot("b"), operands[1])]
    return LaunchPlan(
        entry=kernel.launch,
        device=a.device,
        parameters=bytes(parameters),
        inputs=[*reads[::order], Input.dense(slot("offsets"), offsets)],
        outputs=[Output(slot("c"), result)],
        stream_slot=slot("stream"),
        workspace_slot=slot("workspace"),
        workspace_bytes=kernel.workspace_bytes(parameters),
    )
