"""Under `run` and `record`, a program lives and dies as it does under python, and its counts are kept."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from gemmsmith.serving.workload import read_workload
from serving_support import plant_library
from support import PROGRAM

MULTIPLY = """
import torch
torch.set_num_threads(1)
def multiply(times=1): [torch.ones(8, 8) @ torch.ones(8, 8) for _ in range(times)]
"""


class Launcher:
    def __init__(self, command, folder):
        self.command, self.folder = command, folder
        options = ["--tuned", "tuned", "--stats", "stats.json"] if command == "run" else []
        self.words = [*PROGRAM, command, *options, "train.py"] if command else [sys.executable, "train.py"]
        if command == "run":
            plant_library(folder / "tuned" / "any", "cpu")

    def start(self, text, **options):
        (self.folder / "train.py").write_text(text)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(self.words, cwd=self.folder, text=True, **pipes | options)

    def run(self, text, **options):
        with self.start(text, **options) as process:
            output, errors = process.communicate(timeout=300)
        return subprocess.CompletedProcess(self.words, process.returncode, output, errors)

    @property
    def calls(self):
        if self.command == "run":
            return json.loads((self.folder / "stats.json").read_text())["hits"]
        return sum(usage.calls for usage in read_workload(self.folder / "workload.json").products)


@pytest.fixture(params=["record", "run"])
def either(request, tmp_path):
    return Launcher(request.param, tmp_path)


@pytest.fixture
def record(tmp_path):
    return Launcher("record", tmp_path)


@pytest.fixture
def python(tmp_path):
    return Launcher(None, tmp_path)


PORTRAIT = """
import os, random, sys
print(os.sched_getaffinity(0), "sitecustomize" in sys.modules)
random.seed(0)
import gemmsmith
print("torch" in sys.modules)
import importlib.util
spec = importlib.util.find_spec("torch")
print(vars(spec.loader), [finder.find_spec("torch", None, target=None) is None for finder in sys.meta_path])
{multiply}
multiply(3)
import signal, threading, warnings
print([str(signal.getsignal(number)) for number in signal.valid_signals()])
print(signal.pthread_sigmask(signal.SIG_BLOCK, []))
print(len(threading.enumerate()), sys.path, [getattr(finder, "__name__", type(finder)) for finder in sys.meta_path])
print(random.random(), warnings.filters, type(torch.__loader__), type(torch.__loader__).exec_module.__qualname__)

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])  # any thread that had not blocked it would take it, and die
os.kill(os.getpid(), signal.SIGUSR2)
print(signal.sigwait([signal.SIGUSR2]))

warnings.simplefilter("always")
if not os.fork():
    os._exit(0)
os.wait()
multiply(2)
os.chdir("/")
sys.stdout.flush()
raise KeyboardInterrupt
"""


def test_a_program_sees_what_it_sees_under_python(either, python, monkeypatch):
    for name, value in {"OMP_PROC_BIND": "true", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}.items():
        monkeypatch.setenv(name, value)
    plain, ours = (launcher.run(PORTRAIT.format(multiply=MULTIPLY)) for launcher in (python, either))
    assert (ours.stdout, ours.returncode) == (plain.stdout, plain.returncode)
    assert plain.stderr.endswith("KeyboardInterrupt\n") and plain.stderr in ours.stderr
    assert either.calls == 5


def test_a_program_that_waits_inside_torch_dies_of_sigterm_and_leaves_its_counts(either):
    with either.start(MULTIPLY + "multiply(7); print(flush=True); torch.futures.Future().wait()") as process:
        try:
            process.stdout.readline()
            deadline = time.monotonic() + 20
            while either.calls < 7 and time.monotonic() < deadline:
                time.sleep(0.05)
            process.terminate()
            assert (process.wait(20), either.calls) == (-signal.SIGTERM, 7)
        finally:
            process.kill()


ENDINGS = """
import gemmsmith, os, signal, sys

def graceful(number, frame):
    multiply()
    sys.exit(7)

for name in sys.argv[1:]:
    if not os.fork():
        os.mkdir(name)
        with gemmsmith.record(f"{name}/workload.json"):
            multiply(3)
            if name == "_exit":
                os._exit(5)
            if name == "exec":
                os.execvp("sh", ["sh", "-c", "exit 6"])
            if name == "handled" and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:  # as Lightning asks
                signal.signal(signal.SIGUSR1, graceful)
            signal.raise_signal(getattr(signal, name, signal.SIGUSR1))
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_only_a_killed_recording_loses_calls_and_the_status_is_the_programs(tmp_path):
    expected = {"_exit": (5, {3}), "exec": (6, {3}), "handled": (7, {4}), "SIGKILL": (-9, {1, 2, 3})}
    command = [sys.executable, "-c", MULTIPLY + ENDINGS, *expected]
    statuses = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout.split()
    for (name, (status, calls)), found in zip(expected.items(), statuses, strict=True):
        (usage,) = read_workload(tmp_path / name / "workload.json").products
        assert int(found) == status and usage.calls in calls, name


IMPATIENT = """
import gemmsmith, itertools, os, signal, time

signal.signal(signal.SIGALRM, lambda *_: os._exit(3))
for attempt in range(40):
    if not (child := os.fork()):
        with gemmsmith.record(f"{attempt}.json"):
            signal.setitimer(signal.ITIMER_REAL, 0.002 + attempt * 0.0003, 0.002)  # the second interrupts the first
            for k in itertools.count(1):  # each new product is saved at once
                torch.ones(2, k) @ torch.ones(k, 2)
    deadline = time.monotonic() + 20
    while not (ended := os.waitpid(child, os.WNOHANG))[0] and time.monotonic() < deadline:
        time.sleep(0.002)
    if not ended[0]:
        os.kill(child, signal.SIGKILL)
    assert ended[0] and os.waitstatus_to_exitcode(ended[1]) == 3, attempt
"""


def test_a_signal_handler_may_exit_while_the_counts_are_being_saved(python):
    result = python.run(MULTIPLY + "from gemmsmith import record" + IMPATIENT)
    assert result.returncode == 0, result.stderr


DAEMON = """
import gc, os, sys, threading, time

def work():
    while True:
        multiply(), time.sleep(0.003)

gc.freeze()
for _ in range(12):
    if not os.fork():
        threading.Thread(target=work, daemon=True).start()
        time.sleep(0.05)
        sys.exit()
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_a_daemon_thread_that_multiplies_is_left_where_python_can_end_it(record):
    statuses = record.run(MULTIPLY + DAEMON).stdout.split()
    assert statuses.count("0") >= 9, statuses  # Python itself aborts if the thread happens to be inside torch


COROUTINES = """
import _thread, signal
signal.alarm(60)
_thread.start_new_thread = lambda *given: 1  # as under gevent: it runs only when the program waits in its event loop
"""


def test_a_program_may_have_replaced_threads_by_coroutines(record):
    result = record.run(COROUTINES + MULTIPLY + "multiply(2)")
    assert (result.returncode, record.calls) == (0, 2), result.stderr


HOOK = """
import importlib.machinery, importlib.util, sys

class Wrapper:
    __slots__ = ("loader",)
    def __init__(self, loader): self.loader = loader
    def create_module(self, spec): return None
    def exec_module(self, module): self.loader.exec_module(module)

class Finder:
    def find_spec(self, name, path, target=None):
        if name == "torch":
            others = {finders}
            spec = next(filter(None, (finder.find_spec(name, path, target=target) for finder in others)))
            spec.loader = Wrapper(spec.loader)
            return spec

sys.meta_path.insert(0, Finder())
"""
LAZY = """
import importlib.util, sys
spec = importlib.util.find_spec("torch")
spec.loader = importlib.util.LazyLoader(spec.loader)
sys.modules["torch"] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
assert "torch._C" not in sys.modules
"""
IMPORTS = {
    "wrapped": HOOK.format(finders="sys.meta_path[1:]"),
    "bypassed": HOOK.format(finders="[importlib.machinery.PathFinder]"),
    "lazy": LAZY,
    "through gemmsmith": "from gemmsmith import record",
}


@pytest.mark.parametrize("way", IMPORTS)
def test_torch_may_be_imported_in_any_way(record, way):
    result = record.run(IMPORTS[way] + MULTIPLY + "multiply(2)")
    assert (result.returncode, record.calls) == (0, 2), result.stderr


def test_the_programs_modules_may_have_the_standard_librarys_names(record):
    for name in ("statistics", "fractions"):
        (record.folder / f"{name}.py").write_text(f"print('own {name}')")
    result = record.run("import statistics" + MULTIPLY + "multiply(); print('then'); import fractions, statistics")
    assert (result.stdout.splitlines(), record.calls) == (["own statistics", "then", "own fractions"], 1)


def test_the_summary_never_lands_in_the_programs_files(record):
    result = record.run(MULTIPLY + "import os; multiply(); os.close(2); os.open('data', os.O_WRONLY | os.O_CREAT)")
    assert (result.returncode, (record.folder / "data").read_text(), record.calls) == (0, "", 1)


def test_a_broken_standard_error_changes_no_status(record):
    reading, writing = os.pipe()
    os.close(reading)
    restore = "import signal; signal.signal(signal.SIGPIPE, signal.SIG_DFL); multiply()"
    result = record.run(MULTIPLY + restore, stderr=writing)
    os.close(writing)
    assert (result.returncode, record.calls) == (0, 1)


def test_a_workload_that_cannot_be_saved_is_one_line(record):
    (record.folder / "out").mkdir()
    record.words[-1:-1] = ["-o", "out/w.json"]
    result = record.run(MULTIPLY + "import os; os.rmdir('out'); multiply(); print('done')")
    assert (result.returncode, result.stdout) == (0, "done\n")
    assert result.stderr.count("\n") == 1 and "No such file" in result.stderr


def test_a_program_goes_on_where_its_kernels_are_gone(tmp_path):
    result = Launcher("run", tmp_path).run("import shutil; shutil.rmtree('tuned')" + MULTIPLY + "multiply()")
    assert result.returncode == 0 and "runs on torch alone: there is no folder" in result.stderr


UNSERVED_CHILD = """
import multiprocessing

def work():
    torch.ones(8, 8).double() @ torch.ones(8, 8).double()

if __name__ == "__main__":
    (child := multiprocessing.get_context("spawn").Process(target=work)).start()
    child.join()
"""


def test_a_child_that_was_not_served_says_why(tmp_path):
    result = Launcher("run", tmp_path).run(MULTIPLY + UNSERVED_CHILD)
    assert result.stderr.count("nothing was served: there are no kernels for float64") == 1, result.stderr


OWN_BLOCKS = """
import gemmsmith
multiply()
with gemmsmith.use("tuned") as stats:
    multiply(2)
multiply(4)
with gemmsmith.record("own.json") as calls:
    multiply(8)
multiply(16)
print(stats.hits, calls.total())
"""


def test_a_program_may_have_blocks_of_its_own(either):
    result = either.run(MULTIPLY + OWN_BLOCKS)
    expected = ("2 8\n", 21) if either.command == "run" else ("0 8\n", 23)
    assert (result.stdout, either.calls) == expected, result.stderr


BUSY_THREADS = """
import gemmsmith, threading

def work():
    while going:
        multiply()

going = True
for _ in range(3):
    threading.Thread(target=work).start()
try:
    for _ in range(30):
        with gemmsmith.use("tuned"):
            multiply()
    for _ in range(10):
        with gemmsmith.record("workload.json"):
            multiply()
finally:
    going = False
"""


def test_blocks_may_come_and_go_while_other_threads_multiply(python):
    plant_library(python.folder / "tuned" / "any", "cpu")
    result = python.run(MULTIPLY + BUSY_THREADS)
    assert result.returncode == 0, result.stderr
