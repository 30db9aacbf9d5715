"""What a worker process keeps from one task to the next."""

from pathlib import Path
from typing import cast

import torch

from gemmsmith.artifact.measurement import median_us
from gemmsmith.protocol.operator import BaseSpec, Work, operator_named
from gemmsmith.targets import probe, timing
from gemmsmith.tuning.harness import BaseHarness
from gemmsmith.tuning.speed import rounds_within


class Bench:
    def __init__(self, device: str | None) -> None:
        self.where = probe.resolve(device)
        self._harness: BaseHarness | None = None
        torch.set_grad_enabled(False)
        if self.where.type == "cuda":
            torch.cuda.set_device(self.where)

    @staticmethod
    def harness_for(work: Work) -> type[BaseHarness]:
        return cast(type[BaseHarness], operator_named(work.op).part("harness"))

    @property
    def harness(self) -> BaseHarness:
        assert self._harness, "no kernel's inputs have been prepared"
        return self._harness

    def prepare(self, spec: BaseSpec, seed: int) -> float:
        if not self._harness or (self._harness.spec, self._harness.seed) != (spec, seed):
            self._harness = self.harness_for(spec)(spec, seed, self.cleared(spec.precision))
            self.torch_us = min(timing.back_to_back_us(self.harness.run_torch, self.where, 0) for _ in range(2))
        return self.torch_us

    def race(self, libraries: list[Path], seconds: float, least: int, most: int) -> list[float]:
        rivals = list(map(self.harness.rival, libraries))
        rounds = rounds_within(seconds, len(rivals) * self.torch_us, least, most)
        return [round(median_us(bursts), 2) for bursts in timing.race(rivals, self.where, rounds)]

    def cleared(self, precision: str) -> torch.device:
        """The device, with the prepared inputs freed and torch set to `precision`."""
        self._harness = None
        if self.where.type == "cuda":
            torch.cuda.empty_cache()
            torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
        return self.where
