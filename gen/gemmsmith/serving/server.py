"""Decides what becomes of each kind of call. Where there is no native hook, it also carries that out."""

import functools
import re
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from gemmsmith.runtime.cache import cached_library
from gemmsmith.runtime.kernel import Launcher, Plan, is_addressable, is_readable
from gemmsmith.runtime.selector import Kernel, Shape, row_stride
from gemmsmith.serving.catalogue import Menu
from gemmsmith.serving.offers import ANOTHER_DEVICE, Pick, main_reason, picks
from gemmsmith.serving.sites import Operands, Site
from gemmsmith.serving.stats import Stats, Tally
from gemmsmith.serving.workload import Signature
from gemmsmith.targets import probe

MOST_DECISIONS = 4096  # that Python remembers

BuildName = tuple[str, bool | None, bool | None]  # a source's path, and the layouts that it is built for


class Build(NamedTuple):
    """The arguments of cache.cached_library."""

    code: str
    arch: str
    flags: tuple[str, ...] = ()


def build_name(source: str, kernel: Kernel) -> BuildName:
    return source, kernel.transpose_a, kernel.transpose_b


class Launch(NamedTuple):
    name: str  # for the profiler
    launcher: Launcher
    plan: Plan
    copies: tuple[bool, bool, bool]  # of A, B and the bias


class CautiousLauncher(Launcher):
    def allocate(self, size_bytes: int, beside: Tensor) -> Tensor:
        try:
            return super().allocate(size_bytes, beside)
        except RuntimeError as error:  # which is all that the CPU's allocator raises
            raise torch.OutOfMemoryError(str(error)) from None


@functools.cache
def is_replaced(overload: str, device: str, edition: object) -> bool:
    """Whether the kernel below the hook is a library's or the program's own. `edition` changes along with it."""
    table, key = torch._C._dispatch_dump(f"aten::{overload}"), device.upper()
    by_torch = re.search(rf"^{key}: registered at {re.escape(str(Path(torch.__file__).parent))}/_", table, re.MULTILINE)
    return f"\n{key} (inactive):" in table and not by_torch


def matrices(x: Operands) -> tuple[Tensor, Tensor]:
    return x.a, x.b if x.b.ndim > 1 else x.b.unsqueeze(1)


def lies_in_rows(x: Tensor) -> bool:
    return any(row_stride(x.shape, x.stride(), transposed) for transposed in (False, True))


class Server:
    def __init__(self, menus: list[Menu], builds: dict[BuildName, Build], stats: Stats) -> None:
        self.menus, self.builds, self.stats = menus, builds, stats
        self.by_index: dict[int, Menu | None] = {}
        self.launchers: dict[BuildName, tuple[str, Launcher]] = {}
        self.decisions: dict[Hashable, tuple[Tally, Launch | None]] = {}
        self.lock = threading.Lock()

    def menu_for(self, x: Tensor) -> Menu | None:
        if (index := x.get_device()) not in self.by_index:
            name = probe.describe(x.device).name
            self.by_index[index] = next((menu for menu in self.menus if menu.device.name == name), None)
        return self.by_index[index]

    def load(self, pick: Pick) -> tuple[str, Launcher]:
        """When a kernel is first needed. That does nothing on the device, so a CUDA graph may be capturing."""
        if (name := build_name(pick.source, pick.kernel)) not in self.launchers:
            source = Path(pick.source).absolute()
            label = f"gemmsmith::{source.parent.name}/{source.stem}"
            self.launchers[name] = label, CautiousLauncher(pick.kernel, cached_library(*self.builds[name]))
        return self.launchers[name]

    def prepare(self, pick: Pick, product: Signature, x: Operands) -> Launch | str:
        try:
            name, launcher = self.load(pick)
        except (OSError, RuntimeError) as error:
            return f"its build cannot be loaded: {error}"
        a, b = matrices(x)
        plan = launcher.plan(a, b)
        plan.call.symmetric = plan.mirrored and not product.bias and a.data_ptr() == b.data_ptr()
        if plan.call.symmetric and launcher.version < 2 and product.dtype == "float32":
            return "x @ x.T must be exactly symmetric, which needs `gemmsmith upgrade`"
        bias = x.addend if product.bias else None
        copies = (
            not plan.a.reads(a),
            not plan.b.reads(b),
            bias is not None and not (bias.is_contiguous() and is_readable(bias)),
        )
        # torch too copies what does not lie in rows.
        extra = [y.numel() for y, copied in zip((a, b), copies, strict=False) if copied and lies_in_rows(y)]
        objection = pick.objection_to_passes(product, len(extra) + copies[2], sum(extra))
        return objection or Launch(name, launcher, plan, copies)

    def choose(self, site: Site, product: Signature, x: Operands, kernel_below: object) -> Launch | str:
        if product.obstacle:
            return product.obstacle
        if is_replaced(site.overload, product.device, kernel_below):
            return "another library or the program has replaced torch's kernel"
        if not (menu := self.menu_for(x.a)):
            return ANOTHER_DEVICE
        a, b = matrices(x)
        reasons = []
        shape = Shape.of(a.shape, a.stride(), b.shape, b.stride())
        for pick in picks(menu.of_width(product.n), product, shape):
            outcome = pick if isinstance(pick, str) else self.prepare(pick, product, x)
            if not isinstance(outcome, str):
                return outcome
            reasons.append(outcome)
        return main_reason(reasons)

    def decide(self, site: Site, product: Signature, x: Operands, kernel_below: object) -> tuple[Tally, Launch | None]:
        """Where to count such calls, and how to launch them. It may depend only on what is in both hooks' keys."""
        outcome = self.choose(site, product, x, kernel_below)
        if isinstance(outcome, str):
            return self.stats.tally(product, outcome), None
        tally = self.stats.tally(product, None)
        tally.workspace_bytes = max(tally.workspace_bytes, outcome.plan.workspace_bytes)
        return tally, outcome

    def serve(self, site: Site, product: Signature, x: Operands, by_torch: Callable[[], Tensor]) -> Tensor:
        """What templates/hook/hook.cpp does, some tens of microseconds slower."""
        below = f"aten/{site.overload}/{product.device.upper()}" in torch.library._impls
        layouts = [(y.stride(), is_addressable(y), y.is_conj()) for y in x[:3] if y is not None]
        mirrored = x.a.data_ptr() == x.b.data_ptr()
        key = (site, product, *layouts, mirrored, x.a.get_device(), torch.get_num_threads(), below)
        if (decision := self.decisions.get(key)) is None:
            decision = self.decide(site, product, x, below)
            with self.lock:
                if len(self.decisions) >= MOST_DECISIONS:
                    del self.decisions[next(iter(self.decisions))]
                self.decisions[key] = decision
        tally, launch = decision
        result = self.launch(launch, product, x) if launch else None
        with self.lock:
            if launch and result is None:
                tally.short_of_memory += 1
            else:
                tally.calls += 1
        return by_torch() if result is None else result

    def launch(self, launch: Launch, product: Signature, x: Operands) -> Tensor | None:
        """None if memory is short. Then nothing has been written."""
        a, b, addend, out, beta, alpha, _ = x
        added = addend if product.addend else None
        with torch._C._profiler._RecordFunctionFast(launch.name), torch._C._AutoDispatchBelowADInplaceOrView():
            try:
                apart = out is None or (added is not None and added.data_ptr() == out.data_ptr())
                shape, dtype = (*a.shape[:-1], *b.shape[a.ndim - 1 :]), launch.launcher.out_dtype
                c = torch.empty(shape, dtype=dtype, device=a.device) if apart or out is None else out
                launch.launcher.queue(launch.plan, *matrices(x), c, addend if product.bias else None, False, None)
            except torch.OutOfMemoryError:
                return None
            if product.scaled:
                c.mul_(alpha)
            result = c if out is None else out
            return result if added is None else torch.add(c, added, alpha=beta, out=result)
