import json
import shutil

import pytest
from report_support import amend, gpu_folder

from gemmsmith.artifact.manifest import FORMAT, MOST_BYTES, read_manifest
from gemmsmith.artifact.trials import read_trials
from gemmsmith.errors import InputError
from support import in_process

RESAVED = {
    "crlf": lambda content: content.replace(b"\n", b"\r\n"),
    "bom": lambda content: b"\xef\xbb\xbf" + content,
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return gpu_folder(tmp_path_factory.getbasetemp())


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def test_reading_and_writing_changes_no_byte(folder, tmp_path):
    read_manifest(folder).write(tmp_path)
    assert (tmp_path / "manifest.json").read_bytes() == (folder / "manifest.json").read_bytes()


@pytest.mark.parametrize("resave", RESAVED.values(), ids=RESAVED)
def test_a_checkout_on_windows_reads_the_same(original, folder, resave):
    for path in folder.rglob("*.*"):
        path.write_bytes(resave(path.read_bytes()))
    assert read_manifest(folder) == read_manifest(original)
    assert read_manifest(folder).edited_sources(folder) == []
    assert read_trials(folder / "trials.jsonl") == read_trials(original / "trials.jsonl")


def test_edited_and_missing_sources_are_named(folder):
    (folder / "grad_a.cu").write_text((folder / "grad_a.cu").read_text() + " ")
    (folder / "general.cu").unlink()
    assert read_manifest(folder).edited_sources(folder) == ["grad_a.cu", "general.cu"]


def test_unknown_fields_are_ignored(original, folder):
    amend(folder, {"remark": "mine", "device.colour": "green"})
    assert read_manifest(folder) == read_manifest(original)


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[]", b"null", b"{}", b'{"format": 1}', b"\xff\x00\xfe", b"[" * 100_000, b"<<<<<<< HEAD"]
)
def test_a_file_that_is_no_manifest_is_damaged(folder, content):
    (folder / "manifest.json").write_bytes(content)
    with pytest.raises(InputError, match=r"manifest\.json is damaged"):
        read_manifest(folder)


def test_a_huge_file_is_not_parsed(folder):
    (folder / "manifest.json").write_bytes(b" " * (MOST_BYTES + 1))
    with pytest.raises(InputError, match="larger than"):
        read_manifest(folder)


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("format", "1", "got `str`.*format"),
        ("seed", True, "got `bool`.*seed"),
        ("seed", 10**30, "OutOfRange.*seed"),
        ("problem.a", [2048, 0], "positive"),
        ("problem.dtype", "float8", "unknown dtype"),
        ("device.arch", "sm_90a -o x", "device.arch"),
        ("kernels", {}, "must hold forward"),
        ("kernels.forward.knobs.stages", "six", "got `str`.*kernels.*knobs"),
        ("kernels.forward.speed", None, "lacks its measurements"),
        ("kernels.forward.speed.sustained_us", float("nan"), "sustained_us"),
        ("kernels.forward.speed.bursts_us", [], "timings"),
        ("kernels.forward.accuracy.verdicts", [], "verdict"),
        ("ceilings.copy_gb_per_s", 0, "ceilings"),
        ("sources", {"../other.py": "0"}, "sources must list"),
    ],
)
def test_a_wrong_field_is_named(folder, field, value, words):
    amend(folder, {field: value})
    with pytest.raises(InputError, match=f"is damaged: .*{words}"):
        read_manifest(folder)


@pytest.mark.parametrize("command", ["report", "reproduce"])
@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "not a tuned folder"), ('{"format": 1, "na', "damaged"), (json.dumps({"format": FORMAT + 1}), "upgrade")],
)
def test_commands_refuse_a_bad_manifest_in_one_line(tmp_path, command, content, words):
    if content:
        (tmp_path / "manifest.json").write_text(content)
    result = in_process(command, tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr and result.stderr.count("\n") == 1
    assert not (tmp_path / "report.html").exists()
