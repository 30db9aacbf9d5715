"""Symmetric and triangular results: in every family, through the module, under `use` and from traced functions."""

import os
import random
from dataclasses import replace

import ninja
import pytest
import torch
from fused_support import assert_like, emit_fused, step, tensors
from hypothesis import given
from hypothesis import strategies as st
from module_support import assert_close, exact, expects_general, folder_of, normal
from traced import assert_same, loaded

import gemmsmith
from cases import Case, build_cases, code_of, described, random_case, structured
from gemmsmith.artifact.export import export
from gemmsmith.artifact.manifest import read_manifest
from gemmsmith.campaigns.jobs import workload_jobs
from gemmsmith.campaigns.table import read_table
from gemmsmith.codegen.build import build_all
from gemmsmith.fusing.functions import read_function
from gemmsmith.ops.matmul.checks.harness import Harness
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.operator import ranked_configs
from gemmsmith.serving.catalogue import Catalogue
from gemmsmith.serving.providers import NOT_TUNED, choose
from gemmsmith.serving.workload import read_workload
from gemmsmith.targets import probe
from gemmsmith.tuning.rejection import Rejection
from serving_support import plant
from support import arch_of, emit, in_process

HALVES = {"upper": torch.triu, "lower": torch.tril}
FAMILY_CASES = [("cpu", "cpu", 3), ("cuda", "wgmma", 12), ("cuda", "mma", 6), ("cuda", "simt", 3), ("cuda", "gemv", 3)]


@given(*[st.integers(1, 40)] * 4, st.sampled_from(list(HALVES)))
def test_the_tiles_that_are_counted_are_those_that_touch_the_triangle(m, n, rows, columns, result):
    kept = HALVES[result](torch.ones(1, m, n))
    touched = torch.nn.functional.max_pool2d(kept, (rows, columns), ceil_mode=True)
    assert KernelSpec.of(m, n, 5, 3, structure=result).tiles(rows, columns) == 3 * touched.sum()


@pytest.mark.parametrize(("target", "family", "count"), FAMILY_CASES)
def test_random_cases_keep_the_contract(target, family, count, tmp_path):
    where, device = described(target, family)
    largest = 150 if target == "cpu" else 1300
    cases = [random_case(family, seed, device, largest, (100, 1500), structured) for seed in range(count)]
    assert len({case.spec.result.structure for case in cases}) == 3
    for case, library in zip(cases, build_cases(cases, tmp_path), strict=True):
        assert Harness(case.spec, 1, where).judge(library).failures == [], case


@pytest.mark.parametrize("result", ["symmetric", "upper"])
def test_a_kernel_that_leaves_the_other_half_alone_is_rejected(result, tmp_path):
    where, spec = probe.resolve("cpu"), KernelSpec.of(70, 70, 20, transpose_b=True, structure=result)
    device = probe.describe(where)
    config = next(config for config in ranked_configs(spec, device) if config.block_m < 70 and config.block_n < 70)
    source = code_of(Case(spec, config, device))
    assert source.count("plan.blocks * p.skips()") == 1
    (build,) = build_all([source.replace("plan.blocks * p.skips()", "0")], "cpu", tmp_path, 1)
    with pytest.raises(Rejection):
        Harness(spec, 1, where).check(build.library)


def with_gradients(function, *inputs):
    """Under an upstream gradient that is neither symmetric nor triangular."""
    c = function(*inputs)
    return c, *torch.autograd.grad(c, inputs, normal(c.device, c.shape, seed=7)[0].to(c.dtype))


@expects_general
@pytest.mark.parametrize("result", HALVES)
def test_a_triangle_is_torchs_at_any_rank_size_and_layout(make_module, device, result):
    module, draw = make_module(device, "150x40", "40x170", result=result), random.Random(result)
    stacks = [((), ()), ((), ()), ((3,), ()), ((), (2,)), ((2, 1), (3,))]
    for number, (left, right) in enumerate(stacks * 2):
        m, n, k = (150, 170, 40) if number < 2 else (draw.randint(1, 60) for _ in range(3))
        a, b = normal(device, (*left, m, k), (*right, k, n), seed=number)
        a, b = (x.mT.contiguous().mT.requires_grad_() if number % 2 else x.requires_grad_() for x in (a, b))
        got = with_gradients(module.ModelNew(), a, b)
        assert_close(got, with_gradients(lambda x, y: HALVES[result](x @ y), *exact(a, b)))
        assert torch.equal(got[0], HALVES[result](got[0]))
        assert module.launches["forward"] == min(number + 1, 2)


def test_the_other_half_is_zeros_even_where_the_product_is_not_finite(make_module, device):
    module = make_module(device, "150x40", "40x170", result="upper")
    a, b = normal(device, (150, 40), (40, 170))
    a[100, 3], b[5, 20] = torch.inf, torch.nan
    torch.testing.assert_close(module.layer(a, b), (a @ b).triu(), equal_nan=True, rtol=0, atol=1e-4)
    torch.testing.assert_close(module.matmul(a, b), a @ b, equal_nan=True, rtol=0, atol=1e-4)


@expects_general
def test_a_triangle_compiles_nests_derivatives_and_exports(make_module, device, tmp_path, monkeypatch):
    module = make_module(device, "150x40", "40x170", result="upper")
    a, b = normal(device, (150, 40), (40, 170), grad=True)
    compiled = torch.compile(module.layer, fullgraph=True, backend="aot_eager")
    assert_close(with_gradients(compiled, a, b), with_gradients(module.layer, a, b))

    def curvature(layer, x, y):
        (slope,) = torch.autograd.grad(layer(x, y).square().sum(), x, create_graph=True)
        return *torch.autograd.grad(slope.square().sum(), (x, y)), torch.func.jvp(layer, (x, y), (x * x, y))[1]

    assert_close(curvature(module.layer, a, b), curvature(lambda x, y: (x @ y).triu(), *exact(a, b)))

    monkeypatch.setenv("PATH", ninja.BIN_DIR, prepend=os.pathsep)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    export(folder_of(module), tmp_path / "solution.py")
    exec((tmp_path / "solution.py").read_text(), names := {})
    with torch.no_grad():
        assert torch.equal(names["ModelNew"]()(a, b), names["layer"](a, b))
        assert torch.equal(names["layer"](a, b), module.layer(a, b))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_symmetric_result_has_equal_halves_and_other_operands_get_the_whole_product(make_module, device, transposed):
    shape = (40, 150) if transposed else (150, 40)
    layouts = {"transpose_a": transposed, "transpose_b": not transposed}
    module = make_module(device, *["{}x{}".format(*shape)] * 2, result="symmetric", **layouts)

    def product(x, y):
        return x.T @ y if transposed else x @ y.T

    x, y = normal(device, shape, shape, grad=True)
    got = with_gradients(lambda x: module.ModelNew()(x, x), x)
    assert torch.equal(got[0], got[0].T)
    assert_close(got, with_gradients(lambda x: product(x, x), *exact(x)))
    assert_close(with_gradients(module.ModelNew(), x, y), with_gradients(product, *exact(x, y)))
    assert module.launches == {"forward": 2, "grad_a": 2, "grad_b": 2}


def test_use_takes_a_symmetric_winner_only_for_a_true_transpose_and_a_triangle_never(device, tmp_path):
    for name, result in (("gram", "symmetric"), ("half", "upper")):
        plant(
            emit(tmp_path, "72x40", "72x40", arch_of(device), name, None, False, transpose_b=True, result=result),
            device,
        )
    (buffer,) = normal(device, (76, 40))
    x, shifted = buffer[:72], buffer[4:]
    with gemmsmith.use(tmp_path) as stats:
        results = [x @ other.T for other in (x.clone(), shifted, x, shifted)]
    assert (stats.hits, stats.misses) == (1, 3)
    assert_close(results, [x.double() @ other.double().T for other in (x, shifted, x, shifted)])


def test_a_recorded_gram_matrix_is_tuned_as_symmetric_and_its_winner_counts_for_it_alone(tmp_path):
    x, y, bias = normal("cpu", (72, 40), (72, 40), (72,))
    with gemmsmith.record(tmp_path / "workload.json"):
        x @ x.T, x @ y.T, torch.addmm(bias, x, x.T), x[:1] @ x[:1].T, x.T @ x, x[:50].T @ x[:50]
    jobs = {str(job.problem): job for job in workload_jobs(read_workload(tmp_path / "workload.json"))}
    gram, plain, covariance = "72x40 @ (72x40).T, symmetric", "72x40 @ (72x40).T", "(72x40).T @ 72x40, symmetric"
    assert set(jobs) == {gram, plain, covariance, f"{plain} + bias", "1x40 @ (1x40).T"}
    assert jobs[covariance].problem.dynamic == "k"

    plant(emit(tmp_path / "tuned", "72x40", "72x40", backward=False, transpose_b=True, result="symmetric"), "cpu")
    providers, cpu = Catalogue([tmp_path / "tuned"], False).providers, probe.describe(torch.device("cpu"))
    assert [name for name, job in jobs.items() if choose(providers, job.usages[0].product, cpu) != NOT_TUNED] == [gram]


@pytest.mark.parametrize(
    ("function", "results"),
    [
        (lambda x, y: torch.triu(x @ y), ["upper"]),
        (lambda x, y: (x @ y).tril(0).exp(), ["lower"]),
        (lambda x, y: (x @ x.T).softmax(-1) + y, ["symmetric"]),
        (lambda x, y: (x @ y).triu(1), ["full"]),
        (lambda x, y: (x @ y).tril(diagonal=-1), ["full"]),
        (lambda x, y: (c := x @ y).triu() + c, ["full"]),
        (lambda x, y: (x @ y.T).softmax(-1), ["full"]),
        (lambda x, y: (torch.stack([x, y]) @ y).triu(), ["full"]),
    ],
)
def test_tracing_finds_structure_only_where_it_is(function, results):
    inputs = normal("cpu", (6, 6), (6, 6))
    program = read_function(function, inputs)
    assert [part.problem.result for part in program.parts] == results
    assert_same(loaded(program)["fused"], function, inputs)


def test_a_fused_folder_runs_both_kinds(device, tmp_path):
    def function(x, y):
        return ((x @ x.T) @ y).tril()

    shapes = ((24, 16), (24, 40))
    module, inputs = (
        gemmsmith.load(emit_fused(tmp_path, device, function=function, shapes=shapes)),
        tensors(device, shapes),
    )
    assert_like(step(module.fused, inputs), inputs, function)
    assert module.launches == {"forward": 2, "grad_a": 2, "grad_b": 2}


def test_a_tune_measures_the_triangle_and_its_command_repeats_it(tmp_path):
    options = {"device": "cpu", "trials": 1, "backward": False, "out": tmp_path, "name": "half", "quiet": True}
    module = gemmsmith.tune((96, 64), (64, 96), result="lower", **options)
    manifest, (a, b) = read_manifest(tmp_path / "half"), normal("cpu", (96, 64), (64, 96))
    assert "--result lower" in manifest.command and manifest.kernels["forward"].speed
    assert "tril(96x64 @ 64x96)" in (tmp_path / "half" / "report.html").read_text()
    assert_close([module.layer(a, b)], [(a.double() @ b.double()).tril()])


def test_a_table_has_a_column_for_it(tmp_path):
    (tmp_path / "shapes.csv").write_text("a,b,result\n8x4,4x8,Symmetric\n8x4,4x8,\n")
    first, second = (row.problem for row in read_table(tmp_path / "shapes.csv").rows)
    assert (first.result, second) == ("symmetric", replace(first, result="full"))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("8x4 4x8 --result diagonal", "symmetric"),
        ("8x4 4x9 --result symmetric", "shape of A's transpose"),
        ("8x4 4x8 --result symmetric --dynamic-rows", "dynamic rows"),
        ("8x4 4x8 --result upper --bias", "bias"),
        ("8x4 4 --result lower", "vector"),
        ("3x8x4 4x8 --result lower", "stack"),
    ],
)
def test_what_is_not_generated_is_refused_by_name(words, cause, tmp_path):
    result = in_process("emit", *words.split(), "--arch", "cpu", "--out", tmp_path)
    assert result.returncode == 2 and cause in result.stderr and not list(tmp_path.iterdir())
