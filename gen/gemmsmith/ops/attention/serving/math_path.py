"""The calls of F.scaled_dot_product_attention that torch computes from products and a softmax: its math path.

In float32 those are above all the ones with grouped heads. A hit records an autograd node of its own. Its backward pass
is offered to the block that is open then, and otherwise torch goes over the math path again.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith.ops.attention.call import Attention
from gemmsmith.ops.attention.runtime.attention_arguments import (
    additive,
    are_ordinary,
    as_asked,
    scale_for,
)
from gemmsmith.ops.attention.runtime.attention_plans import Options, in_backward, plan_for, results_of
from gemmsmith.ops.attention.serving.backends import Arguments, for_kernels, on_math_path
from gemmsmith.ops.attention.serving.calls import need_of
from gemmsmith.ops.attention.serving.tracing import fused_when_compiled
from gemmsmith.runtime.entry_points import EntryPoints
from gemmsmith.runtime.native_build import hidden_from_dynamo
from gemmsmith.runtime.plan import LaunchPlan, Layout
from gemmsmith.serving.checkpoints import note_first_pass
from gemmsmith.serving.providers import Pick
from gemmsmith.serving.sites import BaseSite, Block, Handler, Launch, Result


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


def torchs_gradients(x: Backward) -> Callable[[], list[Tensor | None]]:
    """Goes over the math path again, and returns what is left to do."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad(), torch._C._DisableAutocast():
        # Each gets a node of its own, since two of them may be one tensor.
        given: list[Any] = [one if one is None else one.view_as(one) for one in x[:4]]
        q, k, v, mask = given
        grouped, mask = x.q.shape[-3:-2] != x.k.shape[-3:-2], mask if mask is None else additive(mask)
        out = torch._scaled_dot_product_attention_math(q, k, v, mask, 0.0, x.causal, scale=x.scale, enable_gqa=grouped)
    wanted = [one for one, needed in zip(given, x.needed, strict=True) if needed]

    def finish() -> list[Tensor | None]:
        found = iter(torch.autograd.grad(out[0], wanted, x.grad, create_graph=differentiable))
        return [next(found) if needed else None for needed in x.needed]

    return finish


class MathPathAttention(torch.autograd.Function):
    @staticmethod
    @hidden_from_dynamo
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *details: Any) -> Tensor:
        ctx.site, ctx.call, ctx.scale, compute = details
        out, *others = compute()
        # A program may change the math path's output in place. So what is saved has a version of its own, and an empty
        # tensor that shares the output's version tells whether it is still good.
        ctx.save_for_backward(q, k, v, mask, *[out.data] * bool(others), *others)
        ctx.watcher = out.detach()
        ctx.watcher.data = out.new_empty(0)
        return out  # type: ignore[no-any-return]

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.compiler.is_compiling():  # compiled autograd reads a node's code, and must run this one as it is
            return torch.compiler.disable(MathPathAttention.backward)(ctx, grad)  # type: ignore[no-any-return]
        q, k, v, mask, *kept = ctx.saved_tensors
        x = Backward(q, k, v, mask, grad, ctx.call.causal, ctx.scale, ctx.needs_input_grad[:4], *kept)
        call, block = ctx.call.gradients, ctx.site.block
        if torch.is_grad_enabled():
            call = replace(call, obstacle="create_graph=True needs torch's math path")
        elif kept and ctx.watcher._version:
            call = replace(call, obstacle="its output was changed in place")

        def by_torch() -> list[Tensor | None]:
            return torchs_gradients(x)()

        found = block.handle(GRADIENTS, call, x, by_torch) if block and are_ordinary([grad]) else by_torch()
        return *found, None, None, None, None


class MathPath(BaseSite):
    overload, composite, only_dtype = "scaled_dot_product_attention", True, torch.float32
    block: Block | None = None

    @contextlib.contextmanager
    def during(self, block: Block) -> Iterator[None]:
        self.block = block
        try:
            with fused_when_compiled(self, block):
                yield
        finally:
            self.block = None

    def bind(self, arguments: Sequence[Any], options: Any) -> Arguments:
        return Arguments(*super().bind(arguments, options))

    def describe(self, x: Arguments, device: str, no_tf32: bool = False) -> Attention | None:
        return on_math_path(x)

    def prepare(self, call: Attention, x: Arguments, picks: Sequence[Pick], loaded: Sequence[EntryPoints]) -> Launch:
        with torch.no_grad():
            inputs, leading = for_kernels(x)
        options = Options(0.0, call.causal, scale_for(call.size, x.scale), for_backward=call.backward)
        plan = contiguous_plan(loaded[0], "forward", inputs, options)
        launch = Launch(picks[0].kernel.label, [plan], need_of(plan))
        pairs: Any = zip(inputs, x, strict=False)
        if call.backward or any(ours is not None and ours.data_ptr() != given.data_ptr() for ours, given in pairs):
            return launch
        # The kernel reads only views of the arguments, so the plan is the whole call.
        out = plan.outputs[0]._replace(layout=Layout((*leading, call.queries, call.value_size), torch.float32))
        return launch._replace(plans=[plan._replace(outputs=[out])], arguments=range(4), results=[Result(0)])

    def run(self, launch: Launch, call: Attention, x: Arguments, workspace: Tensor | None) -> Any:
        if launch.results:
            return super().run(launch, call, x, workspace)
        inputs, leading = for_kernels(x)
        compute = functools.partial(launch.plans[0].run, inputs, (), workspace)
        if call.backward:
            out = self.with_node(inputs, call, scale_for(call.size, x.scale), compute, self.block and self.block.handle)
        else:
            out = compute()[0]
        return as_asked(out, leading, call.value_size).contiguous()

    def as_one_call(self, call: Attention, x: Arguments, by_torch: Callable[[], Tensor]) -> Callable[[], Any]:
        if not call.backward:
            return by_torch
        return lambda: self.with_node(x[:4], call, x.scale, lambda: [by_torch().data], unrecorded)

    def with_node(
        self, inputs: Sequence[Any], call: Attention, scale: float | None, compute: Any, again: Handler | None
    ) -> Tensor:
        """`again` takes the call if a checkpoint repeats it after this block."""
        if again and (block := self.block):
            note_first_pass(call, again, lambda: self.block is block)
        return MathPathAttention.apply(*inputs, self, call, scale, compute)  # type: ignore[no-any-return, no-untyped-call]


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

    def as_one_call(self, call: Attention, x: Backward, by_torch: Callable[[], Any]) -> Callable[[], Any]:
        return torchs_gradients(x)


GRADIENTS = MathPathGradients()
