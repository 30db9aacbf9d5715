"""The docs' links lead somewhere, and what a newcomer pastes runs."""

import re
import shlex
import subprocess
import sys

import pytest
import torch

from gemmsmith import api
from gemmsmith.reports.page import write_report
from gemmsmith.tuning import making
from support import ROOT, in_process

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def blocks(page, language):
    return [code for marked, code in BLOCK.findall((ROOT / page).read_text()) if marked == language]


def pasted(code):
    names = {"__name__": "__main__"}
    exec(code, names)
    return names


@pytest.fixture
def newcomer(tmp_path, monkeypatch):
    """An empty folder on a machine with no GPU, where the cost model's picks stand in for a slow search."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(api, "made", lambda request, quiet: making.emit(request, "cpu", write_report))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return tmp_path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in prose(PAGES[0])] == []


@pytest.mark.filterwarnings("ignore:gemmsmith. no library for any shape")
def test_the_readme_runs_as_pasted(newcomer):
    use, call = blocks("README.md", "python")
    names = pasted(use)
    torch.testing.assert_close(names["c"], names["a"] @ names["b"])

    _, command, *arguments = shlex.split(blocks("README.md", "sh")[0].splitlines()[0], comments=True)
    assert command == "tune" and in_process("emit", *arguments, "--arch", "cpu", cwd=newcomer).returncode == 0
    check = "from tuned.demo import launches; assert c.shape == (512, 640) and launches == {'forward': 1}"
    subprocess.run([sys.executable, "-c", call + check], check=True, timeout=300)


def test_the_first_page_runs_as_pasted(newcomer, capsys):
    train, fuse = blocks("docs/start.md", "python")
    pasted(train)
    losses = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < losses[0]

    names = pasted(fuse)
    exact = names["swiglu"](*(names[name].double() for name in ("x", "gate", "up")))
    assert (names["y"] - exact).norm() < 1e-6 * exact.norm()
    assert names["mlp"].launches["forward"] == 1
