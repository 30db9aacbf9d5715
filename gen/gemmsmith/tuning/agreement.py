"""Holds a whole fused module to its reference. Each kernel has kept the contract, so this looks for wrong wiring.

A function may be ill-conditioned or have steps, as a ReLU's gradient does. So no fixed tolerance will do: the module
may be off by a few times as much as torch is, or as torch is once its inputs have been nudged by a rounding's worth.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from gemmsmith.artifact.measurement import HUGE, Agreement
from gemmsmith.tuning.whole import Rivals

SLACK = 4.0
SLAB_ELEMENTS = 1 << 22
DRAWS = 4  # at most. A sum that lands on the other side of a step is bad luck, and wrong wiring fails on every draw
LEAST_NUDGE = 1e-5  # what the roundings of a long float32 sum add up to
TF32_NUDGE = 2.0**-10

Tensors = dict[str, Tensor]


class Mismatch(NamedTuple):
    norm: float  # relative, over the entries that are finite on both sides
    specials: int  # the other entries that differ


def miss(x: Tensor, exact: Tensor) -> Mismatch:
    if x.shape != exact.shape:
        return Mismatch(HUGE, x.numel())
    totals = torch.zeros(3, dtype=torch.float64, device=x.device)
    for got, wanted in zip(x.reshape(-1).split(SLAB_ELEMENTS), exact.reshape(-1).split(SLAB_ELEMENTS), strict=True):
        rounded = wanted.to(got.dtype)
        finite = got.isfinite() & rounded.isfinite()
        special = ~finite & (got != rounded) & ~(got.isnan() & rounded.isnan())
        squares = [y.where(finite, 0).square().sum() for y in (got.double() - wanted.double(), wanted.double())]
        totals += torch.stack([*squares, special.sum()])
    distance, size, specials = totals.tolist()
    return Mismatch(min(HUGE, math.sqrt(distance / (size or 1.0))), int(specials))


class Exercise:
    """One draw of inputs, for inference or for a step of training. Every run starts from copies of the same state."""

    def __init__(self, rivals: Rivals, draw: int, training: bool) -> None:
        self.rivals, self.training, self.seed = rivals, training, rivals.seed + draw
        self.leaves, self.layout = tree_flatten(rivals.inputs(draw))
        self.drew = False  # whether a run has used random numbers

    def run(self, model: torch.nn.Module, convert: Callable[[Tensor], Tensor] = lambda x: x) -> Tensors:
        reference, differentiate = self.rivals.reference, self.training and self.rivals.backward
        variables: Tensors = {}

        def fresh(name: str, x: Any, variable: bool = True) -> Any:
            if not isinstance(x, Tensor):
                return x
            x = convert(x.detach()) if x.is_floating_point() else x
            if differentiate and variable and x.is_floating_point():
                variables[name] = x.requires_grad_()
            return x.clone()

        held = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
        with torch.set_grad_enabled(differentiate):
            state = {name: fresh(name, x) for name, x in reference.named_parameters()}
            state |= {name: fresh(name, x, False) for name, x in reference.named_buffers() if name in held}
            for path, module in reference.named_modules():  # tensors that are plain attributes may be state too
                plain = {f"{path}.{name}".lstrip("."): x for name, x in vars(module).items() if isinstance(x, Tensor)}
                state |= {name: fresh(name, x, False) for name, x in plain.items()}
            args, kwargs = tree_unflatten(
                [fresh(f"input {at + 1}", x) for at, x in enumerate(self.leaves)], self.layout
            )
            torch.manual_seed(self.seed)
            before = self.random_state()
            returned = torch.func.functional_call(model.train(self.training), state, tuple(args), kwargs)
            self.drew |= not torch.equal(before, self.random_state())
        results = [x for x in tree_leaves(returned) if isinstance(x, Tensor)]
        suffix = " in training" * self.training
        found = {f"result{f' {at + 1}' * (len(results) > 1)}{suffix}": x.detach() for at, x in enumerate(results)}
        if ends := [x for x in results if x.requires_grad]:
            torch.manual_seed(self.seed + DRAWS + 1)
            slopes = [torch.randn(x.shape, device=x.device).bfloat16().to(x.dtype) for x in ends]  # exact in any dtype
            gradients = torch.autograd.grad(ends, list(variables.values()), slopes, materialize_grads=True)
            found |= {f"gradient of {name}": x for name, x in zip(variables, gradients, strict=True)}
        return found

    def random_state(self) -> Tensor:
        where = self.rivals.where
        return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state(where)] if where.type == "cuda" else [])])

    def nudged(self, x: Tensor) -> Tensor:
        step = max(torch.finfo(x.dtype).eps, TF32_NUDGE if self.rivals.tf32 else LEAST_NUDGE)
        return (x * torch.empty_like(x, dtype=torch.float32).normal_(1.0, step)).to(x.dtype)

    def exact(self) -> Tensors | None:
        """float64 would draw other random numbers, may not fit, and a function that casts may refuse it."""
        with contextlib.suppress(RuntimeError, MemoryError):
            return None if self.drew else self.run(self.rivals.reference, Tensor.double)
        return None

    def agreements(self) -> list[Agreement]:
        torchs = self.run(self.rivals.reference)
        precise = self.exact()
        exact = precise or torchs
        kinds = {name: x.dtype for name, x in torchs.items()}
        baseline = {name: miss(x, exact[name]) for name, x in torchs.items()}
        del torchs
        nudged = {name: miss(x, exact[name]) for name, x in self.run(self.rivals.reference, self.nudged).items()}
        ours = self.run(self.rivals.ours)

        found = []
        for name, dtype in kinds.items():
            own = miss(ours[name], exact[name]) if name in ours and ours[name].dtype == dtype else Mismatch(HUGE, 0)
            rounding = torch.finfo(dtype).eps if dtype.is_floating_point else 0.0
            norm, specials = (max(pair) for pair in zip(baseline[name], nudged[name], strict=True))
            passed = own.norm < HUGE and own.norm <= SLACK * max(norm, rounding) and own.specials <= SLACK * specials
            found.append(Agreement(name, passed, short(own.norm), short(baseline[name].norm) if precise else None))
        return found


def short(error: float) -> float:
    return float(f"{error:.4g}")


def check(rivals: Rivals) -> tuple[Agreement, ...]:
    """For each tensor, the first draw on which it passes, or else the last."""
    found: dict[str, Agreement] = {}
    for training in (False, True):
        for draw in range(DRAWS):
            for one in Exercise(rivals, draw, training).agreements():
                if one.name not in found or not found[one.name].passed:
                    found[one.name] = one
            if all(one.passed for one in found.values()):
                break
    return tuple(found.values())
