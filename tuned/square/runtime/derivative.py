"""Runs the generated derivative of an epilogue: see include/derivative.h."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from .convention import Call, Library, addresses
from .kernel import dense
from .kernel_set import KernelSet, architecture


def queue_derivative(
    library: Library,
    grad: Tensor,
    kept: Tensor | None,
    operands: Sequence[Tensor | None],
    into: Sequence[Tensor | None],
) -> None:
    """`into` holds the gradient of the sums and then of each operand, or None for one that is not wanted."""
    given = [x if x is None else dense(x) for x in (grad, kept, *operands)]
    places = [0 if x is None else x.data_ptr() for x in (*given, *into)]
    m, n, index = *grad.shape[-2:], grad.get_device()
    call = Call(a=places[0], b=places[1], c=places.pop(len(given)), batch=grad.numel() // (m * n), m=m, n=n)
    table = addresses(places[2:])
    call.operands, call.device, call.threads = ctypes.addressof(table), max(index, 0), torch.get_num_threads()
    with torch.cuda.device(index):
        call.stream = torch._C._cuda_getCurrentRawStream(index) if index >= 0 else None
        if failure := library.launch(ctypes.byref(call)):
            raise RuntimeError(f"a derivative's kernel could not be launched: {failure.decode()}")


class Derivative:
    """`same_as` says for each gradient which it equals: its own number, an earlier one's, or -1 for the result's."""

    def __init__(self, kernels: KernelSet, source: str, paired: bool, same_as: Sequence[int], dtypes: Sequence[str]):
        self.kernels, self.source, self.paired, self.same_as = kernels, source, paired, same_as
        self.dtypes = [kernels.dtypes["forward"][2], *(getattr(torch, dtype) for dtype in dtypes)]
        self.libraries: dict[str, Library] = {}

    def library(self, arch: str) -> Library:
        if arch not in self.libraries:
            self.libraries[arch] = Library(str(self.kernels.build(self.source, (), arch)))
        return self.libraries[arch]

    def __call__(
        self, grad: Tensor, kept: Tensor | None, operands: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """The wanted gradients, of the sums and then of each operand, element by element."""
        into: list[Tensor | None] = [None] * len(wanted)
        for index in {same for same, asked in zip(self.same_as, wanted, strict=True) if asked and same >= 0}:
            columns = grad.shape[-1] * (2 if self.paired and index == 0 else 1)
            into[index] = grad.new_empty((*grad.shape[:-1], columns), dtype=self.dtypes[index])
        if grad.numel() and any(x is not None for x in into):
            queue_derivative(self.library(architecture(grad.get_device())), grad, kept, operands, into)
            self.kernels.launches["backward"] += 1
        return [[*into, grad][same] if asked else None for same, asked in zip(self.same_as, wanted, strict=True)]
