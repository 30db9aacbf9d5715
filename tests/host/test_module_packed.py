"""Weights that stay packed give the same bits, and never stale ones."""

import copy
import gc
import multiprocessing
import pickle
import weakref
from functools import partial

import pytest
import torch
from fused_support import emit_fused, tensors
from module_support import PATHS, K, M, N, expects_general, import_anew, normal, on_path, ragged, same_bits

from gemmsmith.ops.matmul.runtime.packed import MOST_GROWTH

pytestmark = expects_general


@pytest.fixture(params=PATHS)
def module(request, make_module, device):
    module = ragged(make_module, device, transpose_b=True, bias=True, activation="gelu", dynamic_rows=True)
    module.keep_packed()
    with on_path(request.param, module), torch.no_grad():
        yield module


@pytest.fixture
def x(device):
    return normal(device, (M, K))[0]


@pytest.fixture
def layer(module, x):
    """Its weight has been packed."""
    layer = module.Linear(device=x.device)
    module.keep_packed(layer)
    layer(x)
    return layer


def is_current(module, layer, x):
    """Whether the layer gives the bits of a weight that does not stay packed."""
    return same_bits(layer(x), module.linear(x, layer.weight.clone(), layer.bias))


def copies(module):
    marks = [marked for part in getattr(module, "_parts", [module]) for marked in part._native.packed.marked.values()]
    return [one.memory for marked in marks for one in marked.copies.values()]


def uses_a_copy(module, call):
    """Whether the call's result changes while the packed copies are damaged."""
    before, kept = call(), [(memory, memory[:64].clone()) for memory in copies(module)]
    with torch.inference_mode():
        for memory, _ in kept:
            memory[:64] = 60
        after = call()
        for memory, start in kept:
            memory[:64] = start
    return not same_bits(before, after)


def test_a_named_weight_is_packed_once_and_no_other(module, layer, x):
    assert is_current(module, layer, x)
    assert uses_a_copy(module, lambda: layer(x)) and uses_a_copy(module, lambda: module.matmul(x, layer.weight.T))
    assert not uses_a_copy(module, lambda: module.linear(x, layer.weight.clone()))
    module.drop_packed(layer.weight)
    assert not uses_a_copy(module, lambda: layer(x))


def test_gradients_are_those_of_the_weight_as_it_is(module, layer, x):
    layer.weight.data.neg_()
    with torch.enable_grad():
        x, weights = x.clone().requires_grad_(), (layer.weight, layer.weight.detach().clone())
        assert same_bits(*(torch.autograd.grad(module.linear(x, weight).square().sum(), x)[0] for weight in weights))


def optimise(layer, **options):
    layer.weight.grad = torch.ones_like(layer.weight)
    torch.optim.SGD([layer.weight], lr=0.1, **options).step()


def optimise_compiled(layer):
    layer.weight.grad = torch.ones_like(layer.weight)
    optimiser = torch.optim.AdamW([layer.weight], lr=0.1, fused=True)
    torch.compiler.reset()
    torch.compile(lambda: optimiser.step(), backend="eager")()


def in_inference_mode(layer):
    with torch.inference_mode():
        layer.weight.neg_()


def merge_adapter(layer):
    """As peft does."""
    up, down = normal(layer.weight.device, (N, 4), (4, K))
    layer.weight.data += 1e-3 * up @ down


CHANGES = {
    "uncounted": lambda layer: layer.weight.data.neg_(),
    "merged_adapter": merge_adapter,
    "dlpack": lambda layer: torch.from_dlpack(layer.weight.detach()).mul_(2),
    "storage": lambda layer: layer.weight.untyped_storage().copy_((-layer.weight).untyped_storage()),
    "in_place": lambda layer: layer.weight.neg_(),
    "view": lambda layer: layer.weight.detach().T[3].zero_(),
    "inference_mode": in_inference_mode,
    "data": lambda layer: setattr(layer.weight, "data", -layer.weight),
    "data_of_the_same_memory": lambda layer: setattr(layer.weight, "data", layer.weight.data.view(K, N).T),
    "to": lambda layer: layer.half().float(),
    "state_dict": lambda layer: layer.load_state_dict({name: -x for name, x in layer.state_dict().items()}),
    "swap": lambda layer: torch.utils.swap_tensors(layer.weight, torch.nn.Parameter(-layer.weight)),
    "optimiser": optimise,
    "fused_optimiser": lambda layer: optimise(layer, fused=True),
    "compiled_optimiser": optimise_compiled,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_seen(module, layer, x, change):
    before = layer(x)
    change(layer)
    assert is_current(module, layer, x) and is_current(module, layer, x) and not same_bits(before, layer(x))


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("path", PATHS)
def test_a_write_by_another_process_is_seen(make_module, path):
    module, (x, weight) = ragged(make_module, "cpu"), normal("cpu", (M, K), (K, N))
    module.keep_packed(weight.share_memory_())
    with on_path(path, module):
        before = module.matmul(x, weight)
        writer = multiprocessing.get_context("fork").Process(target=weight.numpy().__imul__, args=(-1,))
        writer.start()
        writer.join()
        assert same_bits(module.matmul(x, weight), -before)


def test_a_change_is_seen_by_a_call_on_the_weights_data(module, layer, x):
    module.linear(x, layer.weight.data)
    layer.weight.neg_()
    assert same_bits(*(module.linear(x, weight) for weight in (layer.weight.data, layer.weight.clone())))


@pytest.mark.parametrize("changed", [0, 1])
def test_a_change_to_either_of_two_tied_weights_is_seen(module, layer, x, changed):
    tied = module.Linear(device=x.device)
    tied.weight.data = layer.weight.data
    module.keep_packed(tied)
    layer(x), tied(x)
    (layer, tied)[changed].weight.neg_()
    assert is_current(module, layer, x) and is_current(module, tied, x)


def test_dropping_a_weight_keeps_its_neighbour_packed(module, x):
    dropped, kept = torch.ones(2, N + 3, K, device=x.device)[:, :N]
    module.keep_packed(dropped, kept)
    module.drop_packed(dropped)
    assert [uses_a_copy(module, partial(module.linear, x, weight)) for weight in (dropped, kept)] == [False, True]


def test_a_copy_that_would_be_mostly_padding_is_not_kept(make_module):
    module, (x, weight) = ragged(make_module, "cpu"), normal("cpu", (512, 2, 16), (512, 16, 16))
    module.keep_packed(weight)
    before = len(copies(module))
    assert same_bits(module.matmul(x, weight), module.matmul(x, weight.clone())) and len(copies(module)) == before


def test_other_rows_and_layouts_of_a_weight_give_the_same_bits(module, layer, x):
    plain = layer.weight.clone()
    for rows in (M, 1, 64, M):
        assert same_bits(module.linear(x[:rows], layer.weight), module.linear(x[:rows], plain))
    assert same_bits(module.linear(x, layer.weight._neg_view()), module.linear(x, -plain))


def test_a_neighbour_in_the_same_storage_is_not_taken(module, x):
    ours, neighbour = torch.ones(2, N + 3, K, device=x.device)[:, :N]
    module.keep_packed(ours)
    assert not uses_a_copy(module, lambda: module.linear(x, neighbour))


def test_copies_go_with_the_weight_and_stay_out_of_pickles(module, x):
    gc.collect()
    layer = module.Linear(device=x.device)
    size = len(pickle.dumps(layer.weight))
    module.keep_packed(layer)
    with torch.inference_mode():
        layer(x)
    (kept,) = map(weakref.ref, copies(module))
    assert len(pickle.dumps(layer.weight)) == size and is_current(module, copy.deepcopy(layer), x)
    del layer
    assert kept() is None and not module._native.packed.marked


def test_many_views_of_a_weight_hold_a_bounded_memory(make_module):
    module, (x, weight) = ragged(make_module, "cpu"), normal("cpu", (3, 256), (256, 256))
    module.keep_packed(weight)
    module.matmul(x, weight)
    (one,), held = copies(module), []
    for rows in range(200, 240):
        assert same_bits(*(module.matmul(x[:, :rows], b[:rows]) for b in (weight, weight.clone())))
        held.append(sum(map(len, copies(module))))
    assert len(one) < max(held) <= (MOST_GROWTH + 1) * len(one)


def test_what_cannot_be_watched_is_refused(module, device):
    with torch.inference_mode(), pytest.raises(ValueError, match="inference tensor"):
        module.keep_packed(torch.ones(N, K, device=device))
    for other in (torch.ones(N, K, device="meta"), torch.ones(N, K).to_sparse(), [1.0]):
        with pytest.raises(TypeError, match="expected modules, or dense tensors"):
            module.keep_packed(other)


def test_a_fused_folder_keeps_weights_packed(tmp_path):
    module, (*others, down) = import_anew(emit_fused(tmp_path)), [x.detach() for x in tensors("cpu")]
    module.keep_packed(down)
    assert uses_a_copy(module, lambda: module.fused(*others, down))
    down.data.neg_()
    assert same_bits(module.fused(*others, down), module.fused(*others, down.clone()))
    module.drop_packed(down)
    assert not copies(module)
