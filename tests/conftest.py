import fcntl
import os
import shutil
import tarfile

import pytest
from hypothesis import settings

from support import ROOT, cli, module_maker, needs_gpu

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
    with (whole_run / "demo.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            result = cli("tune", "192x160", "160x224", *options)
            assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture
def tuned_folder(_tuned_once, tmp_path):
    """A private copy of a folder that was really tuned on the CPU."""
    return shutil.copytree(_tuned_once, tmp_path / "tuned" / "demo")


@pytest.fixture
def format1(tmp_path):
    """A private copy of the files that the first release wrote: see data/format1/README.md."""
    with tarfile.open(ROOT / "tests" / "data" / "format1" / "files.tar.xz") as archive:
        archive.extractall(tmp_path / "format1", filter="data")
    return tmp_path / "format1"
