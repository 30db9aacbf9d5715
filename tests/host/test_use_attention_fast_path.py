"""`use` serves the attention inside the inference fast path of torch's layers."""

# ruff: noqa: F811
import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gemmsmith
from attention_serving_support import (
    LEAST_KEYS,
    SIZE,
    fresh_memory_full_of_nan,
    library,  # noqa: F401
    plant_attention,
    roles_served,
)
from gemmsmith.ops.attention.serving import fast_path
from gemmsmith.serving.providers import LIBRARY_LOSES
from gemmsmith.serving.server import Server
from serving_support import either_hook, plant_library  # noqa: F401

both_hooks = pytest.mark.usefixtures("either_hook")
operator, WIDTH = torch._native_multi_head_attention, 2 * SIZE


@pytest.fixture(autouse=True)
def inference_at_any_size(monkeypatch):
    monkeypatch.setattr(fast_path, "LEAST_SCORES_ON_GPU", 0)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def arguments(device, batch=3, length=21, heads=2, size=SIZE):
    """The operator's, up to the mask."""
    width = heads * size
    shapes = [(3 * width, width), (3 * width,), (width, width), (width,)]
    weights = [torch.randn(shape, device=device) / math.sqrt(width) for shape in shapes]
    return [*[torch.randn(batch, length, width, device=device)] * 3, width, heads, *weights]


def padding(device, length=21):
    return torch.arange(length, device=device) >= torch.tensor([[length], [length // 2], [2]], device=device)


def causal(device, length=21):
    return torch.ones(length, length, dtype=torch.bool, device=device).triu(1)


def encoder(device, nested=False):
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=nested).to(device).eval()


def assert_same(ours, torchs):
    torch.testing.assert_close(ours, torchs, rtol=0, atol=3e-5, equal_nan=True, check_stride=True)


@st.composite
def masked_calls(draw, device):
    torch.manual_seed(draw(st.integers(0, 9)))
    batch, length = draw(st.sampled_from([(1, 5), (3, 33), (6, 6), (2, 150)]))
    heads, size = draw(st.sampled_from([(2, SIZE), (4, SIZE), (2, SIZE - 2)]))
    given = arguments(device, batch, length, heads, size)
    x, y, z = given[0], torch.randn_like(given[0]), torch.randn(length, batch, heads * size, device=device)
    given[:3] = draw(st.sampled_from([(x, x, x), (x, y, y), (x, x, y), [z.transpose(0, 1)] * 3]))
    mask_type = draw(st.sampled_from([0, 1, 2, 2, *[None] * (device == "cpu")]))
    if mask_type is None:
        return *given, None, False
    shape = [(length, length), (batch, length), (batch, heads, length, length)][mask_type]
    noise = torch.randn([draw(st.sampled_from([size, size, 1])) for size in shape], device=device)
    early = torch.arange(noise.shape[-1], device=device) < 0.9 * length - 1
    # Nothing, some entries, the first tiles, or whole rows.
    mask = draw(st.sampled_from([noise > 9, noise > 0, early | (noise > 9), (noise > 1) | (noise[..., :1] > 0.5)]))
    if fill := draw(st.sampled_from([None, -math.inf, 0.5, math.nan])):
        mask = torch.zeros_like(noise).masked_fill(mask, fill)
    mask = mask.mT.contiguous().mT if draw(st.booleans()) else mask
    return *given, mask.expand(shape), False, True, mask_type


@both_hooks
@pytest.mark.filterwarnings("ignore:Converting mask")
def test_any_mask_gives_torchs_results_and_strides(library, device):
    @settings(max_examples=30, suppress_health_check=list(HealthCheck))
    @given(masked_calls(device))
    def check(call):
        with gemmsmith.use(library) as stats, fresh_memory_full_of_nan(device):
            ours, weights = operator(*call)
        assert (stats.hits, stats.misses, weights) == (1, 0, None)
        assert_same(ours, operator(*call)[0])

    check()


@both_hooks
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_torchs_own_layers(library, device, mode):
    model, x = encoder(device), torch.randn(3, 21, WIDTH, device=device)
    layer, later, padded = model.layers[0].self_attn, causal(device), padding(device)

    def results():
        stacked = [model(x, later), model(x, None, padded), model(x, later, padded)]
        return *stacked, layer(x, x, x, padded.flip(1), need_weights=False, attn_mask=later)[0]

    with gemmsmith.use(library) as stats, mode():
        ours = results()
    assert (roles_served(stats), stats.misses) == (["forward"] * 7, 0)
    assert all(call.decomposed for call in stats.served)
    assert ours[3][2, :19].isnan().all() and ours[3][2, 19:].isfinite().all()
    assert_same(ours, results())


def test_an_expanded_mask_is_not_copied_at_the_scores_size(library, device):
    model, x, later = encoder(device), torch.randn(4, 600, WIDTH, device=device), causal(device, 600)
    with gemmsmith.use(library) as stats, torch.profiler.profile(profile_memory=True) as profile:
        model.layers[0](x, later)
    largest = max(max(event.self_cpu_memory_usage, event.self_device_memory_usage) for event in profile.events())
    assert stats.hits == 1 and x.nbytes <= largest < 4 * 2 * 600 * 600 * 4


@both_hooks
def test_each_product_is_counted_once_whoever_takes_the_attention(device, tmp_path):
    plant_library(tmp_path / "products", device)
    plant_attention(tmp_path / "attention", device, roles=[False])
    short = LEAST_KEYS - 1
    for length, weights, reason in [(21, False, None), (21, True, fast_path.WEIGHTS), (short, False, LIBRARY_LOSES)]:
        call = *arguments(device, length=length), padding(device, length), weights, True, 1
        with gemmsmith.use(tmp_path) as stats:
            ours = operator(*call)
        assert_same(ours, operator(*call))
        assert [why for one, why in stats.left if one.op == "attention"] == [reason] * bool(reason)
        assert stats.hits + stats.misses == (5 if reason else 3)
        assert stats.flops == 3 * length * WIDTH * (8 * WIDTH + 4 * length)


@both_hooks
def test_a_call_that_stays_is_decided_once_and_keeps_torchs_bits(library, device, monkeypatch):
    monkeypatch.setattr(fast_path, "LEAST_SCORES_ON_GPU", 1 << 23)
    asked, decide = [], Server.decide
    monkeypatch.setattr(Server, "decide", lambda *given: asked.append(1) or decide(*given))
    call = *arguments(device, length=3), padding(device, 3), False, True, 1
    with gemmsmith.use(library) as stats:
        ours = [operator(*call)[0] for _ in range(3)]
    assert (len(asked), stats.reasons) == (1, {fast_path.FEW_SCORES if device == "cuda" else LIBRARY_LOSES: 3})
    assert torch.equal(ours[2], operator(*call)[0])


@both_hooks
def test_a_call_with_an_error_still_gets_torchs(library, device):
    good = [*arguments(device), padding(device), False, True, 1]
    x, mask = good[0], good[9]
    wrong = [(1, x[:, :9]), (3, SIZE), (4, 3), (5, good[5].double()), (6, good[8]), (9, mask[:, :9])]
    for place, value in [*wrong, (12, 0), (12, 2), (12, None)]:
        call = [*good[:place], value, *good[place + 1 :]]
        with pytest.raises(RuntimeError) as torchs:
            operator(*call)
        with gemmsmith.use(library) as stats, pytest.raises(RuntimeError) as ours:
            operator(*call)
        assert (str(ours.value), stats.hits, stats.misses) == (str(torchs.value), 0, 0)


@both_hooks
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors_stay_with_torch_and_are_counted(library, device):
    model, x = encoder(device, nested=True), torch.randn(3, 21, WIDTH, device=device)
    table = torch._C._dispatch_dump("aten::_native_multi_head_attention")
    with gemmsmith.use(library) as stats:
        ours = model(x, None, padding(device))
    assert torch.equal(ours, model(x, None, padding(device)))
    assert [(call.batch, call.keys, why, n) for (call, why), n in stats.left.items()] == [(3, 21, fast_path.NESTED, 2)]
    assert torch._C._dispatch_dump("aten::_native_multi_head_attention") == table


def test_record_lists_the_attention_and_the_projections_and_keeps_torchs_bits(device, tmp_path):
    given = arguments(device)
    masks = {"padding": (padding(device), 1), "bias": (causal(device), 0), "none": (None, None)}
    for kind, (mask, mask_type) in masks.items():
        with gemmsmith.record(tmp_path / f"{kind}.json") as calls:
            ours, _ = operator(*given, mask, False, True, mask_type)
        assert torch.equal(ours, operator(*given, mask, False, True, mask_type)[0])
        assert [call.mask for call in calls.elements() if call.op == "attention"] == [kind]
        assert sum(call.flops for call in calls.elements()) == 3 * 21 * WIDTH * (8 * WIDTH + 4 * 21)
