"""Plans and runs a product that one of our kernels takes from torch."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from gemmsmith.ops.matmul.call import LAZY_SIGN, STRIDED, UNALIGNED, Copy, Signature
from gemmsmith.ops.matmul.runtime.convention import SLOTS, Call
from gemmsmith.ops.matmul.runtime.kernel import Launcher, is_mirrored
from gemmsmith.ops.matmul.runtime.selector import Shape, row_stride
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.operator import BaseSpec
from gemmsmith.runtime.plan import Input, LaunchPlan, Layout, is_aligned, is_readable, kinds_of
from gemmsmith.serving.providers import Pick
from gemmsmith.serving.shortage import MemoryNeed
from gemmsmith.serving.sites import BaseSite, Launch

NOT_DETERMINISTIC = "it needs a copy, so under deterministic algorithms its bits would depend on free memory"


class Operands(NamedTuple):
    """out = beta * addend + alpha * (a @ b), and then the site's activation if it has one."""

    a: Tensor
    b: Tensor
    addend: Tensor | None = None
    out: Tensor | None = None
    beta: Any = 1
    alpha: Any = 1
    out_dtype: torch.dtype | None = None
    use_gelu: bool = False  # in place of ReLU


def matrices(x: Operands) -> tuple[Tensor, Tensor]:
    return x.a, x.b if x.b.ndim > 1 else x.b.unsqueeze(1)


def lies_in_rows(x: Tensor) -> bool:
    return any(row_stride(x.shape, x.stride(), transposed) for transposed in (False, True))


def holds_its_values(x: Tensor) -> bool:
    """As is_readable, from any element on."""
    return not (x.data_ptr() % x.itemsize or x.is_conj() or x.is_neg() or x._is_zerotensor())


def why_copied(x: Tensor) -> str:
    if not (x.is_contiguous() or (x.ndim > 1 and x.mT.is_contiguous())):
        return STRIDED
    return LAZY_SIGN if is_aligned(x) and not is_readable(x) else UNALIGNED  # its start, or that of its rows


def copied_when_timed(spec: BaseSpec, x: Tensor) -> bool:
    """A library was timed on dense operands, with the copy of any whose rows are no multiple of 16 bytes."""
    return spec.any_shape and why_copied(x) == UNALIGNED and is_aligned(x)


def adds_in_place(product: Signature, x: Operands) -> bool:
    """Before a further pass, the kernel then writes to a tensor of its own, so that the addend stays whole."""
    return product.addend and x.out is not None and x.addend is not None and x.addend.data_ptr() == x.out.data_ptr()


def activate(c: Tensor, use_gelu: bool) -> Tensor:
    """In place, as _addmm_activation does. On a GPU its GELU is the tanh approximation, with or without cuBLASLt."""
    return cast(Tensor, torch.ops.aten.gelu_(c, approximate="tanh" if c.is_cuda else "none")) if use_gelu else c.relu_()


def with_extras(plan: LaunchPlan, product: Signature, x: Operands) -> LaunchPlan:
    """For a kernel that does all in its epilogue. Each call still has to give alpha, beta and the rectifier."""
    if not (product.scaled or product.addend or product.activated or product.padded_out):
        return plan

    def strides(y: Tensor) -> tuple[int, ...]:
        """From one matrix, one row and one column to the next."""
        return (0, *y.expand(plan.outputs[0].layout.shape).stride(), *[1] * (x.b.ndim == 1))[-3:]

    call, (a, b, third) = Call.from_buffer_copy(plan.parameters), plan.inputs
    step, row, _ = strides(x.out) if x.out is not None else (product.m * product.n, product.n, 1)
    call.extras, call.ldc = True, row if product.m > 1 else product.n
    call.c_step = step if product.batch > 1 else product.m * call.ldc
    if product.addend and x.addend is not None:
        call.addend_step, call.addend_row, call.addend_column = strides(x.addend)
        third = Input(SLOTS["addend"])
    return plan._replace(parameters=bytes(call), inputs=[a, b, third])


def has_extras(plan: LaunchPlan) -> bool:
    return bool(Call.from_buffer_copy(plan.parameters).extras)


class Launching(BaseSite):
    asks = (
        "decide(int site, int kernel_below, bool no_tf32, bool no_memory,"
        " Tensor a, Tensor b, Tensor? addend, Tensor? out, Scalar? beta, Scalar? alpha, ScalarType? out_dtype) -> int[]"
    )

    def from_hook(self, *given: Any) -> Operands:
        x = Operands(*given)
        return x._replace(beta=1, alpha=1) if x.addend is None else x

    def key(self, x: Operands) -> Hashable:
        in_place = x.out is not None and x.addend is not None and x.addend.data_ptr() == x.out.data_ptr()
        return kinds_of(x[:4]), x.a.data_ptr() == x.b.data_ptr(), in_place

    def shapes(self, call: Signature, x: Operands) -> list[Shape]:
        """Unlike a recording, the operands say whether one matrix serves the whole batch."""
        a, b = matrices(x)
        return [Shape.of(a.shape, a.stride(), b.shape, b.stride())]

    def load(self, pick: Pick, library: Path) -> Launcher:
        spec = cast(KernelSpec, pick.kernel.spec)
        return Launcher((spec.at(pick.shape) if spec.any_shape else spec).kernel(""), library)

    def prepare(self, call: Signature, x: Operands, picks: Sequence[Pick], loaded: Sequence[Launcher]) -> Launch | str:
        (pick,), (launcher,), (a, b), bias = picks, loaded, matrices(x), x.addend if call.bias else None
        if call.dtype == "float32" and not launcher.keeps_symmetry and bias is None and is_mirrored(a, b):
            return "x @ x.T must be exactly symmetric, which needs `gemmsmith upgrade`"
        result = Layout((*x.a.shape[:-1], *x.b.shape[x.a.ndim - 1 :]), launcher.out_dtype)  # B may be a vector
        plan = launcher.plan((a, b, bias), [result])
        copied = [y for y, read in zip((a, b, bias), plan.inputs, strict=True) if y is not None and read and read.copy]
        # torch too copies an operand that does not lie in rows.
        own = [y for y in copied if y is bias or lies_in_rows(y)]
        extra = [Copy(y.numel(), why_copied(y)) for y in own if not copied_when_timed(pick.kernel.spec, y)]
        in_kernel = launcher.takes_extras and call.suits_extras and (x.addend is None or holds_its_values(x.addend))
        if isinstance(objection := call.cost_around(pick.provider.device, pick.ratio, extra, in_kernel), str):
            return objection
        apart = adds_in_place(call, x) and not in_kernel
        if (own or apart) and torch.are_deterministic_algorithms_enabled():
            return NOT_DETERMINISTIC
        result_bytes = call.shape.outputs * launcher.out_dtype.itemsize
        extra_bytes = plan.workspace_bytes + sum(y.nbytes for y in copied) + result_bytes * apart
        plan = with_extras(plan, call, x) if in_kernel else plan
        return Launch(pick.kernel.label, [plan], MemoryNeed(result_bytes * (x.out is None), extra_bytes))

    def run(self, launch: Launch, call: Signature, x: Operands, workspace: Tensor | None) -> Tensor:
        """hook_product.h does the same, so this is only for a machine where that cannot be built."""
        (a, b, addend, out, beta, alpha, _, use_gelu), (plan,) = x, launch.plans
        with torch._C._AutoDispatchBelowADInplaceOrView():
            result = plan.outputs[0].layout.allocate(a.device) if out is None else out
            if has_extras(plan):
                given = Call.from_buffer_copy(plan.parameters)
                given.alpha, given.beta, given.rectifier = alpha, beta, call.activated << use_gelu
                return plan._replace(parameters=bytes(given)).run((a, b, addend), [result], workspace)[0]
            (c,) = plan.run((a, b, addend), [torch.empty_like(result) if adds_in_place(call, x) else result], workspace)
            if call.scaled:
                c.mul_(alpha)
            if addend is not None and call.addend:
                torch.add(c, addend, alpha=beta, out=result)
            return activate(result, use_gelu) if call.activated else result

    def hook_steps(self, call: Signature, launch: Launch) -> list[int]:
        """The slot of alpha if the kernel takes the extras, and else whether passes scale and add."""
        return [SLOTS["alpha"], 0, 0] if has_extras(launch.plans[0]) else [0, int(call.scaled), int(call.addend)]
