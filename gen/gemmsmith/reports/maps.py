"""Pictures of a library's speed-up over shapes."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.ticker import NullLocator

from gemmsmith.protocol.operator import Shape
from gemmsmith.reports.plots import MUTED, address, canvas, label_log_axis

SCALE = (0.25, 0.5, 1, 2, 4)


def speedup_maps(
    maps: Mapping[str, Mapping[str, str]], points: Sequence[tuple[Shape, float, bool, float, float]]
) -> dict[str, str]:
    """By caption. A point is a shape, its speed-up under `use`, whether it is served, torch's time, and the kernel's
    own speed-up.
    """
    if not points:
        return {}
    shapes, *columns = zip(*points, strict=True)
    use, served, torch_us, module = map(np.array, columns)
    drawn = {}
    for caption, axes in maps.items():
        x, y = (np.array([getattr(shape, measure) for shape in shapes]) for measure in axes)
        x_name, y_name = axes.values()
        drawn[f"Under use, by {caption}"] = scatter(x, y, x_name, y_name, use, served)
    return drawn | {
        "Under use, by torch's time": scatter(torch_us, use, "torch's µs a call", "speed-up", use, served),
        "Kernel alone, by torch's time": scatter(torch_us, module, "torch's µs a call", "speed-up", module, use > 0),
    }


def scatter(x: np.ndarray, y: np.ndarray, x_name: str, y_name: str, ratios: np.ndarray, filled: np.ndarray) -> str:
    with canvas() as axes:
        axes.set_position((0.17, 0.16, 0.77, 0.81))
        axes.set(xscale="log", yscale="log", xlabel=x_name, ylabel=y_name)
        for axis, values, limit in ((axes.xaxis, x, axes.set_xlim), (axes.yaxis, y, axes.set_ylim)):
            margin = max(math.pow(values.max() / values.min(), 0.04), 1.1)
            limit(values.min() / margin, values.max() * margin)
            label_log_axis(axis, values.min() / margin, values.max() * margin)
        axes.scatter(x[~filled], y[~filled], 9, "none", edgecolors="#b9c0cb", linewidths=0.6)
        style = {"cmap": "RdBu", "norm": LogNorm(SCALE[0], SCALE[-1]), "edgecolors": MUTED, "linewidths": 0.3}
        dots = axes.scatter(x[filled], y[filled], 18, ratios[filled], **style)  # type: ignore[arg-type]
        bar = axes.figure.colorbar(dots, ax=axes, fraction=0.09, pad=0.02, extend="both")
        bar.set_ticks(SCALE, labels=[f"{tick:g}×" for tick in SCALE])
        bar.ax.yaxis.set_minor_locator(NullLocator())
        return address(axes)
