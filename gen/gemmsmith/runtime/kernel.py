"""Calls one compiled kernel."""

import ctypes
import struct
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

CALL = struct.Struct("7P11q")  # `Call` in the kernel sources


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
            and self.batch in (a.shape[0] if stacked else 1, None)
            and (self.dtype is a.dtype or self.dtype is torch.float32)
            and not (self.shared_a and a.stride(0))
            and not (self.shared_b and b.stride(0))
        )


def is_transposed(x: Tensor) -> bool:
    return not x.is_contiguous() and x.mT.is_contiguous()


def arrange(x: Tensor, dtype: torch.dtype, transposed: bool | None, shared: bool | None) -> tuple[Tensor, bool, bool]:
    """`x` as a kernel reads it: dense, in the kernel's dtype and layout, and on a 16-byte boundary."""
    if shared is None:
        shared = x.ndim == 3 and x.stride(0) == 0
    if shared:
        x = x[0]
    if transposed is None:
        transposed = is_transposed(x)
    if transposed:
        x = x.mT
    if not x.is_contiguous() or x.data_ptr() % 16 or x.dtype is not dtype or x.is_neg():
        x = x.new_empty(x.shape, dtype=dtype).copy_(x)
    return x, transposed, shared


class Launcher:
    """A loaded kernel."""

    def __init__(self, kernel: Kernel, library: Path | str) -> None:
        self.kernel = kernel
        functions = ctypes.CDLL(str(library))
        self.launch, self.workspace_bytes = functions.gemmsmith_launch, functions.gemmsmith_workspace_bytes
        self.launch.restype, self.workspace_bytes.restype = ctypes.c_char_p, ctypes.c_int64

    def allocate(self, size_bytes: int, beside: Tensor) -> Tensor:
        return beside.new_empty(size_bytes, dtype=torch.uint8)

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
        kernel, index = self.kernel, c.get_device()
        if index >= 0 and index != torch._C._cuda_getDevice():
            with torch.cuda.device(index):
                return self(a, b, c, bias, activate, sums)

        sizes = (a.shape[0] if a.ndim == 3 else 1, a.shape[-2], b.shape[-1], a.shape[-1])
        a, transpose_a, shared_a = arrange(a, kernel.dtype, kernel.transpose_a, kernel.shared_a)
        b, transpose_b, shared_b = arrange(b, kernel.dtype, kernel.transpose_b, kernel.shared_b)
        if bias is not None:
            bias = arrange(bias, kernel.dtype, False, False)[0]
        stream, where = (torch._C._cuda_getCurrentRawStream(index), index) if index >= 0 else (0, 0)
        fields = (
            *(a.data_ptr(), b.data_ptr(), 0 if bias is None else bias.data_ptr()),
            *(c.data_ptr(), 0 if sums is None else sums.data_ptr(), stream),
            *(where, torch.get_num_threads(), *sizes, transpose_a, transpose_b, shared_a, shared_b, activate),
        )
        call = CALL.pack(0, *fields)
        if size_bytes := self.workspace_bytes(call):
            workspace = self.allocate(size_bytes, c)  # torch reuses it only behind this stream's work
            call = CALL.pack(workspace.data_ptr(), *fields)
        if failure := self.launch(call):
            raise RuntimeError(f"a matmul kernel could not be launched: {failure.decode()}")
