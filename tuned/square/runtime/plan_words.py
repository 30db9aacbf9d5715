"""Hands a launch plan to the executor in C++."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch

from .native_build import TORCH
from .plan import Input, LaunchPlan, Layout


def plan_words(plan: LaunchPlan) -> list[int]:
    """The plan as plan.h reads it. A list is its length and then its items."""

    def listed(items: Sequence[Sequence[int]]) -> list[int]:
        return [len(items), *(word for item in items for word in item)]

    def sizes(numbers: Sequence[int]) -> list[int]:
        return [len(numbers), *numbers]

    def layout(x: Layout) -> list[int]:
        return [*sizes(x.shape), *sizes(x.strides), dtype_number(x.dtype), int(x.on_host)]

    def read(x: Input | None) -> list[int]:
        return [x.slot, 1, *layout(x.copy), *sizes(x.source_strides)] if x and x.copy else [x.slot if x else -1, 0]

    def drawn(draw: Any) -> list[int]:
        generator, advance = draw.addresses()
        return [1, draw.slot, draw.numbers, generator, address(advance)]

    on_gpu = plan.device.type == "cuda"
    return [
        address(plan.entry),
        address(torch_library("cuda").aoti_torch_get_current_cuda_stream) if on_gpu else 0,
        plan.device.index if on_gpu else -1,
        *sizes(memoryview(plan.parameters).cast("q").tolist()),
        *listed([read(x) for x in plan.inputs]),
        *listed([[y.slot, *layout(y.layout)] for y in plan.outputs]),
        plan.stream_slot,
        plan.workspace_slot,
        plan.workspace_bytes,
        *sizes([slot for link in plan.links for slot in link]),
        *(drawn(plan.draw) if plan.draw else [0]),
    ]


def address(function: Any) -> int:
    return ctypes.c_void_p.from_address(ctypes.addressof(function)).value or 0  # ten times as quick as ctypes.cast


@functools.cache
def torch_library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(TORCH / "lib" / f"libtorch_{name}.so"))


@functools.cache
def dtype_number(dtype: torch.dtype) -> int:
    """As at::ScalarType counts them."""
    return int(torch_library("cpu")[f"aoti_torch_dtype_{str(dtype).removeprefix('torch.')}"]())
