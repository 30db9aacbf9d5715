"""`use` serves torch's attention, by its fused operators and in place of its math path."""

# ruff: noqa: F811
import copy
import math
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gemmsmith
from attention_serving_support import (
    LEAST_KEYS,
    NOT_FUSED,
    SIZE,
    assert_near,
    attend,
    fresh_memory_full_of_nan,
    library,  # noqa: F401
    plant_attention,
    roles_served,
    split_step,
)
from attention_support import in_float64, leaves, step
from gemmsmith.ops.attention.serving import fused
from gemmsmith.ops.attention.serving.sites import SITES
from gemmsmith.runtime.plan import LaunchPlan
from gemmsmith.serving.checkpoints import NOT_FIRST
from gemmsmith.serving.server import Server
from gemmsmith.serving.shortage import Shortage
from gemmsmith.serving.stats import SHORT_OF_MEMORY
from serving_support import either_hook, plant_library  # noqa: F401

pytestmark = pytest.mark.usefixtures("either_hook")
aten, BOTH, ODD_SIZE = torch.ops.aten, ["forward", "gradients"], 40
LAYOUTS = {
    "dense": lambda x: x,
    "heads together": lambda x: x.transpose(0, -2).contiguous().transpose(0, -2),
    "slice of a packed tensor": lambda x: torch.cat([x, x, x], -1)[..., x.shape[-1] : 2 * x.shape[-1]],
    "by columns": lambda x: x.mT.contiguous().mT,
}


def heads(device, outer=(2,), queries=70, keys=90, count=3, key_count=3, size=SIZE):
    return leaves(device, (*outer, count, queries, size), *[(*outer, key_count, keys, size)] * 2)


@pytest.fixture(params=["fused", "math path"])
def tensors(request, device):
    return heads(device, (2,) if request.param == "fused" else NOT_FUSED)


@st.composite
def calls(draw):
    outer = draw(st.sampled_from([None, (), (2,), (2,), (2,), (1,), (2, 2)]))
    queries, keys = draw(st.sampled_from([1, 7, 33, 130])), draw(st.sampled_from([5, 32, 77, 200]))
    count, key_count = draw(st.sampled_from([(1, 1), (3, 3), (3, 3), (4, 2), (4, 1)]))
    leading = [() if outer is None else (*outer, one) for one in (count, key_count)]
    shapes = [(*leading[0], queries, SIZE), *[(*leading[1], keys, SIZE)] * 2]
    options = {"scale": draw(st.sampled_from([None, 0.2, -0.1]))}
    options["enable_gqa"] = outer is not None and (key_count not in (1, count) or draw(st.booleans()))
    kind = draw(st.sampled_from(["none", "causal", "bool", "float", "float with a gradient"]))
    if kind in ("none", "causal"):
        return shapes, None, kind, options | {"is_causal": kind == "causal"}
    scores = (*leading[0], queries)
    mask = [draw(st.sampled_from([1, size])) for size in scores[draw(st.integers(0, len(scores) - 1)) :]]
    return shapes, (*mask, keys), kind, options


def test_any_call_gives_torchs_results_and_strides(library, device):
    layouts = st.lists(st.sampled_from([*LAYOUTS, *list(LAYOUTS)[:3] * 2]), min_size=3, max_size=3)

    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(calls(), layouts, st.integers(0, 3))
    def check(call, layouts, hiding):
        shapes, mask_shape, kind, options = call
        *tensors, mask = leaves(device, *shapes, mask_shape or ())
        tensors = [LAYOUTS[name](x.detach()).requires_grad_() for name, x in zip(layouts, tensors, strict=True)]
        if mask_shape:  # nothing, some entries, the first tiles, or whole rows
            key = torch.arange(mask_shape[-1], device=device) / mask_shape[-1]
            hidden = [mask > 9, mask > 0, (key < 0.7).expand(mask_shape), (key > 0.4) | (mask[..., :1] > 0)][hiding]
            mask = ~hidden if kind == "bool" else mask.detach().masked_fill(hidden, -math.inf)
            tensors.append(mask.requires_grad_(kind == "float with a gradient"))
        with gemmsmith.use(library) as stats, fresh_memory_full_of_nan(device):
            ours = step(attend, *tensors, **options)
            with torch.no_grad():
                inferred = attend(*tensors, **options)
        assert (roles_served(stats), stats.misses) == (["forward", *BOTH], 0)
        exact = step(in_float64, *tensors, **options)
        assert_near([inferred, *ours], [exact[0], *exact])
        assert ours[0].stride() == attend(*tensors, **options).stride()

    check()


@pytest.mark.parametrize(
    "outer, size, value_size", [((2,), ODD_SIZE, ODD_SIZE), ((2,), 37, 37), (NOT_FUSED, 37, ODD_SIZE)]
)
def test_heads_of_odd_sizes(library, device, outer, size, value_size):
    tensors = [*heads(device, outer, size=size)[:2], heads(device, outer, size=value_size)[2]]
    with gemmsmith.use(library) as stats, fresh_memory_full_of_nan(device):
        ours = step(attend, *tensors, is_causal=True)
    assert roles_served(stats) == BOTH and ours[0].stride() == attend(*tensors, is_causal=True).stride()
    assert_near(ours, step(in_float64, *tensors, is_causal=True))


@pytest.mark.parametrize("inside", BOTH)
def test_a_block_may_end_or_begin_between_the_passes(library, tensors, inside):
    mask = torch.ones(70, 90, dtype=torch.bool, device=tensors[0].device).tril(-3)  # its first rows are all hidden
    results, stats = split_step(lambda *x: attend(*x, mask), tensors, gemmsmith.use(library), inside)
    assert roles_served(stats) == [inside] * (inside == "forward" or tensors[0].ndim == 4)
    assert_near(results, step(in_float64, *tensors, mask))


@pytest.mark.parametrize("inside", BOTH)
def test_a_checkpoint_may_be_computed_again_on_the_other_side_of_a_blocks_end(library, tensors, inside, tmp_path):
    def twice(q, k, v):
        return attend(attend(q, k, v).sin(), k, v).sin()

    for block in (gemmsmith.use(library), gemmsmith.record(tmp_path / "workload.json")):
        results, _ = split_step(lambda *x: checkpoint(twice, *x, use_reentrant=False), tensors, block, inside)
        assert_near(results, step(twice, *tensors))


@pytest.fixture
def efficient_operators(device, monkeypatch):
    """The CPU has none, but it runs the same sites."""
    monkeypatch.setattr(fused.Efficient, "device", device)
    with torch.library._scoped_library("aten", "IMPL") as stand_ins:
        for site in (fused.EfficientForward, fused.EfficientBackward):
            stand_ins.impl(site.overload, lambda *_, **__: pytest.fail("it reached torch"), "CPU")
        yield


@pytest.mark.usefixtures("efficient_operators")
@pytest.mark.parametrize("logsumexp, of_mask", [(False, False), (True, False), (True, True)])
def test_the_efficient_operators_results_are_as_torch_describes_them(library, device, logsumexp, of_mask):
    q, k, v = (x.detach() for x in heads(device, keys=88))
    grad, bias = (x.detach() for x in leaves(device, q.shape, (1, 3, 70, 88)))
    bias = bias.expand(2, 3, 70, 88)

    def both(q, k, v, bias, grad):
        results = aten._scaled_dot_product_efficient_attention(q, k, v, bias, logsumexp, 0.0, True)
        given = (grad, q, k, v, bias, *results, 0.0, [True, False, True, of_mask], True)
        return *results, *(aten._scaled_dot_product_efficient_attention_backward(*given) if logsumexp else ())

    with gemmsmith.use(library) as stats, fresh_memory_full_of_nan(device):
        ours = both(q, k, v, bias, grad)
    assert roles_served(stats) == BOTH[: 1 + logsumexp]
    described = both(*(x.to("meta") for x in (q, k, v, bias, grad)))
    assert [x is None or (x.shape, x.stride(), x.dtype) for x in ours] == [
        x is None or (x.shape, x.stride(), x.dtype) for x in described
    ]
    assert ours[2].is_cpu and ours[3].is_cpu and ours[1][..., 70:].isposinf().all()
    later = torch.ones(70, 88, dtype=torch.bool, device=device).triu(1)
    wanted = [x.clone().requires_grad_() for x in (q, k, v, bias)]
    exact = in_float64(*wanted[:3], wanted[3].masked_fill(later, -math.inf))
    gradients = [x for x in ours[4:] if x is not None]
    assert_near([ours[0], *gradients], [exact, *torch.autograd.grad(exact, wanted, grad)[: len(gradients)]])


@pytest.mark.usefixtures("efficient_operators")
def test_the_efficient_operators_take_grouped_heads_through_torchs_own_node(library, device):
    tensors = heads(device, count=4, key_count=2)
    with gemmsmith.use(library) as stats, fresh_memory_full_of_nan(device):
        ours = step(lambda *x: aten._scaled_dot_product_efficient_attention(*x, None, True)[0], *tensors)
    assert roles_served(stats) == BOTH
    assert_near(ours, step(in_float64, *tensors, enable_gqa=True))


@pytest.mark.usefixtures("efficient_operators")
@pytest.mark.parametrize("batch, count, stays", [(16, 16, False), (17, 16, True), (1, 127, False), (1, 128, True)])
def test_dropout_stays_with_torch_where_its_count_of_the_scores_overflows(device, batch, count, stays):
    x, site = torch.zeros(SIZE, device=device).expand(batch, count, 4096, SIZE), fused.EfficientForward()
    found = [site.describe(site.bind((x, x, x, None, True, dropout), {}), device).obstacle for dropout in (0.0, 0.1)]
    assert found == [None, "with so many scores torch draws another mask for dropout" if stays else None]


def test_fused_hits_and_plain_ones_on_the_math_path_do_not_reach_python(library, tensors, request, monkeypatch):
    attend(*tensors)  # at its first call on a Hopper GPU torch reorders its backends, which makes another kind of call
    runs, run = [], LaunchPlan.run
    monkeypatch.setattr(LaunchPlan, "run", lambda *given, **named: runs.append(1) or run(*given, **named))
    asked, decide = [], Server.decide
    monkeypatch.setattr(Server, "decide", lambda *given: asked.append(1) or decide(*given))
    with gemmsmith.use(library) as stats, torch.inference_mode():
        for _ in range(3):
            attend(*tensors)
    assert (stats.hits, len(asked), len(runs)) == (3, 1, 3 * ("python" in request.node.callspec.id))


def test_the_hooks_of_short_calls_are_unboxed(library, request):
    """If not, this torch has another C++ signature than hook.h lists."""
    short = [site for site in SITES if not site.has_parts]
    with gemmsmith.use(library):
        tables = "".join(torch._C._dispatch_dump(f"aten::{site.overload}") for site in short)
    hooks = [line for line in tables.splitlines() if "registered at gemmsmith:0" in line]
    assert ["unboxed" in line for line in hooks] == [True] * len(short) * ("native" in request.node.callspec.id)


def test_calls_that_differ_in_one_argument_are_decided_apart(library, tensors):
    mask = torch.randn(70, 90, device=tensors[0].device)
    options = [
        {},
        {"scale": 0.0},
        {"scale": 0.3},
        {"is_causal": True},
        {"attn_mask": mask},
        {"attn_mask": mask > 0},
        {},
    ]
    with gemmsmith.use(library) as stats:
        ours = [step(attend, *tensors, **one) for one in options]
    assert stats.hits == 2 * len(options)
    for results, one in zip(ours, options, strict=True):
        assert_near(results, step(attend, *tensors, **one))


def test_a_mask_alone_may_want_a_gradient_and_a_finite_one_may_hide_a_row(library, device):
    (q, k, v), (mask,) = heads(device, NOT_FUSED), leaves(device, (70, 90))
    mask = mask.detach().index_fill(0, torch.tensor([3], device=device), -1e9).requires_grad_()
    tensors = [q.detach(), k.detach(), v.detach(), mask]
    with gemmsmith.use(library) as stats:
        ours = [*step(attend, *tensors), *step(attend, q, k, v, mask.detach())]
    assert stats.hits == 4
    assert_near(ours, [*step(attend, *tensors), *step(attend, q, k, v, mask.detach())])


def test_the_math_path_keeps_its_second_derivative_and_its_forward_mode(library, device):
    q, k, _ = heads(device, NOT_FUSED, 20, 20)

    def derivatives():
        (slope,) = torch.autograd.grad(attend(q, k, k).square().sum(), k, create_graph=True)
        with torch.autograd.forward_ad.dual_level():
            dual = attend(torch.autograd.forward_ad.make_dual(q, k), k, k)
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        transformed = torch.func.grad(lambda x: attend(x, k, k).sum())(q), torch.vmap(attend)(q[0, 0], k[0, 0], k[0, 0])
        batched = torch.autograd.grad(attend(q, k, k), q, torch.stack([q, k]), is_grads_batched=True)
        return *torch.autograd.grad(slope.square().sum(), (q, k)), tangent, *transformed, *batched

    with gemmsmith.use(library) as stats:
        ours = derivatives()
    assert stats.reasons == {"create_graph=True needs torch's math path": 1}
    assert_near(ours, derivatives())


@pytest.fixture(params=["use", "record"])
def block(request, library, tmp_path):
    return gemmsmith.use(library) if request.param == "use" else gemmsmith.record(tmp_path / "workload.json")


@pytest.mark.parametrize("unnoticed", [False, True])
def test_the_math_paths_arguments_and_output_may_be_changed_in_place(block, device, unnoticed):
    tensors = [*heads(device, NOT_FUSED, count=4, key_count=2), *leaves(device, (70, 90))]

    def changing(*given):
        copies = [x.clone() for x in given]
        out = attend(*copies, enable_gqa=True)
        for x in (*copies, out):
            (x.data if unnoticed else x).mul_(3)
        return out

    with block as stats:
        ours = step(changing, *tensors)
    assert isinstance(stats, Counter) or (stats.hits, stats.misses) == (2, 0)
    assert_near(ours, step(changing, *tensors))


def test_an_expanded_mask_is_kept_at_its_own_size_though_it_was_made_for_inference(library, device):
    tensors, sizes = heads(device, NOT_FUSED), []
    with torch.inference_mode():
        mask = leaves(device, (90,))[0].detach().expand(3, 70, 90)

    def pack(x):
        sizes.append(x.untyped_storage().nbytes() if x.shape[-1] == 90 else 0)
        return x.detach()

    with gemmsmith.use(library), torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        ours = step(attend, *tensors, mask)
    assert max(sizes) == 4 * 90
    assert_near(ours, step(attend, *tensors, mask))


def test_the_math_paths_output_is_no_view_and_no_gradient_of_it_gives_none(block, device):
    class Stop(torch.autograd.Function):
        forward, backward = staticmethod(lambda _, x: x.clone()), staticmethod(lambda *_: None)

    tensors = heads(device, NOT_FUSED)
    with block:
        out = attend(*tensors)
        assert torch.autograd.grad(Stop.apply(out).sum(), tensors, allow_unused=True) == (None,) * 3
    assert not out.detach_().requires_grad


def test_a_backward_pass_after_the_block_may_run_in_inference_mode(block, device):
    tensors = heads(device, NOT_FUSED)
    with block:
        loss = attend(*tensors).sum()
    with torch.inference_mode():
        ours = torch.autograd.grad(loss, tensors)
    assert_near(ours, torch.autograd.grad(attend(*tensors).sum(), tensors))


def test_a_dispatch_mode_may_watch_only_the_backward_pass_of_a_checkpoint(block, device):
    tensors = heads(device, NOT_FUSED)
    with block:
        out = checkpoint(attend, *tensors, use_reentrant=False)
        with FlopCounterMode(display=False):
            ours = step(lambda *_: out, *tensors)
    assert_near(ours, step(attend, *tensors))


def test_a_checkpoint_whose_first_pass_found_no_memory_is_torchs_again(library, device, monkeypatch):
    def no_memory(*_):
        monkeypatch.setattr(LaunchPlan, "run", run)
        raise torch.OutOfMemoryError

    tensors, run = heads(device, NOT_FUSED), LaunchPlan.run
    monkeypatch.setattr(LaunchPlan, "run", no_memory)
    monkeypatch.setattr(Shortage, "wait_s", lambda *_: 0)
    with gemmsmith.use(library) as stats:
        ours = step(lambda *x: checkpoint(attend, *x, use_reentrant=False), *tensors)
    assert stats.reasons == {SHORT_OF_MEMORY: 1, NOT_FIRST: 1}
    assert_near(ours, step(attend, *tensors))


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_a_decomposition_of_the_programs_own_stays_in_charge_and_torchs_is_back_afterwards(library, device):
    tensors, table = heads(device, NOT_FUSED), torch._C._dispatch_dump("aten::scaled_dot_product_attention")
    with gemmsmith.use(library):
        attend(*tensors)
    with torch.library._scoped_library("aten", "IMPL") as own:
        own.impl("scaled_dot_product_attention", lambda q, *_, **__: -q, "CompositeImplicitAutograd")
        with gemmsmith.use(library):
            assert torch.equal(attend(*tensors), -tensors[0])
    assert torch._C._dispatch_dump("aten::scaled_dot_product_attention") == table


def test_nothing_of_the_scores_size_is_kept_or_made(library, device):
    tensors = heads(device, NOT_FUSED, 1200, 1200, 4, 2)
    with gemmsmith.use(library), torch.profiler.profile(profile_memory=True) as profile:
        step(attend, *tensors, enable_gqa=True, is_causal=True)
    largest = max(max(event.self_cpu_memory_usage, event.self_device_memory_usage) for event in profile.events())
    assert tensors[0].nbytes <= largest < 4 * 4 * 1200 * 1200 / 2
    assert "aten::repeat_interleave" not in {event.name for event in profile.events()}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(library, tensors, reentrant):
    def gradients():
        checkpoint(lambda *x: attend(*x).sin(), *tensors, use_reentrant=reentrant).sum().backward()
        found = [x.grad for x in tensors]
        for x in tensors:
            x.grad = None
        return found

    with gemmsmith.use(library) as stats:
        ours = gradients()
    assert roles_served(stats) == ["forward", *BOTH]
    assert_near(ours, gradients())


@pytest.mark.parametrize("padded", [False, True])
def test_torchs_own_layers(library, device, padded):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(2 * SIZE, 2, 32, dropout=0.0, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).to(device)
    crossing = torch.nn.MultiheadAttention(2 * SIZE, 2, batch_first=True, device=device)
    x, y = leaves(device, (3, 21, 2 * SIZE), (3, 9, 2 * SIZE))
    padding = torch.arange(21, device=device) >= torch.tensor([[21], [15], [2]], device=device) if padded else None

    def model(x, y, encoder=encoder, crossing=crossing):
        memory = encoder(x, src_key_padding_mask=padding)
        return crossing(y, memory, memory, padding, need_weights=False)[0]

    with gemmsmith.use(library) as stats:
        ours = step(model, x, y)
    assert roles_served(stats) == sorted(BOTH * 3)
    wide = [copy.deepcopy(one).double() for one in (encoder, crossing)]
    assert_near(ours, step(lambda x, y: model(x.double(), y.double(), *wide).float(), x, y))


def test_what_stays_with_torch_is_counted_with_its_reason(library, device):
    flat = heads(device, NOT_FUSED)
    cases = {
        "no kernel for any shape is faster here": lambda: attend(*heads(device, keys=LEAST_KEYS - 1)),
        "not tuned": lambda: attend(*heads(device, size=2 * SIZE)),
        "a head has more than 128 values": lambda: attend(*heads(device, size=136)),
        "on its math path torch draws another mask for dropout": lambda: attend(*flat, dropout_p=0.5),
    }
    for reason, case in cases.items():
        torch.manual_seed(0)
        with gemmsmith.use(library) as stats:
            ours = case()
        torch.manual_seed(0)
        assert (stats.hits, stats.reasons) == (0, {reason: 1}) and torch.equal(ours, case())
    with (
        gemmsmith.use(library) as stats,
        sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION if flat[0].is_cuda else SDPBackend.FLASH_ATTENTION),
    ):
        attend(*(x.bfloat16() for x in heads(device)))
    assert stats.reasons == {"no kernels for this dtype or precision": 1}


def test_the_math_path_is_left_alone_where_the_program_asks_for_it(library, tensors):
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    with gemmsmith.use(library) as stats:
        attend(*tensors)
        with sdpa_kernel(SDPBackend.MATH):
            attend(*tensors)
        with sdpa_kernel([SDPBackend.MATH, *others], set_priority=True):
            attend(*(x[None] for x in tensors))
        torch.set_float32_matmul_precision("high")
        try:
            attend(*tensors)
        finally:
            torch.set_float32_matmul_precision("highest")
    assert (stats.hits, stats.misses) == (2, 0)


def test_a_call_with_an_error_still_gets_torchs(library, tensors):
    q, k, v = tensors
    mask = torch.zeros(70, 90, device=q.device)
    bad = [
        lambda: attend(q, k[..., :32], v),
        lambda: attend(q, k[..., :2, :, :], v[..., :2, :, :]),
        lambda: attend(q, k[..., :2, :, :], v[..., :2, :, :], enable_gqa=True),
        lambda: attend(q, k, v, mask[:, :88]),
        lambda: attend(q, k, v, mask.int()),
        lambda: attend(q, k.double(), v),
        lambda: attend(*(x[None] for x in tensors), mask, is_causal=True),
        lambda: attend(*(x.flatten(0, -2) for x in tensors), enable_gqa=True),
    ]
    for call in bad:
        with pytest.raises((RuntimeError, IndexError)) as torchs:
            call()
        with gemmsmith.use(library), pytest.raises(torchs.type) as ours:
            call()
        assert str(ours.value) == str(torchs.value)


def test_a_math_path_call_that_stays_has_its_products_served_and_counted_once(library, device, tmp_path):
    plant_library(tmp_path / "products", device)
    plant_attention(tmp_path / "attention", device, roles=[False])
    tensors = heads(device, NOT_FUSED)
    with gemmsmith.use(tmp_path) as stats:
        attend(*tensors)
    assert (stats.hits, stats.reasons) == (2, {"not tuned": 1})  # there is no kernel for its gradients
    assert stats.flops == stats.flops_served == 4 * 3 * 70 * 90 * SIZE


def test_ring_attention_gets_the_gradients_of_some_keys_under_the_logsumexp_of_all(library, device):
    q, k, v = (x.detach() for x in heads(device, keys=192))
    grad, shards = torch.randn_like(q), list(zip(k.chunk(2, 2), v.chunk(2, 2), strict=True))
    if device == "cuda":
        out, sums, *seeds = aten._scaled_dot_product_efficient_attention(q, k, v, None, True)
        backward = aten._scaled_dot_product_efficient_attention_backward
        rest = (None, out, sums, *seeds, 0.0, [True, True, True, False])
    else:
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        rest = (*aten._scaled_dot_product_flash_attention_for_cpu(q, k, v), 0.0, False)
    with gemmsmith.use(library) as stats:
        ours = [backward(grad, q, *shard, *rest)[:3] for shard in shards]
    assert roles_served(stats) == ["gradients"] * 2
    for results, shard in zip(ours, shards, strict=True):
        assert_near(results, backward(grad, q, *shard, *rest)[:3])
