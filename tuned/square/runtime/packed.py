"""Keeps the packed copies of weights that the user has named, for calls that record no gradient.

A mark belongs to a weight's memory. So it holds for every view, goes when that memory does, and is in no pickle.
A change that torch counts drops the copy here. The kernel itself looks for all others: see include/changes.cuh.
"""

import ctypes
import functools
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from .convention import Call
from .kernel import Launcher
from .kernel_set import KernelSet, Lend
from .product import is_plain
from .native_build import hidden_from_dynamo
from .plan import LaunchPlan

MOST_GROWTH = 8  # the copies of a weight may be this many times its size. Beyond that, they make way for the next
MOST_PADDING, SMALL_BYTES = 4, 1 << 20  # a copy is not kept if it is this many times the operand's size, and not small

Weights = Iterable[Tensor | torch.nn.Module]


class Slot(NamedTuple):
    """An operand of one kind of call."""

    side: int  # 0 for A, 1 for B
    size_bytes: int
    form: tuple[object, ...]  # the same wherever one copy serves


@dataclass
class Packing:
    memory: Tensor
    versions: list[int]
    filled: bool = False  # its launch has been queued


@dataclass
class Marked:
    """The weights in one storage: tensors that share only their version counters, by the weights' bytes and identities.

    Weights that are tied through `.data` have the same bytes, and a counter each.
    """

    counters: dict[tuple[int, int, int], Tensor] = field(default_factory=dict)
    copies: dict[tuple[object, ...], Packing] = field(default_factory=dict)


def storage_key(x: Tensor) -> int:
    key: int = torch._C._storage_address(x)  # type: ignore[attr-defined]
    return key


def extent_bytes(x: Tensor) -> int:
    return x.itemsize * (1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)))


def byte_range(x: Tensor) -> tuple[int, int]:
    start = int(x.storage_offset()) * x.itemsize
    return start, start + extent_bytes(x)


def weights_in(given: Weights) -> Iterator[Tensor]:
    for one in given:
        if isinstance(one, torch.nn.Module):
            yield from (x for x in (*one.parameters(), *one.buffers()) if x.ndim > 1 and is_plain(x))
        elif isinstance(one, Tensor) and is_plain(one):
            yield one
        else:
            raise TypeError(f"expected modules, or dense tensors with memory of their own, got {type(one).__name__}")


class Packed:
    def __init__(self, kernels: KernelSet) -> None:
        self.kernels = kernels
        self.marked: dict[int, Marked] = {}
        self.stale = False  # after a compiled optimiser's step, which cannot say what it has changed

    def keep(self, given: Weights) -> None:
        weights = list(weights_in(given))
        for x in weights:
            if x.is_inference():
                raise ValueError("an inference tensor does not count its changes: make weights outside inference_mode")
            if x.device.type != self.kernels.device_type:
                raise ValueError(f"expected {self.kernels.device_type} weights, got one on {x.device}: move it first")
        if self.kernels.lender is None:
            self.kernels.lender = self.lender
            register_optimizer_step_post_hook(self.stepped)
        for x in weights:
            if (key := storage_key(x)) not in self.marked:
                weakref.finalize(x.untyped_storage(), self.marked.pop, key, None)
            with torch.inference_mode(False):
                counter = x.detach()
                counter.data = x.new_empty(0)
            marked = self.marked.setdefault(key, Marked())
            marked.counters = marked.counters | {(*byte_range(x), id(x)): counter}
            marked.copies.clear()

    def drop(self, given: Weights) -> None:
        for x in weights_in(given):
            if marked := self.marked.get(storage_key(x)):
                start, end = byte_range(x)
                marked.counters = {key: one for key, one in marked.counters.items() if key[0] >= end or key[1] <= start}
                marked.copies.clear()

    def stepped(self, optimizer: torch.optim.Optimizer, *arguments: object) -> None:
        """torch's fused optimisers leave the version counter alone, and so does any that writes to `.data`."""
        if torch.compiler.is_compiling():
            self.stale = True
        elif self.marked:
            for x in (x for group in optimizer.param_groups for x in group["params"] if is_plain(x)):
                if marked := self.marked.get(storage_key(x)):
                    marked.copies.clear()

    def lender(self, launcher: Launcher, plan: LaunchPlan, a: Tensor, b: Tensor) -> Lend | None:
        if not launcher.packed_bytes:
            return None
        slots, layout = [], ctypes.c_int64()
        for side, x in enumerate((a, b)):
            size_bytes = launcher.packed_bytes(plan.parameters, ctypes.c_int64(side), ctypes.byref(layout))
            if 0 < size_bytes <= max(MOST_PADDING * extent_bytes(x), SMALL_BYTES):
                slots.append(Slot(side, size_bytes, (launcher, side, layout.value, x.shape, x.stride())))
        return functools.partial(self.launch, launcher, slots) if slots else None

    @hidden_from_dynamo
    def launch(self, launcher: Launcher, slots: list[Slot], a: Tensor, b: Tensor, address: int) -> bytes | None:
        loans = self.lend(slots, address, a, b)
        failure: bytes | None = launcher.launch(address)
        for loan in loans:
            loan.filled |= not failure
        return failure

    def lend(self, slots: list[Slot], address: int, *operands: Tensor) -> list[Packing]:
        """Points the Call at `address` to the copies that it is to fill or to reuse.

        Each stream has its own. A CUDA graph gets none, since nothing here runs when it is replayed.
        """
        if self.stale:
            for one in list(self.marked.values()):
                one.copies.clear()
            self.stale = False
        loans = []
        for slot in slots:
            if not (marked := self.marked.get(storage_key(x := operands[slot.side]))):
                continue
            call = Call.from_address(address)
            if call.symmetric or x.is_inference() or (x.is_cuda and torch._C._cuda_isCurrentStreamCapturing()):
                continue
            key = (slot.form, x.data_ptr(), x.dtype, x.is_conj(), x.is_neg(), call.conjugate_a, call.stream)
            versions = [x._version, *[counter._version for counter in marked.counters.values()]]
            copy = marked.copies.get(key)
            if not (copy and copy.filled and copy.versions == versions):
                if not (copy := self.allocate(marked, slot, x, versions)):
                    continue
                marked.copies[key] = copy
            if slot.side:
                call.packed_b, call.reuse_b = copy.memory.data_ptr(), copy.filled
            else:
                call.packed_a, call.reuse_a = copy.memory.data_ptr(), copy.filled
            loans.append(copy)
        return loans

    def allocate(self, marked: Marked, slot: Slot, x: Tensor, versions: list[int]) -> Packing | None:
        """None if `x` only shares a storage with the weights."""
        start, stop = byte_range(x)
        if not any(first <= start and stop <= end for first, end, _ in marked.counters):
            return None
        current = {key: copy for key, copy in list(marked.copies.items()) if copy.versions[1:] == versions[1:]}
        held_bytes = sum(len(copy.memory) for copy in current.values())
        room_bytes = MOST_GROWTH * max(slot.size_bytes, sum(end - first for first, end, _ in marked.counters))
        marked.copies = current if held_bytes < room_bytes else {}
        return Packing(torch.empty(slot.size_bytes, dtype=torch.uint8, device=x.device), versions)
