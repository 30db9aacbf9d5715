"""Attention's kernels keep the contract, the contract can fail, and `tune --attention` makes a whole folder."""

import json
from dataclasses import replace

import pytest
import torch

import gemmsmith
from attention_support import in_float64, leaves, step
from gemmsmith.codegen.render import kernel_source
from gemmsmith.ops.attention.harness import AttentionHarness
from gemmsmith.ops.attention.spec import ROLES, AttentionProblem
from gemmsmith.protocol.operator import ranked_configs
from gemmsmith.runtime.cache import cached_library
from gemmsmith.targets import probe
from gemmsmith.targets.device import nominal_device
from support import in_process

BIASED = AttentionProblem((1, 4, 150, 64), (1, 2, 420, 64), mask="bias")
PADDED = AttentionProblem((12, 8, 1133, 64), (12, 8, 260, 64), causal=True, mask="padding", dropout=0.1)
WIDE = AttentionProblem((2, 4, 700, 128), (2, 1, 700, 128), causal=True)
CASES = {"cpu-biased": BIASED, "cuda-biased": BIASED, "cuda-padded": PADDED, "cuda-wide": WIDE}


def source_of(spec, kind):
    device = nominal_device("cpu" if kind == "cpu" else "sm_90a")
    return kernel_source(spec, next(iter(ranked_configs(spec, device))), device, ""), device.arch


def failures(spec, kind, flaw=("", "")):
    source, arch = source_of(spec, kind)
    assert flaw[0] in source
    harness, library = AttentionHarness(spec, 0, probe.resolve(kind)), cached_library(source.replace(*flaw), arch)
    cases = ((name, harness.case(name)) for name in harness.kinds)
    verdicts = [harness.verdict(name, case, harness.run_guarded(case, library)) for name, case in cases]
    return {verdict.name: str(verdict) for verdict in verdicts if not verdict.passed}


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("case", CASES)
def test_the_cost_models_pick_keeps_the_contract(case, role):
    assert failures(CASES[case].spec(role), case.split("-")[0]) == {}


@pytest.mark.parametrize("role", ROLES)
def test_the_contract_fails_weights_of_eighteen_bits(role):
    coarse = "__builtin_bit_cast(float, __builtin_bit_cast(uint32_t, weights[j]) & ~63u) * rows"
    assert "normal" in failures(replace(BIASED, mask="none").spec(role), "cpu", ("weights[j] * rows", coarse))


def test_tune_writes_a_folder_that_the_other_commands_read(tmp_path):
    words = ("--attention", "2x4x48x16", "2x2x40x16", "--causal", "--mask", "padding")
    made = in_process("tune", *words, "--device", "cpu", "--trials", 1, "--out", tmp_path, "--name", "heads")
    assert made.returncode == 0, made.stderr
    assert ").attention" in made.stdout
    folder = tmp_path / "heads"
    assert "causal attention of 2x4x48x16 on 2x2x40x16 with a padding mask" in (folder / "report.html").read_text()
    assert not [path for path in folder.rglob("*.py") if "from gemmsmith" in path.read_text()]
    tensors, options = leaves("cpu", (2, 4, 48, 16), *[(2, 2, 40, 16)] * 2), {"is_causal": True, "enable_gqa": True}
    ours = step(gemmsmith.load(folder).attention, *tensors, torch.zeros(40), **options)
    torch.testing.assert_close(ours, step(in_float64, *tensors, **options))
    assert "up to date" in in_process("upgrade", folder).stdout
    reproduced = json.loads(in_process("reproduce", folder, "--tolerance", 0.99, "--json").stdout)
    assert [one["same_bits"] for one in reproduced["kernels"].values()] == [True, True]


@pytest.mark.parametrize(
    "words, cause",
    [
        ("--attention 8x512x64", "batch x heads x length x size"),
        ("--attention 2x4x64x256", "at most 128, not 256"),
        ("--attention 2x4x64x64 2x3x64x64", "3 heads must divide"),
        ("--attention 2x4x64x64 --mask window", "mask"),
        ("--attention 2x4x64x64 --dropout 1", "below 1"),
        ("--attention 2x4x64x64 --bias", "--bias does not go with --attention"),
        ("--attention 2x4x64x64 --arch sm_80", "Hopper and the CPU"),
        ("--attention 2x4x64x64 --arch cpu --dropout 0.1", "no dropout"),
        ("64x64 64x64 --causal", "--causal needs --attention"),
    ],
)
def test_bad_requests_name_their_cause(tmp_path, words, cause):
    result = in_process("emit", *words.split(), "--out", tmp_path)
    assert (result.returncode, cause in " ".join(result.stderr.split())) == (2, True), result.stderr
