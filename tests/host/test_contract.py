"""The judge itself: it accepts ordinary arithmetic, and each shortcut fails on the kind that is meant for it."""

import pytest
import torch

from gemmsmith.ops.matmul.checks import contract, inputs
from gemmsmith.ops.matmul.checks.harness import stored_operands
from gemmsmith.ops.matmul.evaluation import dtypes_of, torch_product
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.tuning.harness import checksum

CPU = torch.device("cpu")


def failed_kinds(spec, product):
    failed, sample = set(), contract.OutputSample(spec, 0, CPU)
    for kind in inputs.kinds_for(spec):
        a, b = stored_operands(spec, CPU)
        generator = torch.Generator().manual_seed(0)
        inputs.fill(a, kind.a, generator)
        inputs.fill(b.mT, kind.b, generator)
        torchs = sample.of_output(torch_product(a, b, dtypes_of(spec)[2]))
        expected = contract.reference(spec, sample, a, b, None, None, torchs)
        if not contract.judge(kind.name, spec, [sample.of_output(product(a, b))], [expected]).passed:
            failed.add(kind.name)
    return failed


def in_tf32(a, b):
    return (contract.to_tf32(a).double() @ contract.to_tf32(b).double()).float()


def in_order(a, b):
    total = a.new_zeros(a.shape[0], a.shape[1], b.shape[2])
    for term in range(a.shape[2]):
        total += a[..., term, None] * b[:, None, term]
    return total


def split_without_repair(a, b):
    def kept(x, along):
        scale = torch.exp2(14 - x.abs().amax(along, keepdim=True).double().clamp_min(1e-300).log2().floor())
        high = (x * scale).half().double()
        return (high + ((x * scale - high) * 2048).half().double() / 2048) / scale

    return (kept(a, 2) @ kept(b, 1)).float()


SPEC = KernelSpec.of(40, 48, 700)


def test_a_plain_loop_passes():
    assert failed_kinds(SPEC, in_order) == set()


def test_tf32_passes_only_where_it_was_asked_for():
    assert {"normal", "uniform", "softmax"} <= failed_kinds(SPEC, in_tf32)
    assert failed_kinds(KernelSpec.of(40, 48, 700, precision="tf32"), in_tf32) == set()


def test_bfloat16_operands_do_not_pass_for_tf32():
    spec = KernelSpec.of(40, 48, 700, precision="tf32")
    assert "normal" in failed_kinds(spec, lambda a, b: a.bfloat16().float() @ b.bfloat16().float())


def test_the_split_needs_its_repair():
    failed = failed_kinds(SPEC, split_without_repair)
    assert {"scaled inner", "rotated ramp", "selection", "non-finite"} <= failed
    assert "normal" not in failed


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_types_must_accumulate_in_float32(dtype):
    spec = KernelSpec.of(40, 48, 700, dtype=dtype)
    assert failed_kinds(spec, lambda a, b: (a.float() @ b.float()).to(a.dtype)) == set()
    assert {"normal", "uniform"} <= failed_kinds(spec, in_order)


@pytest.mark.parametrize("outputs", [1, 5])
def test_the_textbook_sum_is_in_order(outputs):
    a, b = torch.rand(1, outputs, 3000, generator=torch.Generator().manual_seed(0)), torch.full((1, 3000, 1), 0.7)
    assert torch.equal(contract.textbook(zip(a.split(700, 2), b.split(700, 1), strict=True)), in_order(a, b))


def test_the_sample_holds_the_edges():
    sample = contract.OutputSample(KernelSpec.of(10_000, 9_000, 4096, batch=50), 3, CPU)
    for chosen, size in ((sample.matrices, 50), (sample.rows, 10_000), (sample.columns, 9_000)):
        assert {0, size - 1} <= set(chosen.tolist())
        assert len(chosen) < size


def test_the_checksum_sees_one_bit_and_a_swap():
    c = torch.arange(1000.0)
    flipped, swapped = c.clone(), c.clone()
    flipped.view(torch.int32)[999] ^= 1
    swapped[[3, 4]] = c[[4, 3]]
    assert len({checksum(c), checksum(c.clone()), checksum(flipped), checksum(swapped)}) == 3
