import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gemmsmith
from gemmsmith.campaigns.jobs import workload_jobs
from gemmsmith.ops.matmul.problem import Problem
from gemmsmith.serving.workload import read_workload
from gemmsmith.serving.workload_file import WorkloadFile, edition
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
    jobs = workload_jobs(read_workload(tmp_path / "w.json"))
    assert {job.problem: len(job.usages) for job in jobs} == {
        Problem((300, 16), (24, 16), transpose_b=True, dynamic="m"): 3,
        Problem((300, 24), (300, 16), transpose_a=True, dynamic="k"): 3,
        Problem((3, 3), (3, 3)): 1,
        None: 1,
    }


def test_single_lines_and_stacks_of_one_join_their_kin(tmp_path):
    head = torch.nn.Linear(16, 1, bias=False)
    with gemmsmith.record(tmp_path / "w.json"):
        for rows in [5, 9, 300]:
            head(torch.randn(rows, 16)).square().sum().backward()
        torch.mm(torch.ones(3, 4), torch.ones(4, 5), out=torch.empty(3, 5))
        torch.bmm(torch.ones(1, 3, 4), torch.ones(1, 4, 5))
    jobs = workload_jobs(read_workload(tmp_path / "w.json"))
    assert sorted((job.problem.dynamic or "", len(job.usages)) for job in jobs) == [("", 2), ("k", 3), ("m", 3)]


def test_ranks_add_up_and_a_later_run_replaces_them(tmp_path):
    path, product = tmp_path / "w.json", ("mm", "2x2 @ 2x2 in float32")
    with gemmsmith.record(path):
        torch.ones(2, 2) @ torch.ones(2, 2)
    share, outdated = {read_workload(path).products[0].product: (1, 2.5)}, edition(path)
    with ThreadPoolExecutor(8) as ranks:
        list(
            ranks.map(
                lambda file: [file.save(share) for _ in range(3)], [WorkloadFile(path, outdated) for _ in range(32)]
            )
        )
    assert seen(path) == {product: 32}
    with gemmsmith.record(path):
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert seen(path) == {product: 1}
    assert list(tmp_path.iterdir()) == [path]


def test_a_failing_program_shows_its_own_traceback_and_keeps_the_last_recording(tmp_path):
    with gemmsmith.record(tmp_path / "workload.json"):
        torch.ones(2, 2) @ torch.ones(2, 2)
    (tmp_path / "train.py").write_text("import torch; 1 / 0")
    result = cli("record", "train.py", cwd=tmp_path)
    assert result.returncode == 1
    assert result.stderr.count('File "') == 1 and "ZeroDivisionError" in result.stderr
    assert "No product ran" in result.stderr and len(seen(tmp_path / "workload.json")) == 1


@pytest.mark.parametrize("change", [{"device": "CUDA"}, {"operator": "dot"}, {"dtype": "int8"}, {"m": 0}, {"batch": 0}])
def test_an_impossible_product_is_named(tmp_path, change):
    with gemmsmith.record(path := tmp_path / "w.json"):
        torch.ones(2, 3) @ torch.ones(3, 4)
    content = json.loads(path.read_text())
    content["products"][0]["product"] |= change
    path.write_text(json.dumps(content))
    with pytest.raises(gemmsmith.InputError, match=r"w\.json is not a workload.* @ 3x4"):
        read_workload(path)


def test_results_and_errors_are_torchs_own(tmp_path):
    a, b, c = torch.randn(3, 6, 6)
    expected = [torch.addmm(c, a, b, beta=0.5, alpha=2), a[::2, ::2] @ b[::2], a[:0] @ b]
    with gemmsmith.record(tmp_path / "w.json"):
        results = [torch.addmm(c, a, b, beta=0.5, alpha=2), a[::2, ::2] @ b[::2], a[:0] @ b]
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            a[:, :5] @ b
    assert all(map(torch.equal, results, expected))
    recorded = read_workload(tmp_path / "w.json").products
    assert len({usage.product.tuning_obstacle for usage in recorded} - {None}) == 2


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
        ('{"format": 1, "products": [{}]}', "missing required field `product`"),
        ('{"format": 99}', "upgrade"),
        (f'{{"format": {10**400}}}', "OutOfRange.*format"),
    ],
)
def test_a_damaged_or_newer_workload_is_named(tmp_path, content, message):
    (tmp_path / "w.json").write_text(content)
    with pytest.raises(gemmsmith.InputError, match=message):
        read_workload(tmp_path / "w.json")
