import math
import random
import statistics
from types import SimpleNamespace

import pytest
import torch
from report_support import accuracy, steady

from gemmsmith.artifact.measurement import Accuracy, Ceilings, Speed
from gemmsmith.targets import timing
from gemmsmith.tuning.speed import speed_of


def from_rounds(ours, torchs):
    bursts = ([[time_us] * 4 for time_us in side] for side in (ours, torchs))
    return Speed(*bursts, statistics.median(ours), statistics.median(torchs))


@pytest.mark.parametrize(
    ("ratio", "verdict"),
    [(0.5, "slower"), (0.96, "slower"), (0.97, "tie"), (1, "tie"), (1.03, "tie"), (1.04, "faster"), (3.5, "faster")],
)
def test_within_three_percent_is_a_tie(ratio, verdict):
    speed = steady(ratio)
    assert speed.verdict == verdict
    assert speed.interval == pytest.approx((ratio, ratio))


def test_a_lead_that_the_noise_could_explain_is_a_tie():
    speed = from_rounds([100] * 6, [80, 90, 115, 125, 140, 150])
    assert speed.ratio == pytest.approx(1.2)
    assert speed.interval[0] < 1 < speed.interval[1]
    assert speed.verdict == "tie"


def test_drift_that_both_sides_share_does_not_widen_the_interval():
    clocks = [100, 130, 160, 190, 220, 250]
    speed = from_rounds(clocks, [1.1 * time_us for time_us in clocks])
    assert speed.interval == pytest.approx((1.1, 1.1))
    assert speed.verdict == "faster"


def test_one_stall_moves_neither_time_nor_verdict():
    speed = from_rounds([100] * 11 + [90000], [200] * 12)
    assert (speed.time_us, speed.verdict, speed.unsteady) == (100, "faster", False)


def test_the_interval_covers_the_true_ratio_and_is_the_same_every_time():
    draw, covered = random.Random(0), 0
    for _ in range(60):
        rounds = [[time_us * draw.lognormvariate(0, 0.05) for _ in range(12)] for time_us in (100, 150)]
        low, high = from_rounds(*rounds).interval
        covered += low <= 1.5 <= high
        assert high / low < 1.25
    assert covered >= 54
    assert from_rounds(*rounds).interval == (low, high)


def test_a_wide_spread_is_unsteady():
    assert from_rounds([100, 150] * 3, [100] * 6).unsteady
    assert not from_rounds([100, 104] * 3, [100] * 6).unsteady


def on_a_scripted_clock(monkeypatch, seed, handicap):
    """torch.matmul beside itself. Its calls pass time on a machine that warms up, jitters and now and then stalls."""
    draw, a, clock = random.Random(seed), torch.ones(4, 4), SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def call(factor):
        torch.matmul(a, a)
        warmth, stall = 1 + math.exp(-clock.now / 0.1), 5 if draw.random() < 0.03 else 1
        clock.now += 1e-3 * factor * warmth * stall * draw.lognormvariate(0, 0.03)

    return speed_of(lambda: call(handicap), lambda: call(1), torch.device("cpu"))


@pytest.mark.parametrize("seed", range(8))
def test_torch_against_itself_is_a_tie(monkeypatch, seed):
    assert on_a_scripted_clock(monkeypatch, seed, 1).verdict == "tie"


@pytest.mark.parametrize(("handicap", "verdict"), [(1.15, "slower"), (0.85, "faster")])
def test_the_same_clock_shows_a_real_difference(monkeypatch, handicap, verdict):
    assert on_a_scripted_clock(monkeypatch, 0, handicap).verdict == verdict


def beside_a_neighbour(monkeypatch, busy_from_s, busy_until_s):
    """Two equal rivals. While a neighbour is busy, torch's calls take up to 200 times as long."""
    draw, clock = random.Random(0), SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def call(slowest):
        clock.now += 1e-3 * (draw.uniform(1, slowest) if busy_from_s < clock.now < busy_until_s else 1)

    return speed_of(lambda: call(1), lambda: call(200), torch.device("cpu"))


@pytest.mark.parametrize("busy_s", [(0, 5), (0.6, 1.5)], ids=["bursts", "loop"])
def test_an_unsteady_timing_is_taken_again(monkeypatch, busy_s):
    speed = beside_a_neighbour(monkeypatch, *busy_s)
    assert (speed.label, speed.ratio, speed.sustained_ratio) == ("tie", 1, 1)


@pytest.mark.parametrize("busy_from_s", [0, 0.5], ids=["bursts", "loop"])
def test_one_that_stays_unsteady_is_no_win(monkeypatch, busy_from_s):
    speed = beside_a_neighbour(monkeypatch, busy_from_s, math.inf)
    assert speed.sustained_ratio > 20
    assert (speed.label, speed.objection) == ("unsteady", "its timings were unsteady")


@pytest.mark.parametrize(
    ("ours", "torchs"),
    [([], []), ([[1]], [[1], [1]]), ([[]], [[1]]), ([[0]], [[1]]), ([[1]], [[-1]]), ([[1e-300]], [[1e300]])],
)
def test_impossible_timings_are_refused(ours, torchs):
    with pytest.raises(ValueError, match="timings must be positive"):
        Speed(ours, torchs, 1.0, 1.0)


def test_empty_records_are_refused():
    with pytest.raises(ValueError, match="ceilings"):
        Ceilings(100.0, 0.0, None)
    with pytest.raises(ValueError, match="verdict"):
        Accuracy([], "0")


def test_a_failure_names_its_inputs_and_both_errors():
    (failure,) = accuracy(passed=False).failures
    assert all(part in str(failure) for part in ("wide entries", "1.1e-07", "3.3e-07"))
