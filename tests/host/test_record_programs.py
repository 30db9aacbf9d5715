"""`record` around real programs: how they start, how they end, and what else they do to torch."""

import signal
import subprocess
import sys
import warnings

import pytest
import torch

import gemmsmith
from gemmsmith.serving import sites
from gemmsmith.serving.workload import read_workload
from support import cli

MULTIPLY = "import torch\ndef multiply(rows, times=1): [torch.ones(rows, 2) @ torch.ones(2, 3) for _ in range(times)]\n"


def calls_by_rows(folder):
    return {usage.product.m: usage.calls for usage in read_workload(folder / "workload.json").products}


SELF_PORTRAIT = """
import sys
print(__name__, __file__, __package__, __spec__ and __spec__.name, sorted(globals()), sys.argv, sys.path)
print([name for name in ("torch", "typer", "gemmsmith") if name in sys.modules], sys.modules["sitecustomize"].OWN)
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


ENDINGS = """
import gemmsmith, os, signal, sys
torch.set_num_threads(1)
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup

def graceful(number, frame):
    before(number, frame)
    multiply(1)
    sys.exit(7)

for name in sys.argv[1:]:
    if not os.fork():
        os.mkdir(name)
        with gemmsmith.record(f"{name}/workload.json"):
            multiply(1, times=3)
            if name == "_exit":
                os._exit(5)
            if name == "handled":
                before = signal.signal(signal.SIGTERM, graceful)
            signal.raise_signal(getattr(signal, name, signal.SIGTERM))
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_the_recording_survives_every_ending_and_the_status_is_the_programs(tmp_path):
    expected = {name: (-getattr(signal, name), 3) for name in ("SIGTERM", "SIGHUP", "SIGUSR1")}
    expected |= {"_exit": (5, 3), "handled": (7, 4), "SIGKILL": (-9, 1)}
    command = [sys.executable, "-c", MULTIPLY + ENDINGS, *expected]
    statuses = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout.split()
    found = [(int(status), calls_by_rows(tmp_path / name)[1]) for name, status in zip(expected, statuses, strict=True)]
    assert found == list(expected.values())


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
