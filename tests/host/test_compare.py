"""`use(compare=True)` and `run --compare`: what they tell, and that the program cannot tell that they are on."""

import json
import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gemmsmith
from attention_serving_support import NOT_FUSED, SIZE, attend, plant_attention
from attention_support import leaves, step
from gemmsmith.ops.attention.inputs import sample
from gemmsmith.ops.attention.serving import fast_path
from gemmsmith.ops.attention.spec import AttentionShape, AttentionSpec
from gemmsmith.ops.matmul.call import Signature
from gemmsmith.serving import comparing, reruns
from gemmsmith.serving.prospects import prospect_of
from gemmsmith.serving.using import Service
from gemmsmith.targets.device import NOMINAL
from planted import planted_attention, planted_source
from serving_support import either_hook, plant_library  # noqa: F401
from support import cli

pytestmark = pytest.mark.filterwarnings("ignore:gemmsmith. (no library|torch runs untouched)")
both_hooks = pytest.mark.usefixtures("either_hook")


@pytest.fixture(scope="module")
def both(device, tmp_path_factory):
    root = tmp_path_factory.mktemp("libraries")
    plant_library(root / "products", device), plant_attention(root / "attention", device)
    return root


def matrices(device, *shapes):
    return [x.detach() for x in leaves(device, *shapes)]


def heads(device, outer=(2,), key_count=4, size=SIZE):
    return leaves(device, (*outer, 4, 70, size), *[(*outer, key_count, 90, size)] * 2)


def assert_judged(stats, count):
    served = [row for row in stats.compared if row["served"]]
    assert len(served) == count, stats
    for row in served:
        assert row["within_contract"] and row["calls_compared"] == min(row["calls"], 3), stats
        assert 0 < row["error"] < 5e-6 and 0 < row["torch_error"] < 5e-6, stats
    assert stats.comparison["within_contract"] and "WRONG" not in str(stats)


def training(device):
    """With dropout on torch's math path, a checkpoint, products in place, and calls that stay with torch."""
    torch.manual_seed(0)
    layer, seen = torch.nn.Linear(SIZE, SIZE, device=device), []
    total = torch.zeros(256, 256, device=device)

    def block(x):
        x = attend(layer(x), x, x, dropout_p=0.1)
        return attend(x[None], x[None], layer(x)[None], is_causal=True)[0] + attend(x, x, x)

    for _ in range(4):
        x = torch.randn(2, 2, 64, SIZE, device=device, requires_grad=True)
        loss = checkpoint(block, x, use_reentrant=False).square().mean()
        seen += torch.autograd.grad(loss, [x, *layer.parameters()])
        rows = x.detach().view(256, SIZE)
        total.addmm_(rows, rows.flip(0).T, alpha=0.5)
        seen += [loss, rows[:, :2] @ rows[:2], rows[0] @ rows[1], rows.double() @ rows.double().T]
    return [*seen, total, torch.tensor(total._version), torch.rand(4), torch.rand(4, device=device)]


@both_hooks
@pytest.mark.parametrize("serving", ["", "products", "attention"])
def test_results_random_numbers_and_counts_are_as_without_it(both, device, serving):
    outcomes = []
    for compare in (False, True):
        with gemmsmith.use(both / serving, compare=compare) as stats:
            outcomes.append((training(device), stats.as_json()))
    (plain, plain_counts), (compared, counts) = outcomes
    assert all(map(torch.equal, plain, compared))
    assert plain_counts["hits"] and plain_counts == {name: counts[name] for name in plain_counts}
    assert counts.keys() - plain_counts.keys() == {"compared", "comparison"}
    assert {row["op"] for row in counts["compared"]} == {"matmul", "attention"}
    assert [row["not_compared"] for row in counts["compared"] if row["not_compared"]] == []
    assert all(row["within_contract"] for row in counts["compared"] if row["served"])


@both_hooks
def test_every_form_of_product_is_judged(both, device, monkeypatch):
    monkeypatch.setattr(Signature, "cost_around", lambda *_: 0.0)
    a, b, c, stack = matrices(device, (41, 52), (52, 36), (41, 36), (3, 52, 36))
    forms = [
        lambda: a @ b,
        lambda: torch.mm(b.T, a.T, out=torch.empty_like(c.T.contiguous())),
        lambda: torch.addmm(c[0], a, b),
        lambda: torch.addmm(c, a, b, beta=-2, alpha=0.5),
        lambda: c.clone().addmm_(a, b),
        lambda: c.repeat(1, 9)[:, 1:37].addmm_(a, b),
        lambda: torch.mm(a, b, out=c.repeat(1, 9)[:, :36]),
        lambda: torch._addmm_activation(c[0], a, b, use_gelu=True),
        lambda: torch.baddbmm(c, a.expand(3, -1, -1), stack),
        lambda: torch.addmv(c[:, 0], a, b[:, 0].contiguous()),
        lambda: a @ a.T,
    ]
    with gemmsmith.use(both, compare=True) as stats:
        for form in forms:
            form()
    assert_judged(stats, len(forms))


@both_hooks
def test_every_way_to_attention_is_judged(both, device, monkeypatch):
    monkeypatch.setattr(fast_path, "LEAST_SCORES_ON_GPU", 0)
    layer = torch.nn.MultiheadAttention(2 * SIZE, 2, batch_first=True, device=device).eval()
    x, hidden = torch.randn(2, 21, 2 * SIZE, device=device), torch.arange(42, device=device).view(2, 21) > 30
    with gemmsmith.use(both / "attention", compare=True) as stats:
        step(attend, *heads(device), scale=0.3, is_causal=True)
        step(attend, *heads(device, NOT_FUSED, key_count=2), enable_gqa=True)
        with torch.inference_mode():
            attend(*(one.detach() for one in heads(device, (), size=SIZE - 2)), torch.rand(70, 90, device=device) > 0.3)
            layer(x, x, x, key_padding_mask=hidden, need_weights=False)
    assert_judged(stats, 6)


@pytest.mark.parametrize("fill", ["ones", "zeros", "inf", "nan", "huge"])
def test_odd_values_raise_no_false_alarm(both, device, fill):
    def odd(x):
        x = x.detach()
        if fill in ("inf", "nan"):
            x.view(-1)[5] = float(fill)
        return {"ones": torch.ones_like(x), "zeros": 0 * x, "huge": 30 * x}.get(fill, x).requires_grad_()

    a, b = map(odd, matrices(device, (41, 52), (52, 36)))
    with gemmsmith.use(both, compare=True) as stats:
        a @ b, a[:1] @ b[:, :1]
        for outer in ((2,), NOT_FUSED):
            step(attend, *map(odd, heads(device, outer)))
    assert [row["within_contract"] for row in stats.compared if row["served"]] == [True] * 6, stats


@pytest.mark.parametrize(("kind", "queries", "keys"), [("peaked", 1, 33), ("scaled values", 1, 33), ("offset", 5, 4)])
def test_bad_luck_in_a_few_rows_raises_no_false_alarm(both, device, kind, queries, keys):
    x = sample(AttentionSpec(AttentionShape(2, 4, 2, queries, keys, SIZE, SIZE, False)), kind, 1, torch.device(device))
    with gemmsmith.use(both, compare=True) as stats:
        attend(*(one[None].requires_grad_() for one in (x.q, x.k, x.v)), enable_gqa=True).backward(x.grad[None])
    assert [row["within_contract"] for row in stats.compared] == [True] * 2, stats


@pytest.mark.parametrize("plant", ["computes in TF32", "is wrong at one output", "writes nothing"])
def test_a_wrong_product_is_called_out(device, tmp_path, capsys, plant):
    folder = plant_library(tmp_path / "wrong", device, partial(planted_source, plant, notes=tmp_path))
    a, b = matrices(device, (300, 64), (64, 400))
    with pytest.warns(UserWarning, match="WRONG RESULTS"), gemmsmith.use(folder, compare=True) as stats:
        a @ b, a @ b
        assert capsys.readouterr().err.count("WRONG RESULTS: gemmsmith::wrong/only is worse than the accuracy") == 1
    ((row,), total) = stats.compared, stats.comparison["operators"]["matmul"]
    assert row["within_contract"] is total["within_contract"] is stats.comparison["within_contract"] is False
    assert row["worst_entry"] > 50 * row["torch_worst_entry"] and "!!! WRONG RESULTS" in str(stats)
    json.dumps(stats.as_json(), allow_nan=False)


@pytest.mark.parametrize(
    ("plant", "roles"),
    [("has a wrong scale in the backward pass", (False, True)), ("skips the last sequence", (False,))],
)
def test_wrong_attention_is_called_out(device, tmp_path, plant, roles):
    folder = plant_attention(tmp_path / "wrong", device, roles, partial(planted_attention, plant))
    with pytest.warns(UserWarning, match="WRONG RESULTS"), gemmsmith.use(folder, compare=True) as stats:
        step(attend, *heads(device))
    verdicts = {row["product"]["role"]: row["within_contract"] for row in stats.compared if row["served"]}
    assert verdicts == ({"forward": True, "gradients": False} if len(roles) == 2 else {"forward": False})


def test_the_figures_are_those_of_the_calls(device, tmp_path, request):
    """The planted kernel sleeps for 20 ms. On a busy machine, torch's threads may wait as long for each other."""
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    folder = plant_library(tmp_path / "slow", device, partial(planted_source, "steady", notes=tmp_path))
    a, b = matrices(device, (30, 64), (64, 40))
    began = time.monotonic()
    with gemmsmith.use(folder, compare=True) as stats:
        for _ in range(5):
            a @ b
    elapsed_s, (row,), whole = time.monotonic() - began, stats.compared, stats.comparison
    assert (row["calls"], row["calls_compared"]) == (5, 3) and row["time_us"] > 19_000 > row["torch_us"]
    assert whole["saved_s"] == pytest.approx(5 * (row["torch_us"] - row["time_us"]) / 1e6)
    assert whole["run_s"] > 0.1 and whole["comparing_s"] > 0.24 and whole["run_s"] + whole["comparing_s"] < elapsed_s
    assert whole["operators"]["matmul"]["share"] == pytest.approx(5 * row["time_us"] / 1e6 / whole["run_s"])
    assert stats.comparison == whole  # the clock has stopped


def test_past_its_time_it_scales_from_the_nearest_kind(both, device, monkeypatch):
    a, b = matrices(device, (400, 64), (64, 40))
    with gemmsmith.use(both, compare=True) as stats:
        a[:10] @ b, a[:300] @ b
        monkeypatch.setattr(comparing, "FREE_S", 0), monkeypatch.setattr(comparing, "MOST_SHARE", 0)
        a @ b
    rows = {row["product"]["m"]: row for row in stats.compared}
    assert rows[400]["time_us"] == pytest.approx(rows[300]["time_us"] * 4 / 3)
    assert (rows[400]["not_compared"], rows[400]["within_contract"]) == (comparing.NO_TIME, None)
    assert "The accuracy contract held for 2 of 3 kinds" in str(stats) and "scaled from similar calls" in str(stats)


def test_a_comparison_that_fails_does_no_harm(both, device, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("planted")

    monkeypatch.setattr(reruns, "times_us", fail)
    with gemmsmith.use(both, compare=True) as stats:
        assert (torch.ones(8, 8, device=device) @ torch.ones(8, 8, device=device)).sum() == 512
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            torch.ones(8, 8, device=device) @ torch.ones(7, 8, device=device)
    (row,) = stats.compared
    assert (stats.hits, row["not_compared"], row["within_contract"]) == (1, "no memory to compare it", True)


@both_hooks
def test_the_programs_modes_and_transforms_see_nothing_of_it(both, device):
    def program():
        (a, b), saved = matrices(device, (41, 52), (52, 36)), []
        with FlopCounterMode(display=False) as counter:
            a @ b
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
            step(attend, *heads(device))
        with torch.autocast(device, torch.bfloat16), torch.device("meta"):
            a[1:] @ b
        torch.func.jvp(lambda x: x @ b, (a[2:],), (a[2:],)), torch.vmap(torch.func.grad(lambda x: (x @ b).sum()))(a)
        return counter.get_total_flops(), saved

    with gemmsmith.use(both):
        expected = program()
    with gemmsmith.use(both, compare=True) as stats:
        assert program() == expected
    assert stats.hits >= 5 and [row["not_compared"] for row in stats.compared if row["not_compared"]] == []


def test_where_nothing_can_serve_it_tells_what_runs_and_what_would_gain(device, tmp_path):
    a, b = matrices(device, (2048, 768), (768, 1024))
    with gemmsmith.use(tmp_path, compare=True) as stats:
        a @ b, a @ b, attend(*heads(device))
    assert (stats.hooked, stats.hits, stats.misses) == (False, 0, 0)
    rows = {row["op"]: row for row in stats.compared}
    assert (rows["matmul"]["calls"], rows["attention"]["calls"], stats.comparison["saved_s"]) == (2, 1, 0)
    assert rows["matmul"]["torch_us"] > 0 and rows["matmul"]["shipped_gain"] > 1
    assert rows["matmul"]["command"].startswith("gemmsmith tune 2048x768 768x1024")
    assert rows["matmul"]["command"] in str(stats).partition("What could gain")[2]


def test_a_gpu_of_rocms_is_left_alone(tmp_path, monkeypatch):
    """Describing it would raise, in the middle of the program's call."""
    monkeypatch.setattr(torch.version, "hip", "6.4")
    hooked = Service(tmp_path, False, comparison=comparing.Comparison(print)).hooked
    assert hooked["matmul"] == hooked["attention"] == {"cpu"}


def test_a_fork_does_not_wait_for_a_thread_of_its_parent():
    def compile_a_kernel():
        with comparison.aside("compiling", torch.device("cpu")):
            return "done"

    comparison = comparing.Comparison(print)
    comparison.pid += 1
    with ThreadPoolExecutor() as pool, comparison.lock:
        assert pool.submit(compile_a_kernel).result(10) == "done"


def test_peak_rates_bound_what_a_gpu_could_gain():
    call, a100 = Signature("mm", "cuda", "float32", "full", 1, 8192, 8192, 8192, False, False), NOMINAL["sm_80"]
    by_ffma = call.flops / (a100.units * a100.ffma_flops_per_unit_us)
    assert math.isclose(by_ffma / prospect_of(call, a100).least_us, 13 / 3, rel_tol=0.01)
    assert prospect_of(call, replace(a100, name="GeForce", arch="sm_75")).least_us > by_ffma


PROGRAM = """
import contextlib, sys, torch, gemmsmith
x = torch.randn(40, 40, device=sys.argv[1])
for block in (contextlib.nullcontext(), gemmsmith.use("tuned")):
    with block:
        x @ x, x @ x
sys.exit(9)
"""


def test_the_command_also_compares_the_programs_own_block(device, tmp_path):
    plant_library(tmp_path / "tuned" / "any", device)
    (tmp_path / "train.py").write_text(PROGRAM)
    result = cli("run", "--compare", "--tuned", "tuned", "--stats", "stats.json", "train.py", device, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (9, ""), result.stderr
    assert "time saved" in result.stderr and "The accuracy contract held for 1 of 1" in result.stderr
    stats = json.loads((tmp_path / "stats.json").read_text())
    assert stats["hits"] == 2 and [(row["calls"], row["calls_compared"]) for row in stats["compared"]] == [(4, 3)]
