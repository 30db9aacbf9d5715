"""A real Dask scheduler and two workers, all on 127.0.0.1. One worker is killed in the middle of a problem."""

import contextlib
import json
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request

import pytest
import torch

import gemmsmith
from support import PROGRAM, seed_native

dask, distributed, psutil = map(pytest.importorskip, ("dask", "distributed", "psutil"))


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_lost_worker_costs_only_a_retry(tmp_path):
    (tmp_path / "shapes.csv").write_text("name,a,b\none,40x30,30x20\ntwo,41x30,30x20\nthree,42x30,30x20\n")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with contextlib.ExitStack() as stack:
        stack.enter_context(dask.config.set({"distributed.scheduler.http.routes": []}))  # Dask always opens the port
        cluster = stack.enter_context(distributed.LocalCluster(n_workers=0, **options))
        address, workers = cluster.scheduler_address, []
        for name in ("doomed", "survivor"):
            (home := tmp_path / name).mkdir()
            seed_native(home / "cache")
            command = [sys.executable, "-m", "dask", "worker", address, "--nthreads=1", "--no-nanny", "--no-dashboard"]
            command += ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0"]
            environment = os.environ | {"TMPDIR": str(home), "GEMMSMITH_CACHE": str(home / "cache")}
            workers.append(stack.enter_context(running(command, cwd=home, env=environment)))
        wait_for(lambda: len(cluster.scheduler.workers) == 2)
        processes = [psutil.Process(), *(psutil.Process(worker.pid) for worker in workers)]
        sockets = [found for process in processes for found in process.net_connections()]
        assert {found.laddr.ip for found in sockets} == {"127.0.0.1"}
        with pytest.raises(urllib.error.HTTPError, match="404"):
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(cluster.dashboard_link)

        command = [
            *PROGRAM,
            "tune",
            "shapes.csv",
            "--scheduler",
            address,
            "--device=cpu",
            "--trials=1",
            "--no-backward",
        ]
        client = stack.enter_context(running([*command, "--json"], cwd=tmp_path, stdout=subprocess.PIPE))
        wait_for(lambda: client.poll() is not None or any((tmp_path / "doomed").glob("*/.*.partial")))
        assert client.poll() is None
        workers[0].kill()
        # A result that stayed on its worker would be tuned again if that one were lost too.
        wait_for(lambda: client.poll() is not None or any(tmp_path.glob("tuned/*/manifest.json")))
        wait_for(lambda: len(cluster.scheduler.tasks) < 3)
        assert len(list(tmp_path.glob("tuned/*/manifest.json"))) < 3
        output = client.communicate(timeout=400)[0]

    assert client.returncode == 0
    assert [line["outcome"] for line in json.loads(output)["lines"]] == ["tuned"] * 3
    for name, rows in (("one", 40), ("two", 41), ("three", 42)):
        module, a, b = gemmsmith.load(tmp_path / "tuned" / name), torch.randn(rows, 30), torch.randn(30, 20)
        torch.testing.assert_close(module.matmul(a, b), a @ b)
        assert module.launches == {"forward": 1}
        assert (tmp_path / "tuned" / name / "report.html").exists()
