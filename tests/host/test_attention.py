"""A folder's `attention` is F.scaled_dot_product_attention."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attention_support import SIZE, emit_attention, in_float64, leaves, step

CLOSE = {"rtol": 1e-5, "atol": 1e-5}
LAYOUTS = {
    "dense": lambda x: x,
    "heads together": lambda x: x.transpose(0, -2).contiguous().transpose(0, -2),
    "slice of a packed tensor": lambda x: torch.cat([x, x, x], -1)[..., x.shape[-1] : 2 * x.shape[-1]],
    "unaligned": lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
    "by columns": lambda x: x.mT.contiguous().mT,
    "one row for all": lambda x: x[..., :1, :].expand(x.shape),
    "lazily negated": lambda x: torch._neg_view(x),
}


@pytest.fixture(scope="module")
def module(device, tmp_path_factory):
    return emit_attention(tmp_path_factory.mktemp("attention"), "cpu" if device == "cpu" else "sm_90a")


@pytest.fixture(autouse=True)
def fresh_memory_is_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@st.composite
def calls(draw):
    outer = draw(st.sampled_from([None, (), (2,), (2,), (3,), (2, 1, 2)]))
    queries, keys = (draw(st.sampled_from([1, 7, 33, 64, 130, 257])) for _ in range(2))
    heads, key_heads, value_heads = draw(st.sampled_from([(1, 1, 1), (3, 3, 3), (4, 2, 2), (4, 1, 1), (4, 2, 1)]))
    leading = [() if outer is None else (*outer, count) for count in (heads, key_heads, value_heads)]
    if outer and draw(st.booleans()):
        leading[1:] = [one[1:] for one in leading[1:]]
    shapes = [(*lead, length, SIZE) for lead, length in zip(leading, (queries, keys, keys), strict=True)]
    options = {"scale": draw(st.sampled_from([None, 0.5, -0.1, 0.0]))}
    options["enable_gqa"] = outer is not None and (key_heads not in (1, heads) or draw(st.booleans()))
    kind = draw(st.sampled_from(["none", "causal", "bool", "float", "float with a gradient"]))
    if kind in ("none", "causal"):
        return shapes, None, kind, options | {"is_causal": kind == "causal"}
    scores = (*leading[0], queries, keys)
    mask = [draw(st.sampled_from([1, size, size])) for size in scores[draw(st.integers(0, len(scores) - 2)) :]]
    return shapes, mask, kind, options


@settings(max_examples=120)
@given(calls(), st.lists(st.sampled_from(list(LAYOUTS)), min_size=4, max_size=4), st.integers(0, 3))
def test_any_call_gives_torchs_result_and_gradients(module, device, call, layouts, hiding):
    shapes, mask_shape, kind, options = call
    *tensors, mask = leaves(device, *shapes, mask_shape or ())
    if mask_shape:
        key = torch.arange(mask_shape[-1], device=device) / mask_shape[-1]
        hidden = [mask > 9, mask > 0, (key < 0.7).expand(mask_shape), (key > 0.4) | (mask[..., :1] > 0)][hiding]
        mask = ~hidden if kind == "bool" else mask.detach().masked_fill(hidden, -math.inf)
    tensors = [LAYOUTS[name](x.detach()).requires_grad_() for name, x in zip(layouts, tensors, strict=False)]
    if mask_shape and layouts[3] != "lazily negated":
        mask = LAYOUTS[layouts[3]](mask)
    tensors.append(mask.requires_grad_(kind == "float with a gradient") if mask_shape else None)
    module.launches.clear()
    ours, exact = step(module.attention, *tensors, **options), step(in_float64, *tensors, **options)
    assert module.launches == {"forward": 1, "gradients": 1}
    for x, y in zip(ours, exact, strict=True):
        torch.testing.assert_close(
            x, y, rtol=0, atol=2e-5 * math.sqrt(max(shapes[0][-2], 64) / 64) * max(1, y.abs().max().item())
        )


def test_other_head_sizes_run_the_general_kernel(module, device):
    tensors = leaves(device, (2, 2, 150, 70), (2, 2, 90, 70), (2, 2, 90, 5))
    module.launches.clear()
    torch.testing.assert_close(step(module.attention, *tensors), step(in_float64, *tensors), **CLOSE)
    assert module.launches == {"general": 2}


def test_a_mask_goes_with_causality_and_may_alone_want_a_gradient(module, device):
    q, k, v, mask = leaves(device, *[(2, 2, length, SIZE) for length in (300, 280, 280)], (300, 280))
    tensors, later = [q.detach(), k.detach(), v.detach(), mask], torch.ones_like(mask, dtype=torch.bool).triu(1)
    exact = step(lambda *x: in_float64(*x[:3], x[3].masked_fill(later, -math.inf)), *tensors)
    torch.testing.assert_close(step(module.attention, *tensors, is_causal=True), exact, **CLOSE)


def test_a_row_of_the_lowest_float_weighs_all_keys_alike(module, device):
    q, k, v = (x.detach() for x in leaves(device, *[(1, 2, 150, SIZE)] * 3))
    mask = torch.full((150,), torch.finfo(torch.float32).min, device=device)
    torch.testing.assert_close(module.attention(q, k, v, mask), v.mean(2, keepdim=True).expand_as(v), **CLOSE)


@pytest.mark.parametrize("batch, queries, keys", [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_empty_sizes(module, device, batch, queries, keys):
    tensors = leaves(device, *[(batch, 2, length, SIZE) for length in (queries, keys, keys)])
    torch.testing.assert_close(step(module.attention, *tensors), step(in_float64, *tensors))


def test_results_lie_as_torchs_do_on_a_gpu_and_repeat_to_the_bit(module, device):
    tensors = leaves(device, *[(3, 4, 333, SIZE)] * 3)
    first, second = (step(module.attention, *tensors, is_causal=True) for _ in range(2))
    assert all(torch.equal(x, y) and x.transpose(1, 2).is_contiguous() for x, y in zip(first, second, strict=True))


def test_it_compiles_whole_at_changing_lengths(module, device):
    compiled = torch.compile(module.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (40, 75):
        tensors = leaves(device, *[(2, 3, length, SIZE)] * 3, (length, length))
        torch.testing.assert_close(step(compiled, *tensors), step(module.attention, *tensors), rtol=0, atol=0)


def test_bad_calls_name_their_cause(module, device):
    q, k, v = leaves(device, *[(2, 4, 9, SIZE)] * 3)
    wide = torch.zeros(1, 9, 132, device=device)
    for arguments, options, cause in [
        ((q.half(), k, v), {}, "float32, but query is torch.float16"),
        ((q, k.to("meta"), v), {}, "but key is on meta"),
        ((q, k, v[:, :, 1:]), {}, "key and value one length"),
        ((wide, wide, wide), {}, "at most 128, not 132"),
        ((q, k, v, torch.zeros(9, 8, device=device)), {}, r"a mask of \(9, 8\) does not broadcast"),
        ((q, k[:, :3], v[:, :3]), {"enable_gqa": True}, "must divide the query's 4"),
        ((q, k, v), {"dropout_p": 1.5}, "from 0 to 1"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            module.attention(*arguments, **options)
    (grad,) = torch.autograd.grad(module.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        grad.sum().backward()
