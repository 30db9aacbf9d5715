"""How a kernel is called. The C struct in include/call.h is rendered from this file.

A version only appends fields, so a kernel of an earlier one can still be called, within what it knew.
"""

import ctypes
from typing import Any

from .entry_points import EntryPoints

CONVENTION = 5
MOST_OPERANDS = 8  # of an epilogue, beside the bias

# C type, names, and what they mean.
FIELDS = (
    ("void*", ("workspace",), "as many bytes as gemmsmith_workspace_bytes asks for"),
    ("const void*", ("a", "b", "bias"), "bias may be null"),
    ("void*", ("c", "sums"), "dense, but see extras; sums may be null, and receives C before the activation"),
    ("void*", ("stream",), "a cudaStream_t"),
    ("int64_t", ("device", "threads"), "the GPU's index, or how many of the CPU's threads to use"),
    ("int64_t", ("batch", "m", "n", "k"), "batch products of (m, k) @ (k, n)"),
    ("int64_t", ("transpose_a", "transpose_b"), "A is stored (k, m); B is stored (n, k)"),
    ("int64_t", ("shared_a", "shared_b"), "one matrix serves the whole batch"),
    ("int64_t", ("activate",), "whether to apply the activation, or to keep only a triangle"),
    ("int64_t", ("lda", "ldb"), "elements from one stored row to the next (this and all below: since version 2)"),
    ("int64_t", ("a_step", "b_step"), "and from one matrix to the next: 0 where there is only one"),
    ("int64_t", ("symmetric",), "B is A's transpose and there is no bias, so C must equal its own transpose"),
    ("void* const*", ("operands",), "the addresses of the epilogue's operands, in the host's memory (since version 3)"),
    ("int64_t", ("conjugate_a", "conjugate_b"), "of complex operands (this and all below: since version 4)"),
    ("void*", ("packed_a", "packed_b"), "null, or gemmsmith_packed_bytes in which that operand stays packed"),
    ("int64_t", ("reuse_a", "reuse_b"), "an earlier call has packed it there in this layout: look for changes"),
    ("const void*", ("b_odd",), "null, or a gated pair's odd columns, and then b has the even ones (since version 5)"),
    ("int64_t", ("extras",), "whether all below count. They may only where gemmsmith_takes_extras is exported"),
    ("double", ("alpha", "beta"), "C = rectifier(alpha * A @ B + beta * addend + bias)"),
    ("int64_t", ("rectifier",), "0 for none, 1 for ReLU, 2 for GELU: its tanh approximation on a GPU, else exact"),
    ("const void*", ("addend",), "may be null, or C itself. It and C may start at any element"),
    ("int64_t", ("addend_step", "addend_row", "addend_column"), "its strides, which are 0 where it is broadcast"),
    ("int64_t", ("c_step", "ldc"), "C's strides"),
)
NUMBERS: dict[str, Any] = {"int64_t": ctypes.c_int64, "double": ctypes.c_double}


class Call(ctypes.Structure):
    _fields_ = tuple((name, NUMBERS.get(kind, ctypes.c_void_p)) for kind, names, _ in FIELDS for name in names)


SLOTS = {name: slot for slot, (name, *_) in enumerate(Call._fields_)}  # each field has 8 bytes
TABLE_SLOT = len(SLOTS)  # the addresses that `operands` points to follow the Call


class Library(EntryPoints):
    """A compiled product, and what its version can do."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        functions = self.functions
        self.packed_bytes = getattr(functions, "gemmsmith_packed_bytes", None)  # only where something is packed
        if self.packed_bytes:
            self.packed_bytes.restype = ctypes.c_int64
        version = functions.gemmsmith_convention() if hasattr(functions, "gemmsmith_convention") else 1
        if version > CONVENTION:
            raise RuntimeError(f"{path} has calling convention {version}, and this caller knows {CONVENTION}")
        self.takes_strides = self.keeps_symmetry = version >= 2
        self.takes_two_weights = version >= 5
        self.takes_extras = hasattr(functions, "gemmsmith_takes_extras")
