"""Stands in for torch's own mm, addmm and bmm kernels.

The hook sits below autograd and autocast, so it sees every product that really runs, as it runs, on any thread.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from gemmsmith.errors import InputError
from gemmsmith.problem import ELEMENT_BYTES
from gemmsmith.workloads.workload import Signature

# Gets the product, A, B, the bias if there is one, and a call that leaves the work to torch.
Handler = Callable[[Signature, Tensor, Tensor, Tensor | None, Callable[[], Tensor]], Tensor]

_hooked = threading.Lock()


def torch_precision(device_type: str) -> str:
    """What torch is set to do with float32 operands."""
    backends: Any = torch.backends
    setting = (backends.cuda if device_type == "cuda" else backends.mkldnn).matmul.fp32_precision
    return "full" if setting in ("ieee", "none") else str(setting)


def layout_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool | None:
    """Whether a dense operand is transposed, or None if it is not dense."""
    rows, columns = shape[-2:]
    for transposed, dense in ((False, (columns, 1)), (True, (1, rows))):
        expected = (rows * columns, *dense)[-len(shape) :]
        if all(size == 1 or stride == step for size, stride, step in zip(shape, strides, expected, strict=True)):
            return transposed
    return None


@functools.lru_cache(maxsize=4096)
def signature_of(
    operator: str, device_type: str, precision: str, plain: bool, dtype: torch.dtype, *geometry: tuple[int, ...]
) -> Signature:
    a, a_strides, b, b_strides = geometry
    transpose_a, transpose_b = layout_of(a, a_strides), layout_of(b, b_strides)
    name = str(dtype).removeprefix("torch.")
    obstacle = None
    if name not in ELEMENT_BYTES or (device_type == "cpu" and (name, precision) != ("float32", "full")):
        obstacle = "no kernels for this dtype or precision"
    elif not plain:
        obstacle = "addmm with a scale or a whole matrix to add"
    elif transpose_a is None or transpose_b is None:
        obstacle = "an operand is strided or broadcast"
    elif 0 in (*a, *b):
        obstacle = "the product is empty"
    sizes = (a[0] if len(a) == 3 else 1, a[-2], b[-1], a[-1])
    return Signature(operator, device_type, name, precision, *sizes, bool(transpose_a), bool(transpose_b), obstacle)


def stand_in(operator: str, device_type: str, handle: Handler) -> Callable[..., Tensor]:
    original = torch.library.get_kernel(f"aten::{operator}", device_type.upper())
    rank = 3 if operator == "bmm" else 2

    def kernel(keys: Any, *operands: Tensor, **scales: float) -> Tensor:
        by_torch: Callable[[], Tensor] = functools.partial(original.call_boxed, keys, *operands, **scales)
        a, b = operands[-2:]
        bias = operands[0] if operator == "addmm" else None
        sound = a.ndim == b.ndim == rank and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
        if not sound or any(x.dtype is not b.dtype or x.device != b.device for x in operands[:-1]):
            return by_torch()  # which has the right error for it
        plain = bias is None or (bias.shape == b.shape[-1:] and all(scale == 1 for scale in scales.values()))
        precision = torch_precision(device_type) if a.dtype is torch.float32 else "full"
        geometry = (a.shape, a.stride(), b.shape, b.stride())
        return handle(signature_of(operator, device_type, precision, plain, a.dtype, *geometry), a, b, bias, by_torch)

    return kernel


@contextlib.contextmanager
def intercepted(device_types: Iterable[str], handle: Handler) -> Iterator[None]:
    """For the length of the block, in the whole process."""
    if not _hooked.acquire(blocking=False):
        raise InputError("gemmsmith.record and gemmsmith.use cannot be nested or overlap")
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for device_type in device_types:
                for operator in ("mm", "addmm", "bmm"):
                    kernel = stand_in(operator, device_type, handle)
                    library.impl(operator, kernel, device_type.upper(), with_keyset=True)
        yield
    finally:
        library._destroy()
        _hooked.release()
