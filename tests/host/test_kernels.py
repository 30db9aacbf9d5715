"""Random sizes, layouts, dtypes and legal configs keep the whole accuracy contract, in every family."""

from dataclasses import replace

import pytest
import torch

from cases import MIXED, Case, build_cases, described, direct_case, in_other_formats, random_case, wgmma_case
from gemmsmith.ops.matmul.checks import inputs
from gemmsmith.ops.matmul.checks.harness import Harness
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.operator import ranked_configs

GPU_CASES = {"wgmma": 20, "direct": 12, "mma": 10, "simt": 5, "gemv": 10}
EVERY_FAMILY = [("cpu", "cpu"), *(("cuda", family) for family in GPU_CASES)]


def failures(case, library, where):
    """A run-time size is also tried at two others."""
    spec = case.spec
    sizes = [{axis: size} for axis in spec.ranges for size in (1, 2 * getattr(spec.shape, axis) + 1)]
    for other in sizes:
        Harness(spec.at(spec.shape._replace(**other)), 1, where).check(library)
    accuracy = Harness(spec, 1, where).judge(library)
    assert len(accuracy.verdicts) >= (22 if set(spec.formats) == {"float32"} else 14)
    return [f"{spec!r} with {case.config}: {verdict}" for verdict in accuracy.failures]


def all_failures(cases, where, folder):
    return [line for pair in zip(cases, build_cases(cases, folder), strict=True) for line in failures(*pair, where)]


@pytest.mark.parametrize(("target", "family"), EVERY_FAMILY)
def test_random_cases(target, family, tmp_path):
    where, device = described(target, family)
    if family == "cpu":
        cases = [random_case(family, seed, device, 150, (20, 200, 1500)) for seed in range(8)]
    else:
        cases = [random_case(family, seed, device) for seed in range(GPU_CASES[family])]
    assert all_failures(cases, where, tmp_path) == []


@pytest.mark.parametrize(("target", "family"), EVERY_FAMILY[1:])
def test_one_ragged_layer(target, family, tmp_path):
    """The smoke tier's share of this file."""
    where, device = described(target, family)
    spec = KernelSpec.of(3 if family == "gemv" else 300, 260, 1100, bias=True, activation="gelu")
    assert all_failures([Case(spec, next(iter(ranked_configs(spec, device, family))), device)], where, tmp_path) == []


@pytest.mark.parametrize(("target", "family"), [pair for pair in EVERY_FAMILY[1:] if "direct" not in pair])
def test_random_cases_in_mixed_and_complex_formats(target, family, tmp_path):
    where, device = described(target, family)
    cases = [random_case(family, seed, device, 500, (100, 600, 3000), in_other_formats) for seed in range(len(MIXED))]
    assert all_failures(cases, where, tmp_path) == []


@pytest.mark.parametrize("target", ["cuda"])
def test_operands_split_in_stages_or_packed_meanwhile(target, tmp_path):
    where, device = described(target, "wgmma")
    of, stages, meanwhile = KernelSpec.of, {"stage_split": 1, "stages": 5}, {"pack_meanwhile": 1, "raster": 1}
    cases = [
        wgmma_case(of(260, 132, 9000, batch=3, shared_b=True), device, **stages, split_k=11, promote_every=4),
        wgmma_case(of(132, 201, 40, 90, True, True, bias=True, activation="gelu"), device, **stages, block_n=96),
        wgmma_case(of(100, 60, 700, dynamic="m"), device, **stages, block_m=64, block_n=32, cluster=1),
        wgmma_case(of(3001, 1030, 301, batch=3, transpose_b=True), device, **meanwhile),
        wgmma_case(of(9000, 700, 130, dynamic="m", bias=True), device, **meanwhile),
        wgmma_case(of(300, 30001, 260, transpose_b=True, dtype_b="bfloat16"), device, pack_meanwhile=1),
    ]
    assert all_failures(cases, where, tmp_path) == []


@pytest.mark.parametrize("target", ["cuda"])
def test_the_last_wave_cut_along_k(target, tmp_path):
    where, device = described(target, "wgmma")
    of, split_b = KernelSpec.of, {"register_split": 1, "swap_ab": 1, "block_m": 64, "block_n": 64}
    cramped = replace(device, memory_bytes=640 << 20)
    cases = [
        wgmma_case(of(1700, 1790, 2500, bias=True, activation="gelu"), device, stream_k=1, promote_every=4),
        wgmma_case(of(1500, 1100, 4001, dynamic="k"), device, stream_k=1),  # several rests a block
        wgmma_case(of(260, 132, 9000, batch=3, shared_b=True), device, stream_k=1, register_split=1, cluster=1),
        wgmma_case(of(300, 500, 2100, transpose_b=True), device, stream_k=1, **split_b),
        wgmma_case(of(9000, 700, 1300), device, stream_k=1, pack_meanwhile=1, raster=1),
        wgmma_case(of(700, 700, 5000, precision="tf32"), device, stream_k=1, promote_every=16, block_n=256, stages=4),
        wgmma_case(of(300, 260, 2000, dtype="complex64"), device, stream_k=1),
        wgmma_case(of(2900, 900, 3000), cramped, stream_k=1),  # slabs, of which the last is smaller
    ]
    assert all_failures(cases, where, tmp_path) == []


@pytest.mark.parametrize("target", ["cuda"])
def test_thin_products_whose_tiles_start_at_different_k_blocks(target, tmp_path):
    where, device = described(target, "wgmma")
    of, thin = KernelSpec.of, {"register_split": 1, "block_n": 32, "cluster": 1}
    cases = [
        wgmma_case(of(20_000, 24, 1108, bias=True), device, **thin, promote_every=4),
        wgmma_case(of(17, 3000, 4100, transpose_b=True), device, **thin, swap_ab=1, stream_k=1),
        wgmma_case(of(700, 31, 9004, batch=3, shared_b=True), device, **thin, split_k=11, promote_every=2),
        wgmma_case(of(1500, 120, 1300), device, register_split=1),
    ]
    assert all(case.config.staggers(case.spec) for case in cases)
    assert all_failures(cases, where, tmp_path) == []


@pytest.mark.parametrize(("target", "family"), [("cpu", "cpu"), ("cuda", "wgmma"), ("cuda", "direct")])
def test_the_shortest_k_of_each_promotion_interval_and_a_single_output(target, family, tmp_path):
    where, device = described(target, family)
    side = 96 if target == "cpu" else 1024
    specs = [*(KernelSpec.of(side, side, k) for k in (1, 32, 256, 1024)), KernelSpec.of(1, 1, 5000)]
    cases = [Case(spec, next(iter(ranked_configs(spec, device, family))), device) for spec in specs]
    assert all_failures(cases, where, tmp_path) == []


@pytest.mark.parametrize("target", ["cuda"])
def test_operands_split_in_registers_and_overlapped_stores_when_a_block_has_several_tiles(target, tmp_path):
    where, device = described(target, "wgmma")
    of, layer = KernelSpec.of, {"bias": True, "activation": "gelu"}
    split_a, split_b = {"register_split": 1}, {"register_split": 1, "swap_ab": 1}
    cases = [
        wgmma_case(of(1500, 2003, 1100, dynamic="m", **layer), device, **split_a, promote_every=4),
        wgmma_case(of(1500, 2004, 1101, transpose_a=True, dynamic="k"), device, **split_a, block_n=64, cluster=1),
        wgmma_case(of(1501, 2004, 1100, dynamic="m", **layer), device, **split_b, promote_every=4),
        wgmma_case(of(1500, 2003, 1100, transpose_b=True), device, **split_b, block_m=64, block_n=96),
        wgmma_case(of(260, 132, 9000, batch=3, shared_b=True), device, **split_b, split_k=11, promote_every=2),
        wgmma_case(of(1500, 2003, 1100, bias=True), device, overlap=1, promote_every=4),
        wgmma_case(of(20_000, 40, 64, dynamic="m"), device, **split_a, block_n=64),  # B's one block clears no marks
        wgmma_case(of(1500, 2004, 30), device, overlap=1, block_n=96),
        wgmma_case(of(1500, 4008, 1100, dtype="bfloat16", bias=True), device, overlap=1, block_n=256, stages=4),
        wgmma_case(of(1500, 4007, 200, dtype="bfloat16", bias=True), device, block_n=256, stages=4),  # shifted rows
        wgmma_case(of(301, 1026, 72, batch=3, dtype="float16"), device),
        wgmma_case(of(700, 1000, 72, batch=5, dtype="float16"), device, overlap=1, block_n=192, stages=4),
    ]
    assert all_failures(cases, where, tmp_path) == []


@pytest.mark.parametrize("target", ["cuda"])
def test_blocks_that_share_k_in_a_cluster(target, tmp_path):
    where, device = described(target, "direct")
    of = KernelSpec.of
    cases = [
        direct_case(of(260, 1000, 1030, transpose_b=True, bias=True, activation="gelu"), device, cluster=6),
        direct_case(of(131, 203, 1701, transpose_a=True, dynamic="k"), device, cluster=8, block_n=96, promote_every=4),
        direct_case(of(3, 70, 700, batch=3, shared_b=True), device, cluster=4, block_m=64, block_n=32),
        direct_case(of(300, 260, 600, out_dtype="float16"), device, cluster=3, block_n=64),
    ]
    assert all_failures(cases, where, tmp_path) == []


def test_there_are_22_kinds_of_input_and_each_is_drawn_alike_in_pieces(monkeypatch):
    assert len({kind.name for kind in inputs.INPUT_KINDS}) == 22
    by_name = {kind.name: kind for kind in inputs.INPUT_KINDS}
    whole, pieced = torch.empty(2, 2, 40, 50)
    inputs.fill(whole, by_name["rotated ramp"].a, torch.Generator().manual_seed(0))
    monkeypatch.setattr(inputs, "PIECE_ELEMENTS", 7)
    inputs.fill(pieced, by_name["rotated ramp"].a, torch.Generator().manual_seed(0))
    assert torch.equal(whole, pieced)
    assert whole.max() / whole.min() > 2.0**55
