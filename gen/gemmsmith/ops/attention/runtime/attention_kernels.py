"""Chooses between a folder's winners and its general kernel, builds the choice for the call, and runs it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from torch import Tensor

from gemmsmith.ops.attention.runtime.attention_call import source_for
from gemmsmith.ops.attention.runtime.attention_plans import Options, plan_for, variant_of
from gemmsmith.runtime.architecture import architecture
from gemmsmith.runtime.cache import cached_library
from gemmsmith.runtime.entry_points import EntryPoints
from gemmsmith.runtime.plan import LaunchPlan, Memo, kinds_of


class AttentionRoute(NamedTuple):
    """How one kind of call is run."""

    name: str  # of its source
    plan: LaunchPlan
    options: Options


class AttentionKernels:
    """`sources` holds "general" and the tuned roles. A winner takes every call whose head sizes round up to `sizes`."""

    def __init__(self, *, arch: str, sizes: tuple[int, int], sources: dict[str, str]) -> None:
        self.arch, self.sizes, self.sources = arch, sizes, sources
        self.launches: Counter[str] = Counter()
        self.loaded: dict[Any, EntryPoints] = {}
        self.routes = Memo()

    def run(self, role: str, inputs: Sequence[Tensor | None], options: Options) -> list[Tensor]:
        """`inputs` are those that INPUTS names, and the results those of `results_of`."""
        return self.launch(self.route(role, inputs, options), inputs)

    def launch(self, route: AttentionRoute, inputs: Sequence[Tensor | None]) -> list[Tensor]:
        self.launches[route.name] += 1
        return route.plan.run(inputs)

    def route(self, role: str, inputs: Sequence[Tensor | None], options: Options) -> AttentionRoute:
        key = (role, kinds_of(inputs), options)
        return cast(AttentionRoute, self.routes.get(key) or self.routes.keep(key, self.choose(role, inputs, options)))

    def choose(self, role: str, inputs: Sequence[Any], options: Options) -> AttentionRoute:
        if (arch := architecture(inputs[0].get_device())) != self.arch:
            raise RuntimeError(f"these attention kernels are for {self.arch}, but the tensors are on {arch}")
        variant = variant_of(inputs, options)
        name = role if role in self.sources and variant[:2] == self.sizes else "general"
        if (build := (role, name, variant)) not in self.loaded:
            source = source_for(self.sources[name], variant, name == "general" and role == "gradients")
            self.loaded[build] = EntryPoints(cached_library(source, arch))
        return AttentionRoute(name, plan_for(self.loaded[build], role, inputs, options), options)
