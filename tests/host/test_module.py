"""A generated module's matmul: layouts, edges, refusals, the general kernel and autocast."""

import copy
import itertools
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from module_support import (
    EACH_ONCE,
    K,
    M,
    N,
    assert_product,
    check_with_gradients,
    expects_general,
    normal,
    operands,
    ragged,
    same_bits,
    warnings_of,
)

from support import fresh


@pytest.fixture
def module(make_module, device):
    return ragged(make_module, device)


def among_nans(x, shape, index):
    view = x.new_full(shape, torch.nan)[index]
    return view.copy_(x.reshape(view.shape)).view(x.shape)


def offset_by(x, elements):
    return among_nans(x, (x.numel() + 8,), slice(elements, elements + x.numel()))


LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T.contiguous().T,
    "sliced": lambda x: among_nans(x, (2 * len(x), 3 * x.shape[1]), (slice(None, None, 2), slice(1, None, 3))),
    "padded": lambda x: among_nans(x, (len(x), x.shape[1] + 10), (slice(None), slice(x.shape[1]))),
    "padded_transposed": lambda x: LAYOUTS["padded"](x.T).T,
    "expanded_row": lambda x: x[:1].expand_as(x),
    "expanded_column": lambda x: x[:, :1].expand_as(x),
    "expanded_scalar": lambda x: x[0, 0].expand_as(x),
    "overlapping": lambda x: x.as_strided(x.shape, (2, 1)),
    "offset_1": lambda x: offset_by(x, 1),
    "offset_3": lambda x: offset_by(x, 3),
    "lazily_negated": torch._neg_view,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_runs_the_winners(module, device, layout):
    def results(a, b, grad):
        a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
        c = module.matmul(a, b)
        return c, *torch.autograd.grad(c, (a, b), grad)

    dense = normal(device, (M, K), (K, N), (M, N))
    check_with_gradients(module.matmul, *dense)
    views = [LAYOUTS[layout](x) for x in dense]
    wants = results(*(torch.empty(x.shape, device=device).copy_(x) for x in views))  # first, and aligned
    with warnings_of(fresh(module)) as said:
        assert all(map(same_bits, results(*views), wants))
    assert (module.which(*views[:2]), module.launches, said) == ("tuned", EACH_ONCE, [])


@expects_general
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_runs_the_general_kernel(module, device, layout):
    dense = normal(device, (37, 52), (52, 44), (37, 44))
    a, b, grad = map(LAYOUTS[layout], dense)
    check_with_gradients(module.matmul, *dense)
    check_with_gradients(module.matmul, a, dense[1], grad)
    check_with_gradients(module.matmul, dense[0], b, grad)
    assert (module.which(a, b), module.launches) == ("general", {"general": 9})


@pytest.mark.parametrize("loss", ["sum", "cat", "sgn"])
def test_gradients_arrive_in_any_layout(module, device, loss):
    a, b = operands(device, grad=True)
    (weights,) = normal(device, (M, N + 3))
    c = module.matmul(a, b)
    if loss == "sum":
        total, grad = c.sum(), torch.ones_like(c)
    elif loss == "cat":
        total, grad = (torch.cat([weights[:, :3], c], 1) * weights).sum(), weights[:, 3:]
    else:  # its gradient is a zero tensor that has no memory
        total, grad = c.sgn().sum(), torch.zeros_like(c)
    total.backward()
    assert_product(a.grad, grad, b.T)
    assert_product(b.grad, a.T, grad)
    assert module.launches == EACH_ONCE


def test_operands_are_untouched_and_results_repeat(module, device):
    a, b = operands(device)
    first, second = module.matmul(a, b), module.matmul(a, b)
    assert first.data_ptr() != second.data_ptr()
    assert first.is_contiguous()
    assert all(map(same_bits, (first, a, b), (second, *operands(device))))
    assert module.launches == {"forward": 2}


@expects_general
@pytest.mark.parametrize(("m", "n", "k"), list(itertools.product((0, 1, 5), repeat=3)))
def test_sizes_of_zero_and_one(module, device, m, n, k):
    check_with_gradients(module.matmul, *normal(device, (m, k), (k, n)))
    assert +module.launches == ({"general": count} if (count := bool(m * n) + bool(m * k) + bool(k * n)) else {})


@st.composite
def shape_pairs(draw):
    """Shapes that torch.matmul accepts: vectors, matrices, and stacks that broadcast."""
    m, n, k = (draw(st.sampled_from([1, 2, 3, 8, 17, 33, 0])) for _ in range(3))
    stack = draw(st.lists(st.sampled_from([2, 3, 1, 2, 3, 0]), max_size=3))

    def side(*matrix):
        if draw(st.integers(0, 5)) == 5:
            return (k,)
        return (*(draw(st.sampled_from([size, 1])) for size in stack[draw(st.integers(0, len(stack))) :]), *matrix)

    return side(m, k), side(k, n)


@expects_general
@given(shapes=shape_pairs(), data=st.data())
def test_any_rank_and_broadcasting(make_module, device, shapes, data):
    module = ragged(make_module, device)
    orders = [data.draw(st.permutations(range(len(shape)))) for shape in shapes]
    a, b = (
        torch.empty_permuted(x.shape, order, device=device).copy_(x)
        for x, order in zip(normal(device, *shapes), orders, strict=True)
    )
    check_with_gradients(module.matmul, a, b)
    assert module.which(a, b) == "general"
    assert set(module.launches) <= {"general"}
    assert module.launches["general"] == 3 or 0 in a.shape + b.shape


def test_leading_sizes_fold_into_the_tuned_rows(module, device):
    a, b = normal(device, (7, 29, K), (1, 1, K, N))
    check_with_gradients(module.matmul, a, b)
    assert (module.which(a, b), module.launches) == ("tuned", EACH_ONCE)


REFUSALS = {
    "float64": (lambda a, b: (a.double(), b.double()), TypeError, "expected torch.float32 tensors, got torch.float64"),
    "one_half": (lambda a, b: (a, b.half()), TypeError, "expected torch.float32 tensors, got torch.float16"),
    "integers": (lambda a, b: (a.int(), b.int()), TypeError, "expected torch.float32 tensors, got torch.int32"),
    "no_tensor": (lambda a, b: (a, [[1.0]]), TypeError, "expected tensors, got list"),
    "sparse": (lambda a, b: (a.to_sparse(), b), TypeError, "expected dense tensors"),
    "meta": (lambda a, b: (a, b.to("meta")), ValueError, "expected tensors on one device, got .* and meta"),
    "inner": (lambda a, b: (a, b[1:]), ValueError, f"expected B to have {K} rows, got {K - 1}"),
    "batch": (lambda a, b: (a.expand(2, M, K), b.expand(3, K, N)), ValueError, "expected 2 or 1, got 3"),
    "scalar": (lambda a, b: (a[0, 0], b), ValueError, "expected operands with at least one dimension"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_wrong_operands_are_refused(module, device, case):
    spoil, error, message = REFUSALS[case]
    for function in (module.matmul, module.which):
        with pytest.raises(error, match=message):
            function(*spoil(*operands(device)))
    assert not module.launches


def test_sizes_past_32_bits_are_refused(module, device):
    one = torch.ones(1, device=device).expand(2**31)
    with pytest.raises(ValueError, match="expected sizes of at most 2000000000"):
        module.matmul(one, one)
    assert not module.launches


def test_other_sizes_warn_once_and_name_the_command(module, device):
    a, b = normal(device, (5, 7), (9, 7))
    with warnings_of(module) as said:
        check_with_gradients(module.matmul, a, b.T)
        check_with_gradients(module.matmul, b, a.T)
    assert len(said) == 1
    assert said[0].endswith("gemmsmith tune 5x7 9x7 --transpose-b" + " --device cpu" * (device == "cpu"))
    assert module.launches == {"general": 6}


def test_no_product_is_left_to_torch(module, device):
    a, b = operands(device, grad=True)
    with torch.autograd.profiler.profile() as profile:
        module.matmul(a, b).sum().backward()
    names = {event.name for event in profile.function_events}
    assert "aten::sum" in names
    assert not names & {"aten::mm", "aten::bmm", "aten::matmul", "aten::addmm", "aten::mv", "aten::dot"}
    assert module.launches == EACH_ONCE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
def test_autocast_rounds_like_torch_and_warns_once(module, device, dtype):
    a, b = operands(device, grad=True)
    grad = normal(device, (M, N))[0].to(dtype)
    with warnings_of(module) as said:
        with torch.autocast(device, dtype):
            c, mixed = module.matmul(a, b), module.matmul(a.to(dtype), b)
            assert c.dtype is (a[:1] @ b).dtype
            with pytest.raises(TypeError, match="float64"):
                module.matmul(a.double(), b.double())
        c.backward(grad)
    assert torch.equal(c, mixed)
    assert_product(c, a.to(dtype), b.to(dtype))
    assert_product(a.grad, grad, b.to(dtype).T, dtype)
    assert_product(b.grad, a.to(dtype).T, grad, dtype)
    assert a.grad.dtype is b.grad.dtype is torch.float32
    assert said == [f"autocast asks for {dtype}, but these kernels were tuned for torch.float32"]
    assert module.launches == EACH_ONCE | {"forward": 2}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_model_survives_duplication(module, device, duplicate):
    model = module.ModelNew()
    model(*operands(device))
    check_with_gradients(duplicate(model), *operands(device))
    assert module.launches == EACH_ONCE | {"forward": 2}


def test_a_bounded_number_of_shapes_is_remembered(module, device, monkeypatch):
    monkeypatch.setattr(module._runtime.plan, "MOST_REMEMBERED", 3)
    (a,) = normal(device, (M, K + 10))
    b = operands(device)[1]
    for stride in range(K + 1, K + 10):
        view = a.as_strided((M, K), (stride, 1))
        assert_product(module.matmul(view, b), view, b)
    assert len(module._kernels.routes) <= 3
    assert module.launches == {"forward": 9}
