"""What a GPU with no library gets from calibration. An installation without its shipped libraries stands in for one."""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from unittest import mock

import torch

import gemmsmith
from benchmarks.any_shape import drawn, loop_us, service
from benchmarks.layers import LAYERS
from benchmarks.problems import HEADLINE, SHAPES
from benchmarks.studies import GPU, operands, times_us
from benchmarks.table import print_head, print_row
from gemmsmith.artifact.library import read_library
from gemmsmith.runtime.compiling import usable_cores
from gemmsmith.serving.using import Service
from gemmsmith.targets import timing

MOST_SECONDS, LEAST_HEADLINE_GAIN, LEAST_SHARE = 120, 2.0, 0.85
ONLY_ON_HOPPER = ("wgmma", "direct")
PROGRAM = """
import json, time, torch, gemmsmith
from gemmsmith.tuning.harness import checksum
began, state = time.monotonic(), torch.manual_seed(0).get_state()
with gemmsmith.use() as stats:
    facts = {"seconds": time.monotonic() - began}
    facts["untouched"] = torch.equal(state, torch.get_rng_state()) and not torch.cuda.is_initialized()
    a, b = torch.randn(2, 4096, 4096, device="cuda")
    print(json.dumps(facts | {"bits": checksum(a @ b), "hits": stats.hits}))
"""


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


@contextlib.contextmanager
def calibrated(without: Sequence[str], keep_in: Path) -> Iterator[Service]:
    """Runs a program twice from an empty cache. Yields what serves from the library that its first run has made."""
    with tempfile.TemporaryDirectory() as scratch:
        package, cache = Path(scratch, "site", "gemmsmith"), Path(scratch, "cache")
        shutil.copytree(Path(gemmsmith.__file__).parent, package, ignore=shutil.ignore_patterns("shipped"))
        with (package / "ops" / "matmul" / "families" / "__init__.py").open("a") as families:
            families.writelines(f"del FAMILIES[{family!r}]\n" for family in without)
        search_path = os.pathsep.join([str(package.parent), *sys.path])
        environment = os.environ | {"PYTHONPATH": search_path, "GEMMSMITH_CACHE": str(cache)}
        run = partial(subprocess.run, [sys.executable, "-c", PROGRAM], env=environment, stdout=subprocess.PIPE)
        first, second = (json.loads(run(check=True).stdout) for _ in range(2))
        if not (folders := list(cache.glob("libraries/[!.]*"))):
            raise gemmsmith.GemmsmithError("the program did not calibrate: its warning says why")
        library = read_library(folders[0])
        shutil.rmtree(keep_in, ignore_errors=True)
        shutil.copytree(folders[0], keep_in)
        print_head(f"{library.device.name}, {usable_cores()} cores, kept in {keep_in}", ("", "measured", "goal"))
        print_row("first entry", f"{first['seconds']:.0f} s", verdict(first["seconds"] <= MOST_SECONDS))
        print_row("next run's entry", f"{second['seconds']:.1f} s", "")
        same = first["bits"] == second["bits"] and first["hits"] == second["hits"] == 1
        print_row("served, with the same bits", same, verdict(same))
        print_row("generator and CUDA untouched", first["untouched"], verdict(first["untouched"]))
        print_row("kernels", ", ".join(member.name for member in library.entries), "")
        with mock.patch.dict(os.environ, GEMMSMITH_CACHE=str(cache)):  # which holds its builds
            yield Service(folders[0], False)


def calibration_as_a100(out: Path, trials: int | None) -> None:
    """With only the families that an A100 has."""
    with calibrated(ONLY_ON_HOPPER, out / "calibrated_as_a100") as own:
        print_head("The headline shapes, back to back", ("name", "speed-up"))
        ratios = []
        for name in HEADLINE:
            call = partial(torch.matmul, *(x.detach() for x in operands(SHAPES[name].problem)))
            torch_us = timing.back_to_back_us(call, GPU, 0.2)
            with own.running():
                call()
                ratios.append(torch_us / timing.back_to_back_us(call, GPU, 0.2))
            print_row(name, f"{ratios[-1]:.2f}x")
    mean = statistics.geometric_mean(ratios)
    print_row("geometric mean", f"{mean:.2f}x: {verdict(mean >= LEAST_HEADLINE_GAIN)}")


def layer_times_us(serving: Service | None) -> list[tuple[float, float]]:
    """Of each layer's three products, in bursts and in a loop."""
    found = []
    with serving.running() if serving else contextlib.nullcontext():
        for shape in (shape for layer in LAYERS.values() for shape in layer.shapes.values()):
            call = partial(torch.mm, *drawn(shape))
            call()
            (burst_us,) = times_us(call, rounds=3)
            found.append((burst_us, min(loop_us(call, max(3, int(5000 / burst_us))) for _ in range(2))))
    return found


def calibration(out: Path, trials: int | None) -> None:
    """With all families, beside the shipped library."""
    torchs, shipped = layer_times_us(None), layer_times_us(service())
    torch.cuda.empty_cache()
    with calibrated((), out / "calibrated") as own:
        ours = layer_times_us(own)
    print_head("Layers: geometric means of the speed-up", ("", "shipped", "calibrated", "share", "goal"))
    for clock, name in enumerate(("in bursts", "in a loop")):
        gains = [
            statistics.geometric_mean(x[clock] / y[clock] for x, y in zip(torchs, side, strict=True))
            for side in (shipped, ours)
        ]
        share = gains[1] / gains[0]
        print_row(name, *(f"{gain:.2f}x" for gain in gains), f"{share:.0%}", verdict(share >= LEAST_SHARE))
