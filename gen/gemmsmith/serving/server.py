"""gemmsmith.use: an unchanged model runs on the winners that beat torch."""

import contextlib
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from gemmsmith.artifact.manifest import MANIFEST, Manifest, read_manifest, read_source
from gemmsmith.errors import GemmsmithError, InputError
from gemmsmith.runtime.cache import build_together
from gemmsmith.runtime.kernel import Kernel, Launcher, Plan
from gemmsmith.serving.gate import Count, load_gate
from gemmsmith.serving.intercept import intercepted
from gemmsmith.serving.offers import Offer, another_torch, choose, offers_of
from gemmsmith.serving.workload import Signature
from gemmsmith.targets import probe

MOST_DECISIONS = 4096  # that are remembered
MOST_LINES = 20


@dataclass
class Stats:
    """What happened inside a `use` block. With no winner that beats torch, nothing is hooked and nothing counted."""

    hooked: bool = False
    workspace_bytes: int = 0  # the most that one call has taken
    served: Counter[Signature] = field(default_factory=Counter)
    passed_over: dict[Path, str] = field(default_factory=dict)  # kernels that serve nothing here, and why
    refused: Counter[tuple[Signature, str]] = field(default_factory=Counter, repr=False)  # misses that Python saw
    bypassed: dict[tuple[Signature, str], Count] = field(default_factory=dict, repr=False)  # and that the gate counts

    @property
    def left(self) -> Counter[tuple[Signature, str]]:
        """Calls that stayed with torch, by product and reason."""
        return self.refused.copy() + Counter({miss: count.value for miss, count in self.bypassed.copy().items()})

    @property
    def hits(self) -> int:
        return self.served.total()

    @property
    def misses(self) -> int:
        return self.left.total()

    @property
    def reasons(self) -> Counter[str]:
        reasons: Counter[str] = Counter()
        for (_, reason), calls in self.left.items():
            reasons[reason] += calls
        return reasons

    def __str__(self) -> str:
        if self.hooked:
            head = f"{self.hits} calls ran on winners, and {self.misses} stayed with torch."
            lines = [f"{calls:8} {product}: {reason}" for (product, reason), calls in self.left.most_common()]
        else:
            cause = "No winner beats torch on this machine" if self.passed_over else "The folder holds no winners"
            head = f"{cause}, so torch ran untouched."
            lines = [f"  {source}: {reason}" for source, reason in self.passed_over.items()]
        rest = [f"  and {len(lines) - MOST_LINES} more"] * (len(lines) > MOST_LINES)
        return "\n".join([head, *lines[:MOST_LINES], *rest])


def manifests_in(root: Path) -> dict[Path, Manifest]:
    if not root.is_dir():
        raise InputError(f"there is no folder {root}")
    paths = [root / MANIFEST] if (root / MANIFEST).exists() else sorted(root.glob(f"[!.]*/{MANIFEST}"))
    return {path.parent: read_manifest(path.parent) for path in paths}


def device_name(index: int) -> str:
    return probe.describe(torch.device("cuda", index) if index >= 0 else torch.device("cpu")).name


def load_launchers(offers: list[Offer]) -> dict[Offer, Launcher]:
    launchers = {}
    for arch in {offer.device.arch for offer in offers}:
        sources = {offer: read_source(offer.source) for offer in offers if offer.device.arch == arch}
        for offer, source in sources.items():
            layouts = (offer.spec.shape.transpose_a, offer.spec.shape.transpose_b, False, False)
            kernel = Kernel(source, offer.spec.dtype, None, None, None, None, *layouts)
            launchers[offer] = Launcher(kernel, build_together(source, tuple(sources.values()), arch))
    return launchers


class Server:
    def __init__(self, root: Path) -> None:
        """Builds every kernel that might be used, so that no step has to."""
        self.offers = [offer for found in manifests_in(root).items() for offer in offers_of(*found)]
        gpus = torch.cuda.device_count() if any(offer.device.kind == "cuda" for offer in self.offers) else 0
        self.names = {index: device_name(index) for index in range(-1, gpus)}
        passed_over = {
            offer.source: offer.objection or "tuned on another device"
            for offer in self.offers
            if offer.objection or offer.device.name not in self.names.values()
        }
        try:
            self.launchers = load_launchers([offer for offer in self.offers if offer.source not in passed_over])
        except (RuntimeError, OSError) as error:
            raise GemmsmithError(f"cannot build the winners in {root}: {error}") from None
        self.gate = load_gate() if self.launchers else None
        self.stats, self.lock = Stats(hooked=bool(self.launchers), passed_over=passed_over), threading.Lock()
        self.decisions: dict[tuple[Signature, int, int], tuple[Launcher, Plan] | str] = {}

    def decide(self, product: Signature, a: Tensor, b: Tensor) -> tuple[Launcher, Plan] | str:
        choice = choose(self.offers, product, self.names.get(a.get_device(), ""))
        if isinstance(choice, str):
            if not any(offer.computes(product) for offer in self.launchers):  # so no setting of torch's changes that
                self.stats.bypassed.setdefault((product, choice), Count())
            return choice
        launcher = self.launchers[choice]
        plan = launcher.plan(a, b)
        with self.lock:
            self.stats.workspace_bytes = max(self.stats.workspace_bytes, plan.workspace_bytes)
        return launcher, plan

    def serve(
        self,
        product: Signature,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        out: Tensor | None,
        by_torch: Callable[[], Tensor],
    ) -> Tensor:
        key = (product, a.get_device(), torch.get_num_threads())
        if (decision := self.decisions.get(key)) is None:
            if len(self.decisions) >= MOST_DECISIONS:
                self.decisions.clear()
            decision = self.decisions[key] = self.decide(product, a, b)
        if isinstance(decision, str):
            with self.lock:
                self.stats.refused[product, decision] += 1
            result = by_torch()
            if self.gate and (product, decision) in self.stats.bypassed:
                self.gate.bypass(self.stats.bypassed[product, decision])
            return result
        launcher, plan = decision
        c = a.new_empty((*a.shape[:-1], product.n)) if out is None else out
        launcher.queue(plan, a, b, c, bias, False, None)
        with self.lock:
            self.stats.served[product] += 1
        return c


@contextlib.contextmanager
def use(folder: str | os.PathLike[str]) -> Iterator[Stats]:
    """Inside the block, torch's products run on the winners in `folder`, wherever those were measured to be faster."""
    server = Server(Path(folder))
    if notice := another_torch(server.launchers, str(torch.__version__)):
        warnings.warn(f"gemmsmith: {notice}", stacklevel=3)
    with intercepted(server.serve, server.gate) if server.launchers else contextlib.nullcontext():
        yield server.stats
