"""The search, on timings that were recorded on a GPU."""

import functools
import random
from statistics import mean

import optuna
import pytest

from benchmarks.landscape import DATA, PROBLEMS, read_landscape
from benchmarks.replay import SEEDS, TRIALS, Replay
from support import ROOT


@functools.cache
def lags(name):
    """By seed: the search's, and random search's."""
    replay = Replay(read_landscape(ROOT / DATA / f"{name}.json"))
    return replay.lags(replay.searched), replay.lags(replay.at_random)


@pytest.mark.parametrize("name", PROBLEMS)
def test_every_seed_ends_within_two_percent_of_the_best_config(name):
    assert max(lags(name)[0]) <= 0.02


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_search_is_ahead_of_random_search(name):
    searched, at_random = lags(name)
    assert mean(searched) < mean(at_random)


def later_rank(replay):
    """Of the configs that Optuna asks for after the seeds: 0 for the fastest, and 1 for the slowest or a failure.

    All estimates are equal and in a random order, so that only the timings can guide it.
    """
    fastest, configs, ranks = sorted(replay.times_us, key=replay.times_us.get), sorted(replay.estimates, key=str), []
    for seed in SEEDS:
        replay.estimates = dict.fromkeys(random.Random(seed).sample(configs, len(configs)), 1.0)
        later = replay.searched(seed, batch=4)[TRIALS // 2 :]
        ranks += [fastest.index(config) / len(fastest) if config in fastest else 1 for config in later]
    return mean(ranks)


@pytest.mark.parametrize("name", PROBLEMS)
def test_optuna_learns_from_the_timings(name, monkeypatch):
    """The tests above would pass on the cost model alone."""
    replay = Replay(read_landscape(ROOT / DATA / f"{name}.json"))
    learning = later_rank(replay)
    monkeypatch.setattr(optuna.samplers, "TPESampler", lambda seed, **_: optuna.samplers.RandomSampler(seed))
    assert learning < 0.9 * later_rank(replay)
