"""Which configs are compiled and timed: the cost model's cover of the shapes, and variety, since the model is rough."""

import itertools
from collections.abc import Sequence

import numpy as np

from gemmsmith.library.regions import Table, cover
from gemmsmith.library.shapes import importance, rough_us
from gemmsmith.library.space import space_of
from gemmsmith.protocol.config import Config
from gemmsmith.protocol.operator import BaseSpec, Shape, ranked_configs
from gemmsmith.targets.device import Device

COVER = 8
MOST_VARIANTS = 4
LEAST_SHAPES = 12
NOTICED_US = 10  # a call takes the host about this long, so differences below it matter little
DOUBT = 1.6  # the model may be this far off between one niche and another


def choose_candidates(spec: BaseSpec, device: Device, shapes: Sequence[Shape], most_estimates: int) -> list[Config]:
    """The most needed first, so that any start of the list will do."""
    most = space_of(spec).candidates[device.kind]
    every = sorted(ranked_configs(spec, device), key=lambda config: config.off_defaults)
    largest = sorted(shapes, key=lambda shape: shape.work)[-LEAST_SHAPES // 2 :]
    screen_us = estimates_us(spec, device, every, [*largest, *shapes[:LEAST_SHAPES]])
    on_largest = np.log(screen_us[:, : len(largest)]).mean(1)
    finest = {every[index].outline: every[index] for index in np.log(screen_us).sum(1).argsort(kind="stable")[::-1]}
    configs = list(finest.values())[::-1]

    shapes = shapes[: max(LEAST_SHAPES, most_estimates // len(configs))]
    weights = 1 + importance(shapes, np.array([rough_us(shape, spec, device) for shape in shapes]))
    times_us = estimates_us(spec, device, configs, shapes)
    overall = [configs[index] for index in cover(regrets(times_us) * weights, COVER)]

    queues: list[tuple[float, Config, int]] = []  # what a config gains, and its turn in its niche
    niches = [config.niche(spec) for config in configs]
    for kind in dict.fromkeys(niches):  # each niche covers the shapes that it may win
        own = np.array([one == kind for one in niches])
        rest_us = DOUBT * times_us[~own].min(0, initial=1e12)
        costs = np.log(np.vstack([times_us[own], rest_us])) * weights
        picks = cover(costs, most // 4 + 7, [int(own.sum())])
        gains = -np.diff(np.minimum.accumulate(costs[picks]).sum(1))
        queues += zip(gains, (configs[index] for index in np.flatnonzero(own)[picks[1:]]), itertools.count())
    firsts = [config for _, config, turn in queues if turn == 0]
    others = [config for _, config, _ in sorted(queues, key=lambda one: -one[0])]
    defaults = [config for config in every if not config.off_defaults]

    favourite = every[int(np.flatnonzero(on_largest < on_largest.min() + 0.04)[0])]
    by_time = [every[index] for index in on_largest.argsort(kind="stable")]
    chosen = [favourite, *overall, *firsts, *variants(favourite, by_time, spec), *defaults, *others]
    return list(dict.fromkeys(chosen))[:most]


def variants(favourite: Config, ranked: Sequence[Config], spec: BaseSpec) -> list[Config]:
    """On large products a few percent count, and the model cannot tell a config from those that differ in one knob."""
    found: dict[str, Config] = {}
    for config in (config for config in ranked if config.niche(spec) == favourite.niche(spec)):
        changed = [name for name in config.choices() if getattr(config, name) != getattr(favourite, name)]
        if len(changed) == 1:
            found.setdefault(changed[0], config)
    return list(found.values())[:MOST_VARIANTS]


def estimates_us(spec: BaseSpec, device: Device, configs: Sequence[Config], shapes: Sequence[Shape]) -> Table:
    """By config and shape."""
    return np.array([[config.estimate_us(at.real, device) for config in configs] for at in map(spec.at, shapes)]).T


def regrets(times_us: Table) -> Table:
    """Grows faster than the ratio to the best, since one very slow shape is worse than many slightly slow ones."""
    lag: Table = np.log((times_us + NOTICED_US) / (times_us.min(0) + NOTICED_US))
    return lag + lag * lag
