"""The report's pictures, as data addresses of SVG images. Names and legends are the page's job, not matplotlib's."""

import base64
import contextlib
import io
import math
import threading
from collections.abc import Iterator
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from gemmsmith.artifact.measurement import Speed
from gemmsmith.reports.history import History
from gemmsmith.reports.roofline import Roofline, tflops

INK, MUTED, RULE, FAILED = "#1b2230", "#5d6675", "#e6e9ee", "#b3261e"
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "gemmsmith",  # the same ids, and so the same bytes, every time
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.edgecolor": "#b9c0cb",
    "axes.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": RULE,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "ytick.major.size": 0,
}
_settings_lock = threading.Lock()  # matplotlib's settings belong to the whole process


@contextlib.contextmanager
def canvas() -> Iterator[Axes]:
    """Axes that neither follow nor change the user's matplotlib settings. They stay legible at a phone's width."""
    with _settings_lock, matplotlib.rc_context({**matplotlib.rcParamsDefault, **STYLE}):
        yield Figure(figsize=(5, 3.1)).add_axes((0.14, 0.16, 0.83, 0.81))


def address(axes: Axes) -> str:
    svg, figure = io.BytesIO(), axes.figure
    assert isinstance(figure, Figure)
    figure.savefig(svg, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def log_ticks(low: float, high: float) -> list[float]:
    """At most seven round numbers, whether the range spans a few percent or many decades."""
    if high < 3 * low:
        ticks = [float(tick) for tick in MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high)]
        return [tick for tick in ticks if low <= tick <= high]
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        ticks = [tick for decade in decades for step in steps if low <= (tick := step * 10.0**decade) <= high]
        if len(ticks) <= 7:
            break
    return ticks[:: math.ceil(len(ticks) / 7)]


def label_log_axis(axis: Axis, low: float, high: float, unit: float = 1.0) -> None:
    ticks = log_ticks(low, high)
    axis.set_ticks(ticks, [f"{tick / unit:g}" for tick in ticks])
    axis.set_minor_locator(NullLocator())


def search_plot(history: History, torch_us: float | None, colours: dict[str, str]) -> str:
    """Every trial in order, the best so far, and torch. Failures, which have no time, stand in a row on top."""
    points, failed = history.points, history.failed_numbers
    times_us = [point.time_us for point in points] + ([torch_us] if torch_us else [])
    margin = max(max(times_us) / min(times_us), 1.1) ** 0.08
    low, high = min(times_us) / margin, max(times_us) * margin ** (2 if failed else 1)
    unit, unit_name = (1e3, "ms") if min(times_us) >= 1e3 else (1.0, "µs")
    size = 5.5 if history.tried <= 100 else 3.0
    with canvas() as axes:
        axes.set(yscale="log", ylim=(low, high), xlim=(0.5 - history.tried / 50, 0.5 + history.tried * 1.02))
        axes.set(xlabel="trial", ylabel=f"{unit_name} a call, log scale")
        label_log_axis(axes.yaxis, low, high, unit)
        axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        if torch_us:
            axes.axhline(torch_us, color=MUTED, linestyle=(0, (4, 3)), linewidth=1.1)
        best_us, numbers = history.best_so_far_us, [point.number for point in points]
        axes.step([*numbers, history.tried], [*best_us, best_us[-1]], where="post", color=INK, linewidth=1.2)
        for family in history.families:
            own = [(point.number, point.time_us) for point in points if point.trial.family == family]
            axes.plot(*zip(*own, strict=True), "o", color=colours[family], markersize=size, markeredgewidth=0)
        for point in filter(history.won, points):
            axes.plot(point.number, point.time_us, "o", color=INK, markersize=11, markerfacecolor="none")
        axes.plot(failed, [high / margin**0.5] * len(failed), "x", color=FAILED, markersize=size, markeredgewidth=1.4)
        return address(axes)


def roofline_plot(kernels: list[tuple[Roofline, Speed, str]], torch_roof: Roofline) -> str:
    """Each kernel, in the given colour, and torch on the same product, under the roofs that apply to them."""
    roofs = list({roof.unit: roof for roof in (torch_roof, *(roof for roof, _, _ in kernels))}.values())
    ridges = [roof.peak_tflops / roof.copy_gb_per_s * 1e3 for roof in roofs]
    across = [*ridges, *(roof.intensity for roof, _, _ in kernels)]
    left = min(across) / 5
    right = max(across) * (max(across) / left) ** 0.65  # the roofs' names stand clear of every mark
    rates = [tflops(roof.spec, time_us) for roof, speed, _ in kernels for time_us in (speed.time_us, speed.torch_us)]
    rates += [roof.tflops_at(edge) for roof in roofs for edge in (left, right)]
    margin = (max(rates) / min(rates)) ** 0.12
    low, high = min(rates) / margin, max(rates) * margin
    with canvas() as axes:
        axes.set(xscale="log", yscale="log", xlim=(left, right), ylim=(low, high))
        axes.set(xlabel="operations a byte", ylabel="TFLOP/s")
        label_log_axis(axes.xaxis, left, right)
        label_log_axis(axes.yaxis, low, high)
        for roof, ridge in zip(roofs, ridges, strict=True):
            axes.plot([left, ridge, right], [roof.tflops_at(x) for x in (left, ridge, right)], color=INK, linewidth=1.2)
            axes.text(right, roof.peak_tflops * margin**0.15, roof.unit, ha="right", va="bottom", color=MUTED, size=9)
        # The three products often share an intensity and a speed, so later marks are smaller and all stay in view.
        for (roof, speed, colour), size in zip(kernels, (11, 7.5, 4), strict=False):
            axes.plot(roof.intensity, tflops(roof.spec, speed.time_us), "o", color=colour, markersize=size)
            axes.plot(roof.intensity, tflops(roof.spec, speed.torch_us), "D", color=colour, markersize=size, mfc="none")
        return address(axes)
