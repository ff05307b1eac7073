"""The sections that time calls. Each writes its tables, and says whether its targets are met."""

import functools
from collections.abc import Callable

from benchmarks.old_readers import BARE, READERS
from benchmarks.page import figure, table, write_section
from benchmarks.peers import measure, report, targets
from benchmarks.peers.lineup import (
    ASYNC,
    CLIENT_OPTIONS,
    FLOOR,
    GRPC,
    ONE_HOST,
    PEERS,
    SERVERS,
    SHARED,
    SOCKET,
    TCP,
    WIRE,
    Lineup,
)
from benchmarks.peers.measure import LOADS, SIZES, WORKS

HEATMAP = ("reply", "348 KB")
PAUSED = [("echo", "1 KB"), ("echo", "4 MiB")]
PROFILED = [
    (ONE_HOST, ("reply", "1 KB")),
    (TCP, ("reply", "1 KB")),
    (TCP, ("reply", "348 KB")),
    (TCP, ("reply", "4 MiB")),
    (GRPC, ("reply", "1 KB")),
    (FLOOR, ("reply", "1 KB")),
    (WIRE, ("reply", "1 KB")),
    (WIRE, ("reply", "4 MiB")),
    (SHARED, ("echo", "4 MiB")),
]
LARGE_MIB = [24, 60, 120, 240]


def latency(lineup: Lineup) -> bool:
    contenders = lineup.contenders([*SERVERS, SOCKET])
    fetch = lineup.old_ways()

    def old_way(name: str) -> object:
        form, read = READERS[name]
        return read(fetch(form))

    old_sizes = {name: len(fetch(form)) for name, (form, _) in READERS.items() if name != BARE}
    old_ways: dict[str, Callable[[], object]]
    old_ways = {name: functools.partial(old_way, name) for name in old_sizes}
    times = {}
    for work in WORKS:
        # At 64 MiB bare bytes take a second a call, and the section `stub` has their time.
        racing = {n: c for n, c in contenders.items() if (n, work[1]) != (FLOOR, "64 MiB")}
        times[work] = measure.latency(racing, work, old_ways if work == HEATMAP else {})
    write_section("latency", report.latency_tables(times))
    write_section("old ways", report.old_ways_table(times[HEATMAP], old_sizes))
    report.write_chart(times)
    return write_section("ratios", report.ratio_table(times), targets.of_latency(times))


def stub(lineup: Lineup) -> bool:
    contenders = lineup.contenders(name for pair in targets.STUBS.values() for name in pair)
    times = {work: measure.latency(contenders, work, large_rounds=3) for work in WORKS}
    return write_section("stub", report.stub_table(times), targets.of_stubs(times))


def pauses(lineup: Lineup) -> bool:
    contenders = lineup.contenders([ONE_HOST, TCP, *PEERS])
    ours = {name: lineup.clients[name] for name in (ONE_HOST, TCP)}
    medians = {work: measure.paused(contenders, work) for work in PAUSED}
    paths = {work: measure.paths(ours, work) for work in PAUSED}
    header = ["Median ms after a pause", *(f"{size} {kind}" for kind, size in PAUSED)]
    rows = ([name, *(figure(medians[work][name]) for work in PAUSED)] for name in contenders)
    return write_section("pauses", table(header, rows), targets.of_paths(paths))


def throughput(lineup: Lineup) -> bool:
    threaded = lineup.contenders(name for name in SERVERS if name not in ASYNC)
    rates = {}
    for size, callers in LOADS:
        rate = measure.rates(threaded, SIZES[size], callers)
        for name in ASYNC:
            server = lineup.server_of(name)
            rate[name] = measure.async_rate(server, CLIENT_OPTIONS[name], SIZES[size], callers)
        rates[size, callers] = {name: rate[name] for name in SERVERS}
    return write_section("throughput", report.rate_table(rates), targets.of_throughput(rates))


def profile(lineup: Lineup) -> bool:
    contenders = lineup.contenders(name for name, _ in PROFILED)
    rows = []
    for name, work in PROFILED:
        spent = measure.processor_time(contenders[name], work, lineup.server_of(name))
        rows.append([f"{name}, {work[1]} {work[0]}", *map(figure, spent)])
    header = ["ms of CPU for a call", "Caller", "Front or JVM", "Worker"]
    return write_section("profile", table(header, rows))


def scaling(lineup: Lineup) -> bool:
    costs = measure.per_mebibyte(lineup.contenders([ONE_HOST, TCP, SHARED, WIRE]), LARGE_MIB)
    header = ["ms for each MiB", *(f"{size} MiB" for size in LARGE_MIB)]
    rows = ([name, *map(figure, figures)] for name, figures in costs.items())
    return write_section("scaling", table(header, rows))
