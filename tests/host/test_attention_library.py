"""tune --any-shape --attention, really run on small heads, and the commands that read its library."""

import json
from dataclasses import replace

import gemmsmith
from attention_serving_support import assert_near, attend, roles_served
from attention_support import in_float64, leaves, step
from gemmsmith.artifact.library import Area, read_library
from gemmsmith.library import search
from gemmsmith.ops.attention.library import space
from gemmsmith.ops.attention.spec import MASKS, AttentionSpec
from gemmsmith.reports.reproduction import ExitStatus
from support import in_process

SIZE = 16


def test_use_report_reproduce_and_upgrade_read_it(tmp_path, monkeypatch):
    monkeypatch.setitem(space.SIZES, "cpu", ((1, SIZE),))
    monkeypatch.setitem(space.Space.candidates, "cpu", 1)
    one_build = property(lambda spec: [spec.shape._replace(mask=MASKS.index("bias"))])
    monkeypatch.setattr(AttentionSpec, "typical_shapes", one_build)
    monkeypatch.setattr(search, "LEAST_SAMPLES", 12)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    options = ("--device", "cpu", "--seconds", 1, "--out", tmp_path, "--name", "heads")
    made = in_process("tune", "--any-shape", "--attention", *options)
    assert made.returncode == 0, made.stderr
    library = read_library(folder := tmp_path / "heads")
    assert [member.spec.role for member in library.entries] == ["forward", "gradients"]

    page = (folder / "report.html").read_text()
    (folder / "report.html").unlink()
    assert in_process("report", folder).returncode == 0 and (folder / "report.html").read_text() == page
    for text in (page, made.stdout):
        assert f"The gradients of float32 attention, for heads of up to {SIZE}" in text and "module" not in text
    assert "<h1>attention of any shape</h1>" in page and " keys, " in page

    assert "up to date" in in_process("upgrade", folder).stdout
    again = in_process("reproduce", folder, "--json", "--tolerance", 0.99)
    assert again.returncode in (ExitStatus.REPRODUCED, ExitStatus.SLOWER), again.stdout
    assert json.loads(again.stdout)["measured"]["any time"]["shapes"] == len(library.held_out) > 0

    winners = [replace(member, regions=[Area({}, speedup=2.0)]) for member in library.entries]  # whatever was timed
    replace(library, entries=winners).write(folder)
    tensors = leaves("cpu", *[(2, 3, 50, SIZE)] * 3)
    with gemmsmith.use(folder) as stats:
        ours = step(attend, *tensors)
    assert roles_served(stats) == ["forward", "gradients"]
    assert_near(ours, step(in_float64, *tensors))
