"""From timings to kernels and regions. Optuna chooses the kernels and the tree's settings, by cross-validation."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import optuna
from numpy.typing import NDArray

from gemmsmith.artifact.library import Area, HeldOutShape, shape_of, stored
from gemmsmith.library import regions, surrogate
from gemmsmith.library.log import Sample
from gemmsmith.library.regions import Bounds, Rows, Table
from gemmsmith.library.shapes import importance, loops_us
from gemmsmith.library.space import BaseSpace
from gemmsmith.protocol.operator import Shape
from gemmsmith.runtime.regions import ENDLESS

MOST_REGIONS = 300
DENSITY, TRIAL_DENSITY = 9, 1  # predicted shapes for each timed one: in the last fit, and while Optuna searches
FOLDS = 3
HELD_OUT = 8  # one shape in this many has no part in any choice
LATENCY_US = 2.0  # of any call, as a module's user measures it
FLOOR, FLOOR_COST = 0.88, 15.0  # a module's ratio to torch, and the cost of each e-fold below it
DOUBT_COST = 8.0  # of serving a shape that only ties with torch
LOSS_COST = 150.0  # in validation, of serving a shape that loses
SURE = 1.04  # no shape in a region that is served was timed or predicted below this ratio
UNSURE_COST = 1000.0  # of serving one that was. So the tree cuts it off, and the rest of its region can be served
ARITHMETIC_INTENSITY = 1024  # from which on a call is limited by arithmetic
LARGE_SIZE = 2048  # a shape's least_size
KERNEL_COST = 0.0005  # a shape: each kernel must be compiled by every user


@dataclass(frozen=True)
class Settings:
    kernels: int = 11
    ranks: tuple[int, ...] = ()  # which runner-up each step of the greedy choice of kernels takes
    margin: float = 1.25  # the ratio to torch below which serving a shape starts to cost
    least_shapes: int = 8  # in a region
    least_gain: float = 0.3  # of a split
    reach: float = 2.0  # the factor by which a shape that is served may lie beyond those that were timed


class FittedRegion(NamedTuple):
    bounds: Bounds
    candidate: int
    speedup: float | None = None
    timed: Bounds = ()

    @property
    def area(self) -> Area:
        whole, timed = ({name: (lo, hi) for name, lo, hi in bounds} for bounds in (self.bounds, self.timed))
        return Area(dict(whole), self.speedup, dict(timed))


def near_samples(space: BaseSpace, bounds: Bounds, measures: NDArray[np.int64], reach: float) -> Bounds:
    """Those of a region's bounds that must be narrowed to keep to its samples, as narrowed.

    A region may reach without end. Growing is safe for a call that is limited by arithmetic, and for no other.
    """
    least, most = (dict(zip(space.measures, ends.tolist(), strict=True)) for ends in (measures.min(1), measures.max(1)))
    near = bounds
    for name in space.floors:
        near = regions.narrowed(near, name, int(least[name] / reach), ENDLESS)
    for name in space.ceilings if least["intensity"] < ARITHMETIC_INTENSITY else ():
        near = regions.narrowed(near, name, 0, int(most[name] * reach))
    return tuple(bound for bound in near if bound not in bounds and bound[1:] != (0, ENDLESS))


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

    def serving_cost(self, margin: float, chosen: Sequence[int]) -> Table:
        """Of taking a shape from torch: below zero where that is a safe gain."""
        gain = self.gain[chosen]
        cost: Table = DOUBT_COST * (1 - gain / np.log(margin)).clip(0, 6) - self.weights * gain
        return cost


class Timings(Costs):
    def __init__(self, space: BaseSpace, samples: Sequence[Sample]) -> None:
        device_us, host_us = np.array([[(*one, 0.0)[:2] for one in sample.times_us] for sample in samples]).T
        torch_device_us, torch_host_us = np.array([sample.torch_us for sample in samples]).T
        wall_us, torch_wall_us = loops_us(device_us, host_us, torch_device_us, torch_host_us)
        shapes = [shape_of(sample.shape, space.spec) for sample in samples]
        super().__init__(space, shapes, device_us, wall_us, np.stack([torch_device_us, torch_wall_us]))
        every = np.arange(len(samples))
        self.held_out, self.known = every[HELD_OUT - 1 :: HELD_OUT], every[every % HELD_OUT != HELD_OUT - 1]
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
        costs = (self.module_cost[allowed] + self.serving_cost(settings.margin, allowed).clip(None, 0))[:, self.known]
        firsts = [allowed.index(one) for one in kept or self.best_on_large(allowed)]
        picks = regions.cover(costs, settings.kernels, firsts, settings.ranks)
        return [allowed[pick] for pick in picks]

    def fit(self, chosen: Sequence[int], settings: Settings, rows: Rows, density: int = DENSITY) -> list[FittedRegion]:
        """The tree's choices are each kernel left to modules, and each kernel also served by `use`."""
        table, leaves = self.filled_in(rows, density), []
        left, gains = table.module_cost[chosen], table.gain[chosen]
        served = left + table.serving_cost(settings.margin, chosen) + UNSURE_COST * (gains < np.log(SURE))
        costs = np.concatenate([left, served]).astype(np.float32)
        grown = regions.grow(
            self.space.measures, table.measures, costs, MOST_REGIONS, settings.least_shapes, settings.least_gain
        )
        for bounds, inner in grown:
            totals, timed = costs[:, inner].sum(1), inner[inner < len(rows)]
            totals[len(chosen) :][(gains[:, inner].min(1) < np.log(SURE)) | (len(timed) == 0)] = np.inf
            serves, pick = divmod(int(totals.argmin()), len(chosen))
            leaf = FittedRegion(bounds, chosen[pick])
            if serves:
                near = near_samples(self.space, bounds, table.measures[:, inner], settings.reach)
                leaf = leaf._replace(speedup=round(float(np.exp(gains[pick, timed].mean())), 2), timed=near)
            leaves.append(leaf)
        return leaves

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
        return tuple(
            HeldOutShape(stored(self.shapes[row]), tuple(round(float(time_us), 2) for time_us in times_us))
            for row, pick in zip(self.held_out, picks, strict=True)
            for ours_us in [(self.device_us[pick, row], self.wall_us[pick, row])]
            for times_us in [(*ours_us, self.torch_device_us[row], self.torch_wall_us[row])]
        )


def search(
    timings: Timings, allowed: Sequence[int], kernels: tuple[int, int], seed: int, trials: int, seconds: float | None
) -> Settings:
    """`kernels` is the least and the most that may be chosen. The first trial is the default settings."""

    def settings_of(trial: optuna.trial.BaseTrial) -> Settings:
        return Settings(
            trial.suggest_int("kernels", *kernels),
            tuple(trial.suggest_int(f"rank_{step}", 0, 1) for step in range(kernels[1])),
            trial.suggest_float("margin", 1.15, 1.35),
            trial.suggest_int("least_shapes", 6, 16, log=True),
            trial.suggest_float("least_gain", 0.2, 1, log=True),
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
