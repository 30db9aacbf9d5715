"""`list`, `report` and `reproduce` over a directory of folders."""

import json
import re
import shutil
from urllib.parse import unquote

import pytest

from serving_support import plant, plant_library
from support import emit, in_process


@pytest.fixture
def tree(tmp_path):
    """Five folders at several depths, of which one is damaged."""
    root = tmp_path / "fleet"
    fresh = emit(root / "cpu", "8x4", "4x6", name="fresh", backward=False)
    edited, damaged, won = (shutil.copytree(fresh, root / name) for name in ("edited", "a/b/damaged", "<b> #1/won"))
    plant(won, "cpu", sustained_us=8.0)
    (edited / "forward.cpp").write_text("// mine")
    (damaged / "manifest.json").write_text("{")
    plant_library(root / "library", "cpu")
    return root


def test_list_shows_each_folders_problem_device_verdict_and_state(tree, format1):
    shutil.move(format1 / "tuned" / "hopper", tree)
    result = in_process("list", ".", "--json", cwd=tree)
    lines = {line["folder"]: line for line in json.loads(result.stdout)}
    assert {folder: line["state"] for folder, line in lines.items()} == {
        "<b> #1/won": "measured",
        "a/b/damaged": "damaged",
        "cpu/fresh": "unmeasured",
        "edited": "edited",
        "hopper": "outdated",
        "library": "measured",
    }
    won = lines["<b> #1/won"]
    assert (won["problem"], won["arch"], won["verdict"], won["speedup"]) == (
        "8x4 @ 4x6 in float32",
        "cpu",
        "faster",
        2.5,
    )
    shown = in_process("list", tree)
    assert (shown.returncode, "2.50x faster" in shown.stdout, "edited: forward.cpp" in shown.stdout) == (0, True, True)


def test_report_goes_on_past_a_damaged_folder_and_links_the_others(tree):
    shutil.rmtree(tree / "library")
    for page in tree.rglob("report.html"):
        page.unlink()
    (tree / "index.html").write_text("mine")
    assert (in_process("report", tree).returncode, (tree / "index.html").read_text()) == (2, "mine")
    (tree / "index.html").unlink()

    result = in_process("report", tree)
    assert result.returncode == 2 and "damaged/manifest.json is damaged" in result.stderr
    index = (tree / "index.html").read_text()
    links = [tree / unquote(link) for link in re.findall('href="([^"#]*)"', index)]
    assert sorted(links) == sorted(tree.rglob("report.html")) and len(links) == 3
    assert "2.50x faster" in index and "<b>" not in index


def test_reproduce_takes_all_and_ends_with_one_status(tree):
    result = in_process("reproduce", tree / "cpu", tree / "edited", "--json")
    whole = json.loads(result.stdout)
    assert (result.returncode, whole["status"]) == (3, 3)
    assert [one["outcome"] for one in whole["folders"]] == ["reproduced", "edited"]
    result = in_process("reproduce", tree / "a", tree / "edited")
    assert result.returncode == 2
    assert [line.split()[0] for line in result.stdout.splitlines()[-2:]] == ["damaged", "edited"]
