"""Runs the generated derivative of an epilogue: see include/derivative.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .convention import SLOTS, TABLE_SLOT, Call, Library
from .kernel_set import KernelSet
from .architecture import architecture
from .plan import Input, LaunchPlan, Layout, Memo, Output, kinds_of


def derivative_plan(library: Library, tensors: Sequence[Any], results: dict[int, Layout]) -> LaunchPlan:
    """The inputs are `tensors`: the result's gradient, what was kept, and the operands, of which any may be None.

    `results` holds the wanted gradients by number: 0 for the sums', and then each operand's.
    """
    grad, count = tensors[0], len(tensors) - 2
    (m, n), table = grad.shape[-2:], range(TABLE_SLOT, TABLE_SLOT + 2 * count)  # the operands, then their gradients
    call = Call(batch=grad.numel() // (m * n), m=m, n=n)
    call.device, call.threads = max(grad.get_device(), 0), torch.get_num_threads()
    written = [SLOTS["c"], *table[count:]]
    return LaunchPlan(
        entry=library.launch,
        device=grad.device,
        parameters=bytes(call) + bytes(8 * len(table)),
        inputs=list(map(Input.dense, [SLOTS["a"], SLOTS["b"], *table[:count]], tensors)),
        outputs=[Output(written[number], layout) for number, layout in results.items()],
        stream_slot=SLOTS["stream"],
        links=[(SLOTS["operands"], TABLE_SLOT)],
    )


class Derivative:
    """`same_as` says for each gradient which it equals: its own number, an earlier one's, or -1 for the result's."""

    def __init__(self, kernels: KernelSet, source: str, paired: bool, same_as: Sequence[int], dtypes: Sequence[str]):
        self.kernels, self.source, self.paired, self.same_as = kernels, source, paired, same_as
        self.dtypes = [kernels.dtypes["forward"][2], *(getattr(torch, dtype) for dtype in dtypes)]
        self.libraries: dict[str, Library] = {}
        self.plans = Memo()

    def results(self, grad: Tensor, numbers: Sequence[int]) -> dict[int, Layout]:
        *rows, n = grad.shape
        return {i: Layout((*rows, 2 * n if self.paired and i == 0 else n), self.dtypes[i]) for i in numbers}

    def plan(self, tensors: Sequence[Any], numbers: Sequence[int]) -> LaunchPlan:
        """Its outputs are the gradients with these numbers. The kernel is built when it is first needed."""
        if (arch := architecture(tensors[0].get_device())) not in self.libraries:
            self.libraries[arch] = Library(str(self.kernels.build(self.source, (), arch)))
        return derivative_plan(self.libraries[arch], tensors, self.results(tensors[0], numbers))

    def __call__(
        self, grad: Tensor, kept: Tensor | None, operands: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """The wanted gradients, of the sums and then of each operand, element by element."""
        numbers = sorted({same for same, asked in zip(self.same_as, wanted, strict=True) if asked and same >= 0})
        found, tensors = {-1: grad}, (grad, kept, *operands)
        if numbers and grad.numel():
            key = (kinds_of(tensors), *numbers)
            plan = self.plans.get(key) or self.plans.keep(key, self.plan(tensors, numbers))
            found.update(zip(numbers, plan.run(tensors), strict=True))
            self.kernels.launches["backward"] += 1
        else:
            found |= {i: layout.allocate(grad.device) for i, layout in self.results(grad, numbers).items()}
        return [found[same] if asked else None for same, asked in zip(self.same_as, wanted, strict=True)]
