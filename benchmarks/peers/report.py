"""The tables and the chart for docs/performance.md."""

from collections.abc import Iterable, Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from benchmarks import page
from benchmarks.page import figure, table
from benchmarks.peers import lineup, targets
from benchmarks.peers.measure import SIZES, Load, Work
from benchmarks.timing import Times

_COLOURS = {
    lineup.ONE_HOST: "#0b4f9e",
    lineup.TCP: "#3f8ad8",
    lineup.TRITON_SHARED: "#2f6b1e",
    lineup.TRITON_GRPC: "#6fb14f",
    lineup.TRITON_HTTP: "#b5dba0",
    lineup.MOSEC: "#e8963c",
    lineup.LITSERVE: "#8e5bb5",
}


def latency_tables(times: Mapping[Work, Mapping[str, Times]]) -> str:
    """Median (p99), with the best median of each column in bold, the bare socket's aside."""

    def cell(name: str, work: Work) -> str:
        if name not in times[work]:
            return ""
        median, p99 = times[work][name]
        servers = [each.median for other, each in times[work].items() if other != lineup.SOCKET]
        bold = "**" if len(servers) > 1 and median == min(servers) else ""
        return f"{bold}{figure(median)}{bold} ({figure(p99)})"

    names = next(iter(times.values()))
    rows = ([name, *(cell(name, work) for work in times)] for name in names)
    return table(["Median ms (p99)", *_headings(times)], rows)


def rate_table(rates: Mapping[Load, Mapping[str, float]]) -> str:
    header = ["Replies a second", *(f"{size}, callers: {callers}" for size, callers in rates)]
    names = next(iter(rates.values()))
    return table(header, ([n, *(f"{rate[n]:,.0f}" for rate in rates.values())] for n in names))


def old_ways_table(times: Mapping[str, Times]) -> str:
    def row(name: str) -> list[str]:
        ratio = times[name].median / times[lineup.WIRE].median
        return [name, figure(times[name].median), f"{ratio:,.{2 if ratio < 10 else 0}f}"]

    return table(["A reply of 348 KB", "Median ms", f"Against {lineup.WIRE}"], map(row, times))


def ratio_table(
    title: str, times: Mapping[Work, Mapping[str, Times]], comparisons: Sequence[targets.Comparison]
) -> str:
    """A ratio that misses its target is in bold."""

    def cell(comparison: targets.Comparison, work: Work) -> str:
        ratio = comparison.ratio(times[work])
        is_missed = ratio > comparison.most.get(work[1], ratio)
        return f"**{ratio:.2f}**" if is_missed else f"{ratio:.2f}"

    rows = ([each.title, *(cell(each, work) for work in times)] for each in comparisons)
    return table([title, *_headings(times)], rows)


def write_chart(times: Mapping[Work, Mapping[str, Times]]) -> None:
    chart = Figure(figsize=(11, 5), layout="constrained")
    grid = chart.subplots(2, len(SIZES), sharey=True)
    for (kind, size), axes in zip(times, grid.flat, strict=True):
        medians = [times[kind, size][name].median for name in _COLOURS]
        bars = axes.barh(list(_COLOURS), medians, color=list(_COLOURS.values()))
        axes.bar_label(bars, [figure(median) for median in medians], padding=2, fontsize=8)
        axes.set(
            title=f"{size} {kind}", xlim=(0, max(medians) * 1.25), ylim=(len(medians) - 0.4, -0.6)
        )
        axes.xaxis.set_major_formatter(FuncFormatter(lambda *_: ""))
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    chart.suptitle(
        "Median milliseconds for one caller. Shorter is better; each panel has its own scale."
    )
    chart.savefig(page.DOCS / "peers.png", dpi=100)


def _headings(works: Iterable[Work]) -> list[str]:
    return [f"{size} {kind}" for kind, size in works]
