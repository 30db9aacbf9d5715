"""From timings to kernels and regions. Optuna chooses the kernels and the tree's settings, by cross-validation."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import optuna
from numpy.typing import NDArray

from gemmsmith.artifact.library import Area, HeldOutShape, shape_of
from gemmsmith.library import regions, surrogate
from gemmsmith.library.log import Sample
from gemmsmith.library.regions import Bounds, Rows, Table
from gemmsmith.library.shapes import importance, loops_us
from gemmsmith.library.space import BaseSpace
from gemmsmith.library.trust import SURE, Evidence
from gemmsmith.protocol.operator import Shape

MOST_REGIONS, TIMED_A_REGION = 200, 8  # before each is cut into what is served and what is not
DENSITY, TRIAL_DENSITY = 20, 2  # predicted shapes for each timed one: in the last fit, and while Optuna searches
FOLDS = 3
HELD_OUT = 8  # one shape in this many has no part in any choice, unless it would be served at a loss
LATENCY_US = 2.0  # of any call, as a module's user measures it
FLOOR, FLOOR_COST = 0.88, 15.0  # a module's ratio to torch, and the cost of each e-fold below it
LOSS_COST = 150.0  # in validation, of serving a shape that loses
LARGE_SIZE = 2048  # a shape's least_size
KERNEL_COST = 0.0005  # a shape: each kernel must be compiled by every user
INCUMBENCY = 0.01  # the share by which a newcomer must be faster than a kernel of the library before, to replace it


@dataclass(frozen=True)
class Settings:
    kernels: int = 11
    ranks: tuple[int, ...] = ()  # which runner-up each step of the greedy choice of kernels takes
    margin: float = 1.15  # see Evidence, also for `reach`
    least_shapes: int = 8  # in a region
    least_gain: float = 0.3  # of a split
    reach: float = 2.0


class FittedRegion(NamedTuple):
    bounds: Bounds
    candidate: int
    speedup: float | None = None
    timed: Bounds = ()

    @property
    def area(self) -> Area:
        whole, timed = ({name: (lo, hi) for name, lo, hi in bounds} for bounds in (self.bounds, self.timed))
        return Area(dict(whole), self.speedup, dict(timed))


def is_held_out(row: Any) -> Any:
    """For a sample's number in the log, or an array of them."""
    return row % HELD_OUT == HELD_OUT - 1


class Costs:
    """What each candidate would cost on each shape, from tables of times by candidate and shape."""

    def __init__(
        self, space: BaseSpace, shapes: list[Shape], device_us: Table, wall_us: Table, torch_us: Table
    ) -> None:
        """`torch_us` has two rows: by the device's clock, and by the wall's."""
        self.space, self.shapes, self.measures = space, shapes, space.measure(shapes)
        self.device_us, self.wall_us, (self.torch_device_us, self.torch_wall_us) = device_us, wall_us, torch_us
        self.gain = np.log(self.torch_wall_us / self.wall_us)
        self.weights = importance(self.shapes, self.torch_wall_us)

        ours_us = self.device_us + LATENCY_US
        shortfall = np.log(FLOOR * ours_us / (self.torch_device_us + LATENCY_US)).clip(0)
        self.module_cost = (0.7 + self.weights) * np.log(ours_us / ours_us.min(0)) + FLOOR_COST * shortfall
        self.cost = self.module_cost - self.weights * (self.gain - np.log(SURE)).clip(0)  # and under `use`


class Timings(Costs):
    def __init__(self, space: BaseSpace, samples: Sequence[Sample]) -> None:
        device_us, host_us = np.array([[(*one, np.nan)[:2] for one in sample.times_us] for sample in samples]).T
        for own_us in host_us:  # a guess is of the device's time alone
            guessed = np.isnan(own_us)
            own_us[guessed] = 0 if guessed.all() else np.nanmedian(own_us)
        torch_device_us, torch_host_us = np.array([sample.torch_us for sample in samples]).T
        wall_us, torch_wall_us = loops_us(device_us, host_us, torch_device_us, torch_host_us)
        shapes = [shape_of(sample.shape, space.spec) for sample in samples]
        super().__init__(space, shapes, device_us, wall_us, np.stack([torch_device_us, torch_wall_us]))
        every = np.arange(len(samples))
        self.held_out, self.known = every[is_held_out(every)], every[~is_held_out(every)]
        self.samples, self.incumbents = samples, sorted({one.earlier for one in samples if one.earlier is not None})
        self.filled: dict[tuple[bytes, int], Costs] = {}

    def filled_in(self, rows: Rows, density: int) -> Costs:
        """The shapes in `rows`, and after them `density` times as many with predicted times."""
        if (key := (rows.tobytes(), density)) not in self.filled:
            timed = [self.shapes[row] for row in rows]
            others = surrogate.shapes_among(self.space, timed, density * len(rows))
            known_us = np.vstack([self.device_us, self.wall_us, self.torch_device_us, self.torch_wall_us])[:, rows]
            predicted_us = surrogate.predict(self.space, self.measures[:, rows], known_us, self.space.measure(others))
            times_us, count = np.hstack([known_us, predicted_us]), len(self.device_us)
            self.filled[key] = Costs(self.space, timed + others, times_us[:count], times_us[count:-2], times_us[-2:])
        return self.filled[key]

    def best_on_large(self, allowed: Sequence[int]) -> list[int]:
        """Large calls are a small share of the shapes, but most of a model's time."""
        large = [row for row in self.known if self.shapes[row].least_size >= LARGE_SIZE]
        return [allowed[np.log(self.device_us[np.ix_(allowed, large)]).sum(1).argmin()]] if large else []

    def choose(self, allowed: Sequence[int], settings: Settings, kept: Sequence[int] = ()) -> list[int]:
        """Starts from the kernels of the library before, adds the best others, and drops the least missed."""
        lead = INCUMBENCY * np.outer(np.isin(allowed, self.incumbents), 0.7 + self.weights)
        costs = (self.cost[allowed] - lead)[:, self.known]
        firsts = [allowed.index(one) for one in kept or self.best_on_large(allowed)]
        start = list(dict.fromkeys([*firsts, *(allowed.index(one) for one in self.incumbents if one in allowed)]))
        picks = regions.cover(costs, settings.kernels + len(start) - len(firsts), start, settings.ranks)
        return [allowed[pick] for pick in regions.thinned(costs, settings.kernels, picks, firsts)]

    def fit(self, chosen: Sequence[int], settings: Settings, rows: Rows, density: int = DENSITY) -> list[FittedRegion]:
        """A tree gives each region its kernel. Each region is then cut into what `use` serves and what it does not."""
        table, leaves = self.filled_in(rows, density), list[FittedRegion]()
        costs, timed = table.cost[chosen].astype(np.float32), np.arange(len(table.shapes)) < len(rows)
        least_shapes, least_gain = settings.least_shapes, settings.least_gain
        most = min(MOST_REGIONS, 1 + len(rows) // TIMED_A_REGION)
        for leaf in regions.grow(self.space.measures, table.measures, costs, most, least_shapes, least_gain):
            pick = chosen[costs[:, leaf.rows].sum(1).argmin()]
            known = (table.measures, table.gain[pick], table.weights, table.torch_device_us, timed)
            evidence = Evidence(self.space, *known, settings.margin, least_shapes, settings.reach)
            leaves += (FittedRegion(part.bounds, pick, part.speedup, part.timed) for part in evidence.parts(leaf))
        return leaves

    def final_fit(self, chosen: Sequence[int], settings: Settings) -> list[FittedRegion]:
        """On the known shapes, and on any held-out one that would otherwise be served at a loss."""
        rows = self.known
        while True:
            leaves, others = self.fit(chosen, settings, rows), np.setdiff1d(self.held_out, rows)
            picks, served = self.apply(leaves, others)
            if not len(losses := others[served & (self.gain[picks, others] < 0)]):
                return leaves
            rows = np.union1d(rows, losses)

    def apply(self, leaves: Sequence[FittedRegion], rows: Rows) -> tuple[Rows, NDArray[np.bool_]]:
        """Each shape's candidate, and whether `use` would serve it."""
        inside = functools.partial(regions.inside, names=self.space.measures, measures=self.measures[:, rows])
        which = np.array([inside(leaf.bounds) for leaf in leaves]).argmax(0)
        served = np.array([inside(leaf.timed) & (leaf.speedup is not None) for leaf in leaves])
        return np.array([leaf.candidate for leaf in leaves])[which], served[which, np.arange(len(rows))]

    def validation_cost(self, chosen: Sequence[int], settings: Settings) -> float:
        total = 0.0
        for fold in range(FOLDS):
            unseen = self.known[fold::FOLDS]
            picks, served = self.apply(
                self.fit(chosen, settings, np.setdiff1d(self.known, unseen), TRIAL_DENSITY), unseen
            )
            gain = self.gain[picks, unseen]
            serving = LOSS_COST * np.interp(gain, np.log([0.95, 1.05]), [1, 0]) - self.weights[unseen] * gain
            total += float((self.module_cost[picks, unseen] + served * serving).sum())
        return total / len(self.known) + KERNEL_COST * len(chosen)

    def outcomes(self, leaves: Sequence[FittedRegion]) -> tuple[HeldOutShape, ...]:
        picks, _ = self.apply(leaves, self.held_out)
        return tuple(map(self.outcome, self.held_out, picks))

    def outcome(self, row: int, pick: int) -> HeldOutShape:
        sample, torch_us = self.samples[row], (self.torch_device_us[row], self.torch_wall_us[row])
        times_us, earlier_us = (self.device_us[pick, row], self.wall_us[pick, row], *torch_us), []
        if (earlier := sample.earlier) is not None:
            loop_us = self.wall_us[earlier, row] if sample.was_served else self.torch_wall_us[row]
            earlier_us = [self.device_us[earlier, row], loop_us]
        now, before = (tuple(round(float(time_us), 2) for time_us in own) for own in (times_us, earlier_us))
        return HeldOutShape(sample.shape, now, before)


def search(
    timings: Timings, allowed: Sequence[int], kernels: tuple[int, int], seed: int, trials: int, seconds: float | None
) -> Settings:
    """`kernels` is the least and the most that may be chosen. The first trial is the default settings."""

    def settings_of(trial: optuna.trial.BaseTrial) -> Settings:
        return Settings(
            trial.suggest_int("kernels", *kernels),
            tuple(trial.suggest_int(f"rank_{step}", 0, 1) for step in range(kernels[1])),
            trial.suggest_float("margin", 1.1, 1.3),
            trial.suggest_int("least_shapes", 6, 10, log=True),
            trial.suggest_float("least_gain", 0.2, 0.5, log=True),
            trial.suggest_float("reach", 1.5, 3, log=True),
        )

    def objective(trial: optuna.Trial) -> float:
        settings = settings_of(trial)
        return timings.validation_cost(timings.choose(allowed, settings), settings)

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=6))
    first = {name: value for name, value in vars(Settings(kernels[1])).items() if name != "ranks"}
    greedy = {f"rank_{step}": 0 for step in range(kernels[1])}
    for given in (first | greedy, greedy, greedy):
        study.enqueue_trial(given)
    study.optimize(objective, 1)
    study.optimize(objective, trials - 1, seconds)
    return settings_of(optuna.trial.FixedTrial(study.best_params))
