"""The operator that stands for a product with its chain, or for one that shares a packed operand.

Its last argument says all that its kernel is rendered from, so code from Inductor's caches needs nothing else.
"""

import base64
import ctypes
import functools
import itertools
import math
import zlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor, fx
from torch._inductor import ir
from torch._inductor.select_algorithm import realize_inputs

from gemmsmith.fusing.backend.forcing import AT_ANY_COST, rendered
from gemmsmith.fusing.backend.own import OwnSite
from gemmsmith.ops.matmul.call import Signature
from gemmsmith.ops.matmul.epilogue import Epilogue
from gemmsmith.ops.matmul.evaluation import activated
from gemmsmith.ops.matmul.graph import Chain
from gemmsmith.ops.matmul.runtime.convention import MOST_OPERANDS, SLOTS, Call
from gemmsmith.ops.matmul.runtime.gated import MOST_GAP_BYTES, are_near, both_weights, interleaved, plan_apart
from gemmsmith.ops.matmul.runtime.kernel import Launcher
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.ops.matmul.serving.sites import SITES
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.config import Config
from gemmsmith.runtime.plan import Input, LaunchPlan, Layout, Output
from gemmsmith.runtime.regions import ENDLESS, MAX_SIZE, Region
from gemmsmith.serving.builds import BuildJob
from gemmsmith.serving.providers import Pick, Provider
from gemmsmith.serving.shortage import need_of
from gemmsmith.serving.sites import Launch, Result
from gemmsmith.targets.device import Device

A, RECIPE, B, BIAS, ODD, PACKED, OPERANDS = range(7)  # places among the arguments
PAIR = (B, ODD, MOST_GAP_BYTES)  # for the hook


class Jobs(NamedTuple):
    needed: Sequence[BuildJob]  # by this run
    later: Sequence[BuildJob]  # at other sizes


@dataclass(frozen=True)
class Rung:
    """A config, and the size of call that it was chosen for."""

    work: int
    family: str
    knobs: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, shape: Shape, config: Config) -> "Rung":
        return cls(shape.work, config.family, tuple(config.knobs.items()))


@dataclass(frozen=True)
class Sharing:
    """Products of one operand: the first returns its packed copy, and the others are given that."""

    side: int  # 0 for A, 1 for B
    size_bytes: int
    first: tuple[int, int]  # its m and n


@dataclass(frozen=True)
class Recipe:
    dtype: str
    precision: str
    rungs: tuple[Rung, ...]  # from the least work up. A call takes the nearest
    chain: Chain | None = None
    keeps_sums: bool = False
    sharing: Sharing | None = None

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(bias=True, chain=self.chain)

    @property
    def text(self) -> str:
        """Inductor writes it into Python or C++ as it is."""
        return base64.b64encode(zlib.compress(msgspec.json.encode(self))).decode()


@functools.cache
def recipe_in(text: str) -> Recipe:
    return msgspec.json.decode(zlib.decompress(base64.b64decode(text)), type=Recipe)


@functools.cache
def provider_for(text: str, device: Device) -> Provider:
    """To the server, its kernels are a library's."""
    recipe = recipe_in(text)
    spec, bare = (
        KernelSpec.for_any_shape(recipe.dtype, recipe.precision, x) for x in (recipe.epilogue, Epilogue(bias=True))
    )
    between = (math.isqrt(one.work * other.work) for one, other in zip(recipe.rungs, recipe.rungs[1:], strict=False))
    kernels = tuple(
        rendered(spec, bare, spec.config(x.family, dict(x.knobs)), device, (Region((("work", 0, most),), AT_ANY_COST),))
        for x, most in zip(recipe.rungs, [*between, ENDLESS], strict=True)
    )
    return Provider(Path("compiled"), (bare,), device, kernels, None)


def jobs_for(recipe: Recipe, shape: Shape, device: Device) -> Jobs:
    kernels = provider_for(recipe.text, device).kernels
    jobs = [BuildJob(one.spec.build(one.code(), one.spec.variant(shape)), device.arch) for one in kernels]
    return Jobs([next(job for job, one in zip(jobs, kernels, strict=True) if one.regions[0].holds(shape))], jobs)


@dataclass(frozen=True)
class FusedCall(Signature):
    recipe: str = ""

    def provider(self, device: Device) -> Provider:
        return provider_for(self.recipe, device)


class Arguments(NamedTuple):
    a: Tensor
    recipe: Recipe
    b: Tensor  # of a pair, the weight of the even columns
    bias: Tensor | None  # dense, in any shape
    odd: Tensor | None
    packed: Tensor | None
    operands: Sequence[Tensor]  # as the bias

    @classmethod
    def of(cls, given: Sequence[Any]) -> "Arguments":
        a, text, b, bias, odd, packed, *operands = given
        return cls(a, recipe_in(text), b, bias, odd, packed, [x for x in operands if x is not None])

    @property
    def whole_b(self) -> Tensor:
        return self.b if self.odd is None else both_weights(self.b)

    @property
    def shape(self) -> Shape:
        return Shape.of(self.a.shape, self.a.stride(), self.whole_b.shape, self.whole_b.stride())

    @property
    def result(self) -> Layout:
        return Layout((*self.a.shape[:-1], self.b.shape[-1]), self.a.dtype)

    @property
    def outputs(self) -> tuple[Layout, Layout | None, Layout | None]:
        """The result, the sums and the packed copy."""
        sharing = self.recipe.sharing if self.packed is None else None
        packed = Layout((sharing.size_bytes,), torch.uint8) if sharing else None
        return self.result, self.result if self.recipe.keeps_sums else None, packed


def with_sharing(plan: LaunchPlan, launcher: Launcher, x: Arguments, sharing: Sharing) -> LaunchPlan:
    """With the packed copy as its last output or input. All the products come to the same view of what it holds."""

    def form(call: Call) -> tuple[int, int]:
        layout, side = ctypes.c_int64(), ctypes.c_int64(sharing.side)
        size_bytes = launcher.packed_bytes and launcher.packed_bytes(ctypes.byref(call), side, ctypes.byref(layout))
        return size_bytes or 0, layout.value

    parameters = bytearray(plan.parameters) + bytes(8)  # a slot that no kernel reads
    own, first = Call.from_buffer(parameters), Call.from_buffer_copy(parameters)
    first.m, first.n = sharing.first
    fits = form(own) == form(first) and 0 < form(own)[0] <= sharing.size_bytes
    slot = SLOTS[f"packed_{'ab'[sharing.side]}"] if fits else len(parameters) // 8 - 1
    if packed := x.outputs[2]:
        return plan._replace(parameters=bytes(parameters), outputs=[*plan.outputs, Output(slot, packed)])
    setattr(own, f"reuse_{'ab'[sharing.side]}", fits)
    return plan._replace(parameters=bytes(parameters), inputs=[*plan.inputs, Input(slot)])


class FusedSite(OwnSite):
    overload = "fused"
    optional = ", Tensor? ".join(["", "bias", "odd", "packed", *(f"p{index}" for index in range(MOST_OPERANDS))])
    schema = f"(Tensor a, str recipe, Tensor b{optional}) -> (Tensor, Tensor, Tensor)"

    def key(self, x: Sequence[Any]) -> Hashable:
        return super().key(x), x[ODD] is None or are_near(x[B], x[ODD])

    def describe(self, x: Sequence[Any], device: str, no_tf32: bool = False) -> FusedCall | None:
        given = Arguments.of(x)
        if not 0 < min(sizes := given.shape[:4]) <= max(sizes) <= MAX_SIZE:
            return None
        operator = "addmm" if given.bias is not None else "bmm" if given.a.ndim == 3 else "mm"
        kind = (operator, device, given.recipe.dtype, given.recipe.precision)
        batch, m, n, k, transpose_a, transpose_b, *_ = given.shape
        return FusedCall(*kind, batch, m, n, k, transpose_a, transpose_b, recipe=x[RECIPE])

    def shapes(self, call: FusedCall, x: Sequence[Any]) -> list[Shape]:
        return [Arguments.of(x).shape]

    def load(self, pick: Pick, library: Path) -> Launcher:
        return SITES[0].load(pick, library)

    def prepare(
        self, call: FusedCall, x: Sequence[Any], picks: Sequence[Pick], loaded: Sequence[Launcher]
    ) -> Launch | str:
        given, (launcher,) = Arguments.of(x), loaded
        results = [given.result] * (1 + given.recipe.keeps_sums)
        plan = launcher.plan((given.a, given.whole_b, given.bias, *given.operands), results, activate=True)
        # A decision is remembered by all but the addresses, so it cannot rely on B being A's own memory.
        Call.from_buffer(parameters := bytearray(plan.parameters)).symmetric = False
        plan = plan._replace(parameters=bytes(parameters))
        places = [A, B, BIAS, *range(OPERANDS, OPERANDS + len(given.operands))]
        if given.odd is not None:
            apart = are_near(given.b, given.odd) and plan_apart(launcher, plan, given.a, given.b, given.odd)
            if not apart:
                return "the two weights cannot be read where they lie"
            plan, places = apart, [*places, ODD]
        if sharing := given.recipe.sharing:
            plan, places = with_sharing(plan, launcher, given, sharing), places + [PACKED] * (given.packed is not None)
        numbers = itertools.count()
        outputs = [Result(next(numbers)) if one else Result() for one in given.outputs]
        return Launch(picks[0].kernel.label, [plan], need_of(plan), places, outputs)

    def by_torch(self, *arguments: Any, **_: Any) -> tuple[Tensor | None, ...]:
        """For an empty product, and when the kernel cannot run. Kernels find that zeros are no packed copy."""
        x = Arguments.of(arguments)
        sums = x.a @ (x.b if x.odd is None else interleaved(x.b, x.odd))
        sums = sums if x.bias is None else sums + x.bias.flatten()
        sizes = list(zip("bmn"[-sums.ndim :], x.result.shape, strict=True))
        operands = [
            one.reshape([size if axis in kind.axes else 1 for axis, size in sizes])
            for one, kind in zip(x.operands, x.recipe.epilogue.operands, strict=True)
        ]
        values = activated(x.recipe.epilogue, sums, operands, sums.dtype), sums, sums.new_zeros(())
        return tuple(one and one.allocate(sums.device).copy_(y) for one, y in zip(x.outputs, values, strict=True))

    def fake(self, *arguments: Any, **_: Any) -> tuple[Tensor | None, ...]:
        return tuple(one and one.allocate(arguments[A].device) for one in Arguments.of(arguments).outputs)

    def constrain(self, node: fx.Node, *arguments: Any, **options: Any) -> tuple[list[Any], Mapping[str, Any]]:
        """The matrices as Inductor would give them to mm, and the rest dense."""
        stored = [realize_inputs(x) if isinstance(x, ir.IRNode) else x for x in arguments]
        for place in (BIAS, *range(OPERANDS, len(stored))):
            if stored[place] is not None:
                stored[place] = ir.ExternKernel.require_contiguous(stored[place])
        return stored, options
