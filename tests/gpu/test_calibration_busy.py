"""Calibration beside real work on the GPU. `scripts/benchmark calibration` runs a whole one."""

import subprocess
import sys

import pytest
import torch

import gemmsmith
from gemmsmith.artifact import library
from gemmsmith.runtime.tether import tethered
from gemmsmith.targets import probe
from support import seed_native

SPIN = "import torch\nwhile True:\n    torch.cuda._sleep(10**8), torch.cuda.synchronize(), print(flush=True)"


def test_a_busy_gpu_is_not_calibrated_and_the_program_is_left_as_it_was(tmp_path, monkeypatch):
    gpu = torch.device("cuda", 0)
    if torch.cuda.device_count() > 1 or not probe.ask_driver(gpu, "utilization.gpu").isdigit():
        pytest.skip("needs a single GPU whose load nvidia-smi gives")
    (cache := tmp_path / "cache").mkdir(mode=0o700)
    seed_native(cache)
    monkeypatch.setenv("GEMMSMITH_CACHE", str(cache))
    monkeypatch.setattr(library, "SHIPPED", tmp_path / "none")
    torch.cuda.empty_cache()
    state, reserved = torch.cuda.get_rng_state(), torch.cuda.memory_reserved()
    with tethered([sys.executable, "-c", SPIN], stdout=subprocess.PIPE) as other, other.stdout:
        other.stdout.readline()
        with pytest.warns(UserWarning, match="other work kept it .* busy"), gemmsmith.use(calibrate=True) as stats:
            pass
    assert not stats.hooked and [path.suffix for path in (cache / "libraries").iterdir()] == [".lock"]
    assert torch.equal(torch.cuda.get_rng_state(), state) and torch.cuda.memory_reserved() == reserved
