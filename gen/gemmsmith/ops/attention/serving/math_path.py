"""The calls of F.scaled_dot_product_attention that torch computes from products and a softmax: its math path.

In float32 those are above all the ones with grouped heads. A hit records an autograd node of its own. Its backward pass
is offered to the block that is open then, and otherwise torch goes over the math path again.

torch's own path keeps only tensors that it has made, so a program may change the arguments and the output in place
before the backward pass. Our node therefore works on copies, and the program gets a copy of its output.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith.artifact.measurement import Verdict
from gemmsmith.ops.attention.call import Attention
from gemmsmith.ops.attention.runtime.attention_arguments import (
    additive,
    are_ordinary,
    as_asked,
    scale_for,
)
from gemmsmith.ops.attention.runtime.attention_plans import Options, in_backward, plan_for, results_of
from gemmsmith.ops.attention.serving import rerunning
from gemmsmith.ops.attention.serving.backends import Arguments, for_kernels, on_math_path
from gemmsmith.ops.attention.serving.tracing import fused_when_compiled
from gemmsmith.runtime.entry_points import EntryPoints
from gemmsmith.runtime.native_build import hidden_from_dynamo
from gemmsmith.runtime.plan import LaunchPlan, Layout
from gemmsmith.serving.checkpoints import note_first_pass
from gemmsmith.serving.providers import Pick
from gemmsmith.serving.shortage import need_of
from gemmsmith.serving.sites import BaseSite, Block, Handler, Launch, Rerun, Result


class Backward(NamedTuple):
    """What the node hands to its site."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    grad: Tensor
    causal: bool
    scale: float | None
    needed: tuple[bool, ...]  # of the first four
    out: Tensor | None = None  # this and the rest are there if the forward pass was ours
    logsumexp: Tensor | None = None
    rest: Tensor | None = None

    @property
    def inputs(self) -> tuple[Any, ...]:
        return in_backward([*self[:4], self.out, self.logsumexp, *[self.rest] * (self.mask is not None)], self.grad)


def contiguous_plan(kernel: EntryPoints, role: str, inputs: Sequence[Any], options: Options) -> LaunchPlan:
    """The math path's results are contiguous, and programs take views that rely on it."""
    layouts = {name: layout._replace(strides=()) for name, layout in results_of(role, inputs, options).items()}
    return plan_for(kernel, role, inputs, options, layouts)


def torchs_path(x: Arguments) -> Tensor:
    mask = x.mask if x.mask is None else additive(x.mask)
    return torch._scaled_dot_product_attention_math(*x[:3], mask, *x[4:6], scale=x.scale, enable_gqa=x.grouped)[0]


def torchs_gradients(x: Backward, again: bool = False) -> Callable[[], list[Tensor | None]]:
    """Goes over the math path again, and returns what is left to do. With `again`, that can be done many times."""
    differentiable = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad(), torch._C._DisableAutocast():
        # Each gets a node of its own, since two of them may be one tensor.
        given: list[Any] = [one if one is None else one.view_as(one) for one in x[:4]]
        out = torchs_path(Arguments._make((*given, 0.0, x.causal, x.scale, x.q.shape[-3:-2] != x.k.shape[-3:-2])))
    wanted = [one for one, needed in zip(given, x.needed, strict=True) if needed]

    def finish() -> list[Tensor | None]:
        found = iter(torch.autograd.grad(out, wanted, x.grad, again or differentiable, differentiable))
        return [next(found) if needed else None for needed in x.needed]

    return finish


def is_view(ours: Tensor | None, given: Any) -> bool:
    """Whether `for_kernels` has made no copy of an argument."""
    return ours is None or bool(ours.data_ptr() == given.data_ptr())


def private(x: Tensor | None) -> Tensor | None:
    """A copy for the backward pass. What is only expanded stays so, unless it needs a gradient."""
    if x is None:
        return None
    if x.requires_grad or 0 not in x.stride():
        return x.clone()
    return x[tuple(slice(None if step else 1) for step in x.stride())].clone().expand(x.shape)


class MathPathAttention(torch.autograd.Function):
    @staticmethod
    @hidden_from_dynamo
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *details: Any) -> Tensor:
        ctx.site, ctx.call, ctx.scale, compute = details
        out, *others = compute()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(q, k, v, mask, *[out] * bool(others), *others)
        return out  # type: ignore[no-any-return]

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.compiler.is_compiling():  # compiled autograd reads a node's code, and must run this one as it is
            return torch.compiler.disable(MathPathAttention.backward)(ctx, grad)  # type: ignore[no-any-return]
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        q, k, v, mask, *kept = ctx.saved_tensors
        x = Backward(q, k, v, mask, grad, ctx.call.causal, ctx.scale, ctx.needs_input_grad[:4], *kept)
        call, block = ctx.call.gradients, ctx.site.block
        if torch.is_grad_enabled():
            call = replace(call, obstacle="create_graph=True needs torch's math path")

        def by_torch() -> list[Tensor | None]:
            return torchs_gradients(x)()

        found = block.handle(GRADIENTS, call, x, by_torch) if block and are_ordinary([grad]) else by_torch()
        return *found, None, None, None, None


class MathPath(BaseSite):
    overload, composite, only_dtype = "scaled_dot_product_attention", True, torch.float32
    block: Block | None = None
    is_redefined = False  # the program or a library has a decomposition of its own, whose parts are seen one by one

    @contextlib.contextmanager
    def during(self, block: Block) -> Iterator[None]:
        decompositions = torch._C._dispatch_dump(f"aten::{self.overload}").count("CompositeImplicitAutograd[alias]")
        self.block, self.is_redefined = block, decompositions > 2  # torch's and the hook
        try:
            with contextlib.nullcontext() if self.is_redefined else fused_when_compiled(self, block):
                yield
        finally:
            self.block = None

    def bind(self, arguments: Sequence[Any], options: Any) -> Arguments:
        return Arguments(*super().bind(arguments, options))

    def describe(self, x: Arguments, device: str, no_tf32: bool = False) -> Attention | None:
        return None if self.is_redefined else on_math_path(x)

    def prepare(self, call: Attention, x: Arguments, picks: Sequence[Pick], loaded: Sequence[EntryPoints]) -> Launch:
        with torch.no_grad():
            inputs, leading = for_kernels(x)
        options = Options(0.0, call.causal, scale_for(call.size, x.scale), for_backward=call.backward)
        plan = contiguous_plan(loaded[0], "forward", inputs, options)
        launch = Launch(picks[0].kernel.label, [plan], need_of(plan))
        if call.backward or not all(map(is_view, inputs, x)):
            return launch
        # The kernel reads only views of the arguments, so the plan is the whole call.
        out = plan.outputs[0]._replace(layout=Layout((*leading, call.queries, call.value_size), torch.float32))
        return launch._replace(plans=[plan._replace(outputs=[out])], arguments=range(4), results=[Result(0)])

    def run(self, launch: Launch, call: Attention, x: Arguments, workspace: Tensor | None) -> Any:
        if launch.results:
            return super().run(launch, call, x, workspace)
        inputs, leading = for_kernels(x)
        compute = functools.partial(launch.plans[0].run, inputs, (), workspace)
        if not call.backward:
            return as_asked(compute()[0], leading, call.value_size).contiguous()
        kept = [private(ours) if is_view(ours, given) else ours for ours, given in zip(inputs, x, strict=False)]
        out = self.with_node(kept, call, scale_for(call.size, x.scale), compute, self.block and self.block.handle)
        return as_asked(out, leading, call.value_size).clone(memory_format=torch.contiguous_format)

    def rerun(self, call: Attention, x: Arguments, launch: Launch | None) -> Rerun:
        def judge(ours: Tensor, torchs: Tensor) -> Verdict:
            heads = ours.reshape(call.batch, call.heads, call.queries, -1)
            return rerunning.judge(call, for_kernels(x)[0], x.scale, [heads], [torchs])

        by_us = functools.partial(self.run, launch, call, x, None) if launch else None
        return Rerun(functools.partial(torchs_path, x), by_us, judge, draws=x.dropout > 0)

    def as_one_call(self, call: Attention, x: Arguments, by_torch: Callable[[], Tensor]) -> Callable[[], Any]:
        if not call.backward:
            return by_torch
        kept = [private(one) for one in x[:4]]
        return lambda: self.with_node(kept, call, x.scale, lambda: [by_torch().data], unrecorded)

    def with_node(
        self, kept: Sequence[Any], call: Attention, scale: float | None, compute: Any, again: Handler | None
    ) -> Tensor:
        """`again` takes the call if a checkpoint repeats it after this block."""
        out: Tensor = MathPathAttention.apply(*kept, self, call, scale, compute)  # type: ignore[no-untyped-call]
        if again and (block := self.block):
            note_first_pass(call, again, lambda: self.block is block)
        return out


def unrecorded(site: BaseSite, call: Any, x: Any, by_torch: Callable[[], Any]) -> Any:
    return site.as_one_call(call, x, by_torch)()


class MathPathGradients(BaseSite):
    """No operator of torch's leads here: the node above offers its calls itself."""

    overload, composite = MathPath.overload, True

    def describe(self, x: Backward, device: str, no_tf32: bool = False) -> None:
        return None

    def prepare(
        self, call: Attention, x: Backward, picks: Sequence[Pick], loaded: Sequence[EntryPoints]
    ) -> Launch | str:
        if x.out is None:
            return "its forward pass was torch's"
        options = Options(0.0, call.causal, scale_for(call.size, x.scale), mask_gradient=x.needed[3])
        plan = contiguous_plan(loaded[0], "gradients", x.inputs, options)
        return Launch(picks[0].kernel.label, [plan], need_of(plan))

    def run(self, launch: Launch, call: Attention, x: Backward, workspace: Tensor | None) -> list[Tensor | None]:
        *grads, padded = [*launch.plans[0].run(x.inputs, (), workspace), None][:4]
        return [
            *grads,
            None if padded is None or x.mask is None else padded[..., : call.keys].sum_to_size(x.mask.shape),
        ]

    def rerun(self, call: Attention, x: Backward, launch: Launch | None) -> Rerun:
        def judge(ours: Sequence[Tensor], torchs: Sequence[Tensor]) -> Verdict:
            return rerunning.judge(call, [*x[:4], x.grad], x.scale, ours[:3], torchs[:3])

        needed = (True, True, True, x.needed[3])  # our kernels make the first three whichever are asked for
        leaves = [one if one is None else one.detach().requires_grad_(y) for one, y in zip(x[:4], needed, strict=True)]
        by_torch = torchs_gradients(Backward._make((*leaves, *x[4:]))._replace(needed=needed), again=True)
        return Rerun(by_torch, functools.partial(self.run, launch, call, x, None) if launch else None, judge)

    def as_one_call(self, call: Attention, x: Backward, by_torch: Callable[[], Any]) -> Callable[[], Any]:
        return torchs_gradients(x)


GRADIENTS = MathPathGradients()
