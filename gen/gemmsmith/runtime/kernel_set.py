"""Chooses between a module's tuned kernels and its general one, and runs the choice."""

import functools
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from gemmsmith.runtime.kernel import Kernel, Launcher, is_transposed
from gemmsmith.runtime.shapes import MAX_SIZE, spell


@functools.cache
def architecture(device_index: int) -> str:
    if device_index < 0:
        return "cpu"
    major, minor = torch.cuda.get_device_capability(device_index)
    return "sm_90a" if (major, minor) == (9, 0) else f"sm_{major}{minor}"


class KernelSet:
    """`kernels` holds "general" and a kernel for each tuned role: "forward", "grad_a" and "grad_b"."""

    def __init__(
        self,
        *,
        arch: str,
        dtype: torch.dtype,
        kernels: dict[str, Kernel],
        swapped: tuple[str, ...],
        tune_flags: str,
        build: Callable[[str, tuple[str, ...], str], Path | str],
    ) -> None:
        self.arch, self.dtype, self.kernels, self.tune_flags, self.build = arch, dtype, kernels, tune_flags, build
        self.device_type = "cpu" if arch == "cpu" else "cuda"
        self.swapped = swapped  # gradients of transposed operands: computed as (b.T @ a.T).T, in the operand's layout
        self.launches: Counter[str] = Counter()
        self.launchers: dict[tuple[str, str], Launcher] = {}
        self.warned: set[str] = set()

    def choose(self, a: Tensor, b: Tensor, role: str) -> str:
        kernel = self.kernels.get(role)
        return role if kernel and kernel.fits(a, b) and architecture(a.get_device()) == self.arch else "general"

    def empty_result(self, a: Tensor, b: Tensor, role: str, dtype: torch.dtype | None = None) -> Tensor:
        m, n = a.shape[-2], b.shape[-1]
        shape = (m, n) if a.ndim == 2 else (a.shape[0], m, n)
        if role in self.swapped:
            return a.new_empty_strided(shape, (m * n, 1, m)[-a.ndim :], dtype=dtype)
        return a.new_empty(shape, dtype=dtype)

    def run(
        self, a: Tensor, b: Tensor, role: str, bias: Tensor | None = None, activate: bool = False, keep: bool = False
    ) -> list[Tensor]:
        """a @ b for two matrices or two equal stacks, then with `keep` the same before the activation."""
        x, y = (b.mT, a.mT) if role in self.swapped else (a, b)
        name = self.choose(x, y, role)
        dtype = self.kernels[name].dtype
        c = self.empty_result(a, b, role, dtype)
        results = [c, torch.empty_like(c)] if keep else [c]
        if c.numel():
            if name == "general":
                self.explain_general(a, b, role)
            self.launcher(name, architecture(a.get_device()))(x, y, c, bias, activate, results[1] if keep else None)
            self.launches[name] += 1
        if a.dtype is not self.dtype:
            self.warn("dtype", f"autocast asks for {a.dtype}, but these kernels were tuned for {self.dtype}")
        return results if a.dtype is dtype else [result.to(a.dtype) for result in results]

    def launcher(self, name: str, arch: str) -> Launcher:
        if (name, arch) not in self.launchers:
            kernel = self.kernels[name]
            usable = self.kernels.values() if arch == self.arch else [kernel]
            library = self.build(kernel.source, tuple(other.source for other in usable), arch)
            self.launchers[name, arch] = Launcher(kernel, library)
        return self.launchers[name, arch]

    def explain_general(self, a: Tensor, b: Tensor, role: str) -> None:
        if max(*a.shape, *b.shape) > MAX_SIZE:
            raise ValueError(f"expected sizes of at most {MAX_SIZE}, got {spell(a.shape)} @ {spell(b.shape)}")
        if "general" in self.warned or not a.numel() or a.dtype is not self.dtype:
            return
        if role != "forward":
            self.warn("general", "gradients run the slower general kernel. To tune them, tune without --no-backward")
            return
        shapes = [spell(x.mT.shape if is_transposed(x) else x.shape) for x in (a, b)]
        layouts = [f"--transpose-{side}" for side, x in (("a", a), ("b", b)) if is_transposed(x)]
        command = " ".join(["gemmsmith tune", *shapes, *layouts, self.tune_flags]).strip()
        arch = architecture(a.get_device())
        cause = "was not tuned" if arch == self.arch else f"is on {arch}, but the winners are for {self.arch}"
        product = f"{spell(a.shape)} @ {spell(b.shape)}"
        self.warn("general", f"{product} {cause}, so the slower general kernel runs. To tune it: {command}")

    def warn(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            warnings.warn(message, stacklevel=2)
