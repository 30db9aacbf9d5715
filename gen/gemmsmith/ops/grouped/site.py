"""torch._grouped_mm in float32, for `record` and `use`. Its gradients are calls of the same operator."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gemmsmith.ops.grouped.contract import spans_of
from gemmsmith.ops.grouped.rerunning import judge
from gemmsmith.ops.grouped.runtime.grouped_function import mismatch
from gemmsmith.ops.grouped.runtime.grouped_plans import grouped_plan, grouped_shape, is_column_major
from gemmsmith.ops.grouped.runtime.grouped_shape import GroupedShape
from gemmsmith.ops.grouped.spec import ARCHITECTURES, Grouped, is_too_large
from gemmsmith.ops.matmul.serving.sites import torch_precision
from gemmsmith.runtime.architecture import architecture
from gemmsmith.runtime.plan import is_aligned
from gemmsmith.runtime.plan_words import dtype_number
from gemmsmith.serving.providers import Pick
from gemmsmith.serving.shortage import need_of
from gemmsmith.serving.sites import BaseSite, Launch, Rerun, Result
from gemmsmith.serving.workload import NO_KERNELS

MOST_WORKSPACE_BYTES = 2 << 30  # past it, the products of torch's loop are large enough to be served one by one
FLOAT32 = (None, torch.float32, dtype_number(torch.float32))  # as out_dtype: the hook in C++ gives a number


def torch_takes(x: Tensor) -> bool:
    """It wants stored rows that start on 16-byte boundaries."""
    down, across = (-1, -2) if is_column_major(x) else (-2, -1)
    in_rows = x.stride(across) == 1 and x.stride(down) >= max(1, x.shape[across])
    return in_rows and x.stride(down) % 4 == 0 and (x.is_cpu or is_aligned(x))


class Site(BaseSite):
    """Two stacks need no offsets, and torch hands them to bmm, whose site sees them."""

    overload, only_dtype = "_grouped_mm", torch.float32
    has_parts = True  # so that the products of torch's loop can be served where this call is not

    def describe(self, x: Any, device: str, no_tf32: bool = False) -> Grouped | None:
        a, b, offsets, bias, out_dtype = x
        if offsets is None or bias is not None or out_dtype not in FLOAT32 or a.device != b.device:
            return None
        if mismatch(a, b, offsets) or not (torch_takes(a) and torch_takes(b) and a.numel() * b.numel() * len(offsets)):
            return None
        shape, precision, obstacle = grouped_shape(a, b, offsets), torch_precision(device), None
        if precision != "full":
            obstacle = NO_KERNELS
        elif a.is_cuda and (torch.version.hip or architecture(a.get_device()) not in ARCHITECTURES):
            obstacle = "grouped products have no kernels for this GPU"
        elif offsets.device != a.device:
            obstacle = "its offsets are on another device"
        elif is_too_large(shape):
            obstacle = "the call is too large"
        return Grouped(device, precision, *shape, obstacle)

    def later_shapes(self, call: Grouped) -> Sequence[GroupedShape]:
        return call.shape.gradients

    def prepare(self, call: Grouped, x: Any, picks: Sequence[Pick], loaded: Sequence[Any]) -> Launch | str:
        plan = grouped_plan(loaded[0], *x[:3])
        if plan.workspace_bytes > MOST_WORKSPACE_BYTES:
            return "its workspace would pass 2 GiB"
        return Launch(picks[0].kernel.label, [plan], need_of(plan), (0, 1, 2), [Result(0)])

    def rerun(self, call: Grouped, x: Any, launch: Launch | None) -> Rerun | None:
        rerun = super().rerun(call, x, launch)
        if not (rerun and launch):
            return rerun
        return rerun._replace(judge=partial(judge, x[0], x[1], spans_of(x[2], call.shape.rows)))

    def in_parts(self, x: Any, note: Callable[[Callable[[], Any]], Any]) -> Any:
        return note(partial(self.aten, *x))


SITES = (Site(),)
