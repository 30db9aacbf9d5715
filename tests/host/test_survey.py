"""Recording and replaying a landscape, on made-up timings."""

import math
import random
from collections import Counter
from pathlib import Path

import pytest

from benchmarks import survey
from benchmarks.landscape import Landscape, Point, read_landscape
from benchmarks.replay import TRIALS, Replay
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.operator import ranked_configs
from gemmsmith.targets.device import nominal_device
from gemmsmith.tuning import tasks
from gemmsmith.tuning.rejection import Rejection

SPEC, DEVICE = KernelSpec.of(4096, 4096, 768, dtype="bfloat16"), nominal_device("sm_90a")
BROKEN = 5


class DriftingWorker:
    """The config at place p takes 100 + p microseconds, times a factor of up to 1.2 that changes with every call."""

    def __init__(self):
        self.random = random.Random(0)

    def require(self, task, *arguments):
        return (DEVICE, None) if task is tasks.describe else 1.0

    def call(self, task, subject, *arguments, limit_s):
        if subject == Path(str(BROKEN)):
            raise Rejection("crash", "")
        drift = self.random.uniform(1, 1.2)
        if task is survey.short_race:
            return [(100 + int(path.name)) * drift * self.random.gauss(1, 0.002) for path in subject]
        return (100 + int(subject.name)) * drift


@pytest.fixture(scope="module")
def estimates():
    return ranked_configs(SPEC, DEVICE)


@pytest.fixture(scope="module")
def landscape(estimates):
    points = [Point(config.family, config.knobs, us) for config, us in survey.space(estimates, 60).items()]
    libraries = {place: Path(str(place)) for place in range(len(points))}
    return survey.measure(DriftingWorker(), Landscape(DEVICE, SPEC, points), libraries, 0)


def test_the_space_holds_every_family_and_many_outlines(estimates):
    space = survey.space(estimates)
    assert len(space) == survey.SIZE
    assert next(iter(space)) == next(iter(estimates))
    assert {config.family for config in space} == {config.family for config in estimates}
    assert len(Counter(config.outline for config in space)) > 10


def test_drift_is_taken_out_and_the_file_keeps_everything(landscape, tmp_path):
    scales = {place: point.time_us / (100 + place) for place, point in enumerate(landscape.points) if point.time_us}
    assert set(range(60)) - set(scales) == {BROKEN}
    assert max(scales.values()) / min(scales.values()) < 1.015
    landscape.write(tmp_path / "landscape.json")
    assert read_landscape(tmp_path / "landscape.json") == landscape


def test_a_replay_spends_the_budget_and_is_scored_on_precise_times(landscape):
    replay, configs = Replay(landscape), [point.config for point in landscape.points]
    assert len(set(replay.searched(0))) == TRIALS
    assert replay.lag([configs[BROKEN], configs[10], configs[30]], 0) == pytest.approx(0.1, abs=0.01)
    assert replay.lag([configs[BROKEN]], 0) == math.inf
