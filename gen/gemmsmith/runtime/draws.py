"""Takes a kernel's random numbers from torch's CUDA generator, as torch's own kernels do."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class PhiloxState(ctypes.Structure):
    """at::PhiloxCudaState. While a graph is captured, the first two are addresses on the device."""

    _fields_ = (
        ("seed", ctypes.c_uint64),
        ("offset", ctypes.c_uint64),
        ("offset_in_graph", ctypes.c_uint64 if torch.__version__ >= "2.10" else ctypes.c_uint32),
        ("captured", ctypes.c_bool),
    )


@functools.cache
def philox_cuda_state() -> Any:
    """The method of at::CUDAGeneratorImpl. Nothing else can advance a generator while a graph is captured."""
    function = ctypes.PyDLL("libtorch_cuda.so")["_ZN2at17CUDAGeneratorImpl17philox_cuda_stateEm"]
    function.restype, function.argtypes = PhiloxState, [ctypes.c_void_p, ctypes.c_uint64]
    return function


class Draw(NamedTuple):
    """It fills four slots: a seed and an offset, and then null or the addresses of a seed and of a further offset.

    A graph's replay puts the generator's state at those addresses.
    """

    slot: int
    numbers: int  # a multiple of 4
    generator: torch.Generator

    def around(self, slots: Any, entry: Callable[[int], bytes | None]) -> bytes | None:
        """Launches the kernel, and gives the numbers back if that fails."""
        slot, numbers, generator = self
        if captured := torch.cuda.is_current_stream_capturing():
            state = philox_cuda_state()(generator._cdata, numbers)  # type: ignore[attr-defined]
            slots[slot + 1], slots[slot + 2], slots[slot + 3] = state.offset_in_graph, state.seed, state.offset
        else:
            slots[slot], slots[slot + 1] = generator.initial_seed(), generator.get_offset()
            generator.set_offset(slots[slot + 1] + numbers)
        if (failure := entry(slots.buffer_info()[0])) and not captured:
            generator.set_offset(slots[slot + 1])
        return failure

    def addresses(self) -> tuple[int, Any]:
        """For plan.h: of the generator, and the function that advances it."""
        return self.generator._cdata, philox_cuda_state()  # type: ignore[attr-defined]
