"""What `record` and `use` need of an operator: the operators of torch's that it takes."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from gemmsmith.artifact.measurement import Verdict
from gemmsmith.protocol.operator import BaseCall, Shape, operator_named
from gemmsmith.runtime.entry_points import EntryPoints
from gemmsmith.runtime.plan import LaunchPlan, kinds_of
from gemmsmith.serving.providers import Pick
from gemmsmith.serving.shortage import MemoryNeed

BOXED = 10  # as in hook.h's Form


# Its last argument is a call that leaves the work to torch.
Handler = Callable[["BaseSite", BaseCall, Any, Callable[[], Any]], Any]


class Block(NamedTuple):
    """An open `use` or `record`."""

    handle: Handler
    would_take: Callable[[BaseCall, torch.device], bool]
    edition: Callable[[], str]  # it changes with what `would_take` says
    device_types: Collection[str] = ()  # on which the site's operator is hooked


class Result(NamedTuple):
    """What an operator returns in one place."""

    output: int = -1  # of the plan's. By default the result is undefined
    columns: int = -1  # if it is only the first of them

    def among(self, outputs: Sequence[Tensor]) -> Tensor | None:
        if self.output < 0:
            return None
        return outputs[self.output] if self.columns < 0 else outputs[self.output].narrow(-1, 0, self.columns)


class Launch(NamedTuple):
    """How one kind of call is served."""

    name: str  # for the profiler
    plans: Sequence[LaunchPlan]  # one for each kernel
    need: MemoryNeed
    # Where a call is one plan and nothing else, these say how it is run. Such a hit does not reach Python.
    arguments: Sequence[int] = ()  # the one that each of the plan's inputs is
    results: Sequence[Result] = ()
    workspace_on_host: bool = False

    @property
    def workspace_bytes(self) -> int:
        return max(plan.workspace_bytes for plan in self.plans)


class Rerun(NamedTuple):
    """For `compare`: one call again, on both sides. Each may run many times, and changes no tensor of the program's."""

    by_torch: Callable[[], Any]
    by_us: Callable[[], Any] | None = None  # None for a miss
    judge: Callable[[Any, Any], Verdict] | None = None  # by the contract, from our first results and torch's
    draws: bool = False  # from the device's generator, which is then put back


class BaseSite(ABC):
    """One overload in torch.ops.aten. Below, `x` is what `bind` has made of a call's arguments.

    The hook in C++ remembers the calls that stay with torch, so those cost little. It calls `run` for a hit that
    has no `hook_steps`.
    """

    overload: str  # such as "mm.out"
    # torch decomposes it into other operators, above autograd. So `run` must record gradients itself, and the sites
    # that it decomposes into see the calls that it leaves.
    composite: bool = False
    # torch's kernel also calls other sites' operators for work that is no part of the call. `run` does the same.
    has_parts: bool = False
    only_dtype: torch.dtype | None = None  # calls in any other are not even described
    # For a site with a hook of its own in hook.h. These are its Form, and the operator by which it asks.
    form: int = BOXED
    first: int = 0
    asks: str = "decide_boxed(int site, int kernel_below, bool no_tf32, bool no_memory, Any[] arguments) -> int[]"

    @cached_property
    def aten(self) -> Any:
        packet, _, variant = self.overload.partition(".")
        return getattr(getattr(torch.ops.aten, packet), variant or "default")

    def bind(self, arguments: Sequence[Any], options: Mapping[str, Any]) -> Sequence[Any]:
        """By default all the schema's arguments, in its order. The first must be a tensor."""
        others = self.aten._schema.arguments[len(arguments) :]
        return [*arguments, *(options.get(one.name, one.default_value) for one in others)]

    def from_hook(self, *given: Any) -> Sequence[Any]:
        """The same, from the last arguments of `asks`."""
        return self.bind(given[0], {})

    def key(self, x: Any) -> Hashable:
        """All that `prepare` depends on, beside the call."""
        others = (tuple(one) if isinstance(one, list) else one for one in x if not isinstance(one, Tensor))
        return kinds_of([one if isinstance(one, Tensor) else None for one in x]), *others

    @abstractmethod
    def describe(self, x: Any, device: str, no_tf32: bool = False) -> BaseCall | None:
        """None for a call that is neither counted nor served, such as one for which torch has an error."""

    def shapes(self, call: Any, x: Any) -> Sequence[Shape]:
        return cast(BaseCall, call).shapes

    def later_shapes(self, call: Any) -> Sequence[Shape]:
        """Of the calls that this one will lead to. Their kernels are compiled beside its own."""
        return ()

    def load(self, pick: Pick, library: Path) -> Any:
        """Once for each build. That may do nothing on the device, since a CUDA graph may be capturing."""
        return EntryPoints(library)

    @abstractmethod
    def prepare(self, call: Any, x: Any, picks: Sequence[Pick], loaded: Sequence[Any]) -> Launch | str:
        """Once for each kind of call, with a kernel for each of its shapes. Or why these cannot take it."""

    def run(self, launch: Launch, call: Any, x: Any, workspace: Tensor | None) -> Any:
        """What the operator returns. A RuntimeError counts as a lack of memory, and leaves the call to torch.

        `workspace` is for LaunchPlan.run, and is nearly always None.
        """
        outputs = launch.plans[0].run([x[place] for place in launch.arguments], workspace=workspace)
        results = tuple(result.among(outputs) for result in launch.results)
        return results if len(results) > 1 else results[0]

    def hook_steps(self, call: Any, launch: Launch) -> list[int]:
        """What the hook in C++ does around the launch of the only plan. None of them leave the hit to `run`."""
        return [*launch.arguments, *(word for result in launch.results for word in result)]

    def rerun(self, call: Any, x: Any, launch: Launch | None) -> Rerun | None:
        """None if the call cannot be run again. `x` is detached. By default the call is timed, and not judged."""
        if (schema := self.aten._schema).is_mutable:
            return None
        named = {one.name: value for one, value in zip(schema.arguments, x, strict=True) if one.kwarg_only}
        by_torch = partial(self.aten, *x[: len(x) - len(named)], **named)
        draws = torch.Tag.nondeterministic_seeded in self.aten.tags
        return Rerun(by_torch, partial(self.run, launch, call, x, None) if launch else None, draws=draws)

    def as_one_call(self, call: Any, x: Any, by_torch: Callable[[], Any]) -> Callable[[], Any]:
        """For `record`: torch's way with a composite site, such that no part of it shows in the backward pass."""
        return by_torch

    def in_parts(self, x: Any, note: Callable[[Callable[[], Any]], Any]) -> Any:
        """For `record`: torch's way with a site that `has_parts`. `note` runs the step that the call describes."""
        raise NotImplementedError

    def during(self, block: Block) -> contextlib.AbstractContextManager[None]:
        """Whatever else it needs for as long as it is hooked."""
        return contextlib.nullcontext()


def sites_of(op: str) -> Sequence[BaseSite]:
    return cast(Sequence[BaseSite], operator_named(op).part("sites"))


@contextlib.contextmanager
def in_block(block: Block, device_types: Mapping[str, Collection[str]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for op, kinds in device_types.items():
            for site in sites_of(op):
                stack.enter_context(site.during(block._replace(device_types=kinds)))
        yield
