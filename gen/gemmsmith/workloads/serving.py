"""gemmsmith.use: an unchanged model runs on the winners that beat torch."""

import contextlib
import functools
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from gemmsmith.artifact.manifest import MANIFEST, Manifest, read_manifest, read_source
from gemmsmith.errors import InputError
from gemmsmith.runtime.cache import build_together
from gemmsmith.runtime.kernel import Kernel, Launcher
from gemmsmith.targets import probe
from gemmsmith.workloads.intercept import intercepted
from gemmsmith.workloads.offers import Offer, choose, offers_of
from gemmsmith.workloads.workload import Signature


@dataclass
class Stats:
    """What happened inside a `use` block. With no winner that beats torch, nothing is hooked and nothing counted."""

    hooked: bool = False
    workspace_bytes: int = 0  # the most that one call has taken
    served: Counter[Signature] = field(default_factory=Counter)
    left: Counter[tuple[Signature, str]] = field(default_factory=Counter)  # to torch, with the reason

    @property
    def hits(self) -> int:
        return self.served.total()

    @property
    def misses(self) -> int:
        return self.left.total()

    @property
    def reasons(self) -> Counter[str]:
        return sum((Counter({reason: calls}) for (_, reason), calls in self.left.items()), Counter())

    def __str__(self) -> str:
        if not self.hooked:
            return "No winner beats torch on this machine, so torch ran untouched."
        lines = [f"{calls:8} {product}: {reason}" for (product, reason), calls in self.left.most_common()]
        return "\n".join([f"{self.hits} calls ran on winners, and {self.misses} stayed with torch.", *lines])


def manifests_in(root: Path) -> dict[Path, Manifest]:
    if not root.is_dir():
        raise InputError(f"there is no folder {root}")
    paths = [root / MANIFEST] if (root / MANIFEST).exists() else sorted(root.glob(f"[!.]*/{MANIFEST}"))
    return {path.parent: read_manifest(path.parent) for path in paths}


def device_name(index: int) -> str:
    return probe.describe(torch.device("cuda", index) if index >= 0 else torch.device("cpu")).name


class Server:
    def __init__(self, root: Path) -> None:
        """Builds every kernel that might be used, so that no step has to."""
        self.names = {index: device_name(index) for index in range(-1, torch.cuda.device_count())}
        self.offers = [offer for found in manifests_in(root).items() for offer in offers_of(*found)]
        usable = [offer for offer in self.offers if not offer.objection and offer.device.name in self.names.values()]
        self.launchers: dict[Offer, Launcher] = {}
        for arch in {offer.device.arch for offer in usable}:
            sources = {offer: read_source(offer.source) for offer in usable if offer.device.arch == arch}
            for offer, source in sources.items():
                gemm = offer.gemm
                layouts = (gemm.transpose_a, gemm.transpose_b, False, False)
                kernel = Kernel(source, getattr(torch, gemm.dtype), None, None, None, None, *layouts)
                self.launchers[offer] = Launcher(kernel, build_together(source, tuple(sources.values()), arch))
        self.stats, self.lock = Stats(hooked=bool(usable)), threading.Lock()
        self.decide = functools.lru_cache(maxsize=4096)(self._decide)

    def _decide(self, product: Signature, device_index: int) -> Launcher | str:
        choice = choose(self.offers, product, self.names[device_index])
        return choice if isinstance(choice, str) else self.launchers[choice]

    def serve(
        self, product: Signature, a: Tensor, b: Tensor, bias: Tensor | None, by_torch: Callable[[], Tensor]
    ) -> Tensor:
        launcher = self.decide(product, a.get_device())
        if isinstance(launcher, str):
            with self.lock:
                self.stats.left[product, launcher] += 1
            return by_torch()
        c, plan = a.new_empty((*a.shape[:-1], product.n)), launcher.plan(a, b)
        launcher.queue(plan, a, b, c, bias, False, None)
        with self.lock:
            self.stats.served[product] += 1
            self.stats.workspace_bytes = max(self.stats.workspace_bytes, plan.workspace_bytes)
        return c


@contextlib.contextmanager
def use(folder: str | os.PathLike[str]) -> Iterator[Stats]:
    """Inside the block, torch's products run on the winners in `folder`, wherever those were measured to be faster."""
    server = Server(Path(folder))
    with intercepted({offer.device.kind for offer in server.launchers}, server.serve):
        yield server.stats
