"""A generated module under autograd and torch.func."""

import pytest
import torch
from module_support import (
    EACH_ONCE,
    PATHS,
    K,
    M,
    N,
    assert_close,
    assert_product,
    check_with_gradients,
    exact,
    expects_general,
    normal,
    on_path,
    operands,
    ragged,
    warnings_of,
)
from torch import func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint


@pytest.fixture(params=PATHS)
def module(request, make_module, device):
    with on_path(request.param, ragged(make_module, device)) as module:
        yield module


@pytest.mark.parametrize(("for_a", "for_b"), [(True, False), (False, True), (True, True)])
def test_only_what_is_needed_is_saved_and_computed(module, device, for_a, for_b):
    a, b = operands(device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()) or x, lambda x: x):
        c = module.matmul(a.requires_grad_(for_a), b.requires_grad_(for_b))
    c.sum().backward()
    assert saved == [a.data_ptr()] * for_b + [b.data_ptr()] * for_a
    assert set(module.launches.elements()) == {"forward", *["grad_a"] * for_a, *["grad_b"] * for_b}


@pytest.mark.parametrize("leaves", [True, False])
@pytest.mark.parametrize("role", ["grad_a", "grad_b"])
def test_a_gradient_that_is_not_asked_for_is_not_computed(module, device, role, leaves):
    a, b = (x if leaves else x.clone() for x in operands(device, grad=True))
    (grad,) = normal(device, (M, N))
    asked, factors = (a, (grad, b.T)) if role == "grad_a" else (b, (a.T, grad))
    c = module.matmul(a, b)
    assert_product(torch.autograd.grad(c, asked, grad, retain_graph=True)[0], *factors)
    c.backward(grad, inputs=[asked])
    assert_product(asked.grad, *factors)
    assert module.launches == {"forward": 1, role: 2}


def test_double_backward_stays_on_the_winners(module, device):
    def penalty_gradients(matmul, a, b):
        first = torch.autograd.grad(matmul(a, b).square().sum(), (a, b), create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), (a, b))

    a, b = operands(device, grad=True)
    assert_close(penalty_gradients(module.matmul, a, b), penalty_gradients(torch.matmul, *exact(a, b)))
    assert module.launches == {"forward": 3, "grad_a": 3, "grad_b": 3}


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_without_gradients(module, device, mode):
    weight = torch.nn.Parameter(operands(device)[1])
    with mode():
        a = operands(device)[0].clone()
        c = module.matmul(a, weight)
    assert not c.requires_grad
    assert_product(c, a, weight)
    assert_product(module.matmul(a, weight.detach()), a, weight)
    assert module.launches == {"forward": 2}


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(module, device, reentrant):
    a, b = operands(device, grad=True)
    checkpoint(lambda a, b: module.matmul(a, b).square(), a, b, use_reentrant=reentrant).sum().backward()
    x, y = exact(a, b)
    assert_close((a.grad, b.grad), torch.autograd.grad((x @ y).square().sum(), (x, y)))
    assert module.launches == EACH_ONCE | {"forward": 2}


def test_the_result_may_be_changed_in_place(module, device):
    check_with_gradients(lambda a, b: module.matmul(a, b).neg_().neg_(), *operands(device))
    assert module.launches == EACH_ONCE


def test_an_operand_changed_before_backward_is_noticed(module, device):
    a, b = operands(device, grad=True)
    c = module.matmul(a, b)
    a.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        c.sum().backward()
    assert module.launches == {"forward": 1}


def test_no_backward_leaves_gradients_to_the_general_kernel(make_module, device):
    module = ragged(make_module, device, backward=False)
    with warnings_of(module) as said:
        for _ in range(2):
            check_with_gradients(module.matmul, *operands(device))
    assert len(said) == 1
    assert "--no-backward" in said[0]
    assert module.launches == {"forward": 2, "general": 4}


def loss_of(matmul):
    return lambda a, b: matmul(a, b).square().sum()


def two(x):
    return torch.stack([x, x.flip(0)])


def dual_tangent(matmul, a, b):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(matmul(forward_ad.make_dual(a, a.flip(0)), b)).tangent


def batched_gradients(matmul, a, b):
    c = matmul(a.requires_grad_(), b)
    return torch.autograd.grad(c, a, two(c.detach()), is_grads_batched=True)


TRANSFORMS = {
    "grad": (lambda f, a, b: func.grad(loss_of(f), (0, 1))(a, b), EACH_ONCE),
    "grad_of_one": (lambda f, a, b: [func.grad(loss_of(f), 1)(a, b)], {"forward": 1, "grad_b": 1}),
    "vjp": (lambda f, a, b: func.vjp(f, a, b)[1](a[:, :N]), EACH_ONCE),
    "vmap_both": (lambda f, a, b: [func.vmap(f)(two(a), two(b))], {"forward": 2}),
    "vmap_inner": (lambda f, a, b: [func.vmap(f, (None, 2))(a, two(b).movedim(0, 2))], {"forward": 2}),
    "vmap_rows": (lambda f, a, b: [func.vmap(f, (0, None))(a, b)], {"forward": 1}),
    "vmap_twice": (lambda f, a, b: [func.vmap(func.vmap(f, (0, None)), (None, 0))(two(a), two(b))], {"forward": 4}),
    "vmap_other": (lambda f, a, b: [func.vmap(f)(two(a[:9]), two(b))], {"general": 1}),
    "per_sample": (
        lambda f, a, b: [func.vmap(func.grad(loss_of(f), 1), (0, None))(two(a), b)],
        {"forward": 2, "grad_b": 2},
    ),
    "grad_of_vmap": (lambda f, a, b: [func.grad(loss_of(func.vmap(f)))(two(a), two(b))], {"forward": 2, "grad_a": 2}),
    "jvp": (lambda f, a, b: func.jvp(f, (a, b), (a.flip(0), b.flip(1))), {"forward": 3}),
    "dual": (lambda f, a, b: [dual_tangent(f, a, b)], {"forward": 2}),
    "batched_gradients": (batched_gradients, {"forward": 1, "grad_a": 2}),
}


@expects_general
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(module, device, name):
    transform, launches = TRANSFORMS[name]
    a, b = operands(device)
    assert_close(transform(module.matmul, a, b), transform(torch.matmul, *exact(a, b)))
    assert module.launches == launches


@expects_general
def test_hessian(module, device):
    a, b = normal(device, (3, K), (K, 2))
    got = func.hessian(loss_of(module.matmul))(a[:, :4], b[:4])
    assert_close([got], [func.hessian(loss_of(torch.matmul))(*exact(a[:, :4], b[:4]))])
    assert set(module.launches) == {"general"}


def test_backward_through_vmap(module, device):
    a, b = operands(device)
    check_with_gradients(func.vmap(module.matmul, (0, None)), two(a), b)
    assert set(module.launches) == set(EACH_ONCE)
