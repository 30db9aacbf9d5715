"""Linear layers of real models under `gemmsmith.use()`, each with its two gradients. No search times these shapes."""

import statistics
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.any_shape import bursts_us, check_corner, drawn, loops_us, service
from benchmarks.table import print_head, print_row
from gemmsmith.ops.matmul.runtime.selector import Shape

KINDS = ("forward", "input gradient", "weight gradient")
TURNS, LOOPS, LOOP_US = 8, 5, 20_000


class Layer(NamedTuple):
    rows: int
    outputs: int
    inputs: int

    @property
    def shapes(self) -> dict[str, Shape]:
        """Of x @ w.T, g @ w and g.T @ x."""
        rows, outputs, inputs = self
        forward, to_input = Shape(1, rows, outputs, inputs, transpose_b=True), Shape(1, rows, inputs, outputs)
        return dict(zip(KINDS, (forward, to_input, Shape(1, outputs, inputs, rows, transpose_a=True)), strict=True))


LAYERS = {
    "pinn": Layer(131072, 256, 256),
    "minilm_attention": Layer(51200, 384, 384),
    "minilm_up": Layer(51200, 1536, 384),
    "t5_attention": Layer(16384, 512, 512),
    "t5_up": Layer(16384, 2048, 512),
    "bert_attention": Layer(8192, 768, 768),
    "bert_up": Layer(8192, 3072, 768),
    "vit_qkv": Layer(12608, 2304, 768),
    "small_batch": Layer(1024, 768, 768),
    "recommender": Layer(512, 4096, 1024),
    "policy": Layer(256, 1024, 1024),
    "mlp": Layer(2048, 1024, 1024),
    "nerf": Layer(1000000, 128, 128),
    "points": Layer(262144, 64, 64),
    "graph": Layer(169343, 256, 128),
    "vocabulary": Layer(4096, 50257, 768),
}


class Result(NamedTuple):
    layer: str
    kind: str
    by_gpu: float  # the speed-up
    by_wall: float


def measure(layer: str, kind: str, shape: Shape) -> Result:
    a, b = drawn(shape)
    call = partial(torch.mm, a, b)
    check_corner(a, b)
    torch_us, own_us = bursts_us([call], call, TURNS)
    hits, calls = service().stats.hits, max(3, int(LOOP_US / torch_us))
    torch_loop_us, own_loop_us = map(statistics.median, loops_us([call], call, LOOPS, calls))
    result = Result(layer, kind, torch_us / own_us, torch_loop_us / own_loop_us)
    times, ratios = (f"{x:.1f} µs" for x in (torch_us, own_us)), (f"{x:.2f}x" for x in result[2:])
    print_row(layer, kind, "yes" if service().stats.hits > hits else "no", *times, *ratios)
    return result


def summarise(results: list[Result]) -> None:
    print_head("Geometric means", ("products", "in bursts", "lowest", "in a loop", "lowest"))
    for label, kinds in (*((kind, [kind]) for kind in KINDS), ("all", KINDS)):
        own, cells = [one for one in results if one.kind in kinds], []
        for ratios in ([one.by_gpu for one in own], [one.by_wall for one in own]):
            lowest, at = min(zip(ratios, own, strict=True))
            cells += [f"{statistics.geometric_mean(ratios):.2f}x", f"{lowest:.2f}x ({at.layer})"]
        print_row(label, *cells)


def layers(tuned: Path) -> None:
    """In bursts by the GPU's clock, and in a loop by the wall's."""
    headings = ("layer", "product", "served", "torch", "under use", "in bursts", "in a loop")
    print_head(torch.cuda.get_device_name(), headings)
    summarise([measure(name, *product) for name, layer in LAYERS.items() for product in layer.shapes.items()])
