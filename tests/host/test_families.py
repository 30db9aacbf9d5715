"""Legality rules and workspace plans, which need no compiler."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gemmsmith.artifact.records import migrated
from gemmsmith.codegen.render import kernel_source
from gemmsmith.ops.matmul.epilogue import Epilogue
from gemmsmith.ops.matmul.families import FAMILIES
from gemmsmith.ops.matmul.families.packing import PackingPlan
from gemmsmith.ops.matmul.families.tiling import AT_LAUNCH
from gemmsmith.ops.matmul.problem import Problem
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.operator import ranked_configs
from gemmsmith.targets.device import NOMINAL

HOPPER = NOMINAL["sm_90a"]
sizes = st.sampled_from([1, 2, 7, 64, 129, 1000, 4096, 50257])
specs = st.builds(
    KernelSpec.of,
    sizes,
    sizes,
    sizes,
    st.sampled_from([1, 5]),
    st.booleans(),
    st.booleans(),
    dtype=st.sampled_from(["float32", "float16"]),
)


@settings(max_examples=15)
@given(specs, st.sampled_from(list(NOMINAL.values())))
def test_every_family_that_suits_has_a_config_that_fits(spec, device):
    ranked = ranked_configs(spec, device)
    assert {config.family for config in ranked} == {name for name, kind in FAMILIES.items() if kind.suits(spec, device)}
    assert max(config.smem_bytes(spec) for config in ranked) <= device.smem_bytes
    assert min(ranked.values()) > 0


@pytest.mark.parametrize(
    ("spec", "intervals"),
    [
        (KernelSpec.of(512, 512, 255), {1}),
        (KernelSpec.of(512, 512, 256), {1, 2}),
        (KernelSpec.of(512, 512, 1024), {1, 2, 4}),
        (KernelSpec.of(512, 512, 8192, dynamic="k"), {1, 2, 4}),
        (KernelSpec.of(512, 512, 8192, precision="tf32"), {16}),
        (KernelSpec.of(512, 512, 34200, precision="tf32"), {8}),
    ],
)
def test_k_limits_the_promotion_interval(spec, intervals):
    assert {config.promote_every for config in FAMILIES["wgmma"].legal(spec, HOPPER)} == intervals


@pytest.mark.parametrize(
    ("options", "cut"),
    [
        ({}, True),
        ({"dynamic": "k"}, True),
        ({"dynamic": "m"}, False),  # a row has the same bits in any batch
        ({"structure": "upper"}, False),  # the triangle has the whole product's bits
        ({"dtype": "bfloat16"}, False),
    ],
)
def test_the_last_wave_is_cut_only_where_no_bits_are_promised(options, cut):
    configs = FAMILIES["wgmma"].legal(KernelSpec.of(1536, 1536, 4096, **options), HOPPER)
    assert any(config.stream_k for config in configs) == cut


@pytest.mark.parametrize("role", ["forward", "grad_a"])
@pytest.mark.parametrize("transpose_a", [False, True])
def test_no_config_for_dynamic_rows_lets_a_rows_bits_depend_on_its_place(role, transpose_a):
    spec = Problem((1536, 1536), (1536, 4096), transpose_a, dynamic="m").spec(role)
    configs = ranked_configs(spec, HOPPER)
    assert "direct" not in {config.family for config in configs}
    assert not any(one.stream_k or one.staggers(spec) for one in configs if one.family == "wgmma")


def test_tf32_keeps_plain_chains_short():
    assert (
        min(
            config.split_k
            for config in FAMILIES["simt"].legal(KernelSpec.of(427, 288, 11070, precision="tf32"), HOPPER)
        )
        == 8
    )


def test_float32_is_one_chain_or_short_ones():
    splits = {config.split_k for config in FAMILIES["simt"].legal(KernelSpec.of(1024, 128, 16384), HOPPER)}
    assert sorted(splits)[:2] == [1, 8]


@pytest.mark.parametrize(
    "spec",
    [
        KernelSpec.of(2048, 768, 16384),
        KernelSpec.of(3000, 3000, 900),
        KernelSpec.of(3000, 3000, 900, dtype="float16"),
        KernelSpec.of(3000, 3000, 900, precision="tf32"),
        KernelSpec.of(40, 50, 130),
    ],
)
def test_no_shortcut_loses_a_legal_config(spec):
    for family in FAMILIES.values():
        quick = family.legal(spec, HOPPER)
        for shortcut, without in {"narrowed": lambda spec, device: {}, "switches": 0}.items():
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(family, shortcut, without)
                assert family.legal(spec, HOPPER) == quick, (family.family, shortcut)


def test_gpus_that_were_not_measured_promote_after_every_step():
    assert {
        config.promote_steps for config in FAMILIES["mma"].legal(KernelSpec.of(512, 512, 4096), NOMINAL["sm_80"])
    } == {1}


@pytest.mark.parametrize(
    "spec",
    [
        KernelSpec.of(60_000, 60_000, 30_000),
        KernelSpec.of(2048, 2048, 2048, batch=900),
        KernelSpec.of(3 << 20, 64, 512),
    ],
)
def test_huge_products_work_in_slabs(spec):
    plan = PackingPlan(spec, HOPPER, 1)
    assert plan.slab != spec.shape
    assert 0 < plan.workspace_bytes <= plan.limit_bytes


def test_aligned_16_bit_operands_need_no_workspace():
    assert PackingPlan(KernelSpec.of(512, 256, 128, transpose_a=True, dtype="bfloat16"), HOPPER, 1).workspace_bytes == 0
    assert PackingPlan(KernelSpec.of(512, 257, 128, dtype="bfloat16"), HOPPER, 1).workspace_bytes == 257 * 128 * 2


@pytest.mark.parametrize(
    ("spec", "choices"),
    [
        (KernelSpec.of(512, 512, 512), {None, "a", "b", "ab", "ba"}),
        (KernelSpec.of(512, 512, 510), {None, "b"}),
        (KernelSpec.of(510, 512, 512, transpose_a=True, transpose_b=True, dynamic="k"), {None}),
        (KernelSpec.of(512, 510, 512, transpose_a=True, dynamic="k"), {None, "a"}),
        (KernelSpec.of(512, 512, 512, precision="tf32"), {None}),
    ],
)
def test_only_an_operand_with_aligned_rows_is_split_by_the_multiplying_kernel(spec, choices):
    assert {config.unpacked for config in FAMILIES["wgmma"].legal(spec, HOPPER)} == choices


def test_an_operand_that_is_split_in_registers_takes_no_workspace():
    packed, unpacked = (
        PackingPlan(KernelSpec.of(4096, 4096, 1024), HOPPER, 1, name).workspace_bytes for name in (None, "a")
    )
    assert packed - unpacked == 4096 * (1024 * 4 + 8)


@pytest.mark.parametrize(("unpacked", "slab"), [("a", (65536, 8192)), ("b", (8192, 16384))])
def test_slabs_cut_the_side_that_is_packed(unpacked, slab):
    plan = PackingPlan(KernelSpec.of(65536, 16384, 32768), HOPPER, 1, unpacked)
    assert (plan.slab.m, plan.slab.n) == slab


def test_a_source_names_its_template_config_and_command():
    spec, config = KernelSpec.of(300, 200, 100), FAMILIES["simt"]()
    header = kernel_source(spec, config, HOPPER, "gemmsmith emit 300x100 100x200").partition("#include")[0]
    for fact in ("300x100 @ 100x200", "cuda/simt.cu.j2", str(config), "gemmsmith emit 300x100 100x200"):
        assert fact in header


def test_a_run_time_k_promotes_as_often_as_its_value_needs():
    config = FAMILIES["wgmma"](promote_every=4)
    assert config.promotions(KernelSpec.of(512, 512, 8192, dynamic="k")) == [(4, 1536), (2, 384), (1, 0)]
    assert config.promotions(KernelSpec.of(512, 512, 8192)) == [(4, 0)]


@pytest.mark.parametrize(("family", "precision"), [("simt", "full"), ("simt", "tf32"), ("gemv", "full")])
def test_a_run_time_k_keeps_plain_chains_short_or_single(family, precision):
    spec = KernelSpec.of(16, 512, 1024, dynamic="k", precision=precision)
    for config in FAMILIES[family].legal(spec, HOPPER):
        assert config.promotes(spec) or (family, precision, config.split_k) == ("simt", "full", 1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_family_has_kernels_for_any_shape(dtype):
    ranked = ranked_configs(KernelSpec.for_any_shape(dtype, "full", Epilogue()), HOPPER)
    assert {config.family for config in ranked} == {
        "wgmma",
        "mma",
        "simt",
        "gemv",
        "dots",
        *["direct"] * (dtype == "float32"),
    }
    assert {config.split_k for config in ranked if config.family != "simt"} == {AT_LAUNCH}


@pytest.mark.parametrize(("direct", "unpacked"), [(0, None), (1, "a"), (2, "b")])
def test_format_1_knobs_mean_what_they_did(direct, unpacked):
    config = FAMILIES["wgmma"](**migrated({"family": "wgmma", "knobs": {"block_m": 64, "direct": direct}})["knobs"])
    assert (config.block_m, config.unpacked) == (64, unpacked)
