"""Chooses between a module's tuned kernels and its general ones, and runs the choice."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .kernel import Launcher
from .selector import Choice, Entry, Formats, Kernel, Shape, select
from .shapes import spell
from .architecture import architecture
from .plan import LaunchPlan, Layout, Memo, kinds_of
from .regions import MAX_SIZE

Lend = Callable[[Tensor, Tensor, int], bytes | None]  # stands for a plan's entry, given A and B: see packed.py


def is_transposed(x: Tensor) -> bool:
    return not x.is_contiguous() and x.mT.is_contiguous()


class Route(NamedTuple):
    """What is decided once for each kind of call."""

    name: str  # in `launches`
    launcher: Launcher
    plan: LaunchPlan
    dtype: torch.dtype  # of the result, which under autocast is not the kernel's
    lend: Lend | None


class KernelSet:
    """`kernels` holds "general" and a kernel for each tuned role: "forward", "grad_a" and "grad_b".

    What no winner takes goes to `any_shape`, and only then to the portable kernel. Users see both as "general".
    `dtype` is A's, and also B's and the result's unless those are given.
    """

    def __init__(
        self,
        *,
        arch: str,
        dtype: torch.dtype,
        kernels: dict[str, Kernel],
        swapped: tuple[str, ...],
        tune_flags: str,
        build: Callable[[str, tuple[str, ...], str], Path | str],
        warn: Callable[[str], None],
        any_shape: Iterable[Entry] = (),
        otherwise: Callable[[Tensor], object] | None = None,
        dtype_b: torch.dtype | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        self.arch, self.dtype, self.kernels, self.tune_flags, self.build = arch, dtype, kernels, tune_flags, build
        a, b, c = dtype, dtype_b or dtype, out_dtype or dtype
        self.dtypes = {"forward": (a, b, c), "grad_a": (c, b, a), "grad_b": (a, c, b)}  # two operands and a result
        self.mixed = not a == b == c
        self.device_type = "cpu" if arch == "cpu" else "cuda"
        self.swapped = swapped  # gradients of transposed operands: computed as (b.T @ a.T).T, in the operand's layout
        self.launches: Counter[str] = Counter()
        self.others = [*any_shape, Entry("general", kernels["general"], None)]
        self.launchers: dict[tuple[Kernel, str], Launcher] = {}
        self.routes = Memo()
        self.warned: set[str] = set()
        self.say = warn
        self.lender: Callable[[Launcher, LaunchPlan, Tensor, Tensor], Lend | None] | None = None  # see packed.py
        self.otherwise = otherwise  # does in place what only the winner's kernel does, where that is asked for

    def choose(self, a: Tensor, b: Tensor, role: str, others: Iterable[Entry]) -> Choice | None:
        """The role's winner, or else one of `others`."""
        if role in self.swapped:
            a, b = b.mT, a.mT
        winner = [Entry(role, self.kernels[role], self.arch)] if role in self.kernels else []
        shape = Shape.of(a.shape, a.stride(), b.shape, b.stride())
        formats = cast(Formats, tuple(str(x)[len("torch.") :] for x in (a.dtype, b.dtype, self.result_dtype(a, role))))
        return select([*winner, *others], shape, formats, self.arch if a.is_meta else architecture(a.get_device()))

    def is_tuned(self, a: Tensor, b: Tensor, role: str) -> bool:
        return self.choose(a, b, role, ()) is not None

    def result_dtype(self, a: Tensor, role: str) -> torch.dtype:
        """Autocast changes it, unless the module names a format for each tensor."""
        return self.dtypes[role][2] if self.mixed else a.dtype

    def result_layout(self, a: Tensor, b: Tensor, role: str, dtype: torch.dtype, halved: bool = False) -> Layout:
        m, n = a.shape[-2], b.shape[-1] // 2 if halved else b.shape[-1]
        return Layout((*a.shape[:-2], m, n), dtype, (m * n, 1, m)[-a.ndim :] if role in self.swapped else ())

    def empty_result(self, a: Tensor, b: Tensor, role: str, halved: bool = False) -> Tensor:
        shape, dtype, strides, _ = self.result_layout(a, b, role, self.result_dtype(a, role), halved)
        return a.new_empty_strided(shape, strides, dtype=dtype) if strides else a.new_empty(shape, dtype=dtype)

    def run(
        self,
        a: Tensor,
        b: Tensor,
        role: str,
        bias: Tensor | None = None,
        activate: bool = False,
        keep: bool = False,
        operands: Sequence[Tensor] = (),
        halved: bool = False,
        inference: bool = False,
    ) -> list[Tensor]:
        """a @ b for two matrices or two equal stacks, then with `keep` the same before the activation.

        The activation takes `operands`, and with `halved` makes one output of two sums.
        An eager call that records nothing says `inference`, and may then use weights that stay packed.
        """
        inputs = (a, b, bias, *operands)
        if not (route := self.route(role, inputs, activate, keep, halved)):
            return [self.empty_result(a, b, role, halved), *[self.empty_result(a, b, role)] * keep]
        name, launcher, plan, dtype, lend = route
        if lend and inference:
            plan = plan._replace(entry=functools.partial(lend, a, b))
        results = plan.run(inputs)
        self.launches[name] += 1
        if activate and self.otherwise and name == "general":
            self.otherwise(results[0])
        return results if dtype is launcher.out_dtype else [result.to(dtype) for result in results]

    def route(
        self, role: str, inputs: Sequence[Any], activate: bool = False, keep: bool = False, halved: bool = False
    ) -> Route | None:
        """None if the result is empty. `inputs` are A, B, the bias or None, and the activation's operands."""
        a, b = inputs[0], inputs[1]
        key = (role, kinds_of(inputs), a.data_ptr() == b.data_ptr(), activate, keep, halved)
        route: Route | None = self.routes.get(key)
        if route is None and 0 not in (*a.shape[:-1], b.shape[-1]):
            route = self.routes.keep(key, self.find_route(role, inputs, activate, keep, halved))
        return route

    def find_route(self, role: str, inputs: Sequence[Any], activate: bool, keep: bool, halved: bool) -> Route:
        """Warns of a slow one."""
        a, b, *others = inputs
        if a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:  # a saved tensor may have been given other data
            raise ValueError(f"expected sizes that multiply, got {spell(a.shape)} @ {spell(b.shape)}")
        if max(*a.shape, *b.shape) > MAX_SIZE:
            raise ValueError(f"expected sizes of at most {MAX_SIZE}, got {spell(a.shape)} @ {spell(b.shape)}")
        choice = self.choose(a, b, role, self.others)
        assert choice, "the general kernel takes every product"
        name, dtype = role if choice.entry.name == role else "general", self.result_dtype(a, role)
        launcher = self.launcher(choice.kernel, name == role, architecture(a.get_device()))
        results = [self.result_layout(a, b, role, launcher.out_dtype, half) for half in (halved, *[False] * keep)]
        if role in self.swapped:
            plan = launcher.plan((b.mT, a.mT, *others), results, activate)
            plan = plan._replace(inputs=[plan.inputs[1], plan.inputs[0], *plan.inputs[2:]])
        else:
            plan = launcher.plan(inputs, results, activate)
        if dtype is not self.dtypes[role][2]:
            self.warn("dtype", f"autocast asks for {dtype}, but these kernels were tuned for {self.dtype}")
        elif name == "general" and name not in self.warned and a.numel():
            self.warn(name, self.explain_general(a, b, role))
        lend = self.lender(launcher, plan, a, b) if self.lender and role == "forward" and a.numel() else None
        return Route(name, launcher, plan, dtype, lend)

    def launcher(self, kernel: Kernel, tuned: bool, arch: str) -> Launcher:
        """The winners are built together, since a training step needs them all. Any other is built for its call."""
        if (kernel, arch) not in self.launchers:
            winners = tuple(winner.source for name, winner in self.kernels.items() if tuned and name != "general")
            self.launchers[kernel, arch] = Launcher(kernel, self.build(kernel.source, winners, arch))
        return self.launchers[kernel, arch]

    def explain_general(self, a: Tensor, b: Tensor, role: str) -> str:
        portable = self.choose(a, b, role, self.others[:-1]) is None
        kernel = "the slower general kernel" if portable else "a general kernel for any shape"
        if role not in self.kernels:
            return f"gradients run {kernel}. To tune them, run gemmsmith tune without --no-backward"
        shapes = [spell(x.mT.shape if is_transposed(x) else x.shape) for x in (a, b)]
        layouts = [f"--transpose-{side}" for side, x in (("a", a), ("b", b)) if is_transposed(x)]
        has_rows = a.ndim == 2 and not is_transposed(a)
        flags = [flag for flag in self.tune_flags.split() if has_rows or flag != "--dynamic-rows"]
        command = " ".join(["gemmsmith tune", *shapes, *layouts, *flags])
        arch = architecture(a.get_device())
        cause = "was not tuned" if arch == self.arch else f"is on {arch}, but the winners are for {self.arch}"
        return f"{spell(a.shape)} @ {spell(b.shape)} {cause}, so {kernel} runs. To tune it: {command}"

    def warn(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            self.say(message)
