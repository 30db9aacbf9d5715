"""How an attention kernel is built and called. include/call.h has the same structures, and says what they mean."""

import ctypes
from typing import NamedTuple

LARGEST_SIZE = 128  # of a head
MASK_KINDS = {"none": "kNoMask", "padding": "kKeyMask", "bias": "kFullMask"}
TENSORS = ("q", "k", "v", "mask", "out", "grad_out", "grad_q", "grad_k", "grad_v", "grad_mask", "logsumexp")


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


class Variant(NamedTuple):
    """What is compiled into a kernel. Everything else about a call is given at run time."""

    size: int
    value_size: int
    whole_sizes: bool  # the head sizes were multiples of 16 before they were rounded up to these
    mask: str  # "none"; "padding" for one row a sequence; "bias" for any other
    dropout: bool

    @classmethod
    def of(cls, size: int, value_size: int, mask: str, dropout: float) -> "Variant":
        return cls(round_up(size, 16), round_up(value_size, 16), size % 16 == value_size % 16 == 0, mask, dropout > 0)

    @property
    def arguments(self) -> str:
        return ", ".join(MASK_KINDS[x] if isinstance(x, str) else str(x).lower() for x in self)


def source_for(code: str, variant: Variant, gradients: bool = False) -> str:
    """`gradients` is for the general kernel, which holds both roles. A source's own variant keeps its build."""
    own = f"#define VARIANT {variant.arguments}\n"
    return "#define GRADIENTS\n" * gradients + (code if own in code else own + code)


class Strided(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("steps", ctypes.c_int64 * 3))


class Random(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("seed", "offset")),
        *((name, ctypes.c_void_p) for name in ("seed_from", "offset_from", "seed_to", "offset_to")),
        ("on_host", ctypes.c_int64),
    )


class AttentionCall(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("workspace", "stream")),
        *((name, Strided) for name in TENSORS),
        ("logsumexp_rest", ctypes.c_void_p),
        ("mask_key_step", ctypes.c_int64),
        ("random", Random),
        *((name, ctypes.c_float) for name in ("scale", "dropout")),
        *((name, ctypes.c_int32) for name in ("device", "threads", "batch", "heads", "key_heads", "queries", "keys")),
        *((name, ctypes.c_int32) for name in ("size", "value_size", "causal", "logsumexp_rows")),
    )


def slot_of(field: str) -> int:
    within = getattr(Random, field, None)
    return int(AttentionCall.random.offset + within.offset if within else getattr(AttentionCall, field).offset) // 8
