"""gemmsmith.tune."""

import inspect

import pytest
import torch

import gemmsmith
from gemmsmith.artifact.manifest import read_manifest
from gemmsmith.cli import make
from gemmsmith.ops.attention.spec import AttentionProblem
from gemmsmith.ops.matmul.problem import Problem
from gemmsmith.tuning import making
from gemmsmith.tuning.request import Request


def test_tunes_from_example_tensors_and_returns_the_module(tmp_path, capsys):
    x, w = torch.randint(-8, 8, (3, 20, 48)).float(), torch.randint(-8, 8, (40, 48)).float()
    module = gemmsmith.tune(x, w.T, trials=1, backward=False, out=tmp_path, name="layer")
    assert torch.equal(module.matmul(x, w.T), x @ w.T)
    assert (module.which(x, w.T), dict(module.launches)) == ("tuned", {"forward": 1})
    assert read_manifest(tmp_path / "layer").problem == Problem((3, 20, 48), (40, 48), transpose_b=True)
    assert "back to back" in capsys.readouterr().out


@pytest.fixture
def request_of(monkeypatch):
    """The request that a call makes. The tune is interrupted as it starts."""

    def interrupted(request, watch, finish):
        raise KeyboardInterrupt(request)

    def request_of(*arguments, **options):
        with pytest.raises(KeyboardInterrupt) as caught:
            gemmsmith.tune(*arguments, **options)
        assert "to resume" in caught.value.__notes__[0]
        return caught.value.args[0]

    monkeypatch.setattr(making, "tune", interrupted)
    return request_of


@pytest.mark.parametrize(
    ("a", "b", "options", "problem"),
    [
        ("8x16", (16, 4), {}, Problem((8, 16), (16, 4))),
        (torch.empty(16, 8).T, torch.empty(16), {}, Problem((16, 8), (16,), transpose_a=True)),
        (torch.empty(8, 16), torch.empty(4, 16), {"transpose_b": True}, Problem((8, 16), (4, 16), transpose_b=True)),
        (torch.empty(8, 32)[:, ::2], torch.empty(1, 16).T, {}, Problem((8, 16), (16, 1))),
        (torch.empty(8, 16, dtype=torch.half, device="meta"), "16x4", {}, Problem((8, 16), (16, 4), dtype="float16")),
        ("8x16", "16x4", {"dtype": torch.bfloat16}, Problem((8, 16), (16, 4), dtype="bfloat16")),
    ],
)
def test_operands_give_the_problem(request_of, a, b, options, problem):
    assert request_of(a, b, **options).problem == problem


def test_every_flag_is_a_keyword(request_of, tmp_path):
    only_the_commands = {"any_shape", "as_json", "dry_run", "scheduler"}
    flags = set(inspect.signature(make.tune).parameters) - {"operands", *only_the_commands}
    assert flags <= set(inspect.signature(gemmsmith.tune).parameters)
    kind = {"precision": "tf32", "dynamic": "m", "bias": True, "activation": "relu"}
    search = {"name": "n", "family": "simt", "force": True, "trials": 3, "seconds": 9.0, "seed": 4, "jobs": 2}
    made = request_of("8x16", "16x4", device=torch.device("cuda:1"), no_backward=True, out=tmp_path, **kind, **search)
    assert request_of("8x16", "16x4", dynamic="k", dynamic_rows=True).problem.dynamic == "m,k"
    assert made == Request(Problem((8, 16), (16, 4), **kind), out=tmp_path, backward=False, device="cuda:1", **search)


def test_attention_takes_q_and_k_in_any_layout(request_of):
    q, k = torch.empty(2, 4, 16, 9).mT, (2, 2, 7, 16)
    made = request_of(q, k, attention=True, causal=True, mask="padding")
    assert made.problem == AttentionProblem((2, 4, 9, 16), k, causal=True, mask="padding")


@pytest.mark.parametrize(
    ("a", "b", "options", "cause"),
    [
        (torch.empty(1, 1, 8, 8).half(), (1, 1, 8, 8), {"attention": True}, "--dtype does not go with --attention"),
        (torch.empty(8, 16), torch.empty(16, 4).half(), {}, "CPU target .* not float32 x float16 to float32"),
        (torch.empty(8, 16).double(), torch.empty(16, 4).double(), {}, "unknown dtype 'float64'"),
        (torch.empty(0, 16), "16x4", {}, "must be positive"),
        (torch.tensor(1.0), "16x4", {}, "0 dimensions"),
        ([[1.0, 2.0]], "2x4", {}, "a tensor or a shape"),
        ("8x16", "16x4", {"name": "a/b"}, "is a path"),
    ],
)
def test_bad_input_raises_and_writes_nothing(tmp_path, a, b, options, cause):
    with pytest.raises(gemmsmith.InputError, match=cause):
        gemmsmith.tune(a, b, out=tmp_path, **options)
    assert list(tmp_path.iterdir()) == []
