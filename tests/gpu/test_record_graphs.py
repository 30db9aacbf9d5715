import time

import torch

import gemmsmith
from gemmsmith.serving.autosave import PERIOD_S
from gemmsmith.serving.workload import read_workload


def test_saving_does_not_disturb_a_capture(tmp_path):
    x, graph = torch.ones(2048, 2048, device="cuda"), torch.cuda.CUDAGraph()
    with gemmsmith.record(path := tmp_path / "w.json"):
        for _ in range(20):
            x @ x
        with torch.cuda.graph(graph):
            y = x @ x
            time.sleep(3 * PERIOD_S)
            assert read_workload(path).products[0].calls == 21
    graph.replay()
    assert (y == 2048).all() and read_workload(path).products[0].time_us > 21 * 50
