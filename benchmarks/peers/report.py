"""The tables and the chart for docs/performance.md."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from benchmarks import page
from benchmarks.page import figure, table
from benchmarks.peers import lineup, targets
from benchmarks.peers.measure import SIZES, Load, Work
from benchmarks.timing import Times

_KINDS = "reply", "echo"
_COLOURS = {
    lineup.ONE_HOST: "#0b4f9e",
    lineup.TCP: "#3f8ad8",
    lineup.WIRE: "#b4d2f0",
    lineup.TRITON_SHARED: "#2f6b1e",
    lineup.TRITON_GRPC: "#6fb14f",
    lineup.TRITON_HTTP: "#b5dba0",
    lineup.MOSEC: "#e8963c",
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

    def table_of(kind: str) -> str:
        names = times[kind, "1 KB"]
        rows = ([name, *(cell(name, (kind, size)) for size in SIZES)] for name in names)
        return table([kind.capitalize(), *SIZES], rows)

    return "\n\n".join(map(table_of, _KINDS))


def rate_table(rates: Mapping[Load, Mapping[str, float]]) -> str:
    header = ["Replies a second", *(f"{size}, {callers}" for size, callers in rates)]
    names = next(iter(rates.values()))
    return table(header, ([n, *(f"{rate[n]:,.0f}" for rate in rates.values())] for n in names))


def stub_table(times: Mapping[Work, Mapping[str, Times]]) -> str:
    def cell(pair: tuple[str, str], work: Work) -> str:
        native, stock = (times[work][name].median for name in pair)
        return f"{figure(native)} / {figure(stock)} = {_ratio(native / stock)}"

    rows = (
        [f"{handler}: {kind}", *(cell(pair, (kind, size)) for size in SIZES)]
        for handler, pair in targets.STUBS.items()
        for kind in _KINDS
    )
    return table(["Median ms, native / TorchServe", *SIZES], rows)


def old_ways_table(times: Mapping[str, Times], sizes: Mapping[str, int]) -> str:
    def row(name: str) -> list[str]:
        median = times[name].median
        ratios = (median / times[ours].median for ours in (lineup.WIRE, lineup.ONE_HOST))
        shown = (f"{ratio:,.{1 if ratio < 10 else 0}f}x" for ratio in ratios)
        return [name, f"{sizes[name]:,}", figure(median), *shown]

    header = ["Reply as", "Bytes", "Median ms", "Against tensorferry there", "Against native"]
    return table(header, map(row, sizes))


def ratio_table(times: Mapping[Work, Mapping[str, Times]]) -> str:
    """Our median over that of the fastest peer that could serve the same caller."""

    def cell(ours: str, peers: Sequence[str], work: Work) -> str:
        return _ratio(times[work][ours].median / min(times[work][peer].median for peer in peers))

    rivals = {
        lineup.ONE_HOST: lineup.PEERS,
        lineup.TCP: lineup.WIRE_PEERS,
        lineup.TLS: lineup.WIRE_PEERS,
        lineup.GRPC: lineup.WIRE_PEERS,
        lineup.WIRE: lineup.WIRE_PEERS,
    }
    rows = (
        [f"{ours}: {kind}", *(cell(ours, peers, (kind, size)) for size in SIZES)]
        for ours, peers in rivals.items()
        for kind in _KINDS
    )
    return table(["Time against the fastest peer", *SIZES], rows)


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


def _ratio(ratio: float) -> str:
    return f"**{ratio:.2f}**" if ratio > 1 else f"{ratio:.2f}"
