import sys
import tempfile
from pathlib import Path

from benchmarks.peers import lineup, measure, report
from benchmarks.peers.lineup import FLOOR, MOSEC, SHARED, TEXT, TRITON_GRPC, TRITON_SHARED, WIRE
from benchmarks.peers.measure import SIZES, Work
from benchmarks.timing import Times

RATIO_TARGETS = [
    (WIRE, ("reply", "4 MiB"), TRITON_GRPC, 1.0),
    (WIRE, ("reply", "64 MiB"), TRITON_GRPC, 0.5),
    (WIRE, ("reply", "64 MiB"), MOSEC, 1.0),
    (WIRE, ("echo", "64 MiB"), TRITON_GRPC, 0.75),
    (SHARED, ("echo", "4 MiB"), TRITON_SHARED, 0.75),
    (SHARED, ("reply", "64 MiB"), TRITON_SHARED, 0.75),
    (SHARED, ("echo", "64 MiB"), TRITON_SHARED, 0.75),
    (SHARED, ("reply", "348 KB"), TEXT, 1 / 500),
]
PROFILED = [
    (FLOOR, ("reply", "1 KB")),
    (WIRE, ("reply", "1 KB")),
    (WIRE, ("reply", "4 MiB")),
    (SHARED, ("echo", "4 MiB")),
]
CALLERS = (1, 8, 32)
LARGE_MIB = [24, 60, 120, 240]


def targets(times: dict[Work, dict[str, Times]]) -> list[list[str]]:
    def shown(ratio: float) -> str:
        return f"{ratio:.2f}" if ratio > 0.01 else f"1/{1 / ratio:.0f}"

    def outcome(met: bool) -> str:
        return "met" if met else "**missed**"

    rows = []
    for ours, work, theirs, most in RATIO_TARGETS:
        ratio = times[work][ours].median / times[work][theirs].median
        what = f"{ours.partition(', ')[2]}, {work[1]} {work[0]}"
        rows.append([what, theirs, shown(most), shown(ratio), outcome(ratio <= most)])
    for kind in ("reply", "echo"):
        added = times[kind, "1 KB"][WIRE].median - times[kind, "1 KB"][FLOOR].median
        rows.append([f"1 KB {kind}", FLOOR, "+0.20 ms", f"{added:+.2f} ms", outcome(added <= 0.2)])
    return rows


def main(folder: Path) -> bool:
    with lineup.running(folder) as (contenders, as_text):
        times = {
            work: measure.latency(
                contenders, work, {TEXT: as_text} if work == ("reply", "348 KB") else {}
            )
            for work in ((kind, size) for kind in ("reply", "echo") for size in SIZES)
        }
        tables = [report.latency_table(times, kind) for kind in ("reply", "echo")]
        report.write_section("latency", "\n\n".join(tables))
        report.write_chart(times)
        rows = targets(times)
        report.write_section(
            "targets", report.table(["Ours", "Against", "At most", "Measured", ""], rows)
        )

        loads = [(size, callers) for size in ("1 KB", "4 MiB") for callers in CALLERS]
        rates = [measure.rates(contenders, SIZES[size], callers) for size, callers in loads]
        header = ["Replies a second", *(f"{size}, {callers}" for size, callers in loads)]
        cells = ([name, *(f"{rate[name]:,.0f}" for rate in rates)] for name in contenders)
        report.write_section("throughput", report.table(header, cells))

        header = ["ms of CPU for a call", "Caller", "Frontend (JVM)", "Worker"]
        cells = (
            [f"{name}, {work[1]} {work[0]}"]
            + [report.figure(ms) for ms in measure.processor_time(contenders[name], work)]
            for name, work in PROFILED
        )
        report.write_section("profile", report.table(header, cells))

        costs = measure.per_mebibyte({name: contenders[name] for name in (SHARED, WIRE)}, LARGE_MIB)
        header = ["ms for each MiB", *(f"{size} MiB" for size in LARGE_MIB)]
        cells = ([name, *map(report.figure, figures)] for name, figures in costs.items())
        report.write_section("scaling", report.table(header, cells))
    return all(row[-1] == "met" for row in rows)


with tempfile.TemporaryDirectory() as scratch:
    sys.exit(0 if main(Path(scratch)) else "Some targets were missed.")
