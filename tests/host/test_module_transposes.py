"""Modules tuned for transposed operands."""

import pytest
import torch
from module_support import EACH_ONCE, K, M, N, assert_close, check_with_gradients, exact, normal, operands, ragged


@pytest.fixture(params=["nn", "nt", "tn", "tt"])
def transposes(request):
    return [letter == "t" for letter in request.param]


@pytest.fixture
def module(make_module, device, transposes):
    return ragged(make_module, device, *transposes)


def stored(device, transposes):
    return normal(device, (K, M) if transposes[0] else (M, K), (N, K) if transposes[1] else (K, N), grad=True)


def used(transposes, *tensors):
    return [x.T if transposed else x for x, transposed in zip(tensors, transposes, strict=True)]


def test_the_tuned_layout_and_a_dense_one_run_the_winners(module, device, transposes):
    model = module.ModelNew()
    check_with_gradients(lambda a, b: model(*used(transposes, a, b)), *used(transposes, *stored(device, transposes)))
    check_with_gradients(module.matmul, *operands(device))
    assert module.which(*operands(device)) == "tuned"
    assert module.launches == dict.fromkeys(EACH_ONCE, 2)


def test_a_training_step_copies_nothing(module, device, transposes):
    (a, b), (grad,) = stored(device, transposes), normal(device, (M, N))
    with torch.autograd.profiler.profile() as profile:
        module.ModelNew()(a, b).backward(grad)
    assert "aten::copy_" not in {event.name for event in profile.function_events}
    assert (a.grad.stride(), b.grad.stride()) == (a.stride(), b.stride())
    assert module.launches == EACH_ONCE


def test_double_backward(module, device, transposes):
    def penalty_gradients(model, a, b):
        first = torch.autograd.grad(model(a, b).square().sum(), (a, b), create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), (a, b))

    a, b = stored(device, transposes)
    wants = penalty_gradients(lambda a, b: torch.matmul(*used(transposes, a, b)), *exact(a, b))
    assert_close(penalty_gradients(module.ModelNew(), a, b), wants)
    assert module.launches == dict.fromkeys(EACH_ONCE, 3)
