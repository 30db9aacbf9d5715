"""The build cache. Children run it as generated modules do, pasted, but without the cost of importing torch."""

import ctypes
import os
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import time

import pytest

from gemmsmith.codegen.paste import paste
from gemmsmith.runtime import cache, toolchain
from support import emit, needs_nvcc

SOURCE = 'extern "C" int answer() { return 42; }  // é'
RUNTIME = "\n".join(paste("toolchain", "tether", "compiling", "cache_location", "cache"))
CHILD = f"{RUNTIME}\nimport ctypes\nprint(ctypes.CDLL(str(cached_library({SOURCE!r}, 'cpu'))).answer())"


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    root = tmp_path / "a caché" / "of kernels"
    monkeypatch.setenv("GEMMSMITH_CACHE", str(root))
    return root


@pytest.fixture
def use_compiler(tmp_path, monkeypatch):
    """use_compiler(version, script): CXX becomes g++ behind a script. Returns a function that counts its builds."""
    real = toolchain.find_compiler("cpu").command[0]

    def use(version, script=""):
        program, log = tmp_path / f"c++ {version} é", tmp_path / f"{version}.log"
        lines = [f'[ "$1" = --version ] && exec echo {version}', f"echo >> {shlex.quote(str(log))}", script]
        program.write_text("\n".join(["#!/bin/sh", *lines, f'exec {shlex.quote(real)} "$@"\n']), encoding="utf-8")
        program.chmod(0o755)
        log.touch()
        monkeypatch.setenv("CXX", str(program))
        return lambda: log.read_text().count("\n")

    return use


def remove_compilers(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)


def answer(source=SOURCE):
    return ctypes.CDLL(str(cache.cached_library(source, "cpu"))).answer()


def start(script=CHILD, **options):
    return subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, **options)


def test_a_source_is_built_once_and_again_when_edited(use_compiler):
    builds = use_compiler("one")
    assert (answer(), answer(), builds()) == (42, 42, 1)
    assert (answer(SOURCE.replace("42", "43")), answer(), builds()) == (43, 42, 2)


def test_comments_make_no_other_build_and_progress_counts_the_builds(use_compiler):
    builds, seen = use_compiler("one"), []
    sources = [SOURCE, f"// Command: tune\n\n/* it's \n */\n{SOURCE} more\n", SOURCE.replace("42", "43")]
    libraries = cache.cached_libraries(sources, "cpu", progress=lambda *counts: seen.append(counts))
    assert libraries[0] == libraries[1] != libraries[2]
    assert (builds(), seen) == (2, [(1, 2), (2, 2)])


@pytest.mark.parametrize(
    "code",
    ['f("// {}");', 'f("/* {} */");', 'f("\\" // {}");', """f('"', "// {}");""", "/* // */ {}", 'R"(\n// {})"'],
)
def test_what_only_looks_like_a_comment_is_code(code):
    assert cache.entry_key(code.format(1), "cpu") != cache.entry_key(code.format(2), "cpu")


def test_eight_processes_on_an_empty_cache(use_compiler, tmp_path):
    log = shlex.quote(str(tmp_path / "one.log"))
    builds = use_compiler("one", f"for i in $(seq 600); do [ $(wc -l < {log}) = 8 ] || sleep 0.1; done")
    children = [start() for _ in range(8)]  # each one's compiler waits for all the others
    assert [child.communicate(timeout=120)[0] for child in children] == ["42\n"] * 8
    assert (answer(), builds()) == (42, 8)


def test_eight_processes_import_one_module_on_an_empty_cache(tmp_path):
    folder = emit(tmp_path, "8x4", "4x6", backward=False)
    script = """
import multiprocessing, torch
def work(_):
    together.wait()
    from product import launches, matmul
    return matmul(torch.ones(8, 4), torch.ones(4, 6)).sum().item(), dict(launches)
context = multiprocessing.get_context("fork")
together = context.Barrier(8)
with context.Pool(8) as pool:
    print(pool.map(work, range(8), 1))
"""
    output = start(script, cwd=folder.parent).communicate(timeout=300)[0]
    assert output == f"{[(192.0, {'forward': 1})] * 8}\n"


def test_a_build_killed_half_way_blocks_nobody(use_compiler, tmp_path):
    halfway = tmp_path / "halfway"
    builds = use_compiler("one", '[ "$STALL" ] && echo torn > kernel.so && touch "$STALL" && exec sleep 60')
    child = start(env=os.environ | {"STALL": str(halfway), "TMPDIR": str(tmp_path)}, start_new_session=True)
    while not halfway.exists():
        assert child.poll() is None
        time.sleep(0.02)
    os.killpg(child.pid, signal.SIGKILL)
    child.communicate()
    assert (answer(), builds()) == (42, 2)


@pytest.mark.parametrize(
    "damage", [lambda x: x[: len(x) // 2], lambda x: b"", lambda x: x[::-1]], ids=["truncated", "empty", "scrambled"]
)
def test_a_damaged_binary_is_rebuilt(use_compiler, damage):
    builds = use_compiler("one")
    library = cache.cached_library(SOURCE, "cpu")
    library.write_bytes(damage(library.read_bytes()))
    assert (answer(), answer(), builds()) == (42, 42, 2)


def test_a_cache_emptied_after_the_first_call_is_filled_again(root):
    sources = (f"int first;{SOURCE}", f"int second;{SOURCE}")
    cache.build_together(sources[0], sources, "cpu")
    assert len(list(root.glob("*/*/*.so"))) == 2
    shutil.rmtree(root)
    assert ctypes.CDLL(str(cache.build_together(sources[1], sources, "cpu"))).answer() == 42


def test_the_key_covers_source_architecture_flags_and_instruction_set(monkeypatch):
    entries = [cache.entry_key(SOURCE, arch) for arch in ("cpu", "sm_80", "sm_90a")]
    entries.append(cache.entry_key("int other;" + SOURCE, "cpu"))
    monkeypatch.setattr(cache, "instruction_set", lambda: "x86_64 sse2")
    entries.append(cache.entry_key(SOURCE, "cpu"))
    monkeypatch.setattr(cache, "compiler_flags", lambda arch: ["-O0"])
    entries.append(cache.entry_key(SOURCE, "cpu"))
    assert len(set(entries)) == 6


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_the_instruction_set_lists_extensions():
    assert {"sse2", "asimd"} & set(toolchain.instruction_set().split())


def test_another_compiler_builds_again(use_compiler):
    for version in ("one", "two"):
        builds = use_compiler(version)
        assert (answer(), builds()) == (42, 1)


@needs_nvcc
def test_nvcc_flags_from_the_environment_build_again(monkeypatch, tmp_path):
    (tmp_path / "temporary é").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary é"))
    for value in (1, 2):
        monkeypatch.setenv("NVCC_APPEND_FLAGS", f"-DANSWER={value}")
        assert ctypes.CDLL(str(cache.cached_library(SOURCE.replace("42", "ANSWER"), "sm_80"))).answer() == value


def test_with_no_compiler_the_newest_intact_build_serves(use_compiler, monkeypatch):
    libraries = []
    for age_s, version in ((200, "one"), (100, "two"), (0, "three")):
        use_compiler(version)
        libraries.append(cache.cached_library(SOURCE, "cpu"))
        os.utime(libraries[-1], (time.time() - age_s,) * 2)
    libraries[2].write_bytes(b"torn")
    remove_compilers(monkeypatch)
    assert cache.cached_library(SOURCE, "cpu") == libraries[1]
    assert answer() == 42


def test_a_stub_that_is_no_compiler_does_not_spoil_a_warm_cache(monkeypatch, tmp_path):
    library = cache.cached_library(SOURCE, "cpu")
    stub = tmp_path / "stub"
    stub.write_text("#!/bin/sh\necho no developer tools were found\nexit 1\n")
    stub.chmod(0o755)
    remove_compilers(monkeypatch)
    monkeypatch.setenv("CXX", str(stub))
    assert cache.cached_library(SOURCE, "cpu") == library


def test_cxx_may_be_a_launcher_and_a_compiler_but_not_missing(monkeypatch, tmp_path):
    launcher = tmp_path / "launcher"
    launcher.write_text(f'#!/bin/sh\necho "$1" >> {tmp_path}/launched\nexec "$@"\n')
    launcher.chmod(0o755)
    for value in (1, 2):
        monkeypatch.setenv("CXX", f"{launcher} g++ -DANSWER={value}")
        assert answer(SOURCE.replace("42", "ANSWER")) == value
    assert set((tmp_path / "launched").read_text().split()) == {"g++"}
    if nvcc := toolchain.find_compiler("sm_80"):
        assert nvcc.command[1:3] == ("-ccbin", shutil.which("g++"))
    monkeypatch.setenv("CXX", "g++-99")
    with pytest.raises(RuntimeError, match=r"CXX is 'g\+\+-99', which is not a C\+\+ compiler"):
        answer()


def test_a_cold_cache_with_no_compiler_says_what_to_install(monkeypatch):
    remove_compilers(monkeypatch)
    with pytest.raises(RuntimeError, match=r"install g\+\+"):
        answer()


def test_a_failed_build_shows_the_compilers_words_and_stores_nothing(root):
    with pytest.raises(RuntimeError, match="unfinished thought"):
        answer("#error unfinished thought")
    assert not list(root.rglob("*.so"))


def test_the_cache_is_private_whatever_the_umask(root):
    assert start(umask=0).communicate(timeout=120)[0] == "42\n"
    assert {stat.S_IMODE(path.stat().st_mode) for path in [root, *root.rglob("*")]} == {0o700, 0o600}


@pytest.mark.parametrize("depth", [1, 2], ids=["entry", "root"])
def test_a_folder_that_anyone_can_write_is_refused(depth):
    cache.cached_library(SOURCE, "cpu").parents[depth].chmod(0o777)
    with pytest.raises(PermissionError, match="set GEMMSMITH_CACHE"):
        answer()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_a_folder_that_a_shared_group_can_write_is_refused(root):
    assert answer() == 42
    os.chown(root, -1, 100)
    root.chmod(0o770)
    with pytest.raises(PermissionError, match="set GEMMSMITH_CACHE"):
        answer()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_another_users_cache_is_refused(root):
    assert answer() == 42
    os.chown(root, 12345, -1)
    with pytest.raises(PermissionError, match="set GEMMSMITH_CACHE"):
        answer()


def test_the_default_is_the_users_cache_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("GEMMSMITH_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert cache.cache_root() == tmp_path / ".cache" / "gemmsmith"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "elsewhere"))
    assert cache.cache_root() == tmp_path / "elsewhere" / "gemmsmith"
