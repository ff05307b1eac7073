"""The sections that keep a server busy: calls a second, and the CPU time that they take."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import psutil

from benchmarks import running, timing
from benchmarks.page import Target, figure, table
from benchmarks.peers import lineup as rows
from benchmarks.peers import measure, raw, targets
from benchmarks.peers.lineup import Lineup
from benchmarks.peers.measure import SIZES, Work
from benchmarks.peers.plan import Plan

_SMALL = "reply", "1 KB"
_LARGE = "echo", "4 MiB"
_RAW = rows.TCP, rows.TRITON_HTTP, rows.MOSEC, rows.LITSERVE


class Usage(NamedTuple):
    """Calls a second, and the cores that were busy with them."""

    rate: float
    caller: float
    front: float
    server: float  # with the front


class _Meter:
    """Reads the clocks at each `mark`, and compares the first reading with the last."""

    def __init__(self, processes: list[psutil.Process]) -> None:
        self._processes = processes
        self._readings: list[tuple[float, ...]] = []

    def mark(self) -> None:
        front = running.cpu_seconds(self._processes[:1])
        server = running.cpu_seconds(self._processes)
        self._readings.append((time.perf_counter(), time.process_time(), front, server))

    def usage(self, calls: int) -> Usage:
        first, *_, last = self._readings
        seconds, *spent = (after - before for before, after in zip(first, last, strict=True))
        return Usage(calls / seconds, *(each / seconds for each in spent))


def by_sockets(lineup: Lineup, name: str, work: Work, count: int, seconds: float) -> Usage:
    size = SIZES[work[1]]
    protocol = lineup.protocol(name, work[0])
    requests = [protocol.request(measure.request(work[0], size))]
    is_right = raw.ends_with(measure.request("echo", size).tobytes())
    meter = _Meter(lineup.processes_of(name))
    with raw.connected(protocol, count, size) as callers:
        callers.run(requests, is_right, calls=3 * count)
        meter.mark()
        calls = len(callers.run(requests, is_right, seconds))
        meter.mark()
    return meter.usage(calls)


def by_clients(lineup: Lineup, name: str, work: Work, count: int, seconds: float) -> Usage:
    """Each caller is a thread with the system's own client."""
    connect = lineup.contenders([name])[name]
    meter = _Meter(lineup.processes_of(name))

    @contextlib.contextmanager
    def caller(number: int) -> Iterator[Callable[[], object]]:
        with measure.checked_calls({name: connect}, work) as calls:
            yield calls[name]

    return meter.usage(timing.calls_within(caller, count, seconds, meter.mark))


def throughput(lineup: Lineup, plan: Plan) -> bool:
    names = [rows.ONE_HOST, rows.TCP, *plan.either(rows.PEERS, (rows.TRITON_HTTP, rows.MOSEC))]
    lineup.contenders(names)
    generators = {
        "Raw sockets": (by_sockets, [name for name in names if name in _RAW]),
        "Clients": (by_clients, names),
    }
    columns = {}
    aims: list[Target] = []
    for generator, (turn, racing) in generators.items():
        for count in (8, 32):
            load = f"{generator}, {count}"
            take = functools.partial(turn, lineup, work=_SMALL, count=count, seconds=0.5)
            columns[load] = _in_turns(racing, take, plan.either(3, 1))
            aims += targets.of_throughput(load, {n: u.rate for n, u in columns[load].items()})

    def cell(usage: Usage | None) -> str:
        return f"{usage.rate:,.0f} ({usage.caller:.0%})" if usage else ""

    lines = ([name, *(cell(column.get(name)) for column in columns.values())] for name in names)
    return plan.publish("throughput", table(["Calls a second", *columns], lines), aims)


def cpu(lineup: Lineup, plan: Plan) -> bool:
    names = [rows.ONE_HOST, rows.TCP, rows.GRPC, *plan.either(rows.PEERS, rows.BEST_PEERS)]
    lineup.contenders(names)

    def cell(name: str, size: str) -> str:
        usage = by_clients(lineup, name, ("echo", size), 1, plan.either(1, 0.4))
        caller, front, server = (figure(1e3 * cores / usage.rate) for cores in usage[1:])
        return f"{server} + {caller}" if name in rows.PEERS else f"{server} ({front}) + {caller}"

    lines = ([name, *(cell(name, size) for size in plan.sizes)] for name in names)
    return plan.publish("profile", table(["ms of CPU for an echo", *plan.sizes], lines))


def front(lineup: Lineup, plan: Plan) -> bool:
    """The front has one thread, so its limit is its rate once it has a whole core."""
    ways = {
        "The direct protocol": (by_sockets, rows.TCP),
        "The direct protocol with TLS": (by_clients, rows.TLS),
        "Triton's HTTP": (by_sockets, rows.BY_TRITON_HTTP),
        "gRPC": (by_clients, rows.GRPC),
    }
    lineup.contenders(name for _, name in ways.values())
    seconds = plan.either(3, 0.5)
    gigabytes = 2 * SIZES[_LARGE[1]] / 1e9  # in and out
    lines = []
    for title, (turn, name) in ways.items():
        small = turn(lineup, name, _SMALL, 32, seconds)
        large = turn(lineup, name, _LARGE, 4, seconds)
        calls = (f"{rate:,.0f}" for rate in (small.rate, small.rate / small.front))
        moved = (f"{rate * gigabytes:.2f}" for rate in (large.rate, large.rate / large.front))
        lines.append([title, *calls, *moved])
    header = ["One front", "Calls a second", "For each core", "GB a second", "For each core"]
    return plan.publish("front", table(header, lines))


def _in_turns(names: list[str], take: Callable[[str], Usage], rounds: int) -> dict[str, Usage]:
    """Each one's turn with the median rate."""
    turns: dict[str, list[Usage]] = {name: [] for name in names}
    for name in timing.turns(names, rounds):
        turns[name].append(take(name))
    return {name: sorted(taken)[len(taken) // 2] for name, taken in turns.items()}
