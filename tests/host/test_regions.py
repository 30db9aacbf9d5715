"""The spread of shapes, and the regions that are fitted to made-up timings or to the cost model."""

import itertools
import json
import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.layers import LAYERS
from gemmsmith.artifact import library as libraries
from gemmsmith.artifact.library import Area, Library, Member, read_library, stored
from gemmsmith.artifact.manifest import MANIFEST, Environment
from gemmsmith.errors import InputError
from gemmsmith.library import fitting, regions, surrogate
from gemmsmith.library.candidates import choose_candidates, estimates_us, switches_on
from gemmsmith.library.earlier import Earlier
from gemmsmith.library.forecast import Forecast
from gemmsmith.library.log import Sample
from gemmsmith.library.request import LibraryRequest
from gemmsmith.library.shapes import timed_shapes
from gemmsmith.library.space import space_of
from gemmsmith.ops.matmul.epilogue import Epilogue
from gemmsmith.ops.matmul.families import FAMILIES
from gemmsmith.ops.matmul.library.other_sizes import covering, other_sizes
from gemmsmith.ops.matmul.library.spread import spread
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.runtime.regions import ENDLESS
from gemmsmith.targets.device import Device, nominal_device
from gemmsmith.tuning.neighbours import read_neighbours

HOPPER, ANY = nominal_device("sm_90a"), LibraryRequest().specs("cuda")[0]
SPACE = space_of(ANY)


def shapes(seed, count):
    return list(itertools.islice(spread(seed), count))


def test_the_spread_is_seeded_and_names_shapes_as_the_selector_does():
    assert shapes(1, 50) == shapes(1, 50) != shapes(2, 50)
    for shape in shapes(0, 300):
        a, b = (
            (
                torch.empty(count, *sizes[::-1], device="meta").mT
                if transposed
                else torch.empty(count, *sizes, device="meta")
            )
            for count, sizes, transposed in (
                (shape.a_count, (shape.m, shape.k), shape.transpose_a),
                (shape.b_count, (shape.k, shape.n), shape.transpose_b),
            )
        )
        a, b = (x.expand(shape.batch, -1, -1) for x in (a, b))
        assert Shape.of(a.shape, a.stride(), b.shape, b.stride()) == shape


def test_the_spread_has_neighbours_of_the_benchmarks_layers_and_none_of_them():
    timed = [shape for _, shape in itertools.islice(timed_shapes(ANY, HOPPER, 0, 5e4), 6000)]
    for wanted in (shape for layer in LAYERS.values() for shape in layer.shapes.values()):
        doublings = [np.abs(np.log2(np.divide(one[:4], wanted[:4]))).max() for one in timed if one[4:] == wanted[4:]]
        assert 0 < min(doublings) <= 1.5, wanted
    assert min(sum(getattr(shape, axis) > 1e6 for shape in timed) for axis in "mk") > 50
    assert 4 * max(shape.elements for shape in timed) <= HOPPER.memory_bytes / 8


def test_alignments_are_those_of_the_stored_rows():
    for shape in shapes(0, 300):
        a_row, b_row = shape.m if shape.transpose_a else shape.k, shape.k if shape.transpose_b else shape.n
        narrow, wide = (a_row, b_row) if shape.m <= shape.n else (b_row, a_row)
        alignments = [max(unit for unit in (1, 2, 4, 8) if row % unit == 0) for row in (narrow, wide, shape.n)]
        assert [shape.narrow_alignment, shape.wide_alignment, shape.result_alignment] == alignments


def test_the_tree_finds_a_corner_that_no_single_split_gains_by():
    measures = np.array(list(itertools.product(range(20), repeat=2))).T
    corner = (measures >= 14).all(0)
    leaves = regions.grow("xy", measures, np.stack([corner, ~corner]).astype(float), 10, 4, 0.3)
    assert len(leaves) == 3 and list(np.flatnonzero(corner)) in [list(leaf.rows) for leaf in leaves]


def made_up(shape, draw):
    """Kernel 0 is for large products, 1 for narrow ones, and 2 for none. Torch wins the rest, and all short sums."""
    torch_us = 4 + shape.work / 25e6 + shape.elements / 6e5
    large = 8 + shape.work / 1e8 + shape.elements / 3e5 * (1 + 2 * (shape.k <= 64))
    narrow = 4 + shape.work / 8e6 + shape.elements / 6e5
    noisy = [(time_us * math.exp(draw.gauss(0, 0.02)), 10.0) for time_us in (torch_us, large, narrow, 3 * large)]
    return Sample(0, stored(shape), 0.0, noisy[0], noisy[1:])


def test_regions_keep_the_gains_and_leave_the_losses_to_torch_on_unseen_shapes():
    draw = random.Random(0)
    seen, unseen = (fitting.Timings(SPACE, [made_up(shape, draw) for shape in shapes(seed, 3000)]) for seed in (0, 1))
    settings = fitting.search(seen, [0, 1, 2], (2, 2), seed=0, trials=2, seconds=None)
    chosen = seen.choose([0, 1, 2], settings)
    leaves, rows = seen.fit(chosen, settings, seen.known, 4), np.arange(3000)
    picks, served = unseen.apply(leaves, rows)
    gains, slow = unseen.gain[picks, rows] * served, unseen.torch_wall_us > 100

    assert sorted(chosen) == [0, 1]
    assert math.exp(gains.min()) > 0.95
    assert gains[slow].mean() > 0.9 * unseen.gain.max(0).clip(0)[slow].mean() > 0.3
    for shape in [*shapes(2, 200), Shape(1, 1, 1, 1), Shape(9, *[2**19] * 3), Shape(1, 1, 1, 2_000_000_000)]:
        assert sum(leaf.area.whole.holds(shape) for leaf in leaves) == 1


def test_one_tie_does_not_leave_all_of_its_region_to_torch():
    timed = [Shape(1, 1000 + 50 * step, 2000, 2000) for step in range(100)]
    samples = [Sample(0, stored(one), 0.0, (400.0, 10.0), [(400.0 if one.m == 1000 else 100.0, 10.0)]) for one in timed]
    timings, rows = fitting.Timings(SPACE, samples), np.arange(len(samples))
    _, served = timings.apply(timings.fit([0], fitting.Settings(), rows), rows)
    assert not served[0] and served[20:].all()


def test_a_held_out_shape_that_loses_is_not_served():
    timed, loser = [Shape(1, 1000 + 50 * step, 2000, 2000) for step in range(100)], 47
    samples = [Sample(0, stored(x), 0.0, (400.0, 10.0), [(500.0 if x is timed[loser] else 100.0, 10.0)]) for x in timed]
    timings, settings = fitting.Timings(SPACE, samples), fitting.Settings()
    blind, final = timings.fit([0], settings, timings.known), timings.final_fit([0], settings)
    assert [timings.apply(leaves, np.array([loser, 95]))[1].tolist() for leaves in (blind, final)] == [
        [True, True],
        [False, True],
    ]


@pytest.mark.parametrize(("host_us", "gain"), [(12.0, 21 / 13), (19.0, 21 / 19), (26.0, 24 / 28)])
def test_a_call_that_the_host_issues_quickly_keeps_its_gain_on_the_device(host_us, gain):
    sample = Sample(0, stored(Shape(1, 250, 1000, 1000)), 0.0, (21.0, 24.0), [(13.0, host_us)])
    assert math.exp(fitting.Timings(SPACE, [sample]).gain.item()) == pytest.approx(gain)


def test_predictions_tell_a_narrow_side_of_768_from_one_of_1536():
    """Packing an operand starts to beat splitting it in every tile between the two, and models have such sizes."""
    timed = [shape for _, shape in itertools.islice(timed_shapes(ANY, HOPPER, 0, 3e4), 800)]
    packing_us = np.array([8 + shape.work / 1e8 + shape.elements / 6e5 for shape in timed])
    splitting_us = packing_us * np.interp([shape.narrow_side for shape in timed], [768, 1536], [0.85, 1.15])
    for side in (768, 1536):
        wanted = [Shape(1, m, side, k) for m in (4096, 16384) for k in (1024, 4096)]
        packed_us, split_us = surrogate.predict(
            SPACE, SPACE.measure(timed), np.stack([packing_us, splitting_us]), SPACE.measure(wanted)
        )
        assert all(split_us < packed_us / 1.05 if side == 768 else packed_us < split_us / 1.05)


def test_the_fastest_kernel_on_large_products_is_kept_however_few_they_are():
    def sample(shape, *times_us):
        return Sample(0, stored(shape), 0.0, (400.0, 10.0), [(time_us, 10.0) for time_us in times_us])

    small = [sample(Shape(1, 100 + i, 3000, 3000), 110.0, 100.0, 101.0) for i in range(50)]
    timings = fitting.Timings(SPACE, [sample(Shape(1, 4096, 4096, 4096), 100.0, 102.0, 103.0), *small])
    for ranks in [(0, 0), (1, 1)]:
        assert 0 in timings.choose([0, 1, 2], fitting.Settings(2, ranks))


def test_a_gain_holds_near_the_timed_shapes_and_grows_only_with_arithmetic():
    def served(timed, shape):
        samples = [Sample(0, stored(one), 0.0, (400.0, 10.0), [(100.0, 10.0)]) for one in timed]
        (leaf,) = fitting.Timings(SPACE, samples).fit([0], fitting.Settings(), np.arange(len(samples)))
        return next(region.speedup for region in leaf.area.regions if region.holds(shape))

    narrow, large = ([Shape(1, m, 1000 * step, 2000) for step in range(1, 9)] for m in (4, 4000))
    assert served(narrow, Shape(1, 5, 9000, 2500)) == served(large, Shape(4, 70_000, 250_000, 9000)) == 4
    for far in (Shape(1, 4, 4000, 9_000_000), Shape(5000, 4, 4000, 2000), Shape(1, 4, 4000, 8)):
        assert served(narrow, far) is None
    assert served(large, Shape(1, 4000, 4000, 8)) is None


@pytest.mark.parametrize("axis", "mk")
@pytest.mark.parametrize(("own_us", "endless"), [(200.0, True), (320.0, False)])
def test_a_clear_win_on_many_rows_holds_for_any_number_of_them(axis, own_us, endless):
    narrow = Shape(1, 64, 64, 64)
    timed = [narrow._replace(**{axis: 100_000 * step}) for step in range(1, 9)]
    samples = [Sample(0, stored(one), 0.0, (400.0, 10.0), [(own_us, 10.0)]) for one in timed]
    (leaf,) = fitting.Timings(SPACE, samples).fit([0], fitting.Settings(), np.arange(len(samples)), 0)
    served = leaf.area.regions[0]
    assert served.speedup and served.holds(timed[0])
    assert served.holds(narrow._replace(**{axis: 10**9})) == endless
    assert not served.holds(timed[0]._replace(n=5000))


@pytest.mark.parametrize(("newcomer_us", "kept"), [(99.5, 0), (95.0, 1)])
def test_a_kernel_of_the_library_before_is_kept_unless_another_is_better(newcomer_us, kept):
    times_us = [(100.0, 10.0), (newcomer_us, 10.0)]
    samples = [Sample(0, stored(Shape(1, 100 + i, 900, 900)), 0.0, (400.0, 10.0), times_us, 0, True) for i in range(9)]
    assert fitting.Timings(SPACE, samples).choose([0, 1], fitting.Settings(1)) == [kept]


def test_a_guessed_time_does_not_hide_what_a_kernel_costs_the_host():
    shape, own = stored(Shape(1, 500, 500, 500)), [(15.0, 30.0), (15.0,)]
    timings = fitting.Timings(SPACE, [Sample(0, shape, 0.0, (25.0, 10.0), [one]) for one in own])
    assert timings.gain[0, 0] == timings.gain[0, 1] < 0


def test_the_forecast_learns_where_the_cost_model_is_wrong():
    """The second candidate is three times as slow as its estimate on narrow products, and the third was never timed."""
    forecast, estimates_us = Forecast(SPACE, 3), np.full(3, 100.0)
    for rows in range(3000, 4000, 104):
        forecast.learn(Shape(1, rows, 8, 1024), estimates_us, np.array([100, 300, np.nan]))
        forecast.learn(Shape(1, rows, 2048, 1024), estimates_us, np.array([100, 100, np.nan]))
    narrow, wide = (forecast.of(Shape(1, 3504, n, 1024), estimates_us) for n in (8, 2048))
    assert narrow.least_us[1] > 250 and wide.least_us[1] < 100
    assert narrow.least_us[2] < 60 < narrow.least_us[0]


def test_the_candidates_are_the_earlier_ones_and_some_of_each_niche_and_switch_and_suit_each_kind_of_shape():
    timed = [shape for _, shape in itertools.islice(timed_shapes(ANY, HOPPER, 0, 1e5), 200)]
    legal = [config for family in FAMILIES.values() for config in family.legal(ANY, HOPPER)]
    configs = choose_candidates(ANY, HOPPER, timed, 0, legal[:2])
    assert configs[:2] == legal[:2] and len(set(configs)) == len(configs) > 30
    assert {config.niche(ANY) for config in configs} == {config.niche(ANY) for config in legal}
    assert set(map(switches_on, configs)) == set(map(switches_on, legal))
    corners = [Shape(1, 500_000, 96, 96, False, True), Shape(1, 96, 96, 500_000, True), Shape(1, 16, 9000, 4096)]
    tried_us, best_us = (estimates_us(ANY, HOPPER, own, corners).min(0) for own in (configs, legal))
    assert all(tried_us < 1.15 * best_us)


def test_without_a_library_the_cost_model_divides_a_modules_other_sizes():
    carried = other_sizes(HOPPER, KernelSpec.of(1, 1, 1, dtype="bfloat16"))

    def config_for(shape):
        return next(one.config for one in carried if any(region.holds(shape) for region in one.regions))

    large, narrow = config_for(Shape(1, 8192, 8192, 8192)), config_for(Shape(1, 4, 4, 65536))
    assert large.family == "wgmma"
    assert narrow != large
    assert other_sizes(nominal_device("cpu"), KernelSpec.of(1, 1, 1)) == ()


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    overlapping, simt = FAMILIES["wgmma"](split_k=0, overlap=1), FAMILIES["simt"](split_k=0)
    entries = [
        Member("a.cu", ANY, "wgmma", overlapping.knobs, [Area({"k": (65, ENDLESS)}, 3.0)]),
        Member("b.cu", ANY, "simt", simt.knobs, [Area({"k": (0, 8)}), Area({"k": (9, 64)})]),
    ]
    h100 = Device("NVIDIA H100", "sm_90a", 132, HOPPER.smem_bytes, 80 << 30)
    (folder := tmp_path / "hopper").mkdir()
    Library("hopper", "", h100, Environment("0", "3"), 0, entries, {"a.cu": "", "b.cu": ""}).write(folder)
    monkeypatch.setattr(libraries, "SHIPPED", tmp_path)
    return folder


def test_a_module_takes_the_shipped_regions_and_the_nearest_config_that_its_epilogue_allows(shipped):
    for activation, overlap in ((None, 1), ("gelu", 0)):
        spec = KernelSpec.for_any_shape("float32", "full", Epilogue(True, activation))
        wgmma, simt = covering.__wrapped__(HOPPER, spec, "any")
        assert wgmma.config == FAMILIES["wgmma"](split_k=0, overlap=overlap)
        assert [region.bounds for region in wgmma.regions + simt.regions] == [(("k", 65, ENDLESS),), ()]


def test_a_search_starts_from_its_destination_or_else_from_a_shipped_library_that_fits(shipped, tmp_path):
    library, own = read_library(shipped), tmp_path / "own" / "any"
    earlier = Earlier(own, ANY, library.device)
    assert earlier.choose(Shape(1, 9, 9, 99)) == (FAMILIES["wgmma"](split_k=0, overlap=1), True)
    assert earlier.choose(Shape(1, 9, 9, 9)) == (FAMILIES["simt"](split_k=0), False)
    assert not Earlier(own, ANY, replace(library.device, units=114)).configs
    assert not Earlier(own, LibraryRequest("bfloat16").specs("cuda")[0], library.device).configs

    own.mkdir(parents=True)
    outdated = replace(library.entries[0], knobs={"block_m": 7})
    replace(library, entries=[outdated, library.entries[1]]).write(own)
    assert list(Earlier(own, ANY, library.device).configs) == ["b"]
    (own / MANIFEST).write_text("{")
    assert Earlier(own, ANY, library.device).library == library


def test_gpus_of_one_architecture_and_size_share_a_library_and_it_is_no_neighbour(shipped):
    library = read_library(shipped)
    assert library.fits(Device("NVIDIA H200", "sm_90a", 132, HOPPER.smem_bytes, 141 << 30))
    assert not library.fits(Device("NVIDIA H100 PCIe", "sm_90a", 114, HOPPER.smem_bytes, 80 << 30))
    assert read_neighbours(shipped.with_name("other"), library.device) == []


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content["entries"][0]["regions"][0]["bounds"].update(count=[0, 1]), "bounded by 'count'"),
        (lambda content: content["sources"].update({"../a.cu": ""}), "cannot list '../a.cu'"),
        (lambda content: content["sources"].pop("b.cu"), "must list 'b.cu'"),
        (lambda content: content.update(format=99), "has format 99"),
    ],
)
def test_a_damaged_manifest_names_its_fault(shipped, damage, cause):
    content = json.loads((shipped / MANIFEST).read_text())
    damage(content)
    (shipped / MANIFEST).write_text(json.dumps(content))
    with pytest.raises(InputError, match=cause):
        read_library(shipped)
