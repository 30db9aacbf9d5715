"""`record` around real programs: how they start, their children, and what else they do to torch."""

import subprocess
import sys
import warnings

import pytest
import torch

import gemmsmith
from gemmsmith.ops.matmul.serving import sites
from gemmsmith.serving.workload import read_workload
from support import cli

MULTIPLY = "import torch\ndef multiply(rows, times=1): [torch.ones(rows, 2) @ torch.ones(2, 3) for _ in range(times)]\n"


def calls_by_rows(folder):
    return {usage.product.m: usage.calls for usage in read_workload(folder / "workload.json").products}


SELF_PORTRAIT = """
import sys
print(__name__, __file__, __package__, __spec__ and __spec__.name, sorted(globals()), sys.argv, sys.path)
print(sorted({*sys.modules, "atexit"}), sys.modules["sitecustomize"].OWN, len(sys.meta_path))
raise ValueError("shown as python shows it")
"""


@pytest.mark.parametrize("program", [["tool/__main__.py"], ["tool"], ["-m", "tool"]], ids=" ".join)
def test_a_program_starts_and_fails_as_under_python(tmp_path, monkeypatch, program):
    for folder, name, text in (("tool", "__main__.py", SELF_PORTRAIT), ("site", "sitecustomize.py", "OWN = 1")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")
    arguments = [*program, "-m", "--", "-o", ""]
    plain = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
    recorded = cli("record", *arguments, cwd=tmp_path)
    assert (recorded.returncode, recorded.stdout) == (1, plain.stdout)
    assert recorded.stderr.startswith(plain.stderr) and "shown as python" in plain.stderr


FAMILY = """
import atexit, multiprocessing, os, pickle, sys, threading

class Own: pass

def late():
    threading.main_thread().join()
    multiply(5)
    pickle.dumps(Own())

if __name__ == "__main__":
    torch.set_num_threads(1)
    multiply(1, times=3)
    if not os.fork():
        multiply(2, times=2)
        sys.exit()
    os.wait()
    for rows, method in ((3, "fork"), (4, "spawn")):
        child = multiprocessing.get_context(method).Process(target=multiply, args=(rows, 2))
        child.start()
        child.join()
    multiply(1)
    threading.Thread(target=late).start()
    atexit.register(multiply, 6, 2)
"""


def test_children_late_threads_and_exit_handlers_each_count_once(tmp_path):
    (tmp_path / "train.py").write_text(MULTIPLY + FAMILY)
    result = cli("record", "train.py", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "Wrote workload.json. Calls: 13. Distinct products: 6.\n")
    assert calls_by_rows(tmp_path) == {1: 4, 2: 2, 3: 2, 4: 2, 5: 1, 6: 2}


def test_a_precision_that_we_do_not_know_is_an_obstacle(tmp_path, device, monkeypatch):
    monkeypatch.setattr(sites, "torch_precision", lambda device: "bfx9")
    with gemmsmith.record(tmp_path / "workload.json"):
        torch.ones(4, 2, device=device) @ torch.ones(2, 3, device=device)
    (usage,) = read_workload(tmp_path / "workload.json").products
    assert (usage.product.precision, usage.product.obstacle) == ("bfx9", "no kernels for this dtype or precision")


def own_mm(device):
    """Doubles torch's product."""
    library, below = torch.library.Library("aten", "IMPL"), torch.library.get_kernel("aten::mm", device.upper())
    with warnings.catch_warnings(action="ignore"):
        library.impl("mm", lambda keys, a, b: 2 * below.call_boxed(keys, a, b), device.upper(), with_keyset=True)
    return library


def test_another_mm_is_recorded_and_may_come_and_go_at_any_time(tmp_path, device):
    x = torch.ones(1, 1, device=device)
    earlier = own_mm(device)
    with gemmsmith.record(tmp_path / "workload.json"):
        results = [x @ x]
        earlier._destroy()
        results.append(x @ x)
        later = own_mm(device)
        results.append(x @ x)
    results.append(x @ x)
    later._destroy()
    assert [result.item() for result in results] == [2, 1, 2, 2]
    assert calls_by_rows(tmp_path) == {1: 3}
