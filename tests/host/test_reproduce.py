"""Real runs on the CPU target, then the finer rules on a scripted device.

No real run depends on the clock: its record is set 10,000 times above or below any speed that could be measured.
"""

import json
import os
import shutil
from dataclasses import asdict, replace

import pytest
from report_support import accuracy, amend, gpu_folder, snapshot, steady

from gemmsmith.artifact.manifest import read_manifest, source_hash
from gemmsmith.artifact.measurement import Speed
from gemmsmith.errors import InputError
from gemmsmith.reports.module_reproduce import ModuleReproduction, template_changes
from gemmsmith.reports.views import reproduce
from gemmsmith.tuning.rejection import Rejection
from gemmsmith.tuning.worker import Worker
from planted import planted_source
from support import arch_of, cli, emit, in_process, seed_native

EASY, UNREACHABLE = asdict(steady(1e-4)), asdict(steady(1e4))
OTHER_BITS = {"kernels.forward.accuracy.checksum": "0" * 16}


@pytest.fixture
def folder(tuned_folder):
    amend(tuned_folder, {f"kernels.{role}.speed": EASY for role in read_manifest(tuned_folder).kernels})
    return tuned_folder


@pytest.fixture(scope="module")
def tuned_forward(tmp_path_factory):
    out = tmp_path_factory.mktemp("forward")
    options = ("--device", "cpu", "--no-backward", "--bias", "--activation", "relu", "--trials", 1, "--seed", 7)
    result = in_process("tune", "48x40", "56x40", "--transpose-b", *options, "--out", out, "--name", "small")
    assert result.returncode == 0, result.stderr
    return out / "small"


@pytest.fixture
def small(tuned_forward, tmp_path):
    return shutil.copytree(tuned_forward, tmp_path / "a copy")


def run(folder, **variables):
    words = ("reproduce", folder, "--json")
    result = cli(*words, env=os.environ | variables) if variables else in_process(*words)
    assert result.stdout, result.stderr
    found = json.loads(result.stdout)
    assert found["status"] == result.returncode
    return found


def statuses(found):
    return found["status"], [finding["status"] for finding in found["findings"]]


def rewrite(folder, name, change):
    """An edit that the manifest vouches for."""
    text = change((folder / name).read_text())
    (folder / name).write_text(text)
    amend(folder, {"sources": read_manifest(folder).sources | {name: source_hash(text)}})


def test_a_tuned_folder_reproduces_and_nothing_is_left_behind(folder, tmp_path):
    before, scratch = snapshot(folder), tmp_path / "scratch"
    scratch.mkdir()
    seed_native(tmp_path / "cache")
    seeded = snapshot(tmp_path / "cache")
    found = run(folder, GEMMSMITH_CACHE=str(tmp_path / "cache"), TMPDIR=str(scratch), PYTHONDONTWRITEBYTECODE="")
    assert statuses(found) == (0, []) and snapshot(tmp_path / "cache") == seeded
    assert (found["differences"], found["same_templates"], found["speed_judged"]) == ([], True, True)
    assert list(found["kernels"]) == ["forward", "grad_a", "grad_b"]
    for kernel in found["kernels"].values():
        assert kernel["same_bits"] and kernel["timings"] == 1 and kernel["measured"]["speed"]["time_us"] > 0
        assert kernel["measured"]["accuracy"] == kernel["recorded"]["accuracy"]
    assert snapshot(folder) == before
    assert not list(scratch.glob("gemmsmith*"))


def test_a_ratio_that_fell_is_5(small):
    amend(small, {"kernels.forward.speed": UNREACHABLE, "environment.python": "3.0.0"})
    result = in_process("reproduce", ".", cwd=small)
    assert result.returncode == 5, result.stdout + result.stderr
    assert result.stdout.splitlines()[-1].startswith("Slower: forward: the ratio to torch fell from 10000.00× to")
    assert result.stdout.count(read_manifest(small).kernels["forward"].accuracy.checksum) == 2
    assert "python was 3.0.0, and is 3." in result.stdout


def test_other_bits_are_4_and_outrank_5(small):
    amend(small, {"kernels.forward.speed": UNREACHABLE} | OTHER_BITS)
    assert statuses(run(small)) == (4, [4, 5])


def test_a_wrong_kernel_is_4_although_its_hash_matches(small):
    rewrite(small, "forward.cpp", lambda text: text.replace("sums[i][j] +=", "sums[i][j] -="))
    amend(small, {"device.name": "another model"})  # where only the contract can tell
    found = run(small)
    assert statuses(found) == (4, [4])
    assert "float64" in found["findings"][0]["text"]
    assert found["template_changes"] == ["forward.cpp would differ"]


def test_a_wrong_general_kernel_is_4(small):
    rewrite(small, "general.cpp", lambda text: planted_source("is wrong in one layout", text, small.parent))
    amend(small, {"kernels.forward.speed": EASY})
    (finding,) = run(small)["findings"]
    assert finding["status"] == 4 and finding["text"].startswith("general: wrong: at m=1, n=1, k=1, A transposed:")


def test_no_compiler_is_6_and_outranks_4_even_with_a_warm_cache(small):
    amend(small, OTHER_BITS)
    found = run(small, PATH="", CXX="")
    assert statuses(found) == (6, [6])
    assert "no C++ compiler" in found["findings"][0]["text"]


def test_a_source_that_this_compiler_refuses_is_6(small):
    rewrite(small, "general.cpp", lambda text: "#error needs another compiler\n")
    found = run(small)
    assert statuses(found) == (6, [6])
    assert "cannot build general.cpp" in found["findings"][0]["text"]


def test_a_gpu_folder_without_a_gpu_is_6(tmp_path):
    found = run(emit(tmp_path, "64x32", "32x48", "sm_80"), CUDA_VISIBLE_DEVICES="")
    assert statuses(found) == (6, [6])
    assert "the kernels are for sm_80" in found["findings"][0]["text"]


def test_edited_sources_are_3_outrank_6_and_are_never_run(small, tmp_path):
    with (small / "__init__.py").open("a") as module:
        module.write(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    (small / "general.cpp").unlink()
    for variables in ({}, {"PATH": "", "CXX": ""}):
        found = run(small, **variables)
        assert statuses(found) == (3, [3, 3])
    assert [one["text"] for one in found["findings"]] == [
        "__init__.py does not match its hash",
        "general.cpp is missing",
    ]
    assert not (tmp_path / "ran").exists()


def test_an_emitted_folder_is_checked_and_timed(tmp_path, device):
    result = in_process("reproduce", emit(tmp_path, "64x32", "32x48", arch_of(device), backward=False))
    assert result.returncode == 0, result.stdout + result.stderr
    assert "unmeasured" in result.stdout and "vs torch" in result.stdout
    assert result.stdout.endswith("Checked: the accuracy contract holds.\n")


def test_an_unknown_device_is_2(tmp_path):
    result = in_process("reproduce", tmp_path, "--json", "--device", "gpu")
    assert (result.returncode, result.stdout) == (2, "") and "unknown device" in result.stderr


@pytest.mark.parametrize("tolerance", [-0.1, 1, 10, float("nan")])
def test_a_tolerance_that_is_no_fraction_is_refused(tmp_path, tolerance):
    with pytest.raises(InputError, match="--tolerance"):
        reproduce(tmp_path, tolerance)


@pytest.fixture(scope="module")
def recorded_gpu(tmp_path_factory):
    return gpu_folder(tmp_path_factory.getbasetemp())


@pytest.fixture
def scripted(recorded_gpu, monkeypatch):
    """Reproduces a GPU folder, recorded at 3.5x for forward, on a device that by default answers as recorded."""
    manifest = read_manifest(recorded_gpu)

    def play(device=None, environment=None, ratios=(3.5,), judged=None, load=0, tolerance=0.1):
        speeds = (ratio if isinstance(ratio, Speed) else steady(ratio) for ratio in ratios)
        here = replace(manifest.device, **device or {}), replace(manifest.environment, **environment or {})
        answers = {
            "describe": lambda: here,
            "foreign_load_percent": lambda: load,
            "prepare": lambda spec, seed: 100.0,
            "judge": lambda role: (judged or {}).get(role, accuracy()),
            "measure": lambda *call: next(speeds) if "forward" in call else manifest.kernels[call[2]].speed,
        }

        def call(worker, task, *arguments, limit_s=None):
            if isinstance(answer := answers[task.__name__](*arguments), Rejection):
                raise answer
            return answer

        monkeypatch.setattr(Worker, "__enter__", lambda worker: worker)
        monkeypatch.setattr(Worker, "call", call)
        monkeypatch.setattr(
            ModuleReproduction, "build", lambda self, folder: {role: {(): role} for role in manifest.kernels}
        )
        return reproduce(recorded_gpu, tolerance)

    return play


@pytest.mark.parametrize(
    ("ratios", "tolerance", "status", "shown"),
    [
        ([3.16], 0.1, 0, 3.16),
        ([9.0], 0.0, 0, 9.0),
        ([2.0, 3.4], 0.1, 0, 3.4),
        ([3.0, 3.14, 2.0], 0.1, 5, 3.14),
        ([3.4, 3.4, 3.4], 0.02, 5, 3.4),
        ([2.0], 0.5, 0, 2.0),
    ],
)
def test_slower_means_that_three_timings_all_fell_past_the_tolerance(scripted, ratios, tolerance, status, shown):
    result = scripted(ratios=ratios, tolerance=tolerance)
    rerun = result.reruns["forward"]
    assert (result.status, rerun.timings, rerun.speed.ratio) == (status, len(ratios), pytest.approx(shown))


@pytest.mark.parametrize("device", [{"name": "Other GPU"}, {"units": 16}])
def test_another_model_is_shown_but_not_judged(scripted, capsys, device):
    result = scripted(device, ratios=[0.5], judged={"forward": accuracy("f" * 16)})
    assert result.status == 0
    result.show()
    output = capsys.readouterr().out
    assert "0.50× slower" in output and "not judged" in output
    assert output.endswith("Reproduced: the accuracy contract holds.\n")


def test_another_model_must_still_keep_the_contract(scripted):
    assert scripted({"name": "Other GPU"}, judged={"grad_b": accuracy(passed=False)}).status == 4


@pytest.mark.parametrize("device", [{"arch": "sm_80"}, {"memory_bytes": 1 << 20}])
def test_another_architecture_or_too_little_memory_is_6(scripted, device):
    result = scripted(device)
    assert (result.status, result.reruns, len(result.differences)) == (6, {}, 1)


@pytest.mark.parametrize(
    ("changed", "status", "same_bits"),
    [("driver", 4, False), ("compiler", 0, None), ("flags", 0, None), ("torch", 0, False)],
)
def test_bits_count_only_where_they_must_be_the_same(scripted, changed, status, same_bits):
    result = scripted(environment={changed: "new"}, judged={"forward": accuracy("f" * 16)})
    assert (result.status, result.reruns["forward"].same_bits) == (status, same_bits)
    assert [(one.name, one.here) for one in result.differences] == [(changed, "new")]
    assert bool(result.warnings) == (changed == "torch")


@pytest.mark.parametrize(("cause", "status"), [("crash", 4), ("hang", 4), ("overrun", 4), ("memory", 6), ("launch", 6)])
def test_a_kernel_that_fails_does_not_stop_the_others(scripted, cause, status):
    result = scripted(judged={"forward": Rejection(cause, "its words")})
    assert result.status == status and result.reruns["grad_b"].speed


def test_6_outranks_4_and_5_whichever_came_first(scripted):
    result = scripted(ratios=[1] * 3, judged={"grad_a": accuracy(passed=False), "grad_b": Rejection("memory", "")})
    assert statuses(result.as_json()) == (6, [5, 4, 6])


def test_a_busy_device_is_pointed_out(scripted):
    busy, lagging = scripted(ratios=[steady(3.5, time_us=300)], load=80).warnings
    assert "80% busy" in busy and "3.0 times as long" in lagging


def test_a_compilers_words_cannot_command_the_terminal(scripted, capsys):
    scripted(environment={"compiler": "[red]\x1b[2J:smile:\nReproduced \ud800"}).show()
    assert r"is [red]\x1b[2J:smile: Reproduced \ud800 here." in capsys.readouterr().out


def test_the_users_cache_setting_comes_back(scripted):
    before = dict(os.environ)
    scripted()
    assert dict(os.environ) == before


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"family": "wmma"}, "there is no wmma family any more"),
        ({"knobs": {"stages": 0, "warps": 4}}, "the wgmma family no longer offers stages=0, warps=4"),
        ({"family": "cpu", "knobs": {}}, "the cpu family no longer serves forward"),
        ({"knobs": {"stages": 3, "raster": 1, "pack_meanwhile": 1}}, "forward.cu would differ"),
    ],
)
def test_a_winner_that_todays_templates_would_not_render_is_explained(recorded_gpu, change, reason):
    manifest = read_manifest(recorded_gpu)
    assert template_changes(manifest) == []
    kernels = manifest.kernels | {"forward": replace(manifest.kernels["forward"], **change)}
    assert template_changes(replace(manifest, kernels=kernels)) == [reason]
