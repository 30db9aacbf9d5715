"""The committed folders stay whole, and open in this release. They stand for what users have stored."""

import pytest

import gemmsmith
from benchmarks.problems import HEADLINE, SHAPES
from gemmsmith.artifact.manifest import read_manifest
from gemmsmith.artifact.trials import TRIALS, read_trials
from gemmsmith.ops.matmul.problem import ROLES
from gemmsmith.reports.page import render_report
from support import ROOT


@pytest.mark.parametrize("name", HEADLINE)
def test_a_headline_folder_opens_whole(name):
    folder = ROOT / "tuned" / name
    manifest = read_manifest(folder)
    assert (manifest.problem, tuple(manifest.kernels), manifest.measured) == (SHAPES[name].problem, ROLES, True)
    assert manifest.edited_sources(folder) == []
    assert len(read_trials(folder / TRIALS)) == len((folder / TRIALS).read_text().splitlines())
    assert manifest.device.name.encode() in render_report(folder)
    assert gemmsmith.load(folder).launches == {}  # importing needs no GPU and no compiler
