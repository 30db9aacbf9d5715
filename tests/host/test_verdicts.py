"""One made-up timing, as the console, the page, the JSON, a table's summary and `use` each tell of it."""

import json
import os
import re
import warnings
from dataclasses import asdict, replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from report_support import accuracy, amend, steady

import gemmsmith
from gemmsmith.artifact.manifest import read_manifest
from gemmsmith.artifact.measurement import Speed
from gemmsmith.reports.console import print_summary, summary_json
from gemmsmith.reports.page import render_report
from gemmsmith.targets import probe
from support import cli, emit

STALLED = replace(steady(187.84), torch_bursts_us=[[110.0, 9000.0, 28568.0, 40000.0]] * 6)
CASES = {  # the timing, what is shown, and whether it is a win
    "wins only in bursts": (steady(1.15, looped=0.69), "0.69", "slower", False),
    "ties in a loop": (steady(2.0, looped=1.02), "1.02", "tie", False),
    "gains little in a loop": (steady(2.0, looped=1.05), "1.05", "faster", True),
    "wins only in a loop": (steady(1.0, looped=1.5), "1.50", "tie", False),
    "stalled": (STALLED, "187.84", "unsteady", False),
}


def recorded(out, speed, version=torch.__version__, name="row"):
    folder = emit(out, "8x16", "16x24", name=name, backward=False)
    kernel = {"kernels.forward.speed": asdict(speed), "kernels.forward.accuracy": asdict(accuracy())}
    here = {"device": asdict(probe.describe(torch.device("cpu"))), "environment.torch": version}
    amend(folder, {"measured": True} | kernel | here)
    return folder


def tune_table(out, names, *flags, **options):
    (out / "shapes.csv").write_text("name,a,b\n" + "".join(f"{name},8x16,16x24\n" for name in names), encoding="utf-8")
    result = cli("tune", out / "shapes.csv", "--out", out, "--device", "cpu", "--no-backward", *flags, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(("speed", "ratio", "label", "wins"), CASES.values(), ids=CASES)
def test_all_give_the_same_verdict(tmp_path, capsys, speed, ratio, label, wins):
    folder = recorded(tmp_path, speed)
    manifest = read_manifest(folder)
    print_summary(manifest, folder)
    assert re.search(rf"forward +cpu +{ratio}x {label}", capsys.readouterr().out)
    assert f'<b>{ratio}×</b> <span class="badge">{label}' in render_report(folder).decode()
    figures = summary_json(manifest, folder)["results"]["forward"]
    assert label == ("unsteady" if figures["unsteady"] else figures["verdict"])
    assert (f"{figures['sustained_ratio']:.2f}", figures["ratio"]) == (ratio, speed.torch_us / speed.time_us)
    with gemmsmith.use(folder) as stats:
        torch.ones(8, 16) @ torch.ones(16, 24)
    assert stats.hits == wins


def test_a_summary_claims_only_what_a_loop_gains(tmp_path):
    names = [f"row{place}" for place in range(len(CASES))]
    for name, (speed, *_) in zip(names, CASES.values(), strict=True):
        recorded(tmp_path, speed, name=name)
    amend(tmp_path / names[-1], {"warnings": ["the device was busy"]})
    lines = json.loads(tune_table(tmp_path, names, "--json"))["lines"]
    assert [line["before_us"] / line["after_us"] for line in lines] == pytest.approx([1, 1, 1.05, 1, 1])
    assert lines[-1]["with_torch"] == "its timings were unsteady"
    page = (tmp_path / "shapes.html").read_text(encoding="utf-8")
    assert "row4: the device was busy" in page and "187.84" not in page


def test_use_says_when_a_win_was_over_another_torch(tmp_path):
    with (
        pytest.warns(UserWarning, match=rf"torch 2\.4\.1, and this is torch {re.escape(torch.__version__)}"),
        gemmsmith.use(recorded(tmp_path, steady(2), "2.4.1", "old")) as stats,
    ):
        torch.ones(8, 16) @ torch.ones(16, 24)
    assert stats.hits == 1
    for folder in (recorded(tmp_path, steady(2), name="new"), recorded(tmp_path, steady(0.5), "2.4.1", "loser")):
        with warnings.catch_warnings(record=True, action="always") as caught, gemmsmith.use(folder):
            assert not [warning for warning in caught if "measured against" in str(warning.message)]


def test_an_ascii_console_gets_everything_in_ascii(tmp_path):
    recorded(tmp_path, steady(2), name="größe")
    options = {"env": os.environ | {"PYTHONIOENCODING": "ascii"}}
    shown = tune_table(tmp_path, ["größe"], **options)
    assert r"gr\xf6\xdfe" in shown and "125.0 us" in shown
    result = cli("emit", "8x16", "16x24", "--arch", "cpu", "--out", tmp_path / "é", **options)
    assert result.returncode == 0 and r"\xe9" in result.stdout


@given(st.lists(st.tuples(*[st.lists(st.floats(1, 4), min_size=1, max_size=3)] * 2), min_size=1, max_size=4))
def test_the_bootstrap_is_spared_only_where_its_answer_is_certain(rounds):
    speed = Speed([ours for ours, _ in rounds], [[time + 1 for time in torchs] for _, torchs in rounds], 1, 2)
    assert not speed.always_ahead or speed.interval[0] > 1
