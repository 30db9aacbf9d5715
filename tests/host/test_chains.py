"""Epilogues that are graphs of elementwise operators, against torch."""

import dataclasses
import itertools

import pytest
import torch
from module_support import exact, expects_general, forcing_repair, normal
from torch import func

import gemmsmith
from cases import build_cases, random_case, wgmma_case
from chains import BINARY, UNARY, Function, random_function, residual, swiglu
from gemmsmith.artifact.manifest import read_manifest
from gemmsmith.artifact.upgrade import upgrade
from gemmsmith.codegen.build import build_all
from gemmsmith.codegen.render import header
from gemmsmith.ops.matmul.checks.elementwise import check_derivative
from gemmsmith.ops.matmul.checks.harness import Harness
from gemmsmith.ops.matmul.epilogue import Epilogue
from gemmsmith.ops.matmul.families import FAMILIES
from gemmsmith.ops.matmul.graph import EpilogueInput, Graph, Step
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.ops.matmul.writer import backward_source
from gemmsmith.runtime.code import joined
from gemmsmith.targets import probe
from gemmsmith.tuning.rejection import Rejection
from support import arch_of, emit

pytestmark = expects_general
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.25, 0.5, -0.5, 2.0, 3.0, -3.0, 6.0, 2.5, 0.3, -0.7, 30.0, -30.0, 7e4, 3e-6]
GATED = Function(
    lambda gate, up, scale, keep: torch.where(keep, torch.tanh(gate) * up, up) * scale,
    (EpilogueInput("n"), EpilogueInput("bm", "bool")),
    paired=True,
)


def module_for(make_module, device, function, a="3x20x40", b="3x40x24", **options):
    return make_module(device, a, b, bias=True, chain=function.chain(options.get("dtype", "float32")), **options)


def operands_for(function, shape, device):
    """For a result of batch x m x n."""
    sizes = [
        [size if axis in x.axes else 1 for size, axis in zip(shape, "bmn", strict=True)] for x in function.operands
    ]
    drawn = zip(normal(device, *sizes, seed=3), function.operands, strict=True)
    return [x > 0 if kind.dtype == "bool" else x.to(getattr(torch, kind.dtype)).requires_grad_() for x, kind in drawn]


def in_float64(*tensors):
    return [exact(x)[0] if x.is_floating_point() else x for x in tensors]


def with_gradients(function, *tensors, **options):
    y, leaves = function(*tensors), [x for x in tensors if x.requires_grad]
    grad = normal(y.device, y.shape, seed=5)[0].bfloat16().to(y.dtype)
    return [y, *torch.autograd.grad(y, leaves, grad, materialize_grads=True, **options)]


def on_torch(function):
    return lambda a, b, bias, *operands: function(a @ b + bias, *operands)


def assert_alike(gots, wants, tolerance=2e-5):
    for got, want in zip(gots, wants, strict=True):
        assert got.shape == want.shape
        assert (got.double() - want).norm() <= tolerance * max(want.norm(), want.numel() ** 0.5)


def layer_tensors(device, batch=3, m=20, n=24, k=40, dtype=torch.float32):
    a, b, bias = normal(device, (batch, m, k), (batch, k, n), (n,))
    return [x.to(dtype).requires_grad_() for x in (a, b / k**0.5, bias)]


@pytest.mark.parametrize("table", [UNARY, BINARY], ids=["unary", "binary"])
def test_every_operator_and_its_derivative_are_torchs_at_kinks_and_beyond_the_finite(make_module, device, table):
    """One kernel holds them all, and each column chooses one."""

    def chosen(x, choice, p):
        y = x
        for index, operator in enumerate(table.values()):
            mine = choice == index
            given = [torch.where(mine, value, 0.5) for value in (x, p)[: 1 + (table is BINARY)]]
            y = torch.where(mine, operator(*given), y)
        return y

    function = Function(chosen, (EpilogueInput("n"), EpilogueInput("mn")))
    values = [*SPECIAL, torch.inf, -torch.inf, torch.nan]
    x, p = torch.tensor(list(itertools.product(values, values)), device=device).T[:, :, None]
    choice, ones = torch.arange(len(table), device=device).float(), torch.ones(1, len(table), device=device)
    module = make_module(device, f"{len(x)}x1", f"1x{len(table)}", chain=function.chain(), backward=False, bias=True)
    p = (p * ones).requires_grad_()
    bias = torch.zeros(len(table), device=device, requires_grad=True)
    got = module.layer(x, ones, bias, choice, p)
    sums = (x * ones + 0).requires_grad_()
    with torch.backends.mkldnn.flags(enabled=False):  # whose gelu gives NaN for Inf
        want = chosen(sums, choice, p)
        wants = torch.autograd.grad(want, (sums, p), torch.ones_like(want), materialize_grads=True)
    gots = module._activation.backward(torch.ones_like(got), sums.detach(), (choice, p.detach()), (True, False, True))

    def differing(ours, theirs, rows=slice(None)):
        close = torch.isclose(ours, theirs, 2e-5, 2e-6, equal_nan=True)[rows].all(0)
        return [name for name, same in zip(table, close, strict=True) if not same]

    assert differing(got, want) == []
    ordinary = ((x.abs() < 100) & (p[:, :1].abs() < 100)).flatten()
    assert differing(gots[0], wants[0], ordinary) == differing(gots[2], wants[1], ordinary) == []


RANDOM = [("cpu", "cpu", seed, "float32") for seed in range(4)] + [
    ("cuda", family, seed, dtype)
    for family in ("wgmma", "mma", "simt", "gemv")
    for seed, dtype in ((len(family), "float32"), (7, "bfloat16"))
]


@pytest.mark.parametrize(("where", "family", "seed", "dtype"), RANDOM)
def test_random_chains_match_float64_with_gradients(make_module, where, family, seed, dtype):
    if family == "wgmma" and arch_of(where) != "sm_90a":
        pytest.skip("needs Hopper")
    function = random_function(seed, dtype)
    module = module_for(make_module, where, function, family=family, dtype=dtype)
    tensors = layer_tensors(where, dtype=getattr(torch, dtype))
    tensors += operands_for(function, (3, 20, 24 >> function.paired), where)
    wants = with_gradients(on_torch(function), *in_float64(*tensors))
    assert_alike(with_gradients(module.layer, *tensors), wants, 2e-5 if dtype == "float32" else 2e-2)
    assert module.launches == {"forward": 1, "backward": 1, "grad_a": 1, "grad_b": 1}


@pytest.fixture
def gated(make_module, device):
    return module_for(make_module, device, GATED)


@pytest.mark.parametrize(
    ("a", "b", "scale", "keep"),
    [
        ((5, 7), (7, 6), (3,), (5, 1)),
        ((2, 4, 5, 7), (7, 6), (), (4, 1, 1)),  # folded rows
        ((2, 1, 5, 7), (3, 7, 2), (1, 1), (3, 5, 1)),
        ((7,), (2, 7, 6), (3,), (2, 1)),
        ((0, 7), (7, 6), (3,), (0, 1)),
        ((5, 0), (0, 6), (3,), (1,)),
        ((5, 7), (7, 6), (5, 3), (3,)),  # these vary along other axes than the kernel's
        ((5, 7), (7, 6), (2, 1, 3), (5, 1)),  # and this widens the result
    ],
)
def test_operands_broadcast_as_in_torch(gated, device, a, b, scale, keep):
    *tensors, keep = normal(device, a, b, b[-1:], scale, keep, grad=True)
    tensors.append(keep.detach() > 0)
    assert_alike(with_gradients(gated.layer, *tensors), with_gradients(on_torch(GATED), *in_float64(*tensors)))


def test_a_bare_product_and_a_repaired_one_are_right_on_a_kernel_of_pairs(gated, device):
    a, b, bias = layer_tensors(device)
    assert_alike([gated.matmul(a, b), gated.matmul(a, b[..., :7])], [a.double() @ x.double() for x in (b, b[..., :7])])
    a, b = (x[None] for x in forcing_repair(a[0], b[0]))
    tensors = [a, b, bias, *operands_for(GATED, (1, 20, 12), device)]
    assert_alike([gated.layer(*tensors)], [on_torch(GATED)(*in_float64(*tensors))])


def penalty(layer, *tensors):
    gradients = with_gradients(layer, *tensors, create_graph=True)
    total = sum(x.square().sum() for x in gradients)
    return torch.autograd.grad(total, [x for x in tensors if x.requires_grad])


FROM_RESULT = Function(lambda x, p: torch.sigmoid(2 * x + p), (EpilogueInput("bmn"),))
EVERY_WAY = pytest.mark.parametrize("function", [GATED, FROM_RESULT, residual()], ids=["sums", "result", "nothing"])


@EVERY_WAY
def test_second_derivatives_transforms_and_compile(make_module, device, function):
    module, theirs = module_for(make_module, device, function), on_torch(function)
    tensors = [*layer_tensors(device), *operands_for(function, (3, 20, 24 >> function.paired), device)]
    wide = in_float64(*tensors)
    assert_alike(penalty(module.layer, *tensors), penalty(theirs, *wide))

    def tangent(layer, a, *others):
        return func.jvp(lambda x: layer(x, *others), (a.detach(),), (torch.ones_like(a),))

    assert_alike(tangent(module.layer, *tensors), tangent(theirs, *wide))
    compiled = torch.compile(lambda *given: module.layer(*given), backend="aot_eager", fullgraph=True)
    assert_alike(with_gradients(compiled, *tensors), with_gradients(theirs, *wide))


def saved_bytes(function, *tensors):
    storages = {}

    def note(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        y = function(*tensors)
    return y, sum(storages.values())


@EVERY_WAY
def test_backward_saves_no_more_than_torch_and_may_run_twice(make_module, device, function):
    module = module_for(make_module, device, function)
    tensors = [*layer_tensors(device), *operands_for(function, (3, 20, 24 >> function.paired), device)]
    for trained in ([0, 1, 2, 3], [0], [3]):
        given = [x.detach().requires_grad_(index in trained) for index, x in enumerate(tensors)]
        y, size_bytes = saved_bytes(module.layer, *given)
        assert size_bytes <= saved_bytes(on_torch(function), *given)[1]
        leaves, grad = [given[index] for index in trained], torch.randn_like(y)
        first, second = (torch.autograd.grad(y, leaves, grad, retain_graph=True) for _ in range(2))
        assert all(map(torch.equal, first, second))


def test_a_residual_may_be_the_input_itself_and_needs_no_pass_backward(make_module, device):
    module = module_for(make_module, device, residual())
    tensors = layer_tensors(device, k=24)
    gots = with_gradients(lambda x, *others: module.layer(x, *others, x), *tensors)
    assert_alike(gots, with_gradients(lambda x, w, bias: x @ w + bias + x, *in_float64(*tensors)))
    assert "backward" not in module.launches


def test_a_matrix_times_its_transpose_is_not_mirrored_after_a_residual(make_module, device):
    module = module_for(make_module, device, residual())
    x, p = normal(device, (1100, 600), (1100, 1100))
    assert_alike([module.layer(x, x.T, None, p)], [x.double() @ x.double().T + p])


def test_wrong_operands_are_refused_by_name(gated, device):
    a, b, bias = layer_tensors(device)
    with pytest.raises(TypeError, match="expected 2 tensors"):
        gated.layer(a, b, bias, 1.0)
    with pytest.raises(ValueError, match="pairs of columns"):
        gated.layer(a, b[..., :7], None, *operands_for(GATED, (3, 20, 3), device))


def test_a_chain_is_stored_whole_and_only_as_code_of_its_own_kind(tmp_path):
    folder = emit(tmp_path, "8x8", "8x8", chain=GATED.chain())
    assert read_manifest(folder).problem.chain == GATED.chain() and not upgrade(folder).changed
    assert gemmsmith.load(folder).ModelNew.forward.__code__.co_varnames[:5] == ("self", "A", "B", "p0", "p1")
    for step in (("t0", "add", ("x); exit(0", "x")), ("t0; exit", "add", ("x", "x")), ("t0", "a b", ())):
        with pytest.raises(ValueError, match="a step cannot be"):
            Step(*step)
    with pytest.raises(ValueError, match="a kernel cannot do"):
        dataclasses.replace(GATED.chain(), forward=Graph((Step("t0", "system", ("x",)),), ("t0",)))


def with_chain(case, function, **changes):
    shape = case.spec.shape
    even = dataclasses.replace(case.spec.n, **dict.fromkeys(("lo", "hi", "typical"), shape.n + shape.n % 2))
    epilogue = Epilogue(True, chain=function.chain(case.spec.dtype))
    spec = dataclasses.replace(case.spec, n=even if function.paired else case.spec.n, epilogue=epilogue)
    return dataclasses.replace(case, spec=spec, **changes)


def contract_failures(cases, where, folder):
    failures = []
    for case, library in zip(cases, build_cases(cases, folder), strict=True):
        try:
            failures += [(case.config, x) for x in Harness(case.spec, 1, where).judge(library).failures]
        except Rejection as rejection:
            failures.append((str(case.spec), case.spec.dtype, case.config, str(rejection)))
    return failures


@pytest.mark.parametrize(
    ("target", "family"), [("cpu", "cpu"), *(("cuda", x) for x in ("wgmma", "direct", "mma", "simt", "gemv"))]
)
def test_random_kernels_with_random_chains_keep_the_contract(target, family, tmp_path):
    where = probe.resolve(target)
    device = probe.describe(where)
    if not FAMILIES[family].suits(KernelSpec.of(1, 1, 1), device):
        pytest.skip(f"{family} does not run on {device.arch}")
    count, sizes = (3, (100, (20, 300))) if target == "cpu" else (12, (700, (100, 600, 3000)))
    cases = [random_case(family, seed, device, *sizes) for seed in range(count)]
    cases = [with_chain(case, random_function(seed, case.spec.dtype)) for seed, case in enumerate(cases)]
    legal = [case for case in cases if not any(case.config.violations(case.spec, case.device))]
    assert len(legal) > count / 2
    assert contract_failures(legal, where, tmp_path) == []


@pytest.mark.parametrize("target", ["cuda"])
def test_chains_in_the_stores_that_random_kernels_seldom_take(target, tmp_path):
    where = probe.resolve(target)
    if (device := probe.describe(where)).arch != "sm_90a":
        pytest.skip("needs Hopper")
    of, by_tma = KernelSpec.of, {"overlap": 1, "block_n": 256, "stages": 4}
    narrow = wgmma_case(of(1500, 4016, 300, dtype="bfloat16"), device, **by_tma)
    stacked = wgmma_case(of(700, 1008, 72, batch=5, dtype="float16"), device, overlap=1)
    cases = [
        *(with_chain(narrow, function) for function in (swiglu(), residual("bfloat16"))),
        *(with_chain(stacked, random_function(seed, "float16")) for seed in (0, 1)),
        wgmma_case(of(1500, 4008, 300, dtype="bfloat16", bias=True, activation="gelu"), device, **by_tma),
        *(
            with_chain(wgmma_case(of(1500, 2002, 1100, transpose_b=True), device, **knobs), function)
            for knobs in ({}, {"register_split": 1}, {"register_split": 1, "swap_ab": 1}, {"split_k": 2})
            for function in (GATED, random_function(2))
        ),
    ]
    assert contract_failures(cases, where, tmp_path) == []


@pytest.mark.parametrize("target", ["cuda"])
def test_chains_in_tiles_that_leave_by_tma(target, tmp_path):
    where = probe.resolve(target)
    if (device := probe.describe(where)).arch != "sm_90a":
        pytest.skip("needs Hopper")
    of, tf32 = KernelSpec.of, {"promote_every": 16, "stages": 4}
    gelu = Function(lambda x, scale: torch.nn.functional.gelu(x) * scale, (EpilogueInput("mn"),))
    kinds = (EpilogueInput("bmn", "bfloat16"), EpilogueInput("n"), EpilogueInput("bm", "bool"))
    mixed = Function(lambda x, whole, columns, rows: torch.where(rows, x * columns, whole.float()), kinds)
    plain = [
        (wgmma_case(of(2100, 4004, 200, transpose_b=True), device, stages=5), mixed),  # several tiles for each block
        (wgmma_case(of(2101, 4004, 72), device, stages=5, cluster=1, register_split=1), mixed),
        (wgmma_case(of(1500, 2004, 1100), device, stages=5, stream_k=1), gelu),
        (wgmma_case(of(300, 500, 1100), device, stages=5, split_k=2), gelu),
        (wgmma_case(of(333, 200, 92, batch=40), device, block_m=64, block_n=64, stage_split=1), mixed),
        (wgmma_case(of(1500, 2004, 300, precision="tf32"), device, **tf32), residual()),
    ]
    cases = [with_chain(*pair) for pair in plain]
    assert all(case.config.stores_in_bulk(case.spec) for case in cases)
    assert contract_failures(cases, where, tmp_path) == []


def test_the_tuner_rejects_a_wrong_chain_and_a_wrong_derivative(tmp_path):
    where = probe.resolve("cpu")
    device = probe.describe(where)
    case = with_chain(random_case("cpu", 0, device, 60, (40,)), GATED)
    other = Function(lambda gate, up, scale, keep: GATED.apply(gate, up, scale, keep) * 1.001, GATED.operands, True)
    wrong = with_chain(case, other)
    with pytest.raises(Rejection, match="not the activation of their sums"):
        Harness(case.spec, 0, where).check(*build_cases([wrong], tmp_path))
    sources = [joined(backward_source(one.spec, device, "test"), "", header, set()) for one in (case, wrong)]
    right, planted = (build.library for build in build_all(sources, "cpu", tmp_path, 2))
    check_derivative(case.spec, right, 0, where)
    with pytest.raises(Rejection, match="gradients differ"):
        check_derivative(case.spec, planted, 0, where)
