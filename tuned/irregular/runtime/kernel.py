"""Plans the launches of one compiled matmul kernel."""

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .convention import SLOTS, TABLE_SLOT, Call, Library
from .selector import Kernel, Strides, lies_transposed, row_stride
from .entry_points import ALIGNMENT_BYTES
from .plan import Input, LaunchPlan, Layout, Output, is_addressable


class Reading(NamedTuple):
    """How a kernel reads operands of one shape, stride and dtype."""

    dtype: torch.dtype
    transposed: bool
    shared: bool
    ld: int
    step: int
    in_place: bool  # they are stored that way already

    @classmethod
    def of(
        cls, x: Tensor, dtype: torch.dtype, transposed: bool | None, shared: bool | None, strides: Strides
    ) -> "Reading":
        shape, given, stacked = x.shape, x.stride(), x.ndim == 3 and x.shape[0] > 1
        shared = stacked and (not given[0] if shared is None else shared)
        transposed = lies_transposed(shape, given) if transposed is None else transposed
        rows, columns = (shape[-1], shape[-2]) if transposed else shape[-2:]
        unit, several = ALIGNMENT_BYTES // dtype.itemsize if strides == "aligned" else 1, stacked and not shared
        ld, step = row_stride(shape, given, transposed), given[0] * several
        copy_ld = columns + -columns % unit
        copy = (copy_ld, rows * copy_ld * several)
        if ld is None or x.dtype is not dtype or ld % unit or step % unit:
            return cls(dtype, transposed, shared, *copy, False)
        in_place = strides != "dense" or (ld, step) == copy
        return cls(dtype, transposed, shared, *((ld, step) if in_place else copy), in_place)

    def reads(self, x: Tensor) -> bool:
        """Whether `x` needs no copy. If it is lazily conjugated, the call must say so."""
        return self.in_place and is_addressable(x)

    def input(self, slot: int, x: Tensor) -> Input:
        if self.reads(x):
            return Input(slot)
        rank = x.ndim - self.shared  # of a shared operand, only the first matrix is copied
        strides = (self.step, 1, self.ld) if self.transposed else (self.step, self.ld, 1)
        return Input(slot, Layout(x.shape[-rank:], self.dtype, strides[-rank:]), x.stride()[-rank:])


def is_mirrored(a: Tensor, b: Tensor) -> bool:
    """Whether B is the transpose of A's own memory."""
    if a.data_ptr() != b.data_ptr() or a.dtype is not b.dtype:
        return False
    if a.is_complex():  # the real product that stands for a complex one is not symmetric
        return False
    strides = zip(a.shape, a.stride(), b.mT.stride(), strict=True)
    return a.shape[-2] == b.shape[-1] and all(size == 1 or ours == theirs for size, ours, theirs in strides)


class Launcher(Library):
    """A loaded kernel."""

    def __init__(self, kernel: Kernel, library: Path | str) -> None:
        super().__init__(str(library))
        self.kernel = kernel if self.takes_strides else kernel._replace(strides="dense")
        self.dtype, self.dtype_b, self.out_dtype = (getattr(torch, name) for name in kernel.formats)

    def readings(self, a: Tensor, b: Tensor) -> tuple[Reading, Reading]:
        kernel = self.kernel
        return (
            Reading.of(a, self.dtype, kernel.transpose_a, kernel.shared_a, kernel.strides),
            Reading.of(b, self.dtype_b, kernel.transpose_b, kernel.shared_b, kernel.strides),
        )

    def plan(self, tensors: Sequence[Tensor | None], results: Sequence[Layout], activate: bool = False) -> LaunchPlan:
        """For c = activation(a @ b + bias, *operands). `tensors` are a, b, the bias or None, and the operands.

        The outputs are c, and with a second layout in `results` also the sums before the activation.
        """
        a, b, bias, *operands = tensors
        assert a is not None and b is not None
        x, y = self.readings(a, b)
        call = Call(device=max(a.get_device(), 0), threads=torch.get_num_threads(), batch=len(a) if a.ndim == 3 else 1)
        call.m, call.n, call.k = a.shape[-2], b.shape[-1], a.shape[-1]
        call.transpose_a, call.shared_a, call.lda, call.a_step = x.transposed, x.shared, x.ld, x.step
        call.transpose_b, call.shared_b, call.ldb, call.b_step = y.transposed, y.shared, y.ld, y.step
        workspace_bytes = self.workspace_bytes(ctypes.byref(call))
        call.activate, call.symmetric = activate, bias is None and is_mirrored(a, b)
        call.conjugate_a = a.is_conj() and x.reads(a)  # a copy holds the conjugated values
        call.conjugate_b = b.is_conj() and y.reads(b)
        inputs = [x.input(SLOTS["a"], a), y.input(SLOTS["b"], b), Input.dense(SLOTS["bias"], bias, self.out_dtype)]
        return LaunchPlan(
            entry=self.launch,
            device=a.device,
            parameters=bytes(call) + bytes(8 * len(operands)),
            inputs=inputs + [Input.dense(slot, one) for slot, one in enumerate(operands, TABLE_SLOT)],
            outputs=list(map(Output, (SLOTS["c"], SLOTS["sums"]), results)),
            stream_slot=SLOTS["stream"],
            workspace_slot=SLOTS["workspace"],
            workspace_bytes=workspace_bytes,
            links=[(SLOTS["operands"], TABLE_SLOT)] if operands else [],
        )

    def workspace_for(self, plan: LaunchPlan) -> Tensor | None:
        """None leaves it to the plan."""
        return None

    def __call__(
        self,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        bias: Tensor | None = None,
        activate: bool = False,
        sums: Tensor | None = None,
        operands: Sequence[Tensor] = (),
    ) -> None:
        """Plans and runs one call, into tensors that are given."""
        inputs, outputs = (a, b, bias, *operands), [c] if sums is None else [c, sums]
        plan = self.plan(inputs, [Layout(y.shape, y.dtype) for y in outputs], activate)
        plan.run(inputs, outputs, self.workspace_for(plan))
