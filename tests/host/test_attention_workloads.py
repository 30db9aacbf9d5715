"""Attention is recorded, tuned from a workload, built ahead or when first needed, and served by its winners."""

# ruff: noqa: F811
import json
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import gemmsmith
from attention_serving_support import NOT_FUSED, SIZE, assert_near, attend, library, roles_served  # noqa: F401
from attention_support import emit_attention, in_float64, leaves, step
from gemmsmith.campaigns.campaign import line_for
from gemmsmith.campaigns.jobs import workload_jobs
from gemmsmith.ops.attention import harness
from gemmsmith.ops.attention.call import Attention
from gemmsmith.ops.attention.runtime.attention_plans import plan_for
from gemmsmith.ops.attention.spec import AttentionProblem
from gemmsmith.runtime import cache
from gemmsmith.runtime.entry_points import EntryPoints
from gemmsmith.serving import builds
from gemmsmith.serving.catalogue import Catalogue
from gemmsmith.serving.providers import picks
from gemmsmith.serving.stats import SHORT_OF_MEMORY
from gemmsmith.serving.workload import read_workload
from gemmsmith.targets import probe
from serving_support import either_hook, plant  # noqa: F401
from support import in_process, seed_native

BOTH = ["forward", "gradients"]
CPU = torch.device("cpu")
on_cpu = pytest.mark.parametrize("device", ["cpu"], indirect=True)


def heads(device, *outer, length=48, size=SIZE):
    return leaves(device, *[(*outer, length, size)] * 3)


def test_a_call_on_the_math_path_is_recorded_whole_and_keeps_torchs_bits(device, tmp_path):
    tensors, (mask,) = (
        leaves(device, (*NOT_FUSED, 4, 30, SIZE), *[(*NOT_FUSED, 2, 20, SIZE)] * 2),
        leaves(device, (30, 20)),
    )

    def steps():
        return step(lambda *x: attend(*x, enable_gqa=True).mul_(2), *tensors, mask)

    with gemmsmith.record(path := tmp_path / "workload.json"):
        recorded = steps()
    assert all(map(torch.equal, recorded, steps()))
    usages = read_workload(path).products
    assert {(str(usage.product), usage.calls, usage.time_us > 0) for usage in usages} == {
        (f"attention of 1x4x30x64 on 1x2x20x64 in float32, bias mask{end}", 1, True) for end in ("", ", backward")
    }


def test_one_that_we_could_never_take_is_recorded_as_its_products(device, tmp_path):
    with gemmsmith.record(tmp_path / "workload.json") as calls:
        attend(*heads(device, *NOT_FUSED, 3), dropout_p=0.5)
    assert [call.operator for call in calls.elements()] == ["bmm", "bmm"]


@pytest.fixture
def workload(tmp_path):
    with gemmsmith.record(path := tmp_path / "workload.json"):
        for batch, length in ((2, 48), (4, 48), (4, 48), (2, 30)):
            step(attend, *heads("cpu", batch, 2, length=length))
        with torch.no_grad():
            attend(*heads("cpu", 2, 2), is_causal=True)
            attend(*(x.double() for x in heads("cpu", 2, 2)))
    return path


def test_calls_that_differ_in_batch_and_lengths_are_one_job_with_their_backward_passes(workload, tmp_path):
    plan = json.loads(in_process("tune", workload, "--out", tmp_path, "--dry-run", "--json").stdout)
    assert {Path(line["folder"]).name: line["kernels"] for line in plan["lines"] if line["folder"]} == {
        "attention_4x2x48x64_cpu": 2,
        "attention_2x2x48x64_causal_cpu": 1,
    }
    assert {job.label: job.obstacle for job in workload_jobs(read_workload(workload))} == {
        "attention of 4x2x48x64 in float32, at 3 sizes": "",
        "causal attention of 2x2x48x64 in float32": "",
        "attention of 2x2x48x64 in float64": "there are no kernels for float64 on cpu",
    }


@pytest.fixture
def winners(tmp_path):
    """They won from half the tuned scores to twice as many."""
    problem = AttentionProblem(*[(4, 2, 48, SIZE)] * 2)
    emit_attention(tmp_path / "tuned", "cpu", problem)
    scores = problem.spec("forward").shape.scores
    return plant(tmp_path / "tuned" / problem.default_name("cpu"), "cpu", faster_sizes=(scores // 2, 2 * scores))


def test_winners_serve_the_sizes_at_which_they_won_and_the_summary_counts_on_that(winners, workload, either_hook):
    tensors = heads("cpu", 3, 2, length=50)
    with gemmsmith.use(winners.parent) as stats:
        ours = step(attend, *tensors)
        attend(*heads("cpu", 1, 2))
        attend(*heads("cpu", 4 * 48 * 48 // 16, 2, length=4))
        attend(*heads("cpu", 4, 2), is_causal=True)
    assert_near(ours, step(in_float64, *tensors))
    assert (roles_served(stats), stats.reasons) == (BOTH, {"not measured to be faster at this size": 1, "not tuned": 2})

    (job,) = (job for job in workload_jobs(read_workload(workload)) if len(job.usages) > 1)
    line = line_for(replace(job, folder=winners), probe.describe(CPU), winners.parent)
    short_us = sum(usage.time_us for usage in job.usages if usage.product.queries == 30)
    assert line.after_us == pytest.approx(short_us + (line.before_us - short_us) / 2)
    plan = json.loads(in_process("tune", workload, "--out", winners.parent, "--dry-run", "--json").stdout)
    assert [line["kernels"] for line in plan["lines"] if line["folder"] == str(winners)] == [0]


def test_a_winner_is_timed_outwards_until_it_loses(monkeypatch):
    class Module:
        @staticmethod
        def attention(q, *_, **__):
            return q

    def time_us(rival, *_):
        (out,) = rival()
        return 1.0 if out._base is None and out.shape[2] > 12 and out.shape[0] != 8 else 2.0

    monkeypatch.setattr(
        harness, "whole_call", lambda way, spec, x: lambda: [x.q.clone() if way is Module.attention else x.q[:]]
    )
    monkeypatch.setattr(harness, "back_to_back_us", time_us)
    found = harness.AttentionHarness.faster_sizes(Module, AttentionProblem(*[(4, 1, 48, 8)] * 2), "forward", CPU)
    assert found == (48 * 48, 2 * 48 * 48, 4 * 48 * 48)


def test_a_problem_file_with_a_product_and_attention_plans_the_kernels_of_each(tmp_path):
    (problem := tmp_path / "problem.py").write_text("""import torch
class Model(torch.nn.Module):
    def forward(self, x, w):
        return torch.nn.functional.scaled_dot_product_attention(x @ w, x, x)
def get_inputs(): return [torch.rand(2, 2, 24, 16), torch.rand(16, 16)]
def get_init_inputs(): return []
""")
    plan = in_process("tune", problem, "--device", "cpu", "--out", tmp_path, "--dry-run", "--json")
    assert [line["kernels"] for line in json.loads(plan.stdout)["lines"]] == [3 + 2]


def test_the_command_that_the_stats_suggest_tunes_the_call(winners, tmp_path):
    tensors = [*leaves("cpu", (4, 9, 22), (2, 7, 22), (2, 7, 12)), torch.ones(7, dtype=torch.bool)]
    with gemmsmith.use(winners) as stats:
        attend(*tensors, enable_gqa=True)
    assert stats.notes == ["nothing was served: nothing here was tuned for these float32 calls of attention"]
    command = "gemmsmith tune --attention 1x4x9x24 1x2x7x24 1x2x7x12 --mask padding --device cpu"
    assert command in str(stats) and json.loads(json.dumps(stats.as_json()))["left"][0]["product"]["op"] == "attention"
    made = in_process("emit", *shlex.split(command)[2:-2], "--arch", "cpu", "--out", tmp_path, "--name", "new")
    assert made.returncode == 0, made.stderr
    with gemmsmith.use(plant(tmp_path / "new", "cpu", faster_sizes=(4 * 9 * 7,))) as stats:
        ours = step(attend, *tensors, enable_gqa=True)
    assert roles_served(stats) == BOTH
    assert_near(ours, step(in_float64, *tensors, enable_gqa=True))


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """But for the hook."""
    (folder := tmp_path / "cache").mkdir(mode=0o700)
    seed_native(folder)
    monkeypatch.setenv("GEMMSMITH_CACHE", str(folder))
    return lambda: len(list(folder.glob("*/*/*.so"))) - 1


def without_compiler(monkeypatch):
    for module in (cache, builds):
        monkeypatch.setattr(module, "find_compiler", lambda arch: None)


@on_cpu
def test_a_build_tells_its_progress_to_a_logger_in_the_place_of_stderr(library, device, empty_cache, monkeypatch):
    monkeypatch.setattr("sys.stderr", SimpleNamespace(write=(log := []).append))
    with gemmsmith.use(library) as stats:
        attend(*heads(device, 2, 2))
    assert stats.hits == 1 and "2 of 2 done" in "".join(log)


@on_cpu
def test_a_variant_is_compiled_when_first_needed_and_its_gradients_beside_it(library, device, empty_cache, capsys):
    with gemmsmith.use(library):
        assert empty_cache() == 0
        out = attend(*heads(device, 2, 2))
        assert empty_cache() == 2 and "compiling, once for this machine: 2 of 2 done" in capsys.readouterr().err
        out.sum().backward()
        attend(*heads(device, 3, 1, length=9))
    assert (empty_cache(), capsys.readouterr().err) == (2, "")


@pytest.mark.parametrize("cores, count", [(1, 1), (4, 4), (64, 6)])
def test_idle_cores_build_the_variant_for_other_lengths(monkeypatch, cores, count):
    call, built = Attention("forward", "cuda", "float32", 16, 8, 8, 2048, 2048, 40, 40, False, "none", 0.0, False), []
    (pick,) = picks(Catalogue([], shipped=True).providers, call, call.shape)
    monkeypatch.setattr(builds, "usable_cores", lambda: cores)
    monkeypatch.setattr(builds, "build", lambda jobs, hook: built.extend(jobs))
    builds.build_picks([pick])
    assert built[0] == builds.build_of(pick) and len(set(built)) == count
    assert {job.code.partition("\n")[0] for job in built} == {"#define VARIANT 48, 48, false, kNoMask, false"}


@on_cpu
def test_with_no_compiler_only_what_build_made_is_served(library, device, empty_cache, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("gemmsmith.campaigns.prebuilding.CPU_LEVELS", {})
    with gemmsmith.record(workload := tmp_path / "workload.json"):
        step(attend, *heads(device, 2, 2, size=20))
    built = in_process("build", library, "--workload", workload)
    assert built.returncode == 0, built.stderr
    without_compiler(monkeypatch)
    with gemmsmith.use(library) as stats:
        for size in (SIZE, 20, 48):
            step(attend, *heads(device, 2, 2, size=size))
    (reason,) = stats.reasons
    assert (stats.hits, stats.misses, "gemmsmith build" in reason) == (4, 2, True)
    assert "compiling" not in capsys.readouterr().err


@on_cpu
@pytest.mark.parametrize("outer", [(2, 2), (*NOT_FUSED, 2)], ids=["fused", "math path"])
@pytest.mark.parametrize("trouble", ["memory", "refusal"])
def test_a_launch_in_trouble_goes_to_torch(library, device, either_hook, monkeypatch, outer, trouble):
    refusing = EntryPoints(cache.cached_library(REFUSING, "cpu")).launch
    change = {"workspace_bytes": 1 << 50} if trouble == "memory" else {"entry": refusing}
    for site in ("fused", "math_path"):
        name = f"gemmsmith.ops.attention.serving.{site}.plan_for"
        monkeypatch.setattr(name, lambda *given: plan_for(*given)._replace(**change))
    tensors = heads(device, *outer)
    with gemmsmith.use(library) as stats:
        ours = step(attend, *tensors)
        with torch.no_grad():
            inferred = attend(*tensors)
    assert all(map(torch.equal, [inferred, *ours], [attend(*tensors), *step(attend, *tensors)]))
    assert (stats.hits, set(stats.reasons)) == (0, {SHORT_OF_MEMORY if trouble == "memory" else REFUSED})


REFUSED = "the launch was refused: not today"
REFUSING = """
extern "C" const char* gemmsmith_launch(const void*) { return "not today"; }
extern "C" long gemmsmith_workspace_bytes(const void*) { return 0; }
"""


@on_cpu
def test_entering_imports_no_compiler_of_torchs_and_says_nothing(library, device):
    program = f"""
import sys, torch, gemmsmith
with gemmsmith.use({str(library)!r}) as stats:
    for shape in ((2, 2, 8, {SIZE}), (1, 1, 2, 8, {SIZE})):
        x = torch.ones(shape, requires_grad=True)
        torch.nn.functional.scaled_dot_product_attention(x, x, x).sum().backward()
print(stats.hits, [name for name in ("torch._dynamo", "torch._inductor", "sympy") if name in sys.modules])
"""
    result = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True, text=True)
    assert (result.stdout, "Warning" in result.stderr) == ("4 []\n", False), result.stderr
