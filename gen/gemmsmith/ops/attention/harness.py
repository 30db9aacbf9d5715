"""Checks attention kernels, and times them beside torch's."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from gemmsmith.artifact.measurement import Verdict, verdict_of
from gemmsmith.codegen.render import kernel_source
from gemmsmith.ops.attention import contract
from gemmsmith.ops.attention.inputs import Sample, kinds_for, sample
from gemmsmith.ops.attention.runtime.attention_call import Variant, source_for
from gemmsmith.ops.attention.runtime.attention_plans import Options, plan_for
from gemmsmith.ops.attention.spec import AttentionProblem, AttentionShape, AttentionSpec
from gemmsmith.runtime.cache import cached_library
from gemmsmith.runtime.entry_points import EntryPoints
from gemmsmith.targets import probe
from gemmsmith.targets.timing import Rival, back_to_back_us
from gemmsmith.tuning.harness import BaseHarness, Case
from gemmsmith.tuning.rejection import Rejection

STATE = (0x1234_5678_9ABC, 4000)  # of dropout: a seed and an offset
PLAINLY_WRONG = 1e-4  # in any head, as a share of torch's result in norm


def whole_call(attend: Callable[..., Tensor], spec: AttentionSpec, x: Sample) -> Callable[[], Sequence[Tensor]]:
    """The role's share of a step through `attend`, which is torch's function or a module's."""
    mask, causal = x.mask, spec.shape.causal
    grouped = x.q.shape[1] != x.k.shape[1]
    takes_both = attend is not scaled_dot_product_attention or (x.q.is_cuda and not grouped)
    if causal and mask is not None and not takes_both:
        later = torch.ones(spec.shape.queries, spec.shape.keys, dtype=torch.bool, device=mask.device).triu(1)
        mask, causal = mask.masked_fill(later, -torch.inf), False
    leaves = [one.detach().requires_grad_(spec.role == "gradients") for one in (x.q, x.k, x.v)]
    forward = partial(attend, *leaves, mask, spec.dropout, causal, enable_gqa=grouped)
    if spec.role == "forward":
        return lambda: [forward()]
    with torch.enable_grad():
        return partial(torch.autograd.grad, forward(), leaves, x.grad, retain_graph=True)


def torchs_operator(spec: AttentionSpec, x: Sample) -> Callable[[], Sequence[Tensor]]:
    """Only the work that `use` takes from torch, on the backend that the shape names. Dropout starts from STATE."""
    if spec.shape.decomposed:
        return whole_call(sdpa_kernel(SDPBackend.MATH)(scaled_dot_product_attention), spec, x)
    q, k, v = (one.detach().requires_grad_(spec.role == "gradients") for one in (x.q, x.k, x.v))

    def forward() -> list[Any]:
        if spec.dropout:
            torch.cuda.default_generators[x.q.get_device()].manual_seed(STATE[0]).set_offset(STATE[1])
        return [scaled_dot_product_attention(q, k, v, x.mask, spec.dropout, spec.shape.causal)]

    if spec.role == "forward":
        return forward
    with torch.enable_grad():
        (out,) = forward()
    return lambda: out.grad_fn(x.grad)[:3]  # autograd's engine would take longer than a short call


@cache
def general_forward(variant: Variant, where: torch.device) -> EntryPoints:
    device, spec = probe.describe(where), AttentionSpec(AttentionShape(1, 1, 1, 1, 1, 4, 4, causal=False))
    return EntryPoints(
        cached_library(source_for(kernel_source(*spec.general(device), device, ""), variant), device.arch)
    )


def sample_in(case: Case) -> Sample:
    given: Any = case.inputs
    return Sample(given[0], given[1], given[2], given[3], given[-1])


class AttentionHarness(BaseHarness):
    spec: AttentionSpec

    def __init__(self, spec: AttentionSpec, seed: int, device: torch.device) -> None:
        super().__init__(spec, seed, device)
        self.kinds = kinds_for(spec)
        self.options = Options(spec.dropout, spec.shape.causal, spec.shape.size**-0.5)

    @cached_property
    def forward_kernel(self) -> EntryPoints:
        """The gradients are judged behind a forward pass of ours, since the two round the scores alike."""
        return general_forward(self.spec.own_variant, self.device)

    def case(self, kind: str) -> Case:
        x = sample(self.spec, kind, self.seed, self.device)
        inputs: list[Tensor | None] = [x.q, x.k, x.v, x.mask]
        inputs += [torch.tensor(word, device=self.device) if self.spec.dropout else None for word in STATE]
        if self.spec.role == "gradients":
            inputs += [*plan_for(self.forward_kernel, "forward", inputs, self.options).run(inputs)[:2], x.grad]
        prepared = cache(partial(whole_call, scaled_dot_product_attention, self.spec, x))  # only when first asked for

        def by_torch() -> Sequence[Tensor]:
            return prepared()()

        return Case(inputs, lambda path: plan_for(EntryPoints(path), self.spec.role, inputs, self.options), by_torch)

    def verdict(self, kind: str, case: Case, outputs: Sequence[Tensor]) -> Verdict:
        results = outputs[:1] if self.spec.role == "forward" else outputs
        if kind == "normal" and not self.spec.dropout:  # the contract sees only some of the heads
            for ours, torchs in zip(results, case.by_torch(), strict=True):
                if not ((ours - torchs).norm(dim=(2, 3)) <= PLAINLY_WRONG * (1 + torchs.norm(dim=(2, 3)))).all():
                    raise Rejection("wrong", "a head differs from torch's")
        return contract.judge(self.spec, kind, sample_in(case), results, STATE)

    @classmethod
    def quick_case(cls, spec: AttentionSpec, noise: Tensor) -> Case:
        case = cls(spec, 0, noise.device).typical
        return case._replace(by_torch=torchs_operator(spec, sample_in(case)))

    @staticmethod
    def module_rivals(
        module: ModuleType, problem: AttentionProblem, role: str, where: torch.device
    ) -> tuple[Rival, Rival]:
        spec = problem.spec(role)
        x = sample(spec, "normal", 0, where)
        return whole_call(module.attention, spec, x), whole_call(scaled_dot_product_attention, spec, x)

    @staticmethod
    def faster_sizes(module: ModuleType, problem: AttentionProblem, role: str, where: torch.device) -> tuple[int, ...]:
        """In scores, outwards from the tuned shape for as long as the module beats torch."""
        tuned, ways = problem.spec(role), (module.attention, scaled_dot_product_attention)

        def is_faster(shape: AttentionShape) -> bool:
            try:
                x = sample(spec := tuned.at(shape), "normal", 0, where)
                rivals = [whole_call(attend, spec, x) for attend in ways]
                own_us, torch_us = (min(back_to_back_us(rival, where, 0.005) for _ in range(2)) for rival in rivals)
            except torch.OutOfMemoryError:
                return False
            return verdict_of(torch_us / own_us) == "faster"

        faster = (shape for side in tuned.neighbours for shape in itertools.takewhile(is_faster, side))
        return tuple(sorted({shape.scores for shape in (tuned.shape, *faster)}))

    @classmethod
    def check_elsewhere(
        cls, spec: AttentionSpec, name: str, builds: Mapping[Hashable, Path], seed: int, where: torch.device
    ) -> None:
        """The general kernel, at ragged lengths."""
        shape = spec.shape._replace(batch=2, heads=4, key_heads=2, queries=139, keys=203)
        for typical in spec.typical_shapes:
            at = spec.at(shape._replace(gradients=typical.gradients))
            cls(at, seed, where).check(builds[spec.variant(typical)])
