"""Mixed formats above the kernels: how they are asked for, judged and served. torch stands in for a kernel on a CPU."""

import functools
import re

import pytest
import torch
from stand_in import judged

import gemmsmith
from gemmsmith.artifact.loading import import_apart
from gemmsmith.artifact.manifest import read_manifest
from gemmsmith.ops.matmul.checks import contract, inputs
from gemmsmith.ops.matmul.problem import ROLES, Problem
from gemmsmith.ops.matmul.runtime.selector import Shape, select
from gemmsmith.ops.matmul.serving import sites
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.serving import server
from gemmsmith.serving.workload import read_workload
from gemmsmith.tuning import making
from gemmsmith.tuning.rejection import Rejection
from serving_support import either_hook, plant  # noqa: F401
from support import arch_of, emit, in_process, needs_gpu

# ruff: noqa: F811

F32, BF16, F16 = "float32", "bfloat16", "float16"


@pytest.fixture
def asked(monkeypatch):
    """The problems of the tunes that were started, each interrupted at once."""
    problems = []

    def interrupted(request, watch, finish):
        problems.append(request.problem)
        raise KeyboardInterrupt

    monkeypatch.setattr(making, "tune", interrupted)
    return problems


@pytest.mark.parametrize(
    ("flags", "formats"),
    [
        ("--dtype-b bfloat16", (F32, BF16, F32)),
        ("--dtype float16 --dtype-b float32 --precision tf32", (F16, F32, F32)),
        ("--dtype bfloat16 --out-dtype float32", (BF16, BF16, F32)),
        ("--dtype-a float16 --out-dtype float16", (F16, F32, F16)),
        ("--dtype-a float16 --dtype-b float16 --out-dtype float16", (F16, F16, F16)),
    ],
)
def test_flags_give_three_formats_and_a_problem_spells_them_again(asked, flags, formats):
    in_process("tune", "8x16", "16x4", *flags.split())
    in_process("tune", *asked[0].arguments())
    assert (asked[0].formats, asked[1]) == (formats, asked[0])
    assert (asked[0] == Problem((8, 16), (16, 4), dtype=formats[0])) == (len(set(formats)) == 1)


def test_examples_and_keywords_give_the_formats(asked):
    x, w = torch.empty(8, 16), torch.empty(16, 4, dtype=torch.bfloat16)
    calls = [
        (x, w, {}, (F32, BF16, F32)),
        ("8x16", w, {"out_dtype": torch.float32}, (BF16, BF16, F32)),
        ("8x16", w, {"dtype_a": F32}, (F32, BF16, F32)),
        (x, w, {"dtype": torch.float16}, (F16, F16, F16)),
        ("8x16", "16x4", {"dtype_b": torch.float16}, (F32, F16, F32)),
    ]
    for a, b, keywords, formats in calls:
        with pytest.raises(KeyboardInterrupt):
            gemmsmith.tune(a, b, **keywords)
        assert asked.pop().formats == formats


def test_each_gradient_has_its_operands_format_and_tf32_only_with_a_float32_operand():
    problem = Problem((8, 16), (4, 16), transpose_b=True, dtype_b=BF16, out_dtype=BF16, precision="tf32")
    assert [(spec.formats, spec.precision) for spec in map(problem.spec, ROLES)] == [
        ((F32, BF16, BF16), "tf32"),
        ((BF16, BF16, F32), "full"),
        ((BF16, F32, BF16), "tf32"),  # swapped, as B is stored transposed
    ]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("emit 8x8 8x8 --dtype-a float16 --dtype-b bfloat16", "it multiplies float16 by bfloat16"),
        ("emit 8x8 8x8 --dtype-b bfloat16 --out-dtype float16", "a gradient multiplies float16 by bfloat16"),
        ("emit 8x8 8x8 --dtype-b bfloat16 --arch cpu", "CPU target .* not float32 x bfloat16 to float32"),
        ("emit 8x8 8x8 --dtype-b bfloat16 --activation relu", "bfloat16 to float32 with an activation"),
        ("emit 8x8 8x8 --dtype float16 --out-dtype float32 --result upper", "to float32 with --result upper"),
        ("emit 8x8 8x8 --dtype float16 --out-dtype float32 --precision tf32", "tf32 is for float32 operands"),
        ("emit 8x8 8x8 --out-dtype int8", "unknown dtype 'int8'"),
        ("emit 8x8 8x8 --dtype-a complex64", "complex64 x float32 .* only with itself"),
        ("emit 8x8 8x8 --dtype complex128", "no kernels for complex128"),
        ("emit 8x8 8x8 --dtype complex64 --precision tf32", "tf32 is for float32 operands, not complex64"),
        ("emit 8x8 8x8 --dtype complex64 --activation relu", "complex64 with an activation"),
        ("emit 8x8 8x8 --dtype complex64 --result symmetric", "complex64 with --result symmetric"),
        ("emit problem.py --dtype-b bfloat16", "--dtype-b does not go with problem.py"),
        ("tune shapes.csv --out-dtype float32", "--out-dtype does not go with shapes.csv"),
        ("tune --any-shape --dtype-b bfloat16", "--dtype-b does not go with --any-shape"),
        ("tune --any-shape --dtype complex64 --precision tf32", "tf32 does not go with a library .* in complex64"),
    ],
)
def test_what_has_no_kernels_is_refused_by_name(tmp_path, words, cause):
    for name in ("problem.py", "shapes.csv"):
        (tmp_path / name).touch()
    result = in_process(*words.split(), cwd=tmp_path)
    assert result.returncode == 2
    assert re.search(cause, " ".join(result.stderr.split())), result.stderr
    assert not (tmp_path / "tuned").exists()


def test_a_module_of_16_bit_operands_carries_its_own_formats_before_float32(tmp_path):
    folder = emit(tmp_path, "256x256", "256x256", "sm_90a", backward=False, dtype=BF16, out_dtype=F32)
    entries, problem = import_apart(folder)._kernels.others, read_manifest(folder).problem
    chosen = [select(entries, Shape(1, 999, 512, 512), problem.spec(role).formats, "sm_90a") for role in ROLES]
    assert [choice.kernel.formats for choice in chosen] == [(BF16, BF16, F32), (F32, F32, F32), (F32, F32, F32)]
    assert "general" not in {choice.entry.name for choice in chosen}


def spec_of(formats):
    return KernelSpec.of(40, 32, 400, dtype=formats[0], dtype_b=formats[1], out_dtype=formats[2])


def upcast(a, b):
    return (a.double() @ b.double()).float()


@pytest.mark.parametrize(
    ("formats", "left_out"),
    [
        ((F32, BF16, F32), 0),
        ((BF16, F32, BF16), 0),
        ((F32, F16, F32), 6),
        ((F16, F32, F32), 6),
        ((F32, F32, F16), 8),
        ((BF16, BF16, F32), 1),
    ],
)
def test_an_upcast_product_keeps_the_contract_on_all_that_its_formats_hold(formats, left_out):
    accuracy = judged(spec_of(formats), upcast)
    assert (accuracy.failures, len(accuracy.verdicts)) == ([], len(inputs.INPUT_KINDS) - left_out)


@pytest.mark.parametrize(
    ("formats", "product", "cause"),
    [
        ((F32, BF16, F32), lambda a, b: upcast(contract.to_tf32(a), b), "disagree with float64"),
        ((F16, F16, F32), lambda a, b: upcast(a, b).half(), "disagree with float64"),
        ((BF16, BF16, F32), lambda a, b: upcast(a, b) * (1 + 2.0**-23), "small integers are not exact"),
    ],
)
def test_rounded_operands_or_sums_are_rejected(formats, product, cause):
    with pytest.raises(Rejection, match=cause):
        judged(spec_of(formats), product)


def test_a_bfloat16_operand_read_as_float16_fails_where_its_range_matters():
    accuracy = judged(spec_of((F32, BF16, F32)), lambda a, b: upcast(a, (b.float() * 1024).half()) / 1024)
    assert {"huge times small", "scaled lines", "wide entries"} <= {verdict.name for verdict in accuracy.failures}


def test_a_tensor_cores_chain_truncates_as_modelled_and_keeps_the_contract():
    def chain(*terms):
        return contract.tensor_core_chain([(torch.tensor([[terms]]), torch.ones(1, len(terms), 1))]).item()

    assert chain(1.0, *[2.0**-25] * 15) == 1 + 3 * 2.0**-23  # the terms count, and their total is cut
    assert chain(-1.0, *[-(2.0**-26)] * 15) == -1
    assert chain(*[2.0**-26] * 16, 1.0) == 1 + 2.0**-22  # an earlier step has added them up
    assert not judged(spec_of((F16, F16, F32)), lambda a, b: contract.tensor_core_chain([(a, b)])).failures


def test_out_dtype_reaches_both_hooks_and_torchs_refusals_stand(tmp_path, either_hook, monkeypatch):
    """A CPU has no such operator. As if it had, it is asked for the operands' own dtype, and the CPU kernel runs."""
    plant(emit(tmp_path, "8x16", "16x24", backward=False), "cpu")
    a, b, out = torch.randn(8, 16), torch.randn(16, 24), torch.empty(8, 24)
    with gemmsmith.use(tmp_path), pytest.raises(NotImplementedError):
        torch.mm(a, b, out_dtype=torch.float32)

    library = torch.library.Library("aten", "IMPL")
    try:
        for overload in ("mm.dtype", "mm.dtype_out"):
            library.impl(overload, lambda *given, **options: torch.zeros(()), "CPU")
        monkeypatch.setattr(sites, "TYPED_ON", ("cpu",))
        monkeypatch.setattr(server, "is_replaced", lambda *given: False)
        with gemmsmith.use(tmp_path) as stats:
            results = [torch.mm(a, b, out_dtype=torch.float32), torch.mm(a, b, torch.float32, out=out)]
            assert torch.mm(a, b, out_dtype=torch.float16).ndim == 0
        with gemmsmith.record(tmp_path / "workload.json"):
            torch.mm(a.half(), b.half(), out_dtype=torch.float32)
    finally:
        library._destroy()
    assert (stats.hits, stats.misses, results[1] is out) == (2, 0, True)
    torch.testing.assert_close(results, [a @ b] * 2)
    (usage,) = read_workload(tmp_path / "workload.json").products
    assert usage.product.problem() == Problem((8, 16), (16, 24), dtype=F16, out_dtype=F32)


@pytest.mark.gpu
@needs_gpu
def test_record_sees_out_dtype_and_use_serves_it_unrounded(tmp_path, either_hook):
    a, b = (torch.randint(-3, 9, shape, device="cuda").bfloat16() for shape in ((72, 512), (512, 40)))
    wide = functools.partial(torch.mm, a, b, out_dtype=torch.float32)
    with gemmsmith.record(tmp_path / "workload.json"):
        wide()
    (usage,) = read_workload(tmp_path / "workload.json").products
    assert (usage.product.obstacle, usage.product.formats) == (None, (BF16, BF16, F32))

    plant(
        emit(tmp_path / "tuned", "72x512", "512x40", arch_of("cuda"), backward=False, dtype=BF16, out_dtype=F32), "cuda"
    )
    out = torch.empty(72, 40, device="cuda")
    with gemmsmith.use(tmp_path / "tuned") as stats:
        results = [wide(), wide(out=out), torch.bmm(a[None], b[None], out_dtype=torch.float32)[0]]
        assert (a @ b).dtype is torch.bfloat16
    assert (stats.hits, stats.reasons) == (3, {"not tuned": 1})
    torch.testing.assert_close(results, [upcast(a, b)] * 3, rtol=0, atol=0)
