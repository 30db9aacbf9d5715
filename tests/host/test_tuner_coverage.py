"""Kernels that are right on the tuned product's output, and wrong in something else that would be shipped."""

from dataclasses import replace

import pytest
import torch

from gemmsmith.artifact.trials import TRIALS, read_trials
from gemmsmith.codegen.build import build_all
from gemmsmith.codegen.render import general_source, kernel_source
from gemmsmith.errors import GemmsmithError
from gemmsmith.ops.matmul.checks import coverage
from gemmsmith.ops.matmul.checks.harness import stored_operands
from gemmsmith.ops.matmul.epilogue import Epilogue
from gemmsmith.ops.matmul.runtime.selector import Kernel, Shape
from gemmsmith.ops.matmul.spec import KernelSpec, Range, general_spec
from gemmsmith.protocol.operator import ranked_configs
from gemmsmith.runtime.compiling import usable_cores
from gemmsmith.targets import probe
from gemmsmith.tuning import tasks, tuner
from gemmsmith.tuning.bench import Bench
from gemmsmith.tuning.rejection import Rejection
from planted import PROBLEM, planted_source, tune_planted

LAYER = replace(PROBLEM, bias=True, activation="gelu")
ROWS, INNER = replace(PROBLEM, dynamic="m"), replace(PROBLEM, dynamic="k")
REASONS = {
    "keeps no sums": (LAYER, "some sums were not written"),
    "keeps sums after the activation": (LAYER, "rows of sums disagree"),
    "writes past the sums": (LAYER, "outside its sums"),
    "hides NaN in the sums": (LAYER, "misplaced on non-finite, sums"),
    "misses one activation": (replace(LAYER, a=(700, 8), b=(8, 900)), "not the activation of their sums"),
    "is lopsided": (replace(PROBLEM, b=PROBLEM.a, transpose_b=True), "not exactly symmetric"),
    "is wrong at four times the size": (ROWS, "at m=384, n=160, k=128"),
    "is wrong at odd sizes": (ROWS, "at m=3, n=160, k=128"),
    "is wrong at the least size": (INNER, "at m=96, n=160, k=1:"),
    "drifts on long sums": (INNER, r"k=\d{4,}: on uniform inputs"),
}


GENERAL_REASONS = {
    "is wrong in a ragged tile": "at m=197, n=263, k=531",
    "ignores padding": "padded rows",
    "drops the bias": "normal, whole layer",
    "drops the activation": "normal, whole layer",
    "skips empty sums": "at k=0",
}


def built(sources, device, folder):
    builds = build_all(list(sources.values()), probe.describe(probe.resolve(device)).arch, folder, usable_cores())
    assert [build.error for build in builds if not build.library] == []
    return {key: build.library for key, build in zip(sources, builds, strict=True)}


@pytest.fixture(scope="module")
def libraries(device, tmp_path_factory):
    out, target, sources = tmp_path_factory.mktemp("planted"), probe.describe(probe.resolve(device)), {}
    for name, (problem, _) in REASONS.items():
        spec = problem.spec("forward")
        config = next(iter(ranked_configs(spec, target, "simt" if device == "cuda" else "cpu")))
        sources[name] = planted_source(name, kernel_source(spec, config, target, ""), out)
    return built(sources, device, out)


@pytest.mark.parametrize("name", REASONS)
def test_the_judge_rejects_it(libraries, device, name):
    problem, reason = REASONS[name]
    with torch.no_grad(), pytest.raises(Rejection, match=reason):  # a Bench turns gradients off
        bench = Bench(device)
        tasks.prepare(bench, problem.spec("forward"), 0)
        for verdict in tasks.judge(bench, libraries[name]).failures:
            raise Rejection("wrong", str(verdict))


@pytest.fixture(scope="module")
def general_libraries(device, tmp_path_factory):
    out = tmp_path_factory.mktemp("general")
    source = general_source(LAYER.spec("forward"), probe.describe(probe.resolve(device)), "")
    source = Kernel(source).laid_out(False, False).source
    return built({name: planted_source(name, source, out) for name in GENERAL_REASONS}, device, out)


@pytest.mark.parametrize("name", GENERAL_REASONS)
def test_a_wrong_general_kernel_is_rejected(general_libraries, device, name):
    spec, builds = general_spec(LAYER.spec("forward")), {(False, False): general_libraries[name]}
    with pytest.raises(Rejection, match=GENERAL_REASONS[name]):
        coverage.check_general(spec, builds, 0, probe.resolve(device))


def test_with_a_wrong_general_kernel_nothing_is_saved_and_no_trial_is_lost(device, tmp_path, monkeypatch):
    name = "is wrong in one layout"
    monkeypatch.setattr(tuner, "general_source", lambda *given: planted_source(name, general_source(*given), tmp_path))
    with pytest.raises(GemmsmithError, match=r"general\.c.* failed its check .* A transposed:"):
        tune_planted(device, ["honest"], tmp_path)
    assert not (tmp_path / "planted").exists()
    assert read_trials(tmp_path / ".planted.partial" / TRIALS)[0].time_us


def test_the_fastest_loses_if_it_is_wrong_at_another_size(device, tmp_path):
    outcome = tune_planted(device, ["is wrong at half the size", "is slow where it is tuned"], tmp_path, ROWS)
    search, final, verdict = outcome.trials["is wrong at half the size"]
    assert search.time_us and final.time_us and verdict.cause == "wrong" and "at m=48," in verdict.detail
    assert outcome.winner == "is slow where it is tuned"


def test_every_size_that_is_timed_is_checked_and_so_are_the_ends():
    where, spec = torch.device("cpu"), ROWS.spec("grad_b")
    smaller, larger = coverage.timed_sizes(spec, "k", where)
    assert (smaller, larger) == ([48, 24, 12, 6, 3, 1], [192, 384])
    sizes = coverage.other_sizes(spec, "k", where)
    assert {*smaller, *larger} < set(sizes) and sizes[-1] > 4000
    assert {size % 2 for size in sizes if size > 96} == {0, 1}
    bounded = coverage.other_sizes(replace(spec, k=Range(40, 300, typical=96)), "k", where)
    assert (bounded[0], bounded[-1]) == (40, 300)


@pytest.mark.parametrize(("dtype", "strides"), [("float32", (6 * 10, 1, 10)), ("bfloat16", (6 * 16, 1, 16))])
def test_padding_is_poisoned_and_keeps_the_alignment_that_a_kernel_needs(dtype, strides):
    spec = KernelSpec.for_any_shape(dtype, "full", Epilogue()).at(Shape(2, 7, 3, 5, transpose_a=True))
    a, _ = stored_operands(spec, torch.device("cpu"), padding=3)
    assert (a.shape, a.stride()) == ((2, 7, 5), strides)
    assert int(a.zero_().as_strided((2 * strides[0],), (1,)).isnan().sum()) == 2 * strides[0] - a.numel()
