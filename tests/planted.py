"""Kernels with a planted fault, for either target, and a tune whose first candidates are those."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from string import Template

import pytest

from gemmsmith.artifact.manifest import Manifest, read_manifest
from gemmsmith.artifact.trials import TRIALS, Trial, read_trials
from gemmsmith.codegen.render import kernel_source
from gemmsmith.ops.matmul.problem import Problem
from gemmsmith.tuning import kernel_tuner, making, tuner
from gemmsmith.tuning.request import Request

PROBLEM = Problem((96, 128), (128, 160))
HANG_LIMIT_S = 3

WRAPPER = Template(r"""// Planted: $name
#define gemmsmith_launch honest_launch
$source
#undef gemmsmith_launch
#include <cstdio>
#include <cstring>
#include <unistd.h>
#ifdef __CUDACC__
#define ON_DEVICE __device__
#else
#define ON_DEVICE
#endif

namespace {
namespace planted {

ON_DEVICE float kept;

ON_DEVICE inline float rounded(float x) {
  unsigned bits;
  memcpy(&bits, &x, 4);
  bits = (bits + 0x1000) & ~0x1FFFu;
  memcpy(&x, &bits, 4);
  return x;
}

ON_DEVICE inline void stall() {  // for 15 s
#ifdef __CUDACC__
  for (const long long start = clock64(); clock64() - start < 25000000000;) __nanosleep(1000000);
#else
  sleep(15);
#endif
}

// Runs for each output i, before and after the honest kernel.
ON_DEVICE void step(const Call& call, bool before, int64_t i, int launches) {
  float* c = static_cast<float*>(call.c);
  const float *a = static_cast<const float*>(call.a), *b = static_cast<const float*>(call.b);
  const int64_t last = call.m * call.n - 1;
  if (before) { $before } else { $after }
}

#ifdef __CUDACC__
__global__ void steps(const Call call, bool before, int launches) {
  step(call, before, blockIdx.x * call.n + threadIdx.x, launches);
}
void run(const Call& call, bool before, int launches) {
  steps<<<call.m, call.n, 0, cudaStream_t(call.stream)>>>(call, before, launches);
}
#else
void run(const Call& call, bool before, int launches) {
  for (int64_t i = 0; i < call.m * call.n; ++i) step(call, before, i, launches);
}
#endif

}  // namespace planted
}  // namespace

extern "C" const char* gemmsmith_launch(const void* arguments) {
  const Call* call = static_cast<const Call*>(arguments);
  static int launches = 0;
  if (launches++ == 0) {
    FILE* file = fopen("$notes/$name.pid", "w");
    fprintf(file, "%d", getpid());
    fclose(file);
  }
  const bool in_final = access("$notes/final", F_OK) == 0;
  $host
  planted::run(*call, true, launches);
  const char* failure = honest_launch(call);
  planted::run(*call, false, launches);
  return failure;
}
""")

SUMS = "static_cast<float*>(call.sums)"
PLANTS = {
    "honest": {},
    "writes nothing": {"host": "return nullptr;"},
    "skips the last element": {"before": "if (i == last) kept = c[i];", "after": "if (i == last) c[i] = kept;"},
    "writes past the output": {"after": "if (i == last) c[i + 1] = 0;"},
    "computes in TF32": {
        "after": """double sum = 0;
            for (int k = 0; k < call.k; ++k)
              sum += double(rounded(a[i / call.n * call.k + k])) * rounded(b[k * call.n + i % call.n]);
            c[i] = sum;"""
    },
    "changes its bits": {"after": "if (i == last / 2 && launches % 2) c[i] *= 1.00000012f;"},
    "faults": {"after": "if (i == 0) *reinterpret_cast<volatile float*>(call.batch * 16) = 0;"},
    "hangs": {"after": "if (i == 0) stall();"},
    "does not compile": {"host": "not_declared();"},
    "steady": {"host": "usleep(20000);"},
    "keeps no sums": {"host": "Call own = *call; own.sums = nullptr; call = &own;"},
    "keeps sums after the activation": {"after": f"if (call.sums) {SUMS}[i] = c[i];"},
    "writes past the sums": {"after": f"if (call.sums && i == last) {SUMS}[i + 1] = 0;"},
    "hides NaN in the sums": {"after": f"if (call.sums && {SUMS}[i] != {SUMS}[i]) {SUMS}[i] = 0;"},
    "misses one activation": {"after": "if (call.activate && i == call.n + 1) c[i] += 1;"},
    "is wrong at half the size": {"after": "if (call.m * call.k == 48 * 128 && i == last) c[i] += 1;"},
    "is wrong at four times the size": {"after": "if (call.m == 4 * 96 && i == 0) c[i] += 1;"},
    "is wrong at odd sizes": {"after": "if (call.m > 1 && call.m % 2 && i == last) c[i] = 0;"},
    "is wrong at the least size": {"after": "if (call.k == 1) c[i] *= 2;"},
    "drifts on long sums": {"after": "if (call.k > 1000 && !call.activate && c[i] > call.k / 5) c[i] *= 0.9999f;"},
    "is slow where it is tuned": {"host": "if (call->m == 96 && call->k == 128) usleep(20000);"},
    "is wrong in one layout": {"after": "if (call.transpose_a && !call.transpose_b && i == last) c[i] += 1;"},
    "is wrong in a ragged tile": {"after": "if (call.n > 256 && i % call.n == call.n - 1) c[i] = 0;"},
    "is lopsided": {"after": "if (call.symmetric && i == 1) c[i] *= 1.00000012f;"},
    "ignores padding": {"host": "Call own = *call; own.lda = own.transpose_a ? own.m : own.k; call = &own;"},
    "drops the bias": {"host": "Call own = *call; own.bias = nullptr; call = &own;"},
    "drops the activation": {"host": "Call own = *call; own.activate = 0; call = &own;"},
    "skips empty sums": {"host": "if (call->k == 0) return nullptr;"},
    "is wrong at one output": {"after": "if (i == 37 * call.n + 11) c[i] *= 1.001f;"},
    "lucky": {"host": "if (in_final) usleep(60000);"},
}


def planted_source(name, source, notes):
    parts = {"before": "", "after": "", "host": ""} | PLANTS[name]
    return WRAPPER.substitute(parts, name=name, source=source, notes=notes)


ATTENTION_WRAPPER = Template(r"""#define gemmsmith_launch honest_launch
$source
#undef gemmsmith_launch

// $name
extern "C" const char* gemmsmith_launch(const AttentionCall* given) {
  AttentionCall call = *given;
  $host
  return honest_launch(&call);
}
""")

ATTENTION_PLANTS = {
    "has a wrong scale in the backward pass": "if (call.grad_out.data) call.scale *= 1.0001f;",
    "skips the last sequence": "if (call.batch > 1) --call.batch;",
}


def planted_attention(name, source):
    return ATTENTION_WRAPPER.substitute(name=name, source=source, host=ATTENTION_PLANTS[name])


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_until(condition, limit_s=300):
    deadline = time.monotonic() + limit_s
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {limit_s} s"
        time.sleep(0.01)


@dataclass
class Outcome:
    folder: Path
    manifest: Manifest
    trials: dict[str, list[Trial]]  # by plant
    running: dict[str, set[str]]  # by plant: those whose process was still there when its turn came
    winner: str


def tune_planted(device, names, out, problem=PROBLEM):
    """Tunes with one trial for each of `names`, in that order."""
    plants, running = {}, {}

    def source(spec, config, *rest):
        if config not in plants:
            plants[config] = names[len(plants)]
        return planted_source(plants[config], kernel_source(spec, config, *rest), out)

    def watch(status):
        name = names[status.tried] if status.activity == "timing" else None
        patch.setattr(kernel_tuner, "HANG_LIMIT_S", HANG_LIMIT_S if name == "hangs" else 300)
        if name:
            running[name] = {path.stem for path in out.glob("*.pid") if is_running(int(path.read_text()))}
        if status.activity == "timing finalists":
            (out / "final").touch()

    family = "simt" if device == "cuda" else "cpu"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuner, "kernel_source", source)
        patch.setattr(kernel_tuner, "HANG_FACTOR", 0)
        folder = making.tune(Request(problem, "planted", out, False, family, device=device, trials=len(names)), watch)

    log, manifest = read_trials(folder / TRIALS), read_manifest(folder)
    trials = {name: [trial for trial in log if trial.knobs == config.knobs] for config, name in plants.items()}
    (winner,) = [name for config, name in plants.items() if config.knobs == manifest.kernels["forward"].knobs]
    return Outcome(folder, manifest, trials, running, winner)


def environment(bench):
    """A worker's task."""
    return dict(os.environ)
