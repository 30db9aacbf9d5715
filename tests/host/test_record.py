import json

import pytest
import torch

import gemmsmith
from gemmsmith.problem import Problem
from gemmsmith.workloads import campaign
from gemmsmith.workloads.workload import read_workload
from support import cli


def seen(path):
    return {(usage.product.operator, str(usage.product)): usage.calls for usage in read_workload(path).products}


def test_backward_and_autocast_are_recorded_as_they_run(device, tmp_path):
    layer, x = torch.nn.Linear(16, 24, device=device), torch.randn(2, 5, 16, device=device, requires_grad=True)
    with gemmsmith.record(tmp_path / "w.json"):
        for _ in range(2):
            layer(x).square().sum().backward()
        with torch.autocast(device, torch.bfloat16):
            x @ x.mT
    assert seen(tmp_path / "w.json") == {
        ("addmm", "10x16 @ (24x16).T + bias in float32"): 2,
        ("mm", "10x24 @ 24x16 in float32"): 2,
        ("mm", "(10x24).T @ 10x16 in float32"): 2,
        ("bmm", "2x5x16 @ (2x5x16).T in bfloat16"): 1,
    }
    assert all(usage.time_us > 0 for usage in read_workload(tmp_path / "w.json").products)


def test_row_counts_merge_into_dynamic_problems(tmp_path):
    layer = torch.nn.Linear(16, 24, bias=False)
    with gemmsmith.record(tmp_path / "w.json"):
        for rows in [5, 9] + [300] * 50:
            layer(torch.randn(rows, 16)).square().sum().backward()
        torch.ones(3, 3) @ torch.ones(3, 3)
        torch.ones(3, 3).double() @ torch.ones(3, 3).double()
    jobs = campaign.workload_jobs(read_workload(tmp_path / "w.json"))
    assert {job.problem: len(job.usages) for job in jobs} == {
        Problem((300, 16), (24, 16), transpose_b=True, dynamic_rows=True): 3,
        Problem((300, 24), (300, 16), transpose_a=True, dynamic_inner=True): 3,
        Problem((3, 3), (3, 3)): 1,
        None: 1,
    }


def test_results_and_errors_are_torchs_own(tmp_path):
    a, b, c = torch.randn(3, 6, 6)
    expected = [torch.addmm(c, a, b, beta=0.5, alpha=2), a[::2, ::2] @ b[::2], a[:0] @ b]
    with gemmsmith.record(tmp_path / "w.json"):
        results = [torch.addmm(c, a, b, beta=0.5, alpha=2), a[::2, ::2] @ b[::2], a[:0] @ b]
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            a[:, :5] @ b
    assert all(map(torch.equal, results, expected))
    assert len({usage.product.obstacle for usage in read_workload(tmp_path / "w.json").products} - {None}) == 3


def test_the_command_runs_a_program_as_python_would(tmp_path):
    (tmp_path / "helper.py").write_text("SIZE = 7")
    (tmp_path / "train.py").write_text(
        "import sys, torch, helper\n"
        "if __name__ == '__main__':\n"
        "    print(sys.argv[1:])\n"
        "    torch.ones(helper.SIZE, 2) @ torch.ones(2, 3)\n"
        "    sys.exit(5)\n"
    )
    result = cli("record", "-o", tmp_path / "w.json", tmp_path / "train.py", "-o", "x", "--help")
    assert (result.returncode, result.stdout) == (5, "['-o', 'x', '--help']\n")
    assert seen(tmp_path / "w.json") == {("mm", "7x2 @ 2x3 in float32"): 1}


def test_another_file_is_never_overwritten(tmp_path):
    (tmp_path / "config.json").write_text('{"lr": 1}')
    with pytest.raises(gemmsmith.InputError, match="not a workload"), gemmsmith.record(tmp_path / "config.json"):
        pytest.fail("the block must not run")
    assert json.loads((tmp_path / "config.json").read_text()) == {"lr": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not a workload"),
        ('{"format": 1, "products": [{}]}', "product is missing"),
        ('{"format": 2}', "upgrade"),
        (f'{{"format": {10**400}}}', "too large"),
    ],
)
def test_a_damaged_or_newer_workload_is_named(tmp_path, content, message):
    (tmp_path / "w.json").write_text(content)
    with pytest.raises(gemmsmith.InputError, match=message):
        read_workload(tmp_path / "w.json")
