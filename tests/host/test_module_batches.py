"""Modules tuned for stacks of matrices, and for vectors."""

import pytest
from module_support import EACH_ONCE, check_with_gradients, expects_general, family_for, normal


def shared_a(make_module, device):
    return make_module(device, "131x150", "2x3x150x77", family=family_for(device))


def test_stacks(make_module, device):
    module = make_module(device, "2x3x131x150", "2x3x77x150", transpose_b=True, family=family_for(device))
    a, b = normal(device, (2, 3, 131, 150), (2, 3, 77, 150))
    pairs = [(a, b), (a.flatten(0, 1), b.flatten(0, 1)), (a[:, :1], b[0]), (a[0, 0], b)]
    for x, y in pairs:
        assert module.which(x, y.mT) == "tuned"
        check_with_gradients(module.matmul, x, y.mT)
    assert module.launches == dict.fromkeys(EACH_ONCE, len(pairs))


def test_one_matrix_against_a_stack(make_module, device):
    module = shared_a(make_module, device)
    check_with_gradients(module.ModelNew(), *normal(device, (131, 150), (2, 3, 150, 77)))
    assert module.launches == EACH_ONCE


@expects_general
def test_a_kernel_for_one_shared_matrix_is_not_given_several(make_module, device):
    module = shared_a(make_module, device)
    a, b = normal(device, (6, 131, 150), (6, 150, 77))
    check_with_gradients(module.matmul, a[:1], b)
    check_with_gradients(module.matmul, a, b)
    assert module.which(a, b) == "general"
    assert module.launches == {"forward": 1, "grad_a": 2, "grad_b": 1, "general": 2}


@pytest.mark.parametrize(("a", "b"), [("131x150", "150"), ("150", "3x150x77")])
def test_vectors(make_module, device, a, b):
    module = make_module(device, a, b)
    check_with_gradients(module.ModelNew(), *normal(device, *([int(size) for size in x.split("x")] for x in (a, b))))
    assert module.launches == EACH_ONCE
