"""Which configs are compiled and timed: the cost model's cover of the shapes, and variety, since the model is rough."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from gemmsmith.library.regions import Table, cover
from gemmsmith.library.shapes import importance, rough_us
from gemmsmith.library.space import space_of
from gemmsmith.protocol.config import Config
from gemmsmith.protocol.operator import BaseSpec, Shape, ranked_configs
from gemmsmith.targets.device import Device

COVER = 8
MOST_VARIANTS = 4
LEAST_SHAPES, SHAPES_OF_A_KIND = 12, 6
NOTICED_US = 10  # a call takes the host about this long, so differences below it matter little
TIE = 0.02  # a config that is tried already stands for one that the model puts no further ahead
DOUBT = 1.6  # the model may be this far off between one niche and another


def choose_candidates(
    spec: BaseSpec, device: Device, shapes: Sequence[Shape], most_estimates: int, earlier: Sequence[Config] = ()
) -> list[Config]:
    """The most needed first, so that any start of the list will do. It starts with `earlier`."""
    space = space_of(spec)
    every = sorted(filter(space.worth_trying, ranked_configs(spec, device)), key=lambda config: config.off_defaults)
    largest = sorted(shapes, key=lambda shape: shape.work)[-LEAST_SHAPES // 2 :]
    screen_us = estimates_us(spec, device, every, [*largest, *shapes[:LEAST_SHAPES]])
    on_largest = np.log(screen_us[:, : len(largest)]).mean(1)
    alike: dict[Hashable, list[Config]] = {}  # those that differ only in their fine knobs, the best overall first
    for config in (every[index] for index in np.log(screen_us).sum(1).argsort(kind="stable")):
        alike.setdefault((config.outline, switches_on(config)), []).append(config)
    configs = [own[0] for own in alike.values()]

    kinds: dict[Hashable, list[Shape]] = {}
    for shape in (shape for shape in shapes if rough_us(shape, spec, device) >= NOTICED_US):
        kinds.setdefault(space.kind(shape), []).append(shape)
    typical = (shape for own in kinds.values() for shape in own[:SHAPES_OF_A_KIND])
    shapes = list(dict.fromkeys([*shapes[: max(LEAST_SHAPES, most_estimates // len(configs))], *typical]))
    weights = 1 + importance(shapes, np.array([rough_us(shape, spec, device) for shape in shapes]))
    times_us = estimates_us(spec, device, configs, shapes)
    overall = [configs[index] for index in cover(regrets(times_us) * weights, COVER)]

    def specialists(members: Sequence[bool], count: int) -> list[tuple[float, Config]]:
        """Those of a group that cover the shapes which it may win, each with what it adds."""
        own = np.flatnonzero(members)
        rest_us = DOUBT * np.delete(times_us, own, 0).min(0, initial=1e12)
        costs = np.log(np.vstack([times_us[own], rest_us])) * weights
        picks = cover(costs, count + 1, [len(own)])
        gains = -np.diff(np.minimum.accumulate(costs[picks]).sum(1))
        return list(zip(gains, (configs[index] for index in own[picks[1:]]), strict=True))

    most, switches = space.candidates[device.kind], list(map(switches_on, configs))
    by_switches = [specialists([one == setting for one in switches], 1)[0] for setting in dict.fromkeys(switches)]
    niches = [config.niche(spec) for config in configs]
    queues = [specialists([one == niche for one in niches], most // 4 + 6) for niche in dict.fromkeys(niches)]
    firsts, others = by_gain(queue[0] for queue in queues), by_gain(one for queue in queues for one in queue)
    defaults = [config for config in every if not config.off_defaults]

    favourite = every[int(np.flatnonzero(on_largest < on_largest.min() + 0.04)[0])]
    by_time = [every[index] for index in on_largest.argsort(kind="stable")]
    needed = [*earlier, favourite, *overall, *by_gain(by_switches), *variants(favourite, by_time, spec)]
    for own in sorted(kinds.values(), key=len, reverse=True):
        few = own[:SHAPES_OF_A_KIND]
        rough = configs[regrets(times_us[:, list(map(shapes.index, few))]).sum(1).argmin()]
        rivals = [*needed, *alike[rough.outline, switches_on(rough)]]
        lag = regrets(estimates_us(spec, device, rivals, few)).mean(1)
        if lag[: len(needed)].min() > lag.min() + TIE:
            needed.append(rivals[lag.argmin()])
    return list(dict.fromkeys([*needed, *firsts, *defaults, *others]))[:most]


def switches_on(config: Config) -> tuple[str, ...]:
    """After its family."""
    return config.family, *(name for name, ends in config.choices().items() if ends == (0, 1) and getattr(config, name))


def by_gain(configs: Iterable[tuple[float, Config]]) -> list[Config]:
    return [config for _, config in sorted(configs, key=lambda one: -one[0])]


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
