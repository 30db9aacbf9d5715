"""Both executors run a plan for a kernel that is no product, with several inputs and outputs."""

import ctypes
import struct
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gemmsmith.artifact.sources import native_build
from gemmsmith.ops.matmul.runtime.convention import Library
from gemmsmith.ops.matmul.runtime.decisions import Decision
from gemmsmith.runtime import draws
from gemmsmith.runtime.cache import cached_library
from gemmsmith.runtime.entry_points import EntryPoints
from gemmsmith.runtime.plan import Input, LaunchPlan, Layout, Output
from gemmsmith.runtime.plan_words import plan_words
from gemmsmith.serving import native

KERNEL = """
struct Parameters { long rows, columns; const float* x; float *sums, *scratch; void* stream; void** table; };

// sums = x + y, and differences = x - y, stored by columns. The table holds y and the differences.
extern "C" const char* gemmsmith_launch(const Parameters* p) {
  if (p->rows == 5) return "five rows";
  const float* y = static_cast<float*>(p->table[0]);
  for (long i = 0; i < p->rows * p->columns; ++i) p->scratch[i] = p->x[i] - y[i], p->sums[i] = p->x[i] + y[i];
  for (long i = 0; i < p->rows * p->columns; ++i)
    static_cast<float*>(p->table[1])[i % p->columns * p->rows + i / p->columns] = p->scratch[i];
  return nullptr;
}
extern "C" long gemmsmith_workspace_bytes(const Parameters*) { return 0; }
"""
X, SUMS, SCRATCH, STREAM, TABLE, Y, DIFFERENCES = range(2, 9)
WAYS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T.contiguous().T,
    "broadcast": lambda x: x[:1].expand(x.shape),
    "sliced": lambda x: torch.cat([x, x], 1)[:, 1 : 1 + x.shape[1]],
    "half": lambda x: x.half(),
}


@pytest.fixture(scope="module")
def plan_for():
    entry = Library(str(cached_library(KERNEL, "cpu"))).launch

    def plan_for(x, y, unread):
        rows, columns = x.shape
        inputs = [Input.dense(X, x, torch.float32), Input.dense(Y, y, torch.float32), None]
        outputs = [
            Output(SUMS, Layout(x.shape, torch.float32)),
            Output(DIFFERENCES, Layout(x.shape, torch.float32, (1, rows))),
        ]
        parameters = struct.pack("2q56x", rows, columns)
        return LaunchPlan(entry, x.device, parameters, inputs, outputs, STREAM, SCRATCH, 4 * x.numel(), [(TABLE, Y)])

    return plan_for


@pytest.fixture(scope="module")
def in_cpp(plan_for):
    """A module's shortcut returns a plan's first output, so there is one for each order of the two."""
    make = ctypes.PyDLL(str(cached_library(*native_build()))).gemmsmith_shortcut
    make.restype = ctypes.py_object

    def shortcut(order):
        def decide(*inputs):
            plan = plan_for(*inputs)
            return Decision("kernel", plan_words(plan._replace(outputs=plan.outputs[::order])))

        return make(ctypes.py_object(decide), ctypes.py_object(SimpleNamespace(launches=Counter())))

    shortcuts = shortcut(1), shortcut(-1)
    return lambda *inputs: [one(*inputs) for one in shortcuts]


@given(st.integers(1, 4), st.integers(1, 4), st.sampled_from(list(WAYS)), st.sampled_from(list(WAYS)))
def test_both_executors_fill_every_slot(plan_for, in_cpp, rows, columns, x_way, y_way):
    x, y = (WAYS[way](torch.randint(99, (rows, columns)).float()) for way in (x_way, y_way))
    for sums, differences in (plan_for(x, y, x).run((x, y, x)), in_cpp(x, y, x)):
        assert torch.equal(sums, x + y) and torch.equal(differences, x - y) and differences.stride() == (1, rows)


def test_both_executors_raise_a_kernels_refusal(plan_for, in_cpp):
    x = torch.ones(5, 2)
    for run in (lambda *inputs: plan_for(*inputs).run(inputs), in_cpp):
        with pytest.raises(RuntimeError, match="could not be launched: five rows"):
            run(x, x, None)


def test_use_and_modules_share_one_build_and_use_needs_no_python_headers(monkeypatch):
    assert native.hook_recipe() == native_build()
    monkeypatch.setattr(native, "python_headers", lambda: None)
    monkeypatch.setattr(native, "find_library", lambda *_: None)
    code, arch, flags = native.hook_recipe()
    flags = [flag for flag in flags if "include/python" not in flag]
    hook = ctypes.PyDLL(str(cached_library(code, arch, [*flags, "-O0"])))
    assert hasattr(hook, "hook_install") and not hasattr(hook, "gemmsmith_shortcut")


DRAWING = """
struct State { long seed, offset, offset_in_graph; bool captured; };
long drawn = 0;
extern "C" State advance(void*, long numbers) { return {11, 22, (drawn += numbers) - numbers, numbers > 4}; }
// Copies the four slots of the draw to its output.
extern "C" const char* gemmsmith_launch(long* slots) { __builtin_memcpy((void*)slots[4], slots, 32); return nullptr; }
extern "C" long gemmsmith_workspace_bytes(void*) { return 0; }
"""


class Generator:
    """A CUDA generator's methods, in front of a CPU's."""

    real, offset = torch.Generator(), 22
    _cdata = real._cdata

    def initial_seed(self):
        return 11

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        self.offset = offset


@pytest.mark.parametrize("numbers, slots", [(4, [11, 22, 0, 0]), (8, [0, 8, 11, 22])], ids=["eager", "captured"])
def test_both_executors_hand_over_the_generators_state_or_its_addresses(monkeypatch, numbers, slots):
    kernel = EntryPoints(cached_library(f"{DRAWING}\nint apart = {numbers};", "cpu"))
    (advance := kernel.functions.advance).restype, advance.argtypes = draws.PhiloxState, [ctypes.c_void_p] * 2
    monkeypatch.setattr(draws, "philox_cuda_state", lambda: advance)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: numbers > 4)
    draw, outputs = draws.Draw(0, numbers, Generator()), [Output(4, Layout((4,), torch.int64))]
    plan = LaunchPlan(kernel.launch, torch.device("cpu"), bytes(48), [], outputs, 5, draw=draw)
    make = ctypes.PyDLL(str(cached_library(*native_build()))).gemmsmith_shortcut
    make.restype, counts = ctypes.py_object, SimpleNamespace(launches=Counter())
    in_cpp = make(ctypes.py_object(lambda *_: Decision("kernel", plan_words(plan))), ctypes.py_object(counts))
    advance(None, numbers)
    assert in_cpp(torch.ones(1), torch.ones(1)).tolist() == slots
    assert plan.run([])[0].tolist() == (slots if numbers == 4 else [0, 16, 11, 22])
    with pytest.raises(RuntimeError, match="refused"):
        plan._replace(entry=lambda _: b"refused").run([])
    assert draw.generator.offset == (26 if numbers == 4 else 22)
