"""An installation from a git URL, by way of a wheel, holds all that tune, build, calibrate and run need."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from serving_support import plant
from support import ROOT, seed_native

PROGRAM = "import gemmsmith, torch; torch.ones(48, 32) @ torch.ones(32, 40); print(gemmsmith.__file__)"


def test_an_installation_works_outside_the_checkout(tmp_path):
    source, site, cache = tmp_path / "source", tmp_path / "site", tmp_path / "cache"
    litter = shutil.ignore_patterns("*.egg-info", "__pycache__")
    for name in ("gen", "templates"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=litter)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    environment = os.environ | {"PYTHONPATH": str(site), "GEMMSMITH_CACHE": str(cache)}
    cache.mkdir(mode=0o700), seed_native(cache)

    def run(*command):
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def files(root):
        paths = (Path(folder, name) for folder, _, names in os.walk(root, followlinks=True) for name in names)
        return {path.relative_to(root) for path in paths if path.suffix != ".pyc" and path.name != "trials.jsonl"}

    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
    for words in (("init",), ("add", "."), ("commit", "--message=all")):
        run(*git, *words)
    pip, offline = (sys.executable, "-m", "pip"), ("--no-index", "--no-deps", "--disable-pip-version-check")
    run(*pip, "wheel", *offline, "--no-build-isolation", "--no-cache-dir", f"git+{source.as_uri()}")
    run(*pip, "install", *offline, "--target", site, *tmp_path.glob("*.whl"))
    assert files(site / "gemmsmith") == files(source / "gen" / "gemmsmith")
    shutil.rmtree(source)

    program, options = site / "bin" / "gemmsmith", ("--device", "cpu", "--trials", "1", "--no-backward", "--json")
    assert json.loads(run(program, "tune", "48x32", "32x40", *options))["measured"]
    plant(next((tmp_path / "tuned").iterdir()), "cpu")
    assert json.loads(run(program, "build", "tuned", "--json"))["libraries"] > 2
    (tmp_path / "job.py").write_text(PROGRAM)
    calibrated = json.loads(run(program, "calibrate", "--device", "cpu", "--seconds", "1", "--json"))["folder"]
    environment["CXX"] = "no-compiler"
    assert run(program, "run", "--compare", "--tuned", "tuned", "--stats", "stats.json", "job.py").startswith(str(site))
    stats = json.loads((tmp_path / "stats.json").read_text())
    assert stats["hits"] == 1 and [row["within_contract"] for row in stats["compared"]] == [True]
    assert stats["passed_over"].get(calibrated) in (None, "torch is as fast or faster") and Path(calibrated).is_dir()
