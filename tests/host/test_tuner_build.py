"""What a failed or stopped build leaves behind harms no later one, and no compiler outlives its owner."""

import errno
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from gemmsmith.codegen.build import build_all
from gemmsmith.runtime import cache, compiling
from planted import is_running, wait_until

SOURCE = 'extern "C" int answer() { return 42; }\n'


@pytest.fixture
def misbehave(tmp_path, monkeypatch):
    """misbehave(lines) makes the compiler run those first. It counts its runs in the file `runs`."""
    compiler, prelude = tmp_path / "c++", tmp_path / "prelude"
    compiler.write_text(
        f'#!/bin/sh\n[ "$1" = --version ] || {{ echo >>{tmp_path}/runs; . {prelude}; }}\n'
        f'exec {shutil.which("g++")} "$@"\n'
    )
    compiler.chmod(0o700)
    prelude.touch()
    monkeypatch.setenv("CXX", str(compiler))
    return prelude.write_text


def built(tmp_path, source=SOURCE):
    return build_all([source], "cpu", tmp_path / "búild it", 1)[0]


def runs(tmp_path):
    return len((tmp_path / "runs").read_text())


def test_a_whole_library_is_reused_and_a_truncated_one_is_not(tmp_path, misbehave):
    library = built(tmp_path).library
    whole = library.read_bytes()
    assert (built(tmp_path).library, runs(tmp_path)) == (library, 1)
    library.write_bytes(whole[:1000])
    assert (built(tmp_path).library.read_bytes(), runs(tmp_path)) == (whole, 2)


def test_a_candidate_stays_out_of_the_cache_and_a_kernel_that_is_there_is_not_built(tmp_path, misbehave, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CACHE", str(tmp_path / "cache"))
    assert built(tmp_path).library and not list((tmp_path / "cache").glob("*"))
    other = SOURCE.replace("42", "43")
    library = cache.cached_library(f"// Command: one\n{other}", "cpu")
    assert (built(tmp_path, f"// Command: another\n{other}").library, runs(tmp_path)) == (library, 2)


def test_one_failure_stops_no_other_build(tmp_path):
    bad, good = build_all(["nonsense", SOURCE], "cpu", tmp_path, 1)
    assert bad.library is None and "nonsense" in bad.error
    assert good.library.is_file()


def test_a_killed_compiler_is_tried_again(tmp_path, misbehave):
    misbehave("kill -9 $$")
    assert "137" in built(tmp_path).error
    misbehave("")
    assert built(tmp_path).library.is_file()


@pytest.mark.parametrize("says_so", [True, False])
def test_a_full_disk_is_not_blamed_on_the_source(tmp_path, misbehave, monkeypatch, says_so):
    misbehave("echo 'fatal error: No space left on device'; exit 1" if says_so else "exit 1")
    with monkeypatch.context() as patch, pytest.raises(OSError) as caught:
        patch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1 << 40 if says_so else 4096))
        built(tmp_path)
    assert caught.value.errno == errno.ENOSPC
    misbehave("")
    assert built(tmp_path).library.is_file()


def test_a_compiler_that_hangs_is_stopped(tmp_path, misbehave, monkeypatch):
    misbehave("exec sleep 60")
    monkeypatch.setattr(compiling, "COMPILE_LIMIT_S", 0.5)
    assert built(tmp_path).error == "the compiler was still running after 0.5 s"


def test_compilers_die_with_their_owner_and_the_build_can_be_repeated(tmp_path, misbehave):
    pid = tmp_path / "pid"
    misbehave(f"trap '' TERM; sleep 600 & echo $! >{pid}.new; mv {pid}.new {pid}; wait")
    script = "import sys, pathlib; from gemmsmith.codegen.build import build_all as b;"
    script += "b([sys.argv[1]], 'cpu', pathlib.Path(sys.argv[2]), 1)"
    with subprocess.Popen([sys.executable, "-c", script, SOURCE, tmp_path / "búild it"]) as owner:
        try:
            wait_until(pid.exists)
        finally:
            owner.kill()
    wait_until(lambda: not is_running(int(pid.read_text())), 60)
    misbehave("")
    assert built(tmp_path).library.is_file()
