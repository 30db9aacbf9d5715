"""Times one shape after another, each with only the candidates that might win it."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from gemmsmith.artifact.library import shape_of, stored
from gemmsmith.library.candidates import estimates_us
from gemmsmith.library.earlier import Earlier
from gemmsmith.library.fitting import is_held_out
from gemmsmith.library.forecast import Forecast
from gemmsmith.library.log import Fault, Log, Sample
from gemmsmith.library.regions import Table
from gemmsmith.library.session import Session
from gemmsmith.library.space import space_of
from gemmsmith.library.tasks import TORCH
from gemmsmith.protocol.config import Config
from gemmsmith.protocol.operator import BaseSpec, Shape
from gemmsmith.targets.device import Device

# A candidate is timed if with luck it comes within this factor of the best, and this much. A held-out shape gets more
# of them, so that whichever the regions give it was timed.
SLACK, HELD_OUT_SLACK, CHEAP_US = 1.2, 1.8, 1.0
CAUTION = 1.15  # a guess is this much slower than the forecast
MOST_FAULTS = 5  # after which a candidate that gives wrong results is not even timed


class Sampler:
    def __init__(
        self, spec: BaseSpec, device: Device, configs: list[Config], log: Log, session: Session, earlier: Earlier
    ) -> None:
        self.spec, self.device, self.configs = spec, device, configs
        self.log, self.session, self.earlier = log, session, earlier
        self.forecast = Forecast(space_of(spec), len(configs))
        for sample in (sample for row, sample in enumerate(log.samples) if not is_held_out(row)):
            shape = shape_of(sample.shape, spec)
            self.learn(shape, self.estimates_us(shape), sample)

    def estimates_us(self, shape: Shape) -> Table:
        return estimates_us(self.spec, self.device, self.configs, [shape])[:, 0]

    def learn(self, shape: Shape, model_us: Table, sample: Sample) -> None:
        self.forecast.learn(shape, model_us, np.array([one[0] if one[1:] else np.nan for one in sample.times_us]))

    def runnable(self) -> Mapping[int, int]:
        """Each with its faults. Wrong ones run on for a while, so that the log shows where they fail."""
        faults = Counter(fault.candidate for fault in self.log.faults)
        lost = {fault.candidate for fault in self.log.faults if fault.cause not in ("wrong", "launch")}
        return {one: faults[one] for one in self.session.builds.keys() - lost if faults[one] < MOST_FAULTS}

    def time(
        self, place: int, shape: Shape, sound: Sequence[int], longest_us: float
    ) -> tuple[Sample | None, list[Fault]]:
        """The log's next sample, unless no candidate finished or the best would take longer than `longest_us`."""
        start, held_out, model_us = time.monotonic(), is_held_out(len(self.log.samples)), self.estimates_us(shape)
        if model_us[sound].min() > longest_us:
            return None, []
        (likely_us, least_us), (config, served) = self.forecast.of(shape, model_us), self.earlier.choose(shape)
        earlier = self.configs.index(config) if config in self.configs else None
        best_us, slack, faults = likely_us[sound].min(), HELD_OUT_SLACK if held_out else SLACK, self.runnable()
        hopeful = [x for x in faults if least_us[x] <= slack * best_us + CHEAP_US or (held_out and x == earlier)]
        times, found = self.session.race(self.spec, shape, sorted(hopeful, key=lambda x: (faults[x], likely_us[x])))
        if len(times) < 2:
            return None, found

        rounded: dict[int, tuple[float, ...]]
        rounded = {number: (round(device, 1) or 0.1, round(host, 1)) for number, (device, host) in times.items()}
        torch_us, fastest_us = rounded.pop(TORCH), min(own[0] for number, own in rounded.items() if number != TORCH)
        guesses_us = np.maximum(CAUTION * likely_us * max(1, fastest_us / best_us), slack * fastest_us + CHEAP_US)
        times_us = [rounded.get(number, (round(float(guess_us)) + 1,)) for number, guess_us in enumerate(guesses_us)]
        before = (earlier, served) if earlier in rounded else (None, False)
        sample = Sample(place, stored(shape), round(time.monotonic() - start, 3), torch_us, times_us, *before)
        if not held_out:
            self.learn(shape, model_us, sample)
        return sample, found
