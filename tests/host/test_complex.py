"""complex64 from the tuner to `use`, against torch in complex128."""

import itertools

import pytest
import torch
from stand_in import judged

import gemmsmith
from gemmsmith.artifact.manifest import read_manifest
from gemmsmith.campaigns.jobs import workload_jobs
from gemmsmith.ops.matmul.checks import contract, inputs
from gemmsmith.ops.matmul.problem import Problem
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.serving.workload import read_workload
from gemmsmith.tuning.rejection import Rejection
from problem_files import assert_alike, both, write
from serving_support import either_hook, plant  # noqa: F401
from support import arch_of, emit, in_process

# ruff: noqa: F811

SIDE = 24
SPEC = KernelSpec.of(40, 32, 100, dtype="complex64")
VIEWS = (lambda x: x, torch.conj, lambda x: x.mT, lambda x: x.mH)


def drawn(device, *shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.complex64, device=device, requires_grad=True) for shape in shapes]


def wide(tensors):
    return [x.detach().to(torch.complex128).requires_grad_() for x in tensors]


def assert_near(results, exacts):
    for result, exact in zip(results, exacts, strict=True):
        assert (result.dtype, result.shape) == (torch.complex64, exact.shape)
        assert (result - exact).norm() < 8 * contract.UNIT * exact.norm()


def every_pair(matmul, a, b, grad):
    """Each product of two views, and its gradients under a plain and a conjugated upstream gradient."""
    results = []
    for left, right in itertools.product(VIEWS, VIEWS):
        results.append(c := matmul(left(a), right(b)))
        for upstream in (grad, grad.conj()):
            results += torch.autograd.grad(c, (a, b), upstream, retain_graph=True)
    return results


def test_a_module_tuned_from_complex_examples_is_judged_on_every_family(tmp_path):
    given = drawn("cpu", *[(SIDE, SIDE)] * 3)
    module = gemmsmith.tune(*given[:2], trials=1, backward=False, out=tmp_path, name="complex", quiet=True)
    accuracy = read_manifest(tmp_path / "complex").kernels["forward"].accuracy
    assert [verdict.name for verdict in accuracy.verdicts] == [kind.name for kind in inputs.INPUT_KINDS]
    with pytest.warns(match="general kernel"):
        assert_near(every_pair(module.matmul, *given), every_pair(torch.matmul, *wide(given)))
    assert module.launches["forward"] == 16


@pytest.fixture(scope="module")
def winners(device, tmp_path_factory):
    """A layer's three roles, and between them the other two layouts."""
    out, square = tmp_path_factory.mktemp("complex"), f"{SIDE}x{SIDE}"
    kinds = {"plain": {}, "both": {"transpose_a": True, "transpose_b": True, "backward": False}}
    kinds["layer"] = {"transpose_b": True, "bias": True, "backward": False}
    for name, kind in kinds.items():
        plant(emit(out, square, square, arch_of(device), name, dtype="complex64", **kind), device)
    return out


def test_use_serves_all_pairs_of_views_and_their_gradients(winners, device, either_hook):
    given = drawn(device, *[(SIDE, SIDE)] * 3)
    with gemmsmith.use(winners) as stats:
        results = every_pair(torch.matmul, *given)
    assert (stats.hits, stats.misses) == (16 * 5, 0)
    assert_near(results, every_pair(torch.matmul, *wide(given)))


def test_use_serves_a_bias_and_gram_matrices_and_leaves_a_conjugated_out(winners, device, either_hook):
    def products(x, weight, bias):
        layers = [torch.nn.functional.linear(x.conj(), weight, one) for one in (bias, bias.conj())]
        return *layers, x @ x.mH, x @ x.mT, torch.mm(x, weight, out=torch.empty_like(x).conj())

    given = drawn(device, (SIDE, SIDE), (SIDE, SIDE), (SIDE,))
    with torch.no_grad():
        with gemmsmith.use(winners) as stats:
            results = products(*given)
        assert_near(results[:-1], products(*wide(given))[:-1])
        assert torch.equal(results[-1], products(*given)[-1])
    assert (stats.hits, stats.misses) == (3, 2)  # the other miss would have to copy its bias first


def test_a_recording_poses_complex_problems_and_no_others(tmp_path):
    x, weight, bias = drawn("cpu", (5, 7), (3, 7), (3,))
    with gemmsmith.record(tmp_path / "workload.json"):
        torch.nn.functional.linear(x.conj(), weight, bias), x @ x.mT, x.cdouble() @ weight.cdouble().mH
    jobs = workload_jobs(read_workload(tmp_path / "workload.json"))
    kind = {"transpose_b": True, "dtype": "complex64"}
    expected = {Problem((5, 7), (3, 7), bias=True, **kind), Problem((5, 7), (5, 7), **kind), None}
    assert {job.problem for job in jobs} == expected


def in_double(a, b):
    return contract.widened(a) @ contract.widened(b)


def test_one_plain_loop_keeps_the_contract():
    assert not judged(SPEC, lambda a, b: contract.complex_textbook([(a, b)])).failures


def unconjugated(x):
    return x.conj() if x.is_conj() else x


@pytest.mark.parametrize(
    ("product", "cause"),
    [
        (lambda a, b: in_double(a, b).real, "disagree with float64"),
        (lambda a, b: in_double(a, unconjugated(b)), "with B conjugated: on normal"),
        (lambda a, b: in_double(a if a.abs().max() < 1e3 else unconjugated(a), b), "with A conjugated: on wide"),
    ],
)
def test_a_lost_part_or_conjugate_is_rejected(product, cause):
    with pytest.raises(Rejection, match=cause):
        judged(SPEC, product)


def test_outputs_must_be_finite_just_where_the_exact_ones_are():
    accuracy = judged(SPEC, lambda a, b: in_double(a.where(a.isfinite(), 0), b))
    assert [verdict.name for verdict in accuracy.failures] == ["non-finite"]


INPUTS = "torch.randn(7, 7, dtype=torch.complex64), torch.randn(7, 7, dtype=torch.complex64)"


@pytest.mark.parametrize(
    "body", ["A @ B.mH", "A.H @ B.conj().resolve_conj()", "F.linear(A.conj(), B.adjoint())", "(A @ B).mH"]
)
def test_a_problem_file_of_one_complex_product_keeps_its_conjugates(tmp_path, body):
    problem, reference, model_new = both(write(tmp_path, body, inputs=INPUTS))
    assert problem.dtype == "complex64"
    assert_alike(reference, model_new)


@pytest.mark.parametrize("body", ["(A @ B).exp()", "(A @ B).abs()"])
def test_no_more_than_that_is_fused(tmp_path, body):
    result = in_process("emit", write(tmp_path, body, inputs=INPUTS), "--arch", "cpu", cwd=tmp_path)
    assert result.returncode == 2
    assert "complex64 in one product alone" in " ".join(result.stderr.split())


def test_a_real_function_is_not_cast_to_complex(tmp_path):
    result = in_process("emit", write(tmp_path, "A @ B"), "--dtype", "complex64", cwd=tmp_path)
    assert (result.returncode, "cannot be cast to complex64" in result.stderr) == (2, True)
    with pytest.raises(gemmsmith.InputError, match="cannot be cast to complex64"):
        gemmsmith.fuse(torch.matmul, torch.ones(4, 4), torch.ones(4, 4), dtype=torch.complex64, out=tmp_path)
