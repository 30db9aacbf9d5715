"""Stands in for torch's own mm, addmm and bmm kernels.

The hook sits below autograd and autocast, so it sees every product that really runs, as it runs, on any thread. Its
dispatch key is BackendSelect, the last before a device's own, so kernels that others register there stay in place.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gemmsmith.errors import InputError
from gemmsmith.runtime.kernel import ALIGNMENT_BYTES
from gemmsmith.runtime.shapes import MAX_SIZE
from gemmsmith.serving.gate import Gate
from gemmsmith.serving.workload import OPERATORS, Signature
from gemmsmith.spec.kernel import ELEMENT_BYTES, PRECISIONS

# Gets the product, A, B, the bias and the `out` tensor if there are any, and a call that leaves the work to torch.
Handler = Callable[[Signature, Tensor, Tensor, Tensor | None, Tensor | None, Callable[[], Tensor]], Tensor]

Key = torch._C.DispatchKey
BELOW_HOOK = torch._C._dispatch_keyset_full_after(Key.BackendSelect)
DEVICE_TYPES = {Key.CPU: "cpu", Key.CUDA: "cuda"}

_hooked = threading.Lock()


def torch_precision(device_type: str) -> str:
    """What torch is set to do with float32 operands."""
    backends: Any = torch.backends
    setting = (backends.cuda if device_type == "cuda" else backends.mkldnn).matmul.fp32_precision
    exact = ("ieee", "none") if device_type == "cuda" else ("ieee", "none", "tf32")  # "high" is set for the GPU's sake
    return "full" if setting in exact else str(setting)


def layout_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool | None:
    """Whether a dense operand is transposed, or None if it is not dense."""
    rows, columns = shape[-2:]
    # A single line fits both layouts. Its strides still tell a weight's gradient from a forward product.
    if strides[-2:] == (1, rows) != (columns, 1) and (len(shape) == 2 or strides[0] == rows * columns):
        return True
    for transposed, dense in ((False, (columns, 1)), (True, (1, rows))):
        expected = (rows * columns, *dense)[-len(shape) :]
        if all(size == 1 or stride == step for size, stride, step in zip(shape, strides, expected, strict=True)):
            return transposed
    return None


def can_receive(out: Tensor, operands: tuple[Tensor, ...]) -> bool:
    """Whether a kernel can write the product straight into `out`."""
    a, b = operands[-2:]
    return (
        (out.shape, out.dtype, out.device) == ((*a.shape[:-1], b.shape[-1]), a.dtype, a.device)
        and out.is_contiguous()
        and not out.data_ptr() % ALIGNMENT_BYTES
        and out.untyped_storage().data_ptr() not in (x.untyped_storage().data_ptr() for x in operands)
    )


@functools.lru_cache(maxsize=4096)
def signature_of(
    operator: str,
    device_type: str,
    precision: str,
    obstacle: str | None,
    dtype: torch.dtype,
    *geometry: tuple[int, ...],
) -> Signature:
    a, a_strides, b, b_strides = geometry
    transpose_a, transpose_b = layout_of(a, a_strides), layout_of(b, b_strides)
    name = str(dtype).removeprefix("torch.")
    if name not in ELEMENT_BYTES or precision not in PRECISIONS or (device_type == "cpu" and name != "float32"):
        obstacle = "no kernels for this dtype or precision"
    elif transpose_a is None or transpose_b is None:
        obstacle = "an operand is strided or broadcast"
    elif 0 in (*a, *b):
        obstacle = "the product is empty"
    elif max(*a, *b) > MAX_SIZE:
        obstacle = "the product is too large"
    sizes = (a[0] if len(a) == 3 else 1, a[-2], b[-1], a[-1])
    return Signature(operator, device_type, name, precision, *sizes, bool(transpose_a), bool(transpose_b), obstacle)


def stand_in(overload: str, handle: Handler) -> Callable[..., Tensor]:
    operator, _, variant = overload.partition(".")
    redispatch = getattr(getattr(torch.ops.aten, operator), variant or "default").redispatch
    rank = 3 if operator == "bmm" else 2

    def kernel(keys: Any, *operands: Tensor, **options: Any) -> Any:
        a, b, keys = *operands[-2:], keys & BELOW_HOOK
        by_torch: Callable[[], Tensor] = functools.partial(redispatch, keys, *operands, **options)
        if not (device_type := DEVICE_TYPES.get(keys.highestPriorityTypeId())):  # sparse, meta and so on
            return by_torch()
        a_shape, b_shape, dtype, where = a.shape, b.shape, a.dtype, a.device
        sound = len(a_shape) == len(b_shape) == rank and a_shape[-1] == b_shape[-2]
        if not sound or (rank == 3 and a_shape[0] != b_shape[0]) or b.dtype is not dtype or b.device != where:
            return by_torch()  # which has the right error for it
        bias, out, obstacle = None, options.get("out"), None
        if operator == "addmm":
            bias = operands[0]
            if bias.dtype is not dtype or bias.device != where:
                return by_torch()
            if bias.shape != (b_shape[-1],) or options.get("alpha", 1) != 1 or options.get("beta", 1) != 1:
                obstacle = "addmm with a scale or a whole matrix to add"
        if out is not None and not can_receive(out, operands):
            obstacle = "out= is strided, unaligned, of another size or an operand"
        precision = torch_precision(device_type) if dtype is torch.float32 else "full"
        geometry = (a_shape, a.stride(), b_shape, b.stride())
        product = signature_of(operator, device_type, precision, obstacle, dtype, *geometry)
        return handle(product, a, b, bias, out, by_torch)

    return kernel


@contextlib.contextmanager
def intercepted(handle: Handler, gate: Gate | None = None) -> Iterator[None]:
    """For the length of the block, in the whole process. `handle` can tell `gate` which calls to keep from it."""
    if not _hooked.acquire(blocking=False):
        raise InputError("gemmsmith.record and gemmsmith.use cannot be nested or overlap")
    with contextlib.ExitStack() as undo:
        undo.callback(_hooked.release)
        library = torch.library.Library("aten", "IMPL")
        undo.callback(library._destroy)
        for overload in (*OPERATORS, *(f"{operator}.out" for operator in OPERATORS)):  # Inductor passes out=
            kernel = stand_in(overload, handle)
            register = functools.partial(library.impl, overload, kernel, "BackendSelect", with_keyset=True)
            if gate:
                undo.enter_context(gate.over(overload, "BackendSelect", register))
            else:
                register()
        yield
