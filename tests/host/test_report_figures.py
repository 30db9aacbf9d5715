"""The arithmetic behind the page's pictures."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gemmsmith.artifact.manifest import Winner
from gemmsmith.artifact.measurement import Ceilings
from gemmsmith.artifact.trials import Trial
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.reports import figures
from gemmsmith.reports.history import history
from gemmsmith.reports.plots import log_ticks
from gemmsmith.reports.roofline import roofline, torch_roofline

CEILINGS = Ceilings(3000.0, 50.0, 750.0)
SQUARE = KernelSpec.of(4096, 4096, 4096)
WINNER = Winner("simt", {"block_m": 64, "unroll": 1, "raster": 8}, 0, 0)


def trial(time_us, family="simt", stage="search", cause=None, **knobs):
    return Trial("context", "forward", stage, family, WINNER.knobs | knobs, 1.0, time_us, cause)


@pytest.mark.parametrize(
    ("kind", "on_tensor_cores", "ours", "torchs"),
    [
        ({}, True, 250, 50),
        ({}, False, 50, 50),
        ({"precision": "tf32"}, True, 750, 750),
        ({"dtype": "bfloat16"}, True, 750, 750),
        ({"dtype": "float16"}, False, 50, 750),
    ],
)
def test_the_roof_follows_the_unit_and_its_passes(kind, on_tensor_cores, ours, torchs):
    spec = KernelSpec.of(4096, 4096, 4096, **kind)
    assert roofline(spec, on_tensor_cores, CEILINGS).roof_tflops == ours
    assert torch_roofline(spec, CEILINGS).roof_tflops == torchs


def test_a_thin_product_is_bound_by_memory_and_may_pass_the_roof():
    spec = KernelSpec.of(1, 4096, 4096)
    roof, copy_us = roofline(spec, False, CEILINGS), spec.traffic_bytes / 3e6
    assert roof.bound == "memory"
    assert (roof.share(2 * copy_us), roof.share(copy_us / 2)) == pytest.approx((0.5, 2))


def test_the_knob_that_sets_the_time_comes_first():
    grid = itertools.product((32, 64), (1, 2, 4))
    trials = [trial(6400 / block_m + unroll, block_m=block_m, unroll=unroll) for block_m, unroll in grid]
    block_m, unroll = history(trials, "forward", WINNER).effects  # raster was never varied
    assert (block_m.knob, unroll.knob) == ("block_m", "unroll")
    assert block_m.share > 0.99 and unroll.share == 0
    assert block_m.settings == [(32, 3, pytest.approx(201 / 101 - 1), False), (64, 3, 0, True)]


def test_other_families_do_not_weigh_on_the_winners_knobs():
    trials = [trial(100), trial(100, unroll=2), trial(500, "mma", block_m=32), trial(500, "mma", block_m=16)]
    effects = history(trials, "forward", WINNER).effects
    assert [(effect.knob, effect.share) for effect in effects] == [("family", 1), ("unroll", 0)]


def test_a_finalist_that_was_wrong_never_counts_as_the_best():
    trials = [trial(120, unroll=4), trial(None, cause="compile", unroll=8), trial(50, unroll=2), trial(100)]
    trials += [trial(51, stage="final", unroll=2), trial(101, stage="final")]
    trials += [trial(None, stage="final", cause="wrong", unroll=2), replace(trial(1), role="grad_a")]
    found = history(trials, "forward", WINNER)
    assert (found.tried, found.best_so_far_us, found.failed_numbers) == (4, [120, 100], [2, 3])
    assert [point.time_us for point in found.finalists] == [101]
    assert list(found.failures) == ["compile", "wrong"]


def test_a_config_that_worked_when_tried_again_counts():
    found = history([trial(None, cause="memory"), trial(100)], "forward", WINNER)
    assert (found.best_so_far_us, found.failed_numbers) == ([100], [1])


@given(st.floats(1e-4, 1e8), st.floats(1.01, 1e9))
def test_every_axis_gets_a_few_ticks(low, spread):
    ticks = log_ticks(low, low * spread)
    assert 2 <= len(ticks) <= 7 and all(low <= tick <= low * spread for tick in ticks)


def test_numbers_are_spelled_for_reading():
    assert list(map(figures.significant, (0.09953, 49.14, 2900.4))) == ["0.0995", "49.1", "2,900"]
    assert list(map(figures.size, (0, 232448, 3 << 19))) == ["0 B", "227 KiB", "1.5 MiB"]
    assert list(map(figures.error, (0, 2.04e-7, 1e30))) == ["0", "2.0e-7", "not finite"]
    assert list(map(figures.ratio, (3.456, 0.0041))) == ["3.46×", "0.0041×"]
