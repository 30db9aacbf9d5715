"""The operators by which torch multiplies matrices, and the product that a call to one of them poses.

mv arrives as addmv, and addbmm as one addmm_ a matrix.
"""

import enum
import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gemmsmith.ops.matmul.call import SCALED_OR_ADDED, Signature
from gemmsmith.ops.matmul.runtime.kernel import is_mirrored
from gemmsmith.ops.matmul.runtime.selector import row_stride
from gemmsmith.ops.matmul.serving import rerunning
from gemmsmith.ops.matmul.serving.launching import Launching, Operands, holds_its_values
from gemmsmith.ops.matmul.spec import ELEMENT_BYTES, PRECISIONS
from gemmsmith.runtime.entry_points import ALIGNMENT_BYTES
from gemmsmith.runtime.plan import is_aligned
from gemmsmith.runtime.regions import MAX_SIZE
from gemmsmith.serving.sites import Launch, Rerun
from gemmsmith.serving.workload import NO_KERNELS

HAS_NAMES = hasattr(Tensor, "names")  # until torch 2.13
FLOAT32 = torch.finfo(torch.float32)

Sizes = tuple[int, ...]


class Form(enum.IntEnum):
    """An operator's arguments. templates/native/hook.h has the same names."""

    PLAIN = 0
    PLAIN_OUT = 1
    ADDING = 2
    ADDING_OUT = 3
    ADDING_IN_PLACE = 4
    TYPED = 5  # with out_dtype
    TYPED_OUT = 6
    ACTIVATING = 7  # with use_gelu
    ACTIVATING_OUT = 8
    ONLY_COUNTED = 9


class Site(Launching):
    def __init__(self, overload: str, form: Form, ranks: tuple[int, int], first: int, obstacle: str | None = None):
        """`ranks` are of A and B, and `first` says which argument is A."""
        self.overload, self.form, self.ranks, self.first, self.obstacle = overload, form, ranks, first, obstacle
        self.operator = overload.partition(".")[0]

    def bind(self, arguments: Sequence[Any], options: Mapping[str, Any]) -> Operands:
        a, b = arguments[self.first : self.first + 2]
        if self.form is Form.ONLY_COUNTED:
            return Operands(a, b)
        if self.form in TYPED.values():
            return Operands(a, b, out=options.get("out"), out_dtype=arguments[2])
        addend = arguments[0] if self.first else None
        out = addend if self.form is Form.ADDING_IN_PLACE else options.get("out")
        beta, alpha = options.get("beta", 1), options.get("alpha", 1)
        return Operands(a, b, addend, out, beta, alpha, use_gelu=options.get("use_gelu", False))

    def describe(self, x: Operands, device: str, no_tf32: bool = False) -> Signature | None:
        """None for a call that is no product. torch has the right error for that."""
        a, b, addend, out, beta, alpha, out_dtype, _ = x
        a_shape, a_strides, b_shape, b_strides, dtype = a.shape, a.stride(), b.shape, b.stride(), a.dtype
        if (len(a_shape), len(b_shape)) != self.ranks:
            return None
        result = (*a_shape[:-1], *b_shape[len(a_shape) - 1 :])
        if len(a_shape) == 1:
            a_shape, a_strides = torch.Size((1, *a_shape)), (0, *a_strides)
        if len(b_shape) == 1:
            b_shape, b_strides = torch.Size((*b_shape, 1)), (*b_strides, 1)
        if a_shape[-1] != b_shape[-2] or (len(a_shape) == 3 and a_shape[0] != b_shape[0]):
            return None

        obstacle, where, made = self.obstacle, a.device, out_dtype or dtype
        if out_dtype and (device not in TYPED_ON or (made is not dtype and (dtype, made) not in WIDENINGS)):
            return None
        for other, wanted in ((b, dtype), (addend, dtype), (out, made)):
            if other is not None and not self.obstacle and (other.dtype is not wanted or other.device != where):
                return None
        if HAS_NAMES and any(any(getattr(other, "names", ())) for other in x[:4]):
            obstacle = "an operand has named dimensions"
        if out is not None and not can_receive(out, x, result):
            obstacle = "out= does not lie in rows, is of another size or is an operand"

        bias = adds = False
        if addend is not None:
            given = addend.shape
            sizes = zip(given[::-1], result[::-1], strict=False)
            if len(given) > len(result) or any(s not in (1, r) for s, r in sizes):
                return None
            if alpha == 0 or not (is_usual(alpha) and is_usual(beta)):
                obstacle = SCALED_OR_ADDED
            row = self.ranks[1] > 1 and given[-1:] == result[-1:] and addend.numel() == result[-1]
            bias = row and alpha == 1 == beta and (out is None or out.data_ptr() != addend.data_ptr())
            adds = beta != 0 and not bias  # with beta = 0 the addend is not read, so its NaNs do not spread
        settable = dtype is torch.float32 or (dtype is torch.complex64 and device == "cuda")
        precision = torch_precision(device) if settable and not no_tf32 else "full"
        mirrored = self.ranks[1] > 1 and is_mirrored(a, b)
        padded_out = out is not None and not (out.is_contiguous() and out.data_ptr() % ALIGNMENT_BYTES == 0)
        names, extras = (dtype_name(dtype), dtype_name(made)), (bias, adds, alpha != 1, mirrored, padded_out)
        read = (("a", a), ("b", b), ("bias", addend if bias else None))
        unaligned = tuple([name for name, y in read if y is not None and not is_aligned(y)])
        geometry = a_shape, a_strides, b_shape, b_strides
        return signature_of(self, device, names, precision, obstacle, extras, unaligned, *geometry)

    def rerun(self, call: Signature, x: Operands, launch: Launch | None) -> Rerun | None:
        if self.form is Form.ONLY_COUNTED and sum(not one.is_out for one in self.aten._schema.arguments) > 2:
            return None  # the hook shows only A and B
        by_torch = rerunning.by_torch(self.operator, rerunning.on_scratch(call, x))
        if not launch:
            return Rerun(by_torch)
        by_us = functools.partial(self.run, launch, call, rerunning.on_scratch(call, x), None)
        return Rerun(by_torch, by_us, functools.partial(rerunning.judge, call, x))


RANKS = {"mm": (2, 2), "bmm": (3, 3), "addmm": (2, 2), "baddbmm": (3, 3), "addmv": (2, 1)}
PLAIN = {"": Form.PLAIN, ".out": Form.PLAIN_OUT}
ADDING = {"": Form.ADDING, ".out": Form.ADDING_OUT, "_": Form.ADDING_IN_PLACE}
ACTIVATING = {"": Form.ACTIVATING, ".out": Form.ACTIVATING_OUT}
TYPED = {".dtype": Form.TYPED, ".dtype_out": Form.TYPED_OUT}
WIDENINGS = ((torch.float16, torch.float32), (torch.bfloat16, torch.float32))
TYPED_ON = ("cuda",)  # elsewhere torch refuses out_dtype
ONLY_COUNTED = (
    *((name, (1, 1), 0, "a dot product of two vectors") for name in ("dot", "vdot")),
    *((f"{name}{end}", (2, 2), 0, NO_KERNELS) for name in ("_int_mm", "_scaled_mm") for end in PLAIN),
    *(
        (f"{name}{end}", RANKS[name], 1, "it adds to a result with a dtype of its own")
        for name in ("addmm", "baddbmm")
        for end in TYPED
    ),
)
SITES = (
    *(
        Site(name + end, form, ranks, int("add" in name))
        for name, ranks in RANKS.items()
        for end, form in (ADDING if "add" in name else PLAIN | TYPED).items()
    ),
    *(Site(f"_addmm_activation{end}", form, RANKS["addmm"], 1) for end, form in ACTIVATING.items()),
    *(Site(overload, Form.ONLY_COUNTED, *rest) for overload, *rest in ONLY_COUNTED),  # type: ignore[arg-type]
)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_usual(scale: complex) -> bool:
    """Whether it is real, and 0 or a normal float32. hook_product.h asks the same."""
    return not isinstance(scale, complex) and (scale == 0 or FLOAT32.tiny <= abs(scale) <= FLOAT32.max)


def torch_precision(device_type: str) -> str:
    """What torch is set to do with float32 operands."""
    if device_type == "cuda" and (forced := os.environ.get("NVIDIA_TF32_OVERRIDE")) in ("0", "1"):  # cuBLAS reads it
        return "tf32" if forced == "1" else "full"
    setting = torch._C._get_fp32_precision_getter("cuda" if device_type == "cuda" else "mkldnn", "matmul")
    exact = ("ieee", "none") if device_type == "cuda" else ("ieee", "none", "tf32")  # "high" is set for the GPU's sake
    return "full" if setting in exact else str(setting)


def layout_of(shape: Sizes, strides: Sizes) -> tuple[bool, bool]:
    """Whether an operand is transposed, and whether it is padded. One that lies in no rows is copied by torch too."""
    rows, columns = shape[-2:]
    across, down = row_stride(shape, strides, False), row_stride(shape, strides, True)
    if across is None and down is None:
        return False, False
    # A single line fits both layouts. Its strides still tell a weight's gradient from a forward product.
    transposed = across is None or strides[-2:] == (1, rows) != (columns, 1)
    gaps = across != columns and down != rows
    return transposed, gaps or (len(shape) == 3 and shape[0] > 1 and strides[0] != rows * columns)


@functools.lru_cache(maxsize=4096)
def signature_of(
    site: Site,
    device: str,
    dtypes: tuple[str, str],
    precision: str,
    obstacle: str | None,
    extras: tuple[bool, ...],
    unaligned: tuple[str, ...],
    *geometry: Sizes,
) -> Signature:
    (a, a_strides, b, b_strides), (dtype, out_dtype) = geometry, dtypes
    bias, addend, scaled, mirrored, padded_out = extras
    wide, mixed = dtype in ("float32", "complex64"), out_dtype != dtype
    (transpose_a, padded_a), (transpose_b, padded_b) = layout_of(a, a_strides), layout_of(b, b_strides)
    batch, m, n, k = a[0] if len(a) == 3 else 1, a[-2], b[-1], a[-1]
    precisions = PRECISIONS if dtype == "float32" else ("full",)
    if dtype not in ELEMENT_BYTES or precision not in precisions or (device == "cpu" and not wide):
        obstacle = NO_KERNELS
    elif 0 in (batch, m, n, k):
        obstacle = "the product is empty"
    elif max(batch, m, n, k) > MAX_SIZE:
        obstacle = "the product is too large"
    operator = "addmm" if bias else "bmm" if len(a) == 3 else "mm"
    via = "" if site.operator in ("mm", "bmm", "addmm") else site.operator
    kind, padded = (operator, device, dtype, precision), padded_a or padded_b
    symmetric = mirrored and m > 1 and transpose_a != transpose_b and not (bias or mixed or obstacle)
    product = Signature(*kind, batch, m, n, k, transpose_a, transpose_b, obstacle, addend, scaled, padded, via)
    product = replace(product, unaligned=unaligned, padded_out=padded_out)
    return replace(product, out_dtype=out_dtype if mixed else None, symmetric=symmetric)


def lies_in_own_rows(x: Tensor) -> bool:
    """Whether each row is dense, and apart from all others. A vector counts as a column."""
    if x.ndim > 1 and x.shape[-1] > 1 and x.stride(-1) != 1:
        return False
    axes = sorted((stride, size) for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1)
    ends = itertools.accumulate((stride * (size - 1) for stride, size in axes), initial=0)
    return all(stride > end for (stride, _), end in zip(axes, ends, strict=False))


def can_receive(out: Tensor, x: Operands, result: Sizes) -> bool:
    """Whether a result can go straight into `out`. Only the addend may share its memory, and only by being it."""
    if out.shape != result or not (out.is_contiguous() or lies_in_own_rows(out)) or not holds_its_values(out):
        return False
    addend, memory = x.addend, out.untyped_storage().data_ptr()
    if addend is not None and (addend.data_ptr(), addend.shape) == (out.data_ptr(), result):
        strides = zip(result, addend.stride(), out.stride(), strict=True)
        addend = None if all(size == 1 or ours == theirs for size, ours, theirs in strides) else addend
    return all(y is None or y.untyped_storage().data_ptr() != memory for y in (x.a, x.b, addend))
