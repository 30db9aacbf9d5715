"""The parts of the attention and model benchmarks that need no GPU."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import pytest
import torch

from benchmarks import any_shape, attention_unseen, models
from benchmarks.attention import SERVED, outcomes, why_not_served
from gemmsmith.serving.stats import Stats
from gemmsmith.targets import timing


class Call(NamedTuple):
    op: str


def stats_of(*tallies: tuple[str, str | None]) -> Stats:
    stats = Stats()
    for op, reason in tallies:
        call: Any = Call(op)
        stats.tally(call, reason).calls += 1
    return stats


def test_unseen_shapes_repeat_and_cover_every_feature() -> None:
    problems = attention_unseen.unseen_problems()
    assert problems == attention_unseen.unseen_problems()
    assert len(set(problems)) == attention_unseen.COUNT
    assert {one.q[3] for one in problems} == set(attention_unseen.SIZES)
    assert {one.mask for one in problems} == set(attention_unseen.MASKS)
    features = [(one.causal, one.dropout > 0, one.q[1] > one.k[1], one.q[2] == 1 < one.k[2]) for one in problems]
    assert all(5 <= sum(feature) <= 50 for feature in zip(*features, strict=True))


def test_the_wall_clock_leaves_out_what_a_block_costs_once(monkeypatch: pytest.MonkeyPatch) -> None:
    clock, once = SimpleNamespace(now=0.0), list[float]()

    def taking(us: float) -> Any:
        def call() -> None:
            clock.now += (us + (once.pop() if once else 0)) / 1e6

        return call

    def under_use(measure: Any) -> Any:
        once[:] = [*[5.0] * 20, 3000.0]  # cold caches, after the decision
        return measure()

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(any_shape, "GPU", torch.device("cpu"))
    monkeypatch.setattr(any_shape, "under_use", under_use)
    assert attention_unseen.by_wall_clock(taking(12), taking(15)) == pytest.approx((0.8, 1))


def test_served_products_of_the_math_path_are_not_served_attention() -> None:
    assert why_not_served(outcomes(stats_of(("matmul", None))))
    assert why_not_served(outcomes(stats_of(("matmul", None), ("attention", "too small")))) == "too small"
    counts = outcomes(stats_of(("matmul", "too small"), ("attention", None)))
    assert counts == {SERVED: 1} and not why_not_served(counts)


@pytest.mark.parametrize(
    ("kernel", "part"),
    [
        ("void gemmsmith::attention_sum<Spec>(gemmsmith::Problem<Spec>)", "attention"),
        ("fmha_cutlassB_f32_aligned_64x64_k64_sm80(PyTorchMemEffAttention::Params)", "attention"),
        ("void gemmsmith::wgmma_multiply<Block>(Maps)", "our products"),
        ("void cutlass::Kernel2<cutlass_80_simt_sgemm_256x128_8x4_nn_align1>(Params)", "cuBLAS"),
        ("sm90_xmma_fprop_implicit_gemm_f32f32_tf32f32_f32_nhwckrsc_nhwc", models.REST),
        ("Memset (Device)", models.REST),
    ],
)
def test_a_kernel_is_sorted_by_its_name(kernel: str, part: str) -> None:
    assert models.part_of(kernel) == part
