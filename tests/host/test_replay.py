"""The search, on timings that were recorded on a GPU."""

import functools
from statistics import mean

import pytest

from benchmarks.landscape import DATA, PROBLEMS, read_landscape
from benchmarks.replay import Replay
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
