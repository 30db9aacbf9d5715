"""The search, on made-up timings."""

import pytest

from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.operator import ranked_configs
from gemmsmith.targets.device import nominal_device
from gemmsmith.tuning.search import Search


@pytest.fixture(scope="module")
def estimates():
    return ranked_configs(KernelSpec.of(1536, 1536, 1536), nominal_device("sm_90a"))


def explore(estimates, trials, time_us, seed=0, known=()):
    search, tried = Search(estimates, trials, seed), list(known)
    for config in known:
        search.tell(config, time_us(config))
    while len(tried) < trials and (batch := search.ask(min(4, trials - len(tried)))):
        for config in batch:
            search.tell(config, time_us(config))
        tried += batch
    return tried


def test_starts_from_the_cost_models_best_and_tries_every_family(estimates):
    tried = explore(estimates, 32, estimates.get)
    assert estimates[tried[0]] == min(estimates.values())
    assert {config.family for config in tried} == {config.family for config in estimates}


@pytest.mark.parametrize(
    "time_us", [lambda config: 1.0 + config.off_defaults, lambda config: None], ids=["ok", "failing"]
)
def test_tries_only_legal_configs_and_none_twice_even_after_resuming(estimates, time_us):
    tried = explore(estimates, 24, time_us, known=explore(estimates, 14, time_us))
    assert len(set(tried) & set(estimates)) == 24


def test_a_small_space_is_exhausted(estimates):
    few = dict(list(estimates.items())[:7])
    assert sorted(map(str, explore(few, 12, few.get))) == sorted(map(str, few))


def test_a_seed_fixes_the_order(estimates):
    assert explore(estimates, 16, estimates.get, seed=3) == explore(estimates, 16, estimates.get, seed=3)


def test_timings_overrule_the_cost_model(estimates):
    assert next(iter(estimates)).family != "simt"
    tried = explore(estimates, 32, lambda config: 1.0 if config.family == "simt" else 9.0)
    assert {config.family for config in tried[-8:]} == {"simt"}


def test_hints_follow_the_cost_models_pick_and_are_not_repeated_after_resuming(estimates):
    first, *_, one, other = estimates
    assert Search(estimates, 3, 0, [one, other]).ask(3) == [first, one, other]
    resumed = Search(estimates, 32, 0, [one, other])
    resumed.tell(one, 1.0)
    assert resumed.ask(2) == [first, other]


def test_a_family_that_always_fails_is_left(estimates):
    favourite = next(iter(estimates)).family
    tried = explore(estimates, 32, lambda config: None if config.family == favourite else estimates[config])
    assert sum(config.family == favourite for config in tried[-12:]) <= 3


def test_optuna_is_told_the_real_knobs_and_times(estimates):
    search = Search(estimates, 4, 0)
    tried = search.ask(8) + search.ask(4)
    for config in tried:
        search.tell(config, estimates[config])
    told = [(trial.params, trial.value) for trial in search.study.trials if trial.value]
    assert told == [
        ({"family": one.family} | {f"{one.family}.{knob}": value for knob, value in one.knobs.items()}, estimates[one])
        for one in tried
    ]


def test_a_knob_that_the_cost_model_misjudges_is_learnt(estimates):
    def time_us(config):
        return estimates[config] * (0.5 if config.knobs.get("raster") == 16 else 1)

    late = [config for seed in range(3) for config in explore(estimates, 48, time_us, seed)[-16:]]
    unaided = [config for seed in range(3) for config in explore(estimates, 48, estimates.get, seed)[-16:]]
    favoured = [sum(config.knobs.get("raster") == 16 for config in tried) for tried in (late, unaided)]
    assert favoured[0] > 1.5 * favoured[1] + 3
