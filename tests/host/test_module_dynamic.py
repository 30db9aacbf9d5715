"""Modules tuned with --dynamic-rows."""

import subprocess

import pytest
import torch
from module_support import (
    EACH_ONCE,
    K,
    N,
    assert_product,
    check_with_gradients,
    folder_of,
    forcing_repair,
    import_anew,
    normal,
    ragged,
    same_bits,
    warnings_of,
)

ROWS = (1, 2, 17, 257, 1024)


@pytest.fixture
def module(make_module, device):
    return ragged(make_module, device, transpose_b=True, dynamic_rows=True)


@pytest.mark.parametrize("leading", [(), *[(rows,) for rows in ROWS], (3, 5, 7)], ids=str)
def test_any_leading_sizes_run_the_winners(module, device, leading):
    a, b = normal(device, (*leading, K), (N, K))
    with warnings_of(module) as said:
        check_with_gradients(module.matmul, a, b.T)
    assert (module.which(a, b.T), module.launches, said) == ("tuned", EACH_ONCE, [])


def test_no_rows_give_a_gradient_of_zeros(module, device):
    a, b = normal(device, (0, K), (N, K))
    with warnings_of(module) as said:
        check_with_gradients(module.matmul, a, b.T)
    assert (module.launches, said) == ({"general": 1}, [])


@pytest.mark.parametrize("repaired", [None, 100, 2], ids=["no_repair", "sparse_repair", "dense_repair"])
def test_a_row_has_the_same_bits_in_any_batch(module, device, repaired):
    a, b, grad = normal(device, (1024, K), (K, N), (1024, N))
    if repaired:  # every so many rows; in grad_a, likewise
        hard, b = forcing_repair(a, b)
        a[1::repaired], grad[1::repaired, 0], b[:, 0] = hard[1::repaired], 1e15, 0

    def results(rows):
        x = a[rows].requires_grad_()
        c = module.matmul(x, b)
        return c, torch.autograd.grad(c, x, grad[rows])[0]

    whole = results(slice(None))
    assert_product(whole[0], a, b)
    assert_product(whole[1], grad, b.T)
    parts = [slice(start, start + count) for count in ROWS[:-1] for start in (0, 1, 301)]
    for rows in parts:
        assert all(map(same_bits, results(rows), (x[rows] for x in whole))), rows
    assert module.launches == {"forward": 1 + len(parts), "grad_a": 1 + len(parts)}


def test_nothing_is_compiled_after_the_first_call(module, device, monkeypatch):
    module = import_anew(folder_of(module))
    module.matmul(*normal(device, (3, K), (K, N)))
    module.go_native()
    monkeypatch.setattr(subprocess, "Popen", lambda command, **options: pytest.fail(f"ran {command}"))
    for rows in ROWS:
        check_with_gradients(module.matmul, *normal(device, (rows, K), (K, N)))
    assert module.launches == {"forward": 6, "grad_a": 5, "grad_b": 5}


@pytest.mark.parametrize(("b", "keeps_flag"), [((7, 9), True), ((2, 7, 9), False)])
def test_the_suggested_command_is_one_that_tune_accepts(module, device, b, keeps_flag):
    with warnings_of(module) as said:
        module.matmul(*normal(device, (2, 5, 7), b))
    assert ["--dynamic-rows" in message for message in said] == [keeps_flag]
    assert module.launches == {"general": 1}


def test_row_counts_past_32_bits_are_refused(module, device):
    a, b = normal(device, (1, K), (K, N))
    with pytest.raises(ValueError, match="expected sizes of at most"):
        module.matmul(a.expand(2**32 + 1, K), b)
    assert not module.launches
