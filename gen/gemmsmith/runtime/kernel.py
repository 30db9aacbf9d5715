"""Calls one compiled kernel."""

import ctypes
import struct
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

CALL = struct.Struct("7P11q")  # `Call` in the kernel sources
ALIGNMENT_BYTES = 16


class Kernel(NamedTuple):
    """What a source computes: `batch` products of (m, k) @ (k, n). None stands for "given at run time"."""

    source: str
    dtype: torch.dtype = torch.float32
    batch: int | None = None
    m: int | None = None
    n: int | None = None
    k: int | None = None
    transpose_a: bool | None = None
    transpose_b: bool | None = None
    shared_a: bool | None = None  # one matrix serves the whole batch
    shared_b: bool | None = None

    def fits(self, a: Tensor, b: Tensor) -> bool:
        stacked = a.ndim == 3
        return (
            self.m in (a.shape[-2], None)
            and self.k in (a.shape[-1], None)
            and self.n in (b.shape[-1], None)
            and a.shape[-1] > 0  # only the general kernel writes empty sums
            and self.batch in (a.shape[0] if stacked else 1, None)
            and (self.dtype is a.dtype or self.dtype is torch.float32)
            and not (self.shared_a and a.stride(0))
            and not (self.shared_b and b.stride(0))
        )


def is_transposed(x: Tensor) -> bool:
    return not x.is_contiguous() and x.mT.is_contiguous()


class Reading(NamedTuple):
    """How a kernel reads operands of one shape, stride and dtype: dense, and from an aligned address."""

    dtype: torch.dtype
    transposed: bool
    shared: bool
    dense: bool  # they are stored that way already

    @classmethod
    def of(cls, x: Tensor, dtype: torch.dtype, transposed: bool | None, shared: bool | None) -> "Reading":
        if shared is None:
            shared = x.ndim == 3 and x.stride(0) == 0
        if shared:
            x = x[0]
        if transposed is None:
            transposed = is_transposed(x)
        return cls(dtype, transposed, shared, x.dtype is dtype and (x.mT if transposed else x).is_contiguous())

    def arrange(self, x: Tensor) -> Tensor:
        """`x`, or a copy that the kernel can read. torch negates lazily, and has zeros with no memory behind them."""
        if self.dense and not (x.data_ptr() % ALIGNMENT_BYTES or x.is_neg() or x._is_zerotensor()):
            return x
        if self.shared:
            x = x[0]
        if self.transposed:
            x = x.mT
        return torch.empty(x.shape, dtype=self.dtype, device=x.device).copy_(x)


class Plan(NamedTuple):
    """The part of a launch that does not depend on addresses."""

    a: Reading
    b: Reading
    device_index: int
    fields: tuple[int, ...]  # of `Call`, from `device` to `shared_b`
    workspace_bytes: int


class Launcher:
    """A loaded kernel."""

    def __init__(self, kernel: Kernel, library: Path | str) -> None:
        self.kernel = kernel
        functions = ctypes.CDLL(str(library))
        self.launch, self.workspace_bytes = functions.gemmsmith_launch, functions.gemmsmith_workspace_bytes
        self.launch.restype, self.workspace_bytes.restype = ctypes.c_char_p, ctypes.c_int64

    def allocate(self, size_bytes: int, beside: Tensor) -> Tensor:
        return beside.new_empty(size_bytes, dtype=torch.uint8)

    def plan(self, a: Tensor, b: Tensor) -> Plan:
        kernel, index = self.kernel, a.get_device()
        x = Reading.of(a, kernel.dtype, kernel.transpose_a, kernel.shared_a)
        y = Reading.of(b, kernel.dtype, kernel.transpose_b, kernel.shared_b)
        sizes = (a.shape[0] if a.ndim == 3 else 1, a.shape[-2], b.shape[-1], a.shape[-1])
        fields = (max(index, 0), torch.get_num_threads(), *sizes, x.transposed, y.transposed, x.shared, y.shared)
        return Plan(x, y, index, fields, self.workspace_bytes(CALL.pack(*[0] * 7, *fields, False)))

    def __call__(
        self,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        bias: Tensor | None = None,
        activate: bool = False,
        sums: Tensor | None = None,
    ) -> None:
        """Queues c = activation(a @ b + bias) on the current stream; `sums` receives it before the activation."""
        self.queue(self.plan(a, b), a, b, c, bias, activate, sums)

    def queue(
        self, plan: Plan, a: Tensor, b: Tensor, c: Tensor, bias: Tensor | None, activate: bool, sums: Tensor | None
    ) -> None:
        index, stream = plan.device_index, 0
        if index >= 0:
            if index != torch._C._cuda_getDevice():
                with torch.cuda.device(index):
                    return self.queue(plan, a, b, c, bias, activate, sums)
            stream = torch._C._cuda_getCurrentRawStream(index)

        # Copies and workspace are dropped on return: torch reuses their memory only behind this stream's work.
        a, b = plan.a.arrange(a), plan.b.arrange(b)
        if bias is not None:
            bias = Reading.of(bias, self.kernel.dtype, False, False).arrange(bias)
        workspace = self.allocate(plan.workspace_bytes, c) if plan.workspace_bytes else None
        call = CALL.pack(
            0 if workspace is None else workspace.data_ptr(),
            a.data_ptr(),
            b.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            c.data_ptr(),
            0 if sums is None else sums.data_ptr(),
            stream,
            *plan.fields,
            activate,
        )
        if failure := self.launch(call):
            raise RuntimeError(f"a matmul kernel could not be launched: {failure.decode()}")
