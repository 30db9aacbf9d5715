"""Chooses between a folder's winners and its general kernel, builds the choice for the call, and runs it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from gemmsmith.ops.attention.runtime.attention_call import round_up, source_for
from gemmsmith.ops.attention.runtime.attention_plans import Options, plan_for, seeded, variant_of
from gemmsmith.runtime.architecture import architecture
from gemmsmith.runtime.cache import cached_library
from gemmsmith.runtime.entry_points import EntryPoints
from gemmsmith.runtime.plan import LaunchPlan, Memo, kinds_of


class AttentionKernels:
    """`sources` holds "general" and the tuned roles. A winner takes every call whose head sizes round up to `sizes`."""

    def __init__(self, *, arch: str, sizes: tuple[int, int], sources: dict[str, str]) -> None:
        self.arch, self.sizes, self.sources = arch, sizes, sources
        self.launches: Counter[str] = Counter()
        self.loaded: dict[Any, EntryPoints] = {}
        self.routes = Memo()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> list[Tensor]:
        """The output and logsumexp, and with dropout the state of the generator that drew its mask."""
        state: Sequence[Tensor | None] = (None, None)
        if options.dropout and torch.cuda.is_current_stream_capturing():
            # Python cannot read the generator now, so each replay draws a seed from it.
            state = (torch.randint(1 << 62, (2,), device=q.device) & -4).unbind()
        plan = self.plan("forward", inputs := (q, k, v, mask, *state), options)
        if options.dropout and state[0] is None:
            generator = torch.cuda.default_generators[q.get_device()]
            plan = seeded(plan, generator.initial_seed(), offset := generator.get_offset())
            generator.set_offset(offset + round_up(q.shape[:3].numel() * k.shape[2], 4))
        return plan.run(inputs)

    def gradients(self, inputs: Sequence[Tensor | None], options: Options) -> list[Tensor]:
        """Of Q, K and V, and perhaps of a mask of the full size, with its rows padded."""
        return self.plan("gradients", inputs, options).run(inputs)

    def plan(self, role: str, inputs: Sequence[Tensor | None], options: Options) -> LaunchPlan:
        """Counts a launch."""
        key = (role, kinds_of(inputs), options)
        name, plan = self.routes.get(key) or self.routes.keep(key, self.route(role, inputs, options))
        self.launches[name] += 1
        return cast(LaunchPlan, plan)

    def route(self, role: str, inputs: Sequence[Any], options: Options) -> tuple[str, LaunchPlan]:
        if (arch := architecture(inputs[0].get_device())) != self.arch:
            raise RuntimeError(f"these attention kernels are for {self.arch}, but the tensors are on {arch}")
        variant = variant_of(inputs, options)
        name = role if role in self.sources and variant[:2] == self.sizes else "general"
        if (build := (role, name, variant)) not in self.loaded:
            source = source_for(self.sources[name], variant, name == "general" and role == "gradients")
            self.loaded[build] = EntryPoints(cached_library(source, arch))
        return name, plan_for(self.loaded[build], role, inputs, options)
