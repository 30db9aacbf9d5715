import contextlib
import fcntl
import gc
import os
import shutil
import tarfile

import pytest
import torch
from hypothesis import settings

from gemmsmith.artifact.sources import native_build
from gemmsmith.runtime.cache import cached_libraries, cached_library
from gemmsmith.serving.builds import kernel_builds
from gemmsmith.serving.catalogue import Catalogue
from support import ROOT, SMOKE, arch_of, cli, module_maker, needs_gpu

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_configure():
    """Tests run side by side, and spinning threads starve each other. xdist's workers inherit this."""
    os.environ["OMP_WAIT_POLICY"] = "passive"


def pytest_collection_modifyitems(items):
    for item in items:
        on_gpu = "cuda" in getattr(getattr(item, "callspec", None), "id", "").split("-")
        if item.path.parent.name == "gpu" or on_gpu:
            item.add_marker(pytest.mark.gpu)
            item.add_marker(needs_gpu)
            if item.nodeid.removeprefix("tests/").startswith(SMOKE):
                item.add_marker(pytest.mark.smoke)


def pytest_collection_finish():
    gc.freeze()  # torch's modules stay to the end, and each collection would walk them again


@contextlib.contextmanager
def one_at_a_time(path):
    with path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@pytest.fixture(scope="session")
def whole_run(tmp_path_factory):
    """A folder that all of xdist's workers share."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session", autouse=True)
def environment(whole_run):
    """A cache of the tests' own, and child processes that import this checkout."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GEMMSMITH_CACHE", str(whole_run / "cache"))
        patch.setenv("PYTHONPATH", str(ROOT / "gen"), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session", autouse=True)
def _slow_builds(pytestconfig, whole_run, environment):
    """In a run of the whole suite, every worker would soon compile the C++ for itself. One builds ahead meanwhile."""
    if pytestconfig.option.file_or_dir or pytestconfig.option.keyword:
        return
    if os.environ.get("PYTEST_XDIST_WORKER") == "gw1" and torch.cuda.is_available():
        builds = kernel_builds(Catalogue([], shipped=True).providers, False)  # of float32
        shipped = [build.code for build in builds if build.arch == arch_of("cuda")]
        cached_libraries(shipped, arch_of("cuda"))
    with one_at_a_time(whole_run / "native.lock"), contextlib.suppress(RuntimeError):
        cached_library(*native_build())  # a failure shows in the tests that need it


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def make_module(tmp_path_factory):
    """make_module(device, "64x32", "32x48", **options): an emitted module, built once."""
    return module_maker(tmp_path_factory)


@pytest.fixture(scope="session")
def _tuned_once(whole_run, environment):
    folder, options = whole_run / "demo", ("--device", "cpu", "--trials", 3, "--out", whole_run, "--name", "demo")
    with one_at_a_time(whole_run / "demo.lock"):
        if not folder.exists():
            result = cli("tune", "192x160", "160x224", *options)
            assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture
def tuned_folder(_tuned_once, tmp_path):
    """A private copy of a folder that was really tuned on the CPU."""
    return shutil.copytree(_tuned_once, tmp_path / "tuned" / "demo")


def unpacked(name, tmp_path):
    with tarfile.open(ROOT / "tests" / "data" / name / "files.tar.xz") as archive:
        archive.extractall(tmp_path / name, filter="data")
    return tmp_path / name


@pytest.fixture
def format1(tmp_path):
    """A private copy of the files that the first release wrote: see data/format1/README.md."""
    return unpacked("format1", tmp_path)


@pytest.fixture
def format2(tmp_path):
    """The same of the second release: see data/format2/README.md."""
    return unpacked("format2", tmp_path)
