"""`use` and `record` on every operator that multiplies, against torch itself."""

import contextlib
import json
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gemmsmith
from gemmsmith.artifact import library as libraries
from gemmsmith.ops.matmul.call import ACTIVATED, PADDED_OUT, SCALED_OR_ADDED
from gemmsmith.ops.matmul.runtime.kernel import Launcher
from gemmsmith.serving import stats, using
from gemmsmith.serving.server import Server
from gemmsmith.serving.workload import read_workload
from serving_support import LEAST_K, assert_close, either_hook, layer, plant, plant_library, step  # noqa: F401
from support import arch_of, emit

# ruff: noqa: F811


@pytest.fixture(scope="module")
def library(device, tmp_path_factory):
    return plant_library(tmp_path_factory.mktemp("shipped") / "any", device)


@pytest.fixture
def free_passes(monkeypatch):
    """Copies and scales then pay at the small sizes of a test."""
    monkeypatch.setattr("gemmsmith.ops.matmul.call.SURE", 0)
    monkeypatch.setattr("gemmsmith.ops.matmul.call.LEAST_WORK_FOR_A_PASS", 0)


@pytest.fixture
def in_passes(monkeypatch):
    """As with a winner, or a library of an older release."""
    monkeypatch.setattr(Launcher, "takes_extras", property(lambda _: False, lambda *_: None), raising=False)


def stored(shape, way, device):
    """Small whole numbers, whose products are exact."""
    if way == "broadcast":
        return stored(shape[1:] or (1,), "dense", device).expand(shape)
    if way == "transposed" and len(shape) > 1:
        return stored((*shape[:-2], shape[-1], shape[-2]), "padded", device).mT
    room = (*shape[:-1], shape[-1] * (1 + (way == "strided")) + 3 * (way in ("padded", "unaligned")))
    x = torch.randint(-4, 5, room, device=device).float()
    x = x[..., ::2] if way == "strided" else x[..., int(way == "unaligned") :][..., : shape[-1]]
    return x._neg_view() if way == "negated" else x


WAYS = st.sampled_from(["dense", "dense", "transposed", "padded", "unaligned", "strided", "broadcast", "negated"])
SIZES, SCALES = st.sampled_from([1, 4, 5, 8]), st.sampled_from([1, 1, 0, -0.5, 2])


@st.composite
def calls(draw, name):
    stack, m, k = (draw(st.integers(1, 3)),) * ("b" in name), draw(SIZES), draw(SIZES)
    n = () if "mv" in name else (draw(SIZES),)
    result = (*stack[: name != "addbmm"], m, *n)
    shapes, scales = [(*stack, m, k), (*stack, k, *n)], {}
    in_place = ["in place"] * ("add" in name and hasattr(torch.Tensor, f"{name}_"))
    ending = draw(st.sampled_from(["new", "out", "padded out", *in_place, *["out is the addend"] * ("add" in name)]))
    if "add" in name:
        broadcast = [result[-1:], (1,), (*result[:-1], 1)] * (ending in ("new", "out", "padded out"))
        shapes.insert(0, draw(st.sampled_from([result, *broadcast])))
        scales = {"beta": draw(SCALES), "alpha": draw(SCALES)}
    return name, [(shape, draw(WAYS)) for shape in shapes], scales, ending, result


def perform(call, device):
    name, layouts, scales, ending, result = call
    torch.manual_seed(0)
    if ending in ("in place", "out is the addend") and layouts[0][1] == "broadcast":
        layouts = [(result, "dense"), *layouts[1:]]
    operands = [stored(shape, way, device) for shape, way in layouts]
    if scales.get("beta") == 0:
        operands[0][(0,) * operands[0].ndim] = torch.nan
    if ending == "in place":
        return getattr(operands[0], f"{name}_")(*operands[1:], **scales), operands
    outs = {"out": torch.full(result, torch.nan, device=device), "padded out": stored(result, "unaligned", device)}
    out = None if ending == "new" else outs.get(ending, operands[0])
    return getattr(torch, name)(*operands, **scales, out=out), [*operands, *[out] * (out is not None)]


def due(call, operands, epilogue):
    """The hits and misses that a call adds. addbmm is one addmm_ a matrix."""
    name, layouts, scales, ending, _ = call
    a, written = operands[len(layouts) - 2], operands[0 if ending == "in place" else -1]
    dense = written.is_contiguous() and written.data_ptr() % 16 == 0
    in_rows = written.ndim == 1 or written.shape[-1] == 1 or written.stride(-1) == 1
    receives = ending == "new" or dense or (epilogue and in_rows)
    products = len(a) if name == "addbmm" else 1
    return (products, 0) if a.shape[-1] >= LEAST_K and scales.get("alpha") != 0 and receives else (0, products)


@pytest.mark.parametrize("epilogue", [True, False])
def test_every_call_gives_torchs_result_and_is_counted(library, device, either_hook, free_passes, epilogue, request):
    if not epilogue:
        request.getfixturevalue("in_passes")
    in_columns = "addmm", [((4, 5), "transposed"), ((4, 8), "dense"), ((8, 5), "dense")], {}, "in place", (4, 5)
    cases = [(in_columns, *perform(in_columns, device))]  # which the draws may miss
    for name in ("mm", "bmm", "mv", "addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"):
        settings(max_examples=60)(given(calls(name))(lambda call: cases.append((call, *perform(call, device)))))()
    with gemmsmith.use(library) as counts:
        for call, expected, untouched in cases * 2:  # decided, then remembered
            hits, misses = counts.hits, counts.misses
            result, operands = perform(call, device)
            assert (counts.hits - hits, counts.misses - misses) == due(call, operands, epilogue), (call, counts.reasons)
            for got, want in zip([result, *operands], [expected, *untouched], strict=True):
                assert torch.equal(got.nan_to_num(99), want.nan_to_num(99)) and got.stride() == want.stride(), call
    others = {"baddbmm", "addmv", "addmv_", "addmm_", "baddbmm_", "_addmm_activation"}
    assert {product.via for product in counts.served} == {"", *others}
    assert all(any(getattr(product, extra) for product in counts.served) for extra in ("addend", "scaled", "padded"))
    assert any(product.padded_out for product in counts.served) == epilogue != (PADDED_OUT in counts.reasons)
    assert len(counts.reasons) == 4 - epilogue  # each cause of a miss in `due` was met


def test_a_library_needs_no_further_pass_and_decides_once_for_all_scales(library, device, either_hook, monkeypatch):
    a, b, c = (stored(shape, "dense", device) / 4 for shape in ((24, 8), (8, 40), (24, 40)))
    decide, decided = Server.decide, []
    monkeypatch.setattr(Server, "decide", lambda *arguments: decided.append(1) or decide(*arguments))
    totals = [c.clone(), c.clone()]

    def program(total):
        sums = [total.addmm_(a, b, alpha=scale, beta=1 / scale) for scale in (2, -4, 0.5)]
        return sums + [torch._addmm_activation(c[0], a, b, use_gelu=use_gelu) for use_gelu in (False, True, False)]

    with gemmsmith.use(library) as counts, torch.profiler.profile() as profile:
        results = program(totals[0])
    torch.testing.assert_close(results, program(totals[1]), atol=5e-5, rtol=0)  # the two GELUs differ by up to 4.7e-4
    assert (counts.hits, len(decided)) == (6, 2)
    assert not {"aten::mul_", "aten::add", "aten::relu_", "aten::gelu_"} & {event.name for event in profile.events()}


def test_a_scale_that_float32_cannot_hold_is_torchs_business(library, device, either_hook):
    x = torch.ones(8, 8, device=device)
    with gemmsmith.use(library) as counts:
        torch.addmm(x, x, x, alpha=2)
        with pytest.raises(RuntimeError, match="overflow"):
            torch.addmm(x, x, x, alpha=1e300)
    assert (counts.hits, counts.reasons) == (1, {SCALED_OR_ADDED: 1})


def test_a_symmetric_addend_leaves_a_gram_matrix_symmetric(library, device, either_hook, free_passes):
    x, y = torch.randn(160, 200, device=device), torch.randn(160, 160, device=device)
    with gemmsmith.use(library) as counts:
        same, other = (y + y.T).addmm_(x, x.T, beta=0.5), torch.addmm(y, x, x.T)
    assert counts.hits == 2 and torch.equal(same, same.T)
    torch.testing.assert_close(other, y + x @ x.T, atol=1e-3, rtol=0)


def test_an_out_whose_rows_overlap_is_left_to_torch(library, device, either_hook):
    a, b, room = torch.ones(2, 4, 8, device=device), torch.ones(2, 8, 4, device=device), torch.zeros(64, device=device)
    with gemmsmith.use(library) as counts:
        for strides in ((4, 8, 1), (3, 8, 1), (12, 4, 1), (16, 3, 1), (0, 4, 1)):
            with contextlib.suppress(RuntimeError):
                torch.bmm(a, b, out=room.as_strided((2, 4, 4), strides))
    assert (counts.hits, counts.misses) == (1, 4)


def test_a_further_pass_is_made_only_where_it_pays(library, device, either_hook, in_passes):
    side = 2048 if device == "cuda" else 512
    a, b = stored((side, side), "dense", device), stored((side, side), "dense", device)
    thin = stored((side, 16), "dense", device)
    expected = [torch.addmm(a, a, b, beta=2), torch.addmm(a, thin, thin.T, beta=2)]
    with gemmsmith.use(library) as counts:
        results = [torch.addmm(a, a, b, beta=2), torch.addmm(a, thin, thin.T, beta=2)]
    assert all(map(torch.equal, results, expected))
    assert (counts.hits, counts.reasons) == (1, {"addmm with a scale or a whole matrix to add": 1})


def test_an_activation_is_torchs_own_and_is_charged_as_a_pass(library, device, either_hook, in_passes):
    side = 2048 if device == "cuda" else 512
    a, b, bias = (stored(shape, "dense", device) / 16 for shape in ((side, side), (side, side), (side,)))
    out = torch.empty_like(a)

    def program():
        results = [torch._addmm_activation(bias, a, b.T, use_gelu=use_gelu) for use_gelu in (False, True, False)]
        assert torch._addmm_activation(bias, a, b, use_gelu=True, out=out) is out
        return [*results, out.clone(), torch._addmm_activation(bias, a[:, :16].contiguous(), b[:16])]

    with gemmsmith.use(library) as counts:
        results = program()
    torch.testing.assert_close(results, program(), atol=5e-5, rtol=0)  # the two GELUs differ by up to 4.7e-4
    assert (counts.hits, counts.reasons) == (4, {ACTIVATED: 1})


def test_an_activation_of_complex_numbers_raises_as_in_torch(library, device, either_hook, free_passes):
    x = torch.ones(8, 8, dtype=torch.complex64, device=device)
    with gemmsmith.use(library) as counts, pytest.raises(RuntimeError, match=r"(?i)complex"):
        torch._addmm_activation(x[0], x, x)
    assert counts.hits == 0


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_an_encoders_inference_is_served_and_recorded(library, device, either_hook, free_passes, activation, tmp_path):
    torch.manual_seed(0)
    block = torch.nn.TransformerEncoderLayer(32, 4, 96, activation=activation, batch_first=True, device=device)
    encoder, x = torch.nn.TransformerEncoder(block, 2).eval(), torch.randn(3, 20, 32, device=device)
    with torch.inference_mode():
        with gemmsmith.use(library) as counts:
            result = encoder(x)
        with gemmsmith.record(tmp_path / "w.json"):
            expected = encoder(x)
    torch.testing.assert_close(result, expected)
    (usage,) = (one for one in read_workload(tmp_path / "w.json").products if getattr(one.product, "activated", False))
    assert counts.served[usage.product] == usage.calls == 2 and not usage.product.obstacle
    assert usage.product.problem().arguments() == ["60x32", "96x32", "--transpose-b", "--bias"]


def test_the_rarer_operators_are_seen_by_use_and_record_alike(library, device, either_hook, tmp_path):
    x = stored((32, 32), "dense", device)

    def program():
        return [x[0] @ x[1], torch._addmm_activation(x[0], x, x), x @ x[0], x.to_sparse() @ x, x @ x[:, :8]]

    with gemmsmith.use(library) as counts:
        results = program()
    with gemmsmith.record(tmp_path / "w.json"):
        program()
    assert all(map(torch.equal, results, program()))
    assert counts.reasons == {"a dot product of two vectors": 1}
    recorded = {usage.product for usage in read_workload(tmp_path / "w.json").products}
    assert len(recorded) == 4 and recorded == {*counts.served, *(product for product, _ in counts.left)}


def test_the_shipped_library_serves_unless_only_a_folder_is_asked_for(library, device, layer, tmp_path, monkeypatch):
    monkeypatch.setattr(libraries, "SHIPPED", library.parent)
    plant(emit(tmp_path / "team" / "model", "40x48", "48x56", arch_of(device), "exact", backward=False), device)
    x, y = torch.randn(40, 48, device=device), torch.randn(48, 56, device=device)
    for arguments, names in (
        ((), ["any/only"] * 4),
        ((tmp_path,), ["exact/forward"]),
        ((tmp_path, True), ["exact/forward"] + ["any/only"] * 3),
    ):
        with gemmsmith.use(*arguments) as counts, torch.profiler.profile() as profile:
            x @ y
            assert_close(step(layer, x), layer, x)
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        ours = [
            event.name for event in events if event.name.startswith("gemmsmith::") and event.device_type.name == "CPU"
        ]
        assert (ours, counts.hits) == ([f"gemmsmith::{name}" for name in names], len(names))


def test_with_no_library_for_the_device_it_says_once_how_to_make_one(device, tmp_path, monkeypatch):
    monkeypatch.setattr(libraries, "SHIPPED", tmp_path)
    monkeypatch.setattr(using, "_said", set())
    with pytest.warns(UserWarning, match="gemmsmith tune --any-shape") as warned:
        for _ in range(2):
            with gemmsmith.use(calibrate=False) as counts:
                torch.ones(8, 8, device=device) @ torch.ones(8, 8, device=device)
    assert (len(warned), warned[0].filename, counts.hooked) == (1, __file__, False)
    with pytest.warns(UserWarning, match="does nothing until it is entered"):
        gemmsmith.use()


def test_only_a_true_transpose_is_mirrored(library, device, either_hook):
    x, y = torch.randn(2, 160, 200, device=device)
    with gemmsmith.use(library) as counts:
        gram, other, again = x @ x.T, x @ y.T, x @ x.T
    assert counts.hits == 3 and torch.equal(gram, gram.T) and torch.equal(again, gram)
    torch.testing.assert_close([gram, other], [x @ x.T, x @ y.T], atol=1e-3, rtol=0)


def test_a_kernel_that_knows_no_mirror_leaves_it_to_torch(library, device, either_hook, monkeypatch):
    monkeypatch.setattr(Launcher, "keeps_symmetry", property(lambda _: False, lambda *_: None), raising=False)
    x, y = torch.randn(2, 8, 8, device=device)
    with gemmsmith.use(library) as counts:
        x @ y.T, x @ x.T, x @ x
    assert counts.hits == 2 and "upgrade" in next(iter(counts.reasons))


def test_a_change_of_precision_is_noticed_at_once(library, device, either_hook):
    x = torch.randn(8, 8, device=device)
    with gemmsmith.use(library) as counts:
        for precision in ("highest", "high", "medium", "highest"):
            torch.set_float32_matmul_precision(precision)
            x @ x
    assert (counts.hits, counts.misses) == ((2, 2) if device == "cuda" else (3, 1))


def test_a_programs_own_mm_keeps_its_products(library, device, either_hook):
    x, own = torch.ones(8, 8, device=device), torch.library.Library("aten", "IMPL")
    with gemmsmith.use(library) as counts, warnings.catch_warnings(action="ignore"):
        results = [x @ x]
        own.impl("mm", lambda a, b: a + b, device.upper())
        results.append(x @ x)
        own._destroy()
        results.append(x @ x)
    assert [result[0, 0].item() for result in results] == [8, 2, 8]
    assert (counts.hits, counts.reasons) == (2, {"another library or the program has replaced torch's kernel": 1})


def test_dynamo_does_not_compile_the_hook_after_a_graph_break(library, device, either_hook):
    x = torch.randn(8, 8, device=device)

    def left_alone(x):
        return x @ x

    def model(x):
        return left_alone(x) + 1

    torch._dynamo.reset()
    left_alone, frames = torch.compiler.disable(left_alone, recursive=False), torch._dynamo.utils.counters["frames"]
    frames.clear()
    torch.compile(model, backend="eager")(x)
    plain = frames.pop("total")
    torch._dynamo.reset()
    with gemmsmith.use(library) as counts:
        torch.compile(model, backend="eager")(x)
    assert (counts.hits, frames["total"]) == (1, plain)


def test_the_stats_give_the_share_and_a_command_that_tunes_the_costliest_miss(library, device):
    x = torch.ones(40, 8, device=device)
    with gemmsmith.use(library) as counts:
        x[:10] @ x[:8]
        for _ in range(3):
            x[:2, :2] @ x[:2]
        x[:, :3] @ x[:30, :3].T
    served, costliest, other = 2 * 10 * 8 * 8, 2 * 40 * 30 * 3, 3 * 2 * 2 * 8 * 2
    report = json.loads(json.dumps(counts.as_json()))
    assert report["flops_share"] == served / (served + costliest + other)
    assert [(miss["calls"], miss["flops"]) for miss in report["left"]] == [(1, costliest), (3, other)]
    command = report["left"][0]["command"]
    assert command.startswith("gemmsmith tune 40x3 30x3 --transpose-b") and command in str(counts)


def test_the_stats_stop_growing_and_still_count_every_call(library, device, monkeypatch):
    monkeypatch.setattr(stats, "MOST_PRODUCTS", 10)
    x = torch.ones(1000, 8, device=device)
    with gemmsmith.use(library) as counts:
        for rows in range(1, 1001):
            x[:rows] @ x[:8]
    assert counts.hits == 1000 and len(counts.served) < 40
    assert counts.flops == pytest.approx(128 * 1000 * 1001 / 2, rel=0.01)
