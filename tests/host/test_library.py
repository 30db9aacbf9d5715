"""tune --any-shape, really run, with faults planted among its candidates."""

import contextlib
import json
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch

import gemmsmith
from gemmsmith.artifact.library import Area, HeldOutShape, read_library, shape_of
from gemmsmith.artifact.trials import TRIALS
from gemmsmith.library import fitting, sampler, search
from gemmsmith.library.folder import refit
from gemmsmith.library.log import Log
from gemmsmith.library.request import LibraryRequest
from gemmsmith.library.stopwatch import Stopwatch
from gemmsmith.library.tasks import TORCH, Track
from gemmsmith.ops.matmul.library.space import Space
from gemmsmith.ops.matmul.runtime.kernel import Launcher
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.reports.page import render_report, write_report
from gemmsmith.runtime.cache import find_library
from gemmsmith.runtime.code import read_code
from support import in_process

WRAPPER = """#define gemmsmith_launch honest_launch
{source}
#undef gemmsmith_launch
#include <cstdlib>
extern "C" const char* gemmsmith_launch(const Call* call) {{
  {fault}
  return honest_launch(call);
}}
"""
PLANTED = {
    "crash": "if (call->m > call->n) abort();",
    "wrong": "if (call->transpose_b) return nullptr;",
    "compile": "#error planted",
}
STOP_AFTER = 20


class Stop(Exception):
    pass


@pytest.fixture(scope="module")
def made(tmp_path_factory, device):
    """The folder, and the log that was left when its search was first stopped."""
    request = LibraryRequest(device=device, seconds=3, out=tmp_path_factory.mktemp("library"), name="any")
    choose, render, faulty = search.choose_candidates, search.kernel_source, {}

    def candidates(*arguments):
        configs = choose(*arguments)[: len(PLANTED) + 2]
        faulty.update(zip(configs, PLANTED.values(), strict=False))
        return configs

    def source(spec, config, *arguments):
        honest = render(spec, config, *arguments)
        return WRAPPER.format(source=honest, fault=faulty[config]) if config in faulty else honest

    def stop(step, detail):
        if step == "timing" and int(detail.split()[0]) == STOP_AFTER:
            raise Stop

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "choose_candidates", candidates)
        patch.setattr(search, "kernel_source", source)
        patch.setattr(search, "LEAST_CANDIDATES", len(PLANTED) + 2)
        patch.setattr(sampler, "CHEAP_US", 1e9)
        with contextlib.suppress(Stop):
            search.tune(request, stop, write_report)
        with (log := request.out / ".any.partial" / TRIALS).open("a") as file:
            file.write('{"format":2,"kind":"sam')
        stopped = Log.read(log)
        return search.tune(request, lambda *_: None, write_report), stopped


@pytest.fixture
def folder(made, tmp_path):
    return shutil.copytree(made[0], tmp_path / "any")


def test_a_stopped_search_resumes(made):
    folder, stopped = made
    log = Log.read(folder / TRIALS)
    assert len(stopped.samples) == STOP_AFTER
    assert log.samples[:STOP_AFTER] == stopped.samples
    assert len({sample.place for sample in log.samples}) == len(log.samples) >= search.LEAST_SAMPLES
    assert [path.name for path in folder.parent.iterdir()] == ["any"]


def test_a_fault_costs_its_candidate_and_no_other(folder):
    log, page = Log.read(folder / TRIALS), (folder / "report.html").read_text()
    assert {fault.candidate: fault.cause for fault in log.faults} == dict(enumerate(PLANTED))
    honest = [(candidate.family, candidate.knobs) for candidate in log.candidates[len(PLANTED) :]]
    assert all((member.family, member.knobs) in honest for member in read_library(folder).entries)
    assert all(f"{cause}: " in page for cause in PLANTED)


def test_every_build_that_is_kept_was_checked(folder):
    log = Log.read(folder / TRIALS)
    for member in read_library(folder).entries:
        number = [(one.family, one.knobs) for one in log.candidates].index((member.family, member.knobs))
        checks = [check for check in log.checks if check.candidate == number]
        assert len({check.shape[4:6] for check in checks}) == 4
        assert member.checksum in [check.checksum for check in checks if check.checksum]


def test_the_folder_multiplies_with_the_binaries_that_were_checked(folder, device):
    library = read_library(folder)
    a, b = torch.randn(70, 301, device=device), torch.randn(45, 301, device=device).T
    shape = Shape.of(a.shape, a.stride(), b.shape, b.stride())
    member, _ = library.choose(shape)
    kernel = member.spec.kernel(read_code(folder / member.source)).laid_out(shape.transpose_a, shape.transpose_b)
    Launcher(kernel, find_library(kernel.source, library.device.arch))(a, b, c := a.new_empty(70, 45))
    torch.testing.assert_close(c, (a.double() @ b.double()).float(), atol=1e-4, rtol=0)


def test_the_figures_are_of_shapes_that_were_held_out(folder):
    log, library = Log.read(folder / TRIALS), read_library(folder)
    held_out = log.samples[fitting.HELD_OUT - 1 :: fitting.HELD_OUT]
    assert [outcome.shape for outcome in library.held_out] == [sample.shape for sample in held_out]
    assert [outcome.times_us[2] for outcome in library.held_out] == [sample.torch_us[0] for sample in held_out]


def test_the_report_is_made_from_the_folder_alone_and_shows_losses(folder):
    assert render_report(folder) == (folder / "report.html").read_bytes()
    library = read_library(folder)
    everywhere = replace(library.entries[0], regions=[Area({}, speedup=2.0)])
    loss = HeldOutShape((1, 123, 456, 789, 0, 1, 0, 0), (20.0, 20.0, 10.0, 10.0))
    replace(library, name="<b>", entries=[everywhere], held_out=(loss,)).write(folder)
    (folder / TRIALS).unlink()
    page = render_report(folder).decode()
    assert "123x789 @ (456x789).T" in page.partition("are more than 3% slower")[2]
    assert "· <b>" not in page


def test_regions_are_fitted_again_without_a_device(folder):
    before, after = read_library(folder), refit(folder, trials=2)
    assert (after.sources, len(after.held_out)) == (before.sources, len(before.held_out))
    for outcome in after.held_out:
        assert after.choose(shape_of(outcome.shape, after.spec))


def test_a_search_starts_from_the_library_before_it_and_compares(folder, device, monkeypatch):
    before = read_library(folder)
    monkeypatch.setitem(Space.candidates, device, len(before.entries) + 1)
    options = ("--device", device, "--seconds", 1, "--seed", 1, "--out", folder.parent, "--name", folder.name)
    result = in_process("tune", "--any-shape", *options)
    assert "Beside the library before it" in result.stdout, result.stderr
    log, after = Log.read(folder / TRIALS), read_library(folder)
    assert list(map(str, log.candidates[: len(before.entries)])) == list(map(str, before.entries))
    held_out = log.samples[fitting.HELD_OUT - 1 :: fitting.HELD_OUT]
    for sample, outcome in zip(held_out, after.held_out, strict=True):
        member, region = before.choose(shape_of(sample.shape, before.spec))
        device_us, _ = sample.times_us[before.entries.index(member)]
        assert outcome.earlier_us[0] == device_us
        assert region.speedup or outcome.earlier_us[1] == outcome.times_us[3]
    assert [one.earlier_us for one in refit(folder, trials=1).held_out] == [one.earlier_us for one in after.held_out]

    setback = HeldOutShape((1, 123, 456, 789, 0, 1, 0, 0), (20.0, 20.0, 40.0, 40.0), (10.0, 10.0))
    everywhere = replace(after.entries[0], regions=[Area({}, speedup=2.0)])
    replace(after, entries=[everywhere], held_out=(setback,)).write(folder)
    assert "2.00x, was 4.00x" in render_report(folder).decode().partition("These lost most")[2].replace("×", "x")


def test_reproduce_finds_other_bits_and_edits(folder):
    library = read_library(folder)
    first = replace(library.entries[0], checksum="0" * 16)
    replace(library, entries=[first, *library.entries[1:]]).write(folder)
    result = in_process("reproduce", folder, "--json")
    (finding,) = json.loads(result.stdout)["findings"]
    assert (result.returncode, finding["text"].startswith(first.name)) == (4, True)
    assert "other bits" in finding["text"]

    with (folder / "include" / "call.h").open("a") as file:
        file.write("// edited\n")
    result = in_process("reproduce", folder)
    assert result.returncode == 3
    assert "include/call.h does not match its hash" in result.stdout


def test_reproduce_times_again_and_finds_a_fall(folder):
    library = read_library(folder)
    boasts = tuple(HeldOutShape(one.shape, (0.001, 0.001, *one.times_us[2:])) for one in library.held_out)
    replace(library, held_out=boasts).write(folder)
    result = in_process("reproduce", folder, "--json")
    answer = json.loads(result.stdout)
    assert (result.returncode, answer["measured"]["any time"]["shapes"]) == (5, len(boasts))


def test_the_hosts_time_is_taken_again_where_it_hides_a_win(tmp_path):
    stopwatch, calls = Stopwatch(Track("float32", "full", 1, 0, tmp_path / "running"), torch.device("cpu")), []
    times = {TORCH: (50.0, 1e5), 0: (20.0, 1e5), 1: (60.0, 1e5), 2: (20.0, 10.0)}
    again = stopwatch.in_a_loop({one: partial(calls.append, one) for one in times}, times)
    assert set(calls) == set(again) == {TORCH, 0}
    assert again[0][0] == 20 and again[0][1] < 1e5


def test_a_library_is_not_lost_or_mistaken_for_one_problem(folder):
    library = read_library(folder)
    request = LibraryRequest(out=folder.parent, name=folder.name)
    with pytest.raises(gemmsmith.InputError, match="made for another device"):
        request.destination(replace(library.device, name="another"))
    with (folder / library.entries[0].source).open("a") as file:
        file.write("// edited\n")
    with pytest.raises(gemmsmith.InputError, match="holds edits"):
        request.destination(library.device)
    assert replace(request, force=True).destination(library.device).folder == folder
    for arguments in (["export", folder], ["emit", "8x8", "8x8", "--out", folder.parent, "--name", folder.name]):
        result = in_process(*arguments, cwd=folder.parent)
        assert (result.returncode, "any shape" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["8x8", "8x8"], "8x8 does not go with --any-shape"),
        (["--transpose-b"], "--transpose-b does not go with --any-shape"),
        (["--seconds", "0"], "--seconds must be a positive number"),
        (["--dtype", "int8"], "int8"),
        (["--attention", "2x2x8x8"], "2x2x8x8 does not go with --any-shape"),
        (["--attention", "--causal"], "--causal does not go with --any-shape"),
        (["--attention", "--mask", "bias"], "--mask does not go with --any-shape"),
        (["--attention", "--dropout", "0"], "--dropout does not go with --any-shape"),
        (["--attention", "--dtype", "float16"], "--dtype float16 does not go with --attention"),
        (["--attention", "--precision", "tf32"], "--precision"),
        (["--dtype", "bfloat16", "--precision", "tf32"], "--precision tf32 does not go with"),
        (["--precision", "tf16"], "choose full or tf32"),
    ],
)
def test_bad_requests_name_their_cause(arguments, cause, tmp_path):
    result = in_process("tune", "--any-shape", *arguments, cwd=tmp_path)
    assert (result.returncode, cause in result.stderr, list(tmp_path.iterdir())) == (2, True, [])
