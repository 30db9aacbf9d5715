"""A wheel holds everything that `tune` needs."""

import json
import os
import shutil
import subprocess
import sys

from support import ROOT


def test_a_wheel_tunes_from_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    litter = shutil.ignore_patterns("*.egg-info", "__pycache__")
    for name in ("gen", "templates"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=litter)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    environment = os.environ | {"PYTHONPATH": str(site)}

    def run(*command):
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stderr
        return result.stdout

    pip, offline = (sys.executable, "-m", "pip"), ("--no-index", "--no-deps", "--disable-pip-version-check")
    run(*pip, "wheel", *offline, "--no-build-isolation", source)
    run(*pip, "install", *offline, "--target", site, *tmp_path.glob("*.whl"))
    shutil.rmtree(source)

    assert run(sys.executable, "-c", "import gemmsmith; print(gemmsmith.__file__)").startswith(str(site))
    templates = [
        {path.relative_to(root) for path in root.rglob("*.j2")}
        for root in (ROOT / "templates", site / "gemmsmith" / "templates")
    ]
    assert templates[0] == templates[1]
    options = ("--device", "cpu", "--trials", "1", "--no-backward", "--json")
    assert json.loads(run(site / "bin" / "gemmsmith", "tune", "48x32", "32x40", *options))["measured"]
