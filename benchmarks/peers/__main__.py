import sys
import tempfile
from pathlib import Path

from benchmarks.peers import lineup, measure, on_ray, report, targets
from benchmarks.peers.lineup import ASYNC, FLOOR, ONE_HOST, SHARED, SOCKET, TCP, WIRE
from benchmarks.peers.measure import LOADS, SIZES, WORKS
from benchmarks.timing import verdict

PROFILED = [
    (ONE_HOST, ("reply", "1 KB")),
    (TCP, ("reply", "1 KB")),
    (TCP, ("reply", "348 KB")),
    (TCP, ("reply", "4 MiB")),
    (FLOOR, ("reply", "1 KB")),
    (WIRE, ("reply", "1 KB")),
    (WIRE, ("reply", "4 MiB")),
    (SHARED, ("echo", "4 MiB")),
]
LARGE_MIB = [24, 60, 120, 240]
HEATMAP = ("reply", "348 KB")


def main(folder: Path) -> bool:
    ray_times, ray_rates = on_ray.figures(folder)
    with lineup.running(folder) as (contenders, old_ways, old_sizes, server):
        times = {
            work: measure.latency(contenders, work, old_ways if work == HEATMAP else {})
            | ray_times.get(work, {})
            for work in WORKS
        }
        tables = [report.latency_table(times, kind) for kind in ("reply", "echo")]
        report.write_section("latency", "\n\n".join(tables))
        report.write_section("ratios", report.ratio_table(times))
        report.write_section("old ways", report.old_ways_table(times[HEATMAP], old_sizes))
        report.write_chart(times)

        threaded = {n: connect for n, connect in contenders.items() if n not in (*ASYNC, SOCKET)}
        rates = {
            (size, callers): measure.rates(threaded, SIZES[size], callers)
            | {n: measure.async_rate(server, o, SIZES[size], callers) for n, o in ASYNC.items()}
            | ray_rates.get((size, callers), {})
            for size, callers in LOADS
        }
        header = ["Replies a second", *(f"{size}, {callers}" for size, callers in LOADS)]
        names = [name for name in (*contenders, lineup.RAY) if name in rates[LOADS[0]]]
        cells = ([name, *(f"{rate[name]:,.0f}" for rate in rates.values())] for name in names)
        report.write_section("throughput", report.table(header, cells))

        header = ["ms of CPU for a call", "Caller", "Frontend (JVM)", "Worker"]
        cells = (
            [f"{name}, {work[1]} {work[0]}"]
            + [report.figure(ms) for ms in measure.processor_time(contenders[name], work, server)]
            for name, work in PROFILED
        )
        report.write_section("profile", report.table(header, cells))

        scaled = {name: contenders[name] for name in (ONE_HOST, TCP, SHARED, WIRE)}
        costs = measure.per_mebibyte(scaled, LARGE_MIB)
        header = ["ms for each MiB", *(f"{size} MiB" for size in LARGE_MIB)]
        cells = ([name, *map(report.figure, figures)] for name, figures in costs.items())
        report.write_section("scaling", report.table(header, cells))
    rows = [*targets.of_latency(times), *targets.of_throughput(rates)]
    verdicts = [
        verdict(f"{ours}, against {peer}, {bound}", figure, met)
        for ours, peer, bound, figure, met in rows
    ]
    return all(verdicts)


with tempfile.TemporaryDirectory() as scratch:
    sys.exit(0 if main(Path(scratch)) else "Some targets were missed.")
