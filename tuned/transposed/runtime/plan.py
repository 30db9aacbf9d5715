"""A kernel's launch as data, and the Python that runs it. plan.h runs the same plans in C++.

A plan is made once for each kind of call, and lacks only addresses. It knows nothing of what the kernel computes: the
kernel takes a pointer to its parameters, which are slots of 8 bytes, and the plan says which address goes in which.
"""

from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .entry_points import ALIGNMENT_BYTES

MOST_REMEMBERED = 4096  # kinds of call; with sizes that change there is no end to them


class LaunchError(RuntimeError):
    """A kernel was not queued. Its outputs may be partly written."""


class Layout(NamedTuple):
    """Of a tensor that is to be allocated."""

    shape: Sequence[int]
    dtype: torch.dtype
    strides: Sequence[int] = ()  # none if it is contiguous
    on_host: bool = False  # whatever the plan's device. Then it has no strides

    def allocate(self, device: torch.device) -> Tensor:
        if self.on_host:
            return torch.empty(size=self.shape, dtype=self.dtype, device="cpu")
        if self.strides:
            return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)
        return torch.empty(size=self.shape, dtype=self.dtype, device=device)  # by name, it is parsed sooner


class Input(NamedTuple):
    """If the kernel cannot read the tensor in place, it reads a copy of `x.as_strided(copy.shape, source_strides)`.

    So a plan that was made for one view of a tensor also runs on any other that starts at the same address.
    """

    slot: int
    copy: Layout | None = None
    source_strides: Sequence[int] = ()

    @classmethod
    def dense(cls, slot: int, x: Tensor | None, dtype: torch.dtype | None = None) -> "Input | None":
        """For a kernel that reads `x` from its first element to its last."""
        if x is None:
            return None
        in_place = dtype in (None, x.dtype) and x.is_contiguous() and is_readable(x)
        return cls(slot) if in_place else cls(slot, Layout(x.shape, dtype or x.dtype), x.stride())


class Output(NamedTuple):
    slot: int
    layout: Layout


class LaunchPlan(NamedTuple):
    entry: Callable[[Any], bytes | None]  # takes the parameters' address, and returns why it failed
    device: torch.device
    parameters: bytes
    inputs: Sequence[Input | None]  # None for one that the kernel does not read
    outputs: Sequence[Output]
    stream_slot: int
    workspace_slot: int = 0
    workspace_bytes: int = 0
    links: Sequence[tuple[int, int]] = ()  # a slot that points to another, where a table of addresses starts
    draw: Any = None  # a draws.Draw, if the kernel takes random numbers

    def run(
        self, inputs: Sequence[Any], outputs: Sequence[Tensor] = (), workspace: Tensor | None = None
    ) -> list[Tensor]:
        """Queues the kernel on the current stream. Outputs and workspace are allocated unless they are given."""
        entry, device, parameters, reads, writes, stream_slot, workspace_slot, workspace_bytes, links, draw = self
        slots = array("Q", parameters)
        if (index := device.index) is not None:
            if index != torch._C._cuda_getDevice():
                with torch.cuda.device(index):
                    return self.run(inputs, outputs, workspace)
            slots[stream_slot] = torch._C._cuda_getCurrentRawStream(index)
        results: list[Tensor] = []
        for slot, layout in writes:
            results.append(y := outputs[len(results)] if outputs else layout.allocate(device))
            slots[slot] = y.data_ptr()

        # Copies and workspace are dropped on return: torch reuses their memory only behind this stream's work.
        copies = []
        for number, read in enumerate(reads):
            if read:
                x, (slot, copy, source_strides) = inputs[number], read
                if copy:
                    copies.append(x := copy.allocate(device).copy_(x.as_strided(copy.shape, source_strides)))
                slots[slot] = x.data_ptr()
        if workspace_bytes:
            if workspace is None:
                workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=device)
            slots[workspace_slot] = workspace.data_ptr()
        address = slots.buffer_info()[0]
        for slot, table in links:
            slots[slot] = address + 8 * table
        if failure := draw.around(slots, entry) if draw else entry(address):
            raise LaunchError(f"a kernel could not be launched: {failure.decode()}")
        return results


def is_aligned(x: Tensor) -> bool:
    """A CPU's kernels read from any element on, such as the weights in a mapped safetensors file."""
    return not x.data_ptr() % (x.itemsize if x.is_cpu else ALIGNMENT_BYTES)


def is_addressable(x: Tensor) -> bool:
    """torch negates lazily, and has zeros with no memory behind them."""
    return is_aligned(x) and not (x.is_neg() or x._is_zerotensor())


def is_readable(x: Tensor) -> bool:
    """Whether its memory holds its very values."""
    return is_addressable(x) and not x.is_conj()


def kinds_of(tensors: Sequence[Any]) -> tuple[Hashable, ...]:
    """All that a plan may depend on: the tensors but for their values and addresses, and the CPU's threads."""
    kinds: tuple[Hashable, ...] = (tensors[0].get_device(), torch.get_num_threads())
    for x in tensors:
        if x is None:
            kinds += (None,)
        else:
            misalignment = x.data_ptr() % ALIGNMENT_BYTES
            lazy = x.is_conj(), x.is_neg() or x._is_zerotensor()
            kinds += (x.shape, x.stride(), x.dtype, x.is_cpu, misalignment, *lazy)
    return kinds


class Memo(dict[Hashable, Any]):
    """What was decided about each kind of call. When it is full, it starts afresh."""

    def keep(self, key: Hashable, decision: Any) -> Any:
        if len(self) >= MOST_REMEMBERED:
            self.clear()
        self[key] = decision
        return decision
