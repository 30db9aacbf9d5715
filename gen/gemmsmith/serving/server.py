"""Decides what becomes of each kind of call. Where there is no native hook, it also carries that out."""

import functools
import re
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from gemmsmith.ops.matmul.runtime.kernel import Launcher, is_mirrored
from gemmsmith.ops.matmul.runtime.selector import Kernel, Shape, row_stride
from gemmsmith.ops.matmul.serving.sites import Operands, Site
from gemmsmith.runtime.cache import cached_library
from gemmsmith.runtime.code import read_code
from gemmsmith.runtime.plan import LaunchError, LaunchPlan, Layout, Memo, is_aligned, is_readable, kinds_of
from gemmsmith.serving.catalogue import Catalogue, KernelsForDevice
from gemmsmith.serving.offers import LAZY_SIGN, STRIDED, UNALIGNED, Copy, Pick, main_reason, picks
from gemmsmith.serving.shortage import MemoryNeed, Shortage
from gemmsmith.serving.stats import SHORT_OF_MEMORY, Stats, Tally
from gemmsmith.serving.workload import Signature
from gemmsmith.targets import probe

NOT_DETERMINISTIC = "it needs a copy, so under deterministic algorithms its bits would depend on free memory"
WORKSPACE_ON_HOST = (
    "gemmsmith: the GPU has no memory for a kernel's workspace. To keep the same bits under"
    " torch.use_deterministic_algorithms(True), it goes in the host's memory, and such products take many times as long"
    " as torch's. Free some GPU memory, or run without gemmsmith"
)

BuildName = tuple[str, bool | None, bool | None]  # a source's path, and the layouts that it is built for


class Build(NamedTuple):
    """The arguments of cache.cached_library."""

    code: str
    arch: str
    flags: tuple[str, ...] = ()

    @classmethod
    def of(cls, source: str, kernel: Kernel, arch: str) -> "Build":
        return cls(kernel.source or read_code(Path(source)), arch)


def build_name(source: str, kernel: Kernel) -> BuildName:
    return source, kernel.transpose_a, kernel.transpose_b


class Launch(NamedTuple):
    name: str  # for the profiler
    plan: LaunchPlan  # its inputs are A, B and the addend
    need: MemoryNeed
    workspace_on_host: bool = False


class HookDecision(NamedTuple):
    tally: Tally  # where such calls are counted
    launch: Launch | None  # None leaves them to torch
    until_ns: int = 0  # by time.monotonic_ns, when to decide again. 0 for never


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


def why_copied(x: Tensor) -> str:
    if not (x.is_contiguous() or (x.ndim > 1 and x.mT.is_contiguous())):
        return STRIDED
    return LAZY_SIGN if is_aligned(x) and not is_readable(x) else UNALIGNED  # its start, or that of its rows


def adds_in_place(product: Signature, x: Operands) -> bool:
    """Then the kernel writes to a tensor of its own, and `out` stays whole until the addend has been read."""
    return product.addend and x.out is not None and x.addend is not None and x.addend.data_ptr() == x.out.data_ptr()


class Server:
    def __init__(self, catalogue: Catalogue, builds: dict[BuildName, Build], stats: Stats) -> None:
        self.catalogue, self.builds, self.stats = catalogue, builds, stats
        self.by_device: dict[torch.device, KernelsForDevice] = {}
        self.shortages: dict[torch.device, Shortage] = {}
        self.launchers: dict[BuildName, tuple[str, Launcher]] = {}
        self.decisions = Memo()
        self.lock = threading.Lock()

    def kernels_for(self, device: torch.device) -> KernelsForDevice:
        """Asked at its first product: until then, the program may have changed CUDA_VISIBLE_DEVICES."""
        if device not in self.by_device:
            self.by_device[device] = self.catalogue.kernels_for(probe.describe(device))
        return self.by_device[device]

    def load(self, pick: Pick) -> tuple[str, Launcher]:
        """When a kernel is first needed. That does nothing on the device, so a CUDA graph may be capturing."""
        if (name := build_name(pick.source, pick.kernel)) not in self.launchers:
            source = Path(pick.source).absolute()
            build = self.builds.get(name) or Build.of(pick.source, pick.kernel, pick.offer.device.arch)
            label = f"gemmsmith::{source.parent.name}/{source.stem}"
            self.launchers[name] = label, Launcher(pick.kernel, cached_library(*build))
        return self.launchers[name]

    def prepare(self, pick: Pick, product: Signature, x: Operands) -> Launch | str:
        try:
            name, launcher = self.load(pick)
        except (OSError, RuntimeError) as error:
            return f"its build cannot be loaded: {error}"
        (a, b), bias = matrices(x), x.addend if product.bias else None
        if product.dtype == "float32" and not launcher.keeps_symmetry and bias is None and is_mirrored(a, b):
            return "x @ x.T must be exactly symmetric, which needs `gemmsmith upgrade`"
        result = Layout((*x.a.shape[:-1], *x.b.shape[x.a.ndim - 1 :]), launcher.out_dtype)  # B may be a vector
        plan = launcher.plan((a, b, bias), [result])
        copied = [y for y, read in zip((a, b, bias), plan.inputs, strict=True) if y is not None and read and read.copy]
        # torch too copies an operand that does not lie in rows.
        extra = [Copy(y.numel(), why_copied(y)) for y in copied if y is bias or lies_in_rows(y)]
        if objection := pick.objection_to_passes(product, extra):
            return objection
        if (extra or adds_in_place(product, x)) and torch.are_deterministic_algorithms_enabled():
            return NOT_DETERMINISTIC
        result_bytes = product.shape.outputs * launcher.out_dtype.itemsize
        extra_bytes = plan.workspace_bytes + sum(y.nbytes for y in copied) + result_bytes * adds_in_place(product, x)
        return Launch(name, plan, MemoryNeed(result_bytes * (x.out is None), extra_bytes))

    def choose(self, site: Site, product: Signature, x: Operands, kernel_below: object) -> Launch | str:
        if product.obstacle:
            return product.obstacle
        if is_replaced(site.overload, product.device, kernel_below):
            return "another library or the program has replaced torch's kernel"
        a, b = matrices(x)
        reasons = []
        shape = Shape.of(a.shape, a.stride(), b.shape, b.stride())
        for pick in picks(self.kernels_for(a.device).of_width(product.n), product, shape):
            outcome = pick if isinstance(pick, str) else self.prepare(pick, product, x)
            if not isinstance(outcome, str):
                return outcome
            reasons.append(outcome)
        return main_reason(reasons)

    def decide(
        self, site: Site, product: Signature, x: Operands, kernel_below: object, no_memory: bool
    ) -> HookDecision:
        """It may depend only on what is in both hooks' keys. `no_memory` says that this call's launch found none."""
        launch = self.choose(site, product, x, kernel_below)
        if isinstance(launch, str):
            return HookDecision(self.stats.tally(product, launch), None)
        shortage = self.shortages.setdefault(x.a.device, Shortage(x.a.device))
        if no_memory:
            shortage.note_failure(launch.need)
        until_ns = 0
        if (wait_s := shortage.wait_s(launch.need)) or no_memory:
            until_ns = time.monotonic_ns() + int(wait_s * 1e9)
            if not torch.are_deterministic_algorithms_enabled():
                return HookDecision(self.stats.tally(product, SHORT_OF_MEMORY), None, until_ns)
            # torch would give other bits, so the kernel must run, however slowly.
            if x.a.is_cuda and not torch.cuda.is_current_stream_capturing():
                launch = launch._replace(workspace_on_host=True)
                if no_memory:
                    warnings.warn(WORKSPACE_ON_HOST, stacklevel=1)
            elif no_memory:
                raise torch.OutOfMemoryError(
                    f"gemmsmith found no memory for a workspace of {launch.plan.workspace_bytes:,} bytes. Under"
                    " torch.use_deterministic_algorithms(True) it cannot leave the product to torch, whose bits differ"
                )
        tally = self.stats.tally(product, None)
        tally.workspace_bytes = max(tally.workspace_bytes, launch.plan.workspace_bytes)
        return HookDecision(tally, launch, until_ns)

    def serve(self, site: Site, product: Signature, x: Operands, by_torch: Callable[[], Tensor]) -> Tensor:
        """What templates/native/hook.h does, some tens of microseconds slower."""
        below = f"aten/{site.overload}/{product.device.upper()}" in torch.library._impls
        overlaps = x.a.data_ptr() == x.b.data_ptr(), adds_in_place(product, x)
        deterministic = torch.are_deterministic_algorithms_enabled()
        key = (site, product, kinds_of(x[:4]), overlaps, below, deterministic)
        decision = self.decisions.get(key)
        if decision is None or 0 < decision.until_ns < time.monotonic_ns():
            decision = self.decisions.keep(key, self.decide(site, product, x, below, False))
        while decision.launch:
            try:
                result = self.launch(decision.launch, product, x)
            except LaunchError as error:
                refusal = str(error).partition(": ")[2]
                if deterministic and "out of memory" in refusal:
                    raise torch.OutOfMemoryError(str(error)) from None
                with self.lock:
                    decision.tally.refusal = refusal.encode()
                    decision.tally.refused += 1
                break
            if result is not None:
                self.count(decision.tally)
                return result
            self.decisions.clear()  # other kinds of call may have to wait for memory too
            decision = self.decisions.keep(key, self.decide(site, product, x, below, True))
        else:
            self.count(decision.tally)
        return by_torch()

    def count(self, tally: Tally) -> None:
        with self.lock:
            tally.calls += 1

    def launch(self, launch: Launch, product: Signature, x: Operands) -> Tensor | None:
        """None if there is no memory for more than the result. Then nothing has been written."""
        (a, b, addend, out, beta, alpha, _), plan, workspace = x, launch.plan, None
        with torch._C._profiler._RecordFunctionFast(launch.name), torch._C._AutoDispatchBelowADInplaceOrView():
            result = plan.outputs[0].layout.allocate(a.device) if out is None else out
            try:
                c = torch.empty_like(result) if adds_in_place(product, x) else result
                if launch.workspace_on_host:
                    workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
                plan.run((a, b, addend), [c], workspace)
            except RuntimeError as error:  # which is all that the CPU's allocator raises
                if isinstance(error, LaunchError) or launch.workspace_on_host:
                    raise
                return None
            finally:
                if launch.workspace_on_host:
                    torch.cuda.current_stream(a.device).synchronize()
            if product.scaled:
                c.mul_(alpha)
            return torch.add(c, addend, alpha=beta, out=result) if addend is not None and product.addend else result
