"""A gated pair on two weights, which its kernel reads where they lie."""

import random
import sys
from dataclasses import replace

import pytest
import torch
from module_support import PATHS, exact, expects_general, forcing_repair, normal, on_path

from cases import Case, build_cases, described, wgmma_case
from chains import Function, swiglu
from gemmsmith.ops.matmul.epilogue import Epilogue
from gemmsmith.ops.matmul.graph import EpilogueInput
from gemmsmith.ops.matmul.runtime.convention import SLOTS
from gemmsmith.ops.matmul.runtime.kernel import Launcher
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.operator import ranked_configs
from gemmsmith.runtime.plan import Input as Read
from gemmsmith.runtime.plan import Layout

pytestmark = [expects_general, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
SCALED = Function(lambda gate, up, scale: torch.tanh(gate) * up * scale, (EpilogueInput("mn"),), paired=True)


def on_torch(x, gate, up, bias, scale):
    return SCALED.apply(x @ gate + bias[0::2], x @ up + bias[1::2], scale)


@pytest.fixture
def module(make_module, device):
    return make_module(device, "20x40", "24x40", transpose_b=True, bias=True, chain=SCALED.chain())


@pytest.fixture
def copies(module, monkeypatch):
    gated = sys.modules[type(module._layer).__module__]  # the folder's own copy
    made, interleaved = [], gated.interleaved
    monkeypatch.setattr(gated, "interleaved", lambda *weights: made.append(1) or interleaved(*weights))
    return made


def tensors(device, rows=(20,), n=12, order=1):
    x, weights, bias, scale = normal(device, (*rows, 40), (2, n, 40), (2 * n,), (*rows, n))
    return [x / 6, *[w.T for w in weights][::order], bias, scale]


def with_gradients(function, given):
    y, leaves = function(*given), [x for x in given if x.requires_grad]
    return [x.double() for x in (y, *(torch.autograd.grad(y.square().sum(), leaves) if leaves else ()))]


def assert_right(function, given):
    torch.testing.assert_close(
        with_gradients(function, given), with_gradients(on_torch, exact(*given)), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("rows", "n"), [((20,), 12), ((1,), 12), ((), 12), ((2, 35), 133)])
def test_inference_copies_nothing_whichever_weight_is_first_in_memory(module, device, copies, path, rows, n):
    with on_path(path, module):
        for order in (1, -1, 1):
            assert_right(module.gated, tensors(device, rows, n, order))
    assert not copies and module.launches.total() == 3


@pytest.mark.parametrize("trained", ["01234", "1", "2", "0", "3", "4"])
def test_gradients(module, device, trained):
    assert_right(module.gated, [x.requires_grad_(str(at) in trained) for at, x in enumerate(tensors(device))])


def test_weights_that_no_kernel_can_read_in_place_are_copied(module, device, copies):
    x, gate, up, *others = tensors(device)
    shifted = torch.cat([up.new_zeros(1), up.T.flatten()])[1:].view(12, 40).T
    for pair in ((gate, gate), (gate, up.contiguous()), (gate, shifted), (gate[None], up[None])):
        assert_right(module.gated, [x, *pair, *others])
    assert len(copies) == (4 if device == "cuda" else 3)  # a CPU reads the shifted one in place
    assert_right(module.gated, [x, gate.contiguous(), up.contiguous(), *others])
    with pytest.raises(ValueError, match="one shape"):
        module.gated(x, gate, up[:, :5], *others)


def test_compiled_calls_transforms_and_second_derivatives(module, device, copies):
    compiled, given = torch.compile(module.gated, fullgraph=True, backend="aot_eager", dynamic=True), tensors(device)
    assert_right(compiled, given)
    assert not copies
    torch.testing.assert_close(*(torch.func.jvp(f, tuple(given), tuple(given)) for f in (module.gated, on_torch)))
    assert_right(compiled, [x.requires_grad_() for x in given])

    def second(function):
        (slope,) = torch.autograd.grad(function(*given).square().sum(), given[0], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), given)

    torch.testing.assert_close(second(module.gated), second(on_torch), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("target", "family"), [("cuda", x) for x in ("wgmma", "mma", "simt", "gemv")])
def test_every_way_of_loading_gives_the_bits_of_one_matrix(target, family, dtype, tmp_path):
    where, device = described(target, family)
    m, n, k = 7 if family == "gemv" else 300, 1008, 1096
    spec = KernelSpec.of(m, n, k, transpose_b=True, dtype=dtype)
    spec = replace(spec, epilogue=Epilogue(True, chain=swiglu().chain(dtype)))
    outlines = {config.outline: config for config in reversed(ranked_configs(spec, device, family))}
    cases = [Case(spec, config, device) for config in random.Random(0).sample([*outlines.values()], 3)]
    if family == "wgmma":
        ways = (
            [{"register_split": 1, "swap_ab": 1}, {"split_k": 2}]
            if spec.scaled
            else [{"overlap": 1, "block_n": 256, "stages": 4}]
        )
        cases += [wgmma_case(spec, device, **knobs) for knobs in ways]
    a, b, bias = (x.to(getattr(torch, dtype)) for x in normal(where, (m, k), (n, k), (n,)))
    a, b = forcing_repair(a, b.T) if spec.scaled else (a, b.T)
    for case, library in zip(cases, build_cases(cases, tmp_path), strict=True):
        layouts = [Layout((m, width), a.dtype) for width in (n // 2, n)]
        plan = Launcher(spec.kernel(""), library).plan((a, b, bias), layouts, activate=True)
        apart, results = plan._replace(inputs=[*plan.inputs, Read(SLOTS["b_odd"])]), [plan.run((a, b, bias))]
        for order in ([0, 1], [1, 0]):
            weights = torch.stack([b.T[half::2] for half in order])
            results.append(apart.run((a, weights[order[0]].T, bias, weights[order[1]].T)))
        for result in results[1:]:
            torch.testing.assert_close(result, results[0], rtol=0, atol=0, msg=str(case.config))
