import base64
import getpass
import html
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from report_support import amend, gpu_folder, snapshot

from gemmsmith.artifact.manifest import read_manifest
from gemmsmith.artifact.trials import Trial, append_trials, read_trials
from gemmsmith.cli.review import report
from gemmsmith.errors import InputError
from gemmsmith.reports.page import render_report, write_report
from support import ROOT, cli, emit, in_process

HOSTILE = "<script>alert(1)</script>\"'><img src=x> {{ 7*7 }} $\\frac$ &amp;"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return gpu_folder(tmp_path_factory.getbasetemp())


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "renamed")


def section(page, name):
    """The words that a reader sees in it."""
    markup = re.search(f'<section id="{name}".*?>(.*?)</section>', page, re.DOTALL)[1]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


def page_of(folder):
    return write_report(folder).read_text(encoding="utf-8")


def plant_text(folder):
    fields = ["name", "command", "device.name", "environment.compiler", "environment.torch", "kernels.grad_a.family"]
    fields += ["kernels.forward.accuracy.checksum", "kernels.forward.accuracy.verdicts.1.name", "sources"]
    sources = dict.fromkeys(read_manifest(folder).sources, HOSTILE)
    amend(folder, dict.fromkeys(fields, HOSTILE) | {"warnings": [HOSTILE, "\ud800", "w" * 300], "sources": sources})
    timed = Trial("context", "forward", "search", HOSTILE, {HOSTILE: 1}, 1.0, 90.0)
    failed = Trial("context", "forward", "search", "simt", {HOSTILE: 2}, 1.0, None, HOSTILE, HOSTILE)
    append_trials(folder / "trials.jsonl", [timed, replace(timed, stage="final"), failed])


def test_the_page_opens_with_each_verdict_and_no_heading_repeats(original):
    page = (original / "report.html").read_text(encoding="utf-8")
    order = ["verdict", "speed", "accuracy", "search", "winners", "environment", "repeat", "method"]
    assert re.findall('<section id="(.*?)"', page) == order
    assert re.findall(r"(\w+) \S+ @ \S+ (\S+) (\w+) \w+ torch", section(page, "verdict")) == [
        ("forward", "3.50×", "faster"),
        ("grad_a", "1.01×", "tie"),
        ("grad_b", "0.80×", "slower"),
    ]
    assert "interval" not in section(page, "verdict")  # it is the bursts', and the headline is the loop's
    for head in re.findall("<thead>(.*?)</thead>", page, re.DOTALL):
        headings = re.findall(r"<th\b[^>]*>([^<\n]+)", head)
        assert len(set(headings)) == len(headings)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("speed", "forward back to back 125.0 µs 437.5 µs 137 39.3 3.50× in bursts 100.0 µs 350.0 µs 172 49.1 3.50×"),
        ("speed", "172 49.1 3.50× 3.50× to 3.50× grad_a"),
        ("speed", "Share of the roof reached, in bursts forward 69% 172 of 250 TFLOP/s (tensor cores, 3 passes)"),
        ("speed", "3,000 GB/s in a copy, 750 TFLOP/s in float16 on the tensor cores, and 50.0 TFLOP/s in float32"),
        ("accuracy", "wide entries 1.1e-7 3.3e-7 2.2e-7 4.4e-7"),
        ("search", "grad_b 32 trials, 3 failed"),
        ("search", "compile 2 did not compile"),
        ("search", "wrong 1 broke the accuracy contract"),
        ("search", "detail of trial 20"),
        ("winners", "registers a thread 168 shared memory"),
        ("environment", "Example H100: sm_90a, 132 multiprocessors"),
        ("environment", "driver 555.55 compiler nvcc 13.0.1 flags -O3 -lineinfo torch 2.11.0+cu130"),
        ("environment", "gemmsmith 0.0.7 seed 4242"),
        ("method", "4 samples at a time, for 6 rounds"),
    ],
)
def test_the_page_states_the_record(original, name, words):
    assert words in section((original / "report.html").read_text(encoding="utf-8"), name)


def test_the_page_holds_knobs_hashes_and_command(original):
    page, manifest = (original / "report.html").read_text(encoding="utf-8"), read_manifest(original)
    for winner in manifest.kernels.values():
        assert " ".join(f"{name} {value}" for name, value in winner.knobs.items()) in section(page, "winners")
    assert all(f"{name} sha256 {sha}" in section(page, "environment") for name, sha in manifest.sources.items())
    assert manifest.command in section(page, "repeat")


def test_the_page_is_small_and_needs_nothing_else(original):
    page = (original / "report.html").read_text(encoding="utf-8")
    assert len(page.encode()) < 300_000
    assert not re.search(r"<script|<link|href=|url\(|@import|https?:", page)
    images = re.findall('src="(.*?)"', page)
    assert len(images) == 4
    for image in images:
        svg = ElementTree.fromstring(base64.b64decode(image.removeprefix("data:image/svg+xml;base64,")))
        assert {"trial", "TFLOP/s"} & set(svg.itertext())


def test_report_rebuilds_the_same_bytes_in_another_place_and_style(original, folder, tmp_path):
    (folder / "report.html").unlink()
    (tmp_path / "matplotlibrc").write_text("lines.linewidth: 9\ntext.usetex: True\nsavefig.bbox: tight\n")
    result = cli("report", folder, cwd=tmp_path, env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "PATH": ""})
    assert (result.returncode, result.stdout) == (0, f"Wrote {folder / 'report.html'}\n"), result.stderr
    assert (folder / "report.html").read_bytes() == (original / "report.html").read_bytes()


def test_tune_writes_the_page_and_nothing_about_the_machines_owner(tuned_folder):
    page = (tuned_folder / "report.html").read_text(encoding="utf-8")
    assert page.encode() == render_report(tuned_folder)
    assert "forward 3 trials" in section(page, "search") and "Left out" not in page
    texts = [re.sub('src="data:.*?"|<style>.*</style>', "", page, flags=re.DOTALL)]
    texts += [(tuned_folder / name).read_text() for name in ("manifest.json", "trials.jsonl")]
    for text in texts:
        assert str(ROOT) not in text and not re.search(r"""(?<![\w<])/\w+/""", text)
    prose = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "templates" / "report").glob("*.j2"))
    owner = [name for name in (getpass.getuser(), socket.gethostname()) if name not in prose]
    assert not any(re.search(rf"\b{re.escape(name)}\b", text) for name in owner for text in texts)


def test_an_emitted_folder_claims_nothing_and_loads_no_plotting(tmp_path):
    folder = emit(tmp_path, "64x32", "32x48", backward=False)
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert re.findall('<section id="(.*?)"', page) == ["verdict", "winners", "environment", "repeat"]
    assert "unmeasured" in section(page, "verdict") and "×" not in page
    script = (
        "import pathlib, sys; from gemmsmith.reports.page import write_report;"
        "write_report(pathlib.Path(sys.argv[1])); print({'matplotlib', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True) == "set()\n"


def test_output_leaves_the_folder_alone(tmp_path):
    folder = emit(tmp_path, "64x32", "32x48")
    before = snapshot(folder)
    assert in_process("report", folder, "-o", tmp_path / "page.html").returncode == 0
    assert (tmp_path / "page.html").read_bytes() == (folder / "report.html").read_bytes()
    result = in_process("report", folder, "-o", tmp_path / "absent" / "page.html")
    assert result.returncode == 2 and "cannot write" in result.stderr
    assert snapshot(folder) == before


def test_output_replaces_nothing_but_a_report(tmp_path):
    folder, page = emit(tmp_path, "64x32", "32x48"), tmp_path / "page.html"
    (tmp_path / "link.html").symlink_to(folder / "forward.cpp")
    (tmp_path / "index.html").write_text("<!doctype html>My notes on the gemmsmith report")
    before = snapshot(tmp_path)
    for precious in (folder / "manifest.json", tmp_path / "link.html", tmp_path / "index.html"):
        with pytest.raises(InputError, match="is not a gemmsmith report"):
            report([folder], precious)
    assert snapshot(tmp_path) == before
    for earlier in (b"", (ROOT / "tuned" / "square" / "report.html").read_bytes()):
        page.write_bytes(earlier)
        report([folder], page)
        assert page.read_bytes() == (folder / "report.html").read_bytes()


def test_a_linked_report_is_replaced_and_not_followed(tmp_path):
    folder, other = emit(tmp_path, "64x32", "32x48"), tmp_path / "notes.txt"
    other.write_text("mine")
    (folder / "report.html").unlink()
    (folder / "report.html").symlink_to(other)
    assert "unmeasured" in page_of(folder) and other.read_text() == "mine"


def test_without_trials_the_verdicts_stand(folder):
    (folder / "trials.jsonl").unlink()
    page = page_of(folder)
    assert section(page, "search").count("holds no trial") == 3
    assert "3.50× faster" in section(page, "verdict")


@pytest.mark.parametrize(("lines", "words"), [(1, "forward 1 trial, none failed"), (10, "forward 10 trials, 2 failed")])
def test_a_torn_log_shows_its_whole_lines(folder, lines, words):
    log = (folder / "trials.jsonl").read_bytes().splitlines(keepends=True)
    (folder / "trials.jsonl").write_bytes(b"".join(log[:lines]) + log[lines][:60])
    search = section(page_of(folder), "search")
    assert words in search and "Left out: 1 line of trials.jsonl" in search


def test_a_log_of_failures_alone_is_listed(folder):
    failure = next(trial for trial in read_trials(folder / "trials.jsonl") if trial.cause)
    (folder / "trials.jsonl").unlink()
    append_trials(folder / "trials.jsonl", [failure] * 8)
    assert "The other 3 are in trials.jsonl" in section(page_of(folder), "search")


def test_doubts_stand_beside_the_verdict(folder):
    (folder / "trials.jsonl").unlink()
    (folder / "grad_b.cu").write_text("// mine")
    amend(folder, {"warnings": ["the GPU was busy"], "kernels.grad_a.accuracy.verdicts.1.passed": False})
    page = page_of(folder)
    assert "Edited or missing since this folder was made: grad_b.cu." in section(page, "verdict")
    assert "the GPU was busy" in section(page, "verdict")
    assert "grad_a 1 of 2 kinds of input pass" in section(page, "accuracy")


def test_text_from_users_and_compilers_stays_text(folder):
    plant_text(folder)
    page = page_of(folder)
    assert "<script" not in page and "<img src=x" not in page
    for name in ("verdict", "accuracy", "search", "winners", "environment", "repeat"):
        assert HOSTILE in section(page, name)


MEASURE = """
<pre id="found"></pre>
<script>
onload = () => found.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(frame => {
  const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  all("details").forEach(details => details.open = true);
  return {
    spills: all("html, .card").filter(box => box.scrollWidth > box.clientWidth + 1).map(box => box.className),
    images: all("img").filter(image => image.naturalWidth && image.width > 250).length,
    verdict_rows: new Set(all(".verdict").map(card => card.offsetTop)).size,
    scripts: all("script").length,
    eyebrow: all(".eyebrow")[0].textContent,
  };
}));
</script>
"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_shows_it_wide_and_narrow(folder, tmp_path):
    plant_text(folder)
    page = html.escape(page_of(folder))
    frames = "".join(f'<iframe width="{width}" height="800" srcdoc="{page}"></iframe>' for width in (1280, 375))
    (tmp_path / "frames.html").write_text(f'<!doctype html><meta charset="utf-8">{frames}{MEASURE}', encoding="utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --hide-scrollbars --dump-dom"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = [
        "chromium",
        *flags.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "frames.html").as_uri(),
    ]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, check=True)
    wide, narrow = json.loads(html.unescape(re.search('<pre id="found">(.*?)</pre>', result.stdout)[1]))
    expected = {"spills": [], "images": 4, "scripts": 0, "eyebrow": f"gemmsmith report · {HOSTILE}"}
    assert wide == expected | {"verdict_rows": 1}
    assert narrow == expected | {"verdict_rows": 3}
