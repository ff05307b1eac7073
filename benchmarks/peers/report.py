"""The tables and the chart for docs/performance.md."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from benchmarks.peers import lineup
from benchmarks.peers.measure import SIZES, Work
from benchmarks.timing import Times

DOCS = Path(__file__).parents[2] / "docs"

_COLOURS = {
    lineup.ONE_HOST: "#0b4f9e",
    lineup.TCP: "#3f8ad8",
    lineup.WIRE: "#b4d2f0",
    lineup.TRITON_SHARED: "#2f6b1e",
    lineup.TRITON_GRPC: "#6fb14f",
    lineup.TRITON_HTTP: "#b5dba0",
    lineup.MOSEC: "#e8963c",
}


def figure(milliseconds: float) -> str:
    return f"{milliseconds:.{2 if milliseconds < 10 else 1 if milliseconds < 100 else 0}f}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def latency_table(times: Mapping[Work, Mapping[str, Times]], kind: str) -> str:
    """Median (p99), with the best median of each column in bold, the bare socket's aside."""

    def cell(name: str, size: str) -> str:
        median, p99 = times[kind, size][name]
        is_best = median == min(
            t.median for n, t in times[kind, size].items() if n != lineup.SOCKET
        )
        return f"{'**' * is_best}{figure(median)}{'**' * is_best} ({figure(p99)})"

    rows = ([name, *(cell(name, size) for size in SIZES)] for name in times[kind, "1 KB"])
    return table([kind.capitalize(), *SIZES], rows)


def old_ways_table(times: Mapping[str, Times], sizes: Mapping[str, int]) -> str:
    def row(name: str) -> list[str]:
        median = times[name].median
        ratios = (median / times[ours].median for ours in (lineup.WIRE, lineup.ONE_HOST))
        shown = (f"{ratio:,.{1 if ratio < 10 else 0}f}x" for ratio in ratios)
        return [name, f"{sizes[name]:,}", figure(median), *shown]

    header = ["Reply as", "Bytes", "Median ms", "Against `Predictions`", "Against one host"]
    return table(header, map(row, sizes))


def ratio_table(times: Mapping[Work, Mapping[str, Times]]) -> str:
    """Our median over that of the fastest peer that could serve the same caller."""

    def cell(ours: str, peers: Sequence[str], work: Work) -> str:
        ratio = times[work][ours].median / min(times[work][peer].median for peer in peers)
        return f"**{ratio:.2f}**" if ratio > 1 else f"{ratio:.2f}"

    rivals = {
        lineup.ONE_HOST: lineup.PEERS,
        lineup.TCP: lineup.WIRE_PEERS,
        lineup.WIRE: lineup.WIRE_PEERS,
    }
    rows = (
        [f"{ours}: {kind}", *(cell(ours, peers, (kind, size)) for size in SIZES)]
        for ours, peers in rivals.items()
        for kind in ("reply", "echo")
    )
    return table(["Time against the fastest peer", *SIZES], rows)


def write_section(name: str, text: str) -> None:
    """Replace what stands between <!-- name --> and <!-- /name -->."""
    page = DOCS / "performance.md"
    marked = re.compile(rf"(<!-- {name} -->).*(<!-- /{name} -->)", re.DOTALL)
    print(text, end="\n\n", flush=True)
    written, count = marked.subn(lambda m: f"{m[1]}\n{text}\n{m[2]}", page.read_text())
    if not count:
        raise LookupError(f"{page} has no place marked <!-- {name} -->")
    page.write_text(written)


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
    chart.savefig(DOCS / "peers.png", dpi=100)
