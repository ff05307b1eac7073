"""A report as a picture: latency against throughput, and below that, where the time went."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import NamedTuple

from tensorferry.bench.report.contents import Report
from tensorferry.bench.report.text import title
from tensorferry.bench.results import PARTS, Result, figure, parts_in
from tensorferry.errors import printable

_WIDTH, _LEFT, _RIGHT, _LEGEND = 900, 70, 660, 690
_TOP, _BOTTOM = 70, 360  # of the plot
_ROW = 20
# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = "#56b4e9", "#cc79a7", "#d55e00", "#f0e442", "#0072b2", "#e69f00", "#009e73", "#999999"
_LINE_COLOURS = [_COLOURS[index] for index in (4, 6, 2, 1, 5, 0, 7)]


class _Axis(NamedTuple):
    ticks: list[float]
    start: float
    end: float
    is_log: bool = False

    def place(self, value: float) -> float:
        scale = math.log if self.is_log else float
        low, high, at = scale(self.ticks[0]), scale(self.ticks[-1]), scale(value)
        return round(self.start + (self.end - self.start) * (at - low) / (high - low), 1)


def chart(report: Report) -> str:
    results = [result for result in report.results if result.calls]
    series = _series(results)
    top = max(_BOTTOM + 80, _TOP + _ROW * (len(series) + 2))
    height = top + _ROW * (max(len(results), len(parts_in(results))) + 2)
    shapes = [
        f'<rect width="{_WIDTH}" height="{height}" fill="white"/>',
        _text(20, 28, title(report), 'font-size="16" font-weight="bold"'),
        *_plot(series, report),
        *_time_bars(results, top),
    ]
    size = f'width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" '
    return "\n".join([f'{opening}font-size="12">', *shapes, "</svg>\n"])


def _series(results: Sequence[Result]) -> dict[str, list[tuple[Result, float]]]:
    """One line for each percentile. If there are several settings, one p99 line for each."""
    series: dict[str, list[tuple[Result, float]]] = {}
    for result in sorted(results, key=lambda r: (r.settings or (), r.load.rate or r.load.callers)):
        for name in ["p99"] if result.settings else ["p50", "p90", "p99"]:
            point = result, result.latency_ms[name]
            series.setdefault(str(result.settings or name), []).append(point)
    return series


def _plot(series: dict[str, list[tuple[Result, float]]], report: Report) -> Iterator[str]:
    points, budget, best = [*itertools.chain(*series.values())], report.options.p99, report.best
    across = _Axis(_even_ticks(max(r.calls_per_second for r, _ in points)), _LEFT, _RIGHT)
    latencies = [ms for _, ms in points] + ([budget] if budget else [])
    up = _Axis(_log_ticks(min(latencies), max(latencies)), _BOTTOM, _TOP, is_log=True)
    what = "p99 latency" if points[0][0].settings else "Latency"
    yield _text(20, _TOP - 16, f"{what} in ms, on a log scale", 'font-weight="bold"')
    yield _text((_LEFT + _RIGHT) / 2, _BOTTOM + 38, "calls/s", 'text-anchor="middle"')
    for tick in across.ticks:
        yield _line([(x := across.place(tick), _TOP), (x, _BOTTOM)], "#e4e4e4")
        yield _text(x, _BOTTOM + 18, f"{tick:,.10g}", 'text-anchor="middle"')
    for tick in up.ticks:
        yield _line([(_LEFT, y := up.place(tick)), (_RIGHT, y)], "#e4e4e4")
        yield _text(_LEFT - 8, y + 4, f"{tick:,.10g}", 'text-anchor="end"')
    if budget:
        yield _line([(_LEFT, y := up.place(budget)), (_RIGHT, y)], "black", 'stroke-dasharray="5"')
        yield _text(_LEFT + 4, y - 5, f"budget: {budget:g} ms")
    colours = list(zip(series, itertools.cycle(_LINE_COLOURS)))
    for name, colour in colours:
        places = [(across.place(r.calls_per_second), up.place(ms)) for r, ms in series[name]]
        yield _line(places, colour, 'stroke-width="2"')
        for (result, ms), (x, y) in zip(series[name], places):
            tip = f"{result.label}: {figure(result.calls_per_second)} calls/s, {figure(ms)} ms"
            yield f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}"><title>{tip}</title></circle>'
            is_best = result is best and ms == result.latency_ms["p99"]
            if is_best:
                yield f'<circle cx="{x}" cy="{y}" r="8" fill="none" stroke="black"/>'
            if is_best or name == "p99":
                label = f"{'best: ' * is_best}{result.load}"
                yield _text(x - 8, y - 10, label, 'text-anchor="end"')
    yield from _legend(colours, _TOP)


def _time_bars(results: Sequence[Result], top: float) -> Iterator[str]:
    """Drawn as shares of each total, as the latencies may differ a thousandfold."""
    yield _text(20, top, "Where the mean call's time went", 'font-weight="bold"')
    colours = dict(zip(PARTS, _COLOURS))
    left, right = 30 + 7 * max(len(result.label) for result in results), _RIGHT - 70
    for row, result in enumerate(results, 1):
        x, y = float(left), top + _ROW * row
        yield _text(left - 8, y + 4, result.label, 'text-anchor="end"')
        for part, ms in result.parts_ms.items():
            width = (right - left) * ms / sum(result.parts_ms.values())
            yield (
                f'<rect x="{x:.1f}" y="{y - 8}" width="{width:.1f}" height="16" '
                f'fill="{colours[part]}"><title>{part}: {figure(ms)} ms</title></rect>'
            )
            x += width
        yield _text(right + 6, y + 4, f"{figure(result.latency_ms['mean'])} ms")
    yield from _legend([(part, colours[part]) for part in parts_in(results)], top + _ROW)


def _legend(entries: Iterable[tuple[str, str]], top: float) -> Iterator[str]:
    for row, (name, colour) in enumerate(entries):
        y = top + _ROW * row
        yield f'<rect x="{_LEGEND}" y="{y - 6}" width="12" height="12" fill="{colour}"/>'
        yield _text(_LEGEND + 18, y + 4, name)


def _round_numbers(low: float, high: float) -> list[float]:
    """1, 2, 5, 10 and so on, from below `low` to above `high`."""
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    return [digit * 10.0**power for power in powers for digit in (1, 2, 5)]


def _even_ticks(high: float) -> list[float]:
    step = next(step for step in _round_numbers(high / 7, high) if step >= high / 7)
    return [step * count for count in range(int(high // step) + 2)]


def _log_ticks(low: float, high: float) -> list[float]:
    numbers = _round_numbers(low, high)[:: 3 if high / low > 1000 else 1]
    first = max(number for number in numbers if number < low)
    last = min(number for number in numbers if number > high)
    return [number for number in numbers if first <= number <= last]


def _line(points: Iterable[tuple[float, float]], colour: str, style: str = "") -> str:
    listed = " ".join(f"{x},{y}" for x, y in points)
    return f'<polyline points="{listed}" fill="none" stroke="{colour}" {style}/>'


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {style}>{escape(printable(text))}</text>'
