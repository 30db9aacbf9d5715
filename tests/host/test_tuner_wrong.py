"""Wrong kernels, really compiled and run, never win."""

import pytest
import torch

import gemmsmith
from planted import PROBLEM, tune_planted

REASONS = {
    "writes nothing": ("wrong", "not written"),
    "skips the last element": ("wrong", "not written"),
    "writes past the output": ("overrun", "outside its output"),
    "computes in TF32": ("wrong", "disagree with float64|the error is"),
    "changes its bits": ("unstable", "other bits"),
}


@pytest.fixture(scope="module")
def outcome(device, tmp_path_factory):
    return tune_planted(device, ["honest", *REASONS], tmp_path_factory.mktemp("wrong"))


@pytest.mark.parametrize("name", REASONS)
def test_is_rejected_with_its_reason(outcome, name):
    (trial,) = outcome.trials[name]
    cause, phrases = REASONS[name]
    assert (trial.cause, trial.time_us) == (cause, None)
    assert any(phrase in trial.detail for phrase in phrases.split("|")), trial.detail


def test_the_one_that_writes_nothing_followed_a_good_one_in_its_worker(outcome):
    assert outcome.running["writes nothing"] == {"honest"}


def test_the_saved_kernel_is_the_one_that_was_checked(outcome, device):
    assert outcome.winner == "honest"
    assert (outcome.folder / f"forward{outcome.manifest.device.suffix}").read_text().startswith("// Planted: honest")
    module = gemmsmith.load(outcome.folder)
    a, b = (torch.randint(-8, 8, shape, device=device).float() for shape in (PROBLEM.a, PROBLEM.b))
    assert torch.equal(module.matmul(a, b).double(), a.double() @ b.double())
    assert dict(module.launches) == {"forward": 1}
