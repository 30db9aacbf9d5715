"""What a worker process keeps from one task to the next."""

from functools import partial
from pathlib import Path

import torch

from gemmsmith.artifact.measurement import median_us
from gemmsmith.ops.matmul.checks.harness import Harness
from gemmsmith.ops.matmul.runtime.kernel import Launcher
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.targets import probe, timing
from gemmsmith.tuning.speed import rounds_within


class Bench:
    def __init__(self, device: str | None) -> None:
        self.where = probe.resolve(device)
        self._harness: Harness | None = None
        torch.set_grad_enabled(False)
        if self.where.type == "cuda":
            torch.cuda.set_device(self.where)

    @property
    def harness(self) -> Harness:
        assert self._harness, "no product has been prepared"
        return self._harness

    def prepare(self, spec: KernelSpec, seed: int) -> float:
        if not self._harness or (self._harness.spec, self._harness.seed) != (spec, seed):
            self._harness = Harness(spec, seed, self.cleared(spec.precision))
            self.torch_us = min(timing.back_to_back_us(self.harness.run_torch, self.where, 0) for _ in range(2))
        return self.torch_us

    def race(self, libraries: list[Path], seconds: float, least: int, most: int) -> list[float]:
        harness = self.harness
        rivals = [partial(harness.run_typical, Launcher(harness.kernel, path)) for path in libraries]
        rounds = rounds_within(seconds, len(rivals) * self.torch_us, least, most)
        return [round(median_us(bursts), 2) for bursts in timing.race(rivals, self.where, rounds)]

    def cleared(self, precision: str) -> torch.device:
        """The device, with the prepared product's memory freed and torch set to `precision`."""
        self._harness = None
        if self.where.type == "cuda":
            torch.cuda.empty_cache()
            torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
        return self.where
