"""A report as a picture: latency against throughput, and below that, where the time went."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle, product
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from tensorferry.bench.report import Report
from tensorferry.bench.results import PARTS, Result, figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = "#0072b2", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#f0e442", "#e69f00", "#999999"


def save(report: Report, path: Path) -> None:
    results = [result for result in report.results if result.calls]
    heights = [4, 1.2 + 0.25 * len(results)]
    with matplotlib.rc_context({"svg.fonttype": "none", "text.parse_math": False}):
        picture = Figure((10, sum(heights)), layout="constrained")
        picture.suptitle(report.title)
        above, below = picture.subfigures(2, height_ratios=heights, squeeze=False).flat
        _draw_latency(above.subplots(), results, report)
        _draw_time(below.subplots(), results)
        picture.savefig(path)


def _draw_latency(axes: Axes, results: Sequence[Result], report: Report) -> None:
    """One line for each percentile, or for an archive one p99 line for each setting."""
    lines = defaultdict(list)
    best = report.best
    for result in sorted(results, key=lambda r: (r.settings or (), r.load.rate or r.load.callers)):
        for name in ["p99"] if result.settings else ["p50", "p90", "p99"]:
            point = result.calls_per_second, result.latency_ms[name]
            lines[str(result.settings or name)].append(point)
        if result is best or not result.settings:
            label = f"best: {result.load}" if result is best else str(result.load)
            axes.annotate(label, point, (-4, 9), textcoords="offset points", ha="right")
        if result is best:
            axes.plot(*point, "ko", markersize=13, fillstyle="none")
    for (name, points), (marker, colour) in zip(lines.items(), cycle(product("os^", _COLOURS))):
        axes.plot(*zip(*points), marker=marker, color=colour, label=name)
    if budget := report.options.p99:
        axes.axhline(budget, color="black", linestyle="--", label=f"budget: {budget:g} ms")
    what = "p99 latency" if results[0].settings else "latency"
    axes.set(xlabel="calls/s", ylabel=f"{what} in ms", yscale="log", ymargin=0.15)
    axes.set_xlim(left=0)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:,.10g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def _draw_time(axes: Axes, results: Sequence[Result]) -> None:
    """Drawn as shares of each total, as the latencies may differ a thousandfold."""
    rows = range(len(results))
    left = np.zeros(len(results))
    for part, colour in zip(PARTS, _COLOURS):
        shares = [100 * r.time_ms.get(part, 0) / r.latency_ms["mean"] for r in results]
        if any(shares):
            axes.barh(rows, shares, left=left, label=part, color=colour)
            left += shares
    axes.set_yticks(rows, [f"{r}: {figure(r.latency_ms['mean'])} ms" for r in results])
    axes.set(xlabel="where the mean call's time went, in %", xlim=(0, 100))
    axes.invert_yaxis()
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=len(PARTS), frameon=False)
