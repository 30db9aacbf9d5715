"""Calls one compiled kernel."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .convention import ALIGNMENT_BYTES, Call, Library, addresses
from .selector import Kernel, Strides, lies_transposed, row_stride

Lend = Callable[[int, Tensor, Tensor], Sequence[Any]]  # see packed.py


class LaunchError(RuntimeError):
    """A kernel was not queued. The result may be partly written."""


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

    @property
    def strides(self) -> tuple[int, int, int]:
        return (self.step, 1, self.ld) if self.transposed else (self.step, self.ld, 1)

    def reads(self, x: Tensor) -> bool:
        """Whether `x` needs no copy. If it is lazily conjugated, the call must say so."""
        return self.in_place and is_addressable(x)

    def arrange(self, x: Tensor) -> Tensor:
        """`x`, or a copy that the kernel can read."""
        if self.reads(x):
            return x
        if self.shared:
            x = x[0]
        return torch.empty_strided(x.shape, self.strides[-x.ndim :], dtype=self.dtype, device=x.device).copy_(x)


def is_aligned(x: Tensor) -> bool:
    """A CPU's kernels read from any element on, such as the weights in a mapped safetensors file."""
    return not x.data_ptr() % (x.itemsize if x.is_cpu else ALIGNMENT_BYTES)


def is_addressable(x: Tensor) -> bool:
    """torch negates lazily, and has zeros with no memory behind them."""
    return is_aligned(x) and not (x.is_neg() or x._is_zerotensor())


def is_readable(x: Tensor) -> bool:
    """Whether its memory holds its very values."""
    return is_addressable(x) and not x.is_conj()


def dense(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`x`, or a copy that a kernel can read from its first element to its last."""
    as_it_is = dtype in (None, x.dtype) and x.is_contiguous() and is_readable(x)
    return x if as_it_is else x.new_empty(x.shape, dtype=dtype).copy_(x)


def is_mirrored(a: Tensor, b: Tensor) -> bool:
    """Whether B has the shape and strides of A's transpose, so that at A's address it is that transpose."""
    if a.dtype is not b.dtype or a.is_complex():  # the real product that stands for a complex one is not symmetric
        return False
    strides = zip(a.shape, a.stride(), b.mT.stride(), strict=True)
    return a.shape[-2] == b.shape[-1] and all(size == 1 or ours == theirs for size, ours, theirs in strides)


class Plan(NamedTuple):
    """The part of a launch that does not depend on addresses."""

    a: Reading
    b: Reading
    device_index: int
    call: Call
    workspace_bytes: int
    mirrored: bool


class Launcher(Library):
    """A loaded kernel."""

    def __init__(self, kernel: Kernel, library: Path | str) -> None:
        super().__init__(str(library))
        self.kernel = kernel if self.version > 1 else kernel._replace(strides="dense")  # strides came with version 2
        self.dtype, self.dtype_b, self.out_dtype = (getattr(torch, name) for name in kernel.formats)

    def allocate(self, size_bytes: int, beside: Tensor) -> Tensor:
        return beside.new_empty(size_bytes, dtype=torch.uint8)

    def plan(self, a: Tensor, b: Tensor) -> Plan:
        kernel, index = self.kernel, a.get_device()
        x = Reading.of(a, self.dtype, kernel.transpose_a, kernel.shared_a, kernel.strides)
        y = Reading.of(b, self.dtype_b, kernel.transpose_b, kernel.shared_b, kernel.strides)
        call = Call(device=max(index, 0), threads=torch.get_num_threads(), batch=a.shape[0] if a.ndim == 3 else 1)
        call.m, call.n, call.k = a.shape[-2], b.shape[-1], a.shape[-1]
        call.transpose_a, call.shared_a, call.lda, call.a_step = x.transposed, x.shared, x.ld, x.step
        call.transpose_b, call.shared_b, call.ldb, call.b_step = y.transposed, y.shared, y.ld, y.step
        return Plan(x, y, index, call, self.workspace_bytes(ctypes.byref(call)), is_mirrored(a, b))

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
        """Queues c = activation(a @ b + bias, *operands) on the current stream; `sums` receives a @ b + bias."""
        self.queue(self.plan(a, b), a, b, c, bias, activate, sums, operands)

    def queue(
        self,
        plan: Plan,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        bias: Tensor | None,
        activate: bool,
        sums: Tensor | None,
        operands: Sequence[Tensor] = (),
        lend: Lend | None = None,
    ) -> None:
        index, call = plan.device_index, Call.from_buffer_copy(plan.call)
        if index >= 0:
            if index != torch._C._cuda_getDevice():
                with torch.cuda.device(index):
                    return self.queue(plan, a, b, c, bias, activate, sums, operands, lend)
            call.stream = torch._C._cuda_getCurrentRawStream(index)
        call.symmetric = plan.mirrored and bias is None and a.data_ptr() == b.data_ptr()

        # Copies and workspace are dropped on return: torch reuses their memory only behind this stream's work.
        x, y = plan.a.arrange(a), plan.b.arrange(b)
        call.a, call.b, call.c, call.activate = x.data_ptr(), y.data_ptr(), c.data_ptr(), activate
        call.conjugate_a, call.conjugate_b = x.is_conj(), y.is_conj()
        if bias is not None:
            bias = dense(bias, self.out_dtype)
            call.bias = bias.data_ptr()
        if operands:
            operands = [dense(one) for one in operands]
            table = addresses([one.data_ptr() for one in operands])
            call.operands = ctypes.addressof(table)
        if sums is not None:
            call.sums = sums.data_ptr()
        if plan.workspace_bytes:
            workspace = self.allocate(plan.workspace_bytes, c)
            call.workspace = workspace.data_ptr()
        loans = lend(ctypes.addressof(call), a, b) if lend else ()
        if failure := self.launch(ctypes.byref(call)):
            raise LaunchError(f"a matmul kernel could not be launched: {failure.decode()}")
        for loan in loans:
            loan.filled = True
