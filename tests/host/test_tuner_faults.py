"""A candidate that faults, hangs or does not compile costs one trial, and a lucky one does not win."""

import pytest

from planted import is_running, tune_planted

ORDER = ["does not compile", "faults", "hangs", "steady", "lucky"]


@pytest.fixture(scope="module")
def outcome(device, tmp_path_factory):
    return tune_planted(device, ORDER, tmp_path_factory.mktemp("faults"))


def test_a_compile_error_costs_one_trial(outcome):
    (trial,) = outcome.trials["does not compile"]
    assert trial.cause == "compile"
    assert "not_declared" in trial.detail


def test_a_fault_costs_one_trial(outcome, device):
    (trial,) = outcome.trials["faults"]
    assert trial.cause in (("crash",) if device == "cpu" else ("crash", "launch"))
    assert ("Segmentation fault" if device == "cpu" else "illegal") in trial.detail


def test_a_hang_costs_one_trial(outcome):
    (trial,) = outcome.trials["hangs"]
    assert (trial.cause, trial.detail) == ("hang", "no end in 3 s")


def test_their_workers_are_gone_before_the_next_is_timed(outcome):
    pids = {path.stem: int(path.read_text()) for path in outcome.folder.parent.glob("*.pid")}
    assert len({pids["faults"], pids["hangs"], pids["steady"]}) == 3
    assert outcome.running["hangs"] == outcome.running["steady"] == set()
    assert outcome.running["lucky"] == {"steady"}
    assert not any(map(is_running, pids.values()))


def test_one_lucky_timing_does_not_choose_the_winner(outcome):
    lucky, steady = ({trial.stage: trial.time_us for trial in outcome.trials[name]} for name in ("lucky", "steady"))
    assert lucky["search"] < steady["search"]
    assert lucky["final"] > steady["final"]
    assert outcome.winner == "steady"


def test_the_log_names_no_folder(outcome):
    assert str(outcome.folder.parent) not in (outcome.folder / "trials.jsonl").read_text()
